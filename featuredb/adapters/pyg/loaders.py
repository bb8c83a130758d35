"""NeighborLoader and LinkNeighborLoader: PyG's arguments and batches, with fresh samples read through a stream."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch_geometric.loader import LinkLoader, NodeLoader

from ... import Batch, Explanation, InvalidInputError
from ..._arrays import as_tensor, whole_number
from .._epochs import Epochs, Place, Source, snapshot_of
from . import topology
from .attributes import Attributes
from .features import FeatureStore
from .graphs import GraphStore
from .inputs import array_of, seed_edges, seed_nodes, times_of
from .manifest import as_data
from .sampler import NeighborSampler
from .sampling import Batching, Sampling
from .view import PygView

_NO_PROCESSES = "there are no worker processes: num_workers counts sampling threads"
# Each with the values that ask for nothing, and why others are refused.
_REFUSED: dict[str, tuple[tuple, str]] = {
    "neighbor_sampler": ((None,), "this loader has its own; give another to PyG's loader, over a FeatureStore"),
    "custom_cls": ((None,), "make another class of each batch in transform"),
    "collate_fn": ((None,), "change each batch in transform"),
    "pin_memory_device": (("",), "pass device, which moves batches through pinned memory"),
    "filter_per_worker": ((None, False), _NO_PROCESSES),
    "worker_init_fn": ((None,), _NO_PROCESSES),
    "multiprocessing_context": ((None,), _NO_PROCESSES),
    "timeout": ((0,), _NO_PROCESSES),
}
# Either value holds already: stored edges are sorted, nothing is set up again for an epoch, and the order is kept.
_ALWAYS_MET = ("is_sorted", "persistent_workers", "in_order")
_BATCHING = tuple(inspect.signature(Batching).parameters)[1:]
_SAMPLING = ("disjoint", "replace", "weight_attr", "time_attr", "temporal_strategy", "time_window", "exclude_targets")
_READING = ("memory", "disk", "hot", "scratch", "io", "prefetch", "device", "device_memory", "share")


def _check_rest(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _REFUSED:
            allowed, reason = _REFUSED[name]
            if not (isinstance(value, str | int | float | None) and value in allowed):
                raise InvalidInputError(f"{name} is not supported: {reason}")
        elif name not in (*_ALWAYS_MET, *_SAMPLING, *_BATCHING, *_READING):
            raise InvalidInputError(f"{name} is not an argument of this loader")


class _Loader(Epochs):
    def __init__(
        self,
        db: Source,
        num_neighbors: Any,
        make_template: Callable[..., tuple[NodeLoader | LinkLoader, np.ndarray]],
        *,
        subgraph_type: Any,
        directed: bool,
        transform: Callable[[Any], Any] | None,
        transform_sampler_output: Callable[[Any], Any] | None,
        attrs: Iterable[str] | None = None,
        graph: str = "graph",
        input_id: Any = None,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        _check_rest(options)
        snapshot = snapshot_of(db)
        subgraph_type = subgraph_type if directed else "induced"
        self._rules = {name: options[name] for name in _SAMPLING if name in options}
        self._rules["subgraph_type"] = getattr(subgraph_type, "value", subgraph_type)
        sampler = NeighborSampler(snapshot, num_neighbors, graph=graph, **self._rules)
        view = sampler._view
        if "time_window" in self._rules:
            self._rules["time_window"] = sampler._window  # as a number, which a saved position can hold
        attributes = Attributes(view, attrs)
        stores = FeatureStore(snapshot, [], graph=graph), GraphStore(snapshot, graph=graph)
        template, is_live = make_template(view, stores, sampler)
        count = len(template.dataset)
        if input_id is not None:
            template.input_data.input_id = as_tensor(_one_each(view, input_id, "input_id", len(is_live))[is_live])
        self._batching = Batching(count, **{name: options[name] for name in _BATCHING if name in options})
        self._transform, self._device, self._left_out = transform, options.get("device"), attributes.left_out
        self._pins = bool(pin_memory) and self._device is None and torch.cuda.is_available()
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory is set, but there is no GPU to pin memory for", stacklevel=3)
        self._neighbor_sampler, self._fanouts = sampler, list(sampler._fanouts.values())
        reading = {name: options[name] for name in _READING if name in options}
        window_bytes, self._notes_on_graph = topology.settle(sampler, attributes.nbytes, reading)
        threads = num_workers, prefetch_factor
        feed = Sampling(template, sampler, attributes, self._batching, transform_sampler_output, *threads, window_bytes)
        if reading.get("share") is None and self._batching.world_size > 1:
            reading["share"] = True
        super().__init__(snapshot, feed, None, reading)
        self.dataset, self.batch_size, self.sampler = (
            template.dataset,
            self._batching.batch_size,
            options.get("sampler"),
        )

    def __repr__(self) -> str:
        return f"<featuredb {type(self).__name__} of {len(self.dataset):,} seeds>"

    def _finish(self, batch: Batch, note: Any, place: Place) -> Any:
        data = as_data(batch)
        if self._batching.world_size > 1:
            data.is_padding = note
        data = data if self._device is None else data.to(self._device)
        data = data if self._transform is None else self._transform(data)
        return data.pin_memory() if self._pins else data

    def _settings(self) -> dict[str, Any]:
        names = ("seed", "batch_size", "shuffle", "drop_last", "world_size", "uneven")
        own = {name: getattr(self._batching, name) for name in names}
        return super()._settings() | own | self._rules | {"num_neighbors": self._fanouts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken. One rank's state serves every rank. Unless this
        loader was given a seed, it takes the saved one."""
        if not self._batching.is_seed_given:
            self._checked_state(state, but="seed")
            self._batching.seed = whole_number(state["settings"].get("seed"), "the saved seed", None)
        super().load_state_dict(state)

    def explain(self) -> Explanation:
        """How it reads, what an epoch costs, and what other budgets would give. Print it, or use it as a dict."""
        told = super().explain()
        told["notes"] += self._notes_on_graph
        if self._left_out:
            told["notes"].append(f"the batches do not hold {', '.join(self._left_out)}; attrs= says what they hold")
        return told


def _one_each(view: PygView, given: Any, what: str, count: int) -> Any:
    values = array_of(view, given, what)
    if values.shape[:1] != (count,):
        raise InvalidInputError(f"{what} has the shape {values.shape}, but there are {count:,} seeds")
    return values


def _times(sampler: NeighborSampler, given: np.ndarray, what: str, count: int) -> np.ndarray:
    if not sampler._is_temporal:
        raise InvalidInputError(f"{what} needs time_attr")
    return sampler._clock.seed_times(given, count, what)


class NeighborLoader(_Loader):
    """PyG's `NeighborLoader` over a store: fresh samples each epoch, with their rows read from disk.

    `data` is a database, a snapshot or a path; the loader reads the commit at which it was made. `input_nodes` is a
    table's name, ids, a mask, or None for all; with node types it is `(type, seeds)`, a type, or a name such as
    "paper/train_idx". PyG's other arguments, and torch's `batch_size`, `shuffle` and the rest, mean what they do
    there. One that cannot be honoured raises `InvalidInputError`.

    `memory`, `disk`, `scratch`, `io`, `hot`, `prefetch`, `device`, `device_memory` and `share` are those of
    `db.stream`. A graph that is too large to map, or any with io="io_uring" or "pread", is read from disk within the
    same `memory`. `input_time` takes dates, and `time_window`, which limits how far back a seed sees, a timedelta.
    `attrs` names the tables that batches hold, and
    `graph` the homogeneous graph. The batches depend only on `seed` and the epoch. `rank`, `world_size` and `uneven`
    follow torch.distributed. See docs/pyg.md.

    Example:
        loader = NeighborLoader("g.fdb", [10, 10], input_nodes="train_idx", batch_size=256, shuffle=True, memory="8GiB")
        for batch in loader:
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
    """

    def __init__(
        self,
        data: Source,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        **options: Any,
    ) -> None:
        def template(view: PygView, stores: tuple, sampler: NeighborSampler) -> tuple[NodeLoader, np.ndarray]:
            if "exclude_targets" in options:
                raise InvalidInputError("exclude_targets is for LinkNeighborLoader")
            node_type, seeds, is_live = seed_nodes(view, input_nodes)
            times = None
            if input_time is not None:
                given = times_of(view, input_time, "input_time", node_type)
                times = as_tensor(_times(sampler, given, "input_time", len(is_live))[is_live])
            elif time_attr is not None and node_type not in sampler._times:
                raise InvalidInputError(f"time_attr={time_attr!r} gives the seeds no times, so it needs input_time")
            return NodeLoader(stores, sampler, seeds if node_type is None else (node_type, seeds), times), is_live

        super().__init__(
            data,
            num_neighbors,
            template,
            replace=replace,
            subgraph_type=subgraph_type,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            is_sorted=is_sorted,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler,
            directed=directed,
            **options,
        )


class LinkNeighborLoader(_Loader):
    """PyG's `LinkNeighborLoader` over a store. All that is not about links is as in this package's `NeighborLoader`.

    `edge_label_index` is (2, E) ends, the name of a table of pairs, or None for every edge; with edge types it is
    `(type, edges)`, or a type. `edge_label` and `edge_label_time` may be tables' names too. As in PyG, a batch's own
    edges may be among those sampled, unless `exclude_targets=True` leaves them and their reverses out.

    Example:
        loader = LinkNeighborLoader("g.fdb", [10, 10], batch_size=256, shuffle=True, neg_sampling="binary")
    """

    def __init__(
        self,
        data: Source,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        **options: Any,
    ) -> None:
        def template(view: PygView, stores: tuple, sampler: NeighborSampler) -> tuple[LinkLoader, np.ndarray]:
            if neg_sampling is not None and neg_sampling_ratio:
                raise InvalidInputError("neg_sampling_ratio would replace neg_sampling; give one of them")
            edge_type, edges, e_id = seed_edges(view, edge_label_index)
            owner = view.graph_name(edge_type)

            def of_seeds(rows: np.ndarray) -> np.ndarray:
                """An edge table has rows for removed edges too."""
                is_by_id = e_id is not None and rows.shape[:1] == (view.graphs[edge_type].num_edge_ids,)
                return rows[e_id] if is_by_id else rows

            count, labels, times = edges.shape[1], None, None
            if edge_label_time is not None:
                given = of_seeds(times_of(view, edge_label_time, "edge_label_time", owner))
                times = as_tensor(_times(sampler, given, "edge_label_time", count))
            elif time_attr is not None:
                raise InvalidInputError("time_attr needs edge_label_time")
            if edge_label is not None:
                given = of_seeds(array_of(view, edge_label, "edge_label", owner))
                labels = as_tensor(_one_each(view, given, "edge_label", count))
            try:
                seeds = edge_type, edges
                loader = LinkLoader(stores, sampler, seeds, labels, times, neg_sampling, neg_sampling_ratio)
            except (ValueError, TypeError) as error:
                raise InvalidInputError(f"neg_sampling={neg_sampling!r} cannot be used: {error}") from error
            return loader, np.ones(count, bool)

        super().__init__(
            data,
            num_neighbors,
            template,
            replace=replace,
            subgraph_type=subgraph_type,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            is_sorted=is_sorted,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler,
            directed=directed,
            **options,
        )
