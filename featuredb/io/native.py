"""The compiled extension, and pointers into arrays."""

from typing import Any

import numpy as np

from ._native import ffi, lib

__all__ = ["PAGE_BYTES", "buffer", "ffi", "lib", "page_ceil", "pointer"]

PAGE_BYTES: int = lib.FDB_PAGE_BYTES
buffer = ffi.from_buffer
"""As `pointer`, with no checks, for an array that its caller has made."""
_NUMBERS = "int16_t", "uint16_t", "int32_t", "uint32_t", "int64_t", "uint64_t", "float", "double"
_ITEM_BYTES = {ctype: ffi.sizeof(ctype) for ctype in _NUMBERS}


def page_ceil(nbytes: Any) -> Any:
    return -(-nbytes // PAGE_BYTES) * PAGE_BYTES


def pointer(array: np.ndarray, ctype: str = "uint8_t") -> Any:
    """A pointer to a contiguous array. It keeps the array alive, but a struct field set from it does not."""
    assert array.flags.c_contiguous
    if ctype != "uint8_t":
        assert array.itemsize == _ITEM_BYTES[ctype], (array.dtype, ctype)
    elif array.dtype.kind not in "iuf":  # which the buffer protocol may not know
        array = array.reshape(-1).view(np.uint8)
    return buffer(ctype + "[]", array)
