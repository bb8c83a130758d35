"""Batches between being pulled from the caller and being handed back."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..delivery.batch import checked_ids, parse_request
from ..delivery.words import INT64, Span, packed, unpacked
from ..io.jobs import Job
from ..io.ops import Squeeze
from ..io.readers import Backend
from ..storage.records import TableRecord
from ..storage.state import State

_PROBE_BATCHES = 32
_PROBE_BYTES = 8 << 20
_OBJECT_BYTES = 1536  # of a parcel's Python objects
_KEY_BYTES = 384  # and of those for each of its arrays
NO_SPAN: Span = (0,), INT64, 0


@dataclass(slots=True)
class Parcel:
    """A batch's own words, and where its ids, which are in range, and its payload lie in them. A stream takes one in
    place of a Request, and then neither checks nor copies it."""

    words: np.ndarray
    id_spans: dict[str, Span]
    payload_spans: dict[Any, Span]
    noted_bytes: int = 0
    """What its maker holds beside it until it is handed back."""
    index: int = 0
    stacks: Sequence[Sequence[str | int]] = ()
    """The parts of each `Stack`."""
    extras: Mapping[str, Any] | None = None
    """Its maker's. The arrays among them go to the device too, if the whole batch does."""

    @property
    def ids(self) -> dict[str, np.ndarray]:
        return unpacked(self.words, self.id_spans)

    @property
    def object_bytes(self) -> int:
        """About what it takes while it waits, beside its words."""
        return _OBJECT_BYTES + _KEY_BYTES * (len(self.id_spans) + len(self.payload_spans)) + self.noted_bytes

    def squeezed_bytes(self) -> int:
        squeeze = Squeeze(self.words)
        Job([squeeze]).run(Backend("mmap"))
        return squeeze.result().nbytes


class Intake:
    """Pulls the caller's batches, on the caller's thread. An error ends them, and `finish` raises it."""

    def __init__(self, batches: Iterable[Any], table: str | None, state: State) -> None:
        self._table = table
        self._state = state
        self.tables: dict[str, TableRecord] = {} if table is None else {table: state.find("table", table)}
        """All that have been named so far."""
        self.count = 0
        self.has_ended = False
        self._batches = batches
        self._ahead: collections.deque[Parcel] = collections.deque()
        self._probe: list[Parcel] | None = []
        self._failure: Exception | None = None
        self.should_pause: Callable[[Parcel], bool] | None = None
        """It sees each batch that is pulled. Once it says so, none follows that one until `resume`."""
        self._is_paused = False

    def _parcel(self, batch: Any, what: str) -> Parcel:
        """A copy, since the caller may use its arrays again."""
        given, payload = parse_request(batch, self._table, what)
        checked: dict[int, np.ndarray] = {}
        arrays = {("payload", key): array for key, array in payload.items()}
        for name, ids in given.items():
            rows = self._state.find("table", name).rows
            # Tables that are given the same ids share one copy of them.
            arrays["ids", name] = checked[id(ids)] = checked_ids(checked.get(id(ids), ids), name, rows, what)
        words, spans = packed(arrays)
        id_spans = dict.fromkeys(self.tables, NO_SPAN) | {name: spans["ids", name] for name in given}
        return Parcel(words, id_spans, {key: spans["payload", key] for key in payload})

    def _pull(self) -> bool:
        if self.has_ended or self._is_paused:
            return False
        try:
            self._batches = iter(self._batches)
            batch = next(self._batches)
            parcel = batch if type(batch) is Parcel else self._parcel(batch, f"batch {self.count}")
        except Exception as error:
            self._failure = None if isinstance(error, StopIteration) else error
            self.has_ended = True
            return False
        parcel.index = self.count
        self.count += 1
        for name in parcel.id_spans:
            if name not in self.tables:
                self.tables[name] = self._state.find("table", name)
        self._ahead.append(parcel)
        self._is_paused = bool(self.should_pause and self.should_pause(parcel))
        return True

    def resume(self) -> bool:
        """Whether it had paused, and has more batches. `should_pause` is unset."""
        was_paused = self._is_paused
        self._is_paused = False
        self.should_pause = None
        return was_paused and self.peek() is not None

    def peek(self) -> Parcel | None:
        return self._ahead[0] if self._ahead or self._pull() else None

    def pop(self) -> Parcel:
        parcel = self._ahead.popleft()
        if self._probe == []:
            self._probe.append(replace(parcel, words=parcel.words.copy()))  # the caller may change its own
        return parcel

    def look_ahead(self) -> None:
        """Pulls the next few batches."""
        held = [*(self._probe or ()), *self._ahead]
        count = len(held)
        nbytes = sum(parcel.words.nbytes for parcel in held)
        while (count < 2 or (count < _PROBE_BATCHES and nbytes < _PROBE_BYTES)) and self._pull():
            count += 1
            nbytes += self._ahead[-1].words.nbytes

    def probe(self) -> list[Parcel]:
        """The next few batches. The first time, which is before the second is popped, the first is among them."""
        self.look_ahead()
        earlier = self._probe or []
        self._probe = None
        return [*earlier, *self._ahead]

    def finish(self) -> None:
        if self._failure:
            raise self._failure
