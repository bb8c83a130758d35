"""Writing tables. Each function stages files and returns the table's next record."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._arrays import as_ids, check_range, last_occurrences, storable_dtype
from .._progress import tracked
from ..codecs import codec_for
from ..codecs.entries import Entries
from ..errors import InvalidInputError
from . import times
from .encoder import Encoder, Loss, pooled
from .inputs import (
    STEP_BYTES,
    Passes,
    RowChunk,
    Spooled,
    as_chunk,
    can_be_read_again,
    check_rows,
    check_shape,
    is_elsewhere,
    row_chunks,
    typed_like,
)
from .meanings import Meaning
from .merging import LongRows, Part
from .records import CodecRecord, TableRecord, new_id
from .rows import Rows, open_codec
from .writing import Staging


def _pieces(staging: Staging, name: str, encoder: Encoder, chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
    count = 0
    for number, chunk in enumerate(chunks):
        check_rows(chunk, encoder.dtype, encoder.row_shape, f"chunk {number} for table {name!r}")
        count += len(chunk)
        check_shape((count, *encoder.row_shape), f"table {name!r}")
        if len(chunk) * encoder.row_bytes > STEP_BYTES:
            staging.require(len(chunk) * encoder.row_bytes, f"table {name!r}")
        yield from encoder.pieces(chunk)


def _written(
    staging: Staging,
    name: str,
    encoder: Encoder,
    pieces: Iterable[RowChunk],
    total: int | None,
    earlier: CodecRecord | None,
) -> tuple[Part, CodecRecord | None]:
    """The stored rows, and the record of the codec once they are in the table."""
    part = Part(staging, encoder.updated)
    codec = encoder.codec
    long_rows = None
    if codec and codec.cell_bytes:
        long_rows = LongRows(staging, name, codec.cell_bytes, earlier, encoder.updated)
    for piece in tracked(pieces, f"writing {name}", total=total, weight=len):
        rows, cell_counts, cells = encoder.encode(piece)
        part.write(rows)
        if long_rows:
            long_rows.write(cell_counts, cells)
    if codec is None:
        return part, None
    if earlier is None:
        blob = None
        if codec.parameters.size:
            stream = staging.stream()
            stream.write(codec.parameters)
            blob = stream.finish()
        earlier = CodecRecord(
            codec.name, codec.row_bytes, blob, spans=None, cells=None, max_error=0.0, rms_error=0.0, measured_rows=0
        )
    loss = pooled(Loss(earlier.max_error, earlier.rms_error), earlier.measured_rows, encoder.loss, part.rows)
    record = dataclasses.replace(earlier, **loss._asdict(), measured_rows=earlier.measured_rows + part.rows)
    return part, long_rows.added_to(record) if long_rows else record


def _length(staging: Staging, rows: Any, row_bytes: int, what: str) -> int | None:
    """Where it is known before the rows are read. What cannot fit is then refused at once."""
    if is_elsewhere(rows):
        staging.require(rows.shape[0] * row_bytes, what)
    return next(iter(getattr(rows, "shape", ())), None)


def _put_dates(staging: Staging, name: str, chunks: Iterable[Any], unit: str, codec: str | None) -> TableRecord:
    what = f"the data for table {name!r}"

    def counted() -> Iterator[np.ndarray]:
        for chunk in chunks:
            if not times.is_dated(chunk.dtype):
                raise InvalidInputError(f"{what} has chunks of dates and chunks of plain numbers")
            yield times.new_rows(chunk, unit, np.dtype(np.int64), what)

    table = put(staging, name, counted(), codec)
    return dataclasses.replace(table, meaning=Meaning(unit=unit, from_dates=True))


def put(staging: Staging, name: str, rows: Any, codec: str | None = None) -> TableRecord:
    what = f"the data for table {name!r}"
    chunks = row_chunks(rows, what)
    first = next(chunks, None)
    if first is None:
        raise InvalidInputError(f"{what} has no chunks, so its shape is unknown; pass an empty array instead")
    if times.is_dated(first.dtype):
        return _put_dates(staging, name, itertools.chain([first], chunks), times.unit_for(first.dtype), codec)
    dtype = storable_dtype(first.dtype, what)
    row_shape = first.shape[1:]
    check_shape(first.shape, what)
    if codec is None and isinstance(first, Entries):
        codec = "sparse"
    chosen = None if codec is None else codec_for(codec, dtype, math.prod(row_shape), f"table {name!r}")
    encoder = Encoder(name, dtype, row_shape, chosen)
    total = _length(staging, rows, encoder.row_bytes, what)
    pieces: Iterable[RowChunk] = _pieces(staging, name, encoder, itertools.chain(iter([first]), chunks))
    del first  # so that it is freed once written
    if chosen and chosen.needs_fitting:
        pieces = tracked(pieces, f"fitting {codec} to {name}", total=total, weight=len)
        if can_be_read_again(rows):
            encoder.fit(pieces)
            pieces = _pieces(staging, name, encoder, row_chunks(rows, what))
        else:
            spooled = Spooled(staging.folder)
            encoder.fit(spooled.keeping(pieces))
            pieces = (piece for chunk in spooled for piece in encoder.pieces(chunk))
    part, record = _written(staging, name, encoder, pieces, total, None)
    return TableRecord(dtype.name, row_shape, new_id(), (part.finish(),), codec=record)


def check_encodable(name: str, rows: Passes, codec: str) -> None:
    """Raises what `put` would for these values, and writes nothing."""
    first = next(iter(rows.read()))
    chosen = codec_for(codec, first.dtype, math.prod(rows.shape[1:]), f"table {name!r}")
    encoder = Encoder(name, first.dtype, rows.shape[1:], chosen)
    if chosen.needs_fitting:
        encoder.fit(piece for chunk in rows.read() for piece in encoder.pieces(chunk))
    for chunk in rows.read():
        for piece in encoder.pieces(chunk):
            encoder.encode(piece)


def _encoder_of(staging: Staging, name: str, table: TableRecord, updated: np.ndarray | None = None) -> Encoder:
    codec = open_codec(staging.folder, table)
    return Encoder(name, table.numpy_dtype, table.row_shape, codec, table.rows, updated)


def append(staging: Staging, name: str, table: TableRecord, rows: Any) -> TableRecord:
    what = f"the data for table {name!r}"
    encoder = _encoder_of(staging, name, table)
    rows = typed_like(rows, table.numpy_dtype, what)
    total = _length(staging, rows, table.row_bytes, what)
    chunks = (times.as_stored(chunk, name, table, what) for chunk in row_chunks(rows, what))
    pieces = _pieces(staging, name, encoder, chunks)
    part, codec = _written(staging, name, encoder, pieces, total, table.codec)
    check_shape((table.rows + part.rows,), f"table {name!r}")
    return part.added_to(name, table, codec=codec)


def update(staging: Staging, name: str, table: TableRecord, ids: Any, rows: Any) -> TableRecord:
    what = f"the update for table {name!r}"
    ids = as_ids(ids)
    rows = as_chunk(typed_like(rows, table.numpy_dtype, what), what)
    if rows.shape != ids.shape + table.row_shape:
        raise InvalidInputError(f"{what} has shape {rows.shape}, but its ids need {ids.shape + table.row_shape}")
    if not isinstance(rows, Entries):
        rows = rows.reshape(ids.size, *table.row_shape)
    return patched(staging, name, table, ids.reshape(-1), times.as_stored(rows, name, table, what))


def patched(staging: Staging, name: str, table: TableRecord, ids: np.ndarray, rows: RowChunk) -> TableRecord:
    """`update`, with flat ids and with rows in the table's own dtype."""
    what = f"the update for table {name!r}"
    check_rows(rows, table.numpy_dtype, table.row_shape, what)
    check_range(ids, table.rows, f"table {name!r}")
    if not len(ids):
        return table
    order = last_occurrences(ids)  # the last of a repeated id wins, as in NumPy
    staging.require(len(order) * (8 + table.row_bytes), what)
    encoder = _encoder_of(staging, name, table, ids[order])
    part, codec = _written(staging, name, encoder, encoder.pieces(rows, order), len(order), table.codec)
    return part.added_to(name, table, codec=codec, lineage=new_id())


def convert(staging: Staging, name: str, table: TableRecord, codec: str | None) -> TableRecord:
    """A table that has that codec stays as it is, unless fitting it again loses nothing."""
    if codec == table.codec_name and codec != "sparse":
        return table
    dtype = table.numpy_dtype
    row_shape = table.row_shape
    chosen = None if codec is None else codec_for(codec, dtype, math.prod(row_shape), f"table {name!r}")
    staging.require(table.rows * chosen.row_bytes if chosen else table.nbytes, f"converting table {name!r}")
    rows = Rows(staging.folder, name, table, "auto")

    def read() -> Iterator[np.ndarray]:
        yield np.empty((0, *row_shape), dtype)
        yield from (data.view(dtype).reshape(-1, *row_shape) for data in rows.scan())

    return dataclasses.replace(put(staging, name, Passes(read, table.shape), codec), meaning=table.meaning)
