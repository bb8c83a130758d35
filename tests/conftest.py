import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.load_profile("quick")


def skip_or_fail(reason):
    """Skip on a user's machine; fail under FEATUREDB_NO_SKIP=1, which CI sets."""
    if os.environ.get("FEATUREDB_NO_SKIP") == "1":
        pytest.fail(f"this test must run in CI: {reason}")
    pytest.skip(reason)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real graphs, which the repository does not ship."""
    folder = Path(os.environ.get("FEATUREDB_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
    if not folder.is_dir():
        skip_or_fail(f"no real graphs at {folder}; set FEATUREDB_DATA to a folder that holds them")
    return folder
