"""The compiled extension, and pointers into arrays."""

from typing import Any

import numpy as np

from ._native import ffi, lib

__all__ = ["PAGE_BYTES", "ffi", "lib", "page_ceil", "pointer"]

PAGE_BYTES: int = lib.FDB_PAGE_BYTES


def page_ceil(nbytes: Any) -> Any:
    return -(-nbytes // PAGE_BYTES) * PAGE_BYTES


def pointer(array: np.ndarray, ctype: str = "uint8_t") -> Any:
    """A pointer to a contiguous array. It keeps the array alive, but a struct field set from it does not."""
    if ctype == "uint8_t":
        assert array.flags.c_contiguous
        array = array.reshape(-1).view(np.uint8)
    assert array.itemsize == ffi.sizeof(ctype), (array.dtype, ctype)
    return ffi.from_buffer(ctype + "[]", array)
