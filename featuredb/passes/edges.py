"""A graph's edges as a pass takes them: by destination, with their weights and self-loops, in strips."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InvalidInputError
from ..storage import levels
from ..storage.indexes import Lookup
from ..storage.records import GraphRecord, TableRecord
from ..storage.scratch import Spool

_NONE = np.empty(0, np.int64)


class Strip(NamedTuple):
    """Edges into the nodes from `first` up to `end`."""

    first: int
    end: int
    src: np.ndarray
    dst: np.ndarray
    weights: np.ndarray | None
    goes_on: bool = False
    """Whether its last node has more edges in the next strip, which then starts with that node."""


class Inflow:
    """`loops` is "as stored"; "added", for one more at each node; or "one", for just one. Those weigh 1."""

    def __init__(self, folder: Path, graph: GraphRecord, num_dst: int, loops: str = "as stored") -> None:
        self.graph, self.num_dst, self._folder, self._loops = graph, num_dst, folder, loops
        self._weights: Spool | None = None

    @property
    def is_weighted(self) -> bool:
        return self._weights is not None

    def weigh(self, name: str, table: TableRecord, may_be_negative: bool) -> None:
        """Puts the weights in the order of the edges, in scratch."""
        lookup, self._weights = Lookup(self._folder, name, table, self.graph.num_edges), Spool(self._folder)
        for chunk in levels.live_edges(self._folder, self.graph):
            lookup.ask(chunk.e_id)
        for number, rows in enumerate(lookup.answers()):
            weights = rows.astype(np.float64)
            if (wrong := ~(np.isfinite(weights) & (may_be_negative | (weights >= 0)))).any():
                chunk, at = (
                    next(itertools.islice(levels.live_edges(self._folder, self.graph), number, None)),
                    wrong.argmax(),
                )
                rule = "finite" if may_be_negative else 'finite, and not negative unless norm is "sum"'
                raise InvalidInputError(
                    f"row {chunk.e_id[at]} of table {name!r} is {weights[at]}, but a weight must be {rule}"
                )
            self._weights.append(weights)

    def _chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        done = 0
        for dst, src, _ in levels.live_edges(self._folder, self.graph):
            weights = self._weights.read_into(np.empty(len(dst)), 8 * done) if self._weights else None
            done += len(dst)
            if self._loops == "one" and not (kept := src != dst).all():
                src, dst, weights = src[kept], dst[kept], None if weights is None else weights[kept]
            yield src, dst, weights

    def _cut(self, most_rows: int, most_edges: int) -> Iterator[Strip]:
        end = 0
        for src, dst, weights in self._chunks():
            at = 0
            while at < len(dst):
                first = min(end, int(dst[at]))
                fitting = int(np.searchsorted(dst, first + most_rows))
                stop = min(fitting, at + most_edges)
                end = first + most_rows if stop == fitting < len(dst) else int(dst[stop - 1]) + 1
                yield Strip(first, end, src[at:stop], dst[at:stop], None if weights is None else weights[at:stop])
                at = stop
        for first in range(end, self.num_dst, most_rows):
            yield Strip(
                first, min(first + most_rows, self.num_dst), _NONE, _NONE, np.empty(0) if self._weights else None
            )

    def strips(self, most_rows: int, most_edges: int) -> Iterator[Strip]:
        """They cover every node. Self-loops come on top of `most_edges`."""
        for strip, following in itertools.pairwise(itertools.chain(self._cut(most_rows, most_edges), [None])):
            assert strip is not None
            strip = strip._replace(goes_on=following is not None and following.first < strip.end)
            if self._loops != "as stored":
                nodes = np.arange(strip.first, strip.end - strip.goes_on)
                weights = None if strip.weights is None else np.concatenate([strip.weights, np.ones(len(nodes))])
                strip = strip._replace(
                    src=np.concatenate([strip.src, nodes]), dst=np.concatenate([strip.dst, nodes]), weights=weights
                )
            yield strip

    def source_scales(self, count: int, memory_bytes: int) -> Spool:
        """For each of `count` sources, as float64: one over the root of its in-degree, or in a bipartite graph of its
        out-degree; 0 where that is 0."""
        scales, step = Spool(self._folder), max(memory_bytes // 16, 1)
        for first in range(0, count, step):
            degrees = np.zeros(min(step, count - first))
            for strip in self.strips(1 << 18, 1 << 19):
                nodes = (strip.src if self.graph.bipartite else strip.dst) - first
                inside = slice(None) if step >= count else nodes.view(np.uint64) < len(degrees)
                np.add.at(degrees, nodes[inside], 1.0 if strip.weights is None else strip.weights[inside])
            scales.append(np.power(degrees, -0.5, out=degrees, where=degrees > 0))
        return scales
