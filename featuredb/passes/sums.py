"""One pass: a block of destinations stays in memory while the table goes by, a slice at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..io.buffers import aligned_bytes
from ..io.jobs import Job, Pipeline
from ..io.native import PAGE_BYTES
from ..io.passes import MAX_BITS, AddSlice, LoadSlice, NativePass, Slice, StripParts
from ..io.threads import Threads, in_parallel, made_ahead
from ..storage.rows import Rows
from ..storage.scratch import Spool
from .edges import Inflow, Strip

_DEGREE_POWERS = {"sum": 0.0, "mean": 1.0, "sym": 0.5}
"""Of the destination's degree, which a norm divides by."""
NORMS = tuple(_DEGREE_POWERS)
LEAST_BYTES = 16 << 20
"""A block may take this much, whatever the budget."""
SLICE_BYTES = 8 << 20
_SLICES = 3  # one is added while the others are read
_STRIP_BYTES = 4 << 20
_STRIPS = 32  # in a block, at least, since threads share a block by its strips
_STRIP_BYTES_PER_EDGE = 16  # while it is cut: its two ends
_HELD_BYTES_PER_NODE = 24  # beside its sums
_HELD_BYTES_PER_EDGE = 12  # its link and its weight
_LINE_BYTES = 64
_DEALT_AT_ONCE = 3  # strips; more would only wait for the thread that reads their edges


@dataclass(frozen=True)
class Attention:
    """GAT's. The table is float32: each head's values, and then each head's score as a source."""

    heads: int
    slope: float
    own_scores: Callable[[int, int], np.ndarray]
    """Those of a range of nodes, as destinations."""


@dataclass
class _Held:
    goes_on: bool
    sums: np.ndarray
    counts: np.ndarray
    bounds: np.ndarray
    native: Any


class _SliceJobs(NamedTuple):
    room: Slice
    load: Job
    add: Job


class _PartialNode(NamedTuple):
    """A hub's figures so far, in float64."""

    sums: np.ndarray
    edge_count: float


def dtype_of_sums(dtype: np.dtype) -> np.dtype:
    """The narrower float that holds every value of `dtype`, as far as one does."""
    return np.dtype(np.float32 if dtype.itemsize < 4 or dtype == np.float32 else np.float64)


class Pass:
    """Iterating gives each node's row of the result, in order, in matrices that the next step may reuse.

    With `is_averaged`, a node's row is then divided by the number of its edges, whatever they weigh.
    """

    def __init__(
        self,
        rows: Rows,
        edges: Inflow,
        norm: str | Attention,
        memory_bytes: int,
        is_averaged: bool = False,
        threads: Threads | None = None,
    ) -> None:
        record = rows.record
        self._rows = rows
        self._edges = edges
        self._threads = threads or Threads()
        self._attention = norm if isinstance(norm, Attention) else None
        self._dtype = dtype_of_sums(record.numpy_dtype)
        columns = math.prod(record.row_shape)
        heads, slope = (norm.heads, norm.slope) if isinstance(norm, Attention) else (0, 0.0)
        self._values = columns - heads
        self._width = columns + 2 * heads
        sum_bytes = self._width * self._dtype.itemsize
        checksum_bytes = record.stored_bytes * 8 // PAGE_BYTES
        self._memory_bytes = max(memory_bytes - checksum_bytes, memory_bytes // 2, LEAST_BYTES)
        strip_bytes = min(_STRIP_BYTES, self._memory_bytes // _STRIPS)
        self._strip_rows = min(max(1, strip_bytes // sum_bytes), 1 << MAX_BITS)
        self._strip_edges = max(1, strip_bytes // _STRIP_BYTES_PER_EDGE)
        self._slice_row_bytes = record.sent_row_bytes  # only a row of fixed width is decoded as it is added
        bits = min(max(1, SLICE_BYTES // self._slice_row_bytes).bit_length() - 1, MAX_BITS)
        self._native = NativePass(rows.source, rows.decoder, record.numpy_dtype, columns, bits, sum_bytes, heads, slope)
        # Weights are divided by the degrees edge by edge, since their plain sum may have any magnitude. Without
        # weights a degree is a count, and dividing the finished sum by it is cheaper.
        power = 0.0 if isinstance(norm, Attention) else _DEGREE_POWERS[norm]
        self._count_power = (0.0 if edges.is_weighted else power) + is_averaged
        self._dst_scales = edges.in_scales() if edges.is_weighted and power else None
        self._src_scales: Spool | None = None
        if norm == "sym" and edges.graph.bipartite:
            self._src_scales = edges.out_scales(record.rows, self._memory_bytes)
        elif norm == "sym":
            self._src_scales = self._dst_scales or edges.in_scales()
        self._carried: _PartialNode | None = None

    def _sizes(self, strip: Strip) -> list[int]:
        """The bytes of its `StripParts`."""
        rows = strip.end - strip.first
        edges = len(strip.src)
        sizes = rows * self._width * self._dtype.itemsize, 8 * rows, 4 * self._native.slice_count + 4, 4 * edges
        return [*sizes, 8 * edges * self._edges.is_weighted, 8 * rows * (self._dst_scales is not None)]

    def _hold(self, strip: Strip, parts: StripParts) -> _Held:
        for part in (parts.sums, parts.counts, parts.bounds):
            part[:] = 0
        sums = parts.sums.view(self._dtype).reshape(-1, self._width)
        attention = self._attention
        if attention:
            sums[:, -2 * attention.heads : -attention.heads] = -np.inf
            sums[:, -attention.heads :] = attention.own_scores(strip.first, strip.end)
        if self._dst_scales:
            self._dst_scales.read_into(parts.scales, 8 * strip.first)
        native = self._native.deal(parts, strip.first, strip.src, strip.dst, strip.weights)
        return _Held(strip.goes_on, sums, parts.counts.view(np.float64), parts.bounds.view(np.uint32), native)

    def _blocks(self) -> Iterator[list[_Held]]:
        node_bytes = self._width * self._dtype.itemsize + _HELD_BYTES_PER_NODE
        whole_bytes = self._edges.num_dst * node_bytes + _HELD_BYTES_PER_EDGE * self._edges.graph.num_edges
        arena = aligned_bytes(min(self._memory_bytes, 2 * whole_bytes + PAGE_BYTES))
        strips = self._edges.strips(self._strip_rows, self._strip_edges)
        strip = next(strips, None)

        def placed() -> Iterator[tuple[Strip, StripParts]]:
            """The next strips that fit the arena, each with its parts of that."""
            nonlocal arena, strip
            used = 0
            while strip is not None:
                sizes = self._sizes(strip)
                starts = np.cumsum([0, *(-(-size // _LINE_BYTES) * _LINE_BYTES for size in sizes)]).tolist()
                if used and used + starts[-1] > len(arena):
                    return
                if starts[-1] > len(arena):  # one row is wider than the budget
                    arena = aligned_bytes(starts[-1])
                yield strip, StripParts(*(arena[used + at :][:size] for at, size in zip(starts, sizes, strict=False)))
                used += starts[-1]
                strip = next(strips, None)

        while strip is not None:
            count = _DEALT_AT_ONCE if self._threads.count > 1 else 1
            yield list(in_parallel(lambda pair: self._hold(*pair), placed(), count))

    def _scan(self, block: list[_Held], pipeline: Pipeline, turns: list[_SliceJobs]) -> None:
        """A slice is loaded as soon as there is room for it, and added after the one before."""
        self._native.set_strips([held.native for held in block])
        wanted = np.flatnonzero(np.diff(sum(held.bounds.astype(np.int64) for held in block))).tolist()
        for step in range(len(wanted) + len(turns)):
            room, load, add = turns[step % len(turns)]
            for job in (load, add) if step >= len(turns) else ():
                pipeline.wait(job)
                job.check()
            if step < len(wanted):
                room.struct.number = wanted[step]
                if self._src_scales:
                    offset = wanted[step] * room.scales.nbytes
                    self._src_scales.read_into(room.scales[: (self._src_scales.nbytes - offset) // 8], offset)
                pipeline.push(load)
                pipeline.push(add, after=load.struct.number)

    def _joined(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """One node's sums from two strips, in float64."""
        if self._attention is None:
            return earlier + later
        heads = self._attention.heads
        both = np.stack([earlier, later])
        peaks = both[:, -2 * heads : -heads]
        peak = peaks.max(axis=0)
        shares = np.where(peaks == peak, 1.0, np.exp(peaks - peak))  # both are -inf if neither strip kept an edge
        scales = np.concatenate([np.repeat(shares, self._values // heads, axis=1), shares], axis=1)
        return np.concatenate([(both[:, : -2 * heads] * scales).sum(axis=0), peak, later[-heads:]])

    def _whole_nodes(self, held: _Held) -> tuple[np.ndarray, np.ndarray]:
        """The sums and counts of the nodes that end in this strip. Strips must come in order."""
        sums = held.sums
        counts = held.counts
        first = held.sums[0].astype(np.float64)
        if self._carried:
            sums[0] = first = self._joined(self._carried.sums, first)
            counts[0] += self._carried.edge_count
        self._carried = None
        if held.goes_on:
            self._carried = _PartialNode(first if len(sums) == 1 else sums[-1].astype(np.float64), counts[-1])
            return sums[:-1], counts[:-1]
        return sums, counts

    def _divided(self, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if self._attention:
            heads = self._attention.heads
            width = self._values // heads
            weights = sums[:, self._values :][:, :heads, None]
            values = sums[:, : self._values].reshape(len(sums), heads, width) / np.where(weights == 0, 1, weights)
            return values.reshape(len(sums), self._values)
        if self._count_power:
            np.power(counts, -self._count_power, out=counts, where=counts > 0)
            sums *= counts.astype(self._dtype)[:, None]
        return sums

    def _result(self, held: _Held) -> np.ndarray:
        with np.errstate(all="ignore"):  # NaN and infinities spread, as in any sum
            return self._divided(*self._whole_nodes(held))

    def __iter__(self) -> Iterator[np.ndarray]:
        slices = [Slice(self._native, self._slice_row_bytes, self._src_scales is not None) for _ in range(_SLICES)]
        turns = [_SliceJobs(room, Job([LoadSlice(room)]), Job([AddSlice(room)])) for room in slices]
        with contextlib.closing(Pipeline(self._rows.backend, self._threads.readers, self._threads)) as pipeline:
            for block in self._blocks():
                self._scan(block, pipeline, turns)
                results = (self._result(held) for held in block)
                yield from filter(len, made_ahead(results) if self._threads.count > 1 else results)
