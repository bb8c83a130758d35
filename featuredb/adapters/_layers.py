"""A model's layers: their copies, what each takes, and the steps of those that are plain callables."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import InvalidInputError, NotFoundError
from ._inputs import Inputs
from ._obstacles import check_modules
from ._steps import ByNeighbourhood, LayerGraph, ModelStep, States, by_row, ends_in, inexact, only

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
        return {key: prepared(part, label, device) for key, part in layer.items()}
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
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    return inspect.Parameter.VAR_POSITIONAL in kinds or inspect.Parameter.VAR_KEYWORD in kinds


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


def _argument_names(layer: Any) -> set[str]:
    names = {name for signature in _signatures(layer) for name in signature.parameters}
    return names - layer.keywords.keys() if isinstance(layer, functools.partial) else names


def _takes_edges(layer: Any, label: str) -> bool:
    """If it needs no second argument, it goes row by row."""
    if not callable(layer):
        raise InvalidInputError(f"{label} is not callable")
    try:
        parameters = _signatures(layer)[0].parameters.values()
    except ValueError:  # one of torch's own, such as torch.relu
        return False
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = not needed and any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return len(needed) > 1 or takes_any or "edge_index" in _argument_names(layer)


def by_neighbourhood(
    layer: Any, label: str, relation: LayerGraph, inputs: tuple[ModelStep, ...], given: Collection[str] | None = None
) -> ByNeighbourhood:
    """`given` are the keywords that a model hands the layer. Otherwise it gets those that it names."""
    keywords = _KEYWORDS.intersection(_argument_names(layer) if given is None else given)
    if not may_use_edge_features(layer):
        keywords -= {"edge_attr"}
    if len(inputs) == 2 and getattr(layer, "add_self_loops", False):
        cause = "it adds self-loops between sources and destinations, which joins nodes by their places in a batch"
        raise inexact(label, f"{cause}; use add_self_loops=False")
    is_open_ended = given is None and _is_open_ended(_signatures(layer)[-1])
    for keyword, what, option in ("edge_weight", "weights", "weight"), ("edge_attr", "features", "edge_attr"):
        if is_open_ended and keyword not in keywords and relation.tables[keyword]:
            raise InvalidInputError(
                f"{label} takes *args or **kwargs, so infer cannot tell whether it wants the {what} in "
                f"{relation.tables[keyword]!r}; name its arguments, with {keyword} if it does, or pass {option}=None"
            )
    lacks_features = "edge_attr" in keywords and not relation.tables["edge_attr"]
    if lacks_features and relation.tables["edge_weight"] and getattr(layer, "edge_dim", None) == 1:
        raise InvalidInputError(
            f"{label} has edge_dim=1, so it may want the weights in {relation.tables['edge_weight']!r} as its edge "
            "features; name that table in edge_attr=, or pass weight=None"
        )
    relation.taken |= keywords
    return ByNeighbourhood(label, relation.dst, inputs, relation, keywords, layer)


def add_callable(
    layer: Any, label: str, states: States, inputs: Inputs, over_edges: Callable[..., ModelStep] = by_neighbourhood
) -> States:
    """The states after a callable, or after a dict of row-wise ones by node type."""
    if isinstance(layer, Mapping):
        states = dict(states)
        for key, function in layer.items():
            if key not in states:
                raise NotFoundError(f"{label} names the node type {key!r}, but the node types are {list(states)}")
            if _takes_edges(function, label):
                raise InvalidInputError(f"{label} must hold callables of x alone, but that of {key!r} takes more")
            states[key] = by_row(f"{label} for {key!r}", function, states[key])
        return states
    if not _takes_edges(layer, label):
        return {key: by_row(label, layer, step) for key, step in states.items()}
    relation = inputs.relation(None, label)
    return only({relation.dst: over_edges(layer, label, relation, ends_in(states, relation))}, states, label)
