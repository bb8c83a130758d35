"""`db.top_k`: a block of queries is held, and the table is read past it in slices."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import schema
from .._arrays import among, as_array, as_flat_ids, check_range, whole_number
from .._progress import tracked
from .._sizes import Size, parse_size
from ..errors import InvalidInputError
from ..io.kernels import keep_best, partition, sort_best
from ..storage.meanings import EDGE, NODE
from ..storage.merging import Part
from ..storage.records import TableRecord, new_id
from ..storage.rows import Rows
from ..storage.scratch import Buckets
from ..storage.state import State
from ..storage.writing import Staging
from .edges import Inflow

# Scores are computed in tiles that no budget changes, since a product's rounding may follow its shape.
_TILE_QUERIES = 256
_TILE_ITEMS = 2048
_SLICE_BYTES = 8 << 20
_STRIP = 1 << 18, 1 << 18  # nodes and edges
_BYTES_PER_RESULT = 12
_BYTES_PER_QUERY = 32  # its id, and what finds its edges
_BYTES_PER_PAIR = 32  # that is left out, while its slice is scored
_MAX_K = 1 << 16


class TopK(NamedTuple):
    """A row for each query, best first. Where fewer than k are left, it ends with ids of -1 and scores of -inf."""

    ids: Any
    scores: Any


class _KnownEdges(NamedTuple):
    edges: Inflow
    is_reversed: bool
    """Whether the queries are its destinations."""

    @property
    def mean_degree(self) -> float:
        """Of a query."""
        graph = self.edges.graph
        return graph.num_edges / max(graph.num_dst if self.is_reversed else graph.num_src, 1)


def _node_type(table: TableRecord | None) -> str | None:
    return table.meaning.owner if table and table.meaning.per == NODE else None


def _check_matrix(what: str, shape: tuple[int, ...], dtype: str) -> None:
    if len(shape) != 2 or not shape[1] or "float" not in dtype:
        raise InvalidInputError(f"top_k takes matrices of floats, but {what} is {dtype} {shape}")


def _as_float32(rows: np.ndarray, what: str) -> np.ndarray:
    """Within these limits no inner product overflows."""
    limit = np.sqrt(np.finfo(np.float32).max / 2 / rows.shape[1])
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(rows, np.float32)
    if not (rows.max(initial=0) < limit and rows.min(initial=0) > -limit):
        raise InvalidInputError(f"{what} has a value that is not finite, or is too large for float32 products")
    return rows


class Scorer:
    """The arguments are `db.top_k`'s."""

    def __init__(
        self, folder: Path, scratch: Path, state: State, queries: Any, table: str, k: int, ids: Any, exclude: Any
    ) -> None:
        self._folder = folder
        self._scratch = scratch
        self._state = state
        self._k = whole_number(k, "k", 1)
        if self._k > _MAX_K:
            raise InvalidInputError(f"k may be at most {_MAX_K:,}, not {k:,}")
        self._items = Rows(folder, table, state.find("table", table), "auto")
        self.item_type = _node_type(self._items.record)
        self.query_type: str | None = None
        self.sources = [table]
        """The tables and graphs that it reads."""
        _check_matrix(self._items.label, self._items.record.shape, self._items.record.dtype)
        self._ids = None if ids is None else as_flat_ids(ids)
        self._take_queries(queries)
        names = [exclude] if isinstance(exclude, str) else exclude
        if names is None:
            names = []
        if not isinstance(names, list | tuple):
            raise InvalidInputError(
                f"exclude takes the names of graphs, or of masks of their edges, not {exclude!r:.60}"
            )
        if names and self._ids is None and not isinstance(queries, str):
            raise InvalidInputError("to leave out an array's known edges, give the node that each query is, as ids=")
        self._known = [self._known_edges(name) for name in names]
        tile_bytes = _TILE_ITEMS * max(self._items.record.decoded_row_bytes, 4 * self._columns)
        self._slice_rows = max(1, _SLICE_BYTES // tile_bytes) * _TILE_ITEMS

    @property
    def _columns(self) -> int:
        return self._items.record.shape[1]

    def _take_queries(self, queries: Any) -> None:
        self._queries: Rows | np.ndarray
        if isinstance(queries, str):
            record = self._state.find("table", queries)
            self._queries = Rows(self._folder, queries, record, "auto")
            self._label = self._queries.label
            self.query_type = _node_type(record)
            self.sources.append(queries)
            shape = record.shape
            _check_matrix(self._label, shape, record.dtype)
            if self._ids is not None:
                check_range(self._ids, record.rows, self._label)
        else:
            self._queries = as_array(queries, "queries")
            self._label = "queries"
            shape = self._queries.shape
            _check_matrix(self._label, shape, self._queries.dtype.name)
            if self._ids is not None and len(self._ids) != shape[0]:
                raise InvalidInputError(f"there are {shape[0]:,} queries, but {len(self._ids):,} ids")
        if shape[1] != self._columns:
            raise InvalidInputError(
                f"{self._label} has {shape[1]} columns, but {self._items.label} has {self._columns}"
            )
        self.count = shape[0] if self._ids is None else len(self._ids)

    def _known_edges(self, name: Any) -> _KnownEdges:
        mask = self._state.tables.get(name) if isinstance(name, str) else None
        if mask and not (mask.meaning.per == EDGE and mask.dtype == "bool" and mask.is_scalar):
            raise InvalidInputError(f"exclude names table {name!r}, which is no mask of a graph's edges")
        graph_name = mask.meaning.owner if mask else name
        graph = self._state.find("graph", graph_name)
        if mask and mask.rows != graph.num_edge_ids:
            raise InvalidInputError(f"mask {name!r} has {mask.rows:,} rows, for {graph.num_edge_ids:,} edges")
        self.sources += {name, graph_name}
        edges = Inflow(self._folder, graph, graph.num_dst)
        if mask:
            edges.keep([(name, mask)], self._scratch)
        for is_reversed in (False, True):
            ends = graph.meaning.ends[::-1] if is_reversed else graph.meaning.ends
            if all(kind in (None, end) for kind, end in zip((self.query_type, self.item_type), ends, strict=False)):
                self._check_ends(graph_name, is_reversed)
                return _KnownEdges(edges, is_reversed)
        raise InvalidInputError(f"the edges of {graph_name!r} do not join the nodes of the queries and of the table")

    def _check_ends(self, name: str, is_reversed: bool) -> None:
        """Where the schema cannot tell that the ends are the right ones, their counts must."""
        graph = self._state.graphs[name]
        query_count, item_count = (graph.num_dst, graph.num_src) if is_reversed else (graph.num_src, graph.num_dst)
        is_told = bool(graph.meaning.ends) and (self.item_type is not None or self.query_type is not None)
        if not is_told and item_count != self._items.record.rows:
            raise InvalidInputError(
                f"graph {name!r} has {item_count:,} destinations, but {self._items.label} has "
                f"{self._items.record.rows:,} rows; {schema.how_to_declare(self.sources[0])}"
            )
        if self._ids is not None and isinstance(self._queries, np.ndarray):
            end = graph.meaning.ends[is_reversed] if graph.meaning.ends else None
            count = query_count if end is None else self._state.node_types[end].count
            check_range(self._ids, count, f"the nodes of graph {name!r}")

    def _erased(self, node_type: str | None) -> np.ndarray:
        if node_type is None:
            return np.empty(0, np.int64)
        return schema.erased_nodes(self._folder, self._state.node_types[node_type])

    def _block_rows(self, memory: Size) -> int:
        whole = self._items.record.nbytes + (self._queries.record.nbytes if isinstance(self._queries, Rows) else 0)
        degree = sum(known.mean_degree for known in self._known)
        stored = self._queries.record.decoded_row_bytes if isinstance(self._queries, Rows) else 0
        row_bytes = 4 * self._columns + (stored if stored != 4 * self._columns else 0)
        query_bytes = row_bytes + _BYTES_PER_QUERY + _BYTES_PER_RESULT * self._k + _BYTES_PER_PAIR * degree
        return max(1, int(parse_size(memory, "memory", whole) / query_bytes) // _TILE_QUERIES) * _TILE_QUERIES

    def _vectors(self, first: int, nodes: np.ndarray) -> np.ndarray:
        if isinstance(self._queries, np.ndarray):
            return _as_float32(self._queries[first : first + len(nodes)], self._label)
        rows = np.empty((len(nodes), self._columns), self._queries.record.numpy_dtype)
        self._queries.gather(nodes, rows)
        return _as_float32(rows, self._label)

    def _left_out(self, nodes: np.ndarray) -> Buckets:
        """For each slice, the pairs as `query's position * slice rows + item's place`."""
        item_count = self._items.record.rows
        slice_count = -(-item_count // self._slice_rows)
        pairs = Buckets(self._scratch, np.int64, slice_count)
        order = np.argsort(nodes, kind="stable")
        ascending = nodes[order]
        for edges, is_reversed in self._known:
            for strip in edges.strips(*_STRIP):
                queries, items = (strip.dst, strip.src) if is_reversed else (strip.src, strip.dst)
                wanted = among(queries, ascending) & (items < item_count)
                starts = np.searchsorted(ascending, queries[wanted])
                repeats = np.searchsorted(ascending, queries[wanted], "right") - starts
                places = np.repeat(starts - np.cumsum(repeats) + repeats, repeats) + np.arange(repeats.sum())
                slices, offsets = np.divmod(np.repeat(items[wanted], repeats), self._slice_rows)
                if len(places):
                    by_slice, cuts = partition(slices, slice_count)
                    pairs.add((order[places] * self._slice_rows + offsets)[by_slice], cuts)
        return pairs

    def _score_slice(self, vectors: np.ndarray, first: int, pairs: np.ndarray, erased: np.ndarray, best: TopK) -> None:
        record = self._items.record
        stored = np.empty((min(self._slice_rows, record.rows - first), self._columns), record.numpy_dtype)
        self._items.read(first, first + len(stored), stored)
        items = _as_float32(stored, self._items.label)
        buffer = np.empty(_TILE_QUERIES * _TILE_ITEMS, np.float32)
        pairs.sort()
        for top in range(0, len(vectors), _TILE_QUERIES):
            rows = slice(top, top + _TILE_QUERIES)
            tile_pairs = pairs[slice(*np.searchsorted(pairs, np.array([rows.start, rows.stop]) * self._slice_rows))]
            positions, places = np.divmod(tile_pairs, self._slice_rows)
            by_tile, cuts = partition(places // _TILE_ITEMS, self._slice_rows // _TILE_ITEMS)
            for number, left in enumerate(range(0, len(items), _TILE_ITEMS)):
                tile = items[left : left + _TILE_ITEMS]
                scores = buffer[: len(vectors[rows]) * len(tile)].reshape(-1, len(tile))
                np.matmul(vectors[rows], tile.T, out=scores)
                known = by_tile[cuts[number] : cuts[number + 1]]
                scores[positions[known] - top, places[known] - left] = -np.inf
                if len(erased):
                    bounds = np.searchsorted(erased, [first + left, first + left + len(tile)])
                    scores[:, erased[slice(*bounds)] - first - left] = -np.inf
                keep_best(scores, first + left, best.scores[rows], best.ids[rows])

    def blocks(self, memory: Size) -> Iterator[TopK]:
        """An erased node is no result, and has none."""
        block_rows = self._block_rows(memory)
        erased_items = self._erased(self.item_type)
        erased_queries = self._erased(self.query_type)
        for first in tracked(range(0, self.count, block_rows), "top_k"):
            end = min(first + block_rows, self.count)
            nodes = np.arange(first, end) if self._ids is None else self._ids[first:end]
            vectors = self._vectors(first, nodes)
            left_out = self._left_out(nodes)
            best = TopK(np.full((len(nodes), self._k), -1), np.full((len(nodes), self._k), -np.inf, np.float32))
            for number in range(left_out.count):
                self._score_slice(vectors, number * self._slice_rows, left_out.read(number), erased_items, best)
            sort_best(best.scores, best.ids)
            is_erased = among(nodes, erased_queries)
            best.ids[is_erased] = -1
            best.scores[is_erased] = -np.inf
            yield best
            del best, vectors  # to make room for the next

    def arrays(self, memory: Size) -> TopK:
        whole = TopK(np.empty((self.count, self._k), np.int64), np.empty((self.count, self._k), np.float32))
        first = 0
        for best in self.blocks(memory):
            whole.ids[first : first + len(best.ids)] = best.ids
            whole.scores[first : first + len(best.ids)] = best.scores
            first += len(best.ids)
            del best
        return whole

    def tables(self, staging: Staging, memory: Size) -> TopK:
        """Their records."""
        staging.require(self.count * self._k * _BYTES_PER_RESULT, "the results of top_k")
        parts = TopK(Part(staging), Part(staging))
        for best in self.blocks(memory):
            parts.ids.write(best.ids)
            parts.scores.write(best.scores)
            del best
        ids = TableRecord("int64", (self._k,), new_id(), (parts.ids.finish(),))
        return TopK(ids, TableRecord("float32", (self._k,), new_id(), (parts.scores.finish(),)))
