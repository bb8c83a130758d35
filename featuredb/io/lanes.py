"""A stream's native loops, on arrays. csrc/stream/api.h has their contracts."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import Any

import numpy as np

from .buffers import aligned_bytes, for_direct_reads
from .files import CheckedFile
from .kernels import width_of
from .native import PAGE_BYTES, ffi, lib, pointer
from .source import Source

WORKSPACE_BYTES_PER_ROW = 24
_STEP_WORDS = 1 << 16
_WORD_ROWS = 64
_BITS, _FIRST_SLOT = range(2)  # the fields of fdb_hot_word


def count_rows(ids: np.ndarray, counts: np.ndarray) -> bool:
    """Adds one to the uint16 count of each id, which may be a column of a matrix. False if one is out of range."""
    assert ids.itemsize in (4, 8) and ids.ndim == 1
    start = ffi.cast("uint8_t *", ids.ctypes.data)
    return not lib.fdb_count_rows(
        start, len(ids), ids.itemsize, ids.strides[0], pointer(counts, "uint16_t"), len(counts)
    )


class HotIndex:
    """The slots of a table's hot rows: tier by tier, and in row order within each. It lies in `memory`."""

    def __init__(self, rows: int, tiers: int, memory: np.ndarray | None = None) -> None:
        self.tiers = tiers
        self.memory = aligned_bytes(self.bytes_for(rows, tiers)) if memory is None else memory
        self._words = self.memory.view(np.uint64).reshape(-(-rows // _WORD_ROWS), tiers, 2)
        self.native = ffi.cast("fdb_hot_word *", pointer(self.memory))

    @staticmethod
    def bytes_for(rows: int, tiers: int) -> int:
        return -(-rows // _WORD_ROWS) * 16 * tiers

    def mark(self, tier: int, chunks: Iterable[np.ndarray], most: int) -> None:
        """Adds up to `most` of these ids, which are in range, and then numbers all the rows again."""
        room = ffi.new("uint64_t *", most)
        for ids in chunks if most else ():
            lib.fdb_mark_rows(pointer(ids, "int64_t"), len(ids), self.native, tier, self.tiers, room)
            if not room[0]:
                break
        lib.fdb_number_rows(self.native, len(self._words), self.tiers)

    def slots_of(self, tier: int) -> range:
        if tier >= self.tiers or not len(self._words):
            return range(0)
        bits, last_word_slot = self._words[-1, tier].tolist()
        return range(int(self._words[0, tier, _FIRST_SLOT]), last_word_slot + bits.bit_count())

    @property
    def count(self) -> int:
        return self.slots_of(self.tiers - 1).stop if self.tiers else 0

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """For each id, whether it is in any tier."""
        bits = np.bitwise_or.reduce(self._words[ids >> 6, :, _BITS], axis=1)
        return (bits >> (ids & 63).astype(np.uint64) & np.uint64(1)).astype(bool)

    def holds_range(self, first: int, count: int) -> np.ndarray:
        """The same for adjacent rows, from a multiple of 64."""
        words = self._words[first // _WORD_ROWS : -(-(first + count) // _WORD_ROWS)]
        bits = np.bitwise_or.reduce(words[:, :, _BITS], axis=1)
        return np.unpackbits(bits.view(np.uint8), count=count, bitorder="little").view(bool)

    def rows_at(self, first: int, last: int) -> np.ndarray:
        """The rows in those slots, or at least the first of them."""
        tier = next(tier for tier in range(self.tiers) if first in self.slots_of(tier))
        words = self._words[:, tier]
        start = bisect.bisect_right(words, first, key=lambda word: int(word[_FIRST_SLOT])) - 1
        stop = min(bisect.bisect_left(words, last, key=lambda word: int(word[_FIRST_SLOT])), start + _STEP_WORDS)
        bits = np.unpackbits(words[start:stop, _BITS].copy().view(np.uint8), bitorder="little").view(bool)
        return (np.flatnonzero(bits) + _WORD_ROWS * start)[first - int(words[start, _FIRST_SLOT]) :][: last - first]


class NativeLane:
    """fdb_lane. Until `add_blocks`, it can only sort hot from cold, and locate rows in the table."""

    def __init__(self, table: Source, hot: HotIndex, requests: np.ndarray | None = None) -> None:
        self.files = list(table.files)
        self._table = table
        self.struct = ffi.new("fdb_lane *", (hot.native, hot.tiers, hot.count, hot.count, table.struct))
        self._owned: list[Any] = [hot, requests]
        if requests is not None:
            assert len(requests) == table.row_count
            self.struct.requests = pointer(requests)

    def _owned_pointer(self, nbytes: int, ctype: str) -> Any:
        self._owned.append(aligned_bytes(nbytes))
        return ffi.cast(f"{ctype} *", pointer(self._owned[-1]))

    def add_blocks(
        self, place: CheckedFile | np.ndarray, count: int, block_rows: int, ranges: int, group_rows: int
    ) -> None:
        """`place` is a scratch file or memory, of `count` equal blocks."""
        lane = self.struct
        assert group_rows % block_rows == 0 and place.nbytes // count >= block_rows * self._table.row_bytes
        lane.range_count = ranges
        lane.range_rows = -(-self._table.row_count // ranges)
        lane.width = width_of(lane.range_rows)
        lane.block_rows = block_rows
        lane.block_bytes = place.nbytes // count
        lane.group_rows = group_rows
        lane.buffer_rows = min(group_rows, lane.range_rows)
        lane.next_block = self._owned_pointer(4 * count, "uint32_t")
        lane.workspace = self._owned_pointer(WORKSPACE_BYTES_PER_ROW * group_rows, "int64_t")
        lane.buffer = buffer = for_direct_reads(lane.buffer_rows * self._table.row_bytes + 2 * PAGE_BYTES)
        self._owned += [buffer, place]
        if isinstance(place, CheckedFile):
            lane.scratch = place.struct
            lane.table_slot = lane.block_slot + count * block_rows
            self.files.append(place)
        else:
            lane.pool = pointer(place)

    def count_in_first_tier(self, ids: np.ndarray) -> int:
        cold = np.empty(len(ids), np.int64)
        count = ffi.new("uint64_t *")
        lib.fdb_lane_cold(self.struct, pointer(ids, "int64_t"), len(ids), pointer(cold, "int64_t"), count)
        return count[0]


def clear_requests(requests: np.ndarray) -> None:
    """Zeroes the counts, to which a lane's threads may be adding."""
    lib.fdb_clear_requests(pointer(requests), len(requests))
