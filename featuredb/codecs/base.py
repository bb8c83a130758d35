"""What every codec does."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")


class UnfitError(Exception):
    """A value that the codec cannot hold, by its place in the rows that were given."""

    def __init__(self, row: int, column: int, value: Any, rule: str) -> None:
        self.row = row
        self.column = column
        self.value = value
        self.rule = rule


def refuse(wrong: np.ndarray, rows: np.ndarray, rule: str) -> None:
    if wrong.any():
        row, column = divmod(int(wrong.argmax()), rows.shape[1])
        raise UnfitError(row, column, rows[row, column], rule)


class Encoded(NamedTuple):
    rows: np.ndarray
    """`row_bytes` for each."""
    cell_counts: np.ndarray = np.empty(0, np.int64)
    """With `cell_bytes`: how many of `cells` each row has, in order."""
    cells: np.ndarray = np.empty(0, np.uint8)


class Codec(abc.ABC):
    """For rows of `columns` values of `dtype`. It is given them as matrices, or as `Entries` if it takes those."""

    name: ClassVar[str]
    is_lossy: ClassVar[bool] = False
    needs_fitting: ClassVar[bool] = False
    """Whether `fit` must see all the rows before any is encoded."""

    row_bytes: int
    cell_bytes = 0
    """If not 0, a row that outgrows `row_bytes` lies in cells of this size, and only the host can decode."""

    def __init__(self, dtype: np.dtype, columns: int) -> None:
        self.dtype = dtype
        self.columns = columns
        self.parameters = np.empty(0, np.uint8)
        """What `fit` found, which is stored with the table."""

    def objection(self) -> str | None:
        """Why it cannot store such rows."""
        if not self.columns:
            return "its rows are empty"
        if self.is_lossy and self.dtype.name not in FLOATS:
            return f"that is for floats, and it holds {self.dtype}"
        return None

    def takes_entries(self, are_given: bool) -> bool:
        return False

    def allows(self, row_bytes: int, parameter_bytes: int) -> bool:
        """Whether `fit` could have ended with these sizes. Native code trusts them."""
        return (row_bytes, parameter_bytes) == (self.row_bytes, 0)

    def fit(self, chunks: Iterable[Any]) -> None:  # noqa: B027
        """Settles `row_bytes` and `parameters`. An UnfitError is about the chunk that was read last."""

    @abc.abstractmethod
    def encode(self, rows: Any, ids: np.ndarray) -> Encoded:
        """`ids` are the rows' numbers in the table. Raises UnfitError."""

    def decode_tensor(self, stored: Any, dtype: Any, parameters: Any) -> Any:
        """A uint8 matrix on any device, as the same bits that csrc/rows/codec.c gives. Not for a codec with cells."""
        raise NotImplementedError
