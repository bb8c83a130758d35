"""RowTrainer: one table's batches, gradients, steps and commits."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import among, one_of
from .._sizes import Size
from ..database import Database
from ..delivery.batch import Batch, check_batches, checked_ids, parse_request
from ..errors import CorruptionError, InvalidInputError, OutOfRangeError
from ..io.buffers import BufferPool
from ..io.stats import Counters, StreamStats
from ..io.threads import Threads
from ..io.training import FLOAT_BYTES
from ..storage.records import OptimizerRecord, TableRecord, new_id
from ..storage.state import State
from ..stream.options import scratch_folder
from ..transaction import Transaction
from . import commits
from .budgets import Means, pool_shape
from .creation import Blueprint, check_trainable, erased_rows
from .horizon import Asked
from .optimizers import SparseOptimizer, checked_setting, given_settings
from .packing import PackedRows
from .residence import Checkpoint, HeldRows, Residence, Seating

_FLOAT32 = np.dtype(np.float32)
_MAX_STEP_IDS = (1 << 31) - 1
_KEPT_BUFFERS = 2


class Loan(NamedTuple):
    """Rows that were handed out, and may come back with a gradient."""

    number: int
    moment: tuple[int, int]
    """As `RowTrainer._moment` was."""
    ids: np.ndarray
    seating: Seating
    part: slice


class _StepCount:
    """It outlives its trainer, to tell of steps that were never committed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.process = os.getpid()
        self.counter = np.zeros(1, np.uint64)
        """The call that changes the rows counts its step too, so that Ctrl-C cannot come between the two."""
        self.committed = 0

    @property
    def steps(self) -> int:
        return int(self.counter[0])

    @property
    def uncommitted(self) -> int:
        return self.steps - self.committed

    def warn(self) -> None:
        if self.uncommitted and self.process == os.getpid():
            warnings.warn(
                f"the last {self.uncommitted:,} of the {self.steps:,} steps of embedding {self.name!r} were never "
                "committed, and are lost; commit() keeps them, and close(discard=True) drops them on purpose",
                RuntimeWarning,
                stacklevel=3,
            )


def _refuse_ranks() -> None:
    distributed = sys.modules.get("torch.distributed")
    launched = os.environ.get("WORLD_SIZE", "")
    count = int(launched) if launched.isdecimal() else 1
    if distributed and distributed.is_available() and distributed.is_initialized():
        count = distributed.get_world_size()
    if count > 1:
        raise InvalidInputError(
            f"an Embedding is trained by one process, but this job has {count} ranks, whose copies would drift apart"
        )


def _check_state(name: str, table: TableRecord, columns: int) -> None:
    """Native code trusts its shape."""
    state = table.optimizer and table.optimizer.state
    if state and ((state.dtype, state.row_shape, state.codec) != ("float32", (columns,), None) or not columns):
        raise CorruptionError(f"the optimiser's state does not fit table {name!r}; reset_optimizer=True drops it")


class RowTrainer:
    """It belongs to one thread at a time, in the process that made it."""

    def __init__(
        self,
        db: Database,
        blueprint: Blueprint,
        optimizer: str | None,
        settings: Mapping[str, Any],
        *,
        reset_optimizer: bool,
        memory: Size | None,
        disk: Size | None,
        scratch: Any,
        io: str,
        threads: int | None,
    ) -> None:
        if not isinstance(db, Database):
            raise InvalidInputError(f'expected a store from featuredb.open(path, mode="a"), not {db!r:.60}')
        _refuse_ranks()
        self.db = db
        self.name = blueprint.name
        self._blueprint = blueprint
        self._optimizer_name = optimizer
        self._settings = given_settings(settings)
        self._resets = bool(reset_optimizer)
        io = one_of(io, ("auto", "io_uring", "pread"), "io")
        self.means = Means(memory, disk, scratch_folder(db.path, scratch), io, Threads(threads))
        self._counters = Counters()
        self._buffers = BufferPool(_KEPT_BUFFERS)
        self._count = _StepCount(self.name)
        self._loan_numbers = itertools.count()
        self._openings = 0
        self._gradients: dict[int, tuple[Loan, Callable[[], np.ndarray | None]]] = {}
        self._tried_lineages: set[int] = set()
        """Those of commits that raised, and may have landed even so."""
        self._residence: Residence | None = None
        self._is_closed = False
        self._check_arguments(db._state)
        self.catch_up()
        self._blueprint = dataclasses.replace(blueprint, dim=None, rows=None, of=None)  # it is never made again
        weakref.finalize(self, self._count.warn)

    def __reduce__(self) -> tuple:
        raise InvalidInputError("an Embedding cannot be pickled or copied; commit it, and open it again")

    def _choose_optimizer(self, table: TableRecord | None) -> SparseOptimizer:
        stored = None if table is None or self._resets else table.optimizer
        return SparseOptimizer.chosen(self.name, self._optimizer_name, self._settings, stored)

    def _check_arguments(self, state: State) -> None:
        """Before a table is made, so that a bad one leaves none."""
        table = state.tables.get(self.name)
        rows = self._blueprint.wanted_rows(state)
        columns = table.shape[1] if table else self._blueprint.dim or 0
        slot_bytes = FLOAT_BYTES * (columns + self._choose_optimizer(table).state_columns(columns))
        self.means.disk_bytes(0)  # which must be a size, even where it is not needed
        if not self.means.holds(rows * slot_bytes):
            pool_shape(self.name, rows, slot_bytes, self.means)

    def _open(self, state: State) -> None:
        table = state.find("table", self.name)
        check_trainable(self.name, table)
        if self._residence:
            is_same = table.lineage == self._residence.checkpoint.record.lineage
            if is_same and table.rows == self._residence.row_count:
                return
        self.optimizer = self._choose_optimizer(table)
        table = dataclasses.replace(table, optimizer=None) if self._resets else table
        state_columns = self.optimizer.state_columns(table.shape[1])
        _check_state(self.name, table, state_columns)
        folder = self.db._store.data
        checkpoint = Checkpoint(folder, self.name, table, self.means.io)
        self._erased = erased_rows(folder, state, table)
        self._let_go()
        self._count.committed = table.optimizer.steps if table.optimizer else 0
        self._count.counter[0] = self._count.committed
        self._backend = checkpoint.weights.backend
        self.shape = table.shape
        if self.means.holds(table.nbytes + FLOAT_BYTES * table.rows * state_columns):
            self._residence = HeldRows(checkpoint, state_columns, self._counters)
        else:
            self._residence = PackedRows(self.name, checkpoint, state_columns, self.means, self._counters)

    def catch_up(self) -> None:
        """Unless that would lose steps or gradients: gives new nodes rows, and goes on from the newest commit."""
        self._check_usable()
        if not (self._count.uncommitted or self._gradients):
            self._blueprint.carry_out(self.db)
            self.db._with_state(self._open)

    def _let_go(self) -> None:
        self._gradients.clear()
        self._openings += 1
        if self._residence:
            self._residence.close()
        self._residence = None

    def _check_usable(self) -> None:
        if self._is_closed:
            raise InvalidInputError(f"embedding {self.name!r} is closed")
        if os.getpid() != self._count.process:
            raise InvalidInputError(f"embedding {self.name!r} was opened in another process, and only that may use it")

    @property
    def residence(self) -> Residence:
        self._check_usable()
        if self._residence is None:
            self.catch_up()  # the last attempt failed
        assert self._residence is not None
        return self._residence

    @property
    def _moment(self) -> tuple[int, int]:
        """It changes whenever rows may have."""
        return self._openings, self.steps

    @property
    def is_held(self) -> bool:
        return isinstance(self.residence, HeldRows)

    @property
    def steps(self) -> int:
        return self._count.steps

    @property
    def uncommitted(self) -> int:
        return self._count.uncommitted

    @property
    def stats(self) -> StreamStats:
        return StreamStats(self._backend.io, self._backend.reason, **self._counters.read())

    def explain(self) -> dict[str, Any]:
        residence = self.residence
        nbytes = FLOAT_BYTES * self.shape[0] * (self.shape[1] + self.optimizer.state_columns(self.shape[1]))
        told: dict[str, Any] = {"bytes": nbytes, "memory_budget": self.means.memory_bytes(nbytes)}
        if not isinstance(residence, PackedRows):
            return told | {"method": "held", "rows_in_memory": self.shape[0], "disk_budget": 0}
        shape = residence.shape
        told |= {"method": "packed", "rows_in_memory": len(residence.parameters.weights)}
        return told | {"disk_budget": shape.scratch_bytes + shape.backlog_bytes, "window_rows": shape.window_rows}

    def set_rate(self, lr: Any) -> None:
        self._settings["lr"] = checked_setting("lr", lr)
        self.optimizer.settings["lr"] = self._settings["lr"]

    def asked(self, batches: Iterable[Any]) -> Iterator[Asked]:
        """Checked copies of what `db.stream` takes."""
        for number, batch in enumerate(batches):
            what = f"batch {number}"
            given, payload = parse_request(batch, self.name, what)
            try:
                ids = checked_ids(given[self.name], self.name, self.shape[0], what)
            except OutOfRangeError as error:
                raise OutOfRangeError(f"{error}; new nodes get their rows at the first stream after a commit") from None
            yield Asked(ids.copy(), {key: array.copy() for key, array in payload.items()})

    def stream(
        self, batches: Iterable[Any], is_training: Callable[[], bool]
    ) -> Generator[tuple[Batch, Loan], None, None]:
        check_batches(batches)
        _refuse_ranks()
        self.catch_up()
        return self.lend(self.asked(batches), is_training)

    def lend(
        self, source: Iterator[Asked], is_training: Callable[[], bool]
    ) -> Generator[tuple[Batch, Loan], None, None]:
        """Each batch has a copy of its rows as they are when it is handed out."""
        residence = self.residence
        last_moment: tuple[int, int] | None = None

        def may_release() -> bool:
            return last_moment != self._moment or not is_training()

        with contextlib.closing(residence.serve(source, may_release)) as serving:
            for index in itertools.count():
                if self.residence is not residence:
                    raise InvalidInputError(
                        f"table {self.name!r} was changed in the store, and a later stream took that up; start anew"
                    )
                started = time.perf_counter()
                served = next(serving, None)
                if served is None:
                    return
                assert served.seating.slots is not None
                rows = self._buffers.empty((len(served.ids), self.shape[1]), _FLOAT32)
                residence.parameters.copy_weights(served.seating.slots[served.part], rows)
                last_moment = self._moment
                loan = Loan(next(self._loan_numbers), last_moment, served.ids, served.seating, served.part)
                self._counters.add(stall_seconds=time.perf_counter() - started)
                yield Batch(index, served.ids.copy(), rows, served.payload, False), loan

    def take_back(self, loan: Loan, gradient: Callable[[], np.ndarray | None]) -> None:
        """`gradient` gives it up. That is left for the next step, so that the caller may still clip it."""
        if loan.moment != self._moment:
            raise InvalidInputError(
                f"this gradient is for rows of {self.name!r} from before its last step, which may have changed them; "
                "fetch each batch after the step before it, and let nothing prefetch batches"
            )
        self._gradients[loan.number] = loan, gradient

    def drop_gradients(self) -> list[tuple[Loan, np.ndarray | None]]:
        """Returns them, in the order in which their rows were handed out."""
        returned = [self._gradients.pop(number) for number in sorted(self._gradients)]
        return [(loan, gradient()) for loan, gradient in returned]

    def _slots_of(self, loans: Sequence[Loan], ids: np.ndarray) -> np.ndarray:
        """If any of the rows may have left memory, they are all fetched again."""
        slots = [loan.seating.slots[loan.part] for loan in loans if loan.seating.slots is not None]
        if len(slots) == len(loans):
            return slots[0] if len(slots) == 1 else np.concatenate(slots)
        with contextlib.closing(self.residence.serve(iter([Asked(ids, {})]), lambda: False)) as serving:
            served = next(serving)
        assert served.seating.slots is not None
        return served.seating.slots[served.part]

    def step(self) -> None:
        residence = self.residence
        self.db._writable_store  # noqa: B018  (it raises now, and not after hours, at the commit)
        returned = self.drop_gradients()
        loans = [loan for loan, gradient in returned if gradient is not None]
        parts = [np.ascontiguousarray(gradient, _FLOAT32) for _, gradient in returned if gradient is not None]
        if not loans:
            raise InvalidInputError(
                f"no gradient has reached {self.name!r} since its last step; call backward() on a loss that uses a "
                "batch's rows, and fetch that batch outside torch.no_grad()"
            )
        ids = loans[0].ids if len(loans) == 1 else np.concatenate([loan.ids for loan in loans])
        gradients = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if gradients.shape != (len(ids), self.shape[1]) or len(ids) > _MAX_STEP_IDS:
            raise InvalidInputError(f"a step cannot take gradients of shape {gradients.shape} for {len(ids):,} ids")
        slots = self._slots_of(loans, ids)
        if len(self._erased):
            is_live = ~among(ids, self._erased)
            ids = ids[is_live]
            slots = slots[is_live]
            gradients = gradients[is_live]
        update = self.optimizer.update(self.steps + 1)
        bad = residence.parameters.apply(update, slots, gradients, self._count.counter)
        if bad is not None:
            raise InvalidInputError(
                f"the gradient of row {ids[bad]} of {self.name!r} is not finite, or too large to square; "
                "it was dropped, and no row has changed"
            )

    def _stage(self, tx: Transaction, overwrite: bool) -> tuple[Checkpoint, np.ndarray]:
        """Puts the rows into the transaction. Returns them, open, and the rows that are erased by now."""
        residence = self.residence
        staging = tx._open_staging()
        older = residence.checkpoint
        newest = tx._state.tables.get(self.name)
        is_alike = newest and (newest.dtype, newest.row_shape) == (older.record.dtype, older.record.row_shape)
        base = newest if newest and is_alike else older.record
        erased = erased_rows(staging.folder, tx._state, base)
        if not overwrite and not (newest and newest.lineage in self._tried_lineages):
            commits.check_unchanged(staging, self.name, older.weights, newest, erased)
        record = OptimizerRecord(self.optimizer.name, self.steps, dict(self.optimizer.settings))
        lineage = new_id()
        self._tried_lineages.add(lineage)
        table = commits.written(staging, self.name, residence, base, record, erased, lineage, self._counters)
        tx._set("table", self.name, table)
        return Checkpoint(staging.folder, self.name, table, self.means.io), erased

    def close(self, discard: bool) -> None:
        if self.uncommitted and not discard:
            raise InvalidInputError(
                f"embedding {self.name!r} has {self.uncommitted:,} steps that are not committed, so it stays open; "
                "call commit(), or close(discard=True)"
            )
        self._count.committed = self.steps
        self._is_closed = True
        self._let_go()

    def leave(self, has_failed: bool) -> None:
        """Ends a `with` block. After an error it stays open if it has steps, for the caller to commit or discard."""
        if not (has_failed or self._is_closed):
            commit([self], None, overwrite=False)
        if not self.uncommitted:
            self.close(discard=False)


def commit(trainers: Sequence[RowTrainer], tables: Mapping[str, Any] | None, overwrite: bool) -> None:
    """One commit, of those that have steps and of the other `tables`. If it fails, they keep their steps."""
    tables = {} if tables is None else tables
    if not isinstance(tables, Mapping):
        raise InvalidInputError(f"tables must be a dict of arrays by name, not {tables!r:.60}")
    trainers = list(dict.fromkeys(trainers))
    names = [*(trainer.name for trainer in trainers), *tables]
    if len({trainer.db.path for trainer in trainers}) > 1:
        raise InvalidInputError("only embeddings of one store can share a commit")
    if len(set(names)) < len(names):
        raise InvalidInputError(f"a commit can write each table only once, but it was given {names}")
    for trainer in trainers:
        trainer._check_usable()
    changed = [trainer for trainer in trainers if trainer.uncommitted]
    if not (changed or tables):
        return
    with (changed or trainers)[0].db.write() as tx:
        for name, rows in tables.items():
            tx.put(name, rows, of=None if name in tx._state.tables else "nothing")
        staged = [trainer._stage(tx, overwrite) for trainer in changed]
    for trainer, (checkpoint, erased) in zip(changed, staged, strict=True):
        trainer.residence.committed(checkpoint)
        trainer._erased = erased
        trainer._resets = False
        trainer._tried_lineages.clear()
        trainer._count.committed = trainer.steps
