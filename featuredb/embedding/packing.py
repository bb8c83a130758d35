"""Forward packing: a table's rows go from window to window through scratch, and those due soonest stay in memory."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import StorageError
from ..io.backend import choose_backend
from ..io.jobs import Job, Pipeline
from ..io.stats import Counters
from ..io.training import (
    FLOAT_BYTES,
    NEVER,
    Advance,
    NativePool,
    Overlay,
    Parameters,
    PoolOp,
    Redeal,
    SendHome,
    next_uses,
)
from ..storage.scratch import Scratch, Spool
from .budgets import Means, pool_shape
from .horizon import Asked, Horizon
from .residence import Checkpoint, Residence, RowsAndState, Seating, Served

_SLOT_GROWTH = 1.125  # beyond what is needed, so that slightly larger batches do not each send every row home
_FEW_BATCHES = 4  # to have served before a stream must deal its rows again
_TOLERATED_RESTARTS = 10
_BACKLOG_SHARE = 0.75  # of what other streams have left, so that one more can always begin


class _BegunWindow(NamedTuple):
    ids: np.ndarray
    seating: Seating


@dataclass
class _Itinerary:
    """The rest of one horizon, as the pool follows it."""

    horizon: Horizon
    next_uses: Spool
    offsets: dict[int, int] = field(default_factory=dict)
    """Of each window's part of `next_uses`."""
    first: int = 0
    """The window that the pool knows as 0."""
    begun: dict[int, _BegunWindow] = field(default_factory=dict)
    """The last two windows that were sent for."""
    served_count: int = 0


class PackedRows(Residence):
    """Only one stream at a time has the rows on their way. Another, or a commit, takes them over; the first then deals
    them again when it goes on."""

    def __init__(self, name: str, checkpoint: Checkpoint, state_columns: int, means: Means, counters: Counters) -> None:
        self.row_count, self._columns = checkpoint.record.shape
        self._name = name
        self._state_columns = state_columns
        self._counters = counters
        self.shape = shape = pool_shape(name, self.row_count, FLOAT_BYTES * (self._columns + state_columns), means)
        assert means.scratch is not None
        self._folder = means.scratch
        self._scratch = Scratch(self._folder, shape.scratch_bytes)
        self.backend = choose_backend(means.io, [self._scratch], may_map=False)
        layout = shape.window_count, shape.range_rows, self._scratch, shape.block_bytes
        self._pool = NativePool((self.row_count, self._columns), state_columns, *layout)
        self._pool.set_slots(shape.slot_count)
        self._pipeline = Pipeline(self.backend, means.threads.readers, means.threads)
        self._running: Job | None = None
        self._failure: Exception | None = None
        self._itinerary: _Itinerary | None = None
        self._early_restarts = 0
        self._horizons: weakref.WeakSet[Horizon] = weakref.WeakSet()
        self._note_scratch()
        self.committed(checkpoint)

    @property
    def parameters(self) -> Parameters:
        return self._pool.parameters

    def committed(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._pool.start_from(checkpoint.weights.source, checkpoint.state.source if checkpoint.state else None)

    def close(self) -> None:
        self._pipeline.close()
        self._leave_itinerary()
        self._scratch.data.close()

    def _note_scratch(self) -> None:
        held = self._scratch.nbytes + sum(horizon.nbytes for horizon in self._horizons)
        self._counters.add(scratch_bytes=max(held - self._counters.read().get("scratch_bytes", 0), 0))

    def _wait(self) -> None:
        """For the running job. After Ctrl-C it goes on running, so that no row is lost."""
        if self._failure:
            raise StorageError(
                f"the steps of {self._name!r} since its last commit are lost ({self._failure}); open it again"
            ) from self._failure
        job = self._running
        if job is None or not job.struct.number:  # Ctrl-C came before it was pushed
            return
        self._pipeline.wait(job)
        try:
            job.check()
        except Exception as error:
            self._failure = error
            self._leave_itinerary()
            raise
        self._running = None
        job.count(self._counters)

    def _start(self, op: PoolOp) -> None:
        self._wait()
        self._running = Job([op])
        self._pipeline.push(self._running)

    def _leave_itinerary(self) -> None:
        itinerary = self._itinerary
        self._itinerary = None
        for _, seating in itinerary.begun.values() if itinerary else ():
            seating.slots = None

    def _send_home(self) -> None:
        self._leave_itinerary()
        self._start(SendHome(self._pool))
        self._wait()

    def _follow(self, horizon: Horizon, first: int) -> _Itinerary:
        """Deals the rows for the windows from `first` on."""
        self._leave_itinerary()
        self._wait()
        row_counts = [span.row_count for span in horizon.windows[first:]]
        needed = max(map(sum, itertools.pairwise([0, *row_counts])))
        if min(needed, self.row_count) > len(self.parameters.weights):
            self._send_home()
            self._pool.set_slots(min(int(_SLOT_GROWTH * needed), self.row_count))
        itinerary = _Itinerary(horizon, Spool(self._folder), first=first)
        due = self._pool.first_due
        due[:] = NEVER
        for window in reversed(range(first, len(horizon.windows))):
            found = next_uses(horizon.ids_of(window), window - first, due)
            itinerary.offsets[window] = itinerary.next_uses.append(found)
        self._start(Redeal(self._pool))
        self._itinerary = itinerary
        return itinerary

    def _send_for(self, itinerary: _Itinerary, window: int) -> None:
        """Starts to bring in its rows, in place of those of the last window but one."""
        if window in itinerary.begun or window == len(itinerary.horizon.windows):
            return
        if window - 2 in itinerary.begun:
            itinerary.begun.pop(window - 2).seating.slots = None
        ids = itinerary.horizon.ids_of(window)
        later = itinerary.next_uses.read_into(np.empty(len(ids), np.uint8), itinerary.offsets[window])
        slots = np.empty(len(ids), np.int64)
        self._start(Advance(self._pool, window - itinerary.first, ids, later, slots))
        itinerary.begun[window] = _BegunWindow(ids, Seating(slots))

    def _note_early_restart(self) -> None:
        self._early_restarts += 1
        if self._early_restarts == _TOLERATED_RESTARTS:
            warnings.warn(
                f"a stream of embedding {self._name!r} is interrupted every few batches, by a commit, another stream "
                "or a step over more rows than memory holds, and each time all its rows are dealt again; put all of a "
                "step's ids in one batch, and commit and validate less often",
                RuntimeWarning,
                stacklevel=1,
            )

    def _serve_horizon(self, horizon: Horizon, may_release: Callable[[], bool]) -> Iterator[Served]:
        itinerary = None
        window = -1
        while horizon.batches:
            waiting = horizon.batches.pop()
            if itinerary is None or itinerary is not self._itinerary:
                if itinerary and itinerary.served_count < _FEW_BATCHES:
                    self._note_early_restart()
                itinerary = self._follow(horizon, waiting.window)
                window = -1
            if waiting.window != window:
                window = waiting.window
                self._send_for(itinerary, window)
                self._wait()
            if may_release():
                self._send_for(itinerary, window + 1)
            ids, seating = itinerary.begun[window]
            itinerary.served_count += 1
            yield Served(ids[waiting.ids].copy(), waiting.payload, seating, waiting.ids)

    def serve(self, source: Iterator[Asked], may_release: Callable[[], bool]) -> Generator[Served, None, None]:
        while True:
            room = self.shape.backlog_bytes - sum(other.nbytes for other in self._horizons)
            horizon = Horizon(self._folder, self.row_count)
            self._horizons.add(horizon)
            try:
                horizon.pull(source, self.shape, int(_BACKLOG_SHARE * room))
                self._note_scratch()
                is_last = not horizon.batches
                yield from self._serve_horizon(horizon, may_release)
            finally:
                horizon.close()
            if horizon.failure:
                raise horizon.failure
            if is_last:
                return

    def _assemble(self, number: int) -> RowsAndState:
        """Starts to fill one half of the slots' memory with that range."""
        range_rows = self.shape.range_rows
        first = number * range_rows
        count = min(range_rows, self.row_count - first)
        half = self._pool.memory[number % 2 * range_rows * (self._columns + self._state_columns) :]
        weights = half[: count * self._columns].reshape(count, self._columns)
        state = half[weights.size :][: count * self._state_columns].reshape(count, self._state_columns)
        if self._pool.rows_at_home(number) < count:
            self.checkpoint.read(first, weights, state, self._counters)
        self._start(Overlay(self._pool, number, weights, state))
        return RowsAndState(weights, state)

    def ranges(self) -> Generator[RowsAndState, None, None]:
        self._send_home()
        ready = self._assemble(0)
        for number in range(1, -(-self.row_count // self.shape.range_rows)):
            coming = self._assemble(number)  # whose start waits for the one before
            yield ready
            ready = coming
        self._wait()
        yield ready
