"""The sampler's native side. csrc/sampling/api.h has the contracts."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import CorruptionError, InvalidInputError
from .files import CheckedFile, native_error
from .jobs import Job, Pipeline
from .kernels import mix
from .native import PAGE_BYTES, buffer, ffi, lib, page_ceil, pointer
from .ops import Op
from .readers import Backend
from .source import Pieces, Source
from .stats import Counters
from .threads import Threads

MAX_LEVELS: int = lib.FDB_MAX_LEVELS
EDGE = np.dtype([("src", np.int64), ("e_id", np.int64), ("time", np.int64), ("weight", np.float64)])
POOL_BYTES = 16 << 20
_LEAST_POOL_BYTES = 1 << 20  # for a thread
_THREADED_NODES = 1 << 10
_MAX_DRAWS = 1 << lib.FDB_DRAW_BITS
_LONG_NODES = 1 << 20
_UNLIMITED_FANOUT = 1000  # a guess, only for whether a sample may take long


def _ids(array: np.ndarray) -> Any:
    return ffi.from_buffer("int64_t[]", array)


class LevelFiles(NamedTuple):
    shift: int
    bucket_count: int
    edge_count: int
    offsets: CheckedFile | None
    """None if each node has just one edge."""
    nodes: CheckedFile | None
    edges: CheckedFile
    times: CheckedFile | None = None
    weights: CheckedFile | None = None

    @property
    def columns(self) -> tuple[CheckedFile | None, ...]:
        """In the order of fdb_level."""
        return self.offsets, self.nodes, self.edges, self.times, self.weights


class NativeGraph:
    """`counts` are those of the sources and of the edge ids."""

    def __init__(
        self,
        label: str,
        levels: Sequence[LevelFiles],
        removed: Sequence[LevelFiles],
        width: int,
        counts: tuple[int, int],
        backend: Backend,
        gap_bytes: float,
        reads: Counters,
    ) -> None:
        self.reads = reads
        self.label = label
        self.width = width
        self.backend = backend
        self.edges_path = levels[0].edges.path
        is_first_kept = backend.io != "mmap" and levels[0].offsets is not None
        self.span_bytes = 16 * (len(levels) + len(removed) - 1 + is_first_kept)
        """What a draw holds for each node, so that it looks it up only once; see first_kept in csrc/sampling/hop.c."""
        files = [file for level in (*levels, *removed) for file in level.columns if isinstance(file, CheckedFile)]
        sizes = [page_ceil(file.nbytes) // PAGE_BYTES for file in files]
        pieces = [Pieces(file, [size], [0]) for file, size in zip(files, sizes, strict=True)]
        self.pages = Source(label, PAGE_BYTES, sum(sizes), pieces)
        self.pages.set_gap(gap_bytes)
        columns: dict[Any, tuple] = {file: (file.struct, sum(sizes[:at])) for at, file in enumerate(files)}
        columns[None] = ffi.NULL, 0
        native_levels = [
            (level.shift, level.bucket_count, level.edge_count, *(columns[file] for file in level.columns))
            for level in (*levels, *removed)
        ]
        self._levels = ffi.new("fdb_level[]", native_levels)
        fields = self._levels, len(levels), len(removed), width, *counts, self.pages.struct
        self.struct = ffi.new("fdb_graph *", fields)

    def bad_edge(self) -> CorruptionError:
        path = str(self.edges_path)
        return CorruptionError(f"{self.label} holds an edge that cannot exist, in or beside {path}", path)


class Hidden:
    """The edges that no sample draws: the `excluded` ids, which ascend, and those that are in none of the `masks`, if
    there are any. A mask has a byte for each edge id, and is mapped or hot."""

    def __init__(self, excluded: np.ndarray | None = None, masks: Sequence[Source] = ()) -> None:
        self.has_excluded = excluded is not None and len(excluded) > 0
        self.files = [file for mask in masks for file in mask.files]
        self._masks = masks
        self.fields = {"masks": ffi.new("fdb_source *[]", [mask.struct for mask in masks]), "mask_count": len(masks)}
        if excluded is not None:
            self.fields |= {"excluded": _ids(excluded), "excluded_count": len(excluded)}


NONE_HIDDEN = Hidden()


class Rules(NamedTuple):
    fanout: int = -1
    replace: bool = False
    is_weighted: bool = False
    is_temporal: bool = False
    takes_last: bool = False


def random_states(seeds: Sequence[int]) -> np.ndarray:
    """Mixed, so that no simple pattern of seeds gives overlapping streams."""
    return mix(np.array([seed % 2**64 for seed in seeds], np.uint64))


class Hop(Op):
    """Draws for int64 `nodes` that are not negative, by `count`, `plan`, `keep_places`, `run` and `collect` in turn.

    With `places`, the i-th node's entry in every other array is at places[i].
    """

    KIND = lib.FDB_OP_HOP
    CTYPE = "fdb_hop[]"

    def __init__(
        self,
        graph: NativeGraph,
        nodes: np.ndarray,
        places: np.ndarray | None = None,
        hidden: Hidden = NONE_HIDDEN,
        threads: Threads | None = None,
        pool_bytes: int | None = None,
        **flags: bool,
    ) -> None:
        self.graph = graph
        self.nodes = nodes
        self.places = places
        self._hidden = hidden
        self.counts = np.empty(len(nodes), np.int64)
        self.indptr = np.empty(len(nodes) + 1, np.int64)
        self._struct = ffi.new("fdb_hop *", {"graph": graph.struct, "count": len(nodes), **hidden.fields, **flags})
        self._pool_bytes = pool_bytes or POOL_BYTES
        self._struct.pool_pages = self._pool_bytes // PAGE_BYTES // 2
        self._threads = threads
        self._held: dict[str, Any] = {}
        self.set(nodes=nodes, places=places, counts=self.counts, indptr=self.indptr)

    def set(self, **arrays: np.ndarray | None) -> None:
        """Fields of fdb_hop that are arrays of int64."""
        for name, array in arrays.items():
            assert array is None or array.dtype == np.int64
            self._held[name] = held = ffi.NULL if array is None else _ids(array)
            setattr(self._struct, name, held)

    def fields(self) -> Any:
        return self._struct[0]

    def files(self) -> Sequence[CheckedFile]:
        return [*self.graph.pages.files, *self._hidden.files]

    def is_long(self) -> bool:
        return self._struct.count >= (_LONG_NODES if self.graph.pages.is_mapped else _THREADED_NODES)

    def _part(self, number: int, parts: int) -> Hop:
        part = copy.copy(self)
        count = self._struct.count
        first = number * count // parts
        end = (number + 1) * count // parts
        part._struct = ffi.new("fdb_hop *", self._struct[0])
        part._struct.nodes += first
        part._struct.places += first
        part._struct.count = end - first
        part._struct.pool_pages = max(self._pool_bytes // parts, _LEAST_POOL_BYTES) // PAGE_BYTES
        return part

    def run(self) -> None:
        """From disk, the nodes are divided among the threads."""
        most = min(self._struct.count // _THREADED_NODES + 1, max(self._pool_bytes // _LEAST_POOL_BYTES, 2))
        parts = min(self._threads.readers, most) if self._threads else 1
        if self.graph.pages.is_mapped or self.places is None or parts == 1:
            return Job([self]).run(self.graph.backend, self.graph.reads)
        jobs = [Job([self._part(number, parts)]) for number in range(parts)]
        with contextlib.closing(Pipeline(self.graph.backend, parts, self._threads)) as pipeline:
            for job in jobs:
                pipeline.push(job)
            for job in jobs:
                pipeline.wait(job)
                job.count(self.graph.reads)
                job.check()

    def keep_spans(self) -> None:
        """Before `count`, if a draw follows."""
        if self.graph.span_bytes:
            self.set(spans=np.empty(len(self.nodes) * self.graph.span_bytes // 8, np.int64))

    def count(self) -> np.ndarray:
        """The degrees, in `counts`."""
        self.run()
        return self.counts

    def list_from(self, firsts: np.ndarray, counts: np.ndarray) -> None:
        """In place of all up to `collect`: lists the allowed edges among so many of each node's stored ones."""
        self.set(firsts=firsts)
        self.counts[:] = counts
        self.plan(Rules(), [len(counts)], np.zeros(1, np.uint64))
        self.keep_places(len(counts))
        self.run()

    def plan(self, rules: Rules, ends: Sequence[int], randoms: np.ndarray) -> None:
        """Sets `indptr`. The places up to ends[s] belong to the sample whose random state is randoms[s]."""
        assert len(ends) == len(randoms) and ends[-1] == len(self.counts)
        self._struct.rules = rules if rules.fanout >= 0 else rules._replace(replace=False, takes_last=False)
        self._held["states"] = self._struct.states = states = pointer(np.empty(ends[-1], np.uint64), "uint64_t")
        inputs = _ids(self.counts), ends, len(ends), ffi.addressof(self._struct, "rules"), pointer(randoms, "uint64_t")
        if lib.fdb_plan_draws(*inputs, _ids(self.indptr), states) or self.indptr[-1] > _MAX_DRAWS:
            raise InvalidInputError(f"a fanout of {rules.fanout} for {ends[-1]:,} nodes would draw over 2^36 edges")

    def keep_places(self, end: int) -> None:
        """Goes on with only those below `end`, and makes room for their edges."""
        if end < len(self.counts):
            assert self.places is not None
            self.nodes, self.places = (array[self.places < end] for array in (self.nodes, self.places))
            self.set(nodes=self.nodes, places=self.places)
            self._struct.count = end
        pairs = np.empty(2 * self.graph.width * int(self.indptr[end]) + 1, np.uint8)
        self._held["pairs"] = self._struct.pairs = ffi.from_buffer("uint8_t[]", pairs)

    def seed_at(self, place: int) -> int:
        return int(self._struct.states[place])

    def draw_among(self, places: np.ndarray, edges: np.ndarray, indptr: np.ndarray, takes_all: bool = False) -> None:
        """In place of the second `run`, for some of the places. With `takes_all`, the edges are drawn already."""
        assert edges.dtype == EDGE and len(indptr) == len(places) + 1 and indptr[-1] == len(edges)
        part = ffi.new("fdb_hop *", self._struct[0])
        part.places = _ids(places)
        part.count = len(places)
        if takes_all:
            part.rules = Rules()
        status = lib.fdb_draw_among(part, ffi.cast("fdb_edge *", pointer(edges)), _ids(indptr))
        if status:
            raise native_error(status, None, ())

    def forget_nodes(self) -> None:
        """Frees all that `collect` does without."""
        self._held = {name: self._held[name] for name in ("counts", "indptr", "pairs")}
        del self.nodes, self.places

    def collect(self, first: int, end: int, first_dst: int, src: np.ndarray, dst: np.ndarray, e_id: np.ndarray) -> None:
        """The outputs are as long as the `counts` of those places add up to, but `dst` may be empty."""
        outputs = _ids(src), _ids(dst) if len(dst) else ffi.NULL, _ids(e_id)
        if lib.fdb_collect(self._struct, first, end, first_dst, *outputs):
            raise self.graph.bad_edge()


class NativeRoute(NamedTuple):
    graph: NativeGraph
    hidden: Hidden
    rules: Rules
    flags: dict[str, bool]
    """Those of fdb_hop."""
    source: int
    destination: int
    fanouts: Sequence[int]
    is_summarised: bool = False


class NativeWalk:
    """fdb_walk. Node types are numbered as in `node_counts`."""

    def __init__(self, node_counts: list[int], routes: list[NativeRoute], hop_count: int, disjoint: bool) -> None:
        self.routes = routes
        self.size_count = len(node_counts) * (hop_count + 1) + len(routes) * hop_count
        self._fields = []
        for route in routes:
            like = {"graph": route.graph.struct, "rules": route.rules, **route.hidden.fields, **route.flags}
            fanouts = ffi.new("int64_t[]", route.fanouts)
            self._fields.append(
                (ffi.new("fdb_hop *", like), route.source, route.destination, fanouts, route.is_summarised)
            )
        self._arrays = ffi.new("fdb_route[]", self._fields), ffi.new("int64_t[]", node_counts)
        self.struct = ffi.new("fdb_walk *", (*self._arrays, len(routes), len(node_counts), hop_count, disjoint))


class Walking(Op):
    """One whole sample. `seeds` are by type number, and `limits` has each route's (earliest, latest, banned), any of
    which may be None. All arrays are contiguous int64."""

    KIND = lib.FDB_OP_WALK
    CTYPE = "fdb_sample *[]"

    def __init__(
        self, walk: NativeWalk, seeds: list[tuple[int, np.ndarray]], limits: list[tuple], seed: int, group_count: int
    ) -> None:
        self._walk = walk
        self._seed_arrays = seeds
        self._limit_arrays = limits  # kept alive for the native sample
        self._seeds = ffi.new("fdb_seeds[]", [(number, buffer("int64_t[]", ids), ids.size) for number, ids in seeds])
        self._limits = ffi.new("fdb_limits[]", len(limits))
        for native, (earliest, latest, banned) in zip(self._limits, limits, strict=True):
            if earliest is not None:
                native.earliest = buffer("int64_t[]", earliest)
            if latest is not None:
                native.latest = buffer("int64_t[]", latest)
            if banned is not None:
                native.banned = buffer("int64_t[]", banned)
                native.ban_count = banned.shape[1]
        self._sizes = ffi.new("int64_t[]", walk.size_count)
        fields = walk.struct, seed % 2**64, self._seeds, len(seeds), self._limits, group_count, self._sizes
        self._struct = ffi.gc(ffi.new("fdb_sample *", fields), lib.fdb_sample_free)

    def fields(self) -> Any:
        return self._struct

    def files(self) -> Sequence[CheckedFile]:
        return [file for route in self._walk.routes for file in (*route.graph.pages.files, *route.hidden.files)]

    def explain(self, status: int, fault: Any) -> None:
        if status == lib.FDB_TOO_MANY:
            raise InvalidInputError("the fanout would draw over 2^36 edges at one hop")
        if status == lib.FDB_BAD_EDGE:
            raise self._walk.routes[fault.value].graph.bad_edge()

    def is_long(self) -> bool:
        """By the most edges that it could draw."""
        reached = float(sum(ids.size for _, ids in self._seed_arrays))
        for fanouts in zip(*[route.fanouts for route in self._walk.routes], strict=True):
            reached *= _UNLIMITED_FANOUT if -1 in fanouts else max(1, sum(fanouts))
        return reached >= _LONG_NODES

    def result(self) -> tuple[np.ndarray, list[int]]:
        """Once its job has ended: fdb_sample's words and sizes. The words are then the caller's alone."""
        sample = self._struct
        # The destructor only keeps the sample, which frees them. In one written in Python, a Ctrl-C would be ignored.
        words = ffi.gc(sample.words, [sample].count)
        return np.frombuffer(ffi.buffer(words, 8 * sample.word_count), np.int64), list(self._sizes)


def order_edges(edges: np.ndarray, nodes: np.ndarray, sorts: bool, has_weights: bool) -> np.ndarray:
    """Returns the (weight, sum before) of each edge, if it has weights."""
    assert edges.dtype == EDGE and len(edges) == len(nodes)
    shares = np.empty((len(edges) * has_weights, 2))
    out = pointer(shares.reshape(-1), "double") if has_weights else ffi.NULL
    lib.fdb_order_edges(ffi.cast("fdb_edge *", pointer(edges)), pointer(nodes, "int64_t"), len(nodes), sorts, out)
    return shares


def number(known: np.ndarray, lists: Sequence[np.ndarray], room: int) -> np.ndarray:
    """Replaces each key of the int64 `lists` by its first position in `known`, to which up to `room` new ones are
    added; or else by -1. Returns the longer list."""
    if not any(map(len, lists)):
        return known
    longer = np.empty(len(known) + room + 1, np.int64)
    longer[: len(known)] = known
    native = [(pointer(keys, "int64_t"), len(keys)) for keys in lists]
    count = lib.fdb_number_keys(_ids(longer), len(known), len(longer) - 1, native, len(native))
    if count < 0:
        raise native_error(count, None, ())
    longer.resize(count, refcheck=False)
    return longer
