"""PyG's `Data`, `HeteroData` and `TemporalData`, stored as given. What belongs to what follows PyG's own rules."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace
from typing import Any

from ...errors import InvalidInputError
from ...storage import meanings
from ...storage.meanings import EDGE, ITEM, NODE, NOTHING, Meaning
from ...storage.names import GRAPH, MASKS, SPLITS, ends_in_name, table_name
from ..assemble import labels
from ..assemble.dataset import Dataset, edge_index, edge_pairs
from ..assemble.joining import Parts, assemble
from ..assemble.parts import EdgePart
from ..assemble.repeats import digest_of
from ..assemble.tables import ONE_ARRAY, as_rows
from ..base import limits
from ..base.lazy import LazyArray, integers, is_storable, paired
from ..base.work import Work
from ..formats.objects import PygArrays, as_array, type_name
from ..formats.sparse import Sparse

_PAIRS = re.compile(r"(.*edge(_label)?)_index")
_SUPERVISION = re.compile(r"(\w+_)?edge_label(_\w+)?")
_LATER_SPLITS = ("val_", "test_")  # of the three that RandomLinkSplit gives

Arrays = dict[str, Any]  # each a LazyArray or Sparse


class _PygReader:
    def __init__(self, work: Work, source: PygArrays) -> None:
        self._work = work
        self._source = source
        self._origin = source.origin
        self.dataset = Dataset(needs_source=True, is_as_given=True)
        self.unused_keys = set(work.keys.values())
        self._is_temporal = any(kind.__name__ == "TemporalData" for kind in type(source.data).__mro__)

    def _arrays(self, store: Any, prefix: str) -> Arrays:
        """By attribute, after `keys=`."""
        found: Arrays = {}
        for attr, value in store.items():
            where = f"{self._origin}/{table_name(prefix, attr)}"
            array = None if attr == "num_nodes" else as_array(value, where)
            has_values = array is not None and (isinstance(array, Sparse) or array.row_bytes or attr == "edge_index")
            if isinstance(array, Sparse) or (array is not None and is_storable(array.dtype) and has_values):
                found[type_name(self._work, attr)] = array
            elif attr != "num_nodes":
                self._work.note(f"skipped {where}: a table cannot hold this {type(value).__name__}")
        for name, key in self._work.keys.items():
            attr = key.removeprefix(f"{prefix}/")
            if attr in found and key == table_name(prefix, attr):
                found["edge_index" if name == GRAPH else name.rpartition("/")[2]] = found.pop(attr)
                self.unused_keys.discard(key)
        return found

    def _add(self, name: str, item: LazyArray | Sparse, meaning: Meaning) -> None:
        self.dataset.tables[name] = as_rows(self._work, item)
        self.dataset.meanings[name] = meaning

    def _add_graph(self, name: str, arrays: Arrays) -> None:
        """Takes the edges out of `arrays`."""
        if self._is_temporal:  # every row is an event
            if not {"src", "dst"} <= arrays.keys():
                raise InvalidInputError(f"{self._origin} lacks src or dst")
            arrays["edge_index"] = edge_index(paired(*(as_rows(self._work, arrays.pop(end)) for end in ("src", "dst"))))
        edges = arrays.pop("edge_index", None)
        if edges is None and isinstance(arrays.get("adj_t"), Sparse):
            edges = arrays.pop("adj_t").transposed()
        if edges is not None:
            self.dataset.add_graph(name, edges.pairs if isinstance(edges, Sparse) else edge_pairs(edges))
        if isinstance(edges, Sparse) and edges.weights():
            arrays.setdefault("edge_weight", edges.values)

    def _add_tables(self, prefix: str, arrays: Arrays, node_type: str | None, graph: str | None) -> None:
        """Each goes with the nodes or the edges that it has a row for. Where both fit, its name decides."""
        node_count = None if node_type is None else self.dataset.counts.get(node_type)
        edge_count = len(self.dataset.graphs[graph].pairs) if graph in self.dataset.graphs else None
        for attr, item in arrays.items():
            fits_nodes = len(item) == node_count and attr not in SPLITS
            fits_edges = len(item) == edge_count and (node_type is None or attr not in ("x", *SPLITS))
            if graph and fits_edges and ("edge" in attr or not fits_nodes):
                self._add_edge_table(graph, attr, arrays)
            elif fits_nodes:
                self._add_node_table(prefix, attr, item)
            else:
                self._add_other(prefix, attr, item)

    def _add_edge_table(self, graph: str, attr: str, arrays: Arrays) -> None:
        """The store calls the edges' weights `weight`, and a batch calls that `edge_weight` again."""
        leaf = "weight" if attr == "edge_weight" and "weight" not in arrays else attr
        self.dataset.graphs[graph].features[leaf] = as_rows(self._work, arrays[attr])
        role = meanings.TIME if self._is_temporal and attr == "t" else ""
        attribute = attr if leaf == attr else ""
        self.dataset.meanings[f"{graph}/{leaf}"] = Meaning(EDGE, graph, role=role, attribute=attribute)

    def _add_node_table(self, node_type: str, attr: str, item: LazyArray | Sparse) -> None:
        name = table_name(node_type, attr)
        rows = as_rows(self._work, item)
        rows = labels.settled(self._work, self.dataset, name, node_type, rows) if attr == "y" else rows
        self._add(name, rows, Meaning(NODE, node_type))
        if attr in MASKS:
            self.dataset.masks[table_name(node_type, SPLITS[MASKS.index(attr)])] = rows

    def _add_pairs(self, prefix: str, arrays: Arrays, ends: tuple[str, str]) -> None:
        """Takes them out of `arrays`: pairs such as `edge_label_index`, and their labels."""
        for attr in [attr for attr in arrays if _PAIRS.fullmatch(attr)]:
            pairs = arrays[attr]
            if isinstance(pairs, Sparse) or pairs.shape[:-1] != (2,) or pairs.dtype.kind not in "iu":
                continue
            name = table_name(prefix, attr)
            stem = attr.removesuffix("_index")
            self._add(name, arrays.pop(attr), Meaning(NOTHING, axis=1, ids_of=ends, is_declared=True))
            for other in [key for key in arrays if key == stem or key.startswith(f"{stem}_")]:
                if _SUPERVISION.fullmatch(other) and arrays[other].shape[0] == pairs.shape[1]:
                    self._add(table_name(prefix, other), arrays.pop(other), Meaning(ITEM, name, is_declared=True))

    def _add_other(self, prefix: str, attr: str, item: LazyArray | Sparse) -> None:
        """It has no row for each node or edge. If it holds integers, they may name nodes, which only the user knows."""
        may_be_ids = isinstance(item, LazyArray) and item.dtype.kind in "iu" and item.shape != (1,)
        if attr in SPLITS and may_be_ids:
            meaning = Meaning()
        elif attr in ("x", "edge_attr", "edge_weight"):
            raise InvalidInputError(f"{item.origin} has {len(item):,} rows, but not one for each of its nodes or edges")
        else:
            is_graph_level = attr in ("y", "ptr") or item.shape == (1,)
            meaning = Meaning(NOTHING if is_graph_level else meanings.UNKNOWN, is_declared=True)
        self._add(table_name(prefix, attr), item, meaning)

    def _count(self, node_type: str, store: Any, arrays: Arrays) -> int | None:
        if "num_nodes" in store:
            return store.num_nodes
        if "x" in arrays:
            return len(arrays["x"])
        if not node_type and self._work.num_nodes is not None:
            return self._work.num_nodes
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it had to go by the edges
            count = store.num_nodes
        lengths = [len(item) for attr, item in arrays.items() if attr not in SPLITS and node_type]
        return max(lengths, default=None) if count is None else count

    def add_store(self, store: Any, prefix: str, node_type: str | None, graph: str | None) -> None:
        """One of PyG's stores, which is about those nodes, that graph, both or neither."""
        arrays = self._arrays(store, prefix)
        count = None if node_type is None else self._count(node_type, store, arrays)
        if node_type is not None and count is not None:
            self.dataset.counts[node_type] = int(count)
        if graph is not None:
            for split, other in zip(_LATER_SPLITS, self._source.later, strict=False):
                later = self._arrays(other[store._key] if prefix else other, prefix)
                arrays |= {split + attr: rows for attr, rows in later.items() if _SUPERVISION.fullmatch(attr)}
            self._add_graph(graph, arrays)
            self._add_pairs(prefix, arrays, ends_in_name(graph))
        self._add_tables(prefix, arrays, node_type, graph)

    def add_all(self, data: Any) -> None:
        if not hasattr(data, "_global_store"):
            return self.add_store(data.stores[0], "", None if self._is_temporal else "", GRAPH)
        typed = {type_name(self._work, key): data[key] for key in (*data.node_types, *data.edge_types)}
        if len(typed) < len(data.node_types) + len(data.edge_types):
            raise InvalidInputError(f"{self._origin}: two of its types would be stored under one name; rename one")
        self.dataset.order = list(typed)[: len(data.node_types)]
        for name, store in typed.items():
            if "/" in name:
                self.add_store(store, name, node_type=None, graph=name)
            else:
                self.add_store(store, name, node_type=name, graph=None)
        return self.add_store(data._global_store, "", None, None)


def _appended(work: Work, given: Dataset, origin: str) -> Dataset:
    """Its edges' ends are ids of the store's nodes."""
    if given.tables:
        raise InvalidInputError(
            f"{origin} has {', '.join(given.tables)}, but no ids, which `append=True` needs; give only its edges"
        )
    parts = [
        EdgePart(name, [integers(edges.pairs)], dict(edges.features), are_rows=True)
        for name, edges in given.graphs.items()
    ]
    dataset = replace(given, graphs={}, counts={}, order=[])
    assemble(work, dataset, Parts(edges=parts))
    return dataset


def read(work: Work, source: PygArrays) -> Dataset:
    if work.name is not None:
        raise InvalidInputError(ONE_ARRAY)
    reading = _PygReader(work, source)
    reading.add_all(source.data)
    if reading.unused_keys:
        names = ", ".join(list(source)[: limits.LISTED_ARRAYS])
        raise InvalidInputError(f"{source.origin} has no array {min(reading.unused_keys)!r}; it has {names}")
    if source.later:
        work.note(f"{source.origin} is a split of links: stored the training graph, and each part's pairs to predict")
    if work.append:
        return _appended(work, reading.dataset, source.origin)
    for name, edges in reading.dataset.graphs.items():
        edges.digests = [digest_of(EdgePart(name, [edges.pairs], dict(edges.features)))]
    return reading.dataset
