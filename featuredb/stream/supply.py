"""What a stream sets up once: its tables, its choice, its hot rows and its scratch."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from .._arrays import as_flat_ids, slices_of
from ..delivery.hot import HotRows
from ..delivery.prefetch import Step
from ..io.backend import choose_backend
from ..io.buffers import aligned_bytes
from ..io.jobs import predict
from ..io.lanes import HotIndex, NativeLane
from ..io.native import PAGE_BYTES, page_ceil
from ..io.shared import shared_bytes
from ..io.stats import Counters
from ..storage.scratch import Scratch
from ..storage.state import State
from . import costs, ranking
from .lanes import NOMINAL_DEVICE, Lanes
from .options import ID_STEP, Budget, Options
from .parcels import Intake, Parcel
from .sweep import Sweep

_PREDICTED_BATCHES = 4
_NO_IDS = np.empty(0, np.int64)


@dataclasses.dataclass(frozen=True)
class Decision:
    names: list[str]
    load: costs.Load
    budget: Budget
    choice: costs.Choice
    sources: dict[str, str]
    """What each table's hot rows were ranked by."""
    probed: int
    is_measured: bool


class Supply:
    """It serves one run of batches at a time. `batches` and `epoch` are as in `costs.Load`."""

    def __init__(self, folder: Path, state: State, options: Options, counters: Counters) -> None:
        self._folder, self._state, self._options, self._counters = folder, state, options, counters
        self.batches: int | None = None
        self.epoch: int | None = None
        self.is_kept = False
        """Whether another run of batches may follow this one."""
        self.lanes = Lanes(folder, state, options)
        self.decision: Decision | None = None
        self._indexes: dict[str, HotIndex] = {}
        self._files: list[Scratch] = []
        self._spill: Scratch | None = None
        self._is_ready = False

    def open(self, intake: Intake) -> None:
        """Opens the tables that have been named, unless the choice is made."""
        if self.decision is None:
            self.lanes.open(list(intake.tables))

    def close(self) -> None:
        """Once nothing reads. The traceback of an error may still refer to the scratch, which must go regardless."""
        self._close_scratch()
        self.lanes.clear()
        self._indexes.clear()

    def _close_scratch(self) -> None:
        while self._files:
            self._files.pop().data.close()

    def _scratch(self, nbytes: int) -> Scratch:
        assert self._options.scratch is not None
        self._files.append(scratch := Scratch(self._options.scratch, nbytes))
        choose_backend(self._options.io, [scratch], may_map=False)
        return scratch

    def _demand(self, name: str, probe: list[Parcel]) -> costs.Demand:
        record, asked = self._state.tables[name], [parcel.ids.get(name, _NO_IDS) for parcel in probe]
        count, some = sum(map(len, asked)) / max(len(asked), 1), list(filter(len, asked))[:_PREDICTED_BATCHES]
        reads = np.zeros(2)
        if some and not self.lanes.are_mapped:
            reads = (
                np.sum([predict(self.lanes[name].rows.source, ids) for ids in some], 0) * count / sum(map(len, some))
            )
        curve = ranking.in_order(record.rows).curve
        return costs.Demand(record.rows, record.row_bytes, count, (reads[0], reads[1]), curve, record.sent_row_bytes)

    def _rankings(self, load: costs.Load, budget: Budget, asked: dict[str, np.ndarray], is_all: bool) -> dict:
        """For each table, the ranking that serves the first batches best."""
        degrees: dict[tuple[str, ...], np.ndarray] = {}
        best, room = {}, budget.memory
        for (name, ids), table in sorted(zip(asked.items(), load.tables, strict=True), key=lambda t: -t[1].nbytes):
            most = (budget.memory + budget.device) // max(table.row_bytes, 1)
            if name in self._options.hot:
                best[name] = ranking.listed(self._options.hot[name], table.rows, ids, most)
                continue
            found = [ranking.by_requests(table.rows, ids, is_all)]
            graphs = ranking.graphs_from(name, self._state)
            unranked_bytes = load.horizon * table.asked * max(table.row_bytes, PAGE_BYTES)
            is_worth_it = (
                not is_all and table.rows > most / 4 and sum(g.edges.nbytes for g in graphs.values()) < unranked_bytes
            )
            if graphs and is_worth_it and (key := tuple(graphs)) not in degrees and 2 * table.rows <= room:
                room -= 2 * table.rows
                degrees[key] = ranking.out_degrees(self._folder, graphs.values(), self._options.io, self._counters)
            if tuple(graphs) in degrees:
                found.append(ranking.by_degree(degrees[tuple(graphs)], table.rows, ids))
            best[name] = max(found, key=lambda each: each.curve(min(most, table.rows) / 2))
        return {name: best[name] for name in asked}

    def _identity(self, names: list[str], budget: Budget) -> str:
        """The same in the processes that may share hot rows."""
        digest = xxhash.xxh3_128(repr([budget.memory, budget.device, [self._state.tables[n] for n in names]]).encode())
        for name in names:
            for ids in slices_of(self._options.hot.get(name, _NO_IDS), ID_STEP):
                digest.update(as_flat_ids(ids).data)
            digest.update(name.encode())
        return digest.hexdigest()

    def _choose_hot(self, first: Decision, probe: list[Parcel], is_all: bool) -> Decision:
        """Fills the indexes. Among processes that share them, the first to come chooses for all."""
        names, load, budget = first.names, first.load, first.budget
        asked = {name: np.concatenate([_NO_IDS, *(p.ids.get(name, _NO_IDS) for p in probe)]) for name in names}
        starts = np.cumsum([page_ceil(len(names)), *(page_ceil(HotIndex.bytes_for(t.rows, 2)) for t in load.tables)])
        curves, sources = {}, dict.fromkeys(names, "another process")

        def indexes(memory: np.ndarray) -> list[HotIndex]:
            """It starts with each table's number of tiers. What they leave untouched takes no room."""
            places = zip(load.tables, memory[: len(names)].tolist(), starts, strict=False)
            return [
                HotIndex(t.rows, tiers, memory[at:][: HotIndex.bytes_for(t.rows, tiers)]) for t, tiers, at in places
            ]

        def fill(memory: np.ndarray) -> None:
            rankings = self._rankings(load, budget, asked, is_all)
            curves.update({name: each.curve for name, each in rankings.items()})
            sources.update({name: each.source for name, each in rankings.items()})
            ranked = _with_curves(load, list(curves.values()))
            counts = list(zip(costs.device_rows(ranked, budget), costs.choose(ranked, budget).hot_rows, strict=True))
            memory[: len(names)] = [bool(moved) + bool(hot) for moved, hot in counts]
            for index, each, (moved, hot) in zip(indexes(memory), rankings.values(), counts, strict=True):
                if moved:
                    index.mark(0, each.first(moved), moved)
                if hot:
                    index.mark(index.tiers - 1, each.first(hot), hot - moved)

        nbytes = int(starts[-1])
        memory = (
            shared_bytes(f"featuredb-{self._identity(names, budget)}", nbytes, fill) if self._options.share else None
        )
        if memory is None:
            fill(memory := aligned_bytes(nbytes))
        self._indexes = dict(zip(names, indexes(memory), strict=True))
        for (name, index), table in zip(self._indexes.items(), load.tables, strict=True):
            if name not in curves:
                cold = NativeLane(self.lanes[name].rows.source, index).cold(asked[name])[0]
                hits = 1 - len(cold) / max(len(asked[name]), 1)
                curves[name] = ranking.Curve(np.array([0, index.count, table.rows]), np.array([0, hits, 1]))
        load = _with_curves(load, [curves[name] for name in names])
        choice = costs.choose(load, budget, [index.count for index in self._indexes.values()])
        return dataclasses.replace(first, load=load, choice=choice, sources=sources)

    def decide(self, intake: Intake) -> Decision:
        """From the first batches, once."""
        if self.decision is not None:
            return self.decision
        probe = intake.probe()
        self.open(intake)
        names, options, is_all = list(self.lanes), self._options, intake.has_ended and not self.is_kept
        devices = [lane.device for lane in self.lanes.values() if lane.device]
        load = costs.Load(
            [self._demand(name, probe) for name in names],
            sum(parcel.squeezed_bytes() for parcel in probe) / max(len(probe), 1),
            max((parcel.own_bytes for parcel in probe), default=0),
            max(intake.count, 1) if is_all else self.batches and max(self.batches, intake.count),
            self.epoch,
            min(devices, default=NOMINAL_DEVICE),
        )
        budget = options.budget(sum(self._state.tables[name].nbytes for name in names))
        decision = Decision(names, load, budget, costs.mapped(load), {}, len(probe), bool(devices))
        if not self.lanes.are_mapped:
            usable = budget if options.scratch else budget._replace(disk=0)
            decision = self._choose_hot(dataclasses.replace(decision, budget=usable), probe, is_all)
            if usable != budget and costs.choose(decision.load, budget).method == "packing":
                warnings.warn(
                    f"disk={options.disk!r} would make this stream faster, but neither the store's folder nor the "
                    "temporary one is both writable and on a disk; name a folder with scratch=",
                    stacklevel=2,
                )
        self.decision = decision
        return decision

    def _prepare(self, decision: Decision) -> None:
        choice, hot = decision.choice, HotRows(self._counters)
        self._close_scratch()  # that of an attempt which failed
        for name, index in self._indexes.items():
            if index.count:
                shared_name = xxhash.xxh3_128(repr(self._state.tables[name]).encode())
                shared_name.update(index.memory.data if self._options.share else b"")
                self.lanes[name].load_hot(index, shared_name.hexdigest(), hot)
        if sweep := choice.sweep:
            for name, blocks in zip(decision.names, sweep.blocks, strict=True):
                if blocks:
                    place = (self._scratch if choice.method == "packing" else aligned_bytes)(
                        blocks.total * blocks.nbytes
                    )
                    self.lanes[name].add_blocks(place, blocks, sweep.ranges)
            self._spill = self._scratch(sweep.spill_bytes) if sweep.spill_bytes else None
        self._counters.add(scratch_bytes=int(choice.scratch_bytes))
        self._is_ready = True

    def _is_too_short(self, intake: Intake) -> bool:
        """Whether a loader's run of batches is best read directly. Setting up reads at least as much as memory holds,
        so runs of a few batches go without until they have read that much themselves."""
        if self.decision is not None or not self.is_kept:
            return False
        intake.look_ahead()
        memory = self._options.budget(sum(table.nbytes for table in intake.tables.values())).memory
        return intake.has_ended and self._counters.read().get("bytes_read", 0) < memory

    def steps(self, intake: Intake) -> Iterator[Step | None]:
        """The first batch is read as it is, so that it need not wait for the rest to be set up."""
        if intake.peek():
            yield self.lanes.direct_step(intake.pop())
            yield None
        decision = None if self._is_too_short(intake) else self.decide(intake)
        if decision and intake.peek():
            if not self._is_ready:
                self._prepare(decision)
            if shape := decision.choice.sweep:
                yield from Sweep(self.lanes, decision.names, shape, self._spill, self._options.prefetch + 2).steps(
                    intake
                )
        while intake.peek():
            yield self.lanes.direct_step(intake.pop())
        intake.finish()


def _with_curves(load: costs.Load, curves: list[ranking.Curve]) -> costs.Load:
    tables = [dataclasses.replace(table, hits=curve) for table, curve in zip(load.tables, curves, strict=True)]
    return dataclasses.replace(load, tables=tables)
