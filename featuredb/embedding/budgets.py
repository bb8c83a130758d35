"""How `memory` and `disk` are spent on a table that is not held."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from .._sizes import Size, format_size, parse_size
from ..errors import InvalidInputError
from ..io import fs
from ..io.native import PAGE_BYTES, page_ceil
from ..io.threads import Threads
from ..io.training import ID_BYTES, MAX_WINDOWS
from ..stream.options import default_memory

LEAST_MEMORY_BYTES = 1 << 20
"""A smaller budget counts as this, which the fixed allowance covers."""
_MIB = 1 << 20
_ALLOWED_INDEX_BYTES = 4 << 20  # so much of the index is within that allowance too
_INDEX_BYTES_PER_ROW = 1.25  # its first window, whether it has moved, and whether a window has it
_CHECKSUM_SHARE = 4 * 8 / PAGE_BYTES  # of a table's size: the checksums of two versions of it, and of twice the scratch
_BYTES_PER_SLOT = 48  # its id and windows, its part in the lists that move rows, and in two windows' ids and slots
_TAIL_BYTES = 2 * PAGE_BYTES  # of an inbox: its last page, and a copy while its rows are dealt again
_MAX_SLOTS = 1 << 31
_WINDOWS_IN_POOL = 4  # two are in use at once, and the rest of the slots keep the rows that are due soonest
_IDS_PER_WINDOW_ROW = 2
_LEAST_WINDOWS = 8
_BLOCK_BYTES = 1 << 20
_PART_FULL_BLOCKS = 2  # for each inbox: its last, and the last of what it held before rows were dealt again
_PART_FULL_SHARE = 0.25  # of the disk that the rows leave; the rest is for the batches that wait
_LEAST_BACKLOG_SHARE = 0.05  # of the table; with less, every few batches would cost a pass over it
_USUAL_SPARE_DISK_BYTES = 256 << 20


@dataclass(frozen=True)
class Means:
    """What an embedding may use."""

    memory: Size | None
    disk: Size | None
    scratch: Path | None
    io: str
    threads: Threads

    def memory_bytes(self, table_bytes: int) -> int:
        given = default_memory() if self.memory is None else parse_size(self.memory, "memory", table_bytes)
        return max(given, LEAST_MEMORY_BYTES)

    def holds(self, table_bytes: int) -> bool:
        return table_bytes <= self.memory_bytes(table_bytes)

    def disk_bytes(self, table_bytes: int) -> int | None:
        return None if self.disk is None else parse_size(self.disk, "disk", table_bytes)


@dataclass(frozen=True)
class PoolShape:
    slot_count: int
    range_rows: int
    """A commit assembles two ranges at a time in the slots' memory."""
    window_count: int
    """The most in a horizon."""
    block_bytes: int
    scratch_bytes: int
    backlog_bytes: int
    """What `disk` leaves for the batches that wait."""

    @property
    def window_rows(self) -> int:
        return max(1, self.slot_count // _WINDOWS_IN_POOL)

    @property
    def window_ids(self) -> int:
        return _IDS_PER_WINDOW_ROW * self.window_rows


def _slot_count(name: str, rows: int, slot_bytes: int, means: Means) -> int:
    table_bytes = rows * slot_bytes
    memory = means.memory_bytes(table_bytes)
    fixed_bytes = rows * _INDEX_BYTES_PER_ROW + table_bytes * _CHECKSUM_SHARE + MAX_WINDOWS * _TAIL_BYTES
    tails_by_memory = 4 * rows * (slot_bytes + _BYTES_PER_SLOT) * _TAIL_BYTES  # if the slots get half of the memory
    index_bytes = max(0, int(fixed_bytes + tails_by_memory / max(memory, _MIB)) - _ALLOWED_INDEX_BYTES)
    if index_bytes > memory // 2:
        charged = fixed_bytes - _ALLOWED_INDEX_BYTES
        least = charged + math.sqrt(charged**2 + 2 * tails_by_memory)
        raise InvalidInputError(
            f"memory={means.memory!r} is too little to keep track of the {rows:,} rows of {name!r}; "
            f"give at least {math.ceil(least / _MIB)}MiB"
        )
    return min(max((memory - index_bytes) // (slot_bytes + _BYTES_PER_SLOT), _WINDOWS_IN_POOL), _MAX_SLOTS)


def pool_shape(name: str, rows: int, slot_bytes: int, means: Means) -> PoolShape:
    """The longest blocks and horizon that the budgets allow."""
    if means.scratch is None:
        raise InvalidInputError(f"table {name!r} does not fit in memory, and needs a folder on a disk as scratch=")
    slot_count = _slot_count(name, rows, slot_bytes, means)
    range_rows = slot_count // 2
    record_bytes = slot_bytes + ID_BYTES

    def scratch_bytes(block_bytes: int, window_count: int) -> int:
        full_blocks = -(-rows // (block_bytes // record_bytes))
        return (full_blocks + _PART_FULL_BLOCKS * (window_count + -(-rows // range_rows))) * block_bytes

    longest = min(_BLOCK_BYTES, slot_count // _WINDOWS_IN_POOL * record_bytes)
    sizes = range(page_ceil(record_bytes), page_ceil(max(longest, record_bytes)) + 1, PAGE_BYTES)
    sizes_that_fit = [size for size in sizes if size // record_bytes <= slot_count]
    slot_count = slot_count if sizes_that_fit else sizes[0] // record_bytes
    options = [(size, MAX_WINDOWS) for size in reversed(sizes_that_fit or sizes[:1])]
    tightest = min((size for size, _ in options), key=lambda size: scratch_bytes(size, _LEAST_WINDOWS))
    options += [(tightest, count) for count in range(MAX_WINDOWS, _LEAST_WINDOWS - 1, -1)]
    least_scratch = scratch_bytes(*options[-1])
    least = least_scratch + int(_LEAST_BACKLOG_SHARE * rows * slot_bytes)
    disk = means.disk_bytes(rows * slot_bytes)
    if disk is None:
        usual_spare = max(2 * rows * slot_bytes - least, _USUAL_SPARE_DISK_BYTES)
        disk = least + min(usual_spare, max(fs.free_bytes(means.scratch) - least, 0) // 4)
    if disk < least:
        raise InvalidInputError(
            f"disk={means.disk!r} is too little: until a commit, every row of {name!r} may have to wait in scratch "
            f'with its state. That takes {format_size(least)}, or "{math.ceil(100 * least / rows / slot_bytes) / 100}x"'
        )
    most = least_scratch + (disk - least) * _PART_FULL_SHARE
    block_bytes, window_count = next(option for option in options if scratch_bytes(*option) <= most)
    taken = scratch_bytes(block_bytes, window_count)
    return PoolShape(slot_count, range_rows, window_count, block_bytes, taken, disk - taken)
