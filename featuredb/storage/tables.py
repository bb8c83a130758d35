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

from .._arrays import (
    as_array,
    as_ids,
    check_range,
    chunks_of,
    dtype_named,
    last_occurrences,
    slices_of,
    storable_dtype,
    whole_number,
)
from .._progress import tracked
from ..errors import InvalidInputError
from ..io import fs
from ..io.buffers import aligned_bytes
from ..io.files import Descriptor
from ..io.native import page_ceil
from . import npy
from .merging import tidied, write_patch
from .records import IMPORTED, MAX_DIMENSIONS, MAX_ROWS, Blob, Segment, TableRecord, new_id
from .writing import Staging

_STEP_BYTES = 8 << 20


def _check_rows(chunk: np.ndarray, dtype: np.dtype, row_shape: tuple[int, ...], what: str) -> None:
    if chunk.ndim == 0 or chunk.shape[1:] != row_shape:
        raise InvalidInputError(f"{what} has shape {chunk.shape}, but the table's rows have shape {row_shape}")
    if chunk.dtype.name != dtype.name:
        raise InvalidInputError(f"{what} has dtype {chunk.dtype}, but the table holds {dtype}; convert it first")


def _check_shape(shape: tuple[int, ...], what: str) -> None:
    if not 1 <= len(shape) <= MAX_DIMENSIONS + 1 or shape[0] >= MAX_ROWS:
        raise InvalidInputError(
            f"{what} has shape {shape}; a table has 1 to {MAX_DIMENSIONS + 1} dimensions and fewer than 2^40 rows"
        )


def _typed_like(rows: Any, dtype: np.dtype, what: str) -> Any:
    """Plain Python numbers have no dtype of their own, so they take the table's if it is of their kind."""
    if not isinstance(rows, list | tuple | int | float) or (isinstance(rows, list | tuple) and _holds_arrays(rows)):
        return rows
    array = as_array(rows, what)
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    return array


def _holds_arrays(rows: list | tuple) -> bool:
    return bool(rows) and getattr(rows[0], "ndim", 0) > 0


def _write_rows(
    staging: Staging, name: str, chunks: Iterable[np.ndarray], dtype: np.dtype, row_shape: tuple[int, ...]
) -> Segment:
    stream, count = staging.stream(), 0
    step = max(1, _STEP_BYTES // max(1, math.prod(row_shape) * dtype.itemsize))
    for number, chunk in enumerate(chunks):
        _check_rows(chunk, dtype, row_shape, f"chunk {number} for table {name!r}")
        count += len(chunk)
        _check_shape((count, *row_shape), f"table {name!r}")
        if len(chunk) > step:
            staging.require(chunk.nbytes, f"table {name!r}")
        for rows in tracked(slices_of(chunk, step), f"writing {name}", total=-(-len(chunk) // step)):
            stream.write(np.ascontiguousarray(rows, dtype))
    return Segment(stream.finish(), count)


def _row_chunks(staging: Staging, rows: Any, what: str) -> Iterator[np.ndarray]:
    """An array that lives elsewhere (another table, HDF5, Zarr) is read a slice at a time, not converted whole."""
    is_lazy = not isinstance(rows, np.ndarray) and hasattr(rows, "__array__") and hasattr(rows, "__getitem__")
    if is_lazy and isinstance(getattr(rows, "dtype", None), np.dtype) and len(getattr(rows, "shape", ())) > 0:
        staging.require(math.prod(rows.shape) * rows.dtype.itemsize, what)
        step = max(1, _STEP_BYTES // max(1, math.prod(rows.shape[1:]) * rows.dtype.itemsize))
        return (as_array(rows[at : at + step], what) for at in range(0, max(rows.shape[0], 1), step))
    return chunks_of(rows, what)


def put(staging: Staging, name: str, rows: Any) -> TableRecord:
    what = f"the data for table {name!r}"
    chunks = _row_chunks(staging, rows, what)
    first = next(chunks, None)
    if first is None:
        raise InvalidInputError(f"{what} has no chunks, so its shape is unknown; pass an empty array instead")
    dtype, row_shape = storable_dtype(first.dtype, what), first.shape[1:]
    _check_shape(first.shape, what)
    every_chunk = itertools.chain(iter([first]), chunks)
    del first  # so that it is freed once written
    return TableRecord(dtype.name, row_shape, new_id(), (_write_rows(staging, name, every_chunk, dtype, row_shape),))


def append(staging: Staging, name: str, table: TableRecord, rows: Any) -> TableRecord:
    what = f"the data for table {name!r}"
    chunks = _row_chunks(staging, _typed_like(rows, table.numpy_dtype, what), what)
    segment = _write_rows(staging, name, chunks, table.numpy_dtype, table.row_shape)
    if not segment.rows:
        return table
    _check_shape((table.rows + segment.rows,), f"table {name!r}")
    segments = (*table.segments, segment) if table.rows else (segment,)
    return tidied(staging, name, dataclasses.replace(table, segments=segments))


def update(staging: Staging, name: str, table: TableRecord, ids: Any, rows: Any) -> TableRecord:
    what, dtype = f"the update for table {name!r}", table.numpy_dtype
    ids, rows = as_ids(ids), as_array(_typed_like(rows, dtype, what), what)
    if rows.shape != ids.shape + table.row_shape:
        raise InvalidInputError(f"{what} has shape {rows.shape}, but its ids need {ids.shape + table.row_shape}")
    ids, rows = ids.reshape(-1), rows.reshape(ids.size, *table.row_shape)
    _check_rows(rows, dtype, table.row_shape, what)
    check_range(ids, table.rows, f"table {name!r}")
    if not len(ids):
        return table
    order = last_occurrences(ids)  # the last of a repeated id wins, as in NumPy
    step = max(1, _STEP_BYTES // max(1, table.row_bytes))
    staging.require(len(order) * (8 + table.row_bytes), what)
    patch = write_patch(staging, ids[order], (np.ascontiguousarray(rows[at], dtype) for at in slices_of(order, step)))
    lineage = new_id() | table.lineage & IMPORTED
    return tidied(staging, name, dataclasses.replace(table, lineage=lineage, patches=(*table.patches, patch)))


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
        _check_shape(shape, str(path))
        needed = start + math.prod(shape) * dtype.itemsize
        if min(shape) < 0 or before.st_size < needed:
            raise InvalidInputError(f"{path} has {before.st_size:,} bytes, but {dtype} {shape} needs {needed:,}")

        staging.require(before.st_size // 512, f"checksumming {path}")
        sums, buffer = staging.file(attached=True), aligned_bytes(_STEP_BYTES)
        fs.sync(file.fd)  # the commit vouches for these bytes, so they must outlast a power cut too
        fs.set_direct(file.fd, True)
        for at in tracked(range(0, before.st_size, _STEP_BYTES), f"checksumming {path.name}"):
            count = min(_STEP_BYTES, before.st_size - at)
            fs.read(file.fd, buffer[:count], at)
            buffer[count:] = 0
            sums.write_sums(buffer[: page_ceil(count)], at)
        after = os.fstat(file.fd)
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise InvalidInputError(f"{path} changed while it was being attached")
    relative = os.path.relpath(path, staging.folder.parent)
    blob = Blob(sums.finish(before.st_size).id, before.st_size, str(path), relative, max(before.st_mtime_ns, 0))
    return TableRecord(dtype.name, shape[1:], new_id(), (Segment(blob, shape[0], start),))
