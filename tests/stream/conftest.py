import pytest
from cases import force_method, random_rows, skewed_batches


@pytest.fixture
def job(db, rng):
    array = random_rows(rng, 20_000)
    batches = skewed_batches(rng, 20_000, 120, 300)
    with db.write() as tx:
        tx.put("x", array)
    return array, batches


@pytest.fixture(params=["direct", "scan", "packing", "spill"])
def method(request, monkeypatch):
    """What `explain` will call it."""
    return force_method(monkeypatch, request.param)
