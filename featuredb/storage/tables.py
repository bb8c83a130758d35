"""Writing tables. Each function stages files and returns the table's next record."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import as_ids, check_range, dtype_named, last_occurrences, storable_dtype, whole_number
from .._progress import tracked
from ..codecs import codec_for
from ..codecs.entries import Entries
from ..errors import InvalidInputError
from ..io import fs
from ..io.buffers import aligned_bytes
from ..io.files import Descriptor
from ..io.native import page_ceil
from . import npy, times
from .encoder import Encoder, Loss, pooled
from .inputs import (
    STEP_BYTES,
    Chunk,
    Passes,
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
from .records import Blob, CodecRecord, Segment, TableRecord, new_id
from .rows import Rows, open_codec
from .writing import Staging


def _pieces(
    staging: Staging, name: str, encoder: Encoder, chunks: Iterable[Chunk], like: tuple[np.dtype, tuple[int, ...]]
) -> Iterator[Chunk]:
    count = 0
    for number, chunk in enumerate(chunks):
        check_rows(chunk, *like, f"chunk {number} for table {name!r}")
        count += len(chunk)
        check_shape((count, *like[1]), f"table {name!r}")
        if len(chunk) * encoder.row_bytes > STEP_BYTES:
            staging.require(len(chunk) * encoder.row_bytes, f"table {name!r}")
        yield from encoder.pieces(chunk)


def _written(
    staging: Staging,
    name: str,
    encoder: Encoder,
    pieces: Iterable[Chunk],
    total: int | None,
    earlier: CodecRecord | None,
) -> tuple[Part, CodecRecord | None]:
    """The stored rows, and the record of the codec once they are in the table."""
    part, codec = Part(staging, encoder.updated), encoder.codec
    long_rows = (
        LongRows(staging, name, codec.cell_bytes, earlier, encoder.updated) if codec and codec.cell_bytes else None
    )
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
            (stream := staging.stream()).write(codec.parameters)
            blob = stream.finish()
        earlier = CodecRecord(codec.name, codec.row_bytes, blob, None, None, 0.0, 0.0, 0)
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
    like = dtype, row_shape = storable_dtype(first.dtype, what), first.shape[1:]
    check_shape(first.shape, what)
    codec = "sparse" if codec is None and isinstance(first, Entries) else codec
    chosen = None if codec is None else codec_for(codec, dtype, math.prod(row_shape), f"table {name!r}")
    encoder = Encoder(name, dtype, row_shape, chosen)
    total = _length(staging, rows, encoder.row_bytes, what)
    pieces: Iterable[Chunk] = _pieces(staging, name, encoder, itertools.chain(iter([first]), chunks), like)
    del first  # so that it is freed once written
    if chosen and chosen.needs_fitting:
        pieces = tracked(pieces, f"fitting {codec} to {name}", total=total, weight=len)
        if can_be_read_again(rows):
            encoder.fit(pieces)
            pieces = _pieces(staging, name, encoder, row_chunks(rows, what), like)
        else:
            encoder.fit((spooled := Spooled(staging.folder)).keeping(pieces))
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
    what, encoder = f"the data for table {name!r}", _encoder_of(staging, name, table)
    rows = typed_like(rows, table.numpy_dtype, what)
    total = _length(staging, rows, table.row_bytes, what)
    chunks = (times.as_stored(chunk, name, table, what) for chunk in row_chunks(rows, what))
    pieces = _pieces(staging, name, encoder, chunks, (table.numpy_dtype, table.row_shape))
    part, codec = _written(staging, name, encoder, pieces, total, table.codec)
    check_shape((table.rows + part.rows,), f"table {name!r}")
    return part.added_to(name, table, codec=codec)


def update(staging: Staging, name: str, table: TableRecord, ids: Any, rows: Any) -> TableRecord:
    what, dtype = f"the update for table {name!r}", table.numpy_dtype
    ids, rows = as_ids(ids), as_chunk(typed_like(rows, dtype, what), what)
    if rows.shape != ids.shape + table.row_shape:
        raise InvalidInputError(f"{what} has shape {rows.shape}, but its ids need {ids.shape + table.row_shape}")
    ids, rows = ids.reshape(-1), rows if isinstance(rows, Entries) else rows.reshape(ids.size, *table.row_shape)
    return patched(staging, name, table, ids, times.as_stored(rows, name, table, what))


def patched(staging: Staging, name: str, table: TableRecord, ids: np.ndarray, rows: Chunk) -> TableRecord:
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
    dtype, row_shape = table.numpy_dtype, table.row_shape
    chosen = None if codec is None else codec_for(codec, dtype, math.prod(row_shape), f"table {name!r}")
    staging.require(table.rows * chosen.row_bytes if chosen else table.nbytes, f"converting table {name!r}")
    rows = Rows(staging.folder, name, table, "auto")

    def read() -> Iterator[np.ndarray]:
        yield np.empty((0, *row_shape), dtype)
        yield from (data.view(dtype).reshape(-1, *row_shape) for data in rows.scan())

    return dataclasses.replace(put(staging, name, Passes(read, table.shape), codec), meaning=table.meaning)


def _npy_layout(path: Path) -> tuple[np.dtype, tuple[int, ...], int] | None:
    with path.open("rb") as file:
        if not (head := file.read(npy.HEAD_BYTES)).startswith(npy.MAGIC):
            return None
    header = npy.parse_header(head, str(path))
    if header.is_fortran and len(header.shape) > 1:
        raise InvalidInputError(f"{path} is in Fortran order, so its rows are not contiguous; use put to copy it")
    return header[:3]


def _attached_layout(path: Path, dtype: Any, shape: Any, offset: int | None) -> tuple[np.dtype, tuple[int, ...], int]:
    try:
        dtype = dtype if dtype is None else dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        shape = shape if shape is None else tuple(whole_number(size, "a size in shape") for size in shape)
    except TypeError as error:
        raise InvalidInputError(f"cannot attach {path} with dtype={dtype!r} and shape={shape!r}: {error}") from error
    given = (dtype, shape, offset if offset is None else whole_number(offset, "offset"))
    if header := _npy_layout(path):
        if any(value is not None and value != found for value, found in zip(given, header, strict=True)):
            raise InvalidInputError(f"{path} is a .npy file of {header[0]} {header[1]}; leave out dtype, shape, offset")
        return header
    if dtype is None or shape is None:
        raise InvalidInputError(f"{path} has no .npy header; to attach raw rows, give dtype= and shape=")
    return dtype, shape, given[2] or 0


def attach(staging: Staging, path: Path, dtype: Any, shape: Any, offset: int | None) -> TableRecord:
    with fs.errors(f"attach {path}"):
        path = path.resolve(strict=True)
        if not path.is_file() or path.parent == staging.folder:
            raise InvalidInputError(f"cannot attach {path}: it must be a regular file outside the store's data folder")
        file = Descriptor(fs.open_read(path))
        before = os.fstat(file.fd)
        dtype, shape, start = _attached_layout(path, dtype, shape, offset)
        if storable_dtype(dtype, str(path)) != dtype:
            raise InvalidInputError(f"{path} is big-endian, so it cannot be read in place; use put to copy it")
        check_shape(shape, str(path))
        needed = start + math.prod(shape) * dtype.itemsize
        if min(shape) < 0 or before.st_size < needed:
            raise InvalidInputError(f"{path} has {before.st_size:,} bytes, but {dtype} {shape} needs {needed:,}")

        staging.require(before.st_size // 512, f"checksumming {path}")
        sums, buffer = staging.file(attached=True), aligned_bytes(STEP_BYTES)
        fs.sync(file.fd)  # the commit vouches for these bytes, so they must outlast a power cut too
        fs.set_direct(file.fd, True)
        for at in tracked(range(0, before.st_size, STEP_BYTES), f"checksumming {path.name}"):
            count = min(STEP_BYTES, before.st_size - at)
            fs.read(file.fd, buffer[:count], at)
            buffer[count:] = 0
            sums.write_sums(buffer[: page_ceil(count)], at)
        after = os.fstat(file.fd)
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise InvalidInputError(f"{path} changed while it was being attached")
    relative = os.path.relpath(path, staging.folder.parent)
    blob = Blob(sums.finish(before.st_size).id, before.st_size, str(path), relative, max(before.st_mtime_ns, 0))
    return TableRecord(dtype.name, shape[1:], new_id(), (Segment(blob, shape[0], start),))
