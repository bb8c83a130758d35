"""Statistics of a table's columns, from the rows up to a time, in one pass and bounded memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import schema
from .._arrays import among
from ..errors import InvalidInputError
from ..sampling.timing import Owner, time_tables
from ..storage import levels, meanings, names, values
from ..storage.meanings import EDGE, ITEM, NODE, TIME
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.times import Clock

QUANTILES = (0, 0.25, 0.5, 0.75, 1)
_STEP_VALUES = 1 << 19
_SAMPLED_VALUES = 1 << 22
Filter = Callable[[int, int], np.ndarray]
"""Marks the rows that count, among those from a first up to an end."""


@dataclass(frozen=True)
class ColumnStatistics:
    """Of one column; get them from `db.statistics`. A figure that no value supports is NaN."""

    count: int
    """Of the values that are not null."""
    nulls: int
    """NaN and infinities, and -1 among categories and classes."""
    mean: float = math.nan
    std: float = math.nan
    """The population's, as NumPy's is."""
    quantiles: tuple[float, ...] = (math.nan,) * len(QUANTILES)
    """The least, the quartiles and the greatest. Past 4 million values, the quartiles are those of a random sample."""
    categories: dict[str, int] | None = None
    """For a categorical column, in place of the three above: each name's count, in the order of their codes."""


def _reader(folder: Path, state: State, name: str) -> Callable[[int, int], np.ndarray]:
    table = state.tables[name]
    rows = Rows(folder, name, table, "auto")

    def read(first: int, end: int) -> np.ndarray:
        out = np.empty((end - first, math.prod(table.row_shape)), table.numpy_dtype)
        rows.read(first, end, out)
        return out

    return read


def _time_table(state: State, name: str) -> str | None:
    """None for rows that have no time, and so were always there."""
    per = state.tables[name].meaning.per
    owner = state.tables[name].meaning.owner
    if per not in (NODE, EDGE, ITEM) or not any(table.meaning.role == TIME for table in state.tables.values()):
        raise InvalidInputError(f"until needs a store with times, and a table of nodes, edges or seeds; not {name!r}")
    if per == ITEM:
        return schema.with_role(state, TIME, owner)
    found = time_tables(state, [Owner(per, owner)], {}, "until").get(Owner(per, owner))
    if (
        not found
        and per == EDGE
        and any(schema.with_role(state, TIME, end) for end in state.graphs[owner].meaning.ends)
    ):
        raise InvalidInputError(f"until cannot limit {name!r}: its edges have no times of their own")
    if found and state.tables[found].rows < state.tables[name].rows:
        raise InvalidInputError(f"until cannot limit {name!r}: {found!r} has fewer rows")
    return found


def _filters(folder: Path, state: State, name: str, until: Any) -> list[Filter]:
    """They leave out erased nodes, removed edges, and rows after `until`."""
    meaning = state.tables[name].meaning
    filters: list[Filter] = [lambda first, end: np.ones(end - first, bool)]
    if meaning.per == NODE and not meaning.axis:
        erased = schema.erased_nodes(folder, state.node_types[meaning.owner])
        filters.append(lambda first, end: ~among(np.arange(first, end), erased))
    if meaning.per == EDGE and state.graphs[meaning.owner].removed_ids:
        graph = state.graphs[meaning.owner]
        live_bits = np.zeros(max(graph.num_edge_ids, state.tables[name].rows) // 8 + 1, np.uint8)
        for edges in levels.live_edges(folder, graph):
            np.bitwise_or.at(live_bits, edges.e_id >> 3, (1 << (edges.e_id & 7)).astype(np.uint8))
        filters.append(lambda first, end: live_bits[np.arange(first, end) >> 3] >> (np.arange(first, end) & 7) & 1 > 0)
    time = None if until is None else _time_table(state, name)
    if time:
        clock = Clock.of({time: state.tables[time]})
        read = _reader(folder, state, time)
        latest = values.limits(clock.seed_times(until, 1, "until"), None, clock.is_whole)[1]
        filters.append(lambda first, end: values.as_times(read(first, end), None, time) <= latest)
    return filters


class _Numbers:
    """Running figures for each column. Chunks are joined by Chan's formula, which cancels no large terms."""

    def __init__(self, width: int, sampled_share: float) -> None:
        self._counts, self._means, self._squares = np.zeros((3, width))
        self._least, self._greatest = np.full((2, width), np.nan)
        self._sample = [np.full((1, width), np.nan)]
        self._sampled_share = sampled_share
        self._random = np.random.default_rng(0)

    def add(self, rows: np.ndarray) -> None:
        """As float64, with NaN for the nulls."""
        counts = np.count_nonzero(~np.isnan(rows), axis=0)
        means = np.nansum(rows, axis=0) / np.maximum(counts, 1)
        shift = means - self._means
        share = counts / np.maximum(self._counts + counts, 1)
        self._squares += np.nansum((rows - means) ** 2, axis=0) + shift**2 * self._counts * share
        self._means += shift * share
        self._counts += counts
        self._least = np.fmin(self._least, np.fmin.reduce(rows))
        self._greatest = np.fmax(self._greatest, np.fmax.reduce(rows))
        self._sample.append(rows[self._random.random(len(rows)) < self._sampled_share])

    def columns(self, row_count: int) -> list[ColumnStatistics]:
        sample = np.concatenate(self._sample)
        sample.sort(axis=0)  # NaN goes last
        places = np.outer(QUANTILES, np.maximum(np.count_nonzero(~np.isnan(sample), axis=0) - 1, 0))
        below, above = (np.take_along_axis(sample, side(places).astype(int), 0) for side in (np.floor, np.ceil))
        quantiles = below + (above - below) * (places % 1)
        quantiles[0] = self._least
        quantiles[-1] = self._greatest
        deviations = np.sqrt(self._squares / np.maximum(self._counts, 1))
        figures = zip(self._counts.astype(int).tolist(), self._means, deviations, quantiles.T.tolist(), strict=True)
        return [
            ColumnStatistics(count, row_count - count, float(mean), float(std), tuple(column_quantiles))
            if count
            else ColumnStatistics(0, row_count)
            for count, mean, std, column_quantiles in figures
        ]


class _Categories:
    def __init__(self, vocabularies: list[list[str]]) -> None:
        self._vocabularies = vocabularies
        self._counts = [np.zeros(len(vocabulary), np.int64) for vocabulary in vocabularies]

    def add(self, rows: np.ndarray) -> None:
        for counts, codes in zip(self._counts, rows.T, strict=True):
            counts += np.bincount(codes[codes < len(counts)].astype(np.int64), minlength=len(counts))

    def columns(self, row_count: int) -> list[ColumnStatistics]:
        columns = []
        for vocabulary, counts in zip(self._vocabularies, self._counts, strict=True):
            categories = dict(zip(vocabulary, counts.tolist(), strict=True))
            count = sum(categories.values())
            columns.append(ColumnStatistics(count, row_count - count, categories=categories))
        return columns


def _vocabulary(folder: Path, state: State, owner: str, heading: str) -> list[str]:
    name = names.vocabulary_of(owner, heading)
    if name not in state.tables:
        raise InvalidInputError(f"the store lacks {name!r}, so it is unknown what the codes of {heading!r} mean")
    return [text.tobytes().rstrip(b"\0").decode() for text in _reader(folder, state, name)(0, state.tables[name].rows)]


def column_statistics(folder: Path, state: State, name: str, until: Any) -> dict[str, ColumnStatistics]:
    table = state.find("table", name)
    meaning = table.meaning
    width = math.prod(table.row_shape)
    headings = meaning.headings if len(set(meaning.headings)) == width else list(map(str, range(width)))
    filters = _filters(folder, state, name, until)
    step = max(_STEP_VALUES // max(width, 1), 1)
    chunks = [(first, min(first + step, table.rows)) for first in range(0, table.rows if width else 0, step)]

    def counted(first: int, end: int) -> np.ndarray:
        return np.logical_and.reduce([marks(first, end) for marks in filters])

    row_count = sum(int(counted(*chunk).sum()) for chunk in chunks)
    figures: _Numbers | _Categories
    if meaning.role == meanings.CATEGORIES:
        figures = _Categories([_vocabulary(folder, state, meaning.owner, heading) for heading in headings])
    else:
        figures = _Numbers(width, _SAMPLED_VALUES / max(row_count * width, 1))
    has_codes = table.is_integer and meaning.role in (meanings.CATEGORIES, meanings.LABELS)
    read = _reader(folder, state, name)
    for chunk in chunks:
        rows = read(*chunk)[counted(*chunk)].astype(np.float64)
        rows[rows == -1 if has_codes else np.isinf(rows)] = np.nan
        if len(rows):
            figures.add(rows)
    return dict(zip(headings, figures.columns(row_count), strict=True))
