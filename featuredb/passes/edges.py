"""A graph's edges as a pass takes them: by destination, with their weights and self-loops, in strips."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InvalidInputError
from ..storage import levels
from ..storage.indexes import Lookup
from ..storage.records import GraphRecord, TableRecord
from ..storage.scratch import Spool

_NONE = np.empty(0, np.int64)
_DEGREE_STRIP = 1 << 18, 1 << 19  # nodes and edges
_SHRINK = 2.0**-128
"""Finite weights times this have a finite sum, however many there are."""
_DEGREE_BYTES = 40  # of a node: its sums, and what turns them into a scale


class Strip(NamedTuple):
    """Edges into the nodes from `first` up to `end`."""

    first: int
    end: int
    src: np.ndarray
    dst: np.ndarray
    weights: np.ndarray | None
    e_id: np.ndarray
    """Empty once self-loops are added."""
    goes_on: bool = False
    """Whether its last node has more edges in the next strip, which then starts with that node."""

    def part(self, first: int, end: int, which: slice) -> Strip:
        weights = None if self.weights is None else self.weights[which]
        return Strip(first, end, self.src[which], self.dst[which], weights, self.e_id[which])


def joined(strips: Sequence[Strip]) -> Strip:
    """Of strips that follow one another."""
    firsts, ends, src, dst, weights, e_id, _ = zip(*strips, strict=True)
    all_weights = None if weights[0] is None else np.concatenate(weights)
    return Strip(firsts[0], ends[-1], np.concatenate(src), np.concatenate(dst), all_weights, np.concatenate(e_id))


def _spliced(column: np.ndarray, dropped: np.ndarray, added: np.ndarray) -> np.ndarray:
    return np.concatenate([np.delete(column, dropped) if len(dropped) else column, added])


def _add_degrees(degrees: np.ndarray, nodes: np.ndarray, weights: np.ndarray | None) -> None:
    """`degrees` has two rows: the sums of the nodes' weights, and the same times `_SHRINK` for those that overflow."""
    if weights is None:
        np.add.at(degrees[0], nodes, 1.0)
        return
    with np.errstate(over="ignore", under="ignore"):
        np.add.at(degrees[0], nodes, weights)
        np.add.at(degrees[1], nodes, weights * _SHRINK)


def _scales_of(degrees: np.ndarray) -> np.ndarray:
    """One over each degree's root, which a float64 holds even where it cannot hold the degree; 0 for a degree of 0."""
    plain, shrunk = degrees
    scales = np.power(plain, -0.5, out=np.zeros(len(plain)), where=plain > 0)
    overflowed = np.isinf(plain)
    scales[overflowed] = shrunk[overflowed] ** -0.5 * _SHRINK**0.5
    return scales


@dataclass
class Inflow:
    folder: Path
    graph: GraphRecord
    num_dst: int
    loops: str = "as stored"
    """Or "added", for one more at each node; or "one", for just one, which is the last that is stored if any is."""
    loop_weight: float = 1.0
    """Of a self-loop that is not stored, if the edges have weights."""
    weights: Spool | None = None
    kept: Spool | None = None
    """For each of the graph's edges, in their order, whether it counts. None keeps all."""

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None

    def _edges(self) -> Iterator[levels.Chunk]:
        done = 0
        for chunk in levels.live_edges(self.folder, self.graph):
            count = len(chunk.dst)
            yield chunk.at(self.kept.read_into(np.empty(count, bool), done)) if self.kept else chunk
            done += count

    def _in_order(self, name: str, table: TableRecord, scratch: Path | None = None) -> Iterator[np.ndarray]:
        """The table's values for each chunk of the edges."""
        lookup = Lookup(self.folder, name, table, self.graph.num_edges, scratch)
        for chunk in self._edges():
            lookup.ask(chunk.e_id)
        return lookup.answers()

    def keep(self, masks: Sequence[tuple[str, TableRecord] | np.ndarray], scratch: Path | None = None) -> None:
        """Leaves only the edges that one of the masks allows. They are by edge id. It comes before `weigh`. `scratch`
        is for a store that may be read-only."""
        columns: list[Iterator[np.ndarray]] = []
        for mask in masks:
            if isinstance(mask, tuple):
                columns.append(self._in_order(*mask, scratch))
            else:
                columns.append(map(mask.take, (chunk.e_id for chunk in self._edges())))
        kept = Spool(scratch or self.folder)
        for flags in zip(*columns, strict=True):
            kept.append(np.any(flags, axis=0))
        self.kept = kept

    def weigh(self, name: str, table: TableRecord, may_be_negative: bool) -> None:
        """Puts the weights in the order of the edges, in scratch."""
        self.weights = Spool(self.folder)
        for number, rows in enumerate(self._in_order(name, table)):
            weights = rows.astype(np.float64)
            wrong = ~(np.isfinite(weights) & (may_be_negative | (weights >= 0)))
            if wrong.any():
                chunk = next(itertools.islice(self._edges(), number, None))
                at = wrong.argmax()
                rule = "finite" if may_be_negative else "finite, and not negative where it is divided by a degree"
                raise InvalidInputError(
                    f"row {chunk.e_id[at]} of table {name!r} is {weights[at]}, but a weight must be {rule}"
                )
            self.weights.append(weights)

    def _cut(self, most_rows: int, most_edges: int) -> Iterator[Strip]:
        end = 0
        done = 0
        for dst, src, e_id in self._edges():
            weights = self.weights.read_into(np.empty(len(dst)), 8 * done) if self.weights else None
            chunk = Strip(0, self.num_dst, src, dst, weights, e_id)
            done += len(dst)
            at = 0
            while at < len(dst):
                first = min(end, int(dst[at]))
                fitting = int(np.searchsorted(dst, first + most_rows))
                stop = min(fitting, at + most_edges)
                end = first + most_rows if stop == fitting < len(dst) else int(dst[stop - 1]) + 1
                yield chunk.part(first, end, slice(at, stop))
                at = stop
        no_weights = np.empty(0) if self.weights else None
        for first in range(end, self.num_dst, most_rows):
            yield Strip(first, min(first + most_rows, self.num_dst), _NONE, _NONE, no_weights, _NONE)

    def _bare_strips(self, most_rows: int, most_edges: int) -> Iterator[Strip]:
        for strip, following in itertools.pairwise(itertools.chain(self._cut(most_rows, most_edges), [None])):
            assert strip is not None
            yield strip._replace(goes_on=following is not None and following.first < strip.end)

    def _with_loops(self, strips: Iterator[Strip]) -> Iterator[Strip]:
        """A node's loop goes in its last strip."""
        first_weight = self.loop_weight
        for strip in strips:
            nodes = np.arange(strip.first, strip.end - strip.goes_on)
            replaced = np.flatnonzero(strip.src == strip.dst) if self.loops == "one" else _NONE
            weights = None
            if strip.weights is not None:
                loop_weights = np.full(strip.end - strip.first, self.loop_weight)
                loop_weights[0] = first_weight
                loop_weights[strip.dst[replaced] - strip.first] = strip.weights[replaced]
                first_weight = loop_weights[-1] if strip.goes_on else self.loop_weight
                weights = _spliced(strip.weights, replaced, loop_weights[: len(nodes)])
            src = _spliced(strip.src, replaced, nodes)
            dst = _spliced(strip.dst, replaced, nodes)
            yield strip._replace(src=src, dst=dst, weights=weights, e_id=_NONE)

    def strips(self, most_rows: int, most_edges: int) -> Iterator[Strip]:
        """They cover every node. Self-loops come on top of `most_edges`."""
        strips = self._bare_strips(most_rows, most_edges)
        return strips if self.loops == "as stored" else self._with_loops(strips)

    def in_scales(self) -> Spool:
        """For each destination, as float64: one over the root of its in-degree, or 0 where that is 0."""
        scales = Spool(self.folder)
        carried = np.zeros(2)
        for strip in self.strips(*_DEGREE_STRIP):
            degrees = np.zeros((2, strip.end - strip.first))
            degrees[:, 0] = carried
            _add_degrees(degrees, strip.dst - strip.first, strip.weights)
            carried = degrees[:, -1] if strip.goes_on else np.zeros(2)
            scales.append(_scales_of(degrees[:, : degrees.shape[1] - strip.goes_on]))
        return scales

    def out_scales(self, count: int, memory_bytes: int) -> Spool:
        """The same for each of `count` sources, by its out-degree."""
        scales = Spool(self.folder)
        node_bytes = _DEGREE_BYTES if self.is_weighted else _DEGREE_BYTES // 2  # untouched zeros take no memory
        step = max(memory_bytes // node_bytes, 1)
        for first in range(0, count, step):
            degrees = np.zeros((2, min(step, count - first)))
            for strip in self.strips(*_DEGREE_STRIP):
                nodes = strip.src - first
                inside = slice(None) if step >= count else nodes.view(np.uint64) < degrees.shape[1]
                _add_degrees(degrees, nodes[inside], None if strip.weights is None else strip.weights[inside])
            scales.append(_scales_of(degrees))
        return scales
