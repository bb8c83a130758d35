"""Arrays that lie in a file as they would in memory: .npy and .npz, safetensors, and raw rows."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..._arrays import dtype_named
from ...errors import InvalidInputError
from ...storage.npy import HEAD_BYTES, MAGIC, parse_header
from ..base import limits
from ..base.faults import blaming
from ..base.lazy import CHUNK_BYTES, LazyArray
from ..sources.files import File, Folder

_LENGTH_BYTES = 8  # safetensors begins with the length of its header
_TENSOR_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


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


def read_npz(folder: Folder, *required: str) -> dict[str, LazyArray]:
    folder.require(*(f"{key}.npy" for key in required))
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


def read_safetensors(file: File) -> dict[str, LazyArray]:
    """The format's own library maps the file and has no bfloat16 for NumPy. Reading its JSON header here lets a tensor
    be streamed or attached like any other array."""
    header_bytes = int.from_bytes(file.head(_LENGTH_BYTES), "little")
    if header_bytes > limits.HEADER_BYTES:
        raise InvalidInputError(f"{file.origin}: the header is over the limit of {limits.HEADER_BYTES:,} bytes")
    data_offset = _LENGTH_BYTES + header_bytes
    with blaming(f"{file.origin}: the header is truncated or damaged"):
        entries = {
            name: (str(entry["dtype"]), tuple(map(int, entry["shape"])), list(map(int, entry["data_offsets"])))
            for name, entry in json.loads(file.head(data_offset)[_LENGTH_BYTES:]).items()
            if name != "__metadata__"
        }

    tensors = {}
    for name, (code, shape, span) in entries.items():
        origin = f"{file.origin}/{name}"
        if code not in _TENSOR_DTYPES:
            raise InvalidInputError(f"{origin} has dtype {code}, which a table cannot hold")
        dtype = dtype_named(_TENSOR_DTYPES[code])
        byte_count = math.prod(shape) * dtype.itemsize
        if len(span) != 2 or min(*shape, *span) < 0 or span[1] - span[0] != byte_count:
            raise InvalidInputError(f"{origin}: the offsets {span} do not fit shape {shape} of {code}")
        if data_offset + span[1] > file.size:
            raise InvalidInputError(
                f"{origin} is truncated: it ends at byte {data_offset + span[1]:,} of {file.size:,}"
            )
        tensors[name] = replace(stored_array(file, data_offset + span[0], shape or (1,), dtype), origin=origin)
    return tensors
