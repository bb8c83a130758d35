"""Carrying out a model's steps over the whole graph. The states in between are files that no commit names."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import InvalidInputError, Request, Stream
from .._arrays import as_array, as_tensor, storable_dtype
from .._progress import tracked
from .._sizes import format_size
from ..io.threads import Threads
from ..passes.edges import Inflow, Strip, joined
from ..passes.propagation import discard
from ..passes.sums import Attention, Pass
from ..storage.merging import Part
from ..storage.records import TableRecord, new_id
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.writing import Staging
from ..stream.options import check_options
from ._steps import ByNeighbourhood, ByRow, Given, LayerGraph, ModelStep, OverEdges, Summed, in_order

CHUNK_BYTES = 2 << 20  # of the widest state; a layer's temporaries are several times that
LEAST_HUB_BYTES = 64 << 20
_MOST_WRITTEN = 4  # tables at once, each with its buffers
_LEAST_NUMBER_BYTES = 4  # narrower numbers may be widened to float32 in memory
_CHUNKS_HELD = 8  # all of a sweep's states together take at most so many times CHUNK_BYTES
_BYTES_PER_CHECKSUM_BYTE = 512  # a page of 4 KiB has a checksum of 8 bytes


def _read(rows: Rows, first: int, end: int) -> np.ndarray:
    out = np.empty((end - first, *rows.record.row_shape), rows.record.numpy_dtype)
    rows.read(first, end, out)
    return out


@dataclasses.dataclass
class Run:
    """One step at a time reads the edges. The row-wise steps after it take its rows as they come, and a state goes to
    disk only if a later step needs it."""

    results: Mapping[str, ModelStep]
    staging: Staging
    state: State
    counts: Mapping[str, int]
    samples: Mapping[ModelStep, Tensor]
    """The trial's rows of each step."""
    memory_bytes: int
    device: torch.device
    threads: Threads

    def __post_init__(self) -> None:
        steps = in_order(self.results.values())
        self._waiting = dict.fromkeys(step for step in steps if not isinstance(step, Given))
        self._stored: dict[ModelStep, TableRecord] = {}
        self._readers: dict[ModelStep, list[ModelStep]] = {step: [] for step in steps}
        for step in steps:
            if isinstance(step, Given) and step.table:
                self._stored[step] = self.state.tables[step.table]
            for earlier in step.inputs:
                self._readers[earlier].append(step)
        over_edges = [step for step in steps if isinstance(step, OverEdges)]
        relations = {step.relation for step in over_edges}
        self._edges = {relation: self._inflow(relation, over_edges) for relation in relations}

    def _inflow(self, relation: LayerGraph, steps: list[OverEdges]) -> Inflow:
        """The edges for those of the steps that are over the relation."""
        tables = self.state.tables
        edges = Inflow(self.staging.folder, self.state.graphs[relation.graph], self.counts[relation.dst])
        if relation.src == relation.dst:  # however its size was given
            edges.graph = dataclasses.replace(edges.graph, bipartite=False)
        if relation.masks:
            edges.keep([(mask, tables[mask]) if isinstance(mask, str) else mask for mask in relation.masks])
        weights = relation.tables["edge_weight"]
        weighted = [step for step in steps if step.relation is relation and step.table_for("edge_weight")]
        if weights and weighted:
            needs_degrees = any(isinstance(step, Summed) and step.norm == "sym" for step in weighted)
            edges.weigh(weights, tables[weights], may_be_negative=not needs_degrees)
        return edges

    def tables(self) -> dict[str, TableRecord]:
        """Those of the results."""
        for step in list(self._waiting):
            if isinstance(step, OverEdges):
                self._store(step.inputs)
                self._sweep(step.node_type, step)
        self._store(self.results.values())
        return {name: self._stored[step] for name, step in self.results.items()}

    def _store(self, steps: Iterable[ModelStep]) -> None:
        for step in steps:
            while step in self._waiting:
                self._sweep(step.node_type, None)

    def _is_needed(self, step: ModelStep) -> bool:
        return step in self.results.values() or any(reader in self._waiting for reader in self._readers[step])

    def _rows(self, step: ModelStep) -> Rows:
        return Rows(self.staging.folder, step.label, self._stored[step], "auto")

    def _row_bytes(self, step: ModelStep) -> int:
        sample = self.samples[step]
        return max(1, sample[0].numel() * max(sample.element_size(), _LEAST_NUMBER_BYTES))

    def _next_steps(self, node_type: str, head: ModelStep | None) -> list[ModelStep]:
        """`head`, and the row-wise steps that can go with it. They no longer wait."""
        steps = [head] if head else []
        if head:
            del self._waiting[head]
        for step in list(self._waiting):
            is_ready = not any(earlier in self._waiting for earlier in step.inputs)
            if isinstance(step, ByRow) and step.node_type == node_type and is_ready:
                del self._waiting[step]
                steps.append(step)
                if sum(map(self._is_needed, steps)) >= _MOST_WRITTEN:
                    break
        return steps

    def _chunks(self, steps: list[ModelStep], head: ModelStep | None) -> Iterator[dict[ModelStep, Tensor]]:
        """The steps' rows, for a few nodes at a time."""
        count = self.counts[steps[0].node_type]
        inputs = {earlier for step in steps if step is not head for earlier in step.inputs}.difference(steps)
        files = {step: self._rows(step) for step in inputs if step in self._stored}
        widths = [self._row_bytes(step) for step in (*inputs, *steps)]
        most_rows = max(1, CHUNK_BYTES // max(*widths, sum(widths) // _CHUNKS_HELD))
        heads: Iterable[Tensor] = (torch.empty(min(most_rows, count - at), 0) for at in range(0, count, most_rows))
        if isinstance(head, Summed):
            heads = self._summed(head)
        elif isinstance(head, ByNeighbourhood):
            heads = self._by_neighbourhood(head)
        first = 0
        for part in (part for rows in heads for part in rows.split(most_rows)):
            end = first + len(part)
            values = {head: part} if head else {}
            for step in inputs:
                values[step] = as_tensor(_read(files[step], first, end)) if step in files else torch.arange(first, end)
            values = {step: h.to(self.device, self.samples[step].dtype) for step, h in values.items()}
            for step in steps:
                if isinstance(step, ByRow):  # a callable may work in place
                    rows = [
                        values[earlier].clone() if len(self._readers[earlier]) > 1 else values[earlier]
                        for earlier in step.inputs
                    ]
                    values[step] = step.apply(*rows)
                sample = self.samples[step]
                if (values[step].shape, values[step].dtype) != ((len(part), *sample.shape[1:]), sample.dtype):
                    raise InvalidInputError(f"{step.label} changes the shape or dtype of its rows with their number")
            yield values
            first = end

    def _sweep(self, node_type: str, head: ModelStep | None) -> None:
        """Goes once through the nodes of a type. `head` is a step that reads edges, if it starts with one."""
        steps = self._next_steps(node_type, head)
        count = self.counts[node_type]
        label = steps[0].label
        parts = {step: Part(self.staging) for step in steps if self._is_needed(step)}
        self.staging.require(count * sum(self.samples[step][0].nbytes for step in parts), label)
        chunks = self._chunks(steps, head) if count else ()
        for values in tracked(chunks, label, total=count, weight=lambda values: len(values[steps[0]])):
            for step, part in parts.items():
                part.write(as_array(values[step], step.label))
        for step, part in parts.items():
            sample = as_array(self.samples[step], step.label)
            dtype = storable_dtype(sample.dtype, step.label).name
            self._stored[step] = TableRecord(dtype, sample.shape[1:], new_id(), (part.finish(),))
        for step in [step for step in self._stored if not self._is_needed(step)]:
            discard(self.staging, self._stored.pop(step))

    def _edges_of(self, step: OverEdges) -> Inflow:
        edges = self._edges[step.relation]
        return edges if "edge_weight" in step.keywords else dataclasses.replace(edges, weights=None)

    def _summed(self, step: Summed) -> Iterator[Tensor]:
        edges = dataclasses.replace(self._edges_of(step), loops=step.loops, loop_weight=step.loop_weight)
        norm: str | Attention = step.norm
        if step.heads:
            scores = self._rows(step.inputs[1])
            norm = Attention(step.heads, step.slope, lambda first, end: _read(scores, first, end))
        checksum_bytes = sum(table.stored_bytes for table in self._stored.values()) // _BYTES_PER_CHECKSUM_BYTE
        memory_bytes = max(self.memory_bytes - checksum_bytes, self.memory_bytes // 2)
        sums = Pass(self._rows(step.inputs[0]), edges, norm, memory_bytes, step.is_averaged, self.threads)
        return map(torch.from_numpy, sums)

    def _whole_strips(self, step: ByNeighbourhood) -> Iterator[Strip]:
        edge_bytes = max(map(self._row_bytes, (step, *step.inputs)))
        features = step.table_for("edge_attr")
        if features:
            edge_bytes += _LEAST_NUMBER_BYTES * math.prod(self.state.tables[features].row_shape)
        most = max(1, CHUNK_BYTES // edge_bytes)
        most_bytes = max(self.memory_bytes, LEAST_HUB_BYTES)
        held: list[Strip] = []
        for last in self._edges_of(step).strips(most, 2 * most):
            strip = joined([*held, last])
            end = strip.end - 1 if last.goes_on else strip.end  # of the nodes that have all their edges
            cut = int(np.searchsorted(strip.dst, end))
            if end > strip.first:
                yield strip.part(strip.first, end, slice(cut))
            if (len(strip.dst) - cut) * edge_bytes > most_bytes:
                raise InvalidInputError(
                    f"{step.label} needs all of a node's neighbours at once, and those of node {end} take over "
                    f"{format_size(most_bytes)}; raise memory"
                )
            held = [strip.part(end, end + 1, slice(cut, None))] if last.goes_on else []

    def _requests(self, step: ByNeighbourhood) -> Iterator[Request]:
        for strip in self._whole_strips(step):
            first = strip.first
            end = strip.end
            src = strip.src
            leading = np.arange(first, end if len(step.inputs) == 1 else first)
            is_leading = (first <= src) & (src < first + len(leading))
            others, places = np.unique(src[~is_leading], return_inverse=True)
            edges = np.stack([src, strip.dst]) - first
            edges[0, ~is_leading] = places + len(leading)
            payload = {"edge_index": edges.astype(np.int32), "nodes": np.array([first, end])}
            if strip.weights is not None:
                payload["edge_weight"] = strip.weights
            ids = {"x": np.concatenate([leading, others])}
            if step.table_for("edge_attr"):
                ids["edge_attr"] = strip.e_id
            yield Request(ids, payload)

    def _by_neighbourhood(self, step: ByNeighbourhood) -> Iterator[Tensor]:
        tables = {"x": self._stored[step.inputs[0]]}
        features = step.table_for("edge_attr")
        if features:
            tables["edge_attr"] = self.state.tables[features]
        destinations = self._rows(step.inputs[-1])
        folder = self.staging.folder
        state = State(0, tables, {"graph": self._edges[step.relation].graph})
        reading: dict[str, Any] = dict.fromkeys(("disk", "hot", "scratch", "device"))
        reading |= {"memory": self.memory_bytes, "device_memory": 0, "prefetch": 2, "io": "auto", "share": False}
        options = check_options(folder.parent, state, None, threads=self.threads, **reading)
        with Stream(folder, state, None, self._requests(step), options) as stream:
            for batch in stream:
                first, end = batch.payload.pop("nodes").tolist()
                edges = {key: torch.tensor(array, device=self.device) for key, array in batch.payload.items()}
                edges |= {key: as_tensor(array).to(self.device) for key, array in batch.features.items()}
                rows = [edges.pop("x")]
                n_ids = [torch.tensor(batch.ids["x"], device=self.device)]
                if len(step.inputs) == 2:
                    rows.append(as_tensor(_read(destinations, first, end)))
                    n_ids.append(torch.arange(first, end, device=self.device))
                dtypes = [self.samples[earlier].dtype for earlier in step.inputs]
                rows = [h.to(self.device, dtype) for h, dtype in zip(rows, dtypes, strict=True)]
                yield step.apply(rows, n_ids, edges | {"edge_index": edges["edge_index"].long()}, end - first)
