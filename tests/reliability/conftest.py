import shutil

import numpy as np
import pytest
import scenarios


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    scenarios.build(folder / "g.fdb")
    np.save(folder / "outside.npy", scenarios.MORE)
    return folder


@pytest.fixture
def fresh(template, tmp_path):
    """Call it for the path of a new copy of the scenario's store, in place of the last one."""

    def copy():
        shutil.rmtree(tmp_path / "world", ignore_errors=True)
        return shutil.copytree(template, tmp_path / "world") / "g.fdb"

    return copy
