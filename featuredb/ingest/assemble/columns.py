"""Decides what the columns of an edge, feature or label table mean, and reads them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np

from ...errors import InvalidInputError
from ..base import words
from ..base.lazy import FLOAT32, INT64, LazyArray, converted, in_memory, integers
from ..formats.sheet import FLOAT64, TEXT, Pick, Sheet, is_whole
from .dataset import EdgeList
from .numbering import distinct


@dataclass
class NodeRows:
    """Values for nodes: in row order, or matched by `ids`. With `columns` they are the entries of a sparse matrix."""

    values: LazyArray
    ids: LazyArray | None = None
    columns: LazyArray | None = None
    labels: LazyArray | None = None  # a label column among the features


def _used(sheet: Sheet) -> list[int]:
    return [column for column, kind in enumerate(sheet.kinds) if kind != "empty"]


def _named(sheet: Sheet, pattern: re.Pattern[str], columns: list[int]) -> int | None:
    return next((column for column in columns if sheet.names and pattern.fullmatch(sheet.names[column])), None)


def _title(sheet: Sheet, column: int) -> str:
    return sheet.names[column] if sheet.names and sheet.names[column] else f"column {column + 1}"


def _index_columns(sheet: Sheet) -> list[int]:
    """pandas and R save their index in a column without a heading."""
    columns = _used(sheet)
    ends = {columns[0], columns[-1]} if len(columns) > 1 else set()
    return [column for column in sorted(ends) if sheet.names and not sheet.names[column]][:1]


def _data_columns(sheet: Sheet) -> list[int]:
    index = _index_columns(sheet)
    if not (columns := [column for column in _used(sheet) if column not in index]):
        raise InvalidInputError(f"{sheet.origin} holds no data")
    return columns


def _id_pick(sheet: Sheet, columns: list[int]) -> Pick:
    is_text = sheet.work.text_ids or any(sheet.kinds[column] == "text" for column in columns)
    return Pick(columns, TEXT if is_text else INT64)


def _without_text(sheet: Sheet, columns: list[int]) -> list[int]:
    if texts := [_title(sheet, column) for column in columns if sheet.kinds[column] == "text"]:
        sheet.work.note(f"{sheet.origin}: skipped {', '.join(texts)}: text, not numbers")
    return [column for column in columns if sheet.kinds[column] != "text"]


def looks_like_edges(sheet: Sheet) -> bool:
    columns = _data_columns(sheet)
    if _named(sheet, words.SOURCE, columns) is not None and _named(sheet, words.TARGET, columns) is not None:
        return True
    if any(_named(sheet, pattern, columns) is not None for pattern in (words.PLAIN_ID, words.FEATURE, words.LABEL)):
        return False
    return len(columns) in (2, 3) and [sheet.kinds[column] for column in columns[:2]] in (["int"] * 2, ["text"] * 2)


def read_edges(sheet: Sheet) -> EdgeList:
    columns = _data_columns(sheet)
    source, target = _named(sheet, words.SOURCE, columns), _named(sheet, words.TARGET, columns)
    if len(columns) < 2:
        raise InvalidInputError(f"{sheet.origin} has one column, but an edge needs two")
    if source is None or target is None:
        is_numbered = len(columns) > 2 and _named(sheet, words.EDGE_ID, columns[:1]) is not None
        source, target = columns[1:3] if is_numbered else columns[:2]
        if len(columns) > 2 and all(sheet.kinds[column] == "text" for column in columns[:3]):
            raise InvalidInputError(
                f"{sheet.origin}: cannot tell which of its text columns hold the ends of an edge; "
                "head them `source` and `target`"
            )
    if sheet.names is None and len(columns) > 2 and set(sheet.kinds) <= {"int", "empty"} and sheet.row_count(3) == 2:
        if len(columns) == 3:
            raise InvalidInputError(
                f"{sheet.where(0)}: two lines of three numbers could be two weighted edges or (2, E); "
                "add the header `source,target,weight`, or save one edge a line"
            )
        sheet.work.note(f"{sheet.origin} has two lines: read the first as sources and the second as targets")
        return EdgeList(in_memory(sheet.read(_id_pick(sheet, columns))[0].load().T, sheet.origin))

    others = _without_text(sheet, [column for column in columns if column not in (source, target)])
    if sheet.names is None:
        groups = {"weight" if len(others) == 1 else "edge_attr": others} if others else {}
    else:
        weight = _named(sheet, words.WEIGHT, others)
        groups = {"weight" if c == weight else _title(sheet, c).replace(" ", "_"): [c] for c in others}
        if len(groups) < len(others):
            raise InvalidInputError(f"{sheet.origin}: two columns have the same heading")
    pairs, *values = sheet.read(_id_pick(sheet, [source, target]), *(Pick(group, FLOAT64) for group in groups.values()))
    features = {
        name: _narrowed(rows, sheet.float_dtype(group)).flat()
        for (name, group), rows in zip(groups.items(), values, strict=True)
    }
    return EdgeList(pairs, features=features)


def _narrowed(values: LazyArray, dtype: np.dtype) -> LazyArray:
    """Floats, but for whole numbers that those would round, such as timestamps."""
    is_large = not values.all(lambda chunk: np.abs(chunk) <= 2**24)
    return converted(values, INT64 if is_large and values.all(is_whole) else dtype)


def _declared_id_column(sheet: Sheet) -> int | None:
    columns = _used(sheet)
    if sheet.work.id_column is False or len(columns) < 2:
        return None
    candidates = [c for c in columns if _named(sheet, words.LABEL, [c]) is None and sheet.kinds[c] != "list"]
    for pattern in (words.PLAIN_ID, words.NODE_ID):
        among = candidates if pattern is words.PLAIN_ID else [c for c in candidates if c == columns[0]]
        if (column := _named(sheet, pattern, among)) is not None:
            return column
    if sheet.work.id_column or (sheet.kinds[columns[0]] == "text" and columns[0] in candidates):
        return columns[0]
    return next(iter(_index_columns(sheet)), None)


def _may_be_ids(sheet: Sheet, columns: list[int]) -> bool:
    """Whole numbers in the first column, unless its heading belongs with the next one's, as f0 does with f1."""
    if sheet.work.id_column is False or len(columns) < 2 or sheet.kinds[columns[0]] != "int":
        return False
    return not sheet.names or len({re.sub(r"\d+", "", sheet.names[column]) for column in columns[:2]}) == 2


def _ids_in(sheet: Sheet, first: LazyArray, edges: LazyArray | None, is_subset: bool) -> LazyArray | None:
    """The first column as ids, if that is what it holds. `is_subset` allows for nodes without a row."""
    if len(first) < 2 or not first.all(lambda chunk: is_whole(chunk) & (chunk >= 0)):
        return None
    ids = integers(first.flat())
    numbering = distinct([ids], "")
    if is_subset and ids.max() > 1:
        return ids  # a repeat among them is reported later, with its line
    if numbering.count < len(ids) and (numbering.count < 0.9 * len(ids) or len(ids) < 10):
        return None
    covers_edges = edges is not None and edges.dtype == INT64 and edges.all(lambda chunk: numbering.find(chunk) >= 0)
    if is_subset or covers_edges or ids.max() in (len(ids) - 1, len(ids)):
        sheet.work.note(f"{sheet.origin}: read the first column as node ids; --no-id-column keeps it as values")
        return ids
    raise InvalidInputError(
        f"{sheet.where(0)}: cannot tell whether the first column holds node ids or values; "
        "pass --id-column or --no-id-column"
    )


def _read_with_ids(
    sheet: Sheet, id_column: int | None, columns: list[int], dtype: np.dtype, edges: LazyArray | None, for_labels: bool
) -> NodeRows:
    def values(chosen: list[int]) -> Pick:
        return Pick(chosen, dtype, optional=for_labels)

    if not columns:
        raise InvalidInputError(f"{sheet.origin} has no column of numbers")
    if id_column is not None:
        ids, rows = sheet.read(_id_pick(sheet, [id_column]), values(columns))
        return NodeRows(rows, ids.flat())
    if _may_be_ids(sheet, columns):
        (first,) = sheet.read(Pick(columns[:1], FLOAT64, optional=True))
        if _ids_in(sheet, first, edges, is_subset=for_labels and len(columns) == 2) is not None:
            return _read_with_ids(sheet, columns[0], columns[1:], dtype, edges, for_labels)
    return NodeRows(sheet.read(values(columns))[0])


def _coo_columns(sheet: Sheet, columns: list[int]) -> list[int] | None:
    """The columns of node, feature and, if there is one, value. None for a table of dense rows."""
    if sheet.work.features_format == "dense":
        return None
    named = [_named(sheet, pattern, columns) for pattern in (words.NODE_ID, words.FEATURE, words.VALUE)]
    found = [column for column in named if column is not None]
    numeric = [column for column in columns if column in found or sheet.kinds[column] != "text"]
    if len(found) == len(numeric) == 3 and sheet.kinds[found[1]] == "int":
        return found
    if sheet.work.features_format == "coo":
        if len(columns) not in (2, 3):
            raise InvalidInputError(f"{sheet.origin} has {len(columns)} columns, not (node, feature, value)")
        return columns
    if len(columns) != 3 or sheet.kinds[columns[0]] not in ("int", "text") or sheet.kinds[columns[1]] != "int":
        return None
    if sheet.names and (named[1] != columns[1] or sheet.names[columns[1]][-1].isdigit()):
        return None
    nodes, features = sheet.read(Pick(columns[:1], TEXT, optional=True), Pick(columns[1:2], FLOAT64, optional=True))
    if distinct([nodes], "").count == len(nodes) or not features.all(lambda chunk: is_whole(chunk) & (chunk >= 0)):
        return None
    raise InvalidInputError(
        f"{sheet.where(0)}: three columns could be three features or (node, feature, value); "
        "pass --features-format dense or coo"
    )


def read_features(sheet: Sheet, edges: LazyArray | None) -> NodeRows:
    def dtype(columns: list[int]) -> np.dtype:
        """Parse at full precision where float32 would lose what --dtype can hold."""
        wanted = sheet.work.dtype
        return (
            FLOAT64 if wanted is not None and wanted.itemsize >= 4 and wanted != FLOAT32 else sheet.float_dtype(columns)
        )

    columns = _data_columns(sheet)
    if coo := _coo_columns(sheet, columns):
        picks = [_id_pick(sheet, coo[:1]), Pick(coo[1:2], INT64)]
        ids, features, *values = sheet.read(*picks, *(Pick([column], dtype([column])) for column in coo[2:]))
        ones = features.map(lambda _, chunk: np.ones(chunk.shape, FLOAT32), FLOAT32)
        return NodeRows((values[0] if values else ones).flat(), ids.flat(), features.flat())

    id_column = _declared_id_column(sheet)
    columns = [column for column in columns if column != id_column]
    label = _named(sheet, words.LABEL, columns)
    if label is not None and sheet.names and sheet.names[label] == "y" and "x" in sheet.names:
        label = None  # coordinates
    if label is None and sheet.names is None and len(columns) > 1 and sheet.kinds[columns[-1]] == "text":
        label = columns[-1]
    columns = _without_text(sheet, [column for column in columns if column != label])
    result = _read_with_ids(sheet, id_column, columns, dtype(columns), edges, for_labels=False)
    if label is not None:
        sheet.work.note(f"{sheet.origin}: read {_title(sheet, label)} as labels, not as a feature")
        result.labels = sheet.read(_label_pick(sheet, label))[0]
    return result


def _label_pick(sheet: Sheet, column: int) -> Pick:
    return Pick([column], TEXT if sheet.kinds[column] == "text" else FLOAT64, optional=True)


def read_labels(sheet: Sheet, edges: LazyArray | None) -> NodeRows:
    id_column = _declared_id_column(sheet)
    columns = [column for column in _data_columns(sheet) if column != id_column]
    label = _named(sheet, words.LABEL, columns)
    if len(columns) == 1 and _named(sheet, words.PLAIN_ID, columns) is not None:
        raise InvalidInputError(f"{sheet.origin} has a column of ids, but none of labels")
    if label is None and len(columns) in (1, 2) and sheet.kinds[columns[-1]] == "text":
        label = columns[-1]
    if label is None:
        result = _read_with_ids(sheet, id_column, _without_text(sheet, columns), FLOAT64, edges, for_labels=True)
        if result.values.shape[1] > 1 and result.values.all(lambda chunk: np.isin(chunk, (-1, 0, 1))):
            result = replace(result, values=converted(result.values, np.dtype(np.int8)))
        return result
    if id_column is None and columns[0] != label and sheet.work.id_column is not False:
        id_column = columns[0]
    if id_column is None:
        return NodeRows(sheet.read(_label_pick(sheet, label))[0])
    ids, values = sheet.read(_id_pick(sheet, [id_column]), _label_pick(sheet, label))
    return NodeRows(values, ids.flat())


def read_ids(sheet: Sheet) -> LazyArray:
    columns = _data_columns(sheet)
    if len(columns) != 1:
        raise InvalidInputError(f"{sheet.origin} has {len(columns)} columns, but a split is one column of node ids")
    return sheet.read(_id_pick(sheet, columns))[0].flat()
