"""Reads tables as their schemas say, into values that still carry their files' ids."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ...storage.meanings import EDGE, NODE, TIME, Meaning
from ...storage.names import ends_in_name
from ..base import words
from ..base.lazy import (
    BOOL,
    DATES,
    FLOAT32,
    FLOAT64,
    INT64,
    LazyArray,
    converted,
    in_memory,
    integers,
    is_float,
    is_whole,
)
from ..base.texts import Ids, Texts, as_texts
from ..base.work import Work
from ..formats.sheet import Pick, Sheet, narrowed, noting_rounding
from ..formats.sparse import Sparse, from_dense
from ..schema.columns import Headings
from ..schema.spec import Edges, Nodes, column_fields
from .dataset import edge_pairs


@dataclass
class NodePart:
    """Values for nodes, by the leaf of their table's name: in row order, or matched by `ids`. Splits are masks."""

    origin: str
    type: str
    ids: Ids | None = None
    values: dict[str, Any] = field(default_factory=dict)  # a LazyArray, or `Texts` for the names of classes
    feature_numbers: LazyArray | None = None  # with these, `x` is the entries of a sparse matrix
    name: str | None = None  # of the one table, in place of its usual name
    headings: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by leaf
    time_leaf: str = ""


@dataclass
class EdgePart:
    name: str
    ends: list[Ids]  # sources and destinations, or one array of pairs
    values: dict[str, Any] = field(default_factory=dict)  # a LazyArray, or `Texts` for the names of relations
    shape: tuple[int, int] | None = None  # of a matrix
    are_rows: bool = False  # the ids are an array's, so their gaps stay
    undirected: bool | LazyArray = False
    nodes: Texts | None = None  # that a matrix names, with or without edges
    headings: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by leaf
    time_leaf: str = ""
    is_table: bool = False  # so that it is directed unless it says otherwise
    digest: str = ""


def meaning_of(part: NodePart | EdgePart, leaf: str) -> Meaning:
    per, owner = (NODE, part.type) if isinstance(part, NodePart) else (EDGE, part.name)
    return Meaning(per, owner, role=TIME if leaf == part.time_leaf else "", headings=part.headings.get(leaf, ()))


def as_ids(work: Work, rows: LazyArray) -> Ids:
    return as_texts(work, rows) if rows.dtype.kind in "SU" else integers(rows)


def array_edges(work: Work, name: str, item: LazyArray | Sparse, layout: str | None = None) -> EdgePart:
    if isinstance(item, LazyArray):
        is_square = len(item.shape) == 2 and item.shape[0] == item.shape[1] > 3 and item.dtype.kind not in "SU"
        if layout == "matrix" or (layout is None and is_square):
            if layout is None:
                work.note(f"{item.origin} is square: read it as an adjacency matrix")
            item = from_dense(work, item)
    if isinstance(item, Sparse):
        is_weighted = not item.values.all(lambda chunk: chunk == 1)
        return EdgePart(name, [item.pairs], {"weight": item.values} if is_weighted else {}, item.shape, are_rows=True)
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
        self.ids: list[Pick] = []
        self.time_leaf = ""
        self._wanted: dict[str, tuple[Pick, Any]] = {}

    def want(self, leaf: str, pick: Pick, finish: Any = None) -> None:
        if leaf in self._wanted:
            raise InvalidInputError(f"{self.sheet.origin}: two columns would both be stored as {leaf}; skip one")
        self._wanted[leaf] = pick, finish or (lambda values: values)

    def precision(self, columns: list[int]) -> np.dtype:
        return (self.sheet.float_dtype(columns) if self.spec.keep_precision else None) or FLOAT32

    def want_numbers(self, leaf: str, columns: list[int], stays_matrix: bool = False) -> None:
        is_time = len(columns) == 1 and bool(words.TIME.fullmatch(leaf))

        def finish(values: LazyArray) -> LazyArray:
            if all(self.sheet.kinds[column] == "time" for column in columns):
                values = _as_dates(values)
            else:
                values = narrowed(self.sheet.work, values, self.precision(columns), is_time)
            return values if stays_matrix else values.flat()

        self.want(leaf, Pick(columns, "exact"), finish)

    def _want_time(self, leaf: str, column: int) -> None:
        finish = _as_dates if self.sheet.kinds[column] == "time" else _as_times
        self.want(leaf, Pick([column], "exact"), lambda values: finish(values).flat())
        self.time_leaf = leaf

    def want_shared(self, mask_leaf: str) -> None:
        """The fields that nodes and edges both have."""
        spec, headings = self.spec, self.headings
        if spec.time is not None:
            self._want_time("time", headings.one(spec.time))
        if isinstance(spec.split, Mapping):
            for subset, column in spec.split.items():
                self.want(mask_leaf.format(subset), Pick([headings.one(column)], FLOAT64, optional=True), _as_mask)
        elif spec.split is not None:
            self.want("/split", Pick([headings.one(spec.split)], "text", optional=True))
        tables = spec.tables or {}
        if not isinstance(tables, Mapping):
            tables = {self.sheet.title(c).replace(" ", "_"): headings.name(c) for c in headings.find(tables)}
        found = {leaf: headings.find(columns) for leaf, columns in tables.items()}
        single = [leaf for leaf, own in found.items() if len(own) == 1 and self.sheet.kinds[own[0]] != "list"]
        time = words.likeliest_time(single) if spec.time is None else None
        for leaf, columns in found.items():
            self._want_time(leaf, columns[0]) if leaf == time else self.want_numbers(leaf, columns)

    def read(self, mask_leaf: str) -> tuple[list[Ids], dict[str, Any]]:
        self.want_shared(mask_leaf)
        if not self.ids and not self._wanted:
            raise InvalidInputError(f"{self.sheet.origin} has no column of numbers")
        results = self.sheet.read(*self.ids, *(pick for pick, _ in self._wanted.values()))
        ids = [own if isinstance(own, Texts) else own.flat() for own in results[: len(self.ids)]]
        values = {
            leaf: finish(own)
            for (leaf, (_, finish)), own in zip(self._wanted.items(), results[len(ids) :], strict=True)
        }
        if (split := values.pop("/split", None)) is not None:
            values |= {mask_leaf.format(subset): mask for subset, mask in _subsets(self.sheet.work, split).items()}
        return ids, values


def _as_times(values: LazyArray) -> LazyArray:
    return converted(values, INT64 if values.dtype == INT64 or values.all(is_whole) else FLOAT64)


def _as_dates(microseconds: LazyArray) -> LazyArray:
    return microseconds.map(lambda _, chunk: chunk.view(DATES), DATES)


def _id_pick(sheet: Sheet, column: int, node_type: str) -> Pick:
    """Ids that look like numbers are text where the store's are."""
    return Pick([column], "text" if sheet.work.has_text_ids(node_type) else "id")


def _as_mask(values: LazyArray) -> LazyArray:
    def change(start: int, chunk: np.ndarray) -> np.ndarray:
        values.refuse(start, chunk, (chunk != 0) & (chunk != 1) & ~np.isnan(chunk), "{} is not a mask's 0 or 1")
        return chunk[:, 0] == 1

    return values.map(change, BOOL, ())


def _saying(texts: Texts, pattern: str) -> LazyArray:
    return texts.map(lambda values: np.asarray(pc.match_substring_regex(values, f"(?i)^({pattern})$")), BOOL)


def _subsets(work: Work, split: Texts) -> dict[str, LazyArray]:
    known = _saying(split, "|".join(["", *words.SUBSETS.values()]))
    if others := sum(int((~chunk).sum()) for chunk in known.read()):
        first = next(start + int(chunk.argmin()) for start, chunk in known.numbered() if not chunk.all())
        work.note(
            f"{split.where(first)}: {others:,} rows, from this one on, name no train, val or test, and are in none"
        )
    return {subset: _saying(split, names) for subset, names in words.SUBSETS.items()}


def _labels(values: LazyArray) -> LazyArray:
    if values.shape[1] > 1 and values.all(lambda chunk: np.isin(chunk, (-1, 0, 1))):
        return converted(values, np.dtype(np.int8))
    return values


def read_nodes(sheet: Sheet, spec: Nodes) -> NodePart:
    work, reader = sheet.work, _Picker(sheet, spec)
    if spec.id is not False:
        reader.ids.append(_id_pick(sheet, reader.headings.one(spec.id), spec.type or ""))
    features = reader.headings.find(spec.features)
    if spec.layout == "coo" and features:
        if len(features) > 2 or spec.id is False or column_fields(spec).keys() & {"label", "time", "split", "tables"}:
            raise InvalidInputError(
                f"{sheet.origin}: layout coo has an id, a feature's number and a value, and no more"
            )
        reader.want("/numbers", Pick([features.pop(0)], INT64), LazyArray.flat)
    if features:
        # Parse at full precision where float32 would lose what --dtype can hold.
        is_wide = work.dtype is not None and work.dtype.itemsize >= 4 and work.dtype != FLOAT32
        exactly = FLOAT64 if work.dtype is not None and is_float(work.dtype) else "exact"
        reader.want("x", Pick(features, exactly if is_wide else reader.precision(features)))  # type: ignore[arg-type]
    if spec.label is not None and (labels := reader.headings.find(spec.label)):
        if len(labels) == 1 and sheet.kinds[labels[0]] in ("text", "time"):
            reader.want("y", Pick(labels, "text", optional=True))
        else:
            reader.want("y", Pick(labels, "exact", optional=True), lambda values: _targets(work, _labels(values)))
    ids, values = reader.read("{}_idx")
    for own in (own for own in ids if isinstance(own, Texts) and len(own)):
        last = deque(own.chunks(), 1)[0][-1].as_py().decode()
        if words.TOTAL.fullmatch(last.lower()):
            work.note(f"{own.where(len(own) - 1)}: {last!r} became a node; delete the row if it sums the others")
    part = NodePart(sheet.origin, spec.type or "", next(iter(ids), None), values, values.pop("/numbers", None))
    part.time_leaf = reader.time_leaf
    if part.feature_numbers is not None:
        ones = part.feature_numbers.map(lambda _, chunk: np.ones(chunk.shape, FLOAT32), FLOAT32)
        values["x"] = values.get("x", ones).flat()
    return part


def _targets(work: Work, values: LazyArray) -> LazyArray:
    """One whole number for each node is a class. Anything else is for regression."""
    if values.dtype == np.int8 or (values.shape[1] == 1 and values.all(lambda c: (c != c) | (c == np.floor(c)))):
        return values
    return noting_rounding(work, values, FLOAT32)


def read_edges(sheet: Sheet, spec: Edges, name: str) -> EdgePart:
    if spec.layout in ("matrix", "lines"):
        if given := column_fields(spec):
            raise InvalidInputError(
                f"{sheet.origin}: layout {spec.layout} has no columns to name as {next(iter(given))}"
            )
        part = _matrix(sheet, name) if spec.layout == "matrix" else _lines(sheet, name)
        part.undirected = spec.undirected is True
        return part
    reader = _Picker(sheet, spec)
    one = reader.headings.one
    reader.ids += [
        _id_pick(sheet, one(end), own) for end, own in zip((spec.src, spec.dst), ends_in_name(name), strict=True)
    ]
    if spec.weight is not None:
        reader.want_numbers("weight", [one(spec.weight)])
    if spec.relation is not None:
        is_named = sheet.kinds[one(spec.relation)] == "text"
        reader.want(
            "edge_type", Pick([one(spec.relation)], "text" if is_named else INT64), None if is_named else LazyArray.flat
        )
    if spec.features is not None and (features := reader.headings.find(spec.features)):
        reader.want_numbers("edge_attr", features, stays_matrix=True)
    if not isinstance(spec.undirected, bool | None):
        reader.want("/direction", Pick([one(spec.undirected)], "text", optional=True))
    ends, values = reader.read("{}_mask")
    part = EdgePart(name, ends, values, undirected=spec.undirected is True, time_leaf=reader.time_leaf, is_table=True)
    if "/direction" in values and not (mask := _saying(values.pop("/direction"), "undirected")).all(np.logical_not):
        part.undirected = mask
        sheet.work.note(f"{sheet.origin}: its Undirected edges got their reverses; --no-undirected leaves them out")
    if spec.split is not None:
        sheet.work.note(f"{name} has the edges of every split: train only on those in {name}/train_mask")
    return part


def _with_data(sheet: Sheet) -> list[int]:
    return [column for column, kind in enumerate(sheet.kinds) if kind != "empty"]


def _lines(sheet: Sheet, name: str) -> EdgePart:
    (ids,) = sheet.read(Pick(_with_data(sheet), INT64))
    if len(ids) != 2:
        raise InvalidInputError(f"{sheet.origin} has {len(ids):,} lines, not one of sources and one of targets")
    return EdgePart(name, [in_memory(ids.load().T, sheet.origin)])


def _matrix(sheet: Sheet, name: str) -> EdgePart:
    """Its rows are the sources. With a header, the first column names them too."""
    work, columns = sheet.work, _with_data(sheet)
    if not sheet.has_header or sheet.row_count(len(columns)) == len(columns):
        return array_edges(work, name, sheet.read(Pick(columns, FLOAT32))[0], "matrix")
    labels, values = sheet.read(Pick(columns[:1], "text"), Pick(columns[1:], FLOAT32))
    names = pa.array([sheet.headings[column] for column in columns[1:]], pa.binary())
    if not pa.chunked_array(labels.chunks(), pa.binary()).equals(pa.chunked_array([names])):
        raise InvalidInputError(f"{sheet.origin}: the matrix's rows are not named as its columns are")
    part = array_edges(work, name, values, "matrix")
    if names.to_pylist() != [b"%d" % node for node in range(len(names))]:
        (pairs,) = part.ends
        assert isinstance(pairs, LazyArray)
        part.ends = [Texts(work, sheet.origin).extend(map(names.take, pairs.column(s).chunks())) for s in (0, 1)]
        part.nodes, part.shape, part.are_rows = labels, None, False
    return part


def read_ids(sheet: Sheet, node_type: str) -> Ids:
    """A list of nodes, beside an index that pandas may have added."""
    columns = _with_data(sheet)
    if len(columns) == 2 and sheet.has_header and not sheet.names[columns[0]]:
        columns = columns[1:]
    if len(columns) != 1:
        raise InvalidInputError(f"{sheet.origin} has {len(columns)} columns, but a split is one column of node ids")
    (ids,) = sheet.read(_id_pick(sheet, columns[0], node_type))
    return ids if isinstance(ids, Texts) else ids.flat()
