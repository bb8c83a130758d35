"""Batches between being pulled from the caller and being handed back."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._arrays import as_bytes
from ..delivery.batch import checked_ids, parse_request
from ..io.buffers import BufferPool
from ..io.kernels import narrow, width_of
from ..io.ops import Widen
from ..storage.records import TableRecord
from ..storage.state import State

_ALIGNMENT = 64
_SMALL_BYTES = 2048
_PROBE_BATCHES, _PROBE_BYTES = 32, 8 << 20
_NO_IDS = np.empty(0, np.int64)


@dataclass
class Parcel:
    """A batch's own copy of its ids, which are in range, and of its payload. Keys may share an array."""

    index: int
    ids: dict[str, np.ndarray]
    payload: dict[str, np.ndarray]

    @property
    def arrays(self) -> list[np.ndarray]:
        return list({id(array): array for array in (*self.ids.values(), *self.payload.values())}.values())

    def copy(self) -> Parcel:
        copies = {id(array): np.array(array, order="C") for array in self.arrays}
        ids, payload = ({key: copies[id(array)] for key, array in part.items()} for part in (self.ids, self.payload))
        return Parcel(self.index, ids, payload)


class _Field(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    width: int
    """The bytes that each int64 was narrowed to, or 0."""
    start: int
    stop: int


class Wrapping:
    """How a parcel lies in one run of bytes, with its integers narrowed."""

    def __init__(self, parcel: Parcel) -> None:
        self._index, self.nbytes, arrays = parcel.index, 0, parcel.arrays
        places = {id(array): place for place, array in enumerate(arrays)}
        self._keys = [{key: places[id(array)] for key, array in part.items()} for part in (parcel.ids, parcel.payload)]
        self._fields = []
        for array in arrays:
            narrows = array.dtype == np.int64 and array.nbytes > _SMALL_BYTES
            width = width_of(int(array.view(np.uint64).max()) + 1) % 8 if narrows else 0
            stop = self.nbytes + (array.size * width or array.nbytes)
            self._fields.append(_Field(array.dtype, array.shape, width, self.nbytes, stop))
            self.nbytes = stop + -stop % _ALIGNMENT

    @property
    def own_bytes(self) -> int:
        """About what Python takes for this and the other objects of a waiting batch."""
        return 1536 + 384 * sum(map(len, self._keys))

    def wrap(self, parcel: Parcel) -> np.ndarray:
        data = np.zeros(self.nbytes + 8, np.uint8)
        for array, field in zip(parcel.arrays, self._fields, strict=True):
            if field.width:
                narrow(array.reshape(-1), field.width, data[field.start :])
            else:
                data[field.start : field.stop] = as_bytes(array)
        return data[: self.nbytes]

    def unwrap(self, data: np.ndarray, pools: dict[int, BufferPool]) -> tuple[Parcel, list[Widen]]:
        """The parcel, which is whole once `data` is and the operations have run."""
        arrays, ops = [], []
        for place, field in enumerate(self._fields):
            part = data[field.start : field.stop]
            if field.width:
                arrays.append(pools[place].empty(field.shape, field.dtype))
                ops.append(Widen(part, field.width, arrays[-1]))
            else:
                arrays.append(part.view(field.dtype).reshape(field.shape))
        ids, payload = ({key: arrays[place] for key, place in part.items()} for part in self._keys)
        return Parcel(self._index, ids, payload), ops


class Intake:
    """Pulls the caller's batches, on the caller's thread. An error ends them, and `finish` raises it."""

    def __init__(self, batches: Iterable[Any], table: str | None, state: State) -> None:
        self._table, self._state = table, state
        self.tables: dict[str, TableRecord] = {} if table is None else {table: state.find("table", table)}
        """All that have been named so far."""
        self.count, self.has_ended = 0, False
        self._parcels = self._pulled(batches)
        self._ahead: collections.deque[Parcel] = collections.deque()
        self._probe: list[Parcel] | None = []
        self._failure: Exception | None = None

    def _pulled(self, batches: Iterable[Any]) -> Iterator[Parcel]:
        for index, batch in enumerate(batches):
            given, payload = parse_request(batch, self._table, what := f"batch {index}")
            named = {name: self.tables.get(name) or self._state.find("table", name) for name in given}
            arrays: dict[int, np.ndarray] = {}
            ids = dict.fromkeys(self.tables, _NO_IDS)
            for name, value in given.items():
                ids[name] = arrays[id(value)] = checked_ids(arrays.get(id(value), value), name, named[name].rows, what)
            self.tables |= named
            parcel = Parcel(index, ids, payload).copy()  # the caller may use its arrays again
            del batch, given, payload, arrays, ids
            yield parcel

    def _pull(self) -> bool:
        try:
            self._ahead.append(next(self._parcels))
        except StopIteration:
            self.has_ended = True
        except Exception as error:
            self.has_ended, self._failure = True, error
        self.count += not self.has_ended
        return not self.has_ended

    def peek(self) -> Parcel | None:
        return self._ahead[0] if self._ahead or self._pull() else None

    def pop(self) -> Parcel:
        parcel = self._ahead.popleft()
        if self._probe == []:
            self._probe.append(parcel.copy())  # what is handed back is the caller's to change
        return parcel

    def probe(self) -> list[Parcel]:
        """The first few batches, once, and before the second is popped."""
        earlier, self._probe = self._probe or [], None
        nbytes = sum(array.nbytes for parcel in (*earlier, *self._ahead) for array in parcel.arrays)
        while self.count < 2 or (self.count < _PROBE_BATCHES and nbytes < _PROBE_BYTES):
            if not self._pull():
                break
            nbytes += sum(array.nbytes for array in self._ahead[-1].arrays)
        return [*earlier, *self._ahead]

    def finish(self) -> None:
        if self._failure:
            raise self._failure
