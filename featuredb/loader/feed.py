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

# Of memory, to sample from disk. The sampler and the stream each read less with more, and the stream has scratch too.
_WINDOW_SHARE = 0.4
_ENOUGH_WINDOW_BYTES = 32 << 20
_WINDOWS_IN_GRAPH = 4  # past _ENOUGH_WINDOW_BYTES, a window takes at most the graph's bytes over this
_EDGE_LIST_SHARE = 0.125  # of memory, to list the edges that are seeds
_SMALL_EDGE_LIST_BYTES = 1 << 20  # such a list is not charged to the budget
_RECENT_SAMPLES = 32
_DIGESTED_NODES = 1 << 14  # at a time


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


def _window_bytes(memory_bytes: int, graph_bytes: int) -> int:
    return min(int(_WINDOW_SHARE * memory_bytes), max(graph_bytes // _WINDOWS_IN_GRAPH, _ENOUGH_WINDOW_BYTES))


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
        view = StoreView(snapshot, self.graph)
        io = check_io(options.get("io", "auto"))
        graph_bytes = sum(graph._nbytes for graph in (*view.graphs.values(), *map(snapshot.graph, view.histories)))
        is_mapped = io == "mmap" or not graph_bytes or (io == "auto" and fits_in_memory(graph_bytes))
        bring_times = self.task is not None and task_tables(view, self.task).times is not None
        neighborhoods = Neighborhoods(view, self.rules, None if is_mapped else io, bring_times)
        attributes = Attributes(view, self.attrs)
        if self.attachments:
            self.attachments.check(view.num_nodes, view.stored_type)
            attributes.rows = self.attachments.without_stored(attributes.rows)
        summaries = neighborhoods.summaries
        stand_ins = StandIns(summaries, attributes.rows) if summaries else None
        histories = Histories(neighborhoods, attributes.histories) if attributes.histories else None
        if stand_ins and histories:
            raise refusal("with a history, of which a stand-in has no summary; leave it out with attrs=")
        read_bytes = attributes.nbytes + sum(view.state.tables[summary.table].nbytes for summary in summaries.values())
        if not is_mapped:
            read_bytes += graph_bytes
        given_memory = options.get("memory")
        memory_bytes = default_memory() if given_memory is None else parse_size(given_memory, "memory", read_bytes)
        window_bytes = 0 if is_mapped else _window_bytes(memory_bytes, graph_bytes)
        seeds = self._seeds(neighborhoods, memory_bytes, options.get("scratch"), io)
        self.batching.divide(seeds.count)
        self.length = self.batching.length
        self.looks_across = self.batching.given is None
        self.share = None if self.length is None else self.batching.share
        self.stages = Stages(neighborhoods, seeds, attributes, window_bytes, stand_ins, histories)
        self.settings = neighborhoods.settings() | self._digests()
        return self._stream_options(options, memory_bytes)

    def _seeds(self, neighborhoods: Neighborhoods, memory_bytes: int, scratch: Any, io: str) -> Seeds:
        folder = scratch_folder(neighborhoods.view.snapshot._store.root, scratch) or Path(tempfile.gettempdir())
        list_bytes = max(int(_EDGE_LIST_SHARE * memory_bytes), _SMALL_EDGE_LIST_BYTES)
        list_edges = functools.partial(EdgesById, folder=folder, memory_bytes=list_bytes, io=io)
        return self.make_seeds(neighborhoods, list_edges)

    def _stream_options(self, given: dict[str, Any], memory_bytes: int) -> dict[str, Any]:
        options = given | {"threads": self.threads}
        taken_bytes = self.stages.window_bytes
        if self.stages.seeds.nbytes > _SMALL_EDGE_LIST_BYTES:
            taken_bytes += self.stages.seeds.nbytes
        if taken_bytes and given.get("memory") is not None:
            options["memory"] = memory_bytes - taken_bytes
        if given.get("share") is None and self.batching.share.world_size > 1:
            options["share"] = True
        return options

    def _digests(self) -> dict[str, str]:
        """Of what decides the seeds, and of what decides their samples."""
        seeds = self.stages.seeds
        view = self.stages.neighborhoods.view
        graphs = _edges(view) if self.is_temporary else [[graph._record.lineage for graph in view.graphs.values()]]
        return {
            "seeds": self._digest([seeds.owner, seeds.count, *seeds.sources]),
            "graph": self._digest(itertools.chain(graphs, [view.num_nodes], self.stages.neighborhoods.sources)),
        }

    def _digest(self, parts: Iterable[Any]) -> str:
        """A table's name stands for its version."""
        digest = xxhash.xxh3_64()
        view = self.stages.neighborhoods.view
        for part in parts:
            table = view.state.tables.get(part) if isinstance(part, str) else None
            if table:
                part = view.snapshot[part][:] if self.is_temporary else (table.lineage, table.rows)
            digest.update(as_bytes(part).data if isinstance(part, np.ndarray) else repr(part).encode())
        return digest.hexdigest()

    def close(self) -> None:
        vars(self).pop("stages", None)
        if self.attachments:
            self.attachments.close()

    def edge_bytes(self) -> int:
        """What sampling a batch reads from disk, as measured so far."""
        reads = self.stages.neighborhoods.walk.reads
        histories = self.stages.histories
        return round(reads.nbytes / max(reads.samples, 1) + (histories.bytes_per_sample if histories else 0))

    def notes(self) -> Iterator[str]:
        """For `explain`."""
        stages = self.stages
        neighborhoods = stages.neighborhoods
        graphs = neighborhoods.view.graphs
        edges = f"{format_size(sum(graph._nbytes for graph in graphs.values()))} of edges"
        if not neighborhoods.walk.is_mapped:
            yield (
                f"{edges} are sampled from disk, {neighborhoods.walk.reads.samples:,} batches at a time, in a further "
                f"{format_size(stages.window_bytes)} of memory; the cost has their {format_size(self.edge_bytes())} "
                "a batch"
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
        if stages.attributes.left_out:
            yield f"the batches do not hold {', '.join(stages.attributes.left_out)}; attrs= says what they hold"
        for summary in neighborhoods.summaries.values():
            yield f"the last hop is not sampled, but summarised by {summary.table!r}"

    def summarised_share(self) -> float | None:
        """The share of the latest samples' rows that `last_hop` would leave, at most; None where it cannot be used."""
        stages = self.stages
        neighborhoods = stages.neighborhoods
        routes = neighborhoods.walk.routes
        if stages.stand_ins or stages.histories or self.reshape or not isinstance(stages.seeds, NodeSeeds):
            return None
        if any(row.by == "e_id" for row in stages.attributes.rows):
            return None
        if not self._recent_counts or not routes or neighborhoods.against_summaries(routes):
            return None
        recent = self._recent_counts
        by_hop = {key: np.sum([counts[key] for counts in recent], 0) for key in neighborhoods.walk.node_counts}
        kept = sum(counts[:-1].sum() for counts in by_hop.values())
        kept += sum(by_hop[route.destination][-2] for route in routes.values() if route.fanout[-1])
        return float(kept / max(sum(counts.sum() for counts in by_hop.values()), 1))

    def _drawing(self, sample: Subgraph, start: Start, marks: Marks, is_padding: bool) -> Drawing:
        stages = self.stages
        histories = stages.histories
        if self.reshape:
            sample, marks = self.reshape(stages.neighborhoods, sample, marks)
        if histories:
            sample = histories.added_to(sample, start.times)
        id_spans = {row.table: sample.spans.get((row.owner, row.by), NO_SPAN) for row in stages.attributes.rows}
        if histories:
            id_spans |= {row.table: sample.spans[fetched_by(row)] for row in stages.attributes.histories}
            # The ids that are fetched, whose keys are longer, stay out of the payload.
            sample = sample._replace(spans={key: span for key, span in sample.spans.items() if len(key) == 2})
        noted_bytes = sum([getattr(mark, "nbytes", 0) for mark in marks.values() if mark is not None])
        self._recent_counts.append(sample.node_counts)
        note = Note(marks, sample.node_counts, sample.edge_counts, is_padding)
        stacks = stages.stand_ins.stacks(sample, id_spans) if stages.stand_ins else ()
        return Parcel(sample.words, id_spans, sample.spans, noted_bytes, stacks=stacks, extras=marks), note

    def drawings(self, place: Place) -> Generator[Drawing, None, None]:
        return self.attachments.along(self._sampled(place)) if self.attachments else self._sampled(place)

    def _sampled(self, place: Place) -> Generator[Drawing, None, None]:
        stages = self.stages
        waiting: collections.deque[tuple[Start, Marks, bool]] = collections.deque()

        def starts() -> Iterator[Start]:
            for positions, seed, is_padding in self.batching.batches(place):
                start, marks = stages.seeds.start(positions, seed)
                waiting.append((start, marks, is_padding))
                yield start

        samples = stages.neighborhoods.walk.ahead(starts(), self.threads, self.workers, self.depth, stages.window_bytes)
        with contextlib.closing(samples):
            for sample in samples:
                yield self._drawing(sample, *waiting.popleft())

    def drawing_of(self, positions: Any, time: Any) -> Drawing:
        """One batch, sampled afresh on this thread."""
        seeds = self.stages.seeds
        positions = as_flat_ids(positions, "positions").copy()
        check_range(positions, seeds.count, "the loader's seeds, in positions")
        self._calls += 1
        start, marks = seeds.start(positions, seed_of(self.batching.seed, -1, self._calls), time)
        return self._drawing(self.stages.neighborhoods.walk.one(start), start, marks, False)
