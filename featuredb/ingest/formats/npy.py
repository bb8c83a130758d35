"""NumPy's .npy and .npz files, and raw binary arrays."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from dataclasses import replace
from tokenize import TokenError

import numpy as np

from ...errors import InvalidInputError
from ..base import limits
from ..base.lazy import BFLOAT16, CHUNK_BYTES, LazyArray, read_at
from ..sources.files import File, Folder

MAGIC = b"\x93NUMPY"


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
        with file.seekable().open("rb") as stream:
            for start in range(0, shape[0], step):
                columns = np.empty((width, min(step, shape[0] - start)), dtype)
                for index, column in enumerate([columns] if step >= shape[0] else columns):
                    read_at(stream, offset + (index * shape[0] + start) * dtype.itemsize, column, file.origin)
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
    head = file.head(12 + limits.NPY_HEADER_BYTES)
    if not head.startswith(MAGIC):
        raise InvalidInputError(f"{file.origin} is not a .npy file: it has no header")
    is_first_version = head[6:7] == b"\x01"
    if int.from_bytes(head[8 : 10 if is_first_version else 12], "little") > limits.NPY_HEADER_BYTES:
        raise InvalidInputError(f"{file.origin}: the header is over the limit of {limits.NPY_HEADER_BYTES:,} bytes")
    stream = io.BytesIO(head)
    stream.seek(8)
    parse = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    try:
        shape, fortran, dtype = parse(stream, max_header_size=limits.NPY_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
        raise InvalidInputError(f"{file.origin}: the .npy header is truncated or damaged ({error})") from None
    if min(shape, default=0) < 0:
        raise InvalidInputError(f"{file.origin}: the header gives the impossible shape {shape}")
    if dtype == np.dtype("V2"):  # .npy has no name for bfloat16, and this is what np.save writes for it
        dtype = BFLOAT16
    expected = stream.tell() + math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and file.size != expected:
        cause = "is truncated" if file.size < expected else "has bytes beyond its array"
        raise InvalidInputError(
            f"{file.origin} {cause}: shape {shape} of {dtype} takes {expected:,} bytes, but it has {file.size:,}"
        )
    rows = stored_array(file, stream.tell(), shape or (1,), dtype, fortran)
    return replace(rows, attachment={"path": file.path}) if rows.attachment and shape else rows


def read_npz(folder: Folder) -> dict[str, LazyArray]:
    return {found[1]: read_npy(folder.files[found[0]]) for found in folder.match(r"(?s)(.*)\.npy")}


def read_raw(file: File, dtype: np.dtype, row_shape: tuple[int, ...]) -> LazyArray:
    row_bytes = math.prod(row_shape) * dtype.itemsize
    count, rest = divmod(file.size, row_bytes)
    if rest:
        raise InvalidInputError(
            f"{file.origin} has {file.size:,} bytes, not a multiple of the {row_bytes:,} in a row of "
            f"{math.prod(row_shape)} {dtype}: it is truncated, or --dtype or --dim is wrong"
        )
    return stored_array(file, 0, (count, *row_shape), dtype)
