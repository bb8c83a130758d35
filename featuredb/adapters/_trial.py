"""The trial that tells whether a model's steps can be carried out a few nodes at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import InvalidInputError
from ._layers import ByNeighbourhood, ByRow, Keep, PlainStep, Step, Summed, TakenApart, flattened
from ._obstacles import checking_calls

_NODES, _EDGES, _TARGETS = 48, 160, 5
_LOOPS = 4  # all at node 0
_HALVES = (torch.float16, torch.bfloat16)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _HALVES else value
    return type(value)(map(_widened, value)) if type(value) in (list, tuple) else value


class _InFloat32(TorchFunctionMode):
    """Makes every 16-bit tensor act as float32, whoever holds it. Rounding to 16 bits would hide real differences."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        return func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Whether `found` is the first rows of `expected`, but for rounding. A column is judged mostly by its own size, so
    that a large one does not hide a small one."""
    first = expected[: len(found)]
    if found.shape != first.shape:
        return False
    if not expected.is_floating_point():  # rounding may tip a threshold
        return bool((found != first).float().mean() < 0.05)
    sizes = expected.double().nan_to_num(0, 0, 0).abs().amax(0)
    share = 1e-4 if expected.is_cpu else 1e-2  # a GPU may multiply with fewer bits
    is_near = (found.double() - first.double()).abs() <= share * (sizes + sizes.max() / 10)
    return bool((is_near | (found == first) | (found.isnan() & first.isnan())).all())


@contextlib.contextmanager
def _trying(label: str, h: Tensor) -> Iterator[None]:
    try:
        with checking_calls(label):
            yield
    except InvalidInputError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError, AttributeError) as error:
        raise InvalidInputError(f"{label} fails on rows of shape {tuple(h.shape[1:])}: {error!r}") from error


class Trial:
    """A small directed graph with self-loops, repeated edges and nodes that have none. Each step must give the same for
    a few of its nodes as for all of them."""

    def __init__(self, like: Tensor, node_count: int, is_weighted: bool) -> None:
        """`like` is some real rows."""
        random = torch.Generator().manual_seed(0)
        self._n_id = torch.arange(_NODES, device=like.device) % node_count
        self._x = like[torch.arange(_NODES) % len(like)]
        if like.is_floating_point():  # equal rows would hide a dependence on which they are
            finite = self._x.nan_to_num(0, 0, 0)
            spread = finite.abs().mean().clamp(min=1e-3)
            self._x = finite + spread * torch.rand(finite.shape, generator=random).to(finite)
        edges = torch.randint(_NODES - 2, (2, _EDGES), generator=random)
        edges[:, :_LOOPS] = 0
        self._edge_index = edges[:, edges[1].argsort(stable=True)].to(like.device)
        self._weights = None
        if is_weighted:
            weights = 0.5 + torch.rand(_EDGES, generator=random).to(like.device)
            weights[self._edge_index[0] == self._edge_index[1]] = 0.75  # a GPU keeps any one of a repeated loop's
            weights[-2:] = torch.tensor([0.1, 3.0])  # the few nodes' edges hold neither extreme
            self._weights = weights

    def _summed(self, step: Summed, h: Tensor) -> Tensor:
        """In memory, with dense matrices."""
        sent = h if step.send is None else step.send(h)
        own = h if step.own is None else step.own(h)
        src, dst = self._edge_index
        counts = sent.new_zeros(_NODES, _NODES, dtype=torch.float32)
        counts.index_put_((dst, src), counts.new_ones(_EDGES), accumulate=True)
        matrix = counts
        if step.takes_weights and self._weights is not None:
            matrix = torch.zeros_like(counts).index_put_((dst, src), self._weights, accumulate=True)
            if step.loops == "one":
                matrix.diagonal().copy_((matrix.diagonal() / counts.diagonal()).nan_to_num(step.loop_weight))
        if step.loops == "one":
            counts.fill_diagonal_(1)
        if step.heads:
            scores = own[:, None, -step.heads :].float() + sent[None, :, -step.heads :].float()
            scores = torch.nn.functional.leaky_relu(scores, step.slope) + counts.log()[:, :, None]
            values = sent[:, : -step.heads].float().view(_NODES, step.heads, -1)
            sums = torch.einsum("vuh,uhc->vhc", scores.softmax(1).nan_to_num(), values).flatten(1)
        else:
            if step.norm == "sym":
                scales = matrix.sum(1).rsqrt().nan_to_num(posinf=0)
                matrix = scales[:, None] * matrix * scales
            if step.is_averaged:
                matrix = matrix / counts.sum(1, keepdim=True).clamp(min=1)
            sums = matrix @ sent.float()
        return step.finish(sums.to(sent.dtype), own)

    def _of_all(self, step: PlainStep, h: Tensor, kept: list[Tensor]) -> Tensor:
        if isinstance(step, Keep):
            kept.append(h)
            return h
        if isinstance(step, Summed):
            return self._summed(step, h)
        if isinstance(step, ByNeighbourhood):
            return step.apply(h.clone(), self._edge_index.clone(), self._weights, self._n_id, _NODES)
        out = step.apply(kept.copy() if step.joins else h.clone())
        if not isinstance(out, Tensor) or out.shape[:1] != (_NODES,):
            raise InvalidInputError(f"{step.label} must return a tensor with a row for each node")
        if step.joins:
            kept.clear()
        return out

    def _of_few(self, step: ByRow | ByNeighbourhood, h: Tensor, kept: list[Tensor]) -> Tensor:
        if isinstance(step, ByRow):
            return step.apply([own[:_TARGETS].clone() for own in kept] if step.joins else h[:_TARGETS].clone())
        is_theirs = self._edge_index[1] < _TARGETS
        targets = torch.arange(_TARGETS, device=h.device)
        near, places = torch.cat([targets, self._edge_index[:, is_theirs].flatten()]).unique(return_inverse=True)
        weights = None if self._weights is None else self._weights[is_theirs]
        return step.apply(h[near], places[_TARGETS:].view(2, -1), weights, self._n_id[near], _TARGETS)

    def _checked(self, step: Step, h: Tensor, kept: list[Tensor]) -> Tensor:
        if isinstance(step, TakenApart):
            out = h
            for part in step.steps:
                out = self._checked(part, out, kept)
            with _trying(step.label, h):
                expected = self._of_all(step.whole, h, kept)
            if not _agree(out, expected):
                raise InvalidInputError(
                    f"{step.label} does not compute what its class does, so it cannot be inferred exactly"
                )
            return out
        with _trying(step.label, h):
            few = self._of_few(step, h, kept) if isinstance(step, ByRow | ByNeighbourhood) else None
            out = self._of_all(step, h, kept)
        if few is None or (len(few) == _TARGETS and _agree(few, out)):
            return out
        cause = "the other nodes, as a norm over the whole graph does, or on chance"
        if isinstance(step, ByNeighbourhood):
            cause = (
                "more than the edges into a node: on its neighbours' degrees, on further hops, on the edges out of it "
                "as with flow='target_to_source', on the other nodes, or on chance"
            )
        raise InvalidInputError(f"{step.label} cannot be inferred exactly: its result depends on {cause}")

    def run(self, steps: Sequence[Step]) -> list[Tensor]:
        """The input, and the state after each of the flattened steps."""
        states = [self._x]
        kept: list[Tensor] = []
        for plain in flattened(steps):
            with _trying(plain.label, states[-1]):
                states.append(self._of_all(plain, states[-1], kept))
        h = _widened(self._x)
        with _InFloat32() if any(state.dtype in _HALVES for state in states) else contextlib.nullcontext():
            for step in steps:
                h = self._checked(step, h, kept)
        return states
