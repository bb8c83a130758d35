"""A graph's index: each node's edges in time order, with their times and running sums of their weights."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from .._progress import tracked
from ..errors import LISTED_CHOICES, InvalidInputError, NotFoundError
from ..io.kernels import partition
from ..io.sampling import EDGE
from . import levels, meanings, values
from .ordering import NodeEdges, in_index_order
from .records import GraphIndex, GraphRecord, IndexedTable, Level, Ordered, TableRecord
from .rows import Rows
from .scratch import Buckets, Spool
from .times import Clock, rescaled
from .writing import Staging

BUCKET_IDS = 1 << 21
Tables = Mapping[str, TableRecord]
Times = tuple[IndexedTable, ...]


def column_of(graph_name: str, graph: GraphRecord, tables: Tables, name: object, what: str) -> IndexedTable:
    """Checks that a table has a number for each edge or, if `what` is "time", for each source node."""
    if not isinstance(name, str):
        raise InvalidInputError(f"{what} must be a table's name, not {name!r:.60}")
    table = tables.get(name)
    if table is None:
        raise NotFoundError(f"{what}={name!r} names no table; the store has {sorted(tables)[:LISTED_CHOICES]}")
    meaning = table.meaning
    ends = graph.meaning.ends
    of_nodes = what != "weight" and meaning.per == meanings.NODE
    if meaning.per == meanings.UNKNOWN and what != "weight":
        fits = table.rows in (graph.num_src, graph.num_edge_ids)
        wanted = f"{graph.num_edge_ids:,} edge ids or {graph.num_src:,} nodes"
    elif of_nodes:
        fits = table.rows >= graph.num_src
        wanted = f"{graph.num_src:,} nodes"
    else:
        fits = table.rows == graph.num_edge_ids
        wanted = f"{graph.num_edge_ids:,} edge ids"
    if not table.is_scalar or not fits:
        raise InvalidInputError(
            f"{what}={name!r} has the shape {table.shape}, but graph {graph_name!r} needs one for each of {wanted}"
        )
    is_of_edges = meaning.per == meanings.EDGE or (what == "weight" and meaning.per == meanings.UNKNOWN)
    is_of_sources = of_nodes and (not ends or ends[0] == meaning.owner)
    if not is_of_edges and not is_of_sources:
        source_type = graph.meaning.source_type or "nodes"
        of_sources = "" if what == "weight" else f", or of={source_type!r} for its sources"
        raise InvalidInputError(
            f"{what}={name!r} is not known to belong to graph {graph_name!r}; say so with "
            f"tx.declare({name!r}, of={graph_name!r}) for its edges{of_sources}"
        )
    return IndexedTable(name, table.lineage, of_nodes)


def time_columns(graph_name: str, graph: GraphRecord, tables: Tables, names: Sequence[object]) -> Times:
    """The edges' times, the sources' or both, in that order and on one scale."""
    columns = [column_of(graph_name, graph, tables, name, "time") for name in names]
    columns.sort(key=lambda column: column.of_nodes)
    clock = Clock.of({column.name: tables[column.name] for column in columns})
    return tuple(
        dataclasses.replace(column, scale=clock.scale_of(tables[column.name].meaning.unit)) for column in columns
    )


def _times_with(graph_name: str, graph: GraphRecord, tables: Tables, name: object) -> Times:
    """That table; and if it is the time of the edges or of their sources, the time of the others too."""
    column = column_of(graph_name, graph, tables, name, "time")
    others = []
    if tables[column.name].meaning.role == meanings.TIME:
        per = meanings.EDGE if column.of_nodes else meanings.NODE
        owner = graph_name if column.of_nodes else graph.meaning.source_type
        timed = {other: table.meaning for other, table in tables.items() if table.meaning.role == meanings.TIME}
        others = [other for other, meaning in timed.items() if meaning.is_per(per, owner)]
    return time_columns(graph_name, graph, tables, [name, *others] if len(others) == 1 else [name])


def latest(columns: Times, rows: Sequence[np.ndarray]) -> np.ndarray:
    """When each edge came to be, from `values.as_times` of each column: the later of its own time and its source's."""
    scaled = [rescaled(times, column.scale) for column, times in zip(columns, rows, strict=True)]
    return functools.reduce(np.maximum, scaled)


def serves(graph: GraphRecord, times: Times, weight: IndexedTable | None) -> bool:
    """Whether the graph has a whole index of these tables as they are now."""
    index = graph.index
    if index is None or times not in ((), index.times) or weight not in (None, index.weight):
        return False
    return len(index.levels) == len(graph.levels)


class Lookup:
    """A table's rows for chunks of scattered ids, in one pass over the table. Ask for all, then take the answers."""

    def __init__(self, folder: Path, name: str, table: TableRecord, id_count: int, scratch: Path | None = None) -> None:
        self._scratch = scratch or folder
        self._rows = Rows(folder, name, table, "auto")
        self._bucket_count = id_count // BUCKET_IDS + 1
        self._bucket_rows = table.rows // self._bucket_count + 1
        self._orders = Spool(self._scratch)
        self._asked = Buckets(self._scratch, np.min_scalar_type(self._bucket_rows), self._bucket_count)
        self._order_offsets: list[int] = []

    def ask(self, ids: np.ndarray) -> None:
        buckets, rests = np.divmod(ids, self._bucket_rows)
        order, cuts = partition(buckets, self._bucket_count)
        self._asked.add(rests[order], cuts)
        self._order_offsets.append(self._orders.append(order))

    def answers(self) -> Iterator[np.ndarray]:
        dtype = self._rows.record.numpy_dtype
        found = Buckets(self._scratch, dtype, len(self._order_offsets))
        for bucket in range(self._bucket_count):
            ids = self._asked.read(bucket).astype(np.int64) + bucket * self._bucket_rows
            rows = np.empty(len(ids), dtype)
            self._rows.gather(ids, rows)
            found.add(rows, self._asked.cuts_of(bucket))
        for chunk, start in enumerate(self._order_offsets):
            dealt = found.read(chunk)
            rows = np.empty_like(dealt)
            rows[self._orders.read_into(np.empty(len(dealt), np.int64), start)] = dealt
            yield rows


def _ids_for(column: IndexedTable, chunk: levels.Chunk) -> np.ndarray:
    return chunk.src if column.of_nodes else chunk.e_id


def _with_columns(chunk: levels.Chunk, index: GraphIndex, answers: Mapping[IndexedTable, Iterator]) -> NodeEdges:
    """The chunk's edges with their times and weights, which are the next of each column's `answers`."""
    edges = np.zeros(len(chunk.dst), EDGE)
    rows = {column: next(coming) for column, coming in answers.items()}
    edges["src"] = chunk.src
    edges["e_id"] = chunk.e_id
    if index.time:
        times = [
            values.as_times(rows[column], _ids_for(column, chunk), f"table {column.name!r}") for column in index.times
        ]
        edges["time"] = values.in_order(latest(index.times, times))
    if index.weight:
        edges["weight"] = values.as_weights(rows[index.weight], chunk.e_id, f"table {index.weight.name!r}")
    return NodeEdges(chunk.dst, edges)


def _ordered(staging: Staging, graph: GraphRecord, level: Level, index: GraphIndex, tables: Tables) -> Ordered:
    folder = staging.folder
    count = graph.edges_in(level)
    staging.require(sum(filter(None, index.file_sizes(count, graph.width))), "the graph's index")
    lookups = {column: Lookup(folder, column.name, tables[column.name], count) for column in index.columns}
    for chunk in tracked(levels.scan(folder, graph, level), "indexing"):
        for column, lookup in lookups.items():
            lookup.ask(_ids_for(column, chunk))
    answers = {column: lookup.answers() for column, lookup in lookups.items()}

    pairs = staging.stream() if index.time else None
    times = staging.stream() if index.time else None
    weights = staging.stream() if index.weight else None
    with_columns = functools.partial(_with_columns, index=index, answers=answers)
    chunks = map(with_columns, tracked(levels.scan(folder, graph, level), "writing the index"))
    for edges, shares in in_index_order(folder, chunks, bool(index.time), bool(index.weight)):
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


def _wanted(name: str, graph: GraphRecord, tables: Tables, time: object, weight: object) -> GraphIndex:
    """An index of those tables as they are now, with no level built."""
    times = () if time is None else _times_with(name, graph, tables, time)
    by_weight = None if weight is None else column_of(name, graph, tables, weight, "weight")
    first_time = times[0] if times else None
    source_time = times[1] if len(times) > 1 else None
    return GraphIndex(first_time, by_weight, levels=(), source_time=source_time)


def build(staging: Staging, name: str, graph: GraphRecord, tables: Tables, time: object, weight: object) -> GraphRecord:
    if time is None and weight is None:
        return dataclasses.replace(graph, index=None)
    index = _wanted(name, graph, tables, time, weight)
    if graph.index is not None and dataclasses.replace(graph.index, levels=()) == index:
        index = graph.index
    return _completed(staging, graph, index, tables)


def named_by(index: GraphIndex) -> tuple[str | None, str | None]:
    """The `time` and `weight` that build it again."""
    return index.time.name if index.time else None, index.weight.name if index.weight else None


def kept_up(staging: Staging, graph: GraphRecord, tables: Tables) -> GraphRecord:
    """After a transaction: new edges are indexed once their tables have rows for them. An index whose table has changed
    keeps only its tables' names, for `compact` to build it again."""
    index = graph.index
    if index is None:
        return graph
    if any(name and name not in tables for name in named_by(index)):
        return dataclasses.replace(graph, index=None)
    if any(column.name not in tables or tables[column.name].lineage != column.lineage for column in index.columns):
        return dataclasses.replace(graph, index=dataclasses.replace(index, levels=())) if index.levels else graph
    has_rows = all(
        tables[column.name].rows >= (graph.num_src if column.of_nodes else graph.num_edge_ids)
        for column in index.columns
    )
    return _completed(staging, graph, index, tables) if has_rows and len(index.levels) < len(graph.levels) else graph


def is_current(name: str, graph: GraphRecord, tables: Tables) -> bool:
    if graph.index is None:
        return False
    try:
        wanted = _wanted(name, graph, tables, *named_by(graph.index))
    except (InvalidInputError, NotFoundError):
        return False
    return serves(graph, wanted.times, wanted.weight)


def rebuilt(staging: Staging, name: str, graph: GraphRecord, tables: Tables) -> GraphRecord:
    """With its index, if it has one, brought up to date. Tables that no longer suit one leave it unused."""
    if graph.index is None or is_current(name, graph, tables):
        return graph
    try:
        return build(staging, name, graph, tables, *named_by(graph.index))
    except InvalidInputError as error:
        warnings.warn(f"graph {name!r} stays without its index: {error}", stacklevel=5)
        return graph
