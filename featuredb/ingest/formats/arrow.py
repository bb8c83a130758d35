"""Tables whose columns have types: Parquet files, Arrow tables and DataFrames."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import InvalidInputError
from ..base.lazy import CHUNK_BYTES
from ..base.work import Work
from ..sources.files import File
from .kinds import Kind, column_kind
from .sheet import Sheet, Slab, by_column

_SAMPLE_ROWS = 2000
Batches = Callable[[int], Iterator[pa.RecordBatch]]
"""Gives all rows, in batches of up to so many."""


def _kind(datatype: pa.DataType) -> Kind:
    if pa.types.is_list(datatype) or pa.types.is_large_list(datatype) or pa.types.is_fixed_size_list(datatype):
        return "list" if _kind(datatype.value_type) in ("int", "float") else "text"
    if pa.types.is_dictionary(datatype):
        return _kind(datatype.value_type)
    if pa.types.is_integer(datatype) or pa.types.is_boolean(datatype):
        return "int"
    if pa.types.is_timestamp(datatype) or pa.types.is_date(datatype):
        return "time"
    if pa.types.is_null(datatype):
        return "empty"
    return "float" if pa.types.is_floating(datatype) or pa.types.is_decimal(datatype) else "text"


def _plain(cells: pa.Array) -> pa.Array:
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    return cells.cast(pa.string()) if str(cells.type) in ("large_string", "string_view") else cells


class ArrowSheet(Sheet):
    def __init__(self, work: Work, origin: str, schema: pa.Schema, batches: Batches) -> None:
        self._types, self._batches, self._range = list(schema.types), batches, None
        first = next(batches(16), None)
        self._step = max(16, CHUNK_BYTES * len(first) // max(1, first.nbytes)) if first else 1
        self._top = next(batches(min(self._step, _SAMPLE_ROWS)), None)
        headings, index = list(schema.names), (schema.pandas_metadata or {}).get("index_columns", [])
        if len(index) == 1 and isinstance(spec := index[0], dict):  # pandas keeps an even index as its bounds alone
            if spec["name"] is not None or (spec["start"], spec["step"]) != (0, 1):
                self._range = spec["start"], spec["step"]
                headings.append(str(spec["name"] or ""))
                self._types.append(pa.int64())
            index = headings[-1:] if self._range else []
        super().__init__(work, origin, headings, list(map(_kind, self._types)))
        if len(index) == 1 and index[0] in headings:
            self.declared.id_column = headings.index(index[0])
        for column in (column for column, kind in enumerate(self.kinds) if kind == "text"):
            if (kind := column_kind(self.sample(column))) in ("list", "time"):
                self.kinds[column] = kind

    def _cells(self, batch: pa.RecordBatch, column: int, start: int) -> pa.Array:
        if self._range and column == batch.num_columns:
            return pa.array(self._range[0] + self._range[1] * np.arange(start, start + len(batch)))
        return _plain(batch.column(column))

    def sample(self, column: int) -> list[str]:
        try:
            cells = self._cells(self._top, column, 0).cast(pa.string()) if self._top else pa.array([], pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return []
        return pc.utf8_trim_whitespace(cells).fill_null("").to_pylist()

    def float_dtype(self, columns: Sequence[int]) -> np.dtype | None:
        types = [getattr(self._types[column], "value_type", self._types[column]) for column in columns]
        if not types or not all(map(pa.types.is_floating, types)):
            return None
        return np.dtype(f"f{max(datatype.byte_width for datatype in types)}")

    def slabs(self, wanted: Sequence[int]) -> Iterator[tuple[int, Slab]]:
        start = 0
        with self.work.bar(self.origin, None) as bar:
            for batch in filter(len, self._batches(self._step)):
                bar.update(batch.nbytes)
                yield len(batch), partial(by_column, {column: self._cells(batch, column, start) for column in wanted})
                start += len(batch)


def read_parquet(file: File) -> Sheet:
    @contextmanager
    def opened() -> Iterator[pq.ParquetFile]:
        with file.seekable() as stream:
            try:
                yield pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise InvalidInputError(f"{file.origin} is truncated or damaged ({error})") from None

    def batches(step: int) -> Iterator[pa.RecordBatch]:
        with opened() as reader:
            yield from reader.iter_batches(step, use_threads=False)

    with opened() as reader:
        schema = reader.schema_arrow
    return ArrowSheet(file.work, file.origin, schema, batches)


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_column = not hasattr(value, "columns") and not hasattr(value, "schema")
    return (hasattr(value, "__arrow_c_stream__") and not is_column) or isinstance(
        value, pandas.DataFrame if pandas else ()
    )


def read_frame(work: Work, frame: Any, origin: str) -> Sheet:
    try:
        table = pa.Table.from_pandas(frame) if hasattr(frame, "iloc") else pa.table(frame)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise InvalidInputError(f"{origin} cannot become an Arrow table: {error}") from None
    return ArrowSheet(work, origin, table.schema, lambda step: filter(len, table.to_batches(step)))
