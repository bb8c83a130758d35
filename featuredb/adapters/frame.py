"""PyTorch Frame: a batch's columns as `TensorFrame`s, with the statistics that its encoders need."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch_frame import TensorFrame, stype
from torch_frame.data import MultiEmbeddingTensor, StatType
from torch_geometric.data import HeteroData

from .. import Database, InvalidInputError, Snapshot
from ..loader.rows import Attributes, RowSource
from ..loader.view import StoreView
from ..storage import meanings
from .pyg.objects import outline

_CONSTANT = "__const__"  # for a node type without columns, since a frame needs one
_SECOND_NANOSECONDS = 10**9
_STYPES = {meanings.CATEGORIES: stype.categorical, meanings.ENCODED_TEXT: stype.embedding}


class _Columns(NamedTuple):
    """Those of one table."""

    attr: str
    statistics: dict[str, dict[StatType, Any]]
    places: list[torch.Tensor]
    """For categories: each code's place among those that were seen, or -1. The last entry serves the code -1."""

    def of(self, store: Any) -> torch.Tensor:
        if self.attr not in store:
            raise InvalidInputError(f"the batch lacks {self.attr!r}, which its frame needs; add that to attrs=")
        rows = store[self.attr]
        if not self.places:
            return (rows[:, None] if rows.dim() == 1 else rows.flatten(1)).float()
        by_column = zip(self.places, rows.T, strict=True)
        return torch.stack([places.to(rows.device)[codes] for places, codes in by_column], 1)


def _of_numbers(mean: Any, std: Any, quantiles: list[float]) -> dict[StatType, Any]:
    return {StatType.MEAN: mean, StatType.STD: std, StatType.QUANTILES: quantiles}


def _columns(view: StoreView, row: RowSource, kind: stype, until: Any) -> _Columns:
    if kind == stype.embedding:
        return _Columns(row.attr, {row.attr: {StatType.EMB_DIM: view.state.tables[row.table].row_shape[0]}}, [])
    columns = _Columns(row.attr, {}, [])
    for heading, found in view.snapshot.statistics(row.table, until).items():
        name = heading if row.by == "n_id" else f"{row.attr}_{heading}"  # a history may repeat a heading
        if found.categories is None:
            columns.statistics[name] = _of_numbers(found.mean, found.std, list(found.quantiles))
            continue
        seen = {category: count for category, count in found.categories.items() if count}
        columns.statistics[name] = {StatType.COUNT: (list(seen), list(seen.values()))}
        is_seen = torch.tensor([*found.categories.values(), 0]) > 0
        columns.places.append(torch.where(is_seen, is_seen.cumsum(0) - 1, -1))
    return columns


class Frames:
    """A loader's `transform`, which gives batches the form that RelBench's models take.

    Each node type gets `tf`, of its `x`, categories, encoded texts and histories. `time` and `seed_time` become
    seconds, and a task's `target` is `y` too. The statistics, in `col_stats_dict`, come from the rows of `db` up to
    `until`, and a category that those lack counts as missing. `data` has the types and empty frames, for a model.

    Example:
        frames = Frames(db, until="2010-01-01")
        loader = NeighborLoader(db, [32, 32], task=("churn", "train"), batch_size=512, transform=frames)
    """

    def __init__(self, db: Database | Snapshot, until: Any = None) -> None:
        view = StoreView(db, "graph")
        if view.is_homogeneous:
            raise InvalidInputError("frames are for a store with node types; import its tables as Nodes with a type")
        attributes = Attributes(view, None)
        tables = view.state.tables
        self._columns: dict[Any, dict[stype, list[_Columns]]] = {node_type: {} for node_type in view.num_nodes}
        for row in [*(row for row in attributes.rows if row.by == "n_id"), *attributes.histories]:
            role = tables[row.table].meaning.role
            if role in (meanings.FEATURES, *_STYPES) or row in attributes.histories:
                kind = _STYPES.get(role, stype.numerical)
                self._columns[row.owner].setdefault(kind, []).append(_columns(view, row, kind, until))
        self.col_stats_dict = {node_type: self._statistics(node_type) for node_type in self._columns}
        times = [table.meaning for table in tables.values() if table.meaning.role == meanings.TIME]
        ticks = [(time, _SECOND_NANOSECONDS // meanings.NANOSECONDS[time.unit]) for time in times if time.unit]
        self._node_ticks = {time.owner: count for time, count in ticks if time.per == meanings.NODE}
        """In a second. Seeds count as the graph's finest times do, or else as their task's."""
        graph_ticks = [count for time, count in ticks if time.per != meanings.ITEM]
        self._seed_ticks = max(graph_ticks or [count for _, count in ticks], default=1)
        self.data = outline(view, attributes)
        for node_type, store in self.data.node_items():
            no_rows = {
                attr: torch.empty_like(rows[:0], device="cpu") for attr, rows in store.items() if attr != "num_nodes"
            }
            store.tf = self._frame(node_type, no_rows, torch.empty(0))

    def _statistics(self, node_type: str) -> dict[str, dict[StatType, Any]]:
        found: dict[str, dict[StatType, Any]] = {}
        for group in self._columns[node_type].values():
            for columns in group:
                found |= columns.statistics
        return found or {_CONSTANT: _of_numbers(1.0, 0.0, [1.0] * 5)}

    def _frame(self, node_type: str, store: Any, ids: torch.Tensor) -> TensorFrame:
        features: dict[stype, Any] = {}
        names = {}
        for kind, group in self._columns[node_type].items():
            parts = [columns.of(store) for columns in group]
            features[kind] = torch.cat(parts, 1)
            names[kind] = [name for columns in group for name in columns.statistics]
            if kind == stype.embedding:
                offsets = torch.tensor([0, *(part.shape[1] for part in parts)], device=ids.device).cumsum(0)
                features[kind] = MultiEmbeddingTensor(len(ids), len(parts), features[kind], offsets)
        if not features:
            features[stype.numerical] = torch.ones(len(ids), 1, device=ids.device)
            names[stype.numerical] = [_CONSTANT]
        return TensorFrame(features, names)

    def __call__(self, batch: HeteroData) -> HeteroData:
        for node_type, store in batch.node_items():
            store.tf = self._frame(node_type, store, store.n_id)
            for attr, ticks in (("time", self._node_ticks.get(node_type, 1)), ("seed_time", self._seed_ticks)):
                if attr in store and ticks > 1:
                    store[attr] = store[attr] // ticks
            if "target" in store:
                store.y = store.target
        return batch
