"""A graph's index: each node's edges in time order, with their times and running sums of their weights."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from .._progress import tracked
from ..errors import InvalidInputError, NotFoundError
from ..io.kernels import partition
from ..io.sampling import EDGE, order_edges
from . import levels, values
from .records import GraphIndex, GraphRecord, IndexedTable, Level, Ordered, TableRecord
from .rows import Rows
from .scratch import Buckets, Spool
from .writing import Staging

BUCKET_IDS = 1 << 21
Tables = Mapping[str, TableRecord]


def column_of(graph_name: str, graph: GraphRecord, tables: Tables, name: object, what: str) -> IndexedTable:
    """Checks that a table has a number for each edge or, if `what` is "time", for each source node."""
    if not isinstance(name, str):
        raise InvalidInputError(f"{what} must be a table's name, not {name!r:.60}")
    if (table := tables.get(name)) is None:
        raise NotFoundError(f"{what}={name!r} names no table; the store has {sorted(tables)[:20]}")
    may_be_of_nodes = what == "time" and not name.startswith(f"{graph_name}/")
    omits_nodes = graph_name.count("/") == 2 and name.count("/") == 1  # a relation need not reach its type's last nodes
    of_nodes = may_be_of_nodes and (table.rows == graph.num_src or (omits_nodes and table.rows > graph.num_src))
    if table.row_shape not in ((), (1,)) or not (of_nodes or table.rows == graph.num_edge_ids):
        raise InvalidInputError(
            f"{what}={name!r} has the shape {table.shape}, but needs a number for each of graph {graph_name!r}'s "
            f"{graph.num_edge_ids:,} edge ids{f' or {graph.num_src:,} nodes' * may_be_of_nodes}"
        )
    return IndexedTable(name, table.lineage, of_nodes)


def serves(graph: GraphRecord, time: IndexedTable | None, weight: IndexedTable | None) -> bool:
    """Whether the graph has a whole index of these tables as they are now."""
    if (index := graph.index) is None or time not in (None, index.time) or weight not in (None, index.weight):
        return False
    return len(index.levels) == len(graph.levels)


class Lookup:
    """A table's rows for chunks of scattered ids, in one pass over the table. Ask for all, then take the answers."""

    def __init__(self, folder: Path, name: str, table: TableRecord, id_count: int) -> None:
        self._folder, self._rows, self._count = folder, Rows(folder, name, table, "auto"), id_count // BUCKET_IDS + 1
        self._step, self._orders = table.rows // self._count + 1, Spool(folder)
        self._asked = Buckets(folder, np.min_scalar_type(self._step), self._count)
        self._starts: list[int] = []

    def ask(self, ids: np.ndarray) -> None:
        buckets, rests = np.divmod(ids, self._step)
        order, cuts = partition(buckets, self._count)
        self._asked.add(rests[order], cuts)
        self._starts.append(self._orders.append(order))

    def answers(self) -> Iterator[np.ndarray]:
        found = Buckets(self._folder, dtype := self._rows.record.numpy_dtype, len(self._starts))
        for bucket in range(self._count):
            ids = self._asked.read(bucket).astype(np.int64) + bucket * self._step
            self._rows.gather(ids, rows := np.empty(len(ids), dtype))
            found.add(rows, self._asked.cuts_of(bucket))
        for chunk, start in enumerate(self._starts):
            rows = np.empty_like(dealt := found.read(chunk))
            rows[self._orders.read_into(np.empty(len(dealt), np.int64), start)] = dealt
            yield rows


def _ordered(staging: Staging, graph: GraphRecord, level: Level, index: GraphIndex, tables: Tables) -> Ordered:
    folder, time, weight, count = staging.folder, index.time, index.weight, graph.edges_in(level)
    staging.require(count * ((2 * graph.width + 8) * bool(time) + 16 * bool(weight)), "the graph's index")
    lookups = {own: Lookup(folder, own.name, tables[own.name], count) for own in (time, weight) if own}
    for chunk in tracked(levels.whole_nodes(levels.scan(folder, graph, level)), "indexing"):
        for column, lookup in lookups.items():
            lookup.ask(chunk.src if column.of_nodes else chunk.e_id)
    answers = {column: lookup.answers() for column, lookup in lookups.items()}
    pairs, times, weights = (staging.stream() if column else None for column in (time, time, weight))
    for chunk in tracked(levels.whole_nodes(levels.scan(folder, graph, level)), "writing the index"):
        edges, rows = np.zeros(len(chunk.dst), EDGE), {column: next(each) for column, each in answers.items()}
        edges["src"], edges["e_id"] = chunk.src, chunk.e_id
        if time:
            ids = chunk.src if time.of_nodes else chunk.e_id
            edges["time"] = values.in_order(values.as_times(rows[time], ids, f"table {time.name!r}"))
        if weight:
            edges["weight"] = values.as_weights(rows[weight], chunk.e_id, f"table {weight.name!r}")
        shares = order_edges(edges, chunk.dst, bool(time), bool(weight))
        if pairs and times:
            pairs.write(levels.as_pairs(edges["src"], edges["e_id"], graph.width))
            times.write(edges["time"])
        if weights:
            weights.write(shares)
    return Ordered(level.edges.id, *(stream.finish() if stream else None for stream in (pairs, times, weights)))


def _completed(staging: Staging, graph: GraphRecord, index: GraphIndex, tables: Tables) -> GraphRecord:
    known = {ordered.level: ordered for ordered in index.levels}
    every = tuple(known.get(level.edges.id) or _ordered(staging, graph, level, index, tables) for level in graph.levels)
    return dataclasses.replace(graph, index=dataclasses.replace(index, levels=every))


def build(staging: Staging, name: str, graph: GraphRecord, tables: Tables, time: object, weight: object) -> GraphRecord:
    given = {"time": time, "weight": weight}
    by_time, by_weight = (None if own is None else column_of(name, graph, tables, own, w) for w, own in given.items())
    if time is None and weight is None:
        return dataclasses.replace(graph, index=None)
    if (index := graph.index) is None or (index.time, index.weight) != (by_time, by_weight):
        index = GraphIndex(by_time, by_weight, ())
    return _completed(staging, graph, index, tables)


def _columns_of(index: GraphIndex) -> list[IndexedTable]:
    return [column for column in (index.time, index.weight) if column]


def kept_up(staging: Staging, graph: GraphRecord, tables: Tables) -> GraphRecord:
    """After a transaction: new edges are indexed once their tables have rows for them. An index whose table has changed
    keeps only its tables' names, for `compact` to build it again."""
    if (index := graph.index) is None:
        return graph
    columns = _columns_of(index)
    if any(column.name not in tables for column in columns):
        return dataclasses.replace(graph, index=None)
    if any(tables[column.name].lineage != column.lineage for column in columns):
        return dataclasses.replace(graph, index=dataclasses.replace(index, levels=())) if index.levels else graph
    has_rows = all(tables[c.name].rows >= (graph.num_src if c.of_nodes else graph.num_edge_ids) for c in columns)
    return _completed(staging, graph, index, tables) if has_rows and len(index.levels) < len(graph.levels) else graph


def is_current(graph: GraphRecord, tables: Tables) -> bool:
    columns = _columns_of(graph.index) if graph.index else []
    return serves(graph, None, None) and all(c.name in tables and tables[c.name].lineage == c.lineage for c in columns)


def rebuilt(staging: Staging, name: str, graph: GraphRecord, tables: Tables) -> GraphRecord:
    """With its index, if it has one, brought up to date. Tables that no longer suit one leave it unused."""
    if (index := graph.index) is None or is_current(graph, tables):
        return graph
    try:
        return build(staging, name, graph, tables, *(column and column.name for column in (index.time, index.weight)))
    except InvalidInputError as error:
        warnings.warn(f"graph {name!r} stays without its index: {error}", stacklevel=5)
        return graph
