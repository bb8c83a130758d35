"""Giving freed memory back. glibc keeps up to twice the largest block that was ever freed, and all below a live one."""

from __future__ import annotations

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries have none


def trim_heap() -> None:
    if _malloc_trim:
        _malloc_trim(0)
