import numpy as np
import pytest

CODECS = ["float16", "bfloat16", "int8", "int4", "bits", "sparse"]


@pytest.fixture(params=CODECS)
def codec(request):
    return request.param


@pytest.fixture
def draw(rng, codec):
    """Rows that the codec takes. A sparse table gets a few long ones, and the first two rows span every range."""

    def draw(count, width=83):
        rows = rng.uniform(-1, 1, (count, width))
        if codec in ("bits", "sparse"):
            rows[rng.random(rows.shape) > np.where(rng.random((count, 1)) < 0.1, 0.9, 0.05)] = 0
            return (rows != 0 if codec == "bits" else rows).astype(np.float32)
        rows[:2] = np.array([[-1], [1]])[:count]
        return (rows * np.geomspace(1e-3, 1e3, width)).astype(np.float32)

    return draw
