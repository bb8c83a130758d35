"""Making a table of a file where it lies. The store keeps only its checksums."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import dtype_named, storable_dtype, whole_number
from .._progress import tracked
from ..errors import InvalidInputError
from ..io import fs
from ..io.buffers import aligned_bytes
from ..io.files import Descriptor
from ..io.native import PAGE_BYTES, page_ceil
from . import npy
from .blobs import SUM_BYTES
from .inputs import STEP_BYTES, check_shape
from .records import Blob, Segment, TableRecord, new_id
from .writing import BlobFile, Staging


class _ArrayInFile(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int


def _npy_array(path: Path) -> _ArrayInFile | None:
    with path.open("rb") as file:
        head = file.read(npy.HEAD_BYTES)
    if not head.startswith(npy.MAGIC):
        return None
    header = npy.parse_header(head, str(path))
    if header.is_fortran and len(header.shape) > 1:
        raise InvalidInputError(f"{path} is in Fortran order, so its rows are not contiguous; use put to copy it")
    return _ArrayInFile(header.dtype, header.shape, header.offset)


def _array_in(path: Path, dtype: Any, shape: Any, offset: int | None) -> _ArrayInFile:
    """What is given must agree with the file's header, if it has one."""
    try:
        if dtype is not None:
            dtype = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        if shape is not None:
            shape = tuple(whole_number(size, "a size in shape") for size in shape)
    except TypeError as error:
        raise InvalidInputError(f"cannot attach {path} with dtype={dtype!r} and shape={shape!r}: {error}") from error
    if offset is not None:
        offset = whole_number(offset, "offset")
    array = _npy_array(path)
    if array:
        if any(
            given is not None and given != found for given, found in zip((dtype, shape, offset), array, strict=True)
        ):
            raise InvalidInputError(
                f"{path} is a .npy file of {array.dtype} {array.shape}; leave out dtype, shape, offset"
            )
        return array
    if dtype is None or shape is None:
        raise InvalidInputError(f"{path} has no .npy header; to attach raw rows, give dtype= and shape=")
    return _ArrayInFile(dtype, shape, offset or 0)


def _check_array(path: Path, array: _ArrayInFile, file_bytes: int) -> None:
    if storable_dtype(array.dtype, str(path)) != array.dtype:
        raise InvalidInputError(f"{path} is big-endian, so it cannot be read in place; use put to copy it")
    check_shape(array.shape, str(path))
    needed = array.offset + math.prod(array.shape) * array.dtype.itemsize
    if min(array.shape) < 0 or file_bytes < needed:
        raise InvalidInputError(f"{path} has {file_bytes:,} bytes, but {array.dtype} {array.shape} needs {needed:,}")


def _checksummed(staging: Staging, path: Path, file: Descriptor, file_bytes: int) -> BlobFile:
    staging.require(file_bytes * SUM_BYTES // PAGE_BYTES, f"checksumming {path}")
    sums = staging.file(attached=True)
    buffer = aligned_bytes(STEP_BYTES)
    fs.sync(file.fd)  # the commit vouches for these bytes, so they must outlast a power cut too
    fs.set_direct(file.fd, True)
    for at in tracked(range(0, file_bytes, STEP_BYTES), f"checksumming {path.name}"):
        count = min(STEP_BYTES, file_bytes - at)
        fs.read(file.fd, buffer[:count], at)
        buffer[count:] = 0
        sums.write_sums(buffer[: page_ceil(count)], at)
    return sums


def attach(staging: Staging, path: Path, dtype: Any, shape: Any, offset: int | None) -> TableRecord:
    with fs.errors(f"attach {path}"):
        path = path.resolve(strict=True)
        if not path.is_file() or path.parent == staging.folder:
            raise InvalidInputError(f"cannot attach {path}: it must be a regular file outside the store's data folder")
        file = Descriptor(fs.open_read(path))
        before = os.fstat(file.fd)
        array = _array_in(path, dtype, shape, offset)
        _check_array(path, array, before.st_size)
        sums = _checksummed(staging, path, file, before.st_size)
        after = os.fstat(file.fd)
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise InvalidInputError(f"{path} changed while it was being attached")
    relative = os.path.relpath(path, staging.folder.parent)
    blob = Blob(sums.finish(before.st_size).id, before.st_size, str(path), relative, max(before.st_mtime_ns, 0))
    return TableRecord(array.dtype.name, array.shape[1:], new_id(), (Segment(blob, array.shape[0], array.offset),))
