"""One table's blocks in a sweep, and where the waiting batches' rows lie in them. See csrc/stream/api.h."""

from __future__ import annotations

from typing import Any

import numpy as np

from .files import native_error
from .lanes import NativeLane
from .native import buffer, ffi, lib
from .ops import Dealt, Pack


class Room:
    """Batches are numbered as they join, and at most `places` wait at once."""

    def __init__(self, lane: NativeLane, block_count: int, capacity_rows: int, places: int) -> None:
        ranges = lane.struct.range_count
        self.capacity_rows = capacity_rows
        self._lane = lane
        self._places = places
        self._cursors = np.zeros((places, ranges, 2), np.uint32)
        self._offsets: list[Any] = [None] * places
        self._arrays = {
            "held_rows": ffi.new("int64_t[]", ranges + 1),
            "free_from": ffi.new("uint64_t[]", block_count),
            "bounds": ffi.new("uint32_t[]", places * (ranges + 1)),
            "cursors": buffer("fdb_cursor[]", self._cursors),
            "offsets": ffi.new("uint8_t *[]", places),
        }
        sizes = {"place_count": places, "block_count": block_count, "capacity_rows": capacity_rows}
        self._struct = ffi.new("fdb_room *", {"lane": lane.struct, **sizes, **self._arrays})
        self._made = ffi.new("fdb_pack **")

    def fits(self, dealt: Dealt, step: int) -> bool:
        return lib.fdb_room_fits(self._struct, dealt.bounds, step)

    def admit(self, number: int, dealt: Dealt, step: int) -> None:
        self._offsets[number % self._places] = dealt.offsets
        lib.fdb_room_admit(self._struct, number, dealt.bounds, dealt.offsets, step)

    def step(self, step: int, waiting: range, gone: int) -> list[Pack]:
        """Batches before number `gone` need their blocks no more."""
        status = lib.fdb_room_step(self._struct, step, waiting.start, waiting.stop, gone, self._made)
        packs = [Pack(self._lane, ffi.gc(self._made[0], lib.fdb_pack_free), self._offsets[:])] if self._made[0] else []
        if status:
            raise native_error(status, None, ())
        return packs

    def release(self, number: int) -> np.ndarray:
        """The batch's cursors."""
        self._offsets[number % self._places] = None
        return self._cursors[number % self._places].copy()
