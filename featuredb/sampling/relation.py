"""One hop along one type of edge, for the nodes of one sample or of many."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import stable_order
from ..io.sampling import EDGE, Hop, Rules
from ..storage import indexes, values
from ..storage.adjacency import Adjacency
from .columns import Column
from .timing import Timing

_CANDIDATES = 1 << 17
"""About how many edges of whole neighbourhoods are held at once, or one node's if it has more."""
CANDIDATE_BYTES = 96 * _CANDIDATES
_NODE_BYTES, _LIMIT_BYTES, _BAN_BYTES = 48, 32, 32  # at the peak, with what sorts and joins them
NO_IDS = np.empty(0, np.int64)


class Frontier(NamedTuple):
    """The nodes of one sample that draw next."""

    nodes: np.ndarray
    times: np.ndarray | None = None
    """Those of each one's seed."""
    banned: np.ndarray | None = None
    """(2, n): sources and destinations between which no edge is drawn, ascending by destination and then by source."""


class Allowance:
    """The bytes that samples hold between them. The last ones leave when it is used up; the first never does."""

    def __init__(self, nbytes: float, count: int) -> None:
        self._nbytes, self.used = nbytes, np.zeros(count, np.int64)

    def take(self, nbytes: Any) -> int:
        """Charges each sample, and returns how many are left. What those that leave were charged before stays taken."""
        used = self.used + np.asarray(nbytes)[: len(self.used)]
        totals = np.cumsum(used) + (self.used.sum() - np.cumsum(self.used))
        count = max(1, int(np.searchsorted(totals, self._nbytes, "right")))
        self._nbytes, self.used = self._nbytes - int(self.used[count:].sum()), used[:count]
        return count


class DrawnEdges(NamedTuple):
    src: np.ndarray
    dst: np.ndarray
    """A position among the nodes that drew."""
    e_id: np.ndarray


class Drawn:
    """What each sample drew, still narrow."""

    def __init__(self, hop: Hop, ends: Sequence[int]) -> None:
        self._hop, self._bounds = hop, [0, *ends]

    def counts(self, sample: int) -> np.ndarray:
        return self._hop.counts[self._bounds[sample] : self._bounds[sample + 1]]

    def write(self, sample: int, first_dst: int, out: DrawnEdges) -> None:
        self._hop.collect(self._bounds[sample], self._bounds[sample + 1], first_dst, *out)

    def edges(self, with_dst: bool = True) -> DrawnEdges:
        """Those of the first sample."""
        count = int(self.counts(0).sum())
        self.write(0, 0, out := DrawnEdges(*(np.empty(size, np.int64) for size in (count, count * with_dst, count))))
        return out


def _all(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _bans(frontiers: Sequence[Frontier]) -> dict[str, np.ndarray]:
    if all(frontier.banned is None for frontier in frontiers):
        return {}
    bans, banned, first = [], [], 0
    for nodes, _, pairs in frontiers:
        src, dst = (NO_IDS, NO_IDS) if pairs is None else pairs
        bans.append(first + np.stack([np.searchsorted(dst, nodes), np.searchsorted(dst, nodes, "right")], 1))
        banned.append(src)
        first += len(src)
    return {"bans": np.concatenate(bans), "banned": np.concatenate(banned)}


class Relation:
    """`excluded` is edge ids, ascending."""

    def __init__(
        self,
        adjacency: Adjacency,
        weight: Column | None = None,
        timing: Timing | None = None,
        excluded: np.ndarray | None = None,
    ) -> None:
        self.adjacency, self.timing, self._weight, self._excluded = adjacency, timing, weight, excluded
        keys = timing.keys if timing else (), weight.key if weight else None
        self.lacks_index = any(keys) and not indexes.serves(adjacency.record, *keys)
        is_indexed = any(keys) and not self.lacks_index
        self._graph = adjacency.indexed(bool(timing), bool(weight)) if is_indexed else adjacency.plain

    def draw(
        self,
        frontiers: Sequence[Frontier],
        fanout: int,
        randoms: np.ndarray,
        replace: bool = False,
        allowance: Allowance | None = None,
    ) -> Drawn:
        """For as many of the samples as the allowance keeps. Each one's random state moves on."""
        timing = self.timing
        if allowance:
            node_bytes = _NODE_BYTES + _LIMIT_BYTES * bool(timing) + self._graph.span_bytes
            sizes = [len(own.nodes) * (node_bytes + _BAN_BYTES * (own.banned is not None)) for own in frontiers]
            frontiers = frontiers[: allowance.take(sizes)]
        ends, nodes = [*itertools.accumulate(len(own.nodes) for own in frontiers)], _all([own[0] for own in frontiers])
        places = None
        if len(frontiers) > 1 or self.lacks_index or not self.adjacency.is_mapped:
            nodes = nodes[places := stable_order(nodes)]
        hop = Hop(self._graph, nodes, places)
        hop.keep_spans()
        is_plain = fanout > 0 and not (replace or self._weight or timing)
        degrees = hop.count()[places] if self.lacks_index else hop.count(self._excluded if is_plain else None)
        rules = Rules(fanout, replace, bool(self._weight), bool(timing), bool(timing and timing.takes_last))
        hop.plan(rules, ends, randoms[: len(ends)])
        kept = allowance.take(np.diff(hop.indptr[[0, *ends]]) * 2 * self._graph.width) if allowance else len(ends)
        if self.lacks_index and places is not None:
            degrees = degrees[places < ends[kept - 1]]
        hop.keep_places(ends[kept - 1])
        limits, bans = self._limits(frontiers), _bans(frontiers)
        if self.lacks_index:
            self._draw_unindexed(hop, degrees, limits, bans)
        else:
            hop.set(excluded=self._excluded, **limits, **bans)
            hop.run()
        hop.forget_nodes()
        return Drawn(hop, ends[:kept])

    def _limits(self, frontiers: Sequence[Frontier]) -> dict[str, np.ndarray]:
        """As an index orders times."""
        if not (timing := self.timing):
            return {}
        each = [timing.limits(own.times) for own in frontiers]  # type: ignore[arg-type]
        named = zip(("earliest", "latest"), zip(*each, strict=True), strict=True)
        return {name: values.in_order(_all(parts)) for name, parts in named if parts[0] is not None}

    def _in_parts(
        self, nodes: np.ndarray, degrees: np.ndarray, bans: dict
    ) -> Iterator[tuple[slice, np.ndarray, DrawnEdges]]:
        cuts = np.flatnonzero(np.diff((np.cumsum(degrees) - degrees) // _CANDIDATES, prepend=-1)).tolist()
        for part in itertools.starmap(slice, itertools.pairwise([*cuts, len(nodes)])):
            hop = Hop(self.adjacency.plain, nodes[part])
            hop.counts[:] = degrees[part]
            hop.plan(Rules(), ends := [len(hop.counts)], np.zeros(1, np.uint64))
            hop.keep_places(ends[0])
            hop.set(excluded=self._excluded, **bans | ({"bans": bans["bans"][part]} if bans else {}))
            hop.run()
            yield part, hop.counts, Drawn(hop, ends).edges()

    def whole(self, frontier: Frontier) -> Iterator[DrawnEdges]:
        """Every edge into the nodes that is neither excluded nor banned, for a few of the nodes at a time."""
        nodes = frontier.nodes
        for part, _, edges in self._in_parts(nodes, self.adjacency.degrees(nodes), _bans([frontier])):
            yield edges._replace(dst=edges.dst + part.start)

    def _draw_unindexed(self, hop: Hop, degrees: np.ndarray, limits: dict, bans: dict) -> None:
        assert hop.places is not None
        bans = bans | ({"bans": bans["bans"][hop.places]} if bans else {})
        for part, counts, (src, dst, e_id) in self._in_parts(hop.nodes, degrees, bans):
            edges, places = np.empty(len(src), EDGE), hop.places[part]
            weights = self._weight.weights(e_id) if self._weight else np.ones(len(src))
            if self.timing:
                edges["time"] = times = values.in_order(self.timing.of_edges(src, e_id))
                weights *= times <= limits["latest"][places][dst]
                if "earliest" in limits:
                    weights *= times >= limits["earliest"][places][dst]
            edges["src"], edges["e_id"], edges["weight"] = src, e_id, weights
            hop.draw_among(places, edges, np.r_[0, np.cumsum(counts)])
