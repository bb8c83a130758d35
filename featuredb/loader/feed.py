"""The stages before the fetch, joined: seeds, their sample, and the rows that it wants."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .. import Snapshot
from .._arrays import as_bytes, as_flat_ids, check_range
from .._sizes import format_size, parse_size
from ..embedding.attachments import Attachments, Lendings
from ..io.backend import check_io, fits_in_memory
from ..io.threads import Threads
from ..sampling.edge_list import EdgesById
from ..sampling.walk import Start, Subgraph
from ..stream.options import default_memory, scratch_folder
from ..stream.parcels import NO_SPAN, Parcel
from .epochs import Drawing, Feed
from .histories import Histories, fetched_by
from .neighborhoods import Marks, Neighborhoods, NeighborRules
from .order import Batching, Place, seed_of
from .rows import Attributes
from .seeds import NodeSeeds, Seeds
from .summaries import StandIns, refusal
from .tasks import task_tables
from .view import StoreView

_WINDOW_SHARE = 0.4  # of memory, to sample from disk: both reads fall as theirs grows, and a stream has scratch too
_ENOUGH_WINDOW_BYTES = 32 << 20
_EDGE_LIST_SHARE = 0.125
_SMALL_EDGE_LIST_BYTES = 1 << 20
_RECENT_SAMPLES = 32
_DIGESTED_NODES = 1 << 14


class Note(NamedTuple):
    """All of a sampled batch that is not among its words or its rows."""

    marks: Marks
    node_counts: dict[Any, list[int]]
    edge_counts: dict[Any, list[int]]
    is_padding: bool
    lendings: Lendings | None = None


class Stages(NamedTuple):
    neighborhoods: Neighborhoods
    seeds: Seeds
    attributes: Attributes
    window_bytes: int
    """For sampling from disk."""
    stand_ins: StandIns | None
    histories: Histories | None


def _edges(view: StoreView) -> Iterator[np.ndarray]:
    for graph in view.graphs.values():
        for first in range(0, graph.num_dst, _DIGESTED_NODES):
            yield from graph.neighbors(np.arange(first, min(first + _DIGESTED_NODES, graph.num_dst)))


@dataclass(repr=False, eq=False)
class NeighborFeed(Feed):
    graph: str
    rules: NeighborRules
    make_seeds: Callable[..., Seeds]
    attrs: Iterable[str] | None
    batching: Batching
    threads: Threads
    workers: int
    """How many samples are drawn at once."""
    depth: int
    """How many samples are on their way."""
    reshape: Callable[[Neighborhoods, Subgraph, Marks], tuple[Subgraph, Marks]] | None = None
    """Changes a sample before its rows are chosen."""
    task: Any = None
    attachments: Attachments | None = None
    is_temporary: bool = False
    """Whether each run makes the store anew, so that its versions say nothing of its contents."""
    stages: Stages = field(init=False)
    """Only while it is open."""
    _calls: int = 0
    _recent_counts: collections.deque = field(default_factory=lambda: collections.deque(maxlen=_RECENT_SAMPLES))
    """The `node_counts` of the latest samples."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "stages"}

    def open(self, snapshot: Snapshot, options: dict[str, Any]) -> dict[str, Any]:
        view, io = StoreView(snapshot, self.graph), check_io(options.get("io", "auto"))
        graph_bytes = sum(graph._nbytes for graph in (*view.graphs.values(), *map(snapshot.graph, view.histories)))
        is_mapped = io == "mmap" or not graph_bytes or (io == "auto" and fits_in_memory(graph_bytes))
        bring_times = self.task is not None and task_tables(view, self.task).times is not None
        neighborhoods = Neighborhoods(view, self.rules, None if is_mapped else io, bring_times)
        attributes, given = Attributes(view, self.attrs), options.get("memory")
        if self.attachments:
            self.attachments.check(view.num_nodes, view.stored_type)
            attributes.rows = self.attachments.without_stored(attributes.rows)
        summaries = neighborhoods.summaries
        stand_ins = StandIns(summaries, attributes.rows) if summaries else None
        histories = Histories(neighborhoods, attributes.histories) if attributes.histories else None
        if stand_ins and histories:
            raise refusal("with a history, of which a stand-in has no summary; leave it out with attrs=")
        whole = attributes.nbytes + sum(view.state.tables[summary.table].nbytes for summary in summaries.values())
        whole += 0 if is_mapped else graph_bytes
        memory = default_memory() if given is None else parse_size(given, "memory", whole)
        window = 0 if is_mapped else min(int(_WINDOW_SHARE * memory), max(graph_bytes // 4, _ENOUGH_WINDOW_BYTES))
        folder = scratch_folder(snapshot._store.root, options.get("scratch")) or Path(tempfile.gettempdir())
        room = max(int(_EDGE_LIST_SHARE * memory), _SMALL_EDGE_LIST_BYTES)
        seeds = self.make_seeds(neighborhoods, functools.partial(EdgesById, folder=folder, memory_bytes=room, io=io))
        self.batching.divide(seeds.count)
        self.length, self.looks_across = self.batching.length, self.batching.given is None
        self.share = None if self.length is None else self.batching.share
        self.stages = Stages(neighborhoods, seeds, attributes, window, stand_ins, histories)
        graphs = _edges(view) if self.is_temporary else [[graph._record.lineage for graph in view.graphs.values()]]
        self.settings = neighborhoods.settings() | {
            "seeds": self._digest([seeds.owner, seeds.count, *seeds.sources]),
            "graph": self._digest(itertools.chain(graphs, [view.num_nodes], neighborhoods.sources)),
        }
        taken = window + (seeds.nbytes if seeds.nbytes > _SMALL_EDGE_LIST_BYTES else 0)
        options = options | {"threads": self.threads}
        options |= {"memory": memory - taken} if taken and given is not None else {}
        is_shared = options.get("share") is None and self.batching.share.world_size > 1
        return options | ({"share": True} if is_shared else {})

    def _digest(self, parts: Iterable[Any]) -> str:
        """A table's name stands for its version."""
        digest, view = xxhash.xxh3_64(), self.stages.neighborhoods.view
        for part in parts:
            if isinstance(part, str) and (table := view.state.tables.get(part)):
                part = view.snapshot[part][:] if self.is_temporary else (table.lineage, table.rows)
            digest.update(as_bytes(part).data if isinstance(part, np.ndarray) else repr(part).encode())
        return digest.hexdigest()

    def close(self) -> None:
        vars(self).pop("stages", None)
        if self.attachments:
            self.attachments.close()

    def edge_bytes(self) -> int:
        """What sampling a batch reads from disk, as measured so far."""
        reads, histories = self.stages.neighborhoods.walk.reads, self.stages.histories
        return round(reads.nbytes / max(reads.samples, 1) + (histories.bytes_per_sample if histories else 0))

    def notes(self) -> Iterator[str]:
        """For `explain`."""
        neighborhoods, _, attributes, window_bytes, *_ = self.stages
        graphs = neighborhoods.view.graphs
        edges = f"{format_size(sum(graph._nbytes for graph in graphs.values()))} of edges"
        if not neighborhoods.walk.is_mapped:
            yield (
                f"{edges} are sampled from disk, {neighborhoods.walk.reads.samples:,} batches at a time, in a further "
                f"{format_size(window_bytes)} of memory; the cost has their {format_size(self.edge_bytes())} a batch"
            )
        elif graphs:
            yield f"{edges} are mapped, so they are read at most once, into the page cache; the cost leaves that out"
        for key, route in neighborhoods.walk.routes.items():
            if route.relation.lacks_index:
                yield (
                    f"graph {graphs[key].name!r} has no current index of these times or weights, so each draw reads "
                    "a whole neighbourhood; tx.index_graph builds one"
                )
            if neighborhoods.masks[key]:
                yield f"only some edges of {graphs[key].name!r} carry messages; message_edges= says which"
        if attributes.left_out:
            yield f"the batches do not hold {', '.join(attributes.left_out)}; attrs= says what they hold"
        for summary in neighborhoods.summaries.values():
            yield f"the last hop is not sampled, but summarised by {summary.table!r}"

    def summarised_share(self) -> float | None:
        """The share of the latest samples' rows that `last_hop` would leave, at most; None where it cannot be used."""
        neighborhoods, seeds, attributes, _, stand_ins, histories = self.stages
        routes = neighborhoods.walk.routes
        has_edge_features = any(row.by == "e_id" for row in attributes.rows)
        if stand_ins or histories or self.reshape or has_edge_features or not isinstance(seeds, NodeSeeds):
            return None
        if not self._recent_counts or not routes or neighborhoods.against_summaries(routes):
            return None
        by_hop = {key: np.sum([own[key] for own in self._recent_counts], 0) for key in neighborhoods.walk.node_counts}
        kept = sum(counts[:-1].sum() for counts in by_hop.values())
        kept += sum(by_hop[route.destination][-2] for route in routes.values() if route.fanout[-1])
        return float(kept / max(sum(counts.sum() for counts in by_hop.values()), 1))

    def _drawing(self, sample: Subgraph, start: Start, marks: Marks, is_padding: bool) -> Drawing:
        neighborhoods, _, attributes, _, stand_ins, histories = self.stages
        if self.reshape:
            sample, marks = self.reshape(neighborhoods, sample, marks)
        if histories:
            sample = histories.added_to(sample, start.times)
        id_spans = {row.table: sample.spans.get((row.owner, row.by), NO_SPAN) for row in attributes.rows}
        if histories:
            id_spans |= {row.table: sample.spans[fetched_by(row)] for row in attributes.histories}
            sample = sample._replace(spans={key: span for key, span in sample.spans.items() if len(key) == 2})
        noted_bytes = sum([getattr(mark, "nbytes", 0) for mark in marks.values() if mark is not None])
        self._recent_counts.append(sample.node_counts)
        note = Note(marks, sample.node_counts, sample.edge_counts, is_padding)
        stacks = stand_ins.stacks(sample, id_spans) if stand_ins else ()
        return Parcel(sample.words, id_spans, sample.spans, noted_bytes, stacks=stacks, extras=marks), note

    def drawings(self, place: Place) -> Generator[Drawing, None, None]:
        return self.attachments.along(self._sampled(place)) if self.attachments else self._sampled(place)

    def _sampled(self, place: Place) -> Generator[Drawing, None, None]:
        neighborhoods, seeds, _, window_bytes, *_ = self.stages
        waiting: collections.deque[tuple[Start, Marks, bool]] = collections.deque()

        def starts() -> Iterator[Start]:
            for positions, seed, is_padding in self.batching.batches(place):
                start, marks = seeds.start(positions, seed)
                waiting.append((start, marks, is_padding))
                yield start

        samples = neighborhoods.walk.ahead(starts(), self.threads, self.workers, self.depth, window_bytes)
        with contextlib.closing(samples):
            for sample in samples:
                yield self._drawing(sample, *waiting.popleft())

    def drawing_of(self, positions: Any, time: Any) -> Drawing:
        """One batch, sampled afresh on this thread."""
        neighborhoods, seeds, *_ = self.stages
        positions = as_flat_ids(positions, "positions").copy()
        check_range(positions, seeds.count, "the loader's seeds, in positions")
        self._calls += 1
        start, marks = seeds.start(positions, seed_of(self.batching.seed, -1, self._calls), time)
        return self._drawing(neighborhoods.walk.one(start), start, marks, False)
