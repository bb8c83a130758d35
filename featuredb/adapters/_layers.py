"""A model's layers: their copies, what each takes, and the steps of those that are plain callables."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import InvalidInputError, NotFoundError
from ._inputs import Inputs
from ._obstacles import check_modules
from ._steps import ByNeighbourhood, GraphLayer, ModelStep, States, by_neighbourhood, by_row, ends_in, only

_KEYWORDS = frozenset({"n_id", "batch_size", "edge_weight", "edge_attr"})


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
    if isinstance(layer, Mapping | torch.nn.ModuleDict):
        return {key: prepared(own, label, device) for key, own in layer.items()}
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


def layer_of(layer: Any, label: str) -> GraphLayer | None:
    """None if it needs no second argument, and so goes row by row."""
    if not callable(layer):
        raise InvalidInputError(f"{label} is not callable")
    try:
        signatures = _signatures(layer)
    except ValueError:  # one of torch's own, such as torch.relu
        return None
    names = {name for signature in signatures for name in signature.parameters}
    if isinstance(layer, functools.partial):
        names -= layer.keywords.keys()
    parameters = signatures[0].parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = not needed and any(p.kind == p.VAR_POSITIONAL for p in parameters)
    if len(needed) < 2 and "edge_index" not in names and not takes_any:
        return None
    if not may_use_edge_features(layer):
        names.discard("edge_attr")
    return GraphLayer(label, layer, _KEYWORDS & names, _is_open_ended(signatures[-1]))


def add_callable(
    layer: Any,
    label: str,
    states: States,
    inputs: Inputs,
    take_apart: Callable[[ByNeighbourhood], ModelStep] | None = None,
) -> States:
    """The states after a callable, or after a dict of row-wise ones by node type."""
    if isinstance(layer, Mapping):
        states = dict(states)
        for key, own in layer.items():
            if key not in states:
                raise NotFoundError(f"{label} names the node type {key!r}, but the node types are {list(states)}")
            if layer_of(own, label):
                raise InvalidInputError(f"{label} must hold callables of x alone, but that of {key!r} takes more")
            states[key] = by_row(f"{label} for {key!r}", own, states[key])
        return states
    reader = layer_of(layer, label)
    if reader is None:
        return {key: by_row(label, layer, step) for key, step in states.items()}
    relation = inputs.relation(None, label)
    whole = by_neighbourhood(reader, relation, *ends_in(states, relation))
    return only({relation.dst: take_apart(whole) if take_apart else whole}, states, label)
