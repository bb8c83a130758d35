"""Joins edges, features, labels and splits that came apart, with one numbering for each type of node."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ..._arrays import among
from ...errors import InvalidInputError
from ...storage.meanings import EDGE, NODE, Meaning
from ...storage.names import RELATION_NAMES, SPLITS, prefix_of, table_name
from ...storage.naming import twin_of
from ..base.bitmap import Bitmap
from ..base.lazy import (
    BOOL,
    INT64,
    LazyArray,
    chained,
    converted,
    filled,
    in_memory,
    marked,
    moved,
    paired,
    span,
    where_true,
)
from ..base.regroup import arranged
from ..base.texts import Ids, Texts
from ..base.work import Work
from ..formats.sparse import Sparse
from ..idmap import IdMap
from . import appending, labels, links, repeats, tasks
from .dataset import Dataset
from .idtables import add_id_tables
from .numbering import Numbering, by_position, by_value
from .parts import EdgePart, NodePart
from .recalling import stored_links


@dataclass
class Parts:
    nodes: list[NodePart] = field(default_factory=list)
    edges: list[EdgePart] = field(default_factory=list)
    tasks: list[NodePart] = field(default_factory=list)
    lists: dict[str, Ids] = field(default_factory=dict)  # splits, by their tables' names
    erased: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # of an export's one type of node


def _name(part: NodePart, leaf: str) -> str:
    return part.name if part.name and leaf == next(iter(part.values)) else table_name(part.type, leaf)


class _Type:
    """The parts that speak of one type of node."""

    def __init__(self, work: Work, node_type: str, parts: Parts) -> None:
        self.work = work
        self.type = node_type
        self.nodes = [part for part in parts.nodes if part.type == node_type]
        graphs = [part for part in parts.edges if not part.history]
        self.sides = [(part, side) for part in graphs for side in (0, 1) if part.types[side] == node_type]
        histories = [part for part in parts.edges if part.history and part.types[0] == node_type]
        self.guests = list({id(ids): ids for part in histories for ids in part.ends}.values())
        """The ids of histories and tasks, which add no node."""
        self.guests += [part.ids for part in parts.tasks if part.ids is not None and part.type == node_type]
        self.ends = list(dict.fromkeys(part.ends[-side] for part, side in self.sides))
        self.keyed = [part.ids for part in self.nodes if part.ids is not None]
        self.lists = {name: ids for name, ids in parts.lists.items() if prefix_of(name) == node_type}
        self.dense = next((p for p in self.nodes if "x" in p.values and p.feature_numbers is None), None)
        self.links_in = [link for part in parts.nodes for link in part.links if link.target == node_type]
        self.columns: list[Ids] = [*self.keyed, *self.ends, *self.lists.values()]
        self.columns += [link.keys for link in self.links_in]
        self.columns += self.guests
        self.has_ids = bool(self.keyed) or not all(part.are_rows for part, _ in self.sides)  # as arrays have none
        self.known: IdMap | None = None
        self.erased = parts.erased  # or those among the stored nodes, if they stay

    def _by_value(self, defining: list[Ids], basis: str) -> Numbering:
        return by_value(self.work, defining, self.columns, basis, self.known)

    def _by_position(self, count: int, basis: str, may_guess: bool = True) -> Numbering:
        first = int(self.work.use("one_based"))
        numbers = [ids for ids in self.columns if isinstance(ids, LazyArray)]
        if may_guess and self.has_ids and not first and all(ids.all(lambda chunk: chunk > 0) for ids in numbers):
            if max((ids.max() for ids in numbers), default=0) == count > 0:
                first = 1
                self.work.note(f"ids run from 1 to {count:,} for as many nodes {basis}: read them as `one_based=True`")
            elif any(len(ids) >= count for ids in numbers):
                self.work.note("no id is 0, yet they were read as counting from 0; `one_based=True` counts from 1")
        return by_position(self.work, self.columns, count, basis, first)

    def _stored(self, kept: dict[str, int]) -> Numbering:
        work = self.work
        stored = work.state.node_types[self.type]
        self.erased = work.db.schema.erased(self.type)
        basis = f"already in {work.db.path}"
        if (not work.append and stored.id_kind == "rows") or any(part.are_stored_rows for part, _ in self.sides):
            return by_position(work, self.columns, max(kept.values(), default=stored.count), basis)
        self.known = IdMap(work.db, self.type)
        if not work.append:
            return self._by_value([], f"{basis}; `append=True` adds nodes")
        bare = [part.origin for part in self.nodes if part.ids is None]
        if bare:
            raise InvalidInputError(
                f"{bare[0]} has no id column, which `append=True` needs; name it with `columns={{'id': 'NAME'}}`"
            )
        if self.dense is not None and self.dense.ids is not None:
            return self._by_value([self.dense.ids], f"{basis} or in {self.dense.origin}")
        x = table_name(self.type, "x")
        if x in work.db and not any("x" in part.values for part in self.nodes):
            return self._by_value([], f"{basis}; a new node needs a row for {x}")
        return self._by_value([*self.keyed, *self.ends], basis)

    def number(self, written: set[str], declared: int | None, may_guess: bool) -> Numbering | None:
        """The first thing that says which nodes exist decides. None leaves it to the largest id of an edge array."""
        work = self.work
        counts = work.stored_counts(self.type)
        kept = {name: count for name, count in counts.items() if work.append or name not in written}
        if kept or (not counts and not work.replace and self.type in work.state.node_types):
            return self._stored(kept)
        if declared is not None:
            return self._by_position(declared, "that were declared", may_guess)
        matrices = [(part.ends[0].origin, part.shape[side]) for part, side in self.sides if part.shape]
        if self.dense is not None:
            count = len(self.dense.values["x"])
            basis = f"in {self.dense.origin}"
            for origin, size in matrices:
                if size < count:
                    work.note(f"{origin} is a matrix of {size:,} nodes, but there are {count:,} {basis}")
            if self.dense.ids is not None:
                return self._by_value([self.dense.ids], basis)
            return self._by_position(count, basis)
        if matrices:
            origins, sizes = zip(*matrices, strict=True)
            return self._by_position(max(sizes), f"of {origins[0]}", may_guess=False)
        bare = [part for part in self.nodes if part.ids is None]
        if bare:
            return self._by_position(bare[0].row_count, f"in {bare[0].origin}")
        return self._by_ids_alone()

    def _by_ids_alone(self) -> Numbering | None:
        """Where no count of rows says which nodes exist."""
        if self.links_in and not self.keyed:
            link = self.links_in[0]
            raise InvalidInputError(
                f"{link.keys.origin}: {link.heading} links to {self.type}, but no table has nodes of that type"
            )
        if self.guests and not self.has_ids:
            raise InvalidInputError(
                f"{self.guests[0].origin} is about {self.type or 'untyped'} nodes, but no table says which exist"
            )
        if self.work.one_based and self.keyed and (self.links_in or self.guests):  # which must not decide the count
            return self._by_position(max(map(len, self.keyed)), f"in {self.keyed[0].origin}")
        numbers = [ids for ids in self.columns if isinstance(ids, LazyArray)]
        if self.work.one_based and numbers:
            return self._by_position(max(0, *(ids.max() for ids in numbers)), "of the graph")
        if not self.has_ids:
            return None
        named = [part.nodes[side] for part, side in self.sides if part.nodes]
        return self._by_value([*self.keyed, *self.ends, *named], "of the graph")

    def is_live(self, rows: np.ndarray) -> np.ndarray:
        return ~among(rows, self.erased)

    def _refuse_strangers(self, numbering: Numbering) -> None:
        """Where ids alone say which nodes exist, a table that shares none with the edges would double them."""
        for ids in filter(len, self.keyed if any(map(len, self.ends)) else ()):
            listed = Bitmap([numbering.rows(ids)], numbering.count)
            if all(numbering.rows(end).first(listed.has) is None for end in self.ends):
                raise InvalidInputError(
                    f"no id in {ids.origin} occurs in {self.ends[0].origin}; if another of its columns holds the "
                    "ids, pass `columns={'id': 'NAME'}`, and if these nodes have no edges, `num_nodes=`"
                )

    def _in_order(self, leaf: str, positions: LazyArray | None, values: LazyArray, count: int) -> LazyArray:
        """A new table. Erased nodes have blank rows, whether or not the source has any for them."""
        if positions is None and len(self.erased) and len(values) == count:
            positions = span(0, count, values.origin)
        if positions is not None:
            missing: float | None = False if leaf in SPLITS else None
            if leaf == "y" and (len(values) < count or len(self.erased)):
                values, missing = labels.with_missing(values)
            if len(self.erased):
                is_live = positions.map(self.is_live, BOOL)
                values = chained(where_true(is_live, values), filled(len(self.erased), values, missing or 0))
                positions = chained(where_true(is_live, positions), in_memory(self.erased, positions.origin))
            values = arranged(self.work, values, positions, count, missing)
        elif leaf in SPLITS and len(values) != count:
            raise InvalidInputError(f"{values.origin} has {len(values):,} rows, but there are {count:,} nodes")
        return marked(values) if leaf in SPLITS else values

    def _add_table(self, dataset: Dataset, part: NodePart, leaf: str, numbering: Numbering) -> None:
        work = self.work
        name = _name(part, leaf)
        values = part.values[leaf]
        count = numbering.count
        if name in dataset.tables or name in dataset.tails:
            raise InvalidInputError(f"{part.origin} and another table would both be stored as {name}")
        values = labels.settled(work, dataset, name, self.type, values) if leaf == "y" else values
        positions = None if part.ids is None else numbering.rows(part.ids)
        if positions is None or not (work.append and name in work.db):
            if positions is not None and part.feature_numbers is not None:
                shape = count, work.dim or part.feature_numbers.max() + 1
                values = Sparse(shape, paired(positions, part.feature_numbers), values).rows(work)
                positions = None
            dataset.tables[name] = self._in_order(leaf, positions, values, count)
            if leaf not in SPLITS:
                dataset.meanings[name] = replace(part.meanings.get(leaf, Meaning()), per=NODE, owner=self.type)
        elif leaf in SPLITS:
            appending.change_split(work, dataset, name, positions, where_true(values, positions))
        elif part.feature_numbers is None:
            appending.change_rows(work, dataset, name, positions, values, count)
        else:  # only the nodes that have an entry get a row
            given = Bitmap([positions], count)
            entries = paired(positions.map(given.ranks, INT64), part.feature_numbers)
            values = Sparse((given.count, work.db[name].shape[-1]), entries, values).rows(work)
            appending.change_rows(work, dataset, name, given.members(part.origin), values, count)

    def add_nodes(self, dataset: Dataset, numbering: Numbering) -> None:
        dataset.counts[self.type] = numbering.count
        dataset.follows_store |= self.known is not None
        dataset.numbered[self.type] = numbering.is_by_position
        if numbering.basis == "of the graph":
            self._refuse_strangers(numbering)
        add_id_tables(self.work, dataset, self.type, numbering, self.known)
        for part in self.nodes:
            if part.ids is None and not numbering.is_by_position:
                raise InvalidInputError(
                    f"{part.origin} has no id column, so its rows cannot be matched to the nodes {numbering.basis}, "
                    "whose ids are not 0, 1, 2 and so on"
                )
            if part.ids is not None and part.feature_numbers is None:
                numbering.refuse_repeats(part.ids)
                if len(self.erased):
                    self.work.rows_left_out += len(part.ids) - numbering.rows(part.ids).count(self.is_live)
            for leaf in part.values:
                self._add_table(dataset, part, leaf, numbering)

    def add_lists(self, dataset: Dataset, rows: dict[Ids, LazyArray]) -> None:
        for name, ids in self.lists.items():
            found = rows.get(ids, ids)
            if not isinstance(found, LazyArray):
                raise InvalidInputError(f"{ids.origin} names its nodes with text, but nothing else does")
            if name in dataset.tables:
                raise InvalidInputError(f"{ids.origin} and a column would both be stored as {name}; skip the column")
            dataset.tables[name] = found.keeping(self.is_live) if len(self.erased) else found
            if self.work.append and name in self.work.db:
                appending.change_split(self.work, dataset, name, dataset.tables[name], dataset.tables[name])

    def grow(self, dataset: Dataset, old_count: int) -> None:
        """New nodes need the tables and the foreign keys that the stored ones had."""
        appending.add_nodes(self.work, dataset, self.type, old_count, dataset.counts[self.type])
        given = {link.graph for part in self.nodes for link in part.links}
        added = dataset.counts[self.type] - old_count
        for heading, graph in stored_links(self.work, self.type).items():
            if added and graph not in given:
                raise InvalidInputError(f"{graph} needs the column {heading!r} for the {added:,} new {self.type} nodes")


def _joined(columns: list[LazyArray]) -> LazyArray:
    """One table from several files, in a dtype that holds them all."""
    for other in columns:
        if other.shape[1:] != columns[0].shape[1:]:
            raise InvalidInputError(f"{other.origin} and {columns[0].origin} differ in the width of a table")
        if (other.dtype.kind == "M") != (columns[0].dtype.kind == "M"):
            raise InvalidInputError(f"of {other.origin} and {columns[0].origin}, one has dates and one plain numbers")
    if len(columns) == 1:
        return columns[0]
    dtype = np.result_type(*(column.dtype for column in columns))
    cause = f"{{}} would be rounded, since another file makes this column {dtype}"
    exact = (column.refusing(lambda chunk: moved(chunk, dtype, by=0), cause) for column in columns)
    return chained(*(converted(column, dtype) for column in exact))


def _number_relations(work: Work, dataset: Dataset, parts: list[EdgePart]) -> None:
    named = [part for part in parts if isinstance(part.values.get("edge_type"), Texts)]
    for part in parts if work.append else ():
        if "edge_type" in part.values:
            labels.check_names(work, f"{part.name}/edge_type", RELATION_NAMES, any(part is other for other in named))
    if named:
        others = [name for name in work.db.tables() if name.endswith("/edge_type")]
        keeps = work.append or bool(set(others) - {f"{part.name}/edge_type" for part in parts})
        columns = labels.coded(work, dataset, RELATION_NAMES, [part.values["edge_type"] for part in named], keeps)
        for part, column in zip(named, columns, strict=True):
            part.values["edge_type"] = column


def _add_graph(dataset: Dataset, name: str, parts: list[EdgePart], rows: dict[Ids, LazyArray]) -> None:
    first = parts[0]
    for part in parts:
        if part.values.keys() != first.values.keys():
            odd = ", ".join(sorted(part.values.keys() ^ first.values.keys()))
            raise InvalidInputError(f"{first.ends[0].origin} and {part.ends[0].origin} do not both have {odd}")
    edges = dataset.add_graph(name, _joined([part.pairs(rows) for part in parts]))
    edges.src_type, edges.dst_type = first.types
    edges.features = {leaf: _joined([part.values[leaf] for part in parts]) for leaf in first.values}
    if any(part.undirected is not None for part in parts):
        edges.undirected = chained(*(part.undirected or part.for_all(False) for part in parts))
    edges.history = first.history
    edges.is_declared = bool(edges.history)
    edges.digests = [part.digest for part in parts]
    edges.is_undirected = False if all(part.is_table for part in parts) else None
    for leaf in first.values:
        dataset.meanings[f"{name}/{leaf}"] = replace(first.meanings.get(leaf, Meaning()), per=EDGE, owner=name)
    dataset.extended.add(name)


def _written(work: Work, parts: Parts) -> set[str]:
    """The names of the tables and graphs that the parts give."""
    written = {part.name for part in parts.edges}
    for node in parts.nodes:
        written.update(_name(node, leaf) for leaf in node.values)
        for link in node.links:
            written |= {link.graph, str(twin_of(link.graph))}
    if work.undirected or any(part.undirected is not None for part in parts.edges):
        written |= {twin_of(part.name) or "" for part in parts.edges if len(set(part.types)) == 2}
    return written


def _node_types(parts: Parts) -> list[str]:
    """In the order of their first mention."""
    types = [part.type for part in parts.nodes]
    types += [end for part in parts.edges for end in part.types]
    types += [part.type for part in parts.tasks]
    types += [link.target for part in parts.nodes for link in part.links]
    return list(dict.fromkeys([*types, *map(prefix_of, parts.lists)]))


def assemble(work: Work, dataset: Dataset, parts: Parts) -> None:
    """Add the parts to `dataset`, with row numbers in place of their ids."""
    fresh = repeats.without_repeats(work, parts.edges)
    dataset.has_repeats |= len(fresh) < len(parts.edges)
    twins = repeats.twins_of(work, fresh, {part.name for part in parts.edges})
    parts.edges = fresh + repeats.without_repeats(work, twins)
    for part in parts.edges:
        if len(set(part.types)) == 2:  # each end has a numbering of its own
            part.ends = part.sides()
    written = _written(work, parts)
    types = _node_types(parts)
    if work.num_nodes is not None and len(types) > 1:
        raise InvalidInputError(f"`num_nodes=` is for one type of node, not for {' and '.join(sorted(types))}")
    rows: dict[Ids, LazyArray] = {}
    numberings: dict[str, Numbering] = {}
    for node_type in types:
        nodes = _Type(work, node_type, parts)
        declared = dataset.counts.get(node_type) if work.num_nodes is None else work.num_nodes
        numbering = nodes.number(written, declared, may_guess=not dataset.is_export)
        if numbering is not None:
            numberings[node_type] = numbering
            rows |= {ids: numbering.rows(ids) for ids in nodes.columns}
            nodes.add_nodes(dataset, numbering)
        nodes.add_lists(dataset, rows)
        if work.append and nodes.known is not None:
            nodes.grow(dataset, len(nodes.known))
    _number_relations(work, dataset, parts.edges)
    for name in dict.fromkeys(part.name for part in parts.edges):
        _add_graph(dataset, name, [part for part in parts.edges if part.name == name], rows)
    for node in (node for node in parts.nodes if node.links):
        if node.ids is None and node.row_count != dataset.counts[node.type]:
            raise InvalidInputError(
                f"{node.origin} has {node.row_count:,} rows for {dataset.counts[node.type]:,} nodes"
            )
        sources = span(0, node.row_count, node.origin) if node.ids is None else rows[node.ids]
        for link in node.links:
            links.add_link(work, dataset, link, sources, numberings[link.target])
    for task in parts.tasks:
        assert task.ids is not None
        tasks.add_task(work, dataset, task, rows[task.ids])
