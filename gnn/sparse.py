"""Input features that are mostly zero, as bags of words are, multiplied by their non-zero entries alone."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# Outside these limits, finding the entries costs a CPU more than the dense product saves.
_LEAST_ELEMENTS = 1 << 20
_MOST_DENSITY = 1 / 5
_PROBED_ROWS = 64
# The backward pass sums rows of the gradient in blocks of this many, which stay in a core's cache.
_BLOCK_ROWS = 512
_LEAST_COLUMN_ENTRIES = 32  # in each block, on average


class SparseRows:
    """A constant float32 matrix in CSR form. It has what a first layer needs: `len`, `rows[:n]` and `rows @ matrix`."""

    def __init__(self, indptr: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int) -> None:
        self._indptr = indptr
        self._columns = columns
        self._values = values
        self._width = width
        self._prefixes: dict[int, SparseRows] = {}

    @classmethod
    def of(cls, x: Tensor) -> SparseRows:
        x = x.contiguous()
        count, width = x.shape
        # NumPy has no bfloat16, and compares float16 slowly. By its bits -0.0 is an entry, which is harmless.
        numbers = (x.view(torch.int16) if x.element_size() == 2 else x).numpy()
        found = np.flatnonzero(numbers != 0)
        values = torch.from_numpy(numbers.take(found)).view(x.dtype).float().numpy()
        indptr = np.searchsorted(found, np.arange(count + 1) * width)
        return cls(indptr, found - found // width * width, values, width)

    def __len__(self) -> int:
        return len(self._indptr) - 1

    def __getitem__(self, first: slice) -> SparseRows:
        """Only `rows[:n]`. Prefixes are kept, so that the products with one share its transpose."""
        count = first.stop
        if count not in self._prefixes:
            end = self._indptr[count]
            parts = self._indptr[: count + 1], self._columns[:end], self._values[:end]
            self._prefixes[count] = SparseRows(*parts, self._width)
        return self._prefixes[count]

    def __matmul__(self, matrix: Tensor) -> Tensor:
        return _Product.apply(self, matrix)

    def _times(self, matrix: Tensor) -> Tensor:
        indptr, columns, values = map(torch.from_numpy, (self._indptr, self._columns, self._values))
        rows = matrix.detach().contiguous()
        return functional.embedding_bag(columns, rows, indptr[:-1], mode="sum", per_sample_weights=values)

    @cached_property
    def _transposes(self) -> SparseRows:
        """The transpose of each block of rows, stacked. Blocks are few enough that adding them up costs little."""
        from scipy.sparse import csr_array

        blocks = max(1, min(len(self) // _BLOCK_ROWS, len(self._values) // (_LEAST_COLUMN_ENTRIES * self._width)))
        shift = np.repeat(np.arange(len(self)) * blocks // len(self) * self._width, np.diff(self._indptr))
        shape = len(self), blocks * self._width
        by_column = csr_array((self._values, self._columns + shift, self._indptr), shape).tocsc()
        return SparseRows(by_column.indptr, by_column.indices, by_column.data, len(self))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: SparseRows, matrix: Tensor) -> Tensor:
        ctx.rows = rows
        ctx.shape = matrix.shape
        return rows._times(matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        sums = ctx.rows._transposes._times(grad).view(-1, *ctx.shape)
        return None, sums.sum(0) if len(sums) > 1 else sums[0]


def worth_compressing(x: Tensor, dense_rows: int) -> bool:
    """Whether a sparse product with `x` beats a dense one with `dense_rows` rows. A wrong guess costs only time."""
    if not x.is_cpu or x.requires_grad or x.numel() < _LEAST_ELEMENTS:
        return False
    probe = x[:: max(1, len(x) // _PROBED_ROWS)]
    return int((probe != 0).sum()) / probe.numel() * len(x) <= _MOST_DENSITY * dense_rows
