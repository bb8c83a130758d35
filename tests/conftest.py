import os
from pathlib import Path

import numpy as np
import pytest
from cases import skip_or_fail
from hypothesis import HealthCheck, settings

import featuredb as fdb

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The benchmark's tests are long. At the end, they would leave the other core idle."""
    items.sort(key=lambda item: item.path.name != "test_bench.py")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real graphs, which the repository does not ship."""
    folder = Path(os.environ.get("FEATUREDB_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
    if not folder.is_dir():
        skip_or_fail(f"no real graphs at {folder}; set FEATUREDB_DATA to a folder that holds them")
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def db(tmp_path):
    return fdb.open(tmp_path / "g.fdb", "a")


@pytest.fixture(scope="session")
def ring(tmp_path_factory):
    """For tests that need io_uring with O_DIRECT."""
    found = fdb.probe(tmp_path_factory.mktemp("probe"))
    if reason := found["io_uring"] or found["o_direct"]:
        skip_or_fail(reason)


@pytest.fixture(params=["io_uring", "pread", "mmap"])
def io(request):
    if request.param == "io_uring":
        request.getfixturevalue("ring")
    return request.param
