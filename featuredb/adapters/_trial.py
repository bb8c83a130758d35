"""The trial that tells whether a model's steps can be carried out a few nodes at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import Database, InvalidInputError
from .._arrays import as_tensor
from ._obstacles import checking_calls
from ._steps import ByNeighbourhood, ByRow, Forward, Given, LayerEdges, LayerGraph, ModelStep, Summed, in_order, inexact

_NODES = 48
_EDGES = 160
_TARGETS = 5  # the few nodes
_LOOPS = 4  # all at node 0
_LONE_NODES = 2  # the last, which have no edges
_LIKE_ROWS = 8  # of a table, which the trial's rows resemble
_LEAST_SPREAD = 1e-3
_TIPPED_SHARE = 0.05  # of whole numbers, which may differ since rounding may tip a threshold
_CPU_TOLERANCE = 1e-4  # as a share of a column's size
_GPU_TOLERANCE = 1e-2  # a GPU may multiply with fewer bits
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
    if not expected.numel():
        return True
    if not expected.is_floating_point():
        return bool((found != first).float().mean() < _TIPPED_SHARE)
    sizes = expected.double().nan_to_num(0, 0, 0).abs().amax(0)
    tolerance = _CPU_TOLERANCE if expected.is_cpu else _GPU_TOLERANCE
    is_near = (found.double() - first.double()).abs() <= tolerance * (sizes + sizes.max() / 10)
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
    """For each relation a small directed graph with self-loops, repeated edges and nodes that have none. Each step must
    give the same for a few of its nodes as for all of them."""

    def __init__(self, db: Database, counts: Mapping[str, int], device: torch.device, dtype: torch.dtype) -> None:
        """`counts` are those of the nodes by type, and `dtype` is the model's."""
        self._db = db
        self._counts = counts
        self._device = device
        self._dtype = dtype
        self._random = torch.Generator().manual_seed(0)
        self._graphs: dict[LayerGraph, LayerEdges] = {}

    def _like(self, name: str, count: int, dtype: torch.dtype | None) -> Tensor:
        """Rows like the table's."""
        like = as_tensor(self._db.table(name, cache=0)[:_LIKE_ROWS]).to(self._device, dtype)
        rows = like[torch.arange(count) % len(like)] if len(like) else like.new_zeros(count, *like.shape[1:])
        if not rows.is_floating_point():
            return rows
        finite = rows.nan_to_num(0, 0, 0)
        spread = finite.abs().mean().clamp(min=_LEAST_SPREAD)  # equal rows would hide a dependence on which they are
        return finite + spread * torch.rand(finite.shape, generator=self._random).to(finite)

    def _n_id(self, step: ModelStep) -> Tensor:
        return torch.arange(_NODES, device=self._device) % max(self._counts[step.node_type], 1)

    def _edges(self, relation: LayerGraph) -> LayerEdges:
        if relation in self._graphs:
            return self._graphs[relation]
        index = torch.randint(_NODES - _LONE_NODES, (2, _EDGES), generator=self._random)
        index[:, :_LOOPS] = 0
        index = index[:, index[1].argsort(stable=True)].to(self._device)
        edges = {"edge_index": index}
        if relation.tables["edge_weight"]:
            weights = 0.5 + torch.rand(_EDGES, generator=self._random).to(self._device)
            weights[index[0] == index[1]] = 0.75  # a GPU keeps any one of a repeated loop's
            weights[-2:] = torch.tensor([0.1, 3.0])  # the few nodes' edges hold neither extreme
            edges["edge_weight"] = weights
        if relation.tables["edge_attr"]:
            edges["edge_attr"] = self._like(relation.tables["edge_attr"], _EDGES, None)
        self._graphs[relation] = edges
        return edges

    def _summed(self, step: Summed, sent: Tensor, dst_scores: Tensor) -> Tensor:
        """In memory, with dense matrices."""
        edges = self._edges(step.relation)
        src, dst = edges["edge_index"]
        counts = sent.new_zeros(_NODES, _NODES, dtype=torch.float32)
        counts.index_put_((dst, src), counts.new_ones(_EDGES), accumulate=True)
        matrix = counts
        if step.table_for("edge_weight"):
            matrix = torch.zeros_like(counts).index_put_((dst, src), edges["edge_weight"], accumulate=True)
            if step.loops == "one":
                matrix.diagonal().copy_((matrix.diagonal() / counts.diagonal()).nan_to_num(step.loop_weight))
        if step.loops == "one":
            counts.fill_diagonal_(1)
        if step.heads:
            scores = dst_scores[:, None] + sent[None, :, -step.heads :]
            scores = torch.nn.functional.leaky_relu(scores, step.slope) + counts.log()[:, :, None]
            values = sent[:, : -step.heads].view(_NODES, step.heads, -1)
            sums = torch.einsum("vuh,uhc->vhc", scores.softmax(1).nan_to_num(), values).flatten(1)
        else:
            if step.norm == "sym":
                scales = matrix.sum(1).rsqrt().nan_to_num(posinf=0)
                matrix = scales[:, None] * matrix * scales
            if step.is_averaged:
                matrix = matrix / counts.sum(1, keepdim=True).clamp(min=1)
            sums = matrix @ sent.float()
        return sums.to(sent.dtype)

    def _of_all(self, step: ModelStep, values: Mapping[ModelStep, Tensor]) -> Tensor:
        rows = [values[earlier].clone() for earlier in step.inputs]
        with _trying(step.label, rows[0]):
            if isinstance(step, Summed):
                return self._summed(step, rows[0], rows[-1])
            if isinstance(step, ByNeighbourhood):
                return step.apply(rows, list(map(self._n_id, step.inputs)), self._edges(step.relation), _NODES)
            if isinstance(step, Forward):
                return step.apply(rows, self._edges)
            assert isinstance(step, ByRow)
            out = step.apply(*rows)
        if not isinstance(out, Tensor) or out.shape[:1] != (_NODES,):
            raise InvalidInputError(f"{step.label} must return a tensor with a row for each node")
        return out

    def _of_few(self, step: ByRow | ByNeighbourhood, rows: list[Tensor]) -> Tensor:
        if isinstance(step, ByRow):
            return step.apply(*(h[:_TARGETS].clone() for h in rows))
        edges = self._edges(step.relation)
        is_kept = edges["edge_index"][1] < _TARGETS
        src, dst = edges["edge_index"][:, is_kept]
        targets = torch.arange(_TARGETS, device=src.device)
        if len(rows) == 1:
            near, places = torch.cat([targets, src]).unique(return_inverse=True)
            nodes = [near]
        else:  # descending, so that no source has its own number for its place
            near, places = (-src).unique(return_inverse=True)
            nodes = [-near, targets]
        kept = {name: column[is_kept] for name, column in edges.items() if name != "edge_index"}
        kept["edge_index"] = torch.stack([places[-len(src) :], dst])
        n_ids = [self._n_id(earlier)[ids] for earlier, ids in zip(step.inputs, nodes, strict=True)]
        return step.apply([h[ids] for h, ids in zip(rows, nodes, strict=True)], n_ids, kept, _TARGETS)

    def _checked(self, step: ModelStep, values: Mapping[ModelStep, Tensor]) -> Tensor:
        out = self._of_all(step, values)
        if step.whole and not _agree(out, self._of_all(step.whole, values)):
            raise inexact(step.label, "it does not compute what its class does")
        if not isinstance(step, ByRow | ByNeighbourhood):
            return out
        rows = [values[earlier] for earlier in step.inputs]
        with _trying(step.label, rows[0]):
            few = self._of_few(step, rows)
        if isinstance(few, Tensor) and few.shape[:1] == (_TARGETS,) and _agree(few, out):
            return out
        if isinstance(step, ByRow):
            raise inexact(step.label, "it depends on the other nodes, as a norm over the graph does, or on chance")
        raise inexact(
            step.label,
            "it depends on more than the edges into a node: on its neighbours' degrees, on further hops, on the edges "
            "out of it as with flow='target_to_source', on the other nodes, or on chance",
        )

    def run(self, results: Iterable[ModelStep]) -> dict[ModelStep, Tensor]:
        """The rows of every step that the results need."""
        steps = in_order(results, with_wholes=True)
        samples: dict[ModelStep, Tensor] = {}
        for step in steps:
            if isinstance(step, Given):
                samples[step] = self._like(step.table, _NODES, self._dtype) if step.table else self._n_id(step)
            else:
                samples[step] = self._of_all(step, samples)
        exact: dict[ModelStep, Tensor] = {}
        with _InFloat32() if any(h.dtype in _HALVES for h in samples.values()) else contextlib.nullcontext():
            for step in steps:
                exact[step] = _widened(samples[step]) if isinstance(step, Given) else self._checked(step, exact)
        return samples
