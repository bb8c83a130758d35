"""Stream: what users iterate over."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..delivery.batch import Batch, check_batches
from ..delivery.prefetch import Batches, prefetched
from ..errors import InvalidInputError
from ..io.readers import Backend
from ..io.stats import Counters, StreamStats
from ..storage.state import State
from .choosing import Decision
from .explain import Explanation, explanation
from .options import Options
from .parcels import Intake, Parcel
from .supply import Supply


class _OpenParts(NamedTuple):
    supply: Supply
    intake: Intake
    pin: object


class _Remains(NamedTuple):
    """What a closed stream can still tell."""

    backend: Backend
    decision: Decision | None


def _read(supply: Supply, intake: Intake, options: Options, counters: Counters) -> Generator:
    intake.peek()
    supply.open(intake)
    backend = supply.lanes.backend(for_later_tables=True)
    batches = prefetched(supply.steps(intake), backend, options.threads, options.prefetch, options.device, counters)
    next(batches)
    yield from batches


class Stream(Batches):
    """Fresh batches with their rows, in the order given; get one from `db.stream`.

    It reads the commit at which it was made. Its memory and scratch are freed when it ends, fails, or is closed or
    dropped. It belongs to one thread at a time, in the process that made it.
    """

    def __init__(self, folder: Path, state: State, pin: object, batches: Iterable[Any], options: Options) -> None:
        """`pin` keeps the files of `state` from gc."""
        check_batches(batches)
        self._state = state
        self._options = options
        counters = Counters()
        supply = Supply(folder, state, options, counters)
        intake = Intake(batches, options.table, state)
        supply.batches = operator.length_hint(batches) or None
        supply.open(intake)
        self._parts: _OpenParts | None = _OpenParts(supply, intake, pin)
        self._remains: _Remains | None = None
        super().__init__(_read(supply, intake, options, counters), counters)

    def __repr__(self) -> str:
        return f"<featuredb.Stream of {'tables by name' if self._options.table is None else repr(self._options.table)}>"

    def __reduce__(self) -> tuple:
        raise InvalidInputError("a stream cannot be pickled; pickle the database, and start a stream in each process")

    def __next__(self) -> Any:
        self._check_owner()
        try:
            return super().__next__()
        except BaseException:
            if self._parts and not self._parts.supply.is_kept and not self._batches.gi_running:  # type: ignore[attr-defined]
                self.close()
            raise

    def _restart(self, batches: Iterable[Any], epoch: int | None) -> None:
        """For loaders: goes on with other batches, in epochs of that many, and keeps what has been set up. From now
        on only `close` frees it."""
        self._check_owner()
        assert self._parts is not None
        self._batches.close()
        supply = self._parts.supply
        parts = self._parts._replace(intake=Intake(batches, self._options.table, self._state))
        supply.batches = None
        supply.epoch = epoch
        supply.is_kept = True
        self._parts = parts
        self._batches = _read(supply, parts.intake, self._options, self._counters)

    def _read_now(self, parcel: Parcel) -> Batch:
        """For loaders: one batch out of turn, on this thread."""
        self._check_owner()
        assert self._parts is not None
        lanes = self._parts.supply.lanes
        if not lanes:
            lanes.open(list(parcel.id_spans))
        step = lanes.direct_step(parcel)
        step.job.run(lanes.backend(), self._counters, self._options.threads)
        device = self._options.device
        (batch,) = device.send(step.batches).received() if device else step.batches()
        return batch

    @property
    def _has_chosen(self) -> bool:
        return bool(self._parts and self._parts.supply.decision)

    def close(self) -> None:
        """Stop reading, and free its memory and scratch."""
        super().close()
        if self._parts:
            supply = self._parts.supply
            decision = dataclasses.replace(supply.decision, indexes={}) if supply.decision else None
            self._remains = _Remains(supply.lanes.backend(), decision)
            self._parts = None
            supply.close()

    @property
    def stats(self) -> StreamStats:
        backend = self._remains.backend if self._remains else self._parts.supply.lanes.backend()  # type: ignore[union-attr]
        return StreamStats(backend.io, backend.reason, **self._counters.read())

    def explain(self) -> Explanation:
        """How it reads, what that costs, and what other budgets would give. Print it, or use it as a dict.

        The choice rests on the first few batches, which this pulls if the stream has not come so far.

        Raises:
            InvalidInputError: it was closed before it chose.

        Example:
            print(db.stream(batches, "x", memory="10%").explain())
        """
        self._check_owner()
        decision = self._remains.decision if self._remains else None
        if self._parts:
            decision = self._parts.supply.decide(self._parts.intake)
        if decision is None:
            raise InvalidInputError("this stream was closed before it chose how to read; call explain() earlier")
        return explanation(decision, self._options)
