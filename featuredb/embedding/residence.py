"""Where the current rows of a table in training are. The simplest place is memory."""

from __future__ import annotations

import abc
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..io.buffers import aligned_bytes
from ..io.stats import Counters
from ..io.training import FLOAT_BYTES, Parameters
from ..storage.records import TableRecord
from ..storage.rows import Rows
from .horizon import Asked

_STEP_BYTES = 64 << 20


class Checkpoint:
    """One commit of a table and of its optimiser's state, open for reading."""

    def __init__(self, folder: Path, name: str, record: TableRecord, io: str) -> None:
        state = record.optimizer and record.optimizer.state
        self.record = record
        self.weights = Rows(folder, name, record, io)
        self.state = Rows(folder, name, state, io) if state else None

    def read(self, first: int, weights: np.ndarray, state: np.ndarray, counters: Counters) -> None:
        """Fills the two with the rows from `first` on."""
        reads = Counters()
        self.weights.read(first, first + len(weights), weights, reads)
        stored = state[: max(self.state.record.rows - first, 0) if self.state else 0]
        if self.state and len(stored):
            self.state.read(first, first + len(stored), stored, reads)
        state[len(stored) :] = 0
        counters.add(**{name: reads.read().get(name, 0) for name in ("bytes_read", "requests")})


class RowsAndState(NamedTuple):
    weights: np.ndarray
    state: np.ndarray


@dataclass
class Seating:
    """The slot of each of some ids, until their rows may have moved. It is then None."""

    slots: np.ndarray | None


class Served(NamedTuple):
    """A batch whose rows are in memory, at `seating.slots[part]`."""

    ids: np.ndarray
    payload: dict[str, np.ndarray]
    seating: Seating
    part: slice


class Residence(abc.ABC):
    """`checkpoint` is what it started from, or has last committed. That may have gained rows that it lacks."""

    checkpoint: Checkpoint
    row_count: int

    @property
    @abc.abstractmethod
    def parameters(self) -> Parameters: ...

    @abc.abstractmethod
    def serve(self, source: Iterator[Asked], may_release: Callable[[], bool]) -> Generator[Served, None, None]:
        """`may_release` says whether the batches so far are likely to be done with. It changes only the speed."""

    @abc.abstractmethod
    def ranges(self) -> Generator[RowsAndState, None, None]:
        """All the current weights and state, in order. A range is valid until the next is asked for."""

    def committed(self, checkpoint: Checkpoint) -> None:
        """It holds what `ranges` gave."""
        self.checkpoint = checkpoint

    def close(self) -> None:  # noqa: B027
        """Frees what would not go with the object."""


class HeldRows(Residence):
    """A row's slot is its id."""

    def __init__(self, checkpoint: Checkpoint, state_columns: int, counters: Counters) -> None:
        self.checkpoint = checkpoint
        self.row_count, columns = checkpoint.record.shape
        self._counters = counters
        self._parameters = Parameters(self._matrix(columns), self._matrix(state_columns))
        self._step_rows = max(1, _STEP_BYTES // (FLOAT_BYTES * (columns + state_columns)))
        for number, (weights, state) in enumerate(self.ranges()):
            checkpoint.read(number * self._step_rows, weights, state, counters)

    def _matrix(self, columns: int) -> np.ndarray:
        return aligned_bytes(FLOAT_BYTES * self.row_count * columns).view(np.float32).reshape(self.row_count, columns)

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    def serve(self, source: Iterator[Asked], may_release: Callable[[], bool]) -> Generator[Served, None, None]:
        for asked in source:
            self._counters.add(rows=len(asked.ids), cache_hits=len(asked.ids))
            yield Served(asked.ids, asked.payload, Seating(asked.ids), slice(None))

    def ranges(self) -> Generator[RowsAndState, None, None]:
        for first in range(0, self.row_count, self._step_rows):
            rows = slice(first, first + self._step_rows)
            yield RowsAndState(self._parameters.weights[rows], self._parameters.state[rows])
