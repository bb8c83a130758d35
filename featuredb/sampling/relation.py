"""One hop along one type of edge, for the nodes of one sample or of many."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import stable_order
from ..io.sampling import EDGE, NONE_HIDDEN, Hidden, Hop, NativeRoute, Rules, number
from ..io.threads import Threads
from ..storage import indexes, values
from ..storage.adjacency import Adjacency
from . import hubs
from .columns import Column
from .timing import Timing

_CANDIDATES = 1 << 17
"""About how many edges of whole neighbourhoods are held at once. A node that has more is read in pieces."""
CANDIDATE_BYTES = 96 * _CANDIDATES
_NODE_BYTES = 48  # for each node that draws: at the peak, with what sorts and joins them
_LIMIT_BYTES = 32  # more, if it has a time limit
_BAN_BYTES = 32  # and more, if its sample has bans
NO_IDS = np.empty(0, np.int64)


class Frontier(NamedTuple):
    """The nodes of one sample that draw next."""

    nodes: np.ndarray
    times: np.ndarray | None = None
    """Those of each one's seed."""
    banned: np.ndarray | None = None
    """(2, n): sources and destinations between which no edge is drawn, ascending by destination and then by source."""


class Allowance:
    """The bytes that samples hold between them. The last ones leave when it is used up; the first never does.
    `pool_bytes` is apart from those, for the pages that are being read."""

    def __init__(self, nbytes: float, count: int, pool_bytes: int) -> None:
        self.pool_bytes = pool_bytes
        self._nbytes = nbytes
        self.used = np.zeros(count, np.int64)

    def take(self, nbytes: Any) -> int:
        """Charges each sample, and returns how many are left. What those that leave were charged before stays taken."""
        used = self.used + np.asarray(nbytes)[: len(self.used)]
        totals = np.cumsum(used) + (self.used.sum() - np.cumsum(self.used))
        count = max(1, int(np.searchsorted(totals, self._nbytes, "right")))
        self._nbytes -= int(self.used[count:].sum())
        self.used = used[:count]
        return count


class DrawnEdges(NamedTuple):
    src: np.ndarray
    dst: np.ndarray
    """A position among the nodes that drew."""
    e_id: np.ndarray


class _NodeRun(NamedTuple):
    """Some adjacent nodes, and their allowed edges: a hub's in pieces, and others' in one."""

    part: slice
    is_hub: bool
    pieces: Iterator[DrawnEdges]


class Drawn:
    """What each sample drew, still narrow."""

    def __init__(self, hop: Hop, ends: Sequence[int]) -> None:
        self._hop = hop
        self._bounds = [0, *ends]

    def counts(self, sample: int) -> np.ndarray:
        return self._hop.counts[self._bounds[sample] : self._bounds[sample + 1]]

    def write(self, sample: int, first_dst: int, out: DrawnEdges) -> None:
        self._hop.collect(self._bounds[sample], self._bounds[sample + 1], first_dst, *out)

    def edges(self, with_dst: bool = True) -> DrawnEdges:
        """Those of the first sample."""
        count = int(self.counts(0).sum())
        out = DrawnEdges(*(np.empty(size, np.int64) for size in (count, count * with_dst, count)))
        self.write(0, 0, out)
        return out


def _all(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _bans(frontiers: Sequence[Frontier]) -> dict[str, np.ndarray]:
    if all(frontier.banned is None for frontier in frontiers):
        return {}
    bans = []
    banned = []
    first = 0
    for nodes, _, pairs in frontiers:
        src, dst = (NO_IDS, NO_IDS) if pairs is None else pairs
        bans.append(first + np.stack([np.searchsorted(dst, nodes), np.searchsorted(dst, nodes, "right")], 1))
        banned.append(src)
        first += len(src)
    return {"bans": np.concatenate(bans), "banned": np.concatenate(banned)}


class Relation:
    def __init__(
        self,
        adjacency: Adjacency,
        weight: Column | None = None,
        timing: Timing | None = None,
        hidden: Hidden = NONE_HIDDEN,
    ) -> None:
        self.adjacency = adjacency
        self.timing = timing
        self._weight = weight
        self._hidden = hidden
        time_keys = timing.keys if timing else ()
        weight_key = weight.key if weight else None
        needs_index = bool(time_keys or weight_key)
        self.lacks_index = needs_index and not indexes.serves(adjacency.record, time_keys, weight_key)
        is_indexed = needs_index and not self.lacks_index
        self._graph = adjacency.indexed(bool(timing), bool(weight)) if is_indexed else adjacency.plain
        self._spares_earlier = any(not key.of_nodes for key in time_keys)
        """Where edges have times of their own, a ban spares those that are earlier than the seed."""

    def _rules(self, fanout: int, replace: bool) -> Rules:
        timing = self.timing
        return Rules(fanout, replace, bool(self._weight), bool(timing), bool(timing and timing.takes_last))

    def _flags(self, fanout: int, replace: bool) -> dict[str, bool]:
        is_plain = fanout > 0 and not (replace or self._weight or self.timing)
        return {"reads_all": is_plain and self._hidden.has_excluded, "spares_earlier": self._spares_earlier}

    def native(self, source: int, destination: int, fanouts: Sequence[int], replace: bool) -> NativeRoute:
        """It must not lack an index."""
        return NativeRoute(
            self._graph, self._hidden, self._rules(1, replace), self._flags(1, replace), source, destination, fanouts
        )

    def _counted(
        self,
        frontiers: Sequence[Frontier],
        flags: dict[str, bool],
        allowance: Allowance | None,
        threads: Threads | None,
    ) -> tuple[Hop, list[int]]:
        """A hop that has the degrees, for as many of the samples as the allowance keeps; and where each one ends."""
        if allowance:
            node_bytes = _NODE_BYTES + _LIMIT_BYTES * bool(self.timing) + self._graph.span_bytes
            sizes = [
                len(frontier.nodes) * (node_bytes + _BAN_BYTES * (frontier.banned is not None))
                for frontier in frontiers
            ]
            frontiers = frontiers[: allowance.take(sizes)]
        nodes = _all([frontier.nodes for frontier in frontiers])
        places = None
        if len(frontiers) > 1 or self.lacks_index or not self.adjacency.is_mapped:
            places = stable_order(nodes)
            nodes = nodes[places]
        hop = Hop(
            self._graph, nodes, places, self._hidden, threads, allowance.pool_bytes if allowance else None, **flags
        )
        hop.keep_spans()
        hop.count()
        return hop, list(itertools.accumulate(len(frontier.nodes) for frontier in frontiers))

    def have_edges(
        self, frontiers: Sequence[Frontier], allowance: Allowance | None, threads: Threads | None
    ) -> list[np.ndarray]:
        """A mask of each frontier's nodes, for as many of the samples as the allowance keeps."""
        hop, ends = self._counted(frontiers, {}, allowance, threads)
        return np.split(hop.counts > 0, ends[:-1])

    def draw(
        self,
        frontiers: Sequence[Frontier],
        fanout: int,
        randoms: np.ndarray,
        replace: bool = False,
        allowance: Allowance | None = None,
        threads: Threads | None = None,
    ) -> Drawn:
        """For as many of the samples as the allowance keeps. Each one's random state moves on."""
        hop, ends = self._counted(frontiers, self._flags(fanout, replace), allowance, threads)
        frontiers = frontiers[: len(ends)]
        rules = self._rules(fanout, replace)
        hop.plan(rules, ends, randoms[: len(ends)])
        kept = allowance.take(np.diff(hop.indptr[[0, *ends]]) * 2 * self._graph.width) if allowance else len(ends)
        hop.keep_places(ends[kept - 1])
        limits = self._limits(frontiers)
        bans = _bans(frontiers)
        if self.lacks_index:
            self._draw_unindexed(hop, rules, limits, bans)
        else:
            hop.set(**limits, **bans)
            hop.run()
        hop.forget_nodes()
        return Drawn(hop, ends[:kept])

    def _limits(self, frontiers: Sequence[Frontier]) -> dict[str, np.ndarray]:
        """As an index orders times."""
        if not self.timing:
            return {}
        limits = [self.timing.limits(frontier.times) for frontier in frontiers]  # type: ignore[arg-type]
        named = zip(("earliest", "latest"), zip(*limits, strict=True), strict=True)
        return {name: values.in_order(_all(parts)) for name, parts in named if parts[0] is not None}

    def _stored_counts(self, nodes: np.ndarray) -> np.ndarray:
        hop = Hop(self.adjacency.plain, nodes)
        hop.set(firsts=np.zeros(len(nodes) + 1, np.int64))
        return hop.count()

    def _listed(self, nodes: np.ndarray, firsts: np.ndarray, counts: np.ndarray, bans: dict) -> DrawnEdges:
        hop = Hop(self.adjacency.plain, nodes, None, self._hidden)
        hop.set(**bans)
        hop.list_from(firsts, counts)
        return Drawn(hop, [len(nodes)]).edges()

    def _in_parts(self, nodes: np.ndarray, bans: dict) -> Iterator[_NodeRun]:
        stored = self._stored_counts(nodes)
        is_hub = stored > _CANDIDATES
        is_cut = np.diff((np.cumsum(stored) - stored) // _CANDIDATES, prepend=-1) > 0
        cuts = np.flatnonzero(is_cut | is_hub).tolist()
        for part in itertools.starmap(slice, itertools.pairwise([*cuts, len(nodes)])):
            part_bans = bans | {"bans": bans["bans"][part]} if bans else {}
            counts = np.minimum(stored[part], _CANDIDATES)
            firsts = range(0, max(int(stored[part.start]), 1), _CANDIDATES)
            pieces = (self._listed(nodes[part], np.full(len(counts), at), counts, part_bans) for at in firsts)
            yield _NodeRun(part, bool(is_hub[part.start]), pieces)

    def whole(self, frontier: Frontier) -> Iterator[DrawnEdges]:
        """Every edge into the nodes that is neither hidden nor banned, a bounded number at a time."""
        for part, _, pieces in self._in_parts(frontier.nodes, _bans([frontier])):
            for edges in pieces:
                yield edges._replace(dst=edges.dst + part.start)

    def every_edge(self) -> Iterator[DrawnEdges]:
        """Those that are not hidden, with their destinations' ids, a bounded number at a time."""
        count = self.adjacency.record.num_dst
        for first in range(0, count, _CANDIDATES):
            for edges in self.whole(Frontier(np.arange(first, min(first + _CANDIDATES, count)))):
                yield edges._replace(dst=edges.dst + first)

    def ids_between(self, pairs: np.ndarray) -> np.ndarray:
        """The id of an edge that is not hidden for each of these (2, n) ends, or -1."""
        e_id = np.full(pairs.shape[1], -1)
        nodes = np.unique(pairs[1])
        for edges in self.whole(Frontier(nodes)):
            found = find_pairs(pairs, (edges.src, nodes[edges.dst]))
            is_new = (found >= 0) & (e_id < 0)
            e_id[is_new] = edges.e_id[found[is_new]]
        return e_id

    def _candidates(self, listed: DrawnEdges, places: np.ndarray, limits: dict, bans: dict) -> np.ndarray:
        """As EDGE, with a weight of zero for those that may not be drawn. `places` has each edge's."""
        edges = np.zeros(len(places), EDGE)
        weights = self._weight.weights(listed.e_id) if self._weight else np.ones(len(places))
        if self.timing:
            edges["time"] = times = values.in_order(self.timing.of_edges(listed.src, listed.e_id))
            latest = limits["latest"][places]
            weights *= times <= latest
            if "earliest" in limits:
                weights *= times >= limits["earliest"][places]
            if bans:
                last = np.flatnonzero(times == latest)
                weights[last] *= ~_are_banned(listed.src[last], bans["bans"][places[last]], bans["banned"])
        edges["src"] = listed.src
        edges["e_id"] = listed.e_id
        edges["weight"] = weights
        return edges

    def _draw_unindexed(self, hop: Hop, rules: Rules, limits: dict, bans: dict) -> None:
        assert hop.places is not None
        timed_bans = bans if self._spares_earlier else {}
        plain_bans = bans | {"bans": bans["bans"][hop.places]} if bans and not timed_bans else {}
        for part, is_hub, pieces in self._in_parts(hop.nodes, plain_bans):
            places = hop.places[part]
            if is_hub:
                candidates = (self._candidates(piece, places[piece.dst], limits, timed_bans) for piece in pieces)
                edges, are_drawn = hubs.narrowed(candidates, rules, hop.seed_at(places[0]))
                hop.draw_among(places, edges, np.array([0, len(edges)]), are_drawn)
            else:
                (listed,) = pieces
                edges = self._candidates(listed, places[listed.dst], limits, timed_bans)
                hop.draw_among(places, edges, np.searchsorted(listed.dst, np.arange(len(places) + 1)))


def _are_banned(src: np.ndarray, bounds: np.ndarray, banned: np.ndarray) -> np.ndarray:
    """Whether each source is among its own ascending run of `banned`: a binary search for all at once."""
    low, high = bounds.T
    while (low < high).any():
        is_open = low < high
        middle = (low + high) // 2
        is_below = banned[middle * is_open] < src
        low = np.where(is_open & is_below, middle + 1, low)
        high = np.where(is_open & ~is_below, middle, high)
    return (low < bounds[:, 1]) & (np.append(banned, -1)[low] == src)


def find_pairs(pairs: Any, among: Any) -> np.ndarray:
    """For each (source, destination), its first position among the others, or -1."""
    keys = np.zeros(len(pairs[0]), np.int64)
    known = np.zeros(len(among[0]), np.int64)
    for wanted, offered in zip(pairs, among, strict=True):
        ranks = np.array(offered)
        places = np.array(wanted)
        distinct = number(NO_IDS, [ranks], len(ranks))
        number(distinct, [places], 0)
        keys = keys * (len(distinct) + 1) + places + 1
        known = known * (len(distinct) + 1) + ranks + 1
    number(known, [keys], 0)
    return keys
