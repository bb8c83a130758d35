"""The hot rows of a plan in memory: read from the table once, and kept from epoch to epoch."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..io.buffers import aligned_bytes
from ..io.shared import shared_bytes
from ..io.stats import Counters
from .device import DeviceTier
from .tiers import Tiers

_UPLOAD_BYTES = 256 << 20


class HotCache:
    """Holds, for each table, what the latest epoch needed. A running epoch keeps its own references."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._held: dict[tuple[str, str], tuple[tuple, Any]] = {}

    def _read(self, tiers: Tiers, first: int, last: int, out: np.ndarray) -> None:
        own = Counters()
        tiers.rows.gather(tiers.hot_ids(first, last), out, own)
        self._counters.add(warmup_bytes=own.read().get("bytes_read", 0))

    def _kept(self, place: tuple[str, str], key: tuple) -> Any:
        """What `place` holds if it is for `key`; anything else there is dropped, to make room."""
        held_key, held = self._held.get(place, ((), None))
        if held_key != key:
            self._held.pop(place, None)
        return held if held_key == key else None

    def on_host(self, tiers: Tiers, first: int, share: bool) -> np.ndarray:
        """The hot rows from `first` on. With `share`, the processes on this host use one copy."""
        last, place = tiers.record.hot_rows, (tiers.name, "host")
        key, nbytes = (tiers.record.index.id, first), (last - first) * tiers.record.row_bytes
        rows = self._kept(place, key)
        if rows is None and share:
            name = f"featuredb-{key[0]:016x}-{first}"
            rows = shared_bytes(name, nbytes, lambda out: self._read(tiers, first, last, out))
        if rows is None:
            self._read(tiers, first, last, rows := aligned_bytes(nbytes))
        self._held[place] = key, rows
        return rows

    def on_device(self, tiers: Tiers, count: int, device: DeviceTier) -> Any:
        """The `count` hottest rows."""
        row_bytes, place, key = (
            tiers.record.row_bytes,
            (tiers.name, "device"),
            (tiers.record.index.id, count, device.name),
        )
        rows = self._kept(place, key)
        if rows is None:
            rows, step = device.empty(count, row_bytes), max(1, _UPLOAD_BYTES // max(row_bytes, 1))
            for first in range(0, count, step):
                last = min(first + step, count)
                self._read(tiers, first, last, part := aligned_bytes((last - first) * row_bytes))
                device.upload(rows[first:last], part)
        self._held[place] = key, rows
        return rows
