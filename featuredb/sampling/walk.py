"""Hop by hop from the seeds, over any number of node and edge types. Samples that go together share their reads."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..delivery.words import INT64, Span, packed, unpacked
from ..errors import InvalidInputError
from ..io.jobs import Job, Pipeline
from ..io.readers import Backend
from ..io.sampling import POOL_BYTES, NativeWalk, Walking, number, random_states
from ..io.threads import Threads, in_parallel
from ..io.workers import Workers
from ..storage.values import in_order
from .relation import CANDIDATE_BYTES, NO_IDS, Allowance, Drawn, DrawnEdges, Frontier, Relation

_EDGE_BYTES = 40  # once it is wide, with the node that it may have found
_SAMPLE_BYTES = 4096  # of Python's objects, for each route and node type
_GROWTH = 8  # from one window or list of samples to the next
_MAX_WINDOW_SAMPLES = 4096
_FIRST_LIST_SAMPLES = 64
_WINDOW_SHARE = 0.95  # of memory, which the next window is sized to fill
_POOL_SHARE = 1 / 8  # of memory: the more samples go together, the less each one reads
_LEAST_POOL_BYTES = 2 << 20
_LIST_SHARE = 2  # seeds that wait for a window take at most half as much as it


class Route(NamedTuple):
    """A relation between two node types, and its fanout at each hop."""

    relation: Relation
    source: Any
    destination: Any
    fanout: Sequence[int]
    is_summarised: bool = False
    """At the last hop, each node that has edges gets just one, from a stand-in; see the C's fdb_route."""


class Start(NamedTuple):
    """One sample. Its arrays must not change until it is done."""

    seeds: Mapping[Any, np.ndarray]
    """By node type, and in range."""
    seed: int
    times: np.ndarray | None = None
    """One for each seed, type after type."""
    banned: Mapping[Any, np.ndarray] = {}
    """By route, as in `Frontier`. The destinations are seeds."""
    group_count: int = 0
    """Unless it is zero, a disjoint sample gives its trees modulo this."""


class Subgraph(NamedTuple):
    """A sample. A node type's arrays have the keys (type, "n_id") and, if disjoint, (type, "batch"). A route's have
    (route, "edge_index") and (route, "e_id")."""

    words: np.ndarray
    spans: dict[tuple[Any, str], Span]
    node_counts: dict[Any, list[int]]
    """The seeds, then the new nodes of each hop."""
    edge_counts: dict[Any, list[int]]

    def arrays(self) -> dict[tuple[Any, str], np.ndarray]:
        return unpacked(self.words, self.spans)


class FoundNodes:
    """The sampled nodes of one type, in the order found. Each tree of a disjoint sample has its own copy of a node."""

    def __init__(self, count: int, seeds: np.ndarray, trees: np.ndarray | None) -> None:
        self._count = count
        self.ids = seeds
        self.trees = trees
        self.hop_ends = [0, len(seeds)]

    def add(self, lists: list[np.ndarray], trees: list[np.ndarray]) -> None:
        """Replaces each id by its position, once the new ones are added. It uses up `trees`."""
        count = sum(map(len, lists))
        if self.trees is None:
            self.ids = number(self.ids, lists, min(count, self._count))
        elif count:
            shift = self._count.bit_length()
            for ids, tree_numbers in zip(lists, trees, strict=True):
                ids |= np.left_shift(tree_numbers, shift, out=tree_numbers)
            keys = number(self.trees << shift | self.ids, lists, count)
            self.trees = keys >> shift
            self.ids = np.bitwise_and(keys, (1 << shift) - 1, out=keys)
        self.hop_ends.append(len(self.ids))

    def add_stand_ins(self, owners: FoundNodes, places: np.ndarray) -> np.ndarray:
        """To the last hop, for those of the owners. Returns their positions."""
        first = len(self.ids)
        self.ids = np.concatenate([self.ids, owners.ids[places]])
        if self.trees is not None and owners.trees is not None:
            self.trees = np.concatenate([self.trees, owners.trees[places]])
        self.hop_ends[-1] = len(self.ids)
        return np.arange(first, len(self.ids))


class Links:
    """The sampled edges of one type, with their ends as positions among the sampled nodes."""

    def __init__(self) -> None:
        self.edge_index = np.empty((2, 0), np.int64)
        self.e_id = NO_IDS.copy()
        self.hop_counts: list[int] = []

    def extend(self, count: int) -> DrawnEdges:
        """Room for a hop's edges."""
        self.hop_counts.append(count)
        old = len(self.e_id)
        if count:
            edge_index = np.empty((2, old + count), np.int64)
            e_id = np.empty(old + count, np.int64)
            edge_index[:, :old] = self.edge_index
            e_id[:old] = self.e_id
            self.edge_index = edge_index
            self.e_id = e_id
        return DrawnEdges(self.edge_index[0, old:], self.edge_index[1, old:], self.e_id[old:])


class Growing(NamedTuple):
    """A sample between two hops of its window."""

    nodes: dict[Any, FoundNodes]
    links: dict[Any, Links]

    def finished(self, group_count: int) -> Subgraph:
        arrays = {}
        for key, nodes in self.nodes.items():
            arrays[key, "n_id"] = nodes.ids
            if nodes.trees is not None:
                arrays[key, "batch"] = nodes.trees % group_count if group_count else nodes.trees
        for key, links in self.links.items():
            arrays[key, "edge_index"] = links.edge_index
            arrays[key, "e_id"] = links.e_id
        node_counts = {key: np.diff(nodes.hop_ends).tolist() for key, nodes in self.nodes.items()}
        return Subgraph(*packed(arrays), node_counts, {key: links.hop_counts for key, links in self.links.items()})


@dataclass
class WindowReads:
    """Of the largest window so far, since windows grow to what memory allows."""

    samples: int = 0
    nbytes: int = 0


@dataclass(frozen=True)
class Walk:
    node_counts: Mapping[Any, int]
    routes: Mapping[Any, Route]
    replace: bool = False
    disjoint: bool = False
    induced: bool = False
    reads: WindowReads = field(default_factory=WindowReads, compare=False)

    def _bytes_read(self) -> int:
        return sum(route.relation.adjacency.bytes_read for route in self.routes.values())

    @cached_property
    def is_mapped(self) -> bool:
        return all(route.relation.adjacency.is_mapped for route in self.routes.values())

    @cached_property
    def _hop_count(self) -> int:
        return max((len(route.fanout) for route in self.routes.values()), default=0)

    @cached_property
    def _type_numbers(self) -> dict[Any, int]:
        return {key: number for number, key in enumerate(self.node_counts)}

    @cached_property
    def _native(self) -> NativeWalk | None:
        """Where a whole sample is one native operation. Otherwise Python goes hop by hop, to share reads among
        samples or to fetch what no index holds."""
        if self.induced or not self.is_mapped or any(route.relation.lacks_index for route in self.routes.values()):
            return None
        numbers = self._type_numbers
        routes = [
            route.relation.native(
                numbers[route.source], numbers[route.destination], route.fanout, self.replace
            )._replace(is_summarised=route.is_summarised)
            for route in self.routes.values()
        ]
        return NativeWalk(list(self.node_counts.values()), routes, self._hop_count, self.disjoint)

    def _check_trees(self, start: Start) -> None:
        trees = sum(map(len, start.seeds.values()))
        if trees.bit_length() + max(self.node_counts.values()).bit_length() > 63:
            raise InvalidInputError(f"{trees:,} seeds are too many for one disjoint sample of so large a graph")

    def _walking(self, start: Start) -> Walking:
        assert self._native
        if self.disjoint:
            self._check_trees(start)
        limits = []
        for key, route in self.routes.items():
            earliest = latest = None
            if route.relation.timing and start.times is not None:
                earliest, latest = route.relation.timing.limits(start.times)
                earliest = None if earliest is None else in_order(earliest)
                latest = in_order(latest)
            limits.append((earliest, latest, start.banned.get(key)))
        seeds = [(self._type_numbers[key], ids) for key, ids in start.seeds.items()]
        return Walking(self._native, seeds, limits, start.seed, start.group_count)

    def _walked(self, walking: Walking) -> Subgraph:
        words, sizes = walking.result()
        sample = Subgraph(words, {}, {}, {})
        hops = self._hop_count
        at = offset = 0  # among the sizes, and in bytes among the words
        for key in self.node_counts:
            sample.node_counts[key] = sizes[at : at + hops + 1]
            at += hops + 1
            count = sum(sample.node_counts[key])
            for name in ("n_id", "batch") if self.disjoint else ("n_id",):
                sample.spans[key, name] = (count,), INT64, offset
                offset += 8 * count
        for key in self.routes:
            sample.edge_counts[key] = sizes[at : at + hops]
            at += hops
            count = sum(sample.edge_counts[key])
            sample.spans[key, "edge_index"] = (2, count), INT64, offset
            sample.spans[key, "e_id"] = (count,), INT64, offset + 16 * count
            offset += 24 * count
        return sample

    def one(self, start: Start) -> Subgraph:
        if not self._native:
            return next(self._sample_window([start], None, None))
        walking = self._walking(start)
        Job([walking]).run(Backend("mmap"))
        return self._walked(walking)

    def ahead(
        self, starts: Iterator[Start], threads: Threads, workers: int, depth: int, memory_bytes: int
    ) -> Generator[Subgraph, None, None]:
        """As `many`, with up to `depth` samples on their way on other threads, `workers` of them being drawn.
        `starts` is pulled on this one."""
        if self._native:
            with contextlib.closing(Pipeline(Backend("mmap"), min(threads.count, workers), threads)) as pipeline:
                for walking, job in _led_by(depth, self._pushed(starts, pipeline)):
                    pipeline.wait(job)
                    job.check()
                    yield self._walked(walking)
            return
        pool = Workers(min(threads.count, workers) if self.is_mapped else 1)
        try:
            for call in _led_by(depth, self._submitted(starts, pool, memory_bytes, threads)):
                yield call.result()
        finally:
            pool.stop(must_wait=False)

    def _pushed(self, starts: Iterator[Start], pipeline: Pipeline) -> Iterator[tuple[Walking, Job]]:
        for start in starts:
            walking = self._walking(start)
            job = Job([walking])
            pipeline.push(job)
            yield walking, job

    def _submitted(self, starts: Iterator[Start], pool: Workers, memory_bytes: int, threads: Threads) -> Iterator[Any]:
        if self.is_mapped:
            yield from (pool.submit(self.one, start) for start in starts)
            return
        for listed in _in_lists(starts, memory_bytes // _LIST_SHARE):
            samples = self.many(listed, memory_bytes, threads)
            yield from (pool.submit(next, samples) for _ in listed)
            pool.submit(samples.close)  # were it dropped on this thread, Python would ignore a Ctrl-C while it ends

    def many(self, starts: Iterable[Start], memory_bytes: int, threads: Threads) -> Generator[Subgraph, None, None]:
        """In order, each as `one` would give it. An error from `starts` comes in its turn."""
        relations = [route.relation for route in self.routes.values()]
        if self.is_mapped:
            yield from self.ahead(iter(starts), threads, threads.count, threads.count, memory_bytes)
            return
        pool_bytes = min(max(int(_POOL_SHARE * memory_bytes), _LEAST_POOL_BYTES), POOL_BYTES)
        memory_bytes -= pool_bytes + CANDIDATE_BYTES * any(relation.lacks_index for relation in relations)
        starts = iter(starts)
        waiting: collections.deque[Start] = collections.deque()
        size = max(self.reads.samples, 1)
        failure = None
        while True:
            try:
                waiting.extend(itertools.islice(starts, 0 if failure else max(0, size - len(waiting))))
            except Exception as error:
                failure = error
            if not waiting:
                break
            window = list(itertools.islice(waiting, size))
            allowance = Allowance(memory_bytes, len(window), pool_bytes)
            read_before = self._bytes_read()
            for subgraph in self._sample_window(window, allowance, threads):
                if len(allowance.used) >= self.reads.samples:
                    nbytes = self._bytes_read() - read_before
                    self.reads.samples = len(allowance.used)
                    self.reads.nbytes = nbytes
                waiting.popleft()
                yield subgraph
            fitting = int(_WINDOW_SHARE * memory_bytes / allowance.used.mean())
            size = max(1, min(fitting, _GROWTH * size, _MAX_WINDOW_SAMPLES))
        if failure:
            raise failure

    def _seeded(self, start: Start) -> Growing:
        nodes = {
            key: FoundNodes(count, NO_IDS, NO_IDS if self.disjoint else None) for key, count in self.node_counts.items()
        }
        tree_count = 0
        for key, ids in start.seeds.items():
            trees = tree_count + np.arange(len(ids)) if self.disjoint else None
            nodes[key] = FoundNodes(self.node_counts[key], ids, trees)
            tree_count += len(ids)
        if self.disjoint:
            self._check_trees(start)
        return Growing(nodes, {key: Links() for key in self.routes})

    def _sample_window(
        self, starts: list[Start], allowance: Allowance | None, threads: Threads | None
    ) -> Iterator[Subgraph]:
        """The first of the samples, as many as the allowance keeps. The last hop stays narrow until a sample's turn."""
        if allowance:
            fixed = _SAMPLE_BYTES * (len(self.routes) + len(self.node_counts))
            sizes = [fixed + _EDGE_BYTES * sum(map(len, start.seeds.values())) for start in starts]
            starts = starts[: allowance.take(sizes)]
        subgraphs = [*map(self._seeded, starts)]
        randoms = random_states([start.seed for start in starts])
        drawn: dict[Any, Drawn] = {}
        summarised: dict[Any, list[np.ndarray]] = {}
        thread_count = threads.count if threads and len(starts) > 1 else 1

        def extend(at: int) -> None:
            self._extend(subgraphs[at], drawn, at)

        for hop in range(self._hop_count):
            if hop and allowance:
                counts = [sum(draws.counts(at).sum() for draws in drawn.values()) for at in range(len(subgraphs))]
                del subgraphs[allowance.take(_EDGE_BYTES * np.array(counts)) :]
            if hop:
                list(in_parallel(extend, range(len(subgraphs)), thread_count))
                drawn.clear()
            for key, route in self.routes.items():
                pairs = zip(subgraphs, starts, strict=False)
                frontiers = [_frontier(subgraph.nodes[route.destination], start, key) for subgraph, start in pairs]
                if not route.fanout[hop] or not any(len(frontier.nodes) for frontier in frontiers):
                    continue
                if route.is_summarised and hop == self._hop_count - 1:
                    summarised[key] = route.relation.have_edges(frontiers, allowance, threads)
                else:
                    drawn[key] = route.relation.draw(
                        frontiers, route.fanout[hop], randoms, self.replace, allowance, threads
                    )
                del subgraphs[len(allowance.used) if allowance else 1 :]

        def finish(at: int) -> Subgraph:
            subgraph = unfinished.pop(at)
            if self._hop_count:
                self._extend(subgraph, drawn, at, {key: masks[at] for key, masks in summarised.items()})
            if self.induced:
                self._induce(subgraph, starts[at])
            return subgraph.finished(starts[at].group_count)

        unfinished = dict(enumerate(subgraphs))
        subgraphs.clear()
        yield from in_parallel(finish, range(len(unfinished)), thread_count)

    def _extend(
        self, subgraph: Growing, drawn: dict[Any, Drawn], at: int, summarised: Mapping[Any, np.ndarray] = {}
    ) -> None:
        """By one hop. `summarised` marks, for some routes, the nodes that get a stand-in."""
        found: dict[Any, list[np.ndarray]] = collections.defaultdict(list)
        trees: dict[Any, list[np.ndarray]] = collections.defaultdict(list)
        stand_in_edges = {}
        for key, route in self.routes.items():
            parents = subgraph.nodes[route.destination]
            if key in summarised:
                edges = stand_in_edges[key] = subgraph.links[key].extend(int(summarised[key].sum()))
                edges.dst[:] = parents.hop_ends[-2] + np.flatnonzero(summarised[key])
                edges.e_id[:] = -1
                continue
            edges = subgraph.links[key].extend(int(drawn[key].counts(at).sum()) if key in drawn else 0)
            if len(edges.src):
                drawn[key].write(at, parents.hop_ends[-2], edges)
                found[route.source].append(edges.src)
                if parents.trees is not None:
                    trees[route.source] += [parents.trees[edges.dst]]
        for key, nodes in subgraph.nodes.items():
            nodes.add(found[key], trees[key])
        for key, edges in stand_in_edges.items():
            route = self.routes[key]
            edges.src[:] = subgraph.nodes[route.source].add_stand_ins(subgraph.nodes[route.destination], edges.dst)

    def _induce(self, subgraph: Growing, start: Start) -> None:
        """Gives it every edge between its nodes that is neither hidden nor banned."""
        for key, route in self.routes.items():
            parts = []
            frontier = Frontier(subgraph.nodes[route.destination].ids, None, start.banned.get(key))
            for edges in route.relation.whole(frontier):
                number(subgraph.nodes[route.source].ids, [edges.src], 0)
                parts.append([column[edges.src >= 0] for column in edges])
            subgraph.links[key] = links = Links()
            for at, out in enumerate(links.extend(sum(len(part[0]) for part in parts))):
                np.concatenate([NO_IDS, *(part[at] for part in parts)], out=out)


def _led_by(depth: int, items: Iterator[Any]) -> Iterator[Any]:
    """The items, each once `depth` more have been made. An error comes in its turn."""
    made: collections.deque = collections.deque()
    try:
        for item in items:
            made.append(item)
            if len(made) > depth:
                yield made.popleft()
    except Exception:
        yield from made
        raise
    yield from made


def _in_lists(starts: Iterator[Start], nbytes: int) -> Iterator[list[Start]]:
    """Lists that grow until they take about `nbytes`, so that a short pass samples little ahead."""
    listed: list[Start] = []
    used = 0
    most = _FIRST_LIST_SAMPLES
    try:
        for start in starts:
            listed.append(start)
            used += _SAMPLE_BYTES + _EDGE_BYTES * sum(map(len, start.seeds.values()))
            if len(listed) == most or used > nbytes:
                yield listed
                listed = []
                used = 0
                most = min(_GROWTH * most, _MAX_WINDOW_SAMPLES)
    except Exception:
        yield listed
        raise
    yield listed


def _frontier(nodes: FoundNodes, start: Start, key: Any) -> Frontier:
    first = nodes.hop_ends[-2]
    times = None if start.times is None or nodes.trees is None else start.times[nodes.trees[first:]]
    return Frontier(nodes.ids[first:], times, start.banned.get(key))
