"""A payload on disk: a 4-byte length, a JSON list of [name, dtype, shape], then the arrays, each 64-byte aligned."""

from __future__ import annotations

import json
import math

import numpy as np

from .._arrays import DTYPES, dtype_named
from ..storage.writing import BlobStream

_ALIGNMENT = 64
_LENGTH_BYTES = 4


def write_payload(stream: BlobStream, arrays: dict[str, np.ndarray]) -> None:
    """An empty payload takes no bytes."""
    if not arrays:
        return
    header = json.dumps([[key, array.dtype.name, array.shape] for key, array in arrays.items()]).encode()
    for part in (np.frombuffer(len(header).to_bytes(_LENGTH_BYTES, "little") + header, np.uint8), *arrays.values()):
        stream.write(part)
        stream.pad_to(_ALIGNMENT)


def parse_payload(data: np.ndarray) -> dict[str, np.ndarray]:
    """Views of `data`. Raises ValueError if it is malformed."""
    if not len(data):
        return {}
    arrays = {}
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    try:
        for key, name, shape in json.loads(data[_LENGTH_BYTES:end].tobytes()):
            if name not in DTYPES or min(shape, default=0) < 0:
                raise ValueError(f"a bad array {name!r:.20} {shape!r:.40}")
            dtype = dtype_named(name)
            start = end + -end % _ALIGNMENT
            end = start + math.prod(shape) * dtype.itemsize
            arrays[key] = data[start:end].view(dtype).reshape(shape)
    except (TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from error
    return arrays
