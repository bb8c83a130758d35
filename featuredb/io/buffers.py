"""Page-aligned memory, and recycling it: faulting in a fresh array costs as much as filling it."""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import os
import weakref
from typing import Any

import numpy as np

from .native import ffi, lib

_HUGE_PAGE_BYTES = 2 << 20
_POOLED_MIN_BYTES = 128 << 10


def _block(nbytes: int) -> mmap.mmap:
    huge = nbytes >= _HUGE_PAGE_BYTES
    if huge:  # Linux aligns a mapping to huge pages only if its length is a multiple of them
        nbytes = -(-nbytes // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    try:
        block = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error.strerror}") from error
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def aligned_bytes(nbytes: int) -> np.ndarray:
    """Zeroed bytes that suit O_DIRECT, and that go back to the system as soon as they are dropped."""
    return np.frombuffer(_block(nbytes), np.uint8, nbytes)


def for_direct_reads(nbytes: int) -> Any:
    """A pointer to memory that a child does not inherit."""
    memory = lib.fdb_map_private(nbytes)
    if memory == ffi.NULL:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes")
    owner = os.getpid()
    process = os.getpid  # held here, since globals may be gone when it is freed
    unmap = lib.fdb_unmap
    return ffi.gc(memory, lambda memory: process() == owner and unmap(memory, nbytes))


class _Watch(weakref.ref):
    """Over a leased array. It costs a fraction of `weakref.finalize`, which matters several times for each batch."""

    __slots__ = ("block", "idle")
    __hash__ = object.__hash__  # not the array's, which has none
    block: mmap.mmap
    idle: collections.deque[mmap.mmap]


_watches: dict[_Watch, None] = {}


def _give_back(watch: Any, watches: dict[_Watch, None] = _watches) -> None:  # globals may be gone at exit
    del watches[watch]
    watch.idle.append(watch.block)


class BufferPool:
    """Hands out arrays, and reuses their memory once nothing refers to them or to any view of them."""

    def __init__(self, keep: int, limit_bytes: float = math.inf) -> None:
        # A deque's append and pop are atomic, so finalizers and threads need no lock.
        self._idle: collections.deque[mmap.mmap] = collections.deque(maxlen=keep)
        self.keep = keep
        self._limit_bytes = limit_bytes

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _POOLED_MIN_BYTES:
            return np.empty(shape, dtype)
        if nbytes > self._limit_bytes:
            return aligned_bytes(nbytes).view(dtype).reshape(shape)
        try:
            block = self._idle.pop()
        except IndexError:
            block = None
        if block is None or not nbytes <= len(block) <= 4 * nbytes:
            block = _block(nbytes + nbytes // 4)  # the slack costs nothing until a larger batch touches it
        lease = np.ndarray(shape, dtype, block)  # every view has this array as its base
        watch = _Watch(lease, _give_back)
        watch.block = block
        watch.idle = self._idle
        _watches[watch] = None
        return lease
