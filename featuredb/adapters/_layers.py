"""A model as steps that can each be carried out over the whole graph."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import InvalidInputError
from ._obstacles import check_modules

_KEYWORDS = frozenset({"n_id", "batch_size", "edge_weight"})


@dataclass
class ByRow:
    """Each node's new state follows from its own. With `joins`, from the list of its states that were kept since the
    last join."""

    label: str
    apply: Callable[[Any], Tensor]
    joins: bool = False


@dataclass
class Keep:
    label: str


@dataclass
class Summed:
    """`finish(sums, own(h))`, where `sums` are those of the neighbours' `send(h)`. None is `h` itself.

    With `heads`, they are weighted by GAT's attention, and both rows end with a score for each head. The other fields
    are as for `Pass` and `Inflow`.
    """

    label: str
    send: Callable[[Tensor], Tensor] | None
    own: Callable[[Tensor], Tensor] | None
    finish: Callable[[Tensor, Tensor], Tensor]
    norm: str = "sum"
    is_averaged: bool = False
    loops: str = "as stored"
    loop_weight: float = 1.0
    takes_weights: bool = False
    heads: int = 0
    slope: float = 0.0


@dataclass
class ByNeighbourhood:
    """A callable on the rows of some nodes and of all their neighbours, the former first."""

    label: str
    layer: Callable[..., Tensor]
    keywords: frozenset[str] = frozenset()
    """Those of `_KEYWORDS` that it is given."""
    takes_features: bool = False
    """Whether it would use edge features."""
    is_open_ended: bool = False
    """Whether it takes arguments that it does not name."""

    @property
    def takes_weights(self) -> bool:
        return "edge_weight" in self.keywords

    def apply(self, x: Tensor, edge_index: Tensor, weights: Tensor | None, n_id: Tensor, batch_size: int) -> Tensor:
        if weights is not None and self.takes_weights:
            weights = weights.to(x.dtype if x.is_floating_point() else torch.float32, copy=True)
        known = {"n_id": n_id, "batch_size": batch_size, "edge_weight": weights}
        out = self.layer(x, edge_index, **{name: known[name] for name in self.keywords})
        if not isinstance(out, Tensor) or not out.ndim or len(out) not in (batch_size, len(x)):
            raise InvalidInputError(f"{self.label} must return a tensor with a row for each node")
        return out[:batch_size]


@dataclass
class TakenApart:
    """A layer or a model, and the steps that stand for it. They must give what it does."""

    whole: ByNeighbourhood
    steps: list[Step]

    @property
    def label(self) -> str:
        return self.whole.label


PlainStep = ByRow | Keep | Summed | ByNeighbourhood
Step = PlainStep | TakenApart


def flattened(steps: Iterable[Step]) -> Iterator[PlainStep]:
    for step in steps:
        if isinstance(step, TakenApart):
            yield from flattened(step.steps)
        else:
            yield step


def readers_of_edges(steps: Iterable[Step]) -> Iterator[ByNeighbourhood]:
    """Every layer or model that is given the edges, however it is carried out."""
    for step in steps:
        if isinstance(step, TakenApart):
            yield from readers_of_edges([*step.steps, step.whole])
        elif isinstance(step, ByNeighbourhood):
            yield step


def label_of(layer: Any, number: int) -> str:
    return f"layer {number} ({getattr(layer, '__name__', type(layer).__name__)})"


def labelled(layers: Any) -> dict[str, Any]:
    """Empty unless they are a list."""
    is_list = isinstance(layers, list | tuple | torch.nn.ModuleList)
    return {label_of(layer, number): layer for number, layer in enumerate(layers if is_list else (), 1)}


def _copy_of(layer: torch.nn.Module, stand_ins: dict[int, Any]) -> torch.nn.Module:
    """PyG 2.6 copies a `Linear` by making a new one, which loses its subclass and hooks. So those go field by field."""
    remade = [
        part
        for part in layer.modules()
        if getattr(getattr(type(part), "__deepcopy__", None), "__module__", "").startswith("torch_geometric.")
    ]
    stand_ins.update({id(part): object.__new__(type(part)) for part in remade})
    for part in remade:
        vars(stand_ins[id(part)]).update(copy.deepcopy(vars(part), stand_ins))
    return copy.deepcopy(layer, stand_ins)


def prepared(layer: Any, label: str, device: torch.device) -> Any:
    """A module's copy, on the device and in evaluation mode, without the graph that it may have cached."""
    owner = getattr(layer, "__self__", layer)  # a module's method
    if isinstance(owner, torch.nn.Module):
        check_modules(owner, label)
    if not isinstance(layer, torch.nn.Module):
        return layer
    if any(isinstance(weight, torch.nn.UninitializedParameter) for weight in layer.parameters()):
        raise InvalidInputError(
            f"{type(layer).__name__} has weights that were never initialised; train or load it first"
        )
    stand_ins: dict[int, Any] = {}
    for part in layer.modules():
        for name, value in vars(part).items():
            if name.startswith("_cached") and value is not None:
                stand_ins[id(value)] = None
            elif isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses it
                stand_ins[id(value)] = value.detach().clone()
    layer = _copy_of(layer, stand_ins)
    for part in layer.modules():
        if getattr(part, "cached", False) is True:
            part.cached = False
    return layer.to(device).eval()


def may_use_edge_features(layer: Any) -> bool:
    """PyG's attention layers always name `edge_attr`, but are built for it only with an `edge_dim`."""
    return not hasattr(layer, "edge_dim") or layer.edge_dim is not None


def _is_open_ended(signature: inspect.Signature) -> bool:
    return any(own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD) for own in signature.parameters.values())


def _signatures(layer: Any) -> list[inspect.Signature]:
    """Its own; and then those of the forward passes that it inherits, for as long as it may hand arguments on."""
    if not isinstance(layer, torch.nn.Module):
        return [inspect.signature(layer)]
    found = [inspect.signature(layer.forward)]
    forwards = [vars(kind)["forward"] for kind in type(layer).__mro__ if "forward" in vars(kind)]
    for forward in forwards[1:]:
        if _is_open_ended(found[-1]) and inspect.isfunction(forward):
            found.append(inspect.signature(forward.__get__(layer)))
    return found


def step_of(layer: Any, label: str) -> ByRow | ByNeighbourhood:
    """By whether it needs a second argument."""
    if not callable(layer):
        raise InvalidInputError(f"{label} is not callable")
    try:
        signatures = _signatures(layer)
    except ValueError:  # one of torch's own, such as torch.relu
        return ByRow(label, layer)
    names = {name for signature in signatures for name in signature.parameters}
    if isinstance(layer, functools.partial):
        names -= layer.keywords.keys()
    parameters = signatures[0].parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = not needed and any(p.kind == p.VAR_POSITIONAL for p in parameters)
    if len(needed) < 2 and "edge_index" not in names and not takes_any:
        return ByRow(label, layer)
    return ByNeighbourhood(
        label,
        layer,
        keywords=_KEYWORDS & names,
        takes_features="edge_attr" in names and may_use_edge_features(layer),
        is_open_ended=_is_open_ended(signatures[-1]),
    )
