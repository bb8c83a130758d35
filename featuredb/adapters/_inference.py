"""Carrying out a model's steps over the whole graph, layer by layer. The states in between are files that no commit
names."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import Database, InvalidInputError, Request, Stream, Table
from .._arrays import as_array, as_tensor, storable_dtype
from .._progress import bars, tracked
from .._sizes import Size, format_size, parse_size
from ..delivery.device import DeviceTier
from ..io.threads import Threads
from ..loader.view import StoreView
from ..passes.edges import Inflow, Strip
from ..passes.propagation import check_out, destination_count, discard
from ..passes.sums import Attention, Pass
from ..storage.merging import Part
from ..storage.records import TableRecord, new_id
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.writing import Staging
from ..stream.options import check_options
from ._edge_inputs import check_edge_features, weights_for
from ._layers import ByNeighbourhood, ByRow, Keep, Step, Summed, flattened, prepared
from ._trial import Trial

CHUNK_BYTES = 2 << 20  # of the widest state; a layer's temporaries are several times that
LEAST_HUB_BYTES = 64 << 20

States = Iterator[Tensor]
"""Every node's state, in order."""


class _Run:
    def __init__(
        self, staging: Staging, edges: Inflow, memory_bytes: int, device: torch.device, widest: int, threads: Threads
    ) -> None:
        self._staging = staging
        self._edges = edges
        self._count = edges.num_dst
        self._memory_bytes, self._device, self._threads = memory_bytes, device, threads
        self._widest = widest
        self._step = max(1, CHUNK_BYTES // widest)

    def _rows(self, table: TableRecord) -> Rows:
        return Rows(self._staging.folder, "a layer", table, "auto")

    def _read(self, rows: Rows, first: int, end: int) -> np.ndarray:
        rows.read(first, end, out := np.empty((end - first, *rows.record.row_shape), rows.record.numpy_dtype))
        return out

    def scan(self, table: TableRecord) -> States:
        rows = self._rows(table)
        for first in range(0, self._count, self._step):
            yield as_tensor(self._read(rows, first, min(first + self._step, self._count))).to(self._device)

    def store(self, label: str, states: States, *forms: Callable[[Tensor], Tensor] | None) -> list[TableRecord]:
        """A table for each form of the states."""
        parts, arrays = [Part(self._staging) for _ in forms], []
        for h in tracked(states, label, total=self._count, weight=len):
            arrays = [as_array(h if form is None else form(h), label) for form in forms]
            if not parts[0].rows:
                self._staging.require(sum(array[0].nbytes for array in arrays) * self._count, label)
            for part, array in zip(parts, arrays, strict=True):
                part.write(array)
        dtypes = [storable_dtype(array.dtype, label).name for array in arrays]
        return [
            TableRecord(dtype, a.shape[1:], new_id(), (p.finish(),))
            for dtype, a, p in zip(dtypes, arrays, parts, strict=True)
        ]

    def _edges_of(self, step: Summed | ByNeighbourhood) -> Inflow:
        return self._edges if step.takes_weights else dataclasses.replace(self._edges, weights=None)

    def summed(self, step: Summed, sent: TableRecord, own: TableRecord, dtype: torch.dtype) -> States:
        rows, first = self._rows(own), 0
        memory_bytes = max(self._memory_bytes - sum(file.sums.nbytes for file in rows.files), self._memory_bytes // 2)
        attention = Attention(step.heads, step.slope, lambda at, end: self._read(rows, at, end)[:, -step.heads :])
        edges = dataclasses.replace(self._edges_of(step), loops=step.loops, loop_weight=step.loop_weight)
        for sums in Pass(
            self._rows(sent),
            edges,
            attention if step.heads else step.norm,
            memory_bytes,
            step.is_averaged,
            self._threads,
        ):
            for part in torch.from_numpy(sums).split(self._step):
                mine = as_tensor(self._read(rows, first, first := first + len(part)))
                yield step.finish(part.to(self._device, dtype), mine.to(self._device, dtype))

    def _whole_strips(self, step: ByNeighbourhood) -> Iterator[Strip]:
        most_bytes, held = max(self._memory_bytes, LEAST_HUB_BYTES), list[Strip]()
        for strip in self._edges_of(step).strips(self._step, 2 * self._step):
            first = held[0].first if held else strip.first
            parts = [*held, strip]
            src = np.concatenate([part.src for part in parts])
            dst = np.concatenate([part.dst for part in parts])
            weights = None if strip.weights is None else np.concatenate([part.weights for part in parts])
            end = strip.end - strip.goes_on
            cut = int(np.searchsorted(dst, end))
            if end > first:
                yield Strip(first, end, src[:cut], dst[:cut], None if weights is None else weights[:cut])
            if (len(dst) - cut) * self._widest > most_bytes:
                raise InvalidInputError(
                    f"{step.label} needs all of a node's neighbours at once, and those of node {end} take over "
                    f"{format_size(most_bytes)}; raise memory"
                )
            rest = Strip(end, end + 1, src[cut:], dst[cut:], None if weights is None else weights[cut:])
            held = [rest] if strip.goes_on else []

    def by_neighbourhood(self, step: ByNeighbourhood, table: TableRecord, dtype: torch.dtype) -> States:
        def requests() -> Iterator[Request]:
            for first, end, src, dst, weights, _ in self._whole_strips(step):
                is_own = (first <= src) & (src < end)
                others, places = np.unique(src[~is_own], return_inverse=True)
                edges = np.stack([src, dst]) - first
                edges[0, ~is_own] = places + (end - first)
                payload = {"edges": edges.astype(np.int32), "count": np.array(end - first)}
                if weights is not None:
                    payload["weights"] = weights
                yield Request(np.concatenate([np.arange(first, end), others]), payload)

        folder, state = self._staging.folder, State(0, {"x": table}, {"graph": self._edges.graph})
        reading: dict[str, Any] = dict.fromkeys(("disk", "hot", "scratch", "device"))
        reading |= {"memory": self._memory_bytes, "device_memory": 0, "prefetch": 2, "io": "auto", "share": False}
        options = check_options(folder.parent, state, "x", threads=self._threads, **reading)
        with Stream(folder, state, None, requests(), options) as stream:
            for batch in stream:
                own = {key: torch.tensor(array, device=self._device) for key, array in batch.payload.items()}
                x, n_id = (
                    as_tensor(batch.features).to(self._device, dtype),
                    torch.tensor(batch.ids, device=self._device),
                )
                yield step.apply(x, own["edges"].long(), own.get("weights"), n_id, int(batch.payload["count"]))

    def all(self, steps: Sequence[Step], dtypes: Sequence[torch.dtype], source: TableRecord, out: str) -> TableRecord:
        """Steps are chained lazily, so that a state goes to disk only where the next layer must read it by neighbours.
        `dtypes` are those of each flattened step's input."""
        stored: TableRecord | None = source
        states: States = (h.to(dtypes[0]) for h in self.scan(source))
        kept, spent = list[TableRecord](), list[TableRecord]()
        label = "reading the features"
        for step, dtype in zip(flattened(steps), dtypes, strict=True):
            if isinstance(step, ByRow):
                if step.joins:
                    states = map(list, zip(*map(self.scan, kept), strict=True))  # type: ignore[arg-type]
                    spent = [*spent, *kept]
                    kept = []
                states, stored = map(step.apply, states), None
                continue
            forms: list[Any] = [step.send, step.own] if isinstance(step, Summed) else [None]
            if isinstance(step, Summed) and step.heads:
                forms = [lambda h, form=form: form(h).float() for form in forms]
            needed = [form for form in dict.fromkeys(forms) if form is not None or stored is None]
            tables = dict(zip(needed, self.store(label, states, *needed) if needed else (), strict=True))
            inputs: Any = [tables.get(form, stored) for form in forms]
            for table in spent:
                if table not in (*inputs, *kept):
                    discard(self._staging, table)
            spent, stored = inputs, None
            if isinstance(step, Keep):
                kept.append(stored := inputs[0])
                states = self.scan(inputs[0])
            elif isinstance(step, Summed):
                states, label = self.summed(step, inputs[0], inputs[1], dtype), step.label
            else:
                states, label = self.by_neighbourhood(step, inputs[0], dtype), step.label
        return self.store(f"{label}, into {out}", states, None)[0]


def _parameters(layers: Iterable[Any]) -> Iterator[Tensor]:
    return (weight for layer in layers if isinstance(layer, torch.nn.Module) for weight in layer.parameters())


@torch.no_grad()
def infer_layers(
    layers: dict[str, Any],
    make_step: Callable[[Any, str], Step],
    db: Database | str | os.PathLike[str],
    out: str,
    *,
    table: str = "x",
    graph: str = "graph",
    weight: str | None = "auto",
    memory: Size = "10%",
    threads: int | None = None,
    device: Any = None,
    replace: bool = False,
    progress: bool | None = None,
) -> Table:
    """Both adapters' `infer`, of `layers` by their labels."""
    own_device = next((w.device for w in _parameters(layers.values())), "cpu")
    device = torch.device(own_device if device is None else DeviceTier(device).name)
    layers = {label: prepared(layer, label, device) for label, layer in layers.items()}
    steps = [make_step(layer, label) for label, layer in layers.items()]
    if not isinstance(db, Database):
        Database(db)  # mode "a" would make a new store of a mistyped path
        db = Database(db, "a")
    with bars(progress), db.write() as tx:
        state = tx._state
        check_out(state, out, replace)
        count, source = destination_count(state, table, graph), state.tables[table]
        if state.graphs[graph].bipartite or not count:
            raise InvalidInputError(
                f"graph {graph!r} {'is bipartite' if count else 'has no nodes'}, so nothing can be inferred on it"
            )
        memory_bytes, like = parse_size(memory, "memory", source.nbytes), as_tensor(db.table(table, cache=0)[:8])
        dtype = next((w.dtype for w in _parameters(layers.values()) if w.is_floating_point()), torch.float32)
        view = StoreView(db, graph)
        check_edge_features(steps, view)
        weight_name = weights_for(steps, view, weight)
        states = Trial(like.to(device, dtype), count, is_weighted=weight_name is not None).run(steps)
        edges = Inflow(tx._staging.folder, state.graphs[graph], count)
        if weight_name is not None:
            needs_degrees = any(isinstance(s, Summed) and s.takes_weights and s.norm == "sym" for s in flattened(steps))
            edges.weigh(weight_name, state.tables[weight_name], may_be_negative=not needs_degrees)
        widest = max(h[0].numel() * max(h.element_size(), 4) for h in states)
        run = _Run(tx._staging, edges, memory_bytes, device, max(widest, 1), Threads(threads))
        result = run.all(steps, [h.dtype for h in states[:-1]], source, out)
        tx._put_derived({out: result}, table, graph, weight_name)
    return db.table(out)
