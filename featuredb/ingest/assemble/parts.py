"""Reads tables as their schemas say, into values that still carry their files' ids."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ...storage.meanings import CATEGORIES, ENCODED_TEXT, TIME, Meaning
from ...storage.names import ends_in_name
from ..base import lazy, words
from ..base.lazy import BOOL, DATES, FLOAT32, FLOAT64, INT64, LazyArray, converted, integers, paired
from ..base.texts import Ids, Texts, as_texts
from ..base.work import Work
from ..formats.picking import Pick, narrowed, noting_rounding, read_columns
from ..formats.sheet import Sheet
from ..formats.sparse import Sparse, from_dense
from ..schema.columns import Headings
from ..schema.spec import Edges, Nodes, column_fields
from .dataset import edge_pairs
from .embedding import embedded
from .recalling import DANGLING_OPTION, stored_links


@dataclass
class Link:
    """A column of foreign keys."""

    graph: str
    heading: str
    target: str  # the node type whose ids it holds
    keys: Ids  # 0 where there is none
    is_given: LazyArray
    dangling: str


@dataclass
class NodePart:
    """Values for nodes, by the leaf of their table's name: in row order, or matched by `ids`. Splits are masks."""

    origin: str
    type: str
    ids: Ids | None = None
    values: dict[str, Any] = field(default_factory=dict)  # a LazyArray, or `Texts` for the names of classes
    feature_numbers: LazyArray | None = None  # with these, `x` is the entries of a sparse matrix
    name: str | None = None  # of the one table, in place of its usual name
    meanings: dict[str, Meaning] = field(default_factory=dict)  # what the headings said, by leaf
    links: list[Link] = field(default_factory=list)
    categories: list[Texts] = field(default_factory=list)  # by column, until they are coded

    @property
    def row_count(self) -> int:
        return len(self.links[0].keys if self.links else next(iter(self.values.values())))


@dataclass
class EdgePart:
    name: str
    ends: list[Ids]  # sources and destinations, or one array of pairs
    values: dict[str, Any] = field(default_factory=dict)  # a LazyArray, or `Texts` for the names of relations
    shape: tuple[int, int] | None = None  # of a matrix
    are_rows: bool = False  # the ids are an array's, so their gaps stay
    are_stored_rows: bool = False  # they are no ids, even where the store has a map
    undirected: LazyArray | None = None  # marks the edges that go both ways
    nodes: list[Texts] | None = None  # the sources and destinations that a matrix names, with or without edges
    meanings: dict[str, Meaning] = field(default_factory=dict)  # what the headings said, by leaf
    is_table: bool = False  # so that it is directed unless it says otherwise
    digest: str = ""
    declared_types: tuple[str, ...] = ()  # of its ends, where its name does not say them
    history: str = ""  # the name of the one whose rows these loops are

    @property
    def types(self) -> tuple[str, ...]:
        return self.declared_types or ends_in_name(self.name)

    def sides(self) -> list[Ids]:
        """The sources and the destinations."""
        pairs = self.ends[0]
        return [pairs.column(0), pairs.column(1)] if len(self.ends) == 1 and isinstance(pairs, LazyArray) else self.ends

    def pairs(self, rows: dict[int, LazyArray]) -> LazyArray:
        """`rows` has the row numbers of the columns that are not their own, by the identity of each."""
        ends: list[Any] = [rows.get(id(ids), ids) for ids in self.ends]
        return paired(*ends) if len(ends) == 2 else ends[0]

    def for_all(self, value: bool) -> LazyArray:
        return lazy.constant(value, (len(self.ends[0]),), BOOL)


def as_ids(work: Work, rows: LazyArray) -> Ids:
    if rows.dtype.kind not in "SU":
        return integers(rows)
    work.use("text_ids")
    return as_texts(work, rows)


def array_edges(work: Work, name: str, item: LazyArray | Sparse, layout: str | None = None) -> EdgePart:
    if isinstance(item, LazyArray):
        is_square = len(item.shape) == 2 and item.shape[0] == item.shape[1] > 3 and item.dtype.kind not in "SU"
        if layout == "matrix" or (layout is None and is_square):
            if layout is None:
                work.note(f"{item.origin} is square: read it as an adjacency matrix")
            item = from_dense(work, item)
    if isinstance(item, Sparse):
        weights = item.weights()
        return EdgePart(name, [item.pairs], {"weight": weights} if weights else {}, item.shape, are_rows=True)
    if item.shape == (2, 2) and item.attachment and layout is None:
        work.note(f"{item.origin} is 2 by 2: read its first row as the sources")
    pairs = item if layout == "list" and item.shape[1:] == (2,) else edge_pairs(item)
    if pairs.dtype.kind in "SU":
        return EdgePart(name, [as_ids(work, pairs.column(side)) for side in (0, 1)])
    return EdgePart(name, [integers(pairs)], are_rows=True)


class _Picker:
    """Collects the columns that are wanted, so that the table is parsed once."""

    def __init__(self, sheet: Sheet, spec: Nodes | Edges) -> None:
        self.sheet, self.spec, self.headings = sheet, spec, Headings(sheet)
        self.columns = self.headings.by_leaf(spec)
        self.time_leaf = "time"
        self.roles = {
            self.headings.leaf(self.headings.one(own)): ENCODED_TEXT for own in column_fields(spec).get("text", ())
        }
        self.roles |= {"categories": CATEGORIES} if column_fields(spec).get("categorical") else {}
        if "time" not in self.columns:
            single = [
                leaf for leaf, found in self.columns.items() if len(found) == 1 and sheet.kinds[found[0]] != "list"
            ]
            self.time_leaf = words.likeliest_time([leaf for leaf in single if leaf not in self.roles]) or ""
        self._wanted: dict[str, tuple[Pick, Callable[[Any], Any]]] = {}

    def want(self, leaf: str, pick: Pick, finish: Callable[[Any], Any] = lambda values: values) -> None:
        self._wanted[leaf] = pick, finish

    def precision(self, columns: list[int]) -> np.dtype:
        return (self.sheet.float_dtype(columns) if self.spec.keep_precision else None) or FLOAT32

    def _want_numbers(self, leaf: str, columns: list[int], is_asked_for: bool) -> None:
        is_time = leaf == self.time_leaf or (len(columns) == 1 and bool(words.TIME.fullmatch(leaf)))
        is_needed = leaf in (self.time_leaf, "weight")
        if is_needed and len(columns) > 1:
            if leaf == "weight" or len(columns) > 2 or self.sheet.kinds[columns[0]] != "time":
                raise InvalidInputError(f"{self.sheet.origin}: {leaf} is {len(columns)} columns, where one is needed")
            self.want("/clock", Pick(columns[1:], "clock"), LazyArray.flat)
            columns = columns[:1]

        def finish(values: LazyArray) -> LazyArray:
            if all(self.sheet.kinds[column] == "time" for column in columns):
                values = values.map(lambda chunk: chunk.view(DATES), DATES)
            elif leaf == self.time_leaf:
                values = converted(values, INT64 if values.dtype == INT64 or values.all(lazy.is_whole) else FLOAT64)
            else:
                values = narrowed(self.sheet.work, values, self.precision(columns), is_time)
            return values if leaf == "edge_attr" else values.flat()

        may_fail = not (is_needed or is_asked_for or leaf == "edge_attr")
        self.want(leaf, Pick(columns, "exact", optional=not is_needed, may_fail=may_fail), finish)

    def read(self, ids: dict[Any, str], mask_leaf: str, has_asked: bool = True) -> tuple[list[Ids], dict[str, Any]]:
        """`ids` has the node type of each column of ids. `has_asked` is whether the user chose the further tables."""
        spec, sheet, one = self.spec, self.sheet, self.headings.one
        for leaf, columns in self.columns.items():
            if leaf not in self._wanted and leaf not in self.roles:
                self._want_numbers(leaf, columns, has_asked)
        if isinstance(spec.split, Mapping):
            for subset, column in spec.split.items():
                self.want(mask_leaf.format(subset), Pick([one(column)], FLOAT64, optional=True), _as_mask)
        elif spec.split is not None:
            self.want("/split", Pick([one(spec.split)], "text", optional=True))
        if not ids and not self._wanted:
            raise InvalidInputError(f"{sheet.origin} has no column of numbers")
        results = read_ids(sheet, {one(key): ids[key] for key in ids}, *(pick for pick, _ in self._wanted.values()))
        found = zip(self._wanted.items(), results[len(ids) :], strict=True)
        values = {leaf: finish(rows) for (leaf, (_, finish)), rows in found if rows is not None}
        if (split := values.pop("/split", None)) is not None:
            values |= {mask_leaf.format(subset): mask for subset, mask in _subsets(sheet.work, split).items()}
        if (clock := values.pop("/clock", None)) is not None:
            days = values["time"]
            values["time"] = replace(days, read=lambda: (day + time for day, time in lazy.together(days, clock)))
        return results[: len(ids)], values

    def meanings(self) -> dict[str, Meaning]:
        roles = {self.time_leaf: TIME} | self.roles
        return {
            leaf: Meaning(role=roles.get(leaf, ""), headings=tuple(map(self.headings.name, found)))
            for leaf, found in self.columns.items()
        }


def read_ids(sheet: Sheet, node_types: dict[int, str], *others: Pick) -> list[Any]:
    """Those columns, then the others. Ids that look like numbers are text where the store's are."""
    picks = [Pick([column], "text" if sheet.work.has_text_ids(own) else "id") for column, own in node_types.items()]
    results = read_columns(sheet, *picks, *others)
    return [ids if isinstance(ids, Texts) else ids.flat() for ids in results[: len(picks)]] + results[len(picks) :]


def _link_picks(sheet: Sheet, column: int, target: str) -> list[Pick]:
    keys = Pick([column], "text" if sheet.work.has_text_ids(target) else "id", is_foreign_key=True)
    return [keys, Pick([column], "given")]


def _link(
    sheet: Sheet, node_type: str, column: int, target: str, dangling: str | None, keys: Ids, given: LazyArray
) -> Link:
    heading = Headings(sheet).name(column)
    if given.all(np.logical_not):  # nulls say nothing of the kind of id
        keys = lazy.constant(0, (len(given),), INT64, sheet.origin)
    graph = f"{node_type}/{heading.replace('/', '_')}/{target}"
    stored = stored_links(sheet.work, node_type) if sheet.work.append else {}
    for own, name in stored.items():
        if words.plain_name(own) == words.plain_name(heading):
            if ends_in_name(name)[1] != target:
                raise InvalidInputError(f"{sheet.origin}: {heading} links to {target}, but the store has {name}")
            graph = name
            dangling = dangling or sheet.work.state.graphs[name].meaning.provenance.options[DANGLING_OPTION]
    return Link(
        graph, heading, target, keys if isinstance(keys, Texts) else keys.flat(), given.flat(), dangling or "error"
    )


def read_link(sheet: Sheet, node_type: str, column: int, target: str, dangling: str | None) -> Link:
    return _link(sheet, node_type, column, target, dangling, *read_columns(sheet, *_link_picks(sheet, column, target)))


def _as_mask(values: LazyArray) -> LazyArray:
    values = values.refusing(lambda chunk: ~np.isin(chunk, (0, 1)) & ~np.isnan(chunk), "{} is not a mask's 0 or 1")
    return values.map(lambda chunk: chunk[:, 0] == 1, BOOL, ())


def _saying(texts: Texts, pattern: str) -> LazyArray:
    return texts.map(lambda values: np.asarray(pc.match_substring_regex(values, f"(?i)^({pattern})$")), BOOL)


def _subsets(work: Work, split: Texts) -> dict[str, LazyArray]:
    known = _saying(split, "|".join(["", *words.SUBSETS.values()]))
    if others := known.count(np.logical_not):
        first = next(start + int(chunk.argmin()) for start, chunk in known.numbered() if not chunk.all())
        work.note(
            f"{split.where(first)}: {others:,} rows, from this one on, name no train, val or test, and are in none"
        )
    return {subset: _saying(split, names) for subset, names in words.SUBSETS.items()}


def _want_relational(reader: _Picker, spec: Nodes, categorical: list[int], links: dict[int, str]) -> None:
    for column in categorical:
        reader.want(f"/category {column}", Pick([column], "category"))
    for column, target in links.items():
        keys, given = _link_picks(reader.sheet, column, target)
        reader.want(f"/keys {column}", keys)
        reader.want(f"/given {column}", given)
    for heading, encode in (spec.text or {}).items():
        column = reader.headings.one(heading)
        leaf = reader.headings.leaf(column)
        finish = partial(embedded, reader.sheet.work, heading=leaf, encode=encode, keep_precision=spec.keep_precision)
        reader.want(leaf, Pick([column], "prose"), finish)


def read_nodes(sheet: Sheet, spec: Nodes) -> NodePart:
    work, reader = sheet.work, _Picker(sheet, spec)
    features, labels = reader.columns.get("x", []), reader.columns.get("y", [])
    if spec.layout == "coo" and features:
        if len(features) > 2 or spec.id is False or column_fields(spec).keys() - {"id", "features", "skip"}:
            raise InvalidInputError(f"{sheet.origin}: layout coo has only an id, a feature's number and a value")
        reader.want("/numbers", Pick([features.pop(0)], INT64), LazyArray.flat)
        del reader.columns["x"]
    # Without a header, a gap is as likely a line that was cut short.
    x = Pick(features, reader.precision(features), optional=sheet.has_header and spec.layout != "coo", is_features=True)
    if features and work.dtype is not None and work.dtype.itemsize >= 4 and work.dtype != FLOAT32:
        reader.want(
            "x", replace(x, want=FLOAT64 if lazy.is_float(work.dtype) else "exact")
        )  # float32 would lose digits
    elif features:
        reader.want("x", replace(x, may_widen=work.dtype is None))
    categorical = reader.columns["categories"] if "categories" in reader.roles else []
    links = {reader.headings.one(column): target for column, target in (spec.links or {}).items()}
    _want_relational(reader, spec, categorical, links)
    if len(labels) == 1 and sheet.kinds[labels[0]] in ("text", "time"):
        reader.want("y", Pick(labels, "text", optional=True))
    elif labels:
        work.use("null_words")
        reader.want("y", Pick(labels, "exact", optional=True), lambda values: _targets(work, values))
    ids, values = reader.read({} if spec.id is False else {spec.id: spec.type or ""}, "{}_idx")
    if ids and isinstance(names := ids[0], Texts) and len(names):
        last = deque(names.chunks(), 1)[0][-1].as_py().decode()
        if words.TOTAL.fullmatch(last.lower()):
            work.note(f"{names.where(len(names) - 1)}: {last!r} became a node; delete the row if it sums the others")
    part = NodePart(sheet.origin, spec.type or "", next(iter(ids), None), values, values.pop("/numbers", None))
    part.categories = [values.pop(f"/category {column}") for column in categorical]
    for column, target in links.items():
        found = values.pop(f"/keys {column}"), values.pop(f"/given {column}")
        part.links.append(_link(sheet, part.type, column, target, spec.dangling, *found))
    if part.feature_numbers is not None:
        ones = lazy.constant(1, part.feature_numbers.shape, FLOAT32, sheet.origin)
        values["x"] = values.get("x", ones).flat()
    part.meanings = reader.meanings()
    return part


def _targets(work: Work, values: LazyArray) -> LazyArray:
    """One whole number for each node is a class, and several flags are multi-label. Anything else is for regression."""
    if values.shape[1] > 1 and values.all(lambda chunk: np.isin(chunk, (-1, 0, 1))):
        return converted(values, np.dtype(np.int8))
    if values.shape[1] == 1 and values.all(lambda chunk: np.isnan(chunk) | (chunk == np.floor(chunk))):
        return values
    return noting_rounding(work, values, FLOAT32)


def read_edges(sheet: Sheet, spec: Edges, name: str, has_asked: bool = True) -> EdgePart:
    """Unless the user `has_asked` for its tables, one that turns out to hold words is left out."""
    if spec.layout in ("matrix", "lines"):
        if given := column_fields(spec):
            raise InvalidInputError(f"{sheet.origin}: layout {spec.layout} has no column for {next(iter(given))}")
        return _matrix(sheet, name) if spec.layout == "matrix" else _lines(sheet, name)
    reader = _Picker(sheet, spec)
    if spec.relation is not None and sheet.kinds[relation := reader.headings.one(spec.relation)] == "text":
        reader.want("edge_type", Pick([relation], "text"))
    elif spec.relation is not None:
        reader.want("edge_type", Pick([relation], INT64), LazyArray.flat)
    if not isinstance(spec.undirected, bool | None):
        reader.want("/direction", Pick([reader.headings.one(spec.undirected)], "text", optional=True))
    ends, values = reader.read(dict(zip((spec.src, spec.dst), ends_in_name(name), strict=True)), "{}_mask", has_asked)
    part = EdgePart(name, ends, values, meanings=reader.meanings(), is_table=True)
    if "/direction" in values and not (mask := _saying(values.pop("/direction"), "undirected")).all(np.logical_not):
        part.undirected = mask
        sheet.work.note(f"{sheet.origin}: its Undirected edges got their reverses; `undirected=False` leaves them out")
    if spec.split is not None:
        sheet.work.note(f"{name} has the edges of every split: train only on those in {name}/train_mask")
    return part


def _lines(sheet: Sheet, name: str) -> EdgePart:
    (ids,) = read_columns(sheet, Pick(sheet.filled(), INT64))
    if len(ids) != 2:
        raise InvalidInputError(f"{sheet.origin} has {len(ids):,} lines, not one of sources and one of targets")
    return EdgePart(name, [ids.transposed()])


def _matrix(sheet: Sheet, name: str) -> EdgePart:
    """Its rows are the sources. With a header, the first column names them too."""
    work, columns = sheet.work, sheet.filled()
    is_typed = len(set(ends_in_name(name))) == 2
    is_named = not sheet.names[columns[0]] or sheet.kinds[columns[0]] == "text"
    if not sheet.has_header or (not is_named and sheet.row_count(len(columns)) == len(columns)):
        return array_edges(work, name, read_columns(sheet, Pick(columns, FLOAT32))[0], "matrix")
    labels, values = read_columns(sheet, Pick(columns[:1], "text"), Pick(columns[1:], FLOAT32))
    headings = pa.array([sheet.headings[column] for column in columns[1:]], pa.binary())
    names = [pa.concat_arrays(list(labels.chunks())), headings]
    if not is_typed and not names[0].equals(names[1]):
        raise InvalidInputError(
            f"{sheet.origin}: the matrix's rows are not named as its columns are; if they are two kinds of node, "
            "name those, as in `node_types='person,event'`"
        )
    part = array_edges(work, name, values, "matrix")
    if any(side.to_pylist() != [b"%d" % node for node in range(len(side))] for side in names):
        sides = zip(names, part.sides(), strict=True)
        part.ends = [Texts(work, sheet.origin).extend(map(side.take, rows.chunks())) for side, rows in sides]
        part.nodes = [Texts(work, sheet.origin).extend([side]) for side in names]
        part.shape, part.are_rows = None, False
    return part


def read_split(sheet: Sheet, node_type: str) -> Ids:
    """A list of nodes, beside an index that pandas may have added."""
    columns = [column for column in sheet.filled() if column not in Headings(sheet).indexes()] or sheet.filled()
    if len(columns) != 1:
        raise InvalidInputError(f"{sheet.origin} has {len(columns)} columns, but a split is one column of node ids")
    return read_ids(sheet, {columns[0]: node_type})[0]
