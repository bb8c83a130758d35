"""Replaying one epoch: turning an order of batches into steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..delivery.batch import Batch, SentBatch
from ..delivery.device import DeviceTier, HostBytes, host_bytes
from ..delivery.outputs import Outputs
from ..delivery.prefetch import Batches, Step, prefetched
from ..errors import CorruptionError, OutOfRangeError
from ..io.buffers import BufferPool
from ..io.jobs import Job
from ..io.native import PAGE_BYTES
from ..io.ops import Fill, Read, Take
from ..io.readers import Backend
from ..io.stats import Counters
from ..io.threads import Threads
from .payload import parse_payload
from .search import batches_per_read
from .tiers import Tiers
from .trace import Trace

_INT64 = np.dtype(np.int64)
_UINT8 = np.dtype(np.uint8)
_Turn = tuple[int, bool]
"""A batch's index, and whether it is padding. A plain tuple, since there is one for each batch."""


class _Share(NamedTuple):
    """One table's share of a step. Batch i of the step has positions bounds[i] to bounds[i + 1], and bytes
    filled_bounds[i] to filled_bounds[i + 1]."""

    bounds: list[int]
    ids: HostBytes
    slots: HostBytes
    filled_bounds: list[int]
    filled: HostBytes


class Steps:
    """`on_device` has each table's rows there, or None. `pools` outlive the epoch."""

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
        self._trace = trace
        self._tables = tables
        self._window = window
        self._on_device = on_device
        self.device = device
        self._sender = device if device and device.sends_all else None
        self._buffered = any(table.record.window_rows for table in tables)
        self.together = batches_per_read(window, self._buffered)
        keep = -(-prefetch // self.together) + 2

        def pool(purpose: str, count: int) -> BufferPool:
            if purpose not in pools or pools[purpose].keep != count:
                pools[purpose] = BufferPool(count)
            return pools[purpose]

        self._outputs = [Outputs(table.rows, pool(f"rows of {table.name}", keep), device) for table in tables]
        self._index_pools = [pool(f"index of {table.name}", 2 * keep) for table in tables]
        self._payload_pool = pool("payloads", keep * self.together)
        self._window_buffers = [
            pool(f"window of {table.name}", 1).empty((table.record.window_rows * table.record.row_bytes,), _UINT8)
            for table in tables
        ]

    def of(self, order: np.ndarray, padding: np.ndarray) -> Iterator[Step]:
        pairs = zip(order.tolist(), padding.tolist(), strict=True)
        last_number = 0
        for _, members in itertools.groupby(pairs, lambda pair: pair[0] // self._window):
            batches = list(members)
            if not self._buffered:
                for at in range(0, len(batches), self.together):
                    yield self._read(batches[at : at + self.together])
                continue
            reads: list[Read] = []
            slots = [self._slots(table, batches, reads) for table in self._tables]
            fills = [
                Fill(table.source, whole.array.view(_INT64), None, buffer)
                for table, (whole, _), buffer in zip(self._tables, slots, self._window_buffers, strict=True)
            ]
            filling = Step(Job([*reads, *fills]), after=last_number)  # there is one buffer
            yield filling
            for at, batch in enumerate(batches):
                batch_slots = [whole[8 * bounds[at] : 8 * bounds[at + 1]] for whole, bounds in slots]
                yield self._read([batch], batch_slots, after=filling.number)
            last_number = filling.number + len(batches)

    def _slots(self, table: Tiers, batches: list[_Turn], reads: list[Read]) -> tuple[HostBytes, list[int]]:
        """Adds the reads of these batches' slots to `reads`; returns where they will land, and the bounds."""
        bounds = [0, *itertools.accumulate(self._trace.size(table.table, at, at + 1) for at, _ in batches)]
        # A window's slots are part of the budget, which has no room for a pool of them.
        pool = BufferPool(0) if self._buffered else self._index_pools[table.table]
        slots = host_bytes(8 * bounds[-1], pool, None if self._on_device[table.table] is None else self.device)
        numbers = slots.array.view(_INT64)
        reads += [table.slot_read(at, numbers[bounds[i] : bounds[i + 1]]) for i, (at, _) in enumerate(batches)]
        return slots, bounds

    def _host_bounds(self, table: Tiers, batches: list[_Turn], bounds: list[int]) -> list[int]:
        """As `bounds`, counting only the rows that are not on the device."""
        held = self._on_device[table.table]
        if held is None:
            return bounds
        counts = (int(np.count_nonzero(table.slots(at, at + 1) >= len(held))) for at, _ in batches)
        return [0, *itertools.accumulate(counts)]

    def _read(self, batches: list[_Turn], known_slots: list | None = None, after: int = 0) -> Step:
        trace = self._trace
        parts = []
        takes = []
        payloads = []
        reads: list[Read] = []
        for number, table in enumerate(self._tables):
            if known_slots is None:
                slots, bounds = self._slots(table, batches, reads)
            else:
                slots = known_slots[number]
                bounds = [0, len(known_slots[number].array) // 8]
            ids = host_bytes(8 * bounds[-1], self._index_pools[number], self._sender)
            words = ids.array.view(_INT64)
            reads += [trace.id_read(number, at, words[bounds[i] : bounds[i + 1]]) for i, (at, _) in enumerate(batches)]
            host_bounds = self._host_bounds(table, batches, bounds)
            outputs = self._outputs[number]
            buffer = self._window_buffers[number] if self._buffered else None
            filled = outputs.allocate(host_bounds[-1])
            takes.append(Take(table.source, slots.array.view(_INT64), filled.array, buffer, outputs.decoder))
            parts.append(_Share(bounds, ids, slots, [at * outputs.row_bytes for at in host_bounds], filled))
        for at, _ in batches:
            start, end = trace.payload_offsets[at : at + 2].tolist()
            payloads.append(host_bytes(end - start, self._payload_pool, self._sender))
            reads.append(Read(trace.payloads, start, payloads[-1].array))
        return Step(
            Job([*reads, *takes]), after, len(batches), functools.partial(self._batches, batches, parts, payloads)
        )

    def _batches(
        self, batches: Sequence[_Turn], parts: Sequence[_Share], payloads: Sequence[HostBytes]
    ) -> Iterator[Batch]:
        for i, (index, is_padding) in enumerate(batches):
            ids: Any = {}
            features: Any = {}
            sent_ids: dict[str, Any] = {}
            for table, part, outputs, held in zip(self._tables, parts, self._outputs, self._on_device, strict=True):
                first, end = part.bounds[i : i + 2]
                batch_ids = part.ids[8 * first : 8 * end]
                slots = part.slots[8 * first : 8 * end]
                filled = part.filled[slice(*part.filled_bounds[i : i + 2])]
                ids[table.name] = batch_ids.array.view(_INT64)
                features[table.name] = outputs.features(filled, end - first, slots, held)
                if self._sender:
                    sent_ids |= self._sender.moved_views(batch_ids, {table.name: ids[table.name]})
            if not self._trace.record.keyed:
                (ids,) = ids.values()
                (features,) = features.values()
            try:
                payload = parse_payload(payloads[i].array)
            except ValueError as error:
                page = int(self._trace.payload_offsets[index]) // PAGE_BYTES
                raise self._trace.payloads.damage(page, f"holds a malformed payload: {error}") from error
            if self._sender:
                sent_payload = self._sender.moved_views(payloads[i], payload)
                yield SentBatch(index, ids, features, payload, is_padding, sent_ids, sent_payload)
            else:
                yield Batch(index, ids, features, payload, is_padding)


def _replay(batches: Generator) -> Generator:
    try:
        yield from batches
    except OutOfRangeError as error:
        raise CorruptionError(
            f"the plan's index points outside its rows ({error}); refresh_plan rebuilds it"
        ) from error


class Epoch(Batches):
    """One epoch's batches, with a length; get one from `plan.epoch`. Reading stops when it is closed or dropped."""

    def __init__(
        self,
        steps: Steps,
        order: np.ndarray,
        padding: np.ndarray,
        backend: Backend,
        prefetch: int,
        threads: Threads,
        counters: Counters,
    ) -> None:
        self._length = len(order)
        batches = prefetched(steps.of(order, padding), backend, threads, prefetch, steps.device, counters)
        super().__init__(_replay(batches), counters)
        next(self._batches)  # starts the first reads

    def __repr__(self) -> str:
        return f"<featuredb.Epoch of {self._length:,} batches>"

    def __len__(self) -> int:
        return self._length
