"""safetensors files: a length, a JSON header, then the tensors' bytes.

The format's own library maps the file and has no bfloat16 for NumPy. Reading the header here lets a tensor be
streamed or attached like any other array.
"""

from __future__ import annotations

import json
import math
from dataclasses import replace

from ..._arrays import dtype_named
from ...errors import InvalidInputError
from ..base import limits
from ..base.lazy import LazyArray
from ..sources.files import File
from .npy import stored_array

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


def read_safetensors(file: File) -> dict[str, LazyArray]:
    header_bytes = int.from_bytes(file.head(8), "little")
    if header_bytes > limits.HEADER_BYTES:
        raise InvalidInputError(f"{file.origin}: the header is over the limit of {limits.HEADER_BYTES:,} bytes")
    data_offset = 8 + header_bytes
    try:
        entries = {
            name: (str(entry["dtype"]), tuple(map(int, entry["shape"])), list(map(int, entry["data_offsets"])))
            for name, entry in json.loads(file.head(data_offset)[8:]).items()
            if name != "__metadata__"
        }
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"{file.origin}: the header is truncated or damaged ({error})") from None

    tensors = {}
    for name, (code, shape, span) in entries.items():
        origin = f"{file.origin}/{name}"
        if code not in _DTYPES:
            raise InvalidInputError(f"{origin} has dtype {code}, which a table cannot hold")
        dtype = dtype_named(_DTYPES[code])
        byte_count = math.prod(shape) * dtype.itemsize
        if len(span) != 2 or min(*shape, *span) < 0 or span[1] - span[0] != byte_count:
            raise InvalidInputError(f"{origin}: the offsets {span} do not fit shape {shape} of {code}")
        if data_offset + span[1] > file.size:
            raise InvalidInputError(
                f"{origin} is truncated: it ends at byte {data_offset + span[1]:,} of {file.size:,}"
            )
        tensors[name] = replace(stored_array(file, data_offset + span[0], shape or (1,), dtype), origin=origin)
    return tensors
