import pytest
from cases import skewed_batches
from training import allow_tiny_budgets


@pytest.fixture(autouse=True)
def tiny_budgets(monkeypatch):
    allow_tiny_budgets(monkeypatch)


@pytest.fixture(params=["100%", "10%"], ids=["held", "packed"])
def memory(request):
    return request.param


@pytest.fixture
def batches(rng):
    return skewed_batches(rng, 2000, 40, 30)
