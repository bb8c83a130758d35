"""`infer` for both adapters: a model's layers become steps, are tried on a small graph, and then run on the store."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import Database, InvalidInputError, NotFoundError
from .._progress import bars
from .._sizes import Size, parse_size
from ..delivery.device import DeviceTier
from ..io.threads import Threads
from ..passes.propagation import check_out
from ._inputs import Inputs
from ._layers import prepared
from ._run import Run
from ._steps import Given, ModelStep, OverEdges, States, by_row, in_order
from ._trial import Trial


def _parameters(layers: Iterable[Any]) -> Iterator[Tensor]:
    for layer in layers:
        if isinstance(layer, Mapping):
            yield from _parameters(layer.values())
        elif isinstance(layer, torch.nn.Module):
            yield from layer.parameters()


def _results(names: Mapping[Any, str], states: States, counts: Mapping[str, int]) -> dict[str, ModelStep]:
    """By table name. `names` is by node type."""
    results: dict[str, ModelStep] = {}
    for key, name in names.items():
        node_type = key or ""
        if node_type not in states:
            raise NotFoundError(f"out names the node type {key!r}, but the node types are {list(states)}")
        if not counts[node_type]:
            raise InvalidInputError(f"there are no nodes to infer {name!r} for")
        results[name] = by_row(f"writing {name}", lambda h: h, states[node_type])
    if not names or len(results) < len(names):
        raise InvalidInputError(f"out must give a different name to each of some node types, not {names!r:.200}")
    return results


def _names_read(step: ModelStep) -> list[str]:
    """The tables and the graph of the store that it reads."""
    names: list[Any] = [step.table] if isinstance(step, Given) else []
    if isinstance(step, OverEdges):
        names = [step.relation.graph, *map(step.table_for, step.relation.tables), *step.relation.masks]
    return [name for name in names if isinstance(name, str)]


@torch.no_grad()
def infer_layers(
    layers: dict[str, Any],
    add_layer: Callable[[Any, str, States, Inputs], States],
    db: Database | str | os.PathLike[str],
    out: str | Mapping[str, str],
    *,
    table: str | Mapping[str, Any] | None = None,
    graph: str | None = None,
    weight: str | Mapping[Any, str | None] | None = "auto",
    edge_attr: str | Mapping[Any, str | None] | None = "auto",
    message_edges: Any = None,
    memory: Size = "10%",
    threads: int | None = None,
    device: Any = None,
    replace: bool = False,
    progress: bool | None = None,
) -> Any:
    """`layers` are by their labels, and `add_layer` gives the states after one of them."""
    parameters = list(_parameters([*layers.values(), table]))
    model_device = parameters[0].device if parameters else "cpu"
    device = torch.device(model_device if device is None else DeviceTier(device).name)
    dtype = next((weight.dtype for weight in parameters if weight.is_floating_point()), torch.float32)
    layers = {label: prepared(layer, label, device) for label, layer in layers.items()}
    if not isinstance(db, Database):
        Database(db)  # mode "a" would make a new store of a mistyped path
        db = Database(db, "a")
    with bars(progress), db.write() as tx:
        state = tx._state
        inputs = Inputs(db, "graph" if graph is None and not isinstance(out, Mapping) else graph)
        inputs.choose_tables("weight", "edge_weight", weight)
        inputs.choose_tables("edge_attr", "edge_attr", edge_attr)
        states = inputs.states(prepared(table, "table", device), dtype)
        for label, layer in layers.items():
            states = add_layer(layer, label, states, inputs)
        inputs.check_tables()
        names = out if isinstance(out, Mapping) else {inputs.relation(None, out).dst: out}
        results = _results({key: check_out(state, name, replace) for key, name in names.items()}, states, inputs.counts)
        steps = in_order(results.values())
        inputs.choose_edges([step.relation for step in steps if isinstance(step, OverEdges)], message_edges)
        given_bytes = sum(state.tables[step.table].nbytes for step in steps if isinstance(step, Given) and step.table)
        memory_bytes = parse_size(memory, "memory", given_bytes)
        samples = Trial(db, inputs.counts, device, dtype).run(results.values())
        run = Run(results, tx._staging, state, inputs.counts, samples, memory_bytes, device, Threads(threads))
        sources = [name for step in steps for name in _names_read(step)]
        tx._put_derived(run.tables(), sources, {name: inputs.owners[step.node_type] for name, step in results.items()})
    return {key: db.table(name) for key, name in out.items()} if isinstance(out, Mapping) else db.table(out)
