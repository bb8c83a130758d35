"""A table's record: its segments and patches, its codec and its optimiser."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ..._arrays import DTYPES, dtype_named
from ...codecs import CODECS
from ..encoding import require
from ..meanings import Meaning
from .blobs import Blob

MAX_ROWS = 1 << 40
MAX_DIMENSIONS = 31
_MAX_VALUES = 1 << 59  # so that a table's size in bytes fits in int64
_NO_MEANING = Meaning()


@dataclass(frozen=True)
class Segment:
    """Rows from `offset`. In a patch, their int64 ids come first, at 0."""

    blob: Blob
    rows: int
    offset: int = 0


@dataclass(frozen=True)
class CodecRecord:
    """How a table's rows are encoded. The errors are over all the `measured_rows` that were ever written with it."""

    name: str
    row_bytes: int
    parameters: Blob | None
    spans: TableRecord | None
    """For each row: where its cells are, if it has any."""
    cells: TableRecord | None
    max_error: float
    rms_error: float
    measured_rows: int

    @property
    def long_rows(self) -> tuple[TableRecord, ...]:
        return (self.spans, self.cells) if self.spans and self.cells else ()

    def check(self, table: TableRecord) -> None:
        require(self.name in CODECS, f"unknown codec {self.name!r}")
        codec = CODECS[self.name](table.numpy_dtype, math.prod(table.row_shape))
        fits = codec.allows(self.row_bytes, self.parameters.nbytes if self.parameters else 0)
        require(fits and not codec.objection(), "a codec does not fit its table")
        found = [(inner.dtype, inner.row_shape, inner.codec) for inner in self.long_rows]
        wanted = [("uint64", (), None), ("uint8", (codec.cell_bytes,), None)] if codec.cell_bytes else []
        require(found == wanted and (not self.spans or self.spans.rows == table.rows), "the long rows do not fit")


@dataclass(frozen=True)
class OptimizerRecord:
    """How a table was trained, as of its rows."""

    name: str
    steps: int
    settings: dict[str, float] = dataclasses.field(hash=False)
    state: TableRecord | None = None
    """Float32 for each of the table's first rows. Those of the rest are zeros."""


@dataclass(frozen=True)
class TableRecord:
    """The dtype and shapes are those of the decoded rows, and the parts hold the stored ones."""

    dtype: str
    row_shape: tuple[int, ...]
    lineage: int
    """Changes whenever an existing row may have, which makes plans stale."""
    segments: tuple[Segment, ...]
    patches: tuple[Segment, ...] = ()
    holds_erased: bool = False
    """Whether its files still have bytes of erased nodes."""
    codec: CodecRecord | None = None
    meaning: Meaning = _NO_MEANING
    optimizer: OptimizerRecord | None = None

    def __post_init__(self) -> None:
        require(self.dtype in DTYPES, f"unknown dtype {self.dtype!r}")
        require(len(self.row_shape) <= MAX_DIMENSIONS, "too many dimensions")
        require(math.prod(filter(None, self.shape)) < _MAX_VALUES, "the shape is too large")
        require(self.segments and sum(part.rows for part in self.parts) < MAX_ROWS, "a bad row count")
        if self.codec:
            self.codec.check(self)
        for part in self.parts:
            require(part.offset + part.rows * self.row_bytes <= part.blob.nbytes, "a segment outgrows its file")
        require(all(patch.offset >= 8 * patch.rows for patch in self.patches), "a patch has no room for its ids")
        require(self.meaning.axis <= len(self.row_shape), "a table lacks the dimension that its nodes lie along")

    @property
    def parts(self) -> tuple[Segment, ...]:
        return self.segments + self.patches

    @property
    def rows(self) -> int:
        return sum(segment.rows for segment in self.segments)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.row_shape)

    @property
    def length(self) -> int:
        """How many nodes, edges or items it has values for: its rows, unless they lie along another axis."""
        return self.shape[self.meaning.axis]

    @property
    def numpy_dtype(self) -> np.dtype:
        return dtype_named(self.dtype)

    @property
    def is_scalar(self) -> bool:
        return self.row_shape in ((), (1,))

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def codec_name(self) -> str | None:
        return self.codec.name if self.codec else None

    @property
    def decoded_row_bytes(self) -> int:
        return math.prod(self.row_shape) * (2 if self.dtype == "bfloat16" else self.numpy_dtype.itemsize)

    @property
    def row_bytes(self) -> int:
        """What a row takes in a segment, a copy or a cache."""
        return self.codec.row_bytes if self.codec else self.decoded_row_bytes

    @property
    def is_sent_encoded(self) -> bool:
        """To a device. Only the host can find a long row's cells."""
        return bool(self.codec and not self.codec.long_rows)

    @property
    def sent_row_bytes(self) -> int:
        """What a row takes on a device, or on its way there."""
        return self.row_bytes if self.is_sent_encoded else self.decoded_row_bytes

    @property
    def nbytes(self) -> int:
        """Decoded. Budgets such as "10%" are shares of this."""
        return self.rows * self.decoded_row_bytes

    @property
    def stored_bytes(self) -> int:
        """Without what updates have replaced or added."""
        beside = [*self.codec.long_rows, self.codec.parameters] if self.codec else []
        return self.rows * self.row_bytes + sum(stored.nbytes for stored in beside if stored)

    @property
    def is_compact(self) -> bool:
        long_rows = self.codec.long_rows if self.codec else ()
        return all(len(table.parts) == 1 for table in (self, *long_rows))
