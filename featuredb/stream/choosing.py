"""What a stream decides from a few of its batches: which rows are hot, and how to read the others."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import xxhash

from .._arrays import as_flat_ids, slices_of
from ..io.backend import ReadCost
from ..io.buffers import aligned_bytes
from ..io.jobs import predict
from ..io.lanes import HotIndex
from ..io.native import PAGE_BYTES, page_ceil
from ..io.shared import shared_bytes
from ..io.stats import Counters
from ..storage.state import State
from . import costs, ranking, speeds
from .lanes import NOMINAL_DEVICE, Lanes
from .learning import AskedIds, Learner, counted_tables
from .options import ID_STEP, Budget, Options
from .parcels import Parcel
from .ranking import Ranking

_PREDICTED_BATCHES = 4
_NO_IDS = np.empty(0, np.int64)
_FEWER_MISSES = 0.95  # a new ranking is costed only if it leaves at most this share of the present one's misses
_RENEWAL_GAIN = 1.01  # what new hot rows must win by
_DEGREE_BYTES = 2  # for each row, while it is ranked
_ENDLESS = 1 << 40  # batches


@dataclasses.dataclass(frozen=True)
class Decision:
    names: list[str]
    load: costs.Load
    budget: Budget
    choice: costs.Choice
    probed: int
    is_measured: bool
    indexes: dict[str, HotIndex] = dataclasses.field(default_factory=dict)
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    """What each table's hot rows were ranked by."""


def _with_curves(load: costs.Load, curves: list[ranking.Curve]) -> costs.Load:
    tables = [dataclasses.replace(table, hits=curve) for table, curve in zip(load.tables, curves, strict=True)]
    return dataclasses.replace(load, tables=tables)


def _asked(names: list[str], probe: list[Parcel]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([_NO_IDS, *(parcel.ids.get(name, _NO_IDS) for parcel in probe)]) for name in names}


def _most_hot(table: costs.Demand, budget: Budget) -> int:
    return min((budget.memory + budget.device) // max(table.row_bytes, 1), table.rows)


def _trial_size(held: HotIndex, table: costs.Demand, budget: Budget) -> int:
    """The number of hot rows for which a learned ranking is both tuned and judged."""
    return max(held.count, _most_hot(table, budget) // 2)


class Chooser:
    def __init__(self, folder: Path, state: State, options: Options, lanes: Lanes, counters: Counters) -> None:
        self._folder = folder
        self._state = state
        self._options = options
        self._lanes = lanes
        self._counters = counters
        self.learner: Learner | None = None
        """From the first decision on, if any table's hot rows may change."""

    def _demand(self, name: str, probe: list[Parcel], is_counted: bool) -> costs.Demand:
        record = self._state.tables[name]
        asked = [parcel.ids.get(name, _NO_IDS) for parcel in probe]
        mean_count = sum(map(len, asked)) / max(len(asked), 1)
        predicted = list(filter(len, asked))[:_PREDICTED_BATCHES]
        reads = np.zeros(2)
        if predicted and not self._lanes.are_mapped:
            reads = np.sum([predict(self._lanes[name].rows.source, ids) for ids in predicted], 0)
            reads = reads * mean_count / sum(map(len, predicted))
        curve = ranking.in_order(record.rows).curve
        direct = ReadCost(*reads)
        return costs.Demand(record.rows, record.row_bytes, mean_count, direct, curve, record.sent_row_bytes, is_counted)

    def first(self, probe: list[Parcel], batches: int | None, epoch: int | None, is_all: bool) -> Decision:
        """`batches` and `epoch` are as in `costs.Load`. With `is_all`, there are no batches but those of `probe`."""
        names = list(self._lanes)
        options = self._options
        records = self._state.tables
        asked_budget = options.budget(sum(records[name].nbytes for name in names))
        budget = asked_budget if options.scratch or self._lanes.are_mapped else asked_budget._replace(disk=0)
        free_to_learn = {name: records[name] for name in names if name not in options.hot}
        counted = {} if is_all or self._lanes.are_mapped else counted_tables(free_to_learn, budget.memory)
        devices = [lane.device for lane in self._lanes.values() if lane.device]
        device = min(devices, default=NOMINAL_DEVICE)
        load = costs.Load(
            tables=[self._demand(name, probe, name in counted) for name in names],
            parcel_bytes=sum(parcel.squeezed_bytes() for parcel in probe) / max(len(probe), 1),
            object_bytes=max((parcel.object_bytes for parcel in probe), default=0),
            batches=batches,
            epoch=epoch,
            device=device,
            speeds=speeds.measured(options, budget.disk, device) if devices else speeds.nominal(device),
        )
        decision = Decision(names, load, budget, costs.mapped(load), len(probe), bool(devices))
        if self._lanes.are_mapped:
            return decision
        if counted:
            tables = [table for table in load.tables if table.is_counted]
            most_bytes = min(budget.memory + budget.device, sum(table.nbytes for table in tables))
            asked_bytes = max(sum(table.asked * table.row_bytes for table in tables), 1)
            shared_name = f"featuredb-{self._identity(decision)}-requests" if options.share else None
            self.learner = Learner(counted, most_bytes / asked_bytes, shared_name)
        asked = _asked(names, probe)
        decision = self._with_hot_rows(decision, asked, lambda: self._first_rankings(decision, asked, is_all))
        if budget != asked_budget and costs.choose(decision.load, asked_budget).method == "packing":
            warnings.warn(
                f"disk={options.disk!r} would make this stream faster, but neither the store's folder nor the "
                "temporary one is both writable and on a disk; name a folder with scratch=",
                stacklevel=2,
            )
        return decision

    def _first_rankings(self, decision: Decision, asked: AskedIds, is_all: bool) -> dict[str, Ranking]:
        """For each table, the ranking that serves the first batches best."""
        load = decision.load
        budget = decision.budget
        degrees: dict[tuple[str, ...], np.ndarray] = {}
        best = {}
        room_bytes = budget.memory
        tables = dict(zip(asked, load.tables, strict=True))
        for name in sorted(tables, key=lambda name: -tables[name].nbytes):
            table = tables[name]
            ids = asked[name]
            most = (budget.memory + budget.device) // max(table.row_bytes, 1)
            if name in self._options.hot:
                best[name] = ranking.listed(self._options.hot[name], table.rows, ids, most)
                continue
            found = [ranking.by_requests(table.rows, ids, is_all)]
            graphs = ranking.graphs_from(name, self._state)
            unranked_bytes = load.expected_batches * table.asked * max(table.row_bytes, PAGE_BYTES)
            edge_bytes = sum(graph.edges.nbytes for graph in graphs.values())
            is_worth_it = not is_all and table.rows > most / 4 and edge_bytes < unranked_bytes
            key = tuple(graphs)
            if graphs and is_worth_it and key not in degrees and _DEGREE_BYTES * table.rows <= room_bytes:
                room_bytes -= _DEGREE_BYTES * table.rows
                degrees[key] = ranking.out_degrees(self._folder, graphs.values(), self._options.io, self._counters)
            if key in degrees:
                found.append(ranking.by_degree(degrees[key], table.rows, ids))
            best[name] = max(found, key=lambda candidate: candidate.curve(min(most, table.rows) / 2))
        return {name: best[name] for name in asked}

    def _learned_rankings(self, present: Decision, asked: AskedIds) -> dict[str, Ranking]:
        assert self.learner
        rankings = {}
        for name, table in zip(present.names, present.load.tables, strict=True):
            index = present.indexes[name]
            ids = asked.get(name, _NO_IDS)
            if name in self._options.hot:
                rankings[name] = ranking.listed(
                    self._options.hot[name], table.rows, ids, _most_hot(table, present.budget)
                )
            elif name in self.learner.requests and len(ids):
                size = _trial_size(index, table, present.budget)
                rankings[name] = ranking.by_counts(self.learner.requests[name], index, ids, size)
            else:
                curve = ranking.flat(index.count, table.hits(index.count), table.rows)
                rankings[name] = ranking.as_held(index, table.rows, curve, present.sources[name])
        return rankings

    def is_renewal_worth_it(self, present: Decision, batches_left: int, asked: AskedIds) -> bool:
        """Whether the counts would serve `asked` so much better that it pays, within so many batches, to load other
        hot rows and to fill the window anew."""
        learned = self._learned_rankings(present, asked)
        curves = []
        has_gained = False
        for name, table in zip(present.names, present.load.tables, strict=True):
            index = present.indexes[name]
            ids = asked.get(name, _NO_IDS)
            hits = index.holds(ids).mean() if len(ids) else table.hits(index.count)
            curves.append(ranking.flat(index.count, hits, table.rows))
            size = _trial_size(index, table, present.budget)
            has_gained |= table.is_counted and 1 - learned[name].curve(size) < _FEWER_MISSES * (1 - hits)
        if not has_gained or batches_left < 1:
            return False
        as_it_is = dataclasses.replace(_with_curves(present.load, curves), batches=_ENDLESS)
        renewed = _with_curves(present.load, [ranks.curve for ranks in learned.values()])
        renewed = dataclasses.replace(renewed, batches=batches_left)
        seconds = costs.choose(as_it_is, present.budget, present.choice.hot_rows).seconds
        return bool(costs.choose(renewed, present.budget).seconds * _RENEWAL_GAIN < seconds)

    def renewed(self, present: Decision, probe: list[Parcel]) -> Decision:
        """With the hot rows that the counts favour. `probe` is the next few batches."""
        assert self.learner
        self.learner.begin_generation()
        asked = _asked(present.names, probe)
        decision = self._with_hot_rows(present, asked, lambda: self._learned_rankings(present, asked))
        self.learner.end_renewal()
        return dataclasses.replace(decision, probed=len(probe))

    def _identity(self, decision: Decision) -> str:
        """The same in the processes that may share hot rows."""
        budget = decision.budget
        records = [self._state.tables[name] for name in decision.names]
        digest = xxhash.xxh3_128(repr([budget.memory, budget.device, records]).encode())
        for name in decision.names:
            for ids in slices_of(self._options.hot.get(name, _NO_IDS), ID_STEP):
                digest.update(as_flat_ids(ids).data)
            digest.update(name.encode())
        return digest.hexdigest()

    def _with_hot_rows(
        self, decision: Decision, asked: AskedIds, rank: Callable[[], Mapping[str, Ranking]]
    ) -> Decision:
        """Fills new indexes. Among processes that share them, the first to come ranks and chooses for all."""
        names = decision.names
        load = decision.load
        budget = decision.budget
        generation = self.learner.generation if self.learner else 0
        starts = np.cumsum([page_ceil(len(names)), *(page_ceil(HotIndex.bytes_for(t.rows, 2)) for t in load.tables)])
        curves = {}
        sources = dict.fromkeys(names, "another process")

        def indexes_in(memory: np.ndarray) -> list[HotIndex]:
            """`memory` starts with each table's number of tiers. What the indexes leave untouched takes no room."""
            places = zip(load.tables, memory[: len(names)].tolist(), starts, strict=False)
            return [
                HotIndex(table.rows, tiers, memory[start:][: HotIndex.bytes_for(table.rows, tiers)])
                for table, tiers, start in places
            ]

        def fill(memory: np.ndarray) -> None:
            rankings = rank()
            curves.update({name: ranks.curve for name, ranks in rankings.items()})
            sources.update({name: ranks.source for name, ranks in rankings.items()})
            ranked = _with_curves(load, list(curves.values()))
            counts = list(zip(costs.device_rows(ranked, budget), costs.choose(ranked, budget).hot_rows, strict=True))
            memory[: len(names)] = [bool(on_device) + bool(hot) for on_device, hot in counts]
            for index, ranks, (on_device, hot) in zip(indexes_in(memory), rankings.values(), counts, strict=True):
                if on_device:
                    index.mark(0, ranks.first(on_device), on_device)
                if hot:
                    index.mark(index.tiers - 1, ranks.first(hot), hot - on_device)
            if self.learner and generation:
                self.learner.begin_period()

        nbytes = int(starts[-1])
        shared_name = f"featuredb-{self._identity(decision)}-{generation}"
        memory = shared_bytes(shared_name, nbytes, fill) if self._options.share else None
        if memory is None:
            memory = aligned_bytes(nbytes)
            fill(memory)
        indexes = dict(zip(names, indexes_in(memory), strict=True))
        for (name, index), table in zip(indexes.items(), load.tables, strict=True):
            if name not in curves:
                hits = index.holds(asked[name]).sum() / max(len(asked[name]), 1)
                curves[name] = ranking.flat(index.count, hits, table.rows)
        load = _with_curves(load, [curves[name] for name in names])
        choice = costs.choose(load, budget, [index.count for index in indexes.values()])
        return dataclasses.replace(decision, load=load, choice=choice, indexes=indexes, sources=sources)
