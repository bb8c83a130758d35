"""A model as steps that can each be carried out over the whole graph. A step gives each node of one type a row."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import InvalidInputError
from ..loader.messages import Masks
from ..loader.view import EdgeType

LayerEdges = dict[str, Tensor]
"""Some edges of one relation, by a layer's names: `edge_index`, and any `edge_weight` and `edge_attr`."""


def inexact(label: str, cause: str) -> InvalidInputError:
    return InvalidInputError(f"{label} cannot be inferred exactly: {cause}")


@dataclass(eq=False)
class LayerGraph:
    """A relation: a graph, and its ends' types."""

    edge_type: EdgeType
    graph: str
    src: str
    dst: str
    tables: dict[str, str | None]
    """The name of its `edge_weight`, and of its `edge_attr`."""
    taken: set[str] = field(default_factory=set)
    """The keywords of every layer that is given its edges, however that is carried out."""
    masks: Masks = field(default_factory=list)


@dataclass(eq=False)
class ModelStep:
    label: str
    node_type: str
    inputs: tuple[ModelStep, ...]
    whole: ByNeighbourhood | Forward | None = field(default=None, kw_only=True)
    """The layer or model that was taken apart into the steps up to this one. They must give what it does."""


States = dict[str, ModelStep]
"""By node type. The untyped nodes have the empty name."""


@dataclass(eq=False)
class Given(ModelStep):
    """The rows of a table, or with None each node's number."""

    table: str | None


class Missing(ModelStep):
    """Nodes without a state. If anything needs it, the label is the error."""


@dataclass(eq=False)
class ByRow(ModelStep):
    """Each node's new state follows from its own rows of the inputs."""

    apply: Callable[..., Tensor]


@dataclass(eq=False)
class OverEdges(ModelStep):
    relation: LayerGraph
    keywords: frozenset[str]
    """Those of n_id, batch_size, edge_weight and edge_attr that its layer takes."""

    def table_for(self, keyword: str) -> str | None:
        return self.relation.tables[keyword] if keyword in self.keywords else None


@dataclass(eq=False)
class Summed(OverEdges):
    """The sums of the neighbours' rows of the first input.

    With `heads`, they are weighted by GAT's attention: those rows end with a score for each head, and the second input
    has the destinations' scores. The other fields are as for `Pass` and `Inflow`.
    """

    is_averaged: bool
    norm: str = "sum"
    loops: str = "as stored"
    loop_weight: float = 1.0
    heads: int = 0
    slope: float = 0.0


@dataclass(eq=False)
class ByNeighbourhood(OverEdges):
    """A callable of `x` and `edge_index`, on some nodes and all their neighbours. With one input the former come first
    among its rows; with two, `x` is a pair: the sources' rows and the destinations'."""

    layer: Callable[..., Tensor]

    def apply(self, rows: list[Tensor], n_ids: list[Tensor], edges: LayerEdges, batch_size: int) -> Tensor:
        is_pair = len(rows) == 2
        known = copied_for(rows[0], edges) | {"n_id": tuple(n_ids) if is_pair else n_ids[0], "batch_size": batch_size}
        x = tuple(rows) if is_pair else rows[0]
        out = self.layer(x, known["edge_index"], **{name: known.get(name) for name in self.keywords})
        if not isinstance(out, Tensor) or not out.ndim or len(out) not in (batch_size, len(rows[-1])):
            raise InvalidInputError(f"{self.label} must return a tensor with a row for each node")
        return out[:batch_size]


@dataclass(eq=False)
class Forward(ModelStep):
    """One node type's part of a model's own forward pass over several relations. It runs only in the trial."""

    apply: Callable[[list[Tensor], Callable[[LayerGraph], LayerEdges]], Tensor]


def copied_for(x: Tensor, edges: LayerEdges) -> LayerEdges:
    """With all but integers in the dtype of `x`."""
    dtype = x.dtype if x.is_floating_point() else torch.float32
    return {name: part.to(dtype if part.is_floating_point() else part.dtype, copy=True) for name, part in edges.items()}


def by_row(label: str, apply: Callable[..., Tensor], *inputs: ModelStep) -> ByRow:
    return ByRow(label, inputs[0].node_type, inputs, apply)


def taken_apart(whole: ByNeighbourhood | Forward, last: ModelStep) -> ByRow:
    return ByRow(whole.label, last.node_type, (last,), lambda h: h, whole=whole)


def ends_in(states: States, relation: LayerGraph) -> tuple[ModelStep, ...]:
    """The inputs of a layer over the relation."""
    return tuple(states[node_type] for node_type in dict.fromkeys((relation.src, relation.dst)))


def only(made: States, states: States, label: str) -> States:
    """What is left after a layer that keeps no state but those that it `made`."""
    lost = {key: Missing(f"{label} gives the {key!r} nodes no state, but one is needed", key, ()) for key in states}
    return lost | made


def in_order(results: Iterable[ModelStep], with_wholes: bool = False) -> list[ModelStep]:
    """The steps that the results need, each after its inputs. `with_wholes` adds what the trial needs."""
    done: dict[ModelStep, None] = {}
    waiting = list(results)[::-1]
    while waiting:
        step = waiting[-1]
        if isinstance(step, Missing):
            raise InvalidInputError(step.label)
        inputs = step.inputs + (step.whole.inputs if with_wholes and step.whole else ())
        undone = [earlier for earlier in inputs if earlier not in done]
        if undone:
            waiting += undone[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)
