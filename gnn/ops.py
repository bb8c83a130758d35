"""The three operations that take most of a training step, in forms that are quick on a CPU."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .sparse import SparseRows

_SPLIT_ROWS = 1024  # a bfloat16 product of more goes through `_split_linear`
_KERNEL_ROWS = 128
_BYTE_VALUES = 256


class Linear(nn.Linear):
    """A linear map with float32 weights that computes in its input's dtype."""

    def forward(self, x: Tensor | SparseRows) -> Tensor:
        if isinstance(x, SparseRows):
            out = x @ self.weight.T
            return out if self.bias is None else out.add_(self.bias)
        weight = self.weight.to(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if x.dtype == torch.bfloat16 and x.is_cpu and len(x) > _SPLIT_ROWS:
            return _split_linear(x, weight, bias)
        return functional.linear(x, weight, bias)

    def of_sums(self, x: Tensor | SparseRows, src: Tensor, dst: Tensor, weight: Tensor, num_dst: int) -> Tensor:
        """The map of `propagate`'s sums. Sparse rows are mapped first, because their sums would be dense."""
        if isinstance(x, SparseRows):
            return propagate(x @ self.weight.T, src, dst, weight, num_dst) + self.bias
        return self(propagate(x, src, dst, weight, num_dst))


def _split_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN takes milliseconds to compile a bfloat16 kernel for each new shape, and layers vary in size.

    So it gets a multiple of _KERNEL_ROWS rows, and the few that remain are done in float32.
    """
    most, rest = x.split([len(x) // _KERNEL_ROWS * _KERNEL_ROWS, len(x) % _KERNEL_ROWS])
    matrix = weight.float().T  # so that the two parts' gradients are added in float32
    out = torch.cat([most @ matrix.to(x.dtype), (rest.float() @ matrix).to(x.dtype)])
    return out if bias is None else out.add_(bias)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout that spends one random byte on an element, so `rate` is rounded down to a multiple of 1/256."""
    dropped = int(rate * _BYTE_VALUES)
    if not dropped:
        return x
    words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64, device=x.device).random_(-(2**63), None)
    noise = words.view(torch.uint8)[: x.numel()].view(x.shape)
    kept = noise.clamp_(dropped - 1, dropped).sub_(dropped - 1)
    return x * kept.to(x.dtype).mul_(_BYTE_VALUES / (_BYTE_VALUES - dropped))


def propagate(x: Tensor, src: Tensor, dst: Tensor, weight: Tensor, num_dst: int) -> Tensor:
    """`out[v] = sum(weight[e] * x[src[e]] for e where dst[e] == v)`, for ascending `dst`, with no row per edge.

    `x` is (nodes, width) and `weight` (edges,); or, with heads, (nodes, heads, width) and (heads, edges).
    """
    if x.dim() == 2:
        return propagate(x[:, None], src, dst, weight[None], num_dst).squeeze(1)
    return _Propagate.apply(x, src, dst, weight, num_dst)


def _indptr(dst: Tensor, num_dst: int) -> Tensor:
    return functional.pad(torch.bincount(dst, minlength=num_dst).cumsum(0), (1, 0))


def _sum_rows(x: Tensor, src: Tensor, indptr: Tensor, weight: Tensor) -> Tensor:
    heads = x.shape[1]
    rows = x.detach().contiguous().flatten(0, 1)
    weight = weight.detach().to(x.dtype)
    sums = [
        functional.embedding_bag(src * heads + head, rows, indptr[:-1], mode="sum", per_sample_weights=weight[head])
        for head in range(heads)
    ]
    return torch.stack(sums, dim=1) if heads > 1 else sums[0][:, None]


class _Propagate(torch.autograd.Function):
    """`embedding_bag`, with a backward pass several times quicker than its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, src: Tensor, dst: Tensor, weight: Tensor, num_dst: int) -> Tensor:
        indptr = _indptr(dst, num_dst)
        ctx.save_for_backward(x, src, dst, weight, indptr)
        return _sum_rows(x, src, indptr, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, src, dst, weight, indptr = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:  # the same sum, over reversed edges
            order = torch.argsort(src.int(), stable=True)
            grad_x = _sum_rows(grad, dst.index_select(0, order), _indptr(src, len(x)), weight.index_select(1, order))
        if ctx.needs_input_grad[3]:
            grad_weight = _edge_dots(grad.to(weight.dtype), x.to(weight.dtype), src, dst, indptr)
        return grad_x, None, None, grad_weight, None


def _edge_dots(at_dst: Tensor, at_src: Tensor, src: Tensor, dst: Tensor, indptr: Tensor) -> Tensor:
    """For each head and edge, the dot product of the rows at the edge's two ends."""
    shape = len(at_dst), len(at_src)
    if len(src) > shape[0] * shape[1]:  # repeated edges, more than a sparse matrix may hold
        return (at_dst.transpose(0, 1) @ at_src.permute(1, 2, 0))[:, dst, src]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # that CSR tensors are in beta
        edges = torch.sparse_csr_tensor(indptr, src, at_dst.new_zeros(len(src)), shape, check_invariants=False)
        heads = zip(at_dst.unbind(1), at_src.unbind(1), strict=True)
        return torch.stack([torch.sparse.sampled_addmm(edges, a, b.T).values() for a, b in heads])
