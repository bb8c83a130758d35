"""A stream's tables, and the job that reads one batch from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..delivery.batch import Batch, SentBatch
from ..delivery.device import HostBytes, host_bytes
from ..delivery.hot import HotChoice, HotRows
from ..delivery.outputs import Outputs
from ..delivery.prefetch import Step
from ..delivery.words import unpacked
from ..io.backend import Device, choose_backend, mapped_bytes
from ..io.buffers import BufferPool
from ..io.jobs import Job
from ..io.lanes import HotIndex, NativeLane
from ..io.ops import Copy, LaneTake, Op, Take
from ..io.readers import Backend
from ..io.source import Pieces
from ..storage.records import TableRecord, blobs_in
from ..storage.rows import Rows
from ..storage.scratch import Scratch
from ..storage.state import State
from .costs import Blocks
from .options import ID_STEP, Options
from .parcels import Parcel
from .stacks import Stack

NOMINAL_DEVICE = Device(bandwidth=2e9, iops=2e5)
"""For tables that are too small to measure on."""
_SMALL_BYTES = 2048  # a payload's array up to this size is copied, so that keeping it does not keep the whole parcel


class Lane:
    """One table. Its rows come from the table itself until it is given hot rows, and then blocks."""

    def __init__(self, folder: Path, name: str, record: TableRecord, options: Options, is_mapped: bool) -> None:
        self.rows = Rows(folder, name, record, "mmap" if is_mapped else options.io)
        self.rows.copy_in_place()
        self.device = self.rows.device()
        self.rows.source.set_gap(self._gap_bytes)
        self._options = options
        self._slots = BufferPool(options.kept_buffers)
        self.outputs = Outputs(self.rows, BufferPool(options.kept_buffers), options.device)
        self.reset()

    def reset(self) -> None:
        """Lets go of its hot rows and blocks."""
        self.native = NativeLane(self.rows.source, HotIndex(0, 0))
        self._source = self.rows.source
        self._on_host = np.empty(0, np.uint8)
        self._pool: np.ndarray | None = None
        self._on_device: Any = None
        self.has_device_rows = False
        """They are its first tier."""

    @property
    def _gap_bytes(self) -> float:
        return (self.device or NOMINAL_DEVICE).request_bytes

    def _set_source(self, hot_rows: int, copies: Sequence[Pieces]) -> None:
        self._source = self.rows.source_after(hot_rows, copies)
        self._source.set_hot(self._on_host, 0 if self._on_device is None else len(self._on_device))
        self._source.set_gap(self._gap_bytes)

    def load_hot(self, index: HotIndex, name: str, hot: HotRows, requests: np.ndarray | None) -> None:
        """With two tiers, the first goes to the device. From now on the ids that it reads are added to `requests`."""
        on_device = len(index.slots_of(0)) if index.tiers == 2 else 0
        choice = HotChoice(
            name, index.count, on_device, lambda first, last: index.rows_at(first, min(last, first + ID_STEP))
        )
        options = self._options
        self._on_host, self._on_device = hot.load(self.rows, choice, options.device, options.share, options.threads)
        self.has_device_rows = self._on_device is not None
        self.native = NativeLane(self.rows.source, index, requests)
        self._set_source(index.count, [])

    def add_blocks(self, place: Scratch | np.ndarray, blocks: Blocks, ranges: int) -> None:
        self.native.add_blocks(place, blocks.total, blocks.rows, ranges, blocks.group_rows)
        if isinstance(place, Scratch):
            pieces = Pieces(place, np.full(blocks.total, blocks.rows), np.arange(blocks.total) * blocks.nbytes)
            self._set_source(self._source.struct.hot_rows, [pieces])
        else:
            self._pool = place

    def count_on_device(self, ids: np.ndarray) -> int:
        return self.native.count_in_first_tier(ids) if self.has_device_rows else 0

    def reading(self, ids: np.ndarray, cursors: np.ndarray | None, out: HostBytes) -> tuple[Op, Callable[[], Any]]:
        """The operation that reads these rows into `out`, and what then gives their features."""
        slots = host_bytes(ids.nbytes, self._slots, self._options.device) if self.has_device_rows else None
        parts = self._source, ids, out.array, self._pool, self.outputs.decoder
        if self._source is self.rows.source and cursors is None:
            take = Take(*parts)
        else:
            take = LaneTake(*parts, lane=self.native, cursors=cursors, slots=slots.array if slots else None)
        return take, functools.partial(self.outputs.features, out, ids.size, slots, self._on_device)


class Lanes(dict[str, Lane]):
    """By table name."""

    def __init__(self, folder: Path, state: State, options: Options) -> None:
        super().__init__()
        self._folder = folder
        self._records = state.tables
        self._options = options
        self.are_mapped = False
        self._sent_words = BufferPool(options.kept_buffers)

    def _fit(self, names: list[str]) -> bool:
        records = tuple(self._records[name] for name in names)
        others = mapped_bytes(without={blob.id for blob in blobs_in(records)})
        return self._options.maps(records, others)

    def open(self, names: list[str]) -> None:
        """Just these tables: all mapped, or none."""
        if names != list(self):
            self.clear()
            self.are_mapped = self._fit(names)
            self.update(
                {name: Lane(self._folder, name, self._records[name], self._options, self.are_mapped) for name in names}
            )

    def __missing__(self, name: str) -> Lane:
        """A table that the first batches did not name. There is no memory left for it, unless all are mapped."""
        is_mapped = self.are_mapped and self._fit([*self, name])
        self[name] = Lane(self._folder, name, self._records[name], self._options, is_mapped)
        return self[name]

    def backend(self, for_later_tables: bool = False) -> Backend:
        """That of the tables which are not mapped, if there are or may be any."""
        unmapped = [lane.rows.backend for lane in self.values() if lane.rows.backend.io != "mmap"]
        if unmapped:
            return next((backend for backend in unmapped if backend.reason), unmapped[0])
        may_grow = not self or (for_later_tables and self._options.table is None)
        return choose_backend(self._options.io, [], may_map=False) if may_grow else Backend("mmap")

    def step(
        self,
        parcel: Parcel,
        on_device: Mapping[str, int],
        cursors: Mapping[str, np.ndarray],
        first_ops: Sequence[Op] = (),
        after: int = 0,
    ) -> Step:
        """Reads a batch, from its blocks where there are `cursors`. `first_ops` may be what fills the parcel.
        `on_device` counts the rows that are there, for the tables where that is known."""
        ops = list(first_ops)
        finishes = {}
        by_table = parcel.ids
        device = self._options.device
        stacks: list[Stack] = []
        targets: dict[str, HostBytes] = {}
        for parts in parcel.stacks:
            stacks.append(Stack(parts, by_table, {name: self[name].outputs for name in by_table}, device))
            targets |= stacks[-1].targets
        for name, ids in by_table.items():
            lane = self[name]
            moved = on_device[name] if name in on_device else lane.count_on_device(ids)
            out = targets[name] if name in targets else lane.outputs.allocate(ids.size - moved)
            take, finishes[name] = lane.reading(ids, cursors.get(name), out)
            ops += [take]
        sent = host_bytes(parcel.words.nbytes, self._sent_words, device) if device and device.sends_all else None
        if sent:
            ops.append(Copy(parcel.words, sent.array))

        def batches() -> list[Batch]:
            ids: Any = by_table
            features: Any = {name: finish() for name, finish in finishes.items()}
            for stack in stacks:
                stack.join(features)
            if self._options.table is not None:
                (ids,) = ids.values()
                (features,) = features.values()
            payload = unpacked(parcel.words, parcel.payload_spans)
            payload = {key: a.copy() if a.nbytes <= _SMALL_BYTES else a for key, a in payload.items()}
            if device and sent:
                views = device.moved_views(sent, unpacked(sent.array, parcel.payload_spans))
                views |= device.moved_copies({k: a for k, a in (parcel.extras or {}).items() if type(a) is np.ndarray})
                return [SentBatch(parcel.index, ids, features, payload, False, {}, views)]
            return [Batch(parcel.index, ids, features, payload, False)]

        return Step(Job(ops), after, 1, batches)

    def direct_step(self, parcel: Parcel) -> Step:
        return self.step(parcel, {}, {})
