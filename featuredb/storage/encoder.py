"""Making stored rows of given ones, for one change to one table, and measuring what that loses."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._arrays import slices_of
from ..codecs.base import Codec, Encoded, UnfitError
from ..codecs.entries import Entries, spans_of
from ..errors import InvalidInputError
from ..io.decoder import Decoder
from ..io.jobs import Job
from ..io.ops import Take
from ..io.readers import Backend
from ..io.source import Source
from .inputs import STEP_BYTES, RowChunk

_PIECE_BYTES = 512 << 10  # encoding makes several passes, which should stay in the cache


class Loss(NamedTuple):
    """How far the values that a table now gives are from those that it was given."""

    max_error: float
    rms_error: float


def pooled(first: Loss, first_count: int, second: Loss, second_count: int) -> Loss:
    total = max(first_count + second_count, 1)
    shares = first.rms_error * math.sqrt(first_count / total), second.rms_error * math.sqrt(second_count / total)
    return Loss(max(first.max_error, second.max_error), math.hypot(*shares))


def _loss(codec: Codec, given: np.ndarray, stored: np.ndarray) -> Loss:
    """Measured with the decoder that readers use."""
    source = Source("the rows", codec.row_bytes, len(stored), [], hot_rows=len(stored))
    decoded = np.empty_like(given)
    source.set_hot(stored)
    decoder = Decoder(codec.name, codec.dtype, codec.columns, codec.parameters)
    Job([Take(source, np.arange(len(stored)), decoded, decoder=decoder)]).run(Backend("mmap"))
    wide = np.float64 if given.itemsize == 8 else np.float32
    with np.errstate(all="ignore"):
        errors = np.abs(decoded.astype(wide, copy=False) - given.astype(wide, copy=False))
        largest = errors.max()
        if not np.isfinite(largest):
            errors[~np.isfinite(given)] = 0  # the codec kept those as they were
            largest = errors.max()
        if not np.isfinite(largest):
            row, column = divmod(int(errors.argmax()), codec.columns)
            rule = f"that is too near the end of {codec.dtype} for {codec.name}"
            raise UnfitError(row, column, given[row, column], rule)
    errors /= largest or 1  # or else their squares could overflow
    return Loss(float(largest), float(largest) * math.sqrt(np.square(errors, out=errors).mean()))


class Encoder:
    """Without a codec, the stored rows are the given ones. `updated` is the ids of the rows that will come, ascending;
    without it they follow the first `start`."""

    def __init__(
        self,
        name: str,
        dtype: np.dtype,
        row_shape: tuple[int, ...],
        codec: Codec | None,
        start: int = 0,
        updated: np.ndarray | None = None,
    ) -> None:
        self.codec = codec
        self.updated = updated
        self.loss = Loss(0.0, 0.0)
        self.dtype = dtype
        self.row_shape = row_shape
        self._name = name
        self._start = start
        self._done_rows = 0
        self._decoded_bytes = math.prod(row_shape) * dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.codec.row_bytes if self.codec else self._decoded_bytes

    def pieces(self, chunk: RowChunk, order: np.ndarray | None = None) -> Iterator[RowChunk]:
        """Its rows, or those that `order` lists, a few at a time and in the form that the codec takes."""
        is_sparse = isinstance(chunk, Entries)
        as_entries = self.codec is not None and self.codec.takes_entries(is_sparse)
        widest = self.row_bytes if as_entries and is_sparse else max(self.row_bytes, self._decoded_bytes)
        step = max(1, (_PIECE_BYTES if self.codec else STEP_BYTES) // max(1, widest))
        if isinstance(chunk, Entries):
            chunk = chunk if order is None else chunk[order]
            for span in spans_of(chunk.starts):
                for at in range(span.start, span.stop, step):
                    piece = chunk[at : min(at + step, span.stop)]
                    piece = dataclasses.replace(piece, values=piece.values.astype(self.dtype, copy=False))
                    yield piece if as_entries else piece.dense().reshape(len(piece), -1)
            return
        parts = slices_of(chunk, step) if order is None else (chunk[at] for at in slices_of(order, step))
        for rows in parts:
            rows = np.ascontiguousarray(rows, self.dtype).reshape(len(rows), math.prod(self.row_shape))
            yield Entries.of(rows) if as_entries else rows

    def _refusal(self, unfit: UnfitError, ids: Any) -> InvalidInputError:
        column = tuple(map(int, np.unravel_index(unfit.column, self.row_shape or (1,))))
        place = f"row {ids[unfit.row]}, column {column[0] if len(column) == 1 else column}"
        return InvalidInputError(f"{place} of table {self._name!r} is {unfit.value!s}, but {unfit.rule}")

    def fit(self, pieces: Iterable[RowChunk]) -> None:
        ids = range(0)

        def counted() -> Iterator[RowChunk]:
            nonlocal ids
            for piece in pieces:
                ids = range(ids.stop, ids.stop + len(piece))
                yield piece

        assert self.codec is not None
        try:
            self.codec.fit(counted())
        except UnfitError as unfit:
            raise self._refusal(unfit, ids) from None

    def encode(self, piece: Any) -> Encoded:
        """The next piece."""
        if self.codec is None:
            return Encoded(piece)
        first = self._done_rows
        end = first + len(piece)
        self._done_rows = end
        ids = np.arange(first, end) + self._start if self.updated is None else self.updated[first:end]
        try:
            encoded = self.codec.encode(piece, ids)
            if self.codec.is_lossy:
                self.loss = pooled(self.loss, first, _loss(self.codec, piece, encoded.rows), len(piece))
        except UnfitError as unfit:
            raise self._refusal(unfit, ids) from None
        return encoded
