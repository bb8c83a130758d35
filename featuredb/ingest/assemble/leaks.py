"""Refuses what would let a model see its labels: a label among the features, and splits that overlap."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import MASKS, SPLITS, plain_name, table_name
from ..base.bitmap import Bitmap
from ..base.lazy import INT64, LazyArray, converted, is_float, together
from ..base.work import Work
from .dataset import Dataset
from .stored import stored_table

_IF_MEANT = "if that is meant, pass `allow_leaks=True`"
_TELLING_ROWS = 5  # with fewer outside the commonest class, a feature may equal the labels by chance


def _table(work: Work, dataset: Dataset, name: str) -> LazyArray | None:
    """As it will be, but for rows that are appended."""
    if name in dataset.tables or name not in work.state.tables:
        return dataset.tables.get(name)
    return stored_table(work, name)


def _refuse_overlap(work: Work, dataset: Dataset, node_type: str) -> None:
    names = [table_name(node_type, leaf) for leaf in SPLITS]
    for pair in itertools.combinations(names, 2):
        lists = [_table(work, dataset, name) for name in pair] if dataset.tables.keys() & pair else []
        if len(ids := [converted(rows, INT64) for rows in lists if rows and rows.dtype.kind in "iu"]) == 2:
            members = Bitmap((chunk[chunk >= 0] for chunk in ids[0].chunks()), ids[0].max())
            if shared := sum(np.count_nonzero(members.ranks(chunk) >= 0) for chunk in ids[1].chunks()):
                raise InvalidInputError(f"{' and '.join(pair)} share {shared:,} nodes; {_IF_MEANT}")


def _refuse_edge_overlap(graph: str, tables: dict[str, LazyArray]) -> None:
    masks = [leaf for leaf in MASKS if leaf in tables and len(tables[leaf].shape) == 1]
    for one, other in itertools.combinations(masks, 2):
        if shared := sum(np.logical_and(*chunks).sum() for chunks in together(tables[one], tables[other])):
            raise InvalidInputError(f"{one} and {other} of {graph} share {shared:,} edges; {_IF_MEANT}")


def headings_of(work: Work, dataset: Dataset, name: str) -> set[str]:
    """The plain names of the columns that the table is, or was, imported from."""
    meaning = dataset.meanings.get(name)
    if name not in dataset.tables and name in work.state.tables:
        meaning = work.state.tables[name].meaning
    return {plain_name(text) for text in meaning.headings if not text.startswith("column ")} if meaning else set()


def _compared(x: LazyArray, y: LazyArray, is_only_check: bool) -> Iterator[np.ndarray]:
    """The rows of `x`. Raises at their end if a column has equalled the labels wherever there is one."""
    suspects, labels = np.arange(x.shape[1]), y.chunks(x.chunk_rows)
    first, same, different = None, 0, 0
    for chunk in x.chunks():
        if len(suspects):
            values = next(labels)
            rows = np.flatnonzero(~np.isnan(values) if is_float(y.dtype) else values >= 0)
            for part in (rows[:16], rows):  # the first few clear nearly all columns
                suspects = suspects[(chunk[np.ix_(part, suspects)] == values[part, None]).all(axis=0)]
            first = values[rows[0]] if first is None and len(rows) else first
            same += int((values[rows] == first).sum())
            different += int((values[rows] != first).sum())
        elif is_only_check:
            return
        yield chunk
    if len(suspects) and different >= _TELLING_ROWS and (same >= _TELLING_ROWS or different >= 4 * _TELLING_ROWS):
        raise InvalidInputError(
            f"feature {suspects[0] + 1} of {x.origin} equals the label of every node in {y.origin}; leave it out, or "
            f"{_IF_MEANT}"
        )


def _refuse_label_in_features(work: Work, dataset: Dataset, node_type: str) -> None:
    names = table_name(node_type, "x"), table_name(node_type, "y")
    if not dataset.tables.keys() & names:
        return
    if shared := headings_of(work, dataset, names[0]) & headings_of(work, dataset, names[1]):
        raise InvalidInputError(f"{min(shared)} would be both a label and a feature; leave it out, or {_IF_MEANT}")
    x, y = (_table(work, dataset, name) for name in names)
    if not x or not y or len(x) != len(y) or len(x.shape) != 2 or len(y.flat().shape) != 1 or x.dtype.kind == "M":
        return
    if names[0] in dataset.tables and not work.attach and not (work.codec and x.entries):
        dataset.tables[names[0]] = replace(x, read=lambda: _compared(x, y.flat(), False))  # as it is written
    else:
        sum(map(len, _compared(x, y.flat(), True)))


def refuse_leaks(work: Work, dataset: Dataset) -> None:
    for node_type in {name.rpartition("/")[0] for name in dataset.tables}:
        _refuse_overlap(work, dataset, node_type)
        _refuse_label_in_features(work, dataset, node_type)
    for graph, edges in dataset.graphs.items():
        _refuse_edge_overlap(graph, edges.features)
