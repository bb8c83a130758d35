"""Rolling packing: a sweep that goes round and round the tables, packing each range's rows for all that wait.

A batch may join at any step, and is whole one turn later. Batches join evenly, so they are half packed on average, and
the window is twice as long as the room could hold whole. This file only schedules; csrc/stream/ moves the rows.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..delivery.prefetch import Step
from ..delivery.words import INT64
from ..io.buffers import BufferPool
from ..io.jobs import Job, Pipeline
from ..io.native import page_ceil
from ..io.ops import Deal, Dealt, Op, Read, Restore, Squeeze, Write
from ..io.readers import Backend
from ..io.rooms import Room
from ..storage.scratch import Scratch
from . import costs
from .lanes import Lanes
from .options import Options
from .parcels import NO_SPAN, Intake, Parcel

_PREPARED_AHEAD = 2
_UINT8 = np.dtype(np.uint8)
_NO_WORDS = np.empty(0, INT64)


class _Ring:
    """Scratch for parcels, which leave it in the order that they came. Positions count on as it wraps."""

    def __init__(self, file: Scratch) -> None:
        self.file = file
        self._end = 0
        self._held: collections.deque[int] = collections.deque()
        self._read_by: collections.deque[tuple[int, int]] = collections.deque()
        """For each parcel that has left: its position, and the number of the job that reads it."""

    def place_for(self, nbytes: int) -> int | None:
        size = self.file.nbytes
        start = self._end
        if start % size + nbytes > size:
            start += -start % size  # a parcel is not cut in two
        oldest = self._held[0] if self._held else start
        return start if start + nbytes - oldest <= size else None

    def take(self, start: int, nbytes: int) -> int:
        """Returns the number of the job that must end before these bytes are written."""
        self._held.append(start)
        self._end = start + page_ceil(nbytes)
        after = 0
        while self._read_by:
            position, job_number = self._read_by[0]
            if position >= self._end - self.file.nbytes:
                break
            self._read_by.popleft()
            after = job_number
        return after

    def release(self, job_number: int) -> None:
        self._read_by.append((self._held.popleft(), job_number))


@dataclass
class _Member:
    parcel: Parcel
    """Its words go once it has joined."""
    word_count: int
    squeezed_bytes: int
    on_device: dict[str, int]
    dealt: dict[str, Dealt]
    """For each swept table, until it joins."""
    memory_bytes: int
    data: np.ndarray | int
    """The parcel's squeezed words, or their offset in scratch."""
    last_step: int = 0
    """The step of the sweep that makes it whole."""
    after: int = 0
    """The number of the job that writes the last of its rows."""


class _Quota:
    """Lets batches join evenly, by one resource: each step adds `per_step` to a credit, up to twice that."""

    __slots__ = ("credit", "per_step")

    def __init__(self, per_step: float) -> None:
        self.per_step = self.credit = per_step


class _Pace:
    """What may join at each step, for the room to be just full when the first batch leaves."""

    def __init__(self, shape: costs.SweepShape, rooms: dict[str, Room]) -> None:
        def quota(total: float, steps: float) -> _Quota:
            return _Quota(math.inf if shape.at_once else total / steps)

        steps = shape.ranges + 2
        self._rows = {name: quota(2 * room.capacity_rows, steps + 1) for name, room in rooms.items()}
        self._batches = quota(shape.places, steps)
        self._memory_bytes = quota(shape.waiting_bytes, steps)
        self._spilled_bytes = quota(shape.spill_bytes or math.inf, steps)
        self._quotas = [*self._rows.values(), self._batches, self._memory_bytes, self._spilled_bytes]
        self.has_credit = True

    def restart(self) -> None:
        for quota in self._quotas:
            quota.credit = quota.per_step
        self.has_credit = True

    def charge(self, member: _Member) -> None:
        for name in self._rows:
            self._rows[name].credit -= member.dealt[name].cold_count
        self._batches.credit -= 1
        self._memory_bytes.credit -= member.memory_bytes
        self._spilled_bytes.credit -= page_ceil(member.squeezed_bytes)
        self.has_credit = min([quota.credit for quota in self._quotas]) > 0

    def step(self) -> None:
        for quota in self._quotas:
            quota.credit = min(quota.credit, quota.per_step) + quota.per_step
        self.has_credit = min([quota.credit for quota in self._quotas]) > 0


class Sweep:
    def __init__(
        self, lanes: Lanes, names: list[str], shape: costs.SweepShape, spill: Scratch | None, options: Options
    ) -> None:
        """`names` are the tables of `shape.blocks`, whose lanes have those blocks."""
        self._lanes = lanes
        self._shape = shape
        self._ring = _Ring(spill) if spill else None
        self._rooms = {
            name: Room(lanes[name].native, blocks.total, costs.capacity_rows(blocks, shape.ranges), shape.places)
            for name, blocks in zip(names, shape.blocks, strict=True)
            if blocks
        }
        self._squeezed = BufferPool(options.kept_buffers)
        self._words = BufferPool(options.kept_buffers)
        self._preparer = Pipeline(Backend("mmap"), min(options.threads.count, _PREPARED_AHEAD), options.threads)
        self._preparing: collections.deque[tuple[Parcel, Squeeze, dict[str, Deal], Job]] = collections.deque()
        """Plain tuples, since a record would cost each batch another call."""
        self._members: collections.deque[_Member] = collections.deque()
        self._next: _Member | None = None
        self._step = 0
        self._gone = 0
        """Batches are numbered as they join. This is the first that has not been delivered."""
        self._whole = 0
        """And this is the first that is not yet whole."""
        self._memory_bytes = 0
        self._last_write = self._last_delivery = 0  # the numbers of jobs
        self._writes: list[Write] = []
        self._writes_after = 0
        """The job that must end before `_writes` may start."""
        self._pace = _Pace(shape, self._rooms)

    def _prepare(self, parcel: Parcel) -> None:
        """Starts to squeeze its words and deal its ids, on another thread."""
        squeeze = Squeeze(parcel.words)
        deals = {}
        for name in self._rooms:
            shape, dtype, start = parcel.id_spans.get(name, NO_SPAN)
            deals[name] = Deal(self._lanes[name].native, np.ndarray(shape, dtype, parcel.words, start))
        job = Job([squeeze, *deals.values()])
        self._preparer.push(job)
        self._preparing.append((parcel, squeeze, deals, job))

    def _candidate(self, intake: Intake) -> _Member | None:
        if self._next is not None:
            return self._next
        while len(self._preparing) < _PREPARED_AHEAD and intake.peek():
            self._prepare(intake.pop())
        if not self._preparing:
            return None
        parcel, squeeze, deals, job = self._preparing.popleft()
        self._preparer.wait(job)
        job.check()
        data = squeeze.result()
        member = _Member(parcel, parcel.words.size, data.nbytes, {}, {}, parcel.object_bytes, data)
        member.memory_bytes += 0 if self._ring else data.nbytes
        for name, deal in deals.items():
            member.dealt[name] = dealt = deal.result()
            member.on_device[name] = dealt.first_tier_count if self._lanes[name].has_device_rows else 0
            member.memory_bytes += dealt.nbytes
        for name in parcel.id_spans:
            if name not in deals and self._lanes[name].has_device_rows:
                member.on_device[name] = self._lanes[name].count_on_device(parcel.ids[name])
        self._next = member
        return member

    def _admit(self, intake: Intake) -> bool:
        """Lets the next batch join, if it is its turn and there will be room for it at every step."""
        if not self._pace.has_credit or len(self._members) == self._shape.places:
            return False
        member = self._candidate(intake)
        if member is None:
            return False
        nbytes = member.squeezed_bytes
        ring = self._ring
        start = ring.place_for(nbytes) if ring else 0
        if start is None or self._memory_bytes + member.memory_bytes > self._shape.waiting_bytes:
            return False
        for name, dealt in member.dealt.items():
            if not self._rooms[name].fits(dealt, self._step):
                return False
        for name, dealt in member.dealt.items():
            self._rooms[name].admit(self._gone + len(self._members), dealt, self._step)
        member.parcel.words = _NO_WORDS
        if ring:
            assert not isinstance(member.data, int)
            self._writes_after = max(self._writes_after, ring.take(start, nbytes))
            self._writes.append(Write(ring.file, start % ring.file.nbytes, member.data))
            member.data = start % ring.file.nbytes
        self._pace.charge(member)
        self._memory_bytes += member.memory_bytes
        member.dealt = {}
        member.last_step = self._step + self._shape.ranges - 1
        self._next = None
        self._members.append(member)
        return True

    def _pending_writes(self) -> list[Op]:
        writes: list[Op] = [*self._writes]
        self._writes = []
        return writes

    def _deliver(self) -> Iterator[Step]:
        member = self._members.popleft()
        writes = self._pending_writes()
        after = max(member.after, self._writes_after if writes else 0)
        reads = []
        if isinstance(member.data, int):
            assert self._ring is not None
            squeezed = self._squeezed.empty((member.squeezed_bytes,), _UINT8)
            reads.append(Read(self._ring.file, member.data, squeezed))
        else:
            squeezed = member.data
        parcel = member.parcel
        parcel.words = self._words.empty((member.word_count,), INT64)
        cursors = {name: room.release(self._gone) for name, room in self._rooms.items()}
        first_ops = [*writes, *reads, Restore(squeezed, parcel.words)]
        step = self._lanes.step(parcel, member.on_device, cursors, first_ops, after)
        yield step
        self._gone += 1
        self._last_delivery = step.number
        if writes:
            self._last_write = step.number
        self._memory_bytes -= member.memory_bytes
        if self._ring:
            self._ring.release(step.number)

    def _turn_one_step(self) -> Iterator[Step]:
        waiting = range(self._whole, self._gone + len(self._members))
        ops = self._pending_writes()
        for room in self._rooms.values():
            ops += room.step(self._step, waiting, self._gone)
        if ops:
            step = Step(Job(ops), max(self._last_write, self._last_delivery))
            yield step
            self._last_write = step.number
        while self._whole < waiting.stop and self._members[self._whole - self._gone].last_step == self._step:
            self._members[self._whole - self._gone].after = self._last_write
            self._whole += 1
        self._step += 1
        self._pace.step()

    def steps(self, intake: Intake) -> Iterator[Step]:
        """Each step is packed while the batches that the step before made whole are read."""
        with contextlib.closing(self._preparer):
            yield from self._steps(intake)

    def _steps(self, intake: Intake) -> Iterator[Step]:
        while True:
            if not self._members:
                self._pace.restart()
            while self._admit(intake):
                if sum(write.data.nbytes for write in self._writes) >= costs.WRITE_BYTES:
                    step = Step(Job(self._pending_writes()), self._writes_after)
                    yield step
                    self._last_write = step.number
            if not self._members:
                member = self._candidate(intake)
                if member is None:
                    return
                self._next = None
                yield self._lanes.direct_step(member.parcel)  # it is too large for the room
                continue
            due = self._whole
            yield from self._turn_one_step()
            while self._gone < due:
                self._admit(intake)  # one for one, so that the caller's sampling is spread evenly
                yield from self._deliver()
