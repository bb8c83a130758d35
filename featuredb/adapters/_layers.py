"""A model as steps that can each be carried out over the whole graph, and the trial that tells whether they can."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import InvalidInputError

_TRIAL_NODES, _TRIAL_EDGES, _TRIAL_TARGETS = 48, 160, 5


@dataclass
class ByRow:
    """Each node's new state follows from its own. With `joins`, from the list of its states that were kept."""

    label: str
    apply: Callable[[Any], Tensor]
    joins: bool = False


@dataclass
class Keep:
    label: str


@dataclass
class Summed:
    """`finish(sums, own(h))`, where `sums` are those of the neighbours' `send(h)`. None is `h` itself.

    With `heads`, they are weighted by GAT's attention, and both rows end with a score for each head.
    """

    label: str
    norm: str
    loops: str
    send: Callable[[Tensor], Tensor] | None
    own: Callable[[Tensor], Tensor] | None
    finish: Callable[[Tensor, Tensor], Tensor]
    heads: int = 0
    slope: float = 0.0
    reference: Callable[[Tensor, Tensor], Tensor] | None = None
    """The layer that it stands for."""


@dataclass
class ByNeighbourhood:
    """A callable on the rows of some nodes and of all their neighbours, the former first."""

    label: str
    layer: Callable[..., Tensor]
    keywords: frozenset[str]

    def apply(self, x: Tensor, edge_index: Tensor, n_id: Tensor, batch_size: int) -> Tensor:
        known = {"n_id": n_id, "batch_size": batch_size}
        return self.layer(x, edge_index, **{name: known[name] for name in self.keywords})[:batch_size]


Step = ByRow | Keep | Summed | ByNeighbourhood


def label_of(layer: Any, number: int) -> str:
    return f"layer {number} ({getattr(layer, '__name__', type(layer).__name__)})"


def prepared(layer: Any, device: torch.device) -> Any:
    """A module's copy, on the device and in evaluation mode, without the graph that it may have cached."""
    if not isinstance(layer, torch.nn.Module):
        return layer
    if any(isinstance(weight, torch.nn.UninitializedParameter) for weight in layer.parameters()):
        raise InvalidInputError(
            f"{type(layer).__name__} has weights that were never initialised; train or load it first"
        )
    caches = [value for part in layer.modules() for name, value in vars(part).items() if name.startswith("_cached")]
    layer = copy.deepcopy(layer, {id(value): None for value in caches if value is not None})
    for part in layer.modules():
        if getattr(part, "cached", False) is True:
            part.cached = False
    return layer.to(device).eval()


def step_of(layer: Any, label: str) -> ByRow | ByNeighbourhood:
    """By whether it needs a second argument."""
    if not callable(layer):
        raise InvalidInputError(f"{label} is not callable")
    try:
        parameters = inspect.signature(layer.forward if isinstance(layer, torch.nn.Module) else layer).parameters
    except ValueError:  # one of torch's own, such as torch.relu
        return ByRow(label, layer)
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if (
        len(needed) < 2
        and "edge_index" not in parameters
        and (needed or not any(p.kind == p.VAR_POSITIONAL for p in parameters.values()))
    ):
        return ByRow(label, layer)
    return ByNeighbourhood(label, layer, frozenset(parameters.keys() & {"n_id", "batch_size"}))


def _summed(step: Summed, h: Tensor, edge_index: Tensor) -> Tensor:
    """In memory, with dense matrices."""
    sent, own = (h if part is None else part(h) for part in (step.send, step.own))
    counts = sent.new_zeros(len(h), len(h), dtype=torch.float32)
    counts.index_put_((edge_index[1], edge_index[0]), counts.new_ones(edge_index.shape[1]), accumulate=True)
    if step.loops == "one":
        counts.fill_diagonal_(1)
    if step.heads:
        scores = own[:, None, -step.heads :].float() + sent[None, :, -step.heads :].float()
        shares = (torch.nn.functional.leaky_relu(scores, step.slope) + counts.log()[:, :, None]).softmax(1).nan_to_num()
        sums = torch.einsum(
            "vuh,uhc->vhc", shares, sent[:, : -step.heads].float().view(len(h), step.heads, -1)
        ).flatten(1)
    else:
        scales = counts.sum(1).pow({"sum": 0, "mean": -1, "sym": -0.5}[step.norm]).nan_to_num(posinf=0)
        sums = (scales[:, None] * counts * (scales if step.norm == "sym" else 1)) @ sent.float()
    return step.finish(sums.to(sent.dtype), own)


def agree(first: Any, second: Tensor) -> bool:
    if not isinstance(first, Tensor) or first.shape != second.shape:
        return False
    if not second.is_floating_point():  # rounding may tip a threshold
        return bool((first != second).float().mean() < 0.05)
    first, second = first.double().nan_to_num(), second.double().nan_to_num()
    tolerance = 1e-3 if second.is_cpu else 1e-2  # a GPU may multiply with fewer bits
    return bool(((first - second).abs() <= tolerance * second.abs().max()).all())


class Trial:
    """A small directed graph with self-loops, repeated edges and nodes that have none. Each step must give the same for
    a few of its nodes as for all of them."""

    def __init__(self, like: Tensor, node_count: int) -> None:
        """`like` is some real rows."""
        count, random = min(_TRIAL_NODES, node_count), torch.Generator().manual_seed(0)
        self.x = like[torch.arange(count) % len(like)]
        if self.x.is_floating_point():  # equal rows would hide a dependence on which they are
            spread = self.x.nan_to_num(0, 0, 0).abs().mean().clamp(min=1e-3)
            self.x = self.x.nan_to_num(0, 0, 0) + spread * torch.rand(self.x.shape, generator=random).to(self.x)
        edges = torch.randint(max(count - 2, 1), (2, _TRIAL_EDGES), generator=random)
        edges[0, :4], edges[1, :4] = 0, 0
        self.edge_index = edges[:, edges[1].argsort(stable=True)].to(like.device)

    def _by_neighbourhood(self, step: ByNeighbourhood, h: Tensor) -> tuple[Tensor, Tensor]:
        nodes, count = torch.arange(len(h), device=h.device), min(_TRIAL_TARGETS, len(h))
        edges = self.edge_index[:, self.edge_index[1] < count]
        near, places = torch.cat([nodes[:count], edges.flatten()]).unique(return_inverse=True)
        return step.apply(h, self.edge_index, nodes, len(h)), step.apply(
            h[near], places[count:].view(2, -1), near, count
        )

    def _one(self, step: Step, h: Tensor, kept: list[Tensor]) -> Tensor:
        if isinstance(step, Keep):
            kept.append(h)
            return h
        if isinstance(step, Summed):
            whole = _summed(step, h, self.edge_index)
            if step.reference and not agree(step.reference(h, self.edge_index), whole) and whole.element_size() > 2:
                raise InvalidInputError(
                    f"{step.label} does not compute what its class does, so it cannot be inferred exactly"
                )
            return whole
        if isinstance(step, ByRow):
            few = [own[:_TRIAL_TARGETS].clone() for own in kept] if step.joins else h[:_TRIAL_TARGETS].clone()
            whole, part = step.apply(kept if step.joins else h.clone()), step.apply(few)
            cause = "the other nodes, as a norm over the whole graph does, or on chance"
        else:
            whole, part = self._by_neighbourhood(step, h)
            cause = (
                "more than a node's own neighbours: on their degrees, on further hops, on the other nodes, or on chance"
            )
        if not isinstance(whole, Tensor) or len(whole) != len(h):
            raise InvalidInputError(f"{step.label} must return a tensor with a row for each node")
        if not agree(part, whole[:_TRIAL_TARGETS]) and not (
            whole.element_size() == 2 and torch.allclose(part, whole[:_TRIAL_TARGETS], 0.05, 0.05)
        ):
            raise InvalidInputError(f"{step.label} cannot be inferred exactly: its result depends on {cause}")
        return whole

    def run(self, steps: Sequence[Step]) -> list[Tensor]:
        """The input, and the state after each step."""

        def refuse_cached(module: torch.nn.Module, _: Any) -> None:
            if getattr(module, "cached", False) is True:  # which would keep the trial's graph
                raise InvalidInputError(
                    f"{step.label} calls a {type(module).__name__} that caches its graph; list that itself"
                )

        states, kept = [self.x], list[Tensor]()
        with torch.nn.modules.module.register_module_forward_pre_hook(refuse_cached):
            for step in steps:
                try:
                    states.append(self._one(step, h := states[-1], kept))
                except InvalidInputError:
                    raise
                except (RuntimeError, TypeError, ValueError, IndexError) as error:
                    raise InvalidInputError(
                        f"{step.label} fails on rows of shape {tuple(h.shape[1:])}: {error}"
                    ) from error
        return states
