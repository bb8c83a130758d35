"""Plan: what users replay."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._arrays import whole_number
from .._sizes import Size
from ..delivery.device import DeviceTier
from ..delivery.hot import HotChoice, HotRows, device_bytes_of, rows_on_device
from ..errors import InvalidInputError, NotFoundError, StalePlanError
from ..io.backend import check_io
from ..io.buffers import BufferPool
from ..io.readers import Backend
from ..io.stats import Counters, PlanStats
from ..io.threads import Threads
from ..storage import blobs
from ..storage.records import PlanRecord
from ..storage.state import State
from ..storage.store import Store
from . import analysis, order
from .replay import Epoch, Steps
from .tiers import Tiers
from .trace import Trace

if TYPE_CHECKING:
    import torch


class _OpenPlan(NamedTuple):
    backend: Backend
    record: PlanRecord
    trace: Trace
    tables: list[Tiers]


class Plan:
    """A stored epoch; get one from `db.create_plan` or `db.plan`. It can be pickled.

    Keep the handle: its first epoch loads the hot rows, and later ones reuse them. It follows `refresh_plan`.
    """

    def __init__(self, store: Store, name: str, record: PlanRecord, io: str) -> None:
        self._store = store
        self._name = name
        self._record = record
        self._io = check_io(io)
        self._backend: Backend | None = None
        with store.reopening(f"plan {name!r}"):
            self._pin = blobs.pin(store.data, record.trace.offsets) if record.trace.is_temporary else None
        self._counters = Counters()
        self._hot = HotRows(self._counters)
        self._pools: dict[str, BufferPool] = {}

    def __reduce__(self) -> tuple:
        return Plan, (self._store, self._name, self._record, self._io)

    def __repr__(self) -> str:
        return f"<featuredb.Plan {self._name!r} batches={len(self)} layout={self._record.layout!r}>"

    def __len__(self) -> int:
        return self._record.trace.batches

    @property
    def name(self) -> str:
        return self._name

    @property
    def tables(self) -> list[str]:
        return [table.name for table in self._record.trace.tables]

    @property
    def window(self) -> int:
        """How many adjacent batches are read together, and stay together in a shuffle."""
        self._follow(self._store.catalog.read())
        return self._record.window

    @property
    def stats(self) -> PlanStats:
        backend = self._backend or Trace(self._store.data, self._record.trace, self._io).backend
        return PlanStats(backend.io, backend.reason, **self._counters.read())

    def _follow(self, state: State) -> PlanRecord:
        record = state.plans.get(self._name)
        if record is None or record.trace != self._record.trace:
            raise NotFoundError(f"plan {self._name!r} is gone: it was dropped or replaced after this handle was opened")
        self._record = record
        return record

    def _open(self, state: State) -> _OpenPlan:
        record = self._follow(state)
        folder = self._store.data
        analysis.require_origins(state, self._name, record)
        stale = analysis.stale_tables(state, record)
        if stale:
            raise StalePlanError(
                f"plan {self._name!r} is stale: table {stale[0]!r} was replaced, updated or dropped after it was "
                f"built; db.refresh_plan({self._name!r}) repacks it without sampling again"
            )
        trace = Trace(folder, record.trace, self._io)
        tables = [
            Tiers(folder, trace, number, laid, state.tables[name], self._io, record.gap_bytes)
            for number, (name, laid) in enumerate(zip(self.tables, record.tables, strict=True))
        ]
        backends = [*(table.rows.backend for table in tables), trace.backend]
        self._backend = next((backend for backend in backends if backend.reason), trace.backend)
        return _OpenPlan(self._backend, record, trace, tables)

    def epoch(
        self,
        number: int = 0,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        uneven: str = "pad",
        start: int = 0,
        prefetch: int = 4,
        device: str | int | torch.device | None = None,
        device_memory: Size = 0,
        threads: int | None = None,
    ) -> Epoch:
        """Iterate over the batches, as of this moment, reading `prefetch` of them ahead on up to `threads` cores.

        With `shuffle`, the order depends only on `seed`, `number`, the batch count and the window. Each of
        `world_size` ranks takes a contiguous share; `uneven` ("pad", "drop" or "keep") settles the remainder, and
        `start` skips what this rank has consumed. With a torch `device`, features are tensors there, and the hottest
        `device_memory` of the hot rows live there in place of the host.

        Raises:
            StalePlanError: its table, or what it was sampled from, has changed.
            NotFoundError: it was dropped or replaced.

        Example:
            for number in range(3):
                for batch in plan.epoch(number, shuffle=True):
                    step(batch.features)
        """
        share = order.RankShare(len(self), rank, world_size, uneven)
        if whole_number(start, "start") > share.length:
            raise InvalidInputError(f"start={start} is past the end of this rank's {share.length} batches")
        reading: dict[str, Any] = {
            "prefetch": prefetch,
            "device": device,
            "device_memory": device_memory,
            "threads": threads,
        }
        return self._replay(number, share.numbers(start), share.world_size > 1, shuffle=shuffle, seed=seed, **reading)

    def _replay(
        self,
        number: int,
        chosen: Iterable[tuple[int, bool]],
        is_shared: bool,
        *,
        shuffle: bool,
        seed: int,
        prefetch: int,
        device: Any,
        device_memory: Size,
        threads: int | None,
    ) -> Epoch:
        """Of some batches, as `RankShare.numbers` gives them. `is_shared` is whether other processes replay too."""
        number = whole_number(number, "the epoch's number")
        seed = whole_number(seed, "seed", None)
        prefetch = min(whole_number(prefetch, "prefetch"), len(self))
        budget = Threads.of(threads)
        backend, record, trace, tables = self._store.open_current(self._open)
        every = order.shuffled(len(self), record.window, seed, number) if shuffle else np.arange(len(self))
        listed = np.fromiter(chosen, [("number", np.int64), ("is_padding", bool)])

        device_bytes = device_bytes_of(device, device_memory, record.forecast.table_bytes)
        tier = DeviceTier.of(device)
        on_device = []
        hot_bytes = sum(table.record.hot_rows * table.rows.record.sent_row_bytes for table in tables)
        for table, laid in zip(tables, record.tables, strict=True):
            moved = rows_on_device(laid.hot_rows, device_bytes, hot_bytes)
            choice = HotChoice(f"{laid.index.id:016x}", laid.hot_rows, moved, table.hot_ids)
            on_host, held = self._hot.load(table.rows, choice, tier, is_shared, budget)
            table.source.set_hot(on_host, moved)
            on_device.append(held)
        steps = Steps(trace, tables, record.window, prefetch, tier, on_device, self._pools)
        return Epoch(steps, every[listed["number"]], listed["is_padding"], backend, prefetch, budget, self._counters)

    def explain(self) -> dict[str, Any]:
        """The layout, where each byte goes, and what an epoch will read, in types that JSON takes.

        Example:
            print(plan.explain()["predicted_bytes"])
        """
        state = self._store.catalog.read()
        return analysis.explanation(state, self._follow(state))

    def analyze(self, progress: bool | None = None) -> dict[str, Any]:
        """Go over the trace again, for its skew and for what other budgets would give, in types that JSON takes.

        `progress` shows bars: always, never, or by default on a terminal.

        Example:
            print(plan.analyze()["by_memory"])
        """
        store = self._store
        return store.open_current(lambda state: analysis.analysis(store.data, state, self._follow(state), progress))
