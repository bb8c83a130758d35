"""Parquet files. Feature rows may be many columns, or one column of lists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import InvalidInputError
from ..base.lazy import CHUNK_BYTES, FLOAT32
from ..base.words import plain_name
from ..sources.files import File
from .sheet import Kind, Sheet


def _kind(datatype: pa.DataType) -> Kind:
    if pa.types.is_list(datatype) or pa.types.is_large_list(datatype) or pa.types.is_fixed_size_list(datatype):
        return "list"
    if pa.types.is_dictionary(datatype):
        return _kind(datatype.value_type)
    if pa.types.is_integer(datatype) or pa.types.is_boolean(datatype):
        return "int"
    return "float" if pa.types.is_floating(datatype) or pa.types.is_decimal(datatype) else "text"


class ParquetSheet(Sheet):
    def __init__(self, file: File) -> None:
        self.work, self.origin, self._path = file.work, file.origin, file.seekable()
        self._widths: dict[int, int] = {}
        with self._open() as reader:
            self._schema = reader.schema_arrow
        self.names = ["" if name == "__index_level_0__" else plain_name(name) for name in self._schema.names]
        self.kinds = [_kind(datatype) for datatype in self._schema.types]

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self._path, buffer_size=1 << 16, pre_buffer=False) as reader:
                yield reader
        except (pa.ArrowException, OSError) as error:
            raise InvalidInputError(f"{self.origin} is truncated or damaged ({error})") from None

    def where(self, row: int) -> str:
        return f"{self.origin}, row {row}"

    def float_dtype(self, columns: Sequence[int]) -> np.dtype:
        """Floats keep their precision."""
        types = [getattr(self._schema.types[column], "value_type", self._schema.types[column]) for column in columns]
        if not all(map(pa.types.is_floating, types)):
            return FLOAT32
        return np.dtype(f"f{max(datatype.byte_width for datatype in types)}")

    def batches(self, types: dict[int, np.dtype]) -> Iterator[dict[int, pa.Array]]:
        with self._open() as reader, self.work.bar(self.origin, None) as bar:
            first = next(reader.iter_batches(16, use_threads=False), None)
            if first is None:
                return
            step = max(16, CHUNK_BYTES * len(first) // max(1, first.nbytes))
            for batch in reader.iter_batches(step, use_threads=False):
                bar.update(batch.nbytes)
                cells = {column: batch.column(column) for column in types}
                yield {c: v.dictionary_decode() if pa.types.is_dictionary(v.type) else v for c, v in cells.items()}

    def _floats(self, cells: pa.Array, column: int, start: int, optional: bool) -> np.ndarray:
        if self.kinds[column] != "list":
            return super()._floats(cells, column, start, optional)
        lengths = pc.list_value_length(cells)
        width = self._widths.setdefault(column, lengths[0].as_py() or 0)
        self._require(pc.equal(lengths, width), cells, column, start, f"but the first row has {width} values")
        values = cells.flatten()
        if _kind(values.type) not in ("int", "float"):
            self._refuse(cells, column, start, 0, "which is not a list of numbers")
        if values.null_count:
            self._refuse(cells, column, start, pc.index(values.is_null(), True).as_py() // width, "which has a null")
        return values.to_numpy(zero_copy_only=False).reshape(len(cells), width)
