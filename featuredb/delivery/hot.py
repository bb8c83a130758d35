"""Hot rows in memory: read from their table once, and kept from epoch to epoch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._sizes import Size, parse_size
from ..errors import InvalidInputError
from ..io.buffers import aligned_bytes
from ..io.shared import shared_bytes
from ..io.stats import Counters
from ..io.threads import Threads
from ..storage.rows import Rows
from .device import DeviceTier

_UPLOAD_BYTES = 256 << 20
_LEAST_STEP_ROWS = 1 << 18
_BYTES_PER_ID = 26  # while its row is read: the id, and the words that sort it


@dataclass(frozen=True)
class HotChoice:
    """Which of a table's rows are hot. The first `device_rows` of them live on a device in place of the host."""

    name: str
    """The same in every process that would hold the same bytes."""
    count: int
    device_rows: int
    ids: Callable[[int, int], np.ndarray]
    """Those from the first position up to the second, or only the first few of them."""


def device_bytes_of(device: Any, device_memory: Size, table_bytes: int) -> int:
    nbytes = parse_size(device_memory or 0, "device_memory", table_bytes)
    if nbytes and device is None:
        raise InvalidInputError(f"device_memory={device_memory!r} needs a device")
    return nbytes


def rows_on_device(count: int, device_bytes: int, hot_bytes: int) -> int:
    """Of a table's `count` hot rows. Every table gives up the same share."""
    return count * min(device_bytes, hot_bytes) // max(hot_bytes, 1)


class _LoadedRows(NamedTuple):
    key: tuple
    on_host: np.ndarray
    on_device: Any


class HotRows:
    """Holds, for each table, what was last asked for. A running epoch keeps its own references."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._held: dict[str, _LoadedRows] = {}

    def load(
        self, rows: Rows, choice: HotChoice, device: DeviceTier | None, share: bool, threads: Threads
    ) -> tuple[np.ndarray, Any]:
        """The rows on the host, and those on the device. With `share`, the processes on this host use one copy."""
        key = (choice.name, choice.device_rows, device.name if device and choice.device_rows else None)
        held = self._held.pop(rows.label, None)
        if held is None or held.key != key:
            del held  # to make room
            on_device = self._on_device(rows, choice, device, threads) if device and choice.device_rows else None
            held = _LoadedRows(key, self._on_host(rows, choice, share, threads), on_device)
        self._held[rows.label] = held
        return held.on_host, held.on_device

    def _read(
        self, rows: Rows, choice: HotChoice, first: int, last: int, out: np.ndarray, decodes: bool, threads: Threads
    ) -> None:
        """Each step may be a pass over the table, so it is as long as the untouched part of `out` can pay for."""
        row_bytes = len(out) // max(last - first, 1)
        reads = Counters()
        at = first
        while at < last:
            step = max(_LEAST_STEP_ROWS, (last - at) * row_bytes // (row_bytes + _BYTES_PER_ID))
            ids = choice.ids(at, min(last, at + step))
            rows.gather(ids, out[(at - first) * row_bytes :][: len(ids) * row_bytes], reads, threads, decodes=decodes)
            at += len(ids)
            del ids
        self._counters.add(warmup_bytes=reads.read().get("bytes_read", 0))

    def _on_host(self, rows: Rows, choice: HotChoice, share: bool, threads: Threads) -> np.ndarray:
        def fill(out: np.ndarray) -> None:
            self._read(rows, choice, choice.device_rows, choice.count, out, False, threads)

        nbytes = (choice.count - choice.device_rows) * rows.record.row_bytes
        held = shared_bytes(f"featuredb-{choice.name}-{choice.device_rows}", nbytes, fill) if share else None
        if held is None:
            held = aligned_bytes(nbytes)
            fill(held)
        return held

    def _on_device(self, rows: Rows, choice: HotChoice, device: DeviceTier, threads: Threads) -> Any:
        row_bytes = rows.record.sent_row_bytes
        decodes = not rows.record.is_sent_encoded
        held = device.empty(choice.device_rows, row_bytes)
        step = max(1, _UPLOAD_BYTES // max(row_bytes, 1))
        for first in range(0, choice.device_rows, step):
            last = min(first + step, choice.device_rows)
            part = aligned_bytes((last - first) * row_bytes)
            self._read(rows, choice, first, last, part, decodes, threads)
            device.upload(held[first:last], part)
        return held
