"""The header of a .npy file, for attaching and for importing."""

from __future__ import annotations

import io
from typing import NamedTuple

import numpy as np

from .._arrays import dtype_named
from ..errors import InvalidInputError

MAGIC = np.lib.format.MAGIC_PREFIX
HEADER_BYTES = 64 << 10
_LENGTH_OFFSET = 8  # after MAGIC and the version comes the header's length: two bytes in version 1, and later four
HEAD_BYTES = _LENGTH_OFFSET + 4 + HEADER_BYTES


class Header(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    is_fortran: bool


def parse_header(head: bytes, origin: str) -> Header:
    """From the first HEAD_BYTES of a file that starts with MAGIC."""
    is_first_version = head[6:7] == b"\x01"
    length_bytes = 2 if is_first_version else 4
    if int.from_bytes(head[_LENGTH_OFFSET : _LENGTH_OFFSET + length_bytes], "little") > HEADER_BYTES:
        raise InvalidInputError(f"{origin}: the header is over the limit of {HEADER_BYTES:,} bytes")
    stream = io.BytesIO(head)
    stream.seek(_LENGTH_OFFSET)
    parse = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    try:
        shape, is_fortran, dtype = parse(stream, max_header_size=HEADER_BYTES)
    except Exception as error:  # the header is parsed as Python, which fails in many ways
        raise InvalidInputError(f"{origin} has a truncated or damaged .npy header ({error})") from None
    if min(shape, default=0) < 0:
        raise InvalidInputError(f"{origin}: the header gives the impossible shape {shape}")
    if dtype == np.dtype("V2"):  # .npy has no name for bfloat16, and this is what np.save writes for it
        dtype = dtype_named("bfloat16")
    return Header(dtype, shape, stream.tell(), is_fortran)
