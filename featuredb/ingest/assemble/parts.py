"""Reads tables as their schemas say, into values that still carry their files' ids."""

from __future__ import annotations

from collections import deque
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
from ..formats.cells import Cells
from ..formats.picking import (
    Pick,
    narrowed,
    noting_rounding,
    pick_exact,
    pick_features,
    pick_floats,
    pick_ids,
    read_columns,
)
from ..formats.sheet import Sheet
from ..formats.sparse import Sparse, from_dense
from ..schema.roles import Roles
from .dataset import Dataset, edge_pairs
from .embedding import embedded
from .labels import coded_categories
from .links import Link, as_link, link_picks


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

    def pairs(self, rows: dict[Ids, LazyArray]) -> LazyArray:
        """`rows` has the row numbers of the columns that are not their own."""
        ends: list[Any] = [rows.get(ids, ids) for ids in self.ends]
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
    if isinstance(item, Sparse) and layout in (None, "matrix"):
        weights = item.weights()
        return EdgePart(name, [item.pairs], {"weight": weights} if weights else {}, item.shape, are_rows=True)
    axis_of_ends = 1 if layout == "list" else 0
    if isinstance(item, Sparse) or (layout and item.shape[axis_of_ends : axis_of_ends + 1] != (2,)):
        raise InvalidInputError(f"{item.origin}, of shape {item.shape}, is not as `edges_format={layout!r}` says")
    if item.shape == (2, 2) and item.attachment and layout is None:
        work.note(f"{item.origin} is 2 by 2: read its first row as the sources")
    pairs = item if layout == "list" and item.shape == (2, 2) else edge_pairs(item)
    if pairs.dtype.kind in "SU":
        return EdgePart(name, [as_ids(work, pairs.column(side)) for side in (0, 1)])
    return EdgePart(name, [integers(pairs)], are_rows=True)


def pick_nodes(sheet: Sheet, column: int, node_type: str) -> Pick:
    """Ids that look like numbers are text where the store's are."""
    return pick_ids(sheet, column, sheet.work.has_text_ids(node_type))


def _precision(roles: Roles, columns: list[int]) -> np.dtype:
    return (roles.sheet.float_dtype(columns) if roles.spec.keep_precision else None) or FLOAT32


def _pick_values(roles: Roles, leaf: str, columns: list[int], is_the_time: bool, may_skip: bool) -> Pick:
    """For a table of numbers or dates other than the nodes' features and labels."""
    sheet = roles.sheet
    is_needed = is_the_time or leaf == "weight"
    are_dates = [sheet.kinds[column] == "time" for column in columns]
    if is_the_time and are_dates in ([True], [True, False]):  # a date, and its time of day
        return Pick(columns, Cells.instants, INT64, lambda rows: rows.map(lambda c: c.sum(1).view(DATES), DATES, ()))
    if is_needed and len(columns) > 1:
        raise roles.ask(f"{leaf} is {len(columns)} columns, where one is needed")

    def finish(values: LazyArray) -> LazyArray:
        if all(are_dates):
            values = values.map(lambda chunk: chunk.view(DATES), DATES)
        elif is_the_time:
            values = converted(values, INT64 if values.are_whole() else FLOAT64)
        else:
            are_times = len(columns) == 1 and bool(words.TIME.fullmatch(leaf))
            values = narrowed(sheet.work, values, _precision(roles, columns), are_times)
        return values if leaf == "edge_attr" else values.flat()

    pick = pick_exact(sheet, columns, optional=not is_needed, finish=finish)
    return replace(pick, may_fail=may_skip and not is_needed and leaf != "edge_attr")


def _read(roles: Roles, picks: dict[Any, Pick], may_skip: bool = False) -> tuple[dict[Any, Any], dict[str, Meaning]]:
    """Those, the other tables and the split's masks, in one pass; and what each table means. If it `may_skip`, a
    further table that turns out to hold words is left out."""
    sheet = roles.sheet
    tables = roles.by_leaf()
    mask_leaf = "{}_mask" if roles.is_edges else "{}_idx"
    said = {sheet.leaf(column): ENCODED_TEXT for column in roles.texts}
    if roles.get("categorical"):
        said["categories"] = CATEGORIES
    single = [leaf for leaf, columns in tables.items() if len(columns) == 1 and sheet.kinds[columns[0]] != "list"]
    time = "time" if "time" in tables else words.likeliest_time([leaf for leaf in single if leaf not in said])
    for leaf, columns in tables.items():
        if leaf not in picks and leaf not in said:
            picks[leaf] = _pick_values(roles, leaf, columns, leaf == time, may_skip)
    for role, column in roles.splits().items():
        if role == "split":
            picks["/split"] = Pick([column], Cells.classes)
        else:
            picks[mask_leaf.format(role)] = Pick([column], Cells.mask, BOOL, LazyArray.flat)
    if not picks:
        raise InvalidInputError(f"{sheet.origin} has no column of numbers")
    values = dict(zip(picks, read_columns(sheet, *picks.values()), strict=True))
    for leaf in [leaf for leaf in roles.tables if leaf in values and values[leaf] is None]:
        roles.unused += roles.tables.pop(leaf)
        del values[leaf]
    if "/split" in values:
        for subset, mask in _subsets(sheet.work, values.pop("/split")).items():
            values[mask_leaf.format(subset)] = mask
    said = {time or "": TIME} | said
    headings = {leaf: tuple(map(sheet.name, columns)) for leaf, columns in tables.items()}
    return values, {leaf: Meaning(role=said.get(leaf, ""), headings=headings[leaf]) for leaf in tables}


def _saying(texts: Texts, pattern: str) -> LazyArray:
    return texts.map(lambda values: np.asarray(pc.match_substring_regex(values, f"(?i)^({pattern})$")), BOOL)


def _subsets(work: Work, split: Texts) -> dict[str, LazyArray]:
    known = _saying(split, "|".join(["", *words.SUBSETS.values()]))
    others = known.count(np.logical_not)
    if others:
        where = split.where(known.first(np.logical_not) or 0)
        work.note(f"{where}: {others:,} rows, from this one on, name no train, val or test, and are in none")
    return {subset: _saying(split, names) for subset, names in words.SUBSETS.items()}


def _pick_x(roles: Roles, columns: list[int]) -> Pick:
    """Text is read as float64 where `dtype=` holds more than float32 does."""
    sheet = roles.sheet
    dtype = sheet.work.dtype
    optional = sheet.has_header and roles.spec.layout != "coo"  # else a gap is as likely a line that was cut short
    if dtype is None or dtype.itemsize < 4 or dtype == FLOAT32:
        return pick_features(columns, _precision(roles, columns), optional, may_widen=dtype is None)
    if dtype == FLOAT64:
        return pick_features(columns, FLOAT64, optional, may_widen=False)
    return pick_exact(sheet, columns, optional)


def _read_entries(roles: Roles, node_type: str) -> NodePart:
    """Of a sparse matrix: a node, a feature's number and, unless it is 1, a value."""
    sheet = roles.sheet
    numbers, *values = roles["features"]
    expected = {*roles.get("id", ()), numbers, *values, *roles.get("skip", ())}
    if len(values) > 1 or not roles.get("id") or roles.used() != expected:
        raise roles.ask("layout coo has only an id, a feature's number and a value")
    picks = [pick_nodes(sheet, roles["id"][0], node_type), Pick([numbers], Cells.ids, INT64, LazyArray.flat)]
    ids, features, *read = read_columns(sheet, *picks, *([_pick_x(roles, values)] if values else []))
    x = read[0].flat() if read else lazy.constant(1, features.shape, FLOAT32, sheet.origin)
    return NodePart(sheet.origin, node_type, ids, {"x": x}, features)


def _node_picks(roles: Roles, node_type: str) -> dict[Any, Pick]:
    """By leaf. The keys that are tuples are for columns that become no table by themselves."""
    sheet = roles.sheet
    picks: dict[Any, Pick] = {("id",): pick_nodes(sheet, roles["id"][0], node_type)} if roles.get("id") else {}
    if roles["features"]:
        picks["x"] = _pick_x(roles, roles["features"])
    picks |= {("category", column): Pick([column], Cells.categories) for column in roles.get("categorical", ())}
    for column, target in roles.links.items():
        picks["keys", column], picks["given", column] = link_picks(sheet, column, target)
    for column, encode in roles.texts.items():
        leaf = sheet.leaf(column)
        finish = partial(embedded, sheet.work, heading=leaf, encode=encode, keep_precision=roles.spec.keep_precision)
        picks[leaf] = Pick([column], Cells.prose, finish=finish)
    labels = roles.get("label", [])
    if len(labels) == 1 and sheet.kinds[labels[0]] in ("text", "time"):
        picks["y"] = Pick(labels, Cells.classes)
    elif labels:
        sheet.work.use("null_words")
        picks["y"] = pick_exact(sheet, labels, finish=partial(_targets, sheet.work))
    return picks


def read_nodes(dataset: Dataset, roles: Roles, owner: str) -> NodePart:
    """The vocabularies of its categories are added to the dataset, as those of `owner`."""
    sheet = roles.sheet
    work = sheet.work
    node_type = roles.spec.type or ""
    if roles.spec.layout == "coo" and roles["features"]:
        return _read_entries(roles, node_type)
    values, meanings = _read(roles, _node_picks(roles, node_type))
    ids = values.pop(("id",), None)
    part = NodePart(sheet.origin, node_type, ids, values, meanings=meanings)
    if isinstance(ids, Texts) and len(ids):
        last = deque(ids.chunks(), 1)[0][-1].as_py().decode()
        if words.TOTAL.fullmatch(last.lower()):
            work.note(f"{ids.where(len(ids) - 1)}: {last!r} became a node; delete the row if it sums the others")
    categories = [values.pop(("category", column)) for column in roles.get("categorical", ())]
    if categories:
        values["categories"] = coded_categories(work, dataset, owner, meanings["categories"].headings, categories)
    for column, target in roles.links.items():
        keys = values.pop(("keys", column))
        is_given = values.pop(("given", column))
        part.links.append(as_link(sheet, column, (node_type, target), roles.spec.dangling, keys, is_given))
    return part


def _targets(work: Work, values: LazyArray) -> LazyArray:
    """One whole number for each node is a class, and several flags are multi-label. Anything else is for regression."""
    if values.shape[1] > 1 and values.all(lambda chunk: np.isin(chunk, (-1, 0, 1))):
        return converted(values, np.dtype(np.int8))
    if values.shape[1] == 1 and values.all(lambda chunk: np.isnan(chunk) | (chunk == np.floor(chunk))):
        return values
    return noting_rounding(work, values, FLOAT32)


def read_edges(roles: Roles, name: str) -> EdgePart:
    """A table that nobody asked for is left out if it turns out to hold words."""
    sheet = roles.sheet
    spec = roles.spec
    if spec.layout in ("matrix", "lines"):
        if roles.used():
            raise roles.ask(f"layout {spec.layout} has no column for {next(iter(roles), 'tables')}")
        return _matrix(sheet, name) if spec.layout == "matrix" else _lines(sheet, name)
    ends = zip(roles["src"] + roles["dst"], ends_in_name(name), strict=True)
    picks: dict[Any, Pick] = {side: pick_nodes(sheet, *end) for side, end in enumerate(ends)}
    relation = roles.get("relation")
    if relation:
        sheet.work.use("null_words")
        is_named = sheet.kinds[relation[0]] == "text"
        picks["edge_type"] = (
            Pick(relation, Cells.names) if is_named else Pick(relation, Cells.ids, INT64, LazyArray.flat)
        )
    if "undirected" in roles:
        picks["/direction"] = Pick(roles["undirected"], Cells.classes)
    values, meanings = _read(roles, picks, may_skip=spec.tables is None and not sheet.work.append)
    part = EdgePart(name, [values.pop(0), values.pop(1)], values, meanings=meanings, is_table=True)
    mask = _saying(values.pop("/direction"), "undirected") if "/direction" in values else None
    if mask is not None and not mask.all(np.logical_not):
        part.undirected = mask
        sheet.work.note(f"{sheet.origin}: its Undirected edges got their reverses; `undirected=False` leaves them out")
    if roles.splits():
        sheet.work.note(f"{name} has the edges of every split: train only on those in {name}/train_mask")
    return part


def _lines(sheet: Sheet, name: str) -> EdgePart:
    (ids,) = read_columns(sheet, Pick(sheet.filled(), Cells.ids, INT64))
    if len(ids) != 2:
        raise InvalidInputError(f"{sheet.origin} has {len(ids):,} lines, not one of sources and one of targets")
    return EdgePart(name, [ids.transposed()])


def _matrix(sheet: Sheet, name: str) -> EdgePart:
    """Its rows are the sources. With a header, the first column names them too."""
    work = sheet.work
    columns = sheet.filled()
    is_typed = len(set(ends_in_name(name))) == 2
    is_named = not sheet.names[columns[0]] or sheet.kinds[columns[0]] == "text"
    if not sheet.has_header or (not is_named and sheet.row_count(len(columns)) == len(columns)):
        return array_edges(work, name, read_columns(sheet, pick_floats(columns))[0], "matrix")
    work.used |= {"null_words", "text_ids"}
    labels, values = read_columns(sheet, Pick(columns[:1], Cells.names), pick_floats(columns[1:]))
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
        part.shape = None
        part.are_rows = False
    return part


def read_split(sheet: Sheet, node_type: str) -> Ids:
    """A list of nodes, beside an index that pandas may have added."""
    columns = [column for column in sheet.filled() if column not in sheet.indexes()] or sheet.filled()
    if len(columns) != 1:
        raise InvalidInputError(f"{sheet.origin} has {len(columns)} columns, but a split is one column of node ids")
    return read_columns(sheet, pick_nodes(sheet, columns[0], node_type))[0]
