"""The one path of every table: a schema is completed, and then carried out."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from ...errors import InvalidInputError
from ...storage.meanings import EDGE, NODE
from ...storage.names import SPLITS, plain_name, prefix_of, table_name
from ..base.lazy import LazyArray
from ..base.texts import Texts
from ..base.work import Work
from ..formats.detect import Item, open_one
from ..formats.picking import read_numbers
from ..formats.sheet import Sheet
from ..formats.sparse import Sparse
from ..schema import flags
from ..schema.columns import Headings
from ..schema.edges import propose_edges
from ..schema.nodes import propose_nodes
from ..schema.spec import Edges, History, Nodes, Task, column_fields
from ..schema.types import UNNAMED_TYPES
from . import recalling
from .appending import check_guessed_type
from .dataset import Dataset
from .histories import read_history
from .joining import Parts, assemble
from .labels import coded_categories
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
    """Edges go first: their ids help to tell the ids among a node table's columns."""

    def __init__(self, work: Work, dataset: Dataset) -> None:
        self.work, self.dataset, self.parts = work, dataset, Parts()

    def _record(self, sheet: Sheet, given: Any, spec: Any, per: str, owner: str) -> None:
        """`given` is what the user said of the table, and `spec` that with all else filled in."""
        found = recalling.provenance_of(sheet, given, spec)
        stored = self.work.state.node_types.get(owner) if per == NODE else None
        earlier = self.dataset.provenance.get((per, owner), stored and stored.provenance)
        if earlier and per == NODE:
            found = recalling.merged(earlier, replace(found, skipped_times=()) if self.work.append else found)
        self.dataset.provenance[per, owner] = found
        self._add_to_schema(sheet, spec)

    def _add_to_schema(self, sheet: Sheet, spec: Any) -> None:
        self.dataset.needs_source |= not sheet.is_file
        self.dataset.schema.append(replace(spec, source=self.work.address_of(sheet.origin) or sheet.origin))

    def _graph_name(self, spec: Edges) -> str:
        return self.work.name or ("/".join(spec.type) if spec.type else "graph")

    def add_edges(self, spec: Edges, may_have_types: bool = False, has_nodes: bool = False) -> None:
        work, item = self.work, spec.source
        spec = flags.with_options(work, spec)
        is_said_directed = (spec.undirected if work.undirected is None else work.undirected) is False
        if isinstance(item, Sheet):
            if work.undirected is not None and spec.undirected is None:
                spec = replace(spec, undirected=False)  # the option decides, for all graphs alike
            if work.append and may_have_types and (known := recalling.graph_by_headings(work, item)):
                spec, may_have_types = replace(spec, type=known.split("/") if "/" in known else None), False
            given = spec
            recall = recalling.Recall(item, given, self._graph_name(spec))
            spec = propose_edges(item, recall.recalled(), may_have_types, has_nodes)
            if work.append and spec.type != given.type:  # it is for another graph than it seemed
                recall = recalling.Recall(item, replace(given, type=spec.type), self._graph_name(spec))
                spec = propose_edges(item, recall.recalled(), False, has_nodes)
            spec = recall.checked(spec)
            work.claim(name := self._graph_name(spec))
            part = read_edges(item, spec, name, has_asked=work.append or given.tables is not None)
            self._record(item, given, _without_failed(item, spec, part), EDGE, name)
        else:
            _refuse_columns(spec)
            if may_have_types and isinstance(item, Sparse) and item.shape[0] != item.shape[1]:
                if has_nodes:
                    work.note(f"{item.origin} is not square, yet its rows and columns were read as the same nodes")
                else:
                    spec = replace(spec, type=UNNAMED_TYPES)
                    work.note(f"{item.origin} is not square: read it as two node types; `node_types=` names them")
            work.claim(name := self._graph_name(spec))
            part = array_edges(work, name, item, spec.layout)
            self.dataset.needs_source = True
        if spec.undirected is True:
            part.undirected = part.for_all(True)
        if work.append and may_have_types:
            check_guessed_type(work, part.ends[0].origin, name, is_graph=True)
        stored = work.state.graphs.get(name)
        if work.append and stored and stored.meaning.is_undirected and is_said_directed:
            raise InvalidInputError(
                f"{name} is undirected, and `append=True` keeps it so; leave out `undirected=False`"
            )
        self.parts.edges.append(part)

    def _label_headings(self, node_type: str) -> set[str]:
        stored = headings_of(self.work, self.dataset, table_name(node_type, "y"))
        given = [part.meanings["y"] for part in self.parts.nodes if part.type == node_type and "y" in part.meanings]
        return stored | {plain_name(heading) for meaning in given for heading in meaning.headings}

    def add_nodes(self, spec: Nodes, role: str = "x", has_labels: bool = False) -> None:
        """`has_labels` is whether another table has them."""
        work, item, node_type = self.work, spec.source, spec.type or ""
        if isinstance(item, Sheet):
            edges = self.parts.edges
            ends = [p.ends[-side] for p in edges for side in (0, 1) if p.types[side] == node_type]
            given = flags.with_options(work, spec)
            recall = recalling.Recall(item, given, node_type)
            labels = self._label_headings(node_type) if has_labels else None
            spec = propose_nodes(item, recall.recalled(has_labels), ends, role, labels, recall.may_add_time)
            spec = recall.checked(spec) if work.name is None else spec
            work.claim(*([work.name or table_name(node_type, role)] if spec.features or role == "y" else []))
            if spec.dangling is not None and not spec.links:
                raise InvalidInputError(f"{item.origin}: dangling is for a table with links")
            if spec.links and spec.dangling is None:
                spec = replace(spec, dangling=work.use("dangling"))
            self._record(item, given, spec, NODE, node_type)
            part = read_nodes(item, spec)
            if part.categories:
                headings = part.meanings["categories"].headings
                part.values["categories"] = coded_categories(work, self.dataset, node_type, headings, part.categories)
        else:
            _refuse_columns(spec)
            rows = as_rows(work, item)
            if work.features_format == ("coo" if isinstance(item, Sparse) else "dense"):
                work.use("features_format")
            if not work.id_column:  # an array has none
                work.use("id_column")
            is_named = role == "y" and rows.dtype.kind in "SU" and len(rows.flat().shape) == 1
            part = NodePart(rows.origin, node_type, values={role: as_ids(work, rows) if is_named else rows})
            self.dataset.needs_source = True
        if work.name is not None and role == "x" and part.ids is None and list(part.values) == ["x"] and not part.links:
            self.dataset.tables[work.name] = part.values["x"]  # any array may be stored under a name of its own
            return
        part.name = work.name
        self.parts.nodes.append(part)

    def add_dated(self, spec: History | Task) -> None:
        sheet = spec.source
        if not isinstance(sheet, Sheet):
            raise InvalidInputError(f"{spec.name!r} needs a table with columns, and its source is an array")
        if isinstance(spec, History):
            versions, spec = read_history(self.dataset, sheet, spec)
            self.parts.edges.append(versions)
        else:
            seeds, spec = read_task(sheet, spec)
            self.parts.tasks.append(seeds)
        self._add_to_schema(sheet, spec)

    def add_specs(self, specs: list[Any], kind: Any) -> None:
        labelled = {spec.type for spec in specs if isinstance(spec, Nodes) and spec.label is not None}
        for spec in (spec for spec in specs if isinstance(spec, kind)):
            if isinstance(spec, Edges):
                self.add_edges(spec)
            elif isinstance(spec, History | Task):
                self.add_dated(spec)
            else:
                self.add_nodes(spec, has_labels=spec.type in labelled and spec.label is None)


def _without_failed(sheet: Sheet, spec: Edges, part: EdgePart) -> Edges:
    """With the columns that turned out to hold words among the skipped."""
    tables = spec.tables if isinstance(spec.tables, dict) else {}
    if not (failed := [tables[leaf] for leaf in tables if leaf not in part.values]):
        return spec
    skipped = list(map(Headings(sheet).name, Headings(sheet).find([spec.skip or [], failed])))
    return replace(spec, tables={leaf: tables[leaf] for leaf in tables if leaf in part.values}, skip=skipped)


def _refuse_columns(spec: Nodes | Edges) -> None:
    if given := column_fields(spec):
        raise InvalidInputError(f"{next(iter(given))}= names a column, but its source is an array, which has none")


def _opened(work: Work, specs: list[Any]) -> list[Any]:
    def role(number: int, spec: Any) -> str:
        is_path = isinstance(spec.source, str | os.PathLike)
        return ("edges" if isinstance(spec, Edges) else "features") if is_path else f"{type(spec).__name__} {number}"

    if any(isinstance(spec.source, int | float | None) for spec in specs):
        raise InvalidInputError("an entry of the schema has no source; give it a path, or give a SOURCE")
    work.headings |= flags.headings_in([column_fields(spec) for spec in specs])
    return [replace(spec, source=open_one(work, spec.source, role(at, spec))) for at, spec in enumerate(specs, 1)]


def add_described(work: Work, dataset: Dataset, specs: list[Any]) -> None:
    """Tables that came as `Nodes` and `Edges`."""
    if (work.name is not None and (len(specs) > 1 or isinstance(specs[0], History | Task))) or work.keys:
        raise InvalidInputError("`name=` and `keys=` do not apply to Nodes and Edges: their types fix the names")
    gatherer, specs = _Gatherer(work, dataset), _opened(work, specs)
    dataset.order = [spec.type or "" for spec in specs if isinstance(spec, Nodes)]
    gatherer.add_specs(specs, Edges)
    gatherer.add_specs(specs, Nodes)
    gatherer.add_specs(specs, History | Task)
    assemble(work, dataset, gatherer.parts)


def _type_by_name(work: Work, role: str) -> Any:
    """`name='user/x'` and `name='user/buys/item'` say the types too."""
    name = work.name or ""
    if not all(parts := name.split("/")):
        return None
    if role == "edge_index":
        return tuple(parts) if len(parts) == 3 else None
    return parts[0] if len(parts) == 2 and prefix_of(name) not in work.db.graphs() else None


def add_by_role(work: Work, dataset: Dataset, items: dict[str, Item]) -> None:
    """Arrays and tables that came as edge_index, x, y or a split."""
    if work.name is not None and len(items) != 1:
        raise InvalidInputError(ONE_ARRAY)
    sheets = {role: item for role in ROLES[:3] if isinstance(item := items.get(role), Sheet)}
    described, further = flags.described(work, sheets)
    specs = flags.from_options(work, {role: sheet for role, sheet in sheets.items() if role not in described})
    gatherer, explicit = _Gatherer(work, dataset), [*described.values(), *_opened(work, further)]

    def node_type(role: str) -> str | None:
        item = items[role]
        names = item.names if isinstance(item, Sheet) else []
        own = _type_by_name(work, role) or flags.node_type(work, item.origin, names)
        if work.append and own is None and work.node_types is None and isinstance(item, Sheet):
            own = recalling.type_by_headings(work, item)
        if work.append and own is None and work.node_types is None and not work.name:
            check_guessed_type(work, item.origin, "", is_graph=False)
        return own

    gatherer.add_specs(explicit, Edges)
    if "edge_index" in items and "edge_index" not in described:
        edge_type = _type_by_name(work, "edge_index") or flags.edge_type(work)
        spec = replace(specs.get("edge_index") or Edges(items["edge_index"]), type=edge_type)
        has_nodes = len(items) > 1 or bool(
            work.num_nodes or dataset.counts or (work.stored_counts("") and not work.replace)
        )
        gatherer.add_edges(spec, edge_type is None and work.node_types is None and not work.name, has_nodes)
    gatherer.add_specs(explicit, Nodes)
    for role in ("y", "x"):  # so that the labels are known, and can be kept out of the features
        if role in items and role not in described:
            nodes = replace(specs.get(role) or Nodes(items[role]), type=node_type(role))
            gatherer.add_nodes(nodes, role, has_labels=role == "x" and "y" in items)
    gatherer.add_specs(explicit, History | Task)
    for role in SPLITS:
        if (split := items.get(role)) is not None:
            own = node_type(role) or ""
            ids = read_split(split, own) if isinstance(split, Sheet) else as_ids(work, as_rows(work, split).flat())
            gatherer.parts.lists[work.name or table_name(own, role)] = ids
            dataset.needs_source = True
    work.claim(*gatherer.parts.lists)
    assemble(work, dataset, gatherer.parts)


def add_named_graph(work: Work, dataset: Dataset, name: str, item: Item) -> None:
    """A graph among a bundle's typed arrays, whose ids are row numbers as theirs are."""
    if isinstance(item, Sheet):
        part = read_edges(item, propose_edges(item, Edges(item), may_have_types=False, has_nodes=True), name)
    else:
        part = array_edges(work, name, item)
    if any(isinstance(own, Texts) for own in [*part.ends, *part.values.values()]):
        raise InvalidInputError(
            f"{part.ends[0].origin} holds text; import it with `source['edges']` and `name={name!r}`"
        )
    dataset.add_graph(name, part.pairs({})).features = part.values
