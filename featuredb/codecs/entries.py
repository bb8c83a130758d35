"""Rows that list only their values that are not zero."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import as_array, is_tensor
from ..errors import InvalidInputError

_STEP_ROWS = _STEP_ENTRIES = 1 << 17


def is_set(values: np.ndarray) -> np.ndarray:
    """By their bits, so that a negative zero is kept."""
    return values.view(f"u{values.itemsize}") != 0


@dataclass(frozen=True)
class Entries:
    """Row i has those from starts[i] to starts[i + 1], by ascending column of the flattened row."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    row_shape: tuple[int, ...]

    @classmethod
    def of(cls, rows: np.ndarray | Entries) -> Entries:
        if isinstance(rows, Entries):
            return rows
        flat = rows.reshape(-1)
        places = np.flatnonzero(is_set(flat))
        return cls.at(places, flat[places], len(rows), rows.shape[1:])

    @classmethod
    def at(cls, places: np.ndarray, values: np.ndarray, count: int, row_shape: tuple[int, ...]) -> Entries:
        """From ascending, distinct places in `count` flattened rows."""
        width = math.prod(row_shape)
        kept = is_set(values)
        places = places[kept]
        return cls(np.searchsorted(places, np.arange(count + 1) * width), places % width, values[kept], row_shape)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def rows(self) -> np.ndarray:
        """Of each entry."""
        return np.repeat(np.arange(len(self)), self.counts)

    def __getitem__(self, rows: slice | np.ndarray) -> Entries:
        firsts = self.starts[:-1][rows]
        counts = self.starts[1:][rows] - firsts
        starts = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])
        return Entries(starts, self.columns[places], self.values[places], self.row_shape)

    def dense(self) -> np.ndarray:
        out = np.zeros((len(self), math.prod(self.row_shape)), self.dtype)
        out[self.rows, self.columns] = self.values
        return out.reshape(self.shape)


def is_sparse(value: Any) -> bool:
    """A SciPy matrix, or a sparse tensor."""
    scipy = sys.modules.get("scipy.sparse")  # nobody can hold one before it is imported
    return bool(scipy and scipy.issparse(value)) or (is_tensor(value) and "sparse" in str(value.layout))


def spans_of(starts: np.ndarray) -> Iterator[slice]:
    """Runs of rows with a bounded number of entries. There is at least one."""
    first = 0
    count = len(starts) - 1
    while True:
        fitting = int(np.searchsorted(starts, np.int64(starts[first]) + _STEP_ENTRIES, "right")) - 1
        last = min(max(fitting, first + 1), first + _STEP_ROWS, count)
        yield slice(first, last)
        if last == count:
            return
        first = last


def entries_of(matrix: Any, what: str) -> Entries:
    """Of a sparse matrix, in whose memory they stay if it is a tidy CSR one. Repeated entries add up."""
    if matrix.ndim != 2 or (is_tensor(matrix) and matrix.dense_dim()):
        raise InvalidInputError(f"{what} is sparse, so it must be a matrix, not of shape {tuple(matrix.shape)}")
    if is_tensor(matrix):
        matrix = matrix.detach().cpu().to_sparse_coo().coalesce()
        rows, columns = as_array(matrix.indices(), what)
        values = as_array(matrix.values(), what)
        starts = np.searchsorted(rows, np.arange(len(matrix) + 1))
    else:
        try:
            matrix = matrix.tocsr()
            if not matrix.has_canonical_format:
                matrix = matrix.copy()
                matrix.sum_duplicates()
            matrix.check_format()
        except ValueError as error:
            raise InvalidInputError(f"{what} is not a sound sparse matrix: {error}") from error
        starts = matrix.indptr
        columns = matrix.indices
        values = matrix.data
    if len(columns) and not 0 <= columns.min() <= columns.max() < matrix.shape[1]:
        raise InvalidInputError(f"{what} has an entry outside its {matrix.shape[1]:,} columns")
    if not values.all():  # zeros that were written out
        kept = is_set(values)
        starts = np.concatenate([[0], np.cumsum(kept)])[starts]
        columns = columns[kept]
        values = values[kept]
    return Entries(starts, columns, values, (matrix.shape[1],))
