"""A PyG neighbour sampler that reads the graph where it lies, and samples in PyG's form."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NegativeSampling, NumNeighbors, SamplerOutput

from ... import Database, InvalidInputError, Snapshot
from ..._arrays import as_array, as_flat_ids
from ...delivery.words import packed
from ...loader.negatives import NegativeRule
from ...loader.neighborhoods import Marks, Neighborhoods, NeighborRules, Targets
from ...loader.view import StoreView, ends
from ...sampling.relation import find_pairs
from ...sampling.walk import Subgraph
from ...storage.meanings import WEIGHT
from .._rows import tensor_of


def random_seed(generator: torch.Generator | None = None) -> int:
    """None is torch's own, which `torch.manual_seed` sets and which a DataLoader seeds apart in each worker."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def rules_of(num_neighbors: Any, subgraph_type: Any = "directional", **others: Any) -> NeighborRules:
    if isinstance(num_neighbors, NumNeighbors):
        default = num_neighbors.default
        num_neighbors = num_neighbors.values
        if default is not None:
            num_neighbors = collections.defaultdict(default.copy, num_neighbors)
    if isinstance(num_neighbors, dict):  # PyG also spells a type "a__to__b"
        spelled = {tuple(key.split("__")): hops for key, hops in num_neighbors.items() if isinstance(key, str)}
        typed = {(key[0], "to", key[1]) if len(key) == 2 else key: hops for key, hops in spelled.items()}
        num_neighbors = num_neighbors | typed
    return NeighborRules(num_neighbors, getattr(subgraph_type, "value", subgraph_type), **others)


def negative_rule(given: Any) -> NegativeRule | None:
    try:
        rule = NegativeSampling.cast(given)
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"neg_sampling={given!r} cannot be used: {error}") from error
    if rule is None:
        return None
    return NegativeRule(rule.is_triplet(), rule.amount, rule.src_weight, rule.dst_weight)


def _restore_ids(neighborhoods: Neighborhoods, both: Any, sampled: Any, key: Any) -> None:
    """PyG drops the ids of typed edges as it mirrors them. As in its untyped graphs, an edge that is its own type's
    mirror shares the id. One that mirrors another type is looked up. If any is missing, none is kept."""
    wanted, drawn = (np.stack([out.row[key].numpy(), out.col[key].numpy()]) for out in (both, sampled))
    ids = sampled.edge[key].numpy()
    src, relation, dst = key
    if src == dst and not relation.startswith("rev_") and (dst, f"rev_{relation}", src) not in sampled.row:
        drawn = np.hstack([drawn, drawn[::-1]])
        ids = np.tile(ids, 2)
    e_id = np.append(ids, -1)[find_pairs(wanted, drawn)]
    rest = np.flatnonzero(e_id < 0)
    if len(rest) and not neighborhoods.edge_times:  # a stored edge with the same ends may lie in a seed's future
        pairs = np.stack([both.node[end].numpy()[places[rest]] for end, places in zip((src, dst), wanted, strict=True)])
        e_id[rest] = neighborhoods.walk.routes[key].relation.ids_between(pairs)
    both.edge[key] = None if (e_id < 0).any() else tensor_of(e_id)


def as_output(neighborhoods: Neighborhoods, sample: Subgraph, marks: Marks) -> Any:
    fields: dict[str, Any] = {"node": {}, "row": {}, "col": {}, "edge": {}}
    for (key, name), array in sample.arrays().items():
        if name == "edge_index":
            fields["row"][key], fields["col"][key] = tensor_of(array)
        else:
            fields.setdefault({"n_id": "node", "e_id": "edge"}.get(name, name), {})[key] = tensor_of(array)
    if neighborhoods.rules.subgraph_type != "induced":
        fields |= {"num_sampled_nodes": sample.node_counts, "num_sampled_edges": sample.edge_counts}
    metadata = tuple(None if mark is None else tensor_of(mark) for mark in marks.values())
    if neighborhoods.view.is_homogeneous:
        none = torch.empty(0, dtype=torch.int64)
        output = SamplerOutput(**{name: by_type.get(None, none) for name, by_type in fields.items()}, metadata=metadata)
    else:
        output = HeteroSamplerOutput(**fields, metadata=metadata)
    if neighborhoods.rules.subgraph_type != "bidirectional":
        return output
    both = output.to_bidirectional()
    if not neighborhoods.view.is_homogeneous:
        for key in neighborhoods.view.graphs:
            if both.edge[key] is None and neighborhoods.view.edge_tables(key):
                _restore_ids(neighborhoods, both, output, key)
    return both


def reshaped(
    transform: Callable | None, neighborhoods: Neighborhoods, sample: Subgraph, marks: Marks
) -> tuple[Subgraph, Marks]:
    """By way of PyG's form, to be mirrored or transformed."""
    output = as_output(neighborhoods, sample, marks)
    if transform is not None:
        output = transform(output)

    def by_type(name: str) -> dict[Any, Any]:
        values = getattr(output, name)
        values = {None: values} if isinstance(output, SamplerOutput) else values or {}
        return {key: value for key, value in values.items() if value is not None}

    arrays = {(key, "edge_index"): np.stack([row, by_type("col")[key]]) for key, row in by_type("row").items()}
    for name, attr in (("node", "n_id"), ("batch", "batch"), ("edge", "e_id")):
        arrays |= {(key, attr): as_flat_ids(ids, attr) for key, ids in by_type(name).items()}
    counts = by_type("num_sampled_nodes"), by_type("num_sampled_edges")
    return Subgraph(*packed(arrays), *counts), dict(zip(marks, output.metadata, strict=False))


class NeighborSampler(BaseSampler):
    """Draws incoming edges, for `NodeLoader`, `LinkLoader` and their subclasses.

    `num_neighbors` is a count for each hop (-1 takes all), or a dict of such lists by edge type. `subgraph_type`,
    `disjoint`, `replace`, `weight_attr`, `time_attr` and `temporal_strategy` are PyG's, and must be given here: a
    loader does not pass its own on. So a store with times needs `time_attr`, if only None. `time_window`,
    `exclude_targets`, `message_edges` and `graph` are as for this package's loaders. It samples the commit at which it
    was made.

    Example:
        stores = FeatureStore(db), GraphStore(db)
        loader = NodeLoader(stores, NeighborSampler(db, [10, 10], time_attr=None), torch.arange(100), batch_size=32)
    """

    def __init__(self, db: Database | Snapshot, num_neighbors: Any, *, graph: str = "graph", **options: Any) -> None:
        unknown = options.keys() - NeighborRules._fields
        if unknown:
            raise InvalidInputError(f"{min(unknown)} is not an argument of NeighborSampler")
        view = StoreView(db, graph)
        self._neighborhoods = Neighborhoods(view, rules_of(num_neighbors, **options))
        self._neighborhoods.refuse_unsaid_times(view.num_nodes, view.graphs)
        tables = [name for key in view.graphs for name in view.edge_tables(key).values()]
        weights = [name for name in tables if view.state.tables[name].meaning.role == WEIGHT]
        if weights and "weight_attr" not in options:
            warnings.warn(
                f"the store has {weights[0]!r}, which this sampler will not follow, whatever a loader is told; give "
                "the sampler its own weight_attr, or weight_attr=None if that is meant",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        view = self._neighborhoods.view
        return vars(self) | {"_neighborhoods": (view.snapshot, view.graph, self._neighborhoods.rules)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshot, graph, rules = state["_neighborhoods"]
        self.__dict__.update(state, _neighborhoods=Neighborhoods(StoreView(snapshot, graph), rules))

    def __repr__(self) -> str:
        return f"<NeighborSampler of {', '.join(repr(g.name) for g in self._neighborhoods.view.graphs.values())}>"

    def _seeds(self, node_type: Any, given: Any) -> np.ndarray:
        view = self._neighborhoods.view
        ids = as_flat_ids(given, "the seeds")
        if node_type not in view.num_nodes:
            types = "no node types" if view.is_homogeneous else f"the node types {list(view.num_nodes)}"
            raise InvalidInputError(f"the seeds have the type {node_type!r}, but the graph has {types}")
        view.check_nodes(node_type, ids, "the seeds")
        return ids

    def _times(self, index: Any, what: str) -> np.ndarray | None:
        if index.time is None:
            return None
        if not self._neighborhoods.is_temporal:
            raise InvalidInputError("the seeds have times, but for temporal sampling this sampler needs a time_attr")
        return np.ascontiguousarray(self._neighborhoods.clock.seed_times(index.time, len(index.input_id), what))

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> SamplerOutput | HeteroSamplerOutput:
        neighborhoods = self._neighborhoods
        ids = self._seeds(index.input_type, index.node)
        if index.time is None:
            neighborhoods.require_node_times(index.input_type)
        start = neighborhoods.from_nodes(index.input_type, ids, self._times(index, "input_time"), random_seed())
        return as_output(neighborhoods, neighborhoods.walk.one(start), {"input_id": index.input_id, "time": index.time})

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput | HeteroSamplerOutput:
        neighborhoods = self._neighborhoods
        key = index.input_type
        rule = negative_rule(neg_sampling)
        if neighborhoods.is_temporal and index.time is None:
            raise InvalidInputError("time_attr needs edge_label_time")
        src, dst = map(self._seeds, ends(key), (index.row, index.col))
        labels = None if index.label is None else as_array(index.label, "edge_label")
        targets = Targets(index.input_id, src, dst, labels, self._times(index, "edge_label_time"))
        draws = neighborhoods.negative_draws(key, rule) if rule else None
        start, marks = neighborhoods.from_links(key, targets, draws, random_seed())
        return as_output(neighborhoods, neighborhoods.walk.one(start), marks)
