"""Refuses what would let a model see its labels: a label among the features, and splits that overlap."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import InvalidInputError
from ...storage.meanings import CATEGORIES, ENCODED_TEXT, ITEM, LABELS, NODE, TASK, Meaning
from ...storage.names import MASKS, SPLITS, leaf_of, plain_name, prefix_of, table_name
from ..base.bitmap import Bitmap
from ..base.lazy import INT64, LazyArray, chained, converted, filled, gathered, span, together
from ..base.regroup import arranged
from ..base.work import Work
from .dataset import Dataset, GivenRows
from .labels import has_label, with_missing

_IF_MEANT = "if that is meant, pass `allow_leaks=True`"
_FIRST_ROWS = 16  # which clear nearly all columns


def _table(work: Work, dataset: Dataset, name: str) -> LazyArray | None:
    """As it will be, but for rows that are appended."""
    if name in dataset.tables or name not in work.state.tables:
        return dataset.tables.get(name)
    return work.stored(name)


def _refuse_overlap(work: Work, dataset: Dataset, node_type: str) -> None:
    for pair in itertools.combinations([table_name(node_type, leaf) for leaf in SPLITS], 2):
        lists = [_table(work, dataset, name) for name in pair] if dataset.tables.keys() & pair else []
        ids = [converted(rows.flat(), INT64) for rows in lists if rows and rows.dtype.kind in "iu"]
        shared = ids[1].count(Bitmap([ids[0].keeping(lambda chunk: chunk >= 0)]).has) if len(ids) == 2 else 0
        if shared:
            raise InvalidInputError(f"{' and '.join(pair)} share {shared:,} nodes; {_IF_MEANT}")


def _refuse_edge_overlap(graph: str, tables: dict[str, LazyArray]) -> None:
    masks = [leaf for leaf in MASKS if leaf in tables and len(tables[leaf].shape) == 1]
    for one, other in itertools.combinations(masks, 2):
        shared = sum(np.logical_and(*chunks).sum() for chunks in together(tables[one], tables[other]))
        if shared:
            raise InvalidInputError(f"{one} and {other} of {graph} share {shared:,} edges; {_IF_MEANT}")


def headings_of(work: Work, dataset: Dataset, name: str) -> set[str]:
    """The plain names of the columns that the table is, or was, imported from."""
    meaning = dataset.meanings.get(name)
    if name not in dataset.tables and name in work.state.tables:
        meaning = work.state.tables[name].meaning
    return {plain_name(text) for text in meaning.headings if not text.startswith("column ")} if meaning else set()


class _Twins:
    """The features and the labels that have been equal in every labelled row so far. Each column has a hash of its
    values, so that the work grows with the sum of the two widths, not with their product."""

    def __init__(self, x: LazyArray, y: LazyArray) -> None:
        self.features = np.arange(x.width)
        self._feature_sums = np.zeros(x.width, np.uint64)
        self._label_sums = np.zeros(y.width, np.uint64)
        self._random = np.random.default_rng(0)
        self._first: np.ndarray | None = None  # of the labelled rows
        self._rows = 0
        self._unlike_first = np.zeros(y.width, np.int64)
        self._telling_rows = 4 + (x.width * y.width).bit_length()  # with fewer, two of so many may be equal by chance

    def add(self, x: np.ndarray, y: np.ndarray) -> None:
        """Rows of both, each flat."""
        labelled = np.flatnonzero(has_label(y))
        for rows in filter(len, np.split(labelled, [_FIRST_ROWS])):
            weights = self._random.integers(0, 2**64, len(rows), np.uint64) | np.uint64(1)
            self._feature_sums += weights @ _bits(x[np.ix_(rows, self.features)])
            self._label_sums += weights @ _bits(y[rows])
            has_twin = np.isin(self._feature_sums, self._label_sums)
            self.features = self.features[has_twin]
            self._feature_sums = self._feature_sums[has_twin]
            self._first = y[rows[0]] if self._first is None else self._first
            self._rows += len(rows)
            self._unlike_first += (y[rows] != self._first).sum(axis=0)

    def culprit(self) -> int | None:
        """A feature whose twin varies enough to rule out chance."""
        unlike = self._unlike_first
        needed = self._telling_rows
        is_telling = (unlike >= needed) & ((self._rows - unlike >= needed) | (unlike >= 4 * needed))
        return next(iter(self.features[np.isin(self._feature_sums, self._label_sums[is_telling])]), None)


def _bits(values: np.ndarray) -> np.ndarray:
    """The same for equal numbers of any dtype."""
    with np.errstate(over="ignore"):
        return (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)


def _compared(x: LazyArray, y: LazyArray, is_only_check: bool) -> Iterator[np.ndarray]:
    """The rows of `x`. Raises at their end if a column has equalled a label wherever there is one."""
    twins = _Twins(x, y)
    labels = y.chunks(x.chunk_rows)
    for chunk in x.chunks():
        if len(twins.features):
            twins.add(chunk.reshape(len(chunk), -1), next(labels).reshape(len(chunk), -1))
        elif is_only_check:
            return
        yield chunk
    feature = twins.culprit()
    if feature is not None:
        raise InvalidInputError(
            f"feature {feature + 1} of {x.origin} equals the label of every node in {y.origin}; leave it out, or "
            f"{_IF_MEANT}"
        )


def _as_changed(work: Work, dataset: Dataset, name: str, nodes: Bitmap) -> LazyArray:
    """The rows that these nodes will have. One that is new and was given none is unlabelled."""
    stored = work.db.table(name, io="pread")
    members = nodes.members(name)
    positions, rows = dataset.updates.get(name) or GivenRows(span(0, 0, name), filled(0, work.stored(name), 0))
    given = Bitmap([positions])
    others = members.keeping(lambda ids: ~given.has(ids) & (ids < len(stored)))
    rows = chained(rows, gathered(stored, others))
    rows, missing = with_missing(rows) if leaf_of(name) == "y" else (rows, 0)
    return arranged(work, rows, chained(positions, others).map(nodes.ranks, INT64), nodes.count, missing)


def _refuse_label_in_features(work: Work, dataset: Dataset, node_type: str, leaf: str) -> None:
    """Where rows are appended or changed, among those nodes alone."""
    x_name = table_name(node_type, leaf)
    y_name = table_name(node_type, "y")
    names = x_name, y_name
    changed = [dataset.updates[name].positions for name in names if name in dataset.updates]
    if not changed and not dataset.tables.keys() & names:
        return
    shared = headings_of(work, dataset, x_name) & headings_of(work, dataset, y_name)
    if shared:
        raise InvalidInputError(f"{min(shared)} would be both a label and a feature; leave it out, or {_IF_MEANT}")
    x, y = (_table(work, dataset, name) for name in names)
    if not x or not y or x.dtype.kind == "M" or y.dtype.kind == "M":
        return
    if changed:
        is_whole = dataset.tables.keys() & names
        nodes = Bitmap([span(0, dataset.counts[node_type], "")] if is_whole else changed)
        x, y = (dataset.tables.get(name) or _as_changed(work, dataset, name, nodes) for name in names)
    if len(x) != len(y):
        return
    if x_name in dataset.tables and not work.attach and not (work.codec and x.entries):
        dataset.tables[x_name] = replace(x, read=partial(_compared, x, y, False), entries=None)  # as it is written
    else:
        sum(map(len, _compared(x, y, True)))


def _refuse_task_labels_among_nodes(work: Work, dataset: Dataset, known: dict[str, Meaning]) -> None:
    """Any of a node's tables is in every split's batches."""
    for name, meaning in known.items():
        if (meaning.per, meaning.role) != (ITEM, LABELS) or known[meaning.owner].role != TASK:
            continue
        for table in (other for other in known if known[other].is_per(NODE, known[meaning.owner].ids_of[0])):
            shared = headings_of(work, dataset, name) & headings_of(work, dataset, table)
            if shared and dataset.tables.keys() & {name, table}:
                raise InvalidInputError(
                    f"{min(shared)} would be both a task's label and a column of {table}; skip it there, or {_IF_MEANT}"
                )


def refuse_leaks(work: Work, dataset: Dataset) -> None:
    known = {name: table.meaning for name, table in work.state.tables.items()} | dataset.meanings
    _refuse_task_labels_among_nodes(work, dataset, known)
    for node_type in sorted({prefix_of(name) for name in [*dataset.tables, *dataset.updates]}):
        _refuse_overlap(work, dataset, node_type)
        _refuse_label_in_features(work, dataset, node_type, "x")
        for name, meaning in known.items():
            if meaning.role in (CATEGORIES, ENCODED_TEXT) and meaning.owner == node_type:
                _refuse_label_in_features(work, dataset, node_type, leaf_of(name))
    for graph, edges in dataset.graphs.items():
        _refuse_edge_overlap(graph, edges.features)
