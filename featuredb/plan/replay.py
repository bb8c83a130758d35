"""Replaying one epoch. Native threads read ahead; the caller's thread only describes reads and collects them."""

from __future__ import annotations

import collections
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import CorruptionError, InvalidInputError, OutOfRangeError
from ..io.backend import cpu_count
from ..io.buffers import BufferPool
from ..io.jobs import Job, Pipeline, Range, Take
from ..io.stats import Counters
from .batch import Batch
from .device import DeviceTier
from .payload import parse_payload
from .search import batches_per_read
from .tiers import Tiers
from .trace import Trace

_MAX_THREADS = 4
_INT64, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)


class _Part(NamedTuple):
    """One table's share of a step. Batch i of the step has positions bounds[i] to bounds[i + 1]."""

    bounds: list[int]
    ids: np.ndarray
    slots: np.ndarray
    rows: np.ndarray
    pinned: Any


class _Step(NamedTuple):
    """The batches that one job reads; none if it fills a window."""

    job: Job
    batches: Sequence[tuple[int, bool]] = ()
    parts: Sequence[_Part] = ()
    payloads: Sequence[np.ndarray] = ()


class Steps:
    """Turns an order of batches into jobs, and finished jobs into batches. `pools` outlive the epoch."""

    def __init__(
        self,
        trace: Trace,
        tables: list[Tiers],
        window: int,
        prefetch: int,
        device: DeviceTier | None,
        on_device: list,
        pools: dict[str, BufferPool],
    ) -> None:
        self._trace, self._tables, self._window = trace, tables, window
        self._device, self._on_device = device, on_device
        self._buffered = any(table.record.window_rows for table in tables)
        self.together = batches_per_read(window, self._buffered)
        keep = -(-prefetch // self.together) + 2

        def pool(purpose: str, count: int) -> BufferPool:
            if purpose not in pools or pools[purpose].keep != count:
                pools[purpose] = BufferPool(count)
            return pools[purpose]

        self._row_pools = [pool(f"rows of {table.name}", keep) for table in tables]
        self._index_pools = [pool(f"index of {table.name}", 2 * keep) for table in tables]
        self._payload_pool = pool("payloads", keep * self.together)
        self._windows = [
            pool(f"window of {table.name}", 1).empty((table.record.window_rows * table.record.row_bytes,), _BYTE)
            for table in tables
        ]

    def of(self, order: np.ndarray, padding: np.ndarray) -> Iterator[_Step]:
        pairs = zip(order.tolist(), padding.tolist(), strict=True)
        for _, members in itertools.groupby(pairs, lambda pair: pair[0] // self._window):
            batches = list(members)
            if not self._buffered:
                yield from (
                    self._read(batches[at : at + self.together]) for at in range(0, len(batches), self.together)
                )
                continue
            ranges: list[Range] = []
            slots = [self._slots(table, batches, ranges) for table in self._tables]
            takes = [Take(t.source, s[0], None, w) for t, s, w in zip(self._tables, slots, self._windows, strict=True)]
            yield _Step(Job(ranges, takes, fills_window=True))
            for at, batch in enumerate(batches):
                yield self._read([batch], [whole[bounds[at] : bounds[at + 1]] for whole, bounds in slots])

    def _slots(
        self, table: Tiers, batches: list[tuple[int, bool]], ranges: list[Range]
    ) -> tuple[np.ndarray, list[int]]:
        """Adds the reads of these batches' slots to `ranges`; returns where they will land, and the bounds."""
        bounds = [0, *itertools.accumulate(self._trace.size(table.table, at, at + 1) for at, _ in batches)]
        slots = self._index_pools[table.table].empty((bounds[-1],), _INT64)
        ranges += [table.slot_range(at, slots[bounds[i] : bounds[i + 1]]) for i, (at, _) in enumerate(batches)]
        return slots, bounds

    def _read(self, batches: list[tuple[int, bool]], known_slots: list[np.ndarray] | None = None) -> _Step:
        trace, parts, takes, payloads = self._trace, [], [], []
        ranges: list[Range] = []
        for number, table in enumerate(self._tables):
            if known_slots is None:
                slots, bounds = self._slots(table, batches, ranges)
            else:
                slots, bounds = known_slots[number], [0, len(known_slots[number])]
            ids = self._index_pools[number].empty((len(slots),), _INT64)
            ranges += [trace.id_range(number, at, ids[bounds[i] : bounds[i + 1]]) for i, (at, _) in enumerate(batches)]
            nbytes = len(slots) * table.record.row_bytes
            pinned = self._device.pinned(nbytes) if self._device else None
            rows = self._row_pools[number].empty((nbytes,), _BYTE) if pinned is None else pinned.numpy()
            takes.append(Take(table.source, slots, rows, self._windows[number] if self._buffered else None))
            parts.append(_Part(bounds, ids, slots, rows, pinned))
        for at, _ in batches:
            start, end = trace.payload_offsets[at : at + 2].tolist()
            payloads.append(self._payload_pool.empty((end - start,), _BYTE))
            ranges.append(Range(trace.payloads, start, payloads[-1]))
        return _Step(Job(ranges, takes), batches, parts, payloads)

    def _features(self, table: Tiers, part: _Part) -> Iterator[Any]:
        rows, taken_bytes = part.rows.view(table.dtype).reshape(len(part.ids), *table.row_shape), 0
        for low, high in itertools.pairwise(part.bounds):
            if self._device is None:
                yield rows[low:high]
                continue
            slots, hot = part.slots[low:high], self._on_device[table.table]
            nbytes = int(np.count_nonzero(slots.view(np.uint64) >= len(hot))) * table.record.row_bytes
            rest = (part.rows if part.pinned is None else part.pinned)[taken_bytes : taken_bytes + nbytes]
            taken_bytes += nbytes
            yield self._device.assemble(rest, slots, hot, rows[low:high])

    def batches(self, step: _Step) -> Iterator[Batch]:
        pairs = list(zip(self._tables, step.parts, strict=False))
        streams = {table.name: self._features(table, part) for table, part in pairs}
        for i, (index, is_padding) in enumerate(step.batches):
            ids: Any = {table.name: part.ids[part.bounds[i] : part.bounds[i + 1]] for table, part in pairs}
            features: Any = {name: next(stream) for name, stream in streams.items()}
            if not self._trace.record.keyed:
                (ids,), (features,) = ids.values(), features.values()
            try:
                payload = parse_payload(step.payloads[i])
            except ValueError as error:
                page = int(self._trace.payload_offsets[index]) >> 12
                raise self._trace.payloads.damage(page, f"holds a malformed payload: {error}") from error
            yield Batch(index, ids, features, payload, is_padding)


class Epoch:
    """An iterator over one epoch's batches, with a length. Reading stops when it ends, or is closed or dropped.

    It belongs to one thread at a time, in the process that made it.
    """

    def __init__(
        self, steps: Steps, order: np.ndarray, padding: np.ndarray, io: str, prefetch: int, counters: Counters
    ) -> None:
        self._length, self._owner, self._counters = len(order), os.getpid(), counters
        self._batches = _replay(steps, steps.of(order, padding), io, prefetch, counters)
        next(self._batches)  # starts the first reads

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Epoch:
        return self

    def __next__(self) -> Batch:
        if os.getpid() != self._owner:
            raise InvalidInputError("this epoch was started in another process; call plan.epoch in this one")
        started = time.perf_counter()
        batch = next(self._batches)
        self._counters.add(stall_seconds=time.perf_counter() - started)
        return batch

    def close(self) -> None:
        self._batches.close()

    def __enter__(self) -> Epoch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _replay(steps: Steps, todo: Iterator[_Step], io: str, prefetch: int, counters: Counters) -> Any:
    """Yields None once the reads have started, then the batches."""
    threads = max(1, min(prefetch // steps.together, cpu_count(), _MAX_THREADS))
    pipeline = Pipeline(io, threads, 2 * prefetch + 4)
    pending: collections.deque[_Step] = collections.deque()

    def read_ahead(count: int) -> None:
        ahead = sum(len(step.batches) for step in pending)
        while ahead < count and (step := next(todo, None)):
            pending.append(step)
            pipeline.push(step.job)
            ahead += len(step.batches)

    try:
        read_ahead(prefetch)
        yield None
        while True:
            read_ahead(1)
            if not pending:
                return
            pipeline.pop(counters)
            step = pending.popleft()
            for batch in steps.batches(step):
                if batch.index == step.batches[-1][0]:  # by now the caller has let go of the step before
                    read_ahead(prefetch)
                yield batch
    except OutOfRangeError as error:
        raise CorruptionError(
            f"the plan's index points outside its rows ({error}); refresh_plan rebuilds it"
        ) from error
    finally:
        pipeline.close()
