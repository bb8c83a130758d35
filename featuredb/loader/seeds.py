"""A loader's seeds, from the forms that PyG takes and from tables' names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import InvalidInputError, Table
from .._arrays import as_array, as_flat_ids, as_ids
from ..sampling.edge_list import EdgesById
from ..sampling.relation import Relation
from ..sampling.walk import Start
from ..storage.meanings import EDGE, NANOSECONDS, NODE
from ..storage.times import with_dates
from .messages import masks_of
from .negatives import NegativeRule, past_gaps
from .neighborhoods import Marks, Neighborhoods, Targets
from .view import EdgeType, NodeType, StoreView, ends

_SCAN_ROWS = 1 << 20  # of labels, which are read at once
_YEAR_DIGITS = 4  # text that begins with a year is a date, unless a table has that name


def _rows_of(view: StoreView, given: Any, what: str, owner: str | None) -> np.ndarray:
    """A copy of the array, or the rows of the table with that name."""
    if isinstance(given, str):
        return view.snapshot[view.table_called(given, what, owner)][:]
    return as_array(given, what).copy()


class Seeds:
    """`count` of them, whose `owner` is a node type or an edge type. `start` begins the sample of some."""

    count: int
    owner: Any
    nbytes = 0
    """What it takes of the loader's memory."""
    _id_count: int | None = None
    """If the seeds are stored edges, how many ids those have. Values may then be given for each id."""

    def __init__(self, neighborhoods: Neighborhoods) -> None:
        self._neighborhoods = neighborhoods
        self._view = neighborhoods.view
        self.sources: list[Any] = []
        """The arrays and the tables' names that decide them."""

    def start(self, positions: np.ndarray, seed: int, time: Any = None) -> tuple[Start, Marks]:
        """`time` takes the place of the seeds' own times."""
        raise NotImplementedError

    def _values(self, given: Any, what: str, owner: str | None, count: int) -> Any:
        """One for each seed or edge id, as an array. A table by edge id stays on disk."""
        if given is None:
            return None
        if isinstance(given, str) and self._id_count is not None:
            values: Any = self._view.snapshot[self._view.table_called(given, what, owner)]
        else:
            values = _rows_of(self._view, given, what, owner)
        if values.shape[:1] not in ((count,), (self._id_count,)):
            raise InvalidInputError(f"{what} has the shape {values.shape}, but there are {count:,} seeds")
        self.sources.append(values.name if isinstance(values, Table) else values)
        return values

    def _on_clock(self, times: Any, count: int, what: str, unit: str = "") -> np.ndarray:
        if not self._neighborhoods.is_temporal:
            raise InvalidInputError(f"{what} needs time_attr")
        if unit and times.dtype.kind not in "iu":
            times = np.ceil(times.astype(np.float64) * NANOSECONDS[unit]).astype("M8[ns]")
        elif unit:
            times = times.astype(f"M8[{unit}]")
        return self._neighborhoods.clock.seed_times(times, count, what)

    def _times(self, given: Any, what: str, owner: str | None, count: int) -> tuple[Any, str]:
        """On the sample's clock; or a table, with its unit."""
        view = self._view
        if given is None:
            return None, ""
        if isinstance(given, str) and (not given[:_YEAR_DIGITS].isdecimal() or given in view.state.tables):
            unit = view.state.tables[view.table_called(given, what, owner)].meaning.unit
            times = self._values(given, what, owner, count)
            if isinstance(times, Table):
                self._on_clock(times[:0], 0, what, unit)
                return times, unit
            return self._on_clock(times, count, what, unit), ""
        times = with_dates(given, what)
        is_by_id = times.shape[:1] == (self._id_count,)
        times = self._on_clock(times, len(times) if is_by_id else count, what).copy()
        self.sources.append(times)
        return times, ""


def _node_type_of(view: StoreView, name: str) -> NodeType:
    """That of the nodes which a table lists or marks."""
    meaning = view.state.tables[name].meaning
    if not meaning.ids_of and meaning.per != NODE:
        return None
    return view.node_type(meaning.ids_of[0] if meaning.ids_of else meaning.owner)


def _typed_nodes(view: StoreView, given: Any) -> tuple[NodeType, Any]:
    node_type = None
    counts = view.num_nodes
    if isinstance(given, tuple | list) and len(given) == 2 and (given[0] is None or isinstance(given[0], str)):
        node_type, given = given
    elif isinstance(given, str) and given in counts:
        node_type = given
        given = None
    elif isinstance(given, str) and not view.is_homogeneous:
        node_type = _node_type_of(view, given) if given in view.state.tables else None
        if not node_type:
            node_type = given.partition("/")[0]
    if node_type not in counts:
        wanted = (
            "but the graph has no node types"
            if view.is_homogeneous
            else f"but must be of one of {list(counts)}, as in ({next(iter(counts))!r}, seeds)"
        )
        raise InvalidInputError(f"input_nodes has the type {node_type!r}, {wanted}")
    if isinstance(given, str):
        listed = _node_type_of(view, view.table_called(given, "input_nodes", node_type))
        if listed not in (None, node_type):
            raise InvalidInputError(f"input_nodes={given!r} has nodes of the type {listed!r}, not {node_type!r}")
    return node_type, given


class NodeSeeds(Seeds):
    """Erased nodes leave a mask, and all nodes."""

    def __init__(self, neighborhoods: Neighborhoods, _: Any, input_nodes: Any, input_time: Any, input_id: Any) -> None:
        super().__init__(neighborhoods)
        view = self._view
        self.owner, given = _typed_nodes(view, input_nodes)
        neighborhoods.refuse_unsaid_times([self.owner])
        count = view.num_nodes[self.owner]
        skipped = view.erased(self.owner)
        self._ids = None if given is None else _rows_of(view, given, "input_nodes", self.owner)
        self._is_list = self._ids is not None and self._ids.dtype != bool
        if self._ids is not None and self._is_list:
            self._ids = as_flat_ids(self._ids if self._ids.size else [], "input_nodes")
            skipped = skipped[:0]
            view.check_nodes(self.owner, self._ids, "input_nodes")
        elif self._ids is not None:
            if self._ids.shape != (count,):
                raise InvalidInputError(
                    f"input_nodes is a mask of shape {self._ids.shape}, but there are {count:,} nodes"
                )
            marked_erased = skipped[self._ids[skipped]]
            self._ids = np.flatnonzero(self._ids)
            skipped = self._ids.searchsorted(marked_erased)
        if self._ids is not None:
            count = len(self._ids)
        self.count = count - len(skipped)
        self._gaps = skipped - np.arange(len(skipped))
        self.sources += [self._ids, skipped]
        self._seed_times, _ = self._times(input_time, "input_time", self.owner, count)
        self._input_id = self._values(input_id, "input_id", None, count)
        if input_time is None:
            neighborhoods.require_node_times(self.owner)

    def start(self, positions: np.ndarray, seed: int, time: Any = None) -> tuple[Start, Marks]:
        rows = past_gaps(positions, self._gaps)
        ids = rows if self._ids is None else self._ids[rows]
        times = None if self._seed_times is None else self._seed_times[rows]
        if time is not None:
            times = self._on_clock(time, len(ids), "time").copy()
        input_id = rows if self._is_list else ids
        if self._input_id is not None:
            input_id = self._input_id[rows]
        return self._neighborhoods.from_nodes(self.owner, ids, times, seed), {"input_id": input_id, "seed_time": times}


def _is_type(value: Any) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(part, str) for part in value)


def _typed_edges(view: StoreView, given: Any) -> tuple[EdgeType, Any]:
    """PyG also takes the relation alone, or the two ends, where only one type has them; and a type with no edges."""
    named = None
    if _is_type(given) or (isinstance(given, str) and given in view.graph_names and not view.is_homogeneous):
        named = given
        given = None
    elif isinstance(given, tuple | list) and len(given) == 2 and (given[0] is None or _is_type(given[0])):
        named, given = given
    key: Any = named
    if named:
        key = tuple(named.split("/") if isinstance(named, str) else named)
    found = [
        stored
        for stored, graph in view.graphs.items()
        if key == stored or named == graph.name or (stored and key in ((stored[1],), ends(stored)))
    ]
    if not found and given is not None and (key is None or len(key) == 3) and set(ends(key)) <= set(view.num_nodes):
        return key, given
    if len(found) != 1:
        raise InvalidInputError(
            f"edge_label_index has the type {named!r}, which is not just one of the store's: {list(view.graphs)}"
        )
    return found[0], given


def _names_mask(view: StoreView, edge_type: EdgeType, given: Any) -> bool:
    if not isinstance(given, str) or edge_type not in view.graphs:
        return False
    if given == "all" or given in view.split(edge_type):
        return True
    table = view.state.tables[view.table_called(given, "edge_label_index", view.graph_name(edge_type))]
    return table.meaning.per == EDGE and table.is_scalar


def _pairs(view: StoreView, edge_type: EdgeType, given: Any) -> np.ndarray:
    owner = view.graph_name(edge_type)
    edges = _rows_of(view, given, "edge_label_index", owner)
    if isinstance(given, str):
        meaning = view.state.tables[view.table_called(given, "edge_label_index", owner)].meaning
        is_by_rows = not meaning.axis if meaning.ids_of else len(edges) != 2
        if is_by_rows:
            edges = edges.T
    if edges.ndim != 2 or len(edges) != 2:
        raise InvalidInputError(f"edge_label_index must have the shape (2, E), not {edges.shape}")
    edges = as_ids(edges, "edge_label_index")
    for ids, node_type in zip(edges, ends(edge_type), strict=True):
        view.check_nodes(node_type, ids, "edge_label_index")
    return edges


def _least(labels: np.ndarray | Table) -> Any:
    """None if there are none."""
    return min((labels[at : at + _SCAN_ROWS].min() for at in range(0, len(labels), _SCAN_ROWS)), default=None)


class LinkSeeds(Seeds):
    """Given pairs, or stored edges: by default those that carry messages. `list_edges` makes their EdgesById."""

    def __init__(
        self,
        neighborhoods: Neighborhoods,
        list_edges: Callable[[Relation], EdgesById],
        edge_label_index: Any,
        edge_label: Any,
        edge_label_time: Any,
        input_id: Any,
        rule: NegativeRule | None,
    ) -> None:
        super().__init__(neighborhoods)
        view = self._view
        self.owner, given = _typed_edges(view, edge_label_index)
        neighborhoods.refuse_unsaid_times(ends(self.owner), [self.owner])
        if edge_label_time is None and neighborhoods.is_temporal:
            raise InvalidInputError("time_attr needs edge_label_time")
        if rule and rule.is_triplet and edge_label is not None:
            raise InvalidInputError("neg_sampling gives triplets, which have no edge_label")
        if given is None or _names_mask(view, self.owner, given):
            masks = neighborhoods.masks[self.owner]
            if given is not None:
                masks = masks_of(view, self.owner, given, "edge_label_index")
            adjacency = neighborhoods.walk.routes[self.owner].relation.adjacency
            edges = list_edges(Relation(adjacency, hidden=neighborhoods.hidden(masks)))
            self._take = edges.take
            self.count = edges.count
            self.nbytes = edges.nbytes
            self._id_count = view.graphs[self.owner].num_edge_ids
            self.sources += masks
        else:
            pairs = _pairs(view, self.owner, given)
            self._take = functools.partial(pairs.take, axis=1)
            self.count = pairs.shape[1]
            self.sources.append(pairs)
        owner = view.graph_name(self.owner)
        self._labels = self._values(edge_label, "edge_label", owner, self.count)
        self._seed_times, self._unit = self._times(edge_label_time, "edge_label_time", owner, self.count)
        self._input_id = self._values(input_id, "input_id", None, self.count)
        self._negatives = neighborhoods.negative_draws(self.owner, rule) if rule else None
        self._shifts_labels = rule is not None and self._labels is not None and _least(self._labels) == 0
        """As in PyG, so that zero marks the negatives."""

    def start(self, positions: np.ndarray, seed: int, time: Any = None) -> tuple[Start, Marks]:
        edges = self._take(positions)  # rows of sources, of destinations and, if they are stored, of their ids
        labels, times, input_id = [
            None if values is None else values[edges[2] if len(values) == self._id_count else positions]
            for values in (self._labels, self._seed_times, self._input_id)
        ]
        if time is not None:
            times = self._on_clock(time, len(positions), "time").copy()
        elif isinstance(self._seed_times, Table):
            times = self._on_clock(times, len(positions), "edge_label_time", self._unit)
        if self._shifts_labels and labels is not None:
            labels = labels + labels.dtype.type(1) if labels.dtype != bool else labels + 1
        targets = Targets(positions if input_id is None else input_id, edges[0], edges[1], labels, times)
        return self._neighborhoods.from_links(self.owner, targets, self._negatives, seed)
