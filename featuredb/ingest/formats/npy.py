"""NumPy's .npy and .npz files, and raw binary arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...errors import InvalidInputError
from ...storage.npy import HEAD_BYTES, MAGIC, parse_header
from ..base.lazy import CHUNK_BYTES, LazyArray
from ..sources.files import File, Folder


def stored_array(file: File, offset: int, shape: tuple[int, ...], dtype: np.dtype, fortran: bool = False) -> LazyArray:
    """The array at `offset`, which the caller has checked against the file's size. Chunks have native byte order."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    width = math.prod(shape[1:])
    step = max(1, CHUNK_BYTES // max(8, width * dtype.itemsize))
    fortran = fortran and width > 1 and shape[0] > 1

    def by_rows() -> Iterator[np.ndarray]:
        with file.open() as stream:
            if file.path is not None:
                stream.seek(offset)
            else:
                for skipped in range(0, offset, CHUNK_BYTES):
                    stream.read(min(CHUNK_BYTES, offset - skipped))
            for start in range(0, shape[0], step):
                chunk = np.empty((min(step, shape[0] - start), *shape[1:]), dtype)
                if stream.readinto(chunk.reshape(-1).view(np.uint8)) != chunk.nbytes:
                    raise InvalidInputError(f"{file.origin} is truncated before row {start + len(chunk):,}")
                yield chunk.astype(native, copy=False)

    def by_columns() -> Iterator[np.ndarray]:
        with file.seekable() as stream:
            for start in range(0, shape[0], step):
                columns = np.empty((width, min(step, shape[0] - start)), dtype)
                for index, column in enumerate([columns] if step >= shape[0] else columns):
                    stream.seek(offset + (index * shape[0] + start) * dtype.itemsize)
                    if stream.readinto(column.reshape(-1).view(np.uint8).data) != column.nbytes:
                        raise InvalidInputError(f"{file.origin} is truncated")
                yield np.ascontiguousarray(columns.reshape(*shape[:0:-1], -1).T, native)

    in_place = file.path is not None and dtype.isnative and not fortran
    return LazyArray(
        file.origin,
        shape,
        native,
        by_columns if fortran else by_rows,
        transpose=lambda: stored_array(file, offset, shape[::-1], dtype, not fortran),
        attachment={"path": file.path, "dtype": dtype, "shape": shape, "offset": offset} if in_place else None,
    )


def read_npy(file: File) -> LazyArray:
    """Only the header is read here. Arrays of Python objects keep their dtype and are never unpickled."""
    head = file.head(HEAD_BYTES)
    if not head.startswith(MAGIC):
        raise InvalidInputError(f"{file.origin} is not a .npy file: it has no header")
    dtype, shape, offset, fortran = parse_header(head, file.origin)
    expected = offset + math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and file.size != expected:
        cause = "is truncated" if file.size < expected else "has bytes beyond its array"
        raise InvalidInputError(
            f"{file.origin} {cause}: shape {shape} of {dtype} takes {expected:,} bytes, but it has {file.size:,}"
        )
    rows = stored_array(file, offset, shape or (1,), dtype, fortran)
    return replace(rows, attachment={"path": file.path}) if rows.attachment and shape else rows


def read_npz(folder: Folder) -> dict[str, LazyArray]:
    return {found[1]: read_npy(folder.files[found[0]]) for found in folder.match(r"(?s)(.*)\.npy")}


def read_raw(file: File, dtype: np.dtype, row_shape: tuple[int, ...]) -> LazyArray:
    row_bytes = math.prod(row_shape) * dtype.itemsize
    count, rest = divmod(file.size, row_bytes)
    if rest:
        raise InvalidInputError(
            f"{file.origin} has {file.size:,} bytes, not a multiple of the {row_bytes:,} in a row of "
            f"{math.prod(row_shape)} {dtype}: it is truncated, or `dtype=` or `dim=` is wrong"
        )
    return stored_array(file, 0, (count, *row_shape), dtype)
