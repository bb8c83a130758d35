"""Inputs and checks that several test modules share."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from featuredb.stream import costs

DTYPES = [
    np.dtype(name)
    for name in ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f2", "f4", "f8")
] + [np.dtype(ml_dtypes.bfloat16)]
SSD = {"bandwidth": 3e9, "iops": 200e3}

dtypes = st.sampled_from(DTYPES)
row_shapes = st.sampled_from([(), (1,), (3,), (100,), (128,), (5, 7), (1024,), (1433,), (0,)])
seeds = st.integers(0, 2**32 - 1)


def skip_or_fail(reason):
    """Skip on a user's machine; fail under FEATUREDB_NO_SKIP=1, which CI sets."""
    if os.environ.get("FEATUREDB_NO_SKIP") == "1":
        pytest.fail(f"this test must run in CI: {reason}")
    pytest.skip(reason)


def random_rows(rng, count, row_shape=(100,), dtype=np.float32):
    """Every bit pattern, NaNs included."""
    shape, dtype = (count, *row_shape), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def skewed_batches(rng, rows, count, size):
    """Some rows are far more popular than others, and a batch may repeat a row."""
    names = rng.permutation(rows)
    return [names[(rng.random(size) ** 2 * rows).astype(np.int64)] for _ in range(count)]


def assert_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = actual.tobytes() == expected.tobytes()
    assert same, "the bytes differ"


def assert_replays(plan, array, batches, **options):
    seen = []
    for batch in plan.epoch(**options):
        assert_same(batch.ids, np.asarray(batches[batch.index], np.int64))
        assert_same(batch.features, array[batch.ids])
        seen.append(batch.index)
    assert sorted(seen) == list(range(len(batches)))


def force_method(patch, method):
    """Makes streams take that method wherever it fits their budgets. "spill" is packing with parcels in scratch."""
    sweeps = {"direct": [], "spill": [("packing", True)]}.get(method, [(method, False)])
    patch.setattr(costs, "_SWEEPS", sweeps)
    patch.setattr(costs, "_GAIN", {"direct": 1e9, "scan": 1, "packing": 1})
    patch.setattr(costs, "WRITE_BYTES", 1 << 12)
    return method.replace("spill", "packing")


def run_python(code, *arguments, **environment):
    """Its output. It may import the tests' own modules."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path])} | environment
    done = subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, (done.returncode, done.stderr)
    return done.stdout


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def nameless_files(folder):
    """This process's open files that are in `folder` and have no name there."""
    links = {path: os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    return [path for path, link in links.items() if link.startswith(str(folder)) and link.endswith("(deleted)")]
