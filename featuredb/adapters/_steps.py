"""A model as steps that can each be carried out over the whole graph. A step gives each node of one type a row."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import InvalidInputError
from ..loader.view import EdgeType


class LayerEdges(NamedTuple):
    """Some edges of one relation, as a layer is given them."""

    edge_index: Tensor
    edge_weight: Tensor | None
    edge_attr: Tensor | None


@dataclass(frozen=True)
class GraphLayer:
    """A callable of `x` and `edge_index`. Between two node types, `x` is the sources' rows and the destinations'."""

    label: str
    call: Callable[..., Tensor]
    keywords: frozenset[str] = frozenset()
    """Those of n_id, batch_size, edge_weight and edge_attr that it takes."""
    is_open_ended: bool = False
    """Whether it takes arguments that it does not name."""


@dataclass(eq=False)
class LayerGraph:
    """A graph, its ends' types, and the names of the tables that its layers may take."""

    edge_type: EdgeType
    graph: str
    src: str
    dst: str
    weights: str | None
    features: str | None
    layers: list[GraphLayer] = dataclasses.field(default_factory=list)
    """Every layer or model that is given its edges, however it is carried out."""


@dataclass(eq=False)
class ModelStep:
    label: str
    node_type: str
    inputs: tuple[ModelStep, ...]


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


def by_row(label: str, apply: Callable[..., Tensor], *inputs: ModelStep) -> ByRow:
    return ByRow(label, inputs[0].node_type, inputs, apply)


@dataclass(eq=False)
class Summed(ModelStep):
    """The sums of the neighbours' rows of the first input.

    With `heads`, they are weighted by GAT's attention: those rows end with a score for each head, and the second input
    has the destinations' scores. The other fields are as for `Pass` and `Inflow`.
    """

    relation: LayerGraph
    takes_weights: bool = False
    is_averaged: bool = False
    norm: str = "sum"
    loops: str = "as stored"
    loop_weight: float = 1.0
    heads: int = 0
    slope: float = 0.0


@dataclass(eq=False)
class ByNeighbourhood(ModelStep):
    """A layer on some nodes and all their neighbours. With one input the former come first among its rows; with two,
    those are the sources and the destinations."""

    relation: LayerGraph
    layer: GraphLayer

    @property
    def takes_weights(self) -> bool:
        return "edge_weight" in self.layer.keywords

    @property
    def features(self) -> str | None:
        """The table that it gets as `edge_attr`."""
        return self.relation.features if "edge_attr" in self.layer.keywords else None

    def apply(self, rows: list[Tensor], n_ids: list[Tensor], edges: LayerEdges, batch_size: int) -> Tensor:
        is_pair = len(rows) == 2
        edges = copied_for(rows[0], edges)
        known = {"n_id": tuple(n_ids) if is_pair else n_ids[0], "batch_size": batch_size, **edges._asdict()}
        names = self.layer.keywords if self.features else self.layer.keywords - {"edge_attr"}
        x = tuple(rows) if is_pair else rows[0]
        out = self.layer.call(x, edges.edge_index, **{name: known[name] for name in names})
        if not isinstance(out, Tensor) or not out.ndim or len(out) not in (batch_size, len(rows[-1])):
            raise InvalidInputError(f"{self.label} must return a tensor with a row for each node")
        return out[:batch_size]


def copied_for(x: Tensor, edges: LayerEdges) -> LayerEdges:
    """With the weights, and features that are not integers, in the dtype of `x`."""
    dtype = x.dtype if x.is_floating_point() else torch.float32
    index, weights, features = edges
    if weights is not None:
        weights = weights.to(dtype, copy=True)
    if features is not None:
        features = features.to(dtype if features.is_floating_point() else features.dtype, copy=True)
    return LayerEdges(index.clone(), weights, features)


def by_neighbourhood(layer: GraphLayer, relation: LayerGraph, *inputs: ModelStep) -> ByNeighbourhood:
    if len(inputs) == 2 and getattr(layer.call, "add_self_loops", False):
        raise InvalidInputError(
            f"{layer.label} cannot be inferred exactly: it adds self-loops between sources and destinations, which "
            "joins nodes by their places in a batch; use add_self_loops=False"
        )
    relation.layers.append(layer)
    return ByNeighbourhood(layer.label, relation.dst, inputs, relation, layer)


def ends_in(states: States, relation: LayerGraph) -> list[ModelStep]:
    """The inputs of a layer over the relation."""
    return [states[node_type] for node_type in dict.fromkeys((relation.src, relation.dst))]


def only(made: States, states: States, label: str) -> States:
    """What is left after a layer that keeps no state but those that it `made`."""
    lost = {key: Missing(f"{label} gives the {key!r} nodes no state, but one is needed", key, ()) for key in states}
    return lost | made


@dataclass(eq=False)
class Forward(ModelStep):
    """One node type's part of a model's own forward pass over several relations. It runs only in the trial."""

    relations: list[LayerGraph]
    apply: Callable[[list[Tensor], Mapping[LayerGraph, LayerEdges]], Tensor]


@dataclass(eq=False)
class TakenApart(ByRow):
    """The end of the steps that stand for a layer or a model. They must give what it does."""

    whole: ByNeighbourhood | Forward


def unchanged(h: Tensor) -> Tensor:
    return h


def taken_apart(whole: ByNeighbourhood | Forward, last: ModelStep) -> TakenApart:
    return TakenApart(whole.label, last.node_type, (last,), unchanged, whole)


def in_order(results: Iterable[ModelStep], with_wholes: bool = False) -> list[ModelStep]:
    """The steps that the results need, each after its inputs. `with_wholes` adds what the trial needs."""
    done: dict[ModelStep, None] = {}
    waiting = list(results)[::-1]
    while waiting:
        step = waiting[-1]
        if isinstance(step, Missing):
            raise InvalidInputError(step.label)
        inputs = step.inputs + (step.whole.inputs if with_wholes and isinstance(step, TakenApart) else ())
        if undone := [earlier for earlier in inputs if earlier not in done]:
            waiting += undone[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)
