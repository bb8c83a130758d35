"""The one path of every table: a schema is completed, and then carried out."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from ...errors import InvalidInputError
from ...storage.meanings import EDGE, NODE, Provenance
from ...storage.names import SPLITS, plain_name, prefix_of, table_name
from ..base.lazy import LazyArray
from ..base.texts import Texts
from ..base.work import Work
from ..formats.detect import Item, open_one
from ..formats.picking import read_numbers
from ..formats.sheet import Sheet
from ..formats.sparse import Sparse
from ..schema import flags
from ..schema.edges import propose_edges
from ..schema.nodes import propose_nodes
from ..schema.roles import Roles
from ..schema.spec import Edges, History, Nodes, Task, column_fields
from ..schema.types import UNNAMED_TYPES
from . import recalling
from .appending import check_guessed_type
from .dataset import Dataset
from .histories import read_history
from .joining import Parts, assemble
from .leaks import headings_of
from .parts import EdgePart, NodePart, array_edges, as_ids, read_edges, read_nodes, read_split
from .tasks import read_task

ROLES = ("edge_index", "x", "y", *SPLITS)
ONE_ARRAY = "`name=` serves a source with one array; for others use `keys={'NAME': 'KEY'}`"


def as_rows(work: Work, item: Item) -> LazyArray:
    if isinstance(item, Sheet):
        return read_numbers(item)
    return item.rows(work) if isinstance(item, Sparse) else item


class _Gatherer:
    """Reads tables into parts. Of those that came by their role, `labels` is the one of labels, and `untyped` the edges
    whose headings may give them types. `has_nodes` is whether something else says which nodes those join."""

    def __init__(self, work: Work, dataset: Dataset) -> None:
        self.work = work
        self.dataset = dataset
        self.parts = Parts()
        self.labels: Nodes | None = None
        self.untyped: Edges | None = None
        self.has_nodes = False

    def _graph_name(self, spec: Edges) -> str:
        return self.work.name or ("/".join(spec.type) if spec.type else "graph")

    def _edge_table(self, spec: Edges, may_have_types: bool) -> tuple[EdgePart, Edges]:
        work = self.work
        if work.undirected is not None and spec.undirected is None:
            spec = replace(spec, undirected=False)  # the option decides, for all graphs alike
        known = recalling.graph_by_headings(work, spec.source) if work.append and may_have_types else None
        if known:
            spec = replace(spec, type=known.split("/") if "/" in known else None)
            may_have_types = False
        roles = Roles(spec)
        recalling.recall(roles, self._graph_name(spec))
        propose_edges(roles, may_have_types, self.has_nodes)
        if work.append and roles.spec.type != spec.type:  # it is for another graph than it seemed
            return self._edge_table(replace(spec, type=roles.spec.type), False)
        name = self._graph_name(roles.spec)
        recalling.match_stored(roles, name)
        work.claim(name)
        part = read_edges(roles, name)
        self.dataset.provenance[EDGE, name] = recalling.provenance_of(roles, Provenance())
        self.dataset.add_entry(roles, roles.spec)
        return part, roles.spec

    def _edge_array(self, spec: Edges, may_have_types: bool) -> tuple[EdgePart, Edges]:
        work = self.work
        item = spec.source
        if may_have_types and isinstance(item, Sparse) and item.shape[0] != item.shape[1]:
            if self.has_nodes:
                work.note(f"{item.origin} is not square, yet its rows and columns were read as the same nodes")
            else:
                spec = replace(spec, type=UNNAMED_TYPES)
                work.note(f"{item.origin} is not square: read it as two node types; `node_types=` names them")
        name = self._graph_name(spec)
        work.claim(name)
        return array_edges(work, name, item, spec.layout), spec

    def _edges(self, given: Edges) -> EdgePart:
        work = self.work
        read = self._edge_table if isinstance(given.source, Sheet) else self._edge_array
        part, spec = read(flags.with_option(work, given, "layout", "edges_format"), given is self.untyped)
        if spec.undirected is True:
            part.undirected = part.for_all(True)
        if work.append and given is self.untyped:
            check_guessed_type(work, part.ends[0].origin, part.name, is_graph=True)
        stored = work.state.graphs.get(part.name) if work.append else None
        is_said_directed = (given.undirected if work.undirected is None else work.undirected) is False
        if stored and stored.meaning.is_undirected and is_said_directed:
            raise InvalidInputError(
                f"{part.name} is undirected, and `append=True` keeps it so; leave out `undirected=False`"
            )
        return part

    def _label_headings(self, node_type: str) -> set[str]:
        stored = headings_of(self.work, self.dataset, table_name(node_type, "y"))
        given = [part.meanings["y"] for part in self.parts.nodes if part.type == node_type and "y" in part.meanings]
        return stored | {plain_name(heading) for meaning in given for heading in meaning.headings}

    def _node_table(self, spec: Nodes, leaf: str, has_labels: bool) -> NodePart:
        """`has_labels` is whether another table has them."""
        work = self.work
        node_type = spec.type or ""
        spec = flags.with_option(work, spec, "layout", "features_format") if leaf == "x" else spec
        roles = Roles(flags.with_option(work, spec, "id", "id_column"))
        recalling.recall(roles, node_type, has_labels)
        ends = [p.ends[-side] for p in self.parts.edges for side in (0, 1) if p.types[side] == node_type]
        stored = recalling.stored_tables(roles, node_type)
        labels = self._label_headings(node_type) if has_labels else None
        propose_nodes(roles, ends, leaf, labels, may_add_time=stored is None or "time" in stored)
        if work.name is None:
            recalling.match_stored(roles, node_type)
        if roles["features"] or leaf == "y":
            work.claim(work.name or table_name(node_type, leaf))
        if roles.links:
            roles.spec = flags.with_option(work, roles.spec, "dangling", "dangling")
        elif spec.dangling is not None:
            raise roles.ask("dangling is for a table with links")
        known = work.state.node_types[node_type].provenance if node_type in work.state.node_types else Provenance()
        earlier = self.dataset.provenance.get((NODE, node_type), known)
        self.dataset.provenance[NODE, node_type] = recalling.provenance_of(roles, earlier)
        self.dataset.add_entry(roles, roles.spec)
        return read_nodes(self.dataset, roles, node_type)

    def _node_array(self, spec: Nodes, leaf: str) -> NodePart:
        work = self.work
        layout = "coo" if isinstance(spec.source, Sparse) else "dense"
        rows = as_rows(work, spec.source)
        if spec.id or spec.layout not in (None, layout):
            raise InvalidInputError(
                f"{rows.origin} is a {layout} array, which has no other layout and no column of ids"
            )
        if work.features_format == layout:
            work.use("features_format")
        if not work.id_column:
            work.use("id_column")
        is_named = leaf == "y" and rows.dtype.kind in "SU" and len(rows.flat().shape) == 1
        return NodePart(rows.origin, spec.type or "", values={leaf: as_ids(work, rows) if is_named else rows})

    def _add_nodes(self, spec: Nodes, has_labels: bool) -> None:
        name = self.work.name
        leaf = "y" if spec is self.labels else "x"
        is_table = isinstance(spec.source, Sheet)
        part = self._node_table(spec, leaf, has_labels) if is_table else self._node_array(spec, leaf)
        if name is not None and part.ids is None and list(part.values) == ["x"] and not part.links:
            self.dataset.tables[name] = part.values["x"]  # any array may be stored under a name of its own
        else:
            self.parts.nodes.append(replace(part, name=name))

    def add(self, specs: list[Any]) -> None:
        """Edges go first: their ids help to tell the ids among a node table's columns."""
        for spec in (spec for spec in specs if not isinstance(spec.source, Sheet)):
            self.dataset.needs_source = True
            for role in column_fields(spec):
                raise InvalidInputError(f"{role}= names a column, but its source is an array, which has none")
        self.parts.edges += [self._edges(spec) for spec in specs if isinstance(spec, Edges)]
        nodes = [spec for spec in specs if isinstance(spec, Nodes)]
        labels = [spec for spec in nodes if spec.label is not None or spec is self.labels]
        for spec in nodes:
            self._add_nodes(spec, has_labels=spec not in labels and any(other.type == spec.type for other in labels))
        self.parts.edges += [read_history(self.dataset, spec) for spec in specs if isinstance(spec, History)]
        self.parts.tasks += [read_task(self.dataset, spec) for spec in specs if isinstance(spec, Task)]


def _opened(work: Work, specs: list[Any]) -> list[Any]:
    def role(number: int, spec: Any) -> str:
        if isinstance(spec.source, str | os.PathLike):
            return "edges" if isinstance(spec, Edges) else "features"
        return f"{type(spec).__name__} {number}"

    if any(isinstance(spec.source, int | float | None) for spec in specs):
        raise InvalidInputError("an entry of the schema has no source; give it a path, or give a SOURCE")
    work.headings |= flags.headings_in([column_fields(spec) for spec in specs])
    return [replace(spec, source=open_one(work, spec.source, role(at, spec))) for at, spec in enumerate(specs, 1)]


def add_described(work: Work, dataset: Dataset, specs: list[Any]) -> None:
    """Tables that came as `Nodes` and `Edges`."""
    if (work.name is not None and (len(specs) > 1 or isinstance(specs[0], History | Task))) or work.keys:
        raise InvalidInputError("`name=` and `keys=` do not apply to Nodes and Edges: their types fix the names")
    gatherer = _Gatherer(work, dataset)
    specs = _opened(work, specs)
    dataset.order = [spec.type or "" for spec in specs if isinstance(spec, Nodes)]
    gatherer.add(specs)
    assemble(work, dataset, gatherer.parts)


def _type_by_name(work: Work, role: str) -> Any:
    """`name='user/x'` and `name='user/buys/item'` say the types too."""
    name = work.name or ""
    parts = name.split("/")
    if not all(parts):
        return None
    if role == "edge_index":
        return tuple(parts) if len(parts) == 3 else None
    return parts[0] if len(parts) == 2 and prefix_of(name) not in work.db.graphs() else None


def _node_type_of(work: Work, role: str, item: Item) -> str | None:
    names = item.names if isinstance(item, Sheet) else []
    node_type = _type_by_name(work, role) or flags.node_type(work, item.origin, names)
    if work.append and node_type is None and work.node_types is None:
        if isinstance(item, Sheet):
            node_type = recalling.type_by_headings(work, item)
        if node_type is None and not work.name:
            check_guessed_type(work, item.origin, "", is_graph=False)
    return node_type


def add_by_role(work: Work, dataset: Dataset, items: dict[str, Item]) -> None:
    """Arrays and tables that came as edge_index, x, y or a split."""
    if work.name is not None and len(items) != 1:
        raise InvalidInputError(ONE_ARRAY)
    main = {role: items.get(role) for role in ROLES if role not in SPLITS}
    sheets = {role: item for role, item in main.items() if isinstance(item, Sheet)}
    described, further = flags.described(work, sheets)
    said = flags.from_options(work, {role: sheet for role, sheet in sheets.items() if role not in described})
    gatherer = _Gatherer(work, dataset)
    specs = [*described.values(), *_opened(work, further)]
    if "edge_index" in items and "edge_index" not in described:
        edge_type = _type_by_name(work, "edge_index") or flags.edge_type(work)
        specs.append(replace(said.get("edge_index") or Edges(items["edge_index"]), type=edge_type))
        gatherer.untyped = specs[-1] if edge_type is None and work.node_types is None and not work.name else None
        is_stored = work.stored_counts("") and not work.replace
        gatherer.has_nodes = bool(len(items) > 1 or work.num_nodes or dataset.counts or is_stored)
    for role in ("y", "x"):  # so that the labels are known, and can be kept out of the features
        if role in items and role not in described:
            specs.append(replace(said.get(role) or Nodes(items[role]), type=_node_type_of(work, role, items[role])))
            gatherer.labels = specs[-1] if role == "y" else gatherer.labels
    gatherer.add(specs)
    for role in SPLITS:
        split = items.get(role)
        if split is not None:
            node_type = _node_type_of(work, role, split) or ""
            if isinstance(split, Sheet):
                ids = read_split(split, node_type)
            else:
                ids = as_ids(work, as_rows(work, split).flat())
            gatherer.parts.lists[work.name or table_name(node_type, role)] = ids
            dataset.needs_source = True
    work.claim(*gatherer.parts.lists)
    assemble(work, dataset, gatherer.parts)


def add_named_graph(work: Work, dataset: Dataset, name: str, item: Item) -> None:
    """A graph among a bundle's typed arrays, whose ids are row numbers as theirs are."""
    if isinstance(item, Sheet):
        roles = Roles(Edges(item))
        propose_edges(roles, may_have_types=False, has_nodes=True)
        part = read_edges(roles, name)
    else:
        part = array_edges(work, name, item)
    if any(isinstance(column, Texts) for column in [*part.ends, *part.values.values()]):
        raise InvalidInputError(
            f"{part.ends[0].origin} holds text; import it with `source['edges']` and `name={name!r}`"
        )
    dataset.add_graph(name, part.pairs({})).features = part.values
