"""Guessing which rows a stream will ask for most: from the caller's list, a graph's degrees, or its requests."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import as_flat_ids, slices_of
from ..io.backend import choose_backend
from ..io.buffers import aligned_bytes
from ..io.jobs import Job, Pipeline
from ..io.lanes import HotIndex, count_rows
from ..io.native import PAGE_BYTES
from ..io.ops import Read
from ..io.stats import Counters
from ..storage.blobs import open_blob
from ..storage.meanings import NODE, UNKNOWN
from ..storage.records import Blob, GraphRecord
from ..storage.state import State
from .options import ID_STEP

_SAMPLE_IDS = 1 << 16
_DEGREES = 1 << 16  # the values of a degree, which is uint16
_COUNTS = 256  # the values of a count of requests, which is uint8
_CURVE_POINTS = 64  # of a list that the caller gives
_HEAD_STARTS = (0, 1, 2, 4, 8)  # in requests, for the rows that are hot already
_SCAN_BYTES = 4 << 20


@dataclass(frozen=True)
class Curve:
    """With the first rows[i] of a ranking hot, hits[i] of the requests are served from them."""

    rows: np.ndarray
    hits: np.ndarray

    def __call__(self, rows: float) -> float:
        return float(np.interp(rows, self.rows, self.hits))


@dataclass(frozen=True)
class Ranking:
    source: str
    curve: Curve
    first: Callable[[int], Iterable[np.ndarray]]
    """Chunks of ids whose first so many distinct ones are the hottest."""


def _in_order(rows: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + ID_STEP, rows)) for start in range(0, rows, ID_STEP))


def _curve(sizes: np.ndarray, requests: np.ndarray, rows: int) -> Curve:
    """From the rows and the requests of each group, hottest first. The last group is all other rows."""
    ends = np.minimum(np.cumsum(sizes), rows)
    ends[-1] = rows
    return Curve(np.r_[0, ends], np.r_[0, np.cumsum(requests) / max(requests.sum(), 1)])


def flat(count: int, hits: float, rows: int) -> Curve:
    """Where all that is known is what the first `count` rows serve together."""
    return Curve(np.array([0, count, rows]), np.array([0, hits, 1]))


def sample_of(asked: np.ndarray) -> np.ndarray:
    return asked[:: len(asked) // _SAMPLE_IDS + 1]


def in_order(rows: int) -> Ranking:
    return Ranking("row order", _curve(np.array([rows]), np.ones(1), rows), lambda count: _in_order(rows))


def listed(hot: np.ndarray, rows: int, asked: np.ndarray, most: int) -> Ranking:
    """`asked` is the ids of the first batches. No more than `most` rows can be hot."""
    wanted, repeats = np.unique(sample_of(asked), return_counts=True)
    sizes = []
    requests = []
    for part in slices_of(hot[:most], min(ID_STEP, min(len(hot), most) // _CURVE_POINTS + 1)):
        ids = np.sort(as_flat_ids(part))
        found = np.flatnonzero(ids[np.minimum(np.searchsorted(ids, wanted), len(ids) - 1)] == wanted)
        sizes.append(len(ids))
        requests.append(repeats[found].sum())
        repeats[found] = 0
    curve = _curve(np.array([*sizes, 0]), np.array([*requests, repeats.sum()]), rows)
    return Ranking(
        "hot=", curve, lambda count: itertools.chain(map(as_flat_ids, slices_of(hot, ID_STEP)), _in_order(rows))
    )


def by_requests(rows: int, asked: np.ndarray, is_all: bool) -> Ranking:
    """Unless these are all the requests, each is judged by the others alone: a row is no hit for being seen once."""
    ids, counts = np.unique(asked, return_counts=True)
    sizes = np.bincount(counts, minlength=2)
    requests = np.bincount(counts, counts, 2)
    curve = _curve(sizes[::-1], (requests if is_all else np.r_[requests[1:], 0])[::-1], rows)
    hottest = ids[np.argsort(-counts, kind="stable")]
    return Ranking("the first batches", curve, lambda count: itertools.chain([hottest], _in_order(rows)))


def graphs_from(table: str, state: State) -> dict[str, GraphRecord]:
    """Those whose sources may be the table's rows. A wrong choice costs only speed, so what is unknown counts as
    untyped nodes."""
    rows = state.tables[table].rows
    meaning = state.tables[table].meaning
    if meaning.per not in (NODE, UNKNOWN):
        return {}
    graphs = state.graphs.items()
    return {name: g for name, g in graphs if (g.meaning.ends or [""])[0] == meaning.owner and g.num_src <= rows}


def _count_sources(folder: Path, edges: Blob, width: int, counts: np.ndarray, io: str, reads: Counters) -> None:
    """Of one level's edges. Each part is counted while the next is read."""
    file = open_blob(folder, edges)
    nbytes = edges.nbytes
    pipeline = Pipeline(choose_backend(io, [file], may_map=False))
    buffers = [aligned_bytes(min(nbytes, _SCAN_BYTES)) for _ in range(2)]
    sources = None
    with contextlib.closing(pipeline):
        for offset in range(0, nbytes + _SCAN_BYTES, _SCAN_BYTES):
            part = buffers[offset // _SCAN_BYTES % 2][: max(nbytes - offset, 0)]
            job = Job([Read(file, min(offset, nbytes), part)])
            pipeline.push(job)
            if sources is not None and not count_rows(sources, counts):
                raise file.damage((offset - _SCAN_BYTES) // PAGE_BYTES, "or one soon after holds a node out of range")
            pipeline.wait(job)
            job.count(reads)
            job.check()
            sources = part.view(f"u{width}")[::2]


def out_degrees(folder: Path, graphs: Collection[GraphRecord], io: str, counters: Counters) -> np.ndarray:
    """As uint16, which stops at its limit. A sampler follows edges backwards, so it finds a node as their source."""
    reads = Counters()
    counts = aligned_bytes(2 * max(graph.num_src for graph in graphs)).view(np.uint16)
    for graph in graphs:
        for level in graph.levels:
            _count_sources(folder, level.edges, graph.width, counts[: graph.num_src], io, reads)
    counters.add(warmup_bytes=reads.read().get("bytes_read", 0))
    return counts


def _by_score(
    source: str, sizes: np.ndarray, asked_scores: np.ndarray, scores_from: Callable[[int], np.ndarray], rows: int
) -> Ranking:
    """Higher scores first. `sizes` counts each score's rows, and `scores_from` gives those of up to ID_STEP rows."""
    requests = np.bincount(asked_scores, minlength=len(sizes))[::-1]
    sizes = sizes[::-1]
    occurs = (sizes > 0) | (requests > 0)
    occurs[-1] = True

    def first(count: int) -> Iterator[np.ndarray]:
        least = len(sizes) - 1 - min(int(np.searchsorted(np.cumsum(sizes), count)), len(sizes) - 1)
        for compare in (np.greater, np.equal):
            for start in range(0, rows, ID_STEP):
                yield start + np.flatnonzero(compare(scores_from(start), least))
        yield from _in_order(rows)

    return Ranking(source, _curve(sizes[occurs], requests[occurs], rows), first)


def by_degree(degrees: np.ndarray, rows: int, asked: np.ndarray) -> Ranking:
    sizes = np.zeros(_DEGREES, np.int64)
    for part in slices_of(degrees, ID_STEP):
        sizes += np.bincount(part, minlength=_DEGREES)
    asked = sample_of(asked)
    scores = np.zeros(len(asked), np.int64)
    scores[asked < len(degrees)] = degrees[asked[asked < len(degrees)]]
    return _by_score("degree", sizes, scores, lambda start: degrees[start : start + ID_STEP], rows)


def by_counts(counts: np.ndarray, held: HotIndex, asked: np.ndarray, size: int) -> Ranking:
    """By uint8 counts of requests, among which `asked` are not. Earlier rankings are remembered only by which rows are
    `held`, so those get the head start with which `size` rows serve `asked` best."""

    def classes_from(start: int) -> np.ndarray:
        part = counts[start : start + ID_STEP]
        return held.holds_range(start, len(part)) * np.uint16(_COUNTS) + part

    class_sizes = np.zeros(2 * _COUNTS, np.int64)
    for start in range(0, len(counts), ID_STEP):
        class_sizes += np.bincount(classes_from(start), minlength=2 * _COUNTS)
    asked = sample_of(asked)
    asked_classes = held.holds(asked) * _COUNTS + counts[asked]

    def with_head_start(requests: int) -> Ranking:
        scores = np.r_[2 * np.arange(_COUNTS), 2 * (np.arange(_COUNTS) + requests) + 1].astype(np.uint16)
        sizes = np.bincount(scores, class_sizes).astype(np.int64)
        return _by_score("requests", sizes, scores[asked_classes], lambda at: scores[classes_from(at)], len(counts))

    return max(map(with_head_start, _HEAD_STARTS), key=lambda ranking: ranking.curve(size))


def as_held(held: HotIndex, rows: int, curve: Curve, source: str) -> Ranking:
    """The rows that are hot now, tier by tier."""

    def first(count: int) -> Iterator[np.ndarray]:
        slot = 0
        while slot < held.count:
            ids = held.rows_at(slot, min(slot + ID_STEP, held.count))
            slot += len(ids)
            yield ids
        yield from _in_order(rows)

    return Ranking(source, curve, first)
