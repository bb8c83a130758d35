"""The sampler's native side. csrc/fdb.h has the contracts."""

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
from .native import PAGE_BYTES, ffi, lib, page_ceil, pointer
from .ops import Op
from .readers import Backend
from .source import Pieces, Source

MAX_LEVELS: int = lib.FDB_MAX_LEVELS
EDGE = np.dtype([("src", np.int64), ("e_id", np.int64), ("time", np.int64), ("weight", np.float64)])
POOL_BYTES = 16 << 20
_THREADS = 2  # from disk: one draws while the other waits
_THREADED_NODES = 1 << 10
_MAX_DRAWS = 1 << 36
_LONG_NODES = 1 << 20


def _ids(array: np.ndarray) -> Any:
    return ffi.from_buffer("int64_t[]", array)


class LevelFiles(NamedTuple):
    shift: int
    bucket_count: int
    edge_count: int
    offsets: CheckedFile
    nodes: CheckedFile | None
    edges: CheckedFile
    times: CheckedFile | None = None
    weights: CheckedFile | None = None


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
    ) -> None:
        self.label, self.width, self.backend, self.edges_path = label, width, backend, levels[0].edges.path
        self.span_bytes = 16 * (len(levels) + len(removed) - 1)
        """What a draw holds for each node, so that it looks it up in the later levels only once."""
        files = [file for level in (*levels, *removed) for file in level[3:] if isinstance(file, CheckedFile)]
        sizes = [page_ceil(file.nbytes) // PAGE_BYTES for file in files]
        pieces = [Pieces(file, [size], [0]) for file, size in zip(files, sizes, strict=True)]
        self.pages = Source(label, PAGE_BYTES, sum(sizes), pieces)
        self.pages.set_gap(gap_bytes)
        columns: dict[Any, tuple] = {file: (file.struct, sum(sizes[:at])) for at, file in enumerate(files)}
        columns[None] = ffi.NULL, 0
        self._levels = ffi.new(
            "fdb_level[]", [(*level[:3], *(columns[file] for file in level[3:])) for level in (*levels, *removed)]
        )
        fields = (
            self._levels,
            len(levels),
            len(removed),
            width,
            *counts,
            self.pages.struct,
            POOL_BYTES // PAGE_BYTES // _THREADS,
        )
        self.struct = ffi.new("fdb_graph *", fields)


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

    KIND, CTYPE = lib.FDB_OP_HOP, "fdb_hop[]"

    def __init__(self, graph: NativeGraph, nodes: np.ndarray, places: np.ndarray | None = None) -> None:
        self.graph, self.nodes, self.places = graph, nodes, places
        self.counts, self.indptr = np.empty(len(nodes), np.int64), np.empty(len(nodes) + 1, np.int64)
        self._struct, self._held = ffi.new("fdb_hop *", {"graph": graph.struct, "count": len(nodes)}), dict[str, Any]()
        self.set(nodes=nodes, places=places, counts=self.counts, indptr=self.indptr)

    def set(self, **arrays: np.ndarray | None) -> None:
        """Fields of fdb_hop that are arrays of int64."""
        for name, array in arrays.items():
            assert array is None or array.dtype == np.int64
            self._held[name] = held = ffi.NULL if array is None else _ids(array)
            setattr(self._struct, name, held)
        if (excluded := arrays.get("excluded")) is not None:
            self._struct.excluded_count = len(excluded)

    def fields(self) -> Any:
        return self._struct[0]

    def files(self) -> Sequence[CheckedFile]:
        return self.graph.pages.files

    def is_long(self) -> bool:
        return self._struct.count >= (_LONG_NODES if self.graph.pages.is_mapped else _THREADED_NODES)

    def _part(self, number: int) -> Hop:
        part, count = copy.copy(self), self._struct.count
        first, end = number * count // _THREADS, (number + 1) * count // _THREADS
        part._struct = own = ffi.new("fdb_hop *", self._struct[0])
        own.nodes, own.places, own.count = own.nodes + first, own.places + first, end - first
        return part

    def run(self) -> None:
        if self.graph.pages.is_mapped or self.places is None or self._struct.count < _THREADED_NODES:
            return Job([self]).run(self.graph.backend)
        jobs = [Job([self._part(number)]) for number in range(_THREADS)]
        with contextlib.closing(Pipeline(self.graph.backend, _THREADS)) as pipeline:
            for job in jobs:
                pipeline.push(job)
            for job in jobs:
                pipeline.wait(job)
                job.check()

    def keep_spans(self) -> None:
        """Before `count`, if a draw follows."""
        if self.graph.span_bytes:
            self.set(spans=np.empty(len(self.nodes) * self.graph.span_bytes // 8, np.int64))

    def count(self, without: np.ndarray | None = None) -> np.ndarray:
        """The degrees, in `counts`. With edges to leave out, it and the draw read whole neighbourhoods."""
        if without is not None and len(without):
            self.set(excluded=without)
            self._struct.reads_all = True
        self.run()
        return self.counts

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

    def draw_among(self, places: np.ndarray, edges: np.ndarray, indptr: np.ndarray) -> None:
        """In place of the second `run`, for some of the places."""
        assert edges.dtype == EDGE and len(indptr) == len(places) + 1 and indptr[-1] == len(edges)
        part = ffi.new("fdb_hop *", self._struct[0])
        part.places, part.count = _ids(places), len(places)
        if status := lib.fdb_draw_among(part, ffi.cast("fdb_edge *", pointer(edges)), _ids(indptr)):
            raise native_error(status, None, ())

    def forget_nodes(self) -> None:
        """Frees all that `collect` does without."""
        self._held = {name: self._held[name] for name in ("counts", "indptr", "pairs")}
        del self.nodes, self.places

    def collect(self, first: int, end: int, first_dst: int, src: np.ndarray, dst: np.ndarray, e_id: np.ndarray) -> None:
        """The outputs are as long as the `counts` of those places add up to, but `dst` may be empty."""
        outputs = _ids(src), _ids(dst) if len(dst) else ffi.NULL, _ids(e_id)
        if lib.fdb_collect(self._struct, first, end, first_dst, *outputs):
            path = str(self.graph.edges_path)
            raise CorruptionError(f"{self.graph.label} holds an edge that cannot exist, in or beside {path}", path)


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
    if (count := lib.fdb_number_keys(_ids(longer), len(known), len(longer) - 1, native, len(native))) < 0:
        raise native_error(count, None, ())
    longer.resize(count, refcheck=False)
    return longer
