"""Tables whose columns have types: Parquet files, Arrow tables and datasets, and DataFrames."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ... import _urls
from ..base import limits
from ..base.faults import BAD_DATA, blaming, damaged
from ..base.lazy import CHUNK_BYTES
from ..base.manifest import EXPORT_KEY
from ..base.texts import from_lengths, laid_out
from ..base.work import Work
from ..sources.files import File
from .kinds import Kind, column_kind
from .sheet import Sheet, Slab, by_column

_SAMPLE_ROWS = 2000
_LEAST_BATCH_ROWS = 16  # the first batch has so many, and shows how large a row is
_BUFFER_BYTES = 1 << 16
_LEAST_SCAN_ROWS = 8192  # a dataset's scan that is given up reads on, which takes minutes in tiny batches
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_UUID_DASHES = [8, 12, 16, 20]  # after so many digits
_SPARK_VECTOR = ["type", "size", "indices", "values"]

Batches = Callable[[int, Sequence[int]], Iterator[dict[int, pa.Array]]]
"""Gives all rows of these columns, in batches of up to so many."""


def _is_spark_vector(datatype: pa.DataType) -> bool:
    return pa.types.is_struct(datatype) and [member.name for member in datatype] == _SPARK_VECTOR


def _kind(datatype: pa.DataType) -> Kind:
    datatype = getattr(datatype, "storage_type", datatype)
    if pa.types.is_list(datatype) or pa.types.is_large_list(datatype) or pa.types.is_fixed_size_list(datatype):
        return "list" if _kind(datatype.value_type) in ("int", "float") else "text"
    if _is_spark_vector(datatype):
        return "list"
    if pa.types.is_dictionary(datatype):
        return _kind(datatype.value_type)
    if pa.types.is_decimal(datatype):
        return "float" if datatype.scale > 0 else "int"
    if pa.types.is_integer(datatype) or pa.types.is_boolean(datatype):
        return "int"
    if pa.types.is_timestamp(datatype) or pa.types.is_date(datatype):
        return "time"
    if pa.types.is_null(datatype):
        return "empty"
    return "float" if pa.types.is_floating(datatype) else "text"


def _uuid_texts(cells: pa.Array) -> pa.Array:
    octets = laid_out(cells.fill_null(bytes(16)).cast(pa.binary()))[1]
    digits = _HEX[np.stack([octets >> 4, octets & 15], axis=1).reshape(-1, 32)]
    texts = from_lengths(np.full(len(cells), 36), np.insert(digits, _UUID_DASHES, ord("-"), axis=1).reshape(-1))
    return pc.if_else(cells.is_valid(), texts.cast(pa.string()), None)


def _dense_vectors(cells: pa.Array) -> pa.Array:
    """Spark's sparse vectors have a size and indices. In its dense ones those are null."""
    _, sizes, indices, values = cells.flatten()
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    bounds = np.append(0, np.cumsum(np.where(sizes.is_valid(), sizes.fill_null(0), counts)))
    rows = np.repeat(np.arange(len(cells)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    is_sparse = np.asarray(sizes.is_valid())[rows]
    given = indices.filter(sizes.is_valid()).flatten().to_numpy(zero_copy_only=False)
    if len(given) != is_sparse.sum() or not ((given >= 0) & (given < np.diff(bounds)[rows[is_sparse]])).all():
        raise pa.ArrowInvalid("a sparse vector's indices do not fit its size and values")
    if bounds[-1] * 8 > limits.ROW_BYTES:
        raise pa.ArrowInvalid(f"its sparse vectors are too wide to make dense: {np.diff(bounds).max():,} values")
    places[is_sparse] = given
    dense = np.zeros(bounds[-1])
    dense[bounds[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.ListArray.from_arrays(bounds.astype(np.int32), dense, mask=cells.is_null())


def _dense_bytes(cells: pa.Array) -> int:
    return 8 * max(0, pc.sum(cells.field("size")).as_py() or 0) if _is_spark_vector(cells.type) else 0


def _plain(cells: pa.Array) -> pa.Array:
    """Decimals go by their digits, as text does, so that none is lost on the way."""
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if cells.type == pa.binary(16):
        return _uuid_texts(cells)
    if _is_spark_vector(cells.type):
        return _dense_vectors(cells)
    is_text = pa.types.is_decimal(cells.type) or str(cells.type) in ("large_string", "string_view")
    return cells.cast(pa.string()) if is_text else cells


def _batch_bytes(batch: dict[int, pa.Array]) -> int:
    return sum(cells.nbytes for cells in batch.values())


def _batch_rows(batches: Batches, columns: Sequence[int]) -> int:
    """How many rows make a chunk."""
    first = next(batches(_LEAST_BATCH_ROWS, columns), None)
    if not first:
        return 1
    byte_count = _batch_bytes(first) + sum(map(_dense_bytes, first.values()))
    return max(_LEAST_BATCH_ROWS, CHUNK_BYTES * len(first[0]) // max(1, byte_count))


class _EvenIndex(NamedTuple):
    """pandas saves an index of evenly spaced numbers as its bounds alone. The sheet makes it its last column."""

    start: int
    step: int


class ArrowSheet(Sheet):
    def __init__(self, work: Work, origin: str, schema: pa.Schema, batches: Batches) -> None:
        self.types = list(schema.types)
        self.batches = batches
        columns = range(len(self.types))
        self.step = _batch_rows(batches, columns)
        self._top = next(batches(min(self.step, _SAMPLE_ROWS), columns), None)
        self._even_index = None
        headings = list(schema.names)
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        if len(index) == 1 and isinstance(index[0], dict):
            bounds = index[0]
            if bounds["name"] is not None or (bounds["start"], bounds["step"]) != (0, 1):
                self._even_index = _EvenIndex(bounds["start"], bounds["step"])
                headings.append(str(bounds["name"] or ""))
                self.types.append(pa.int64())
            index = headings[-1:] if self._even_index else []
        super().__init__(work, origin, headings, list(map(_kind, self.types)))
        self.declared.index_columns = [headings.index(name) for name in index if name in headings]
        self.declared.export = (schema.metadata or {}).get(EXPORT_KEY)
        for column, kind in enumerate(self.kinds):
            is_decimal = pa.types.is_decimal(self.types[column])
            if kind == "text" or is_decimal:
                seen = column_kind(self.sample(column))
                if seen in (("int",) if is_decimal else ("list", "time")):
                    self.kinds[column] = seen

    def _cells(self, batch: dict[int, pa.Array], column: int, start: int) -> pa.Array:
        if self._even_index and column not in batch:
            count = len(next(iter(batch.values())))
            return pa.array(self._even_index.start + self._even_index.step * np.arange(start, start + count))
        with blaming(f"{self.origin}: cannot read {self.title(column)}", (pa.ArrowInvalid,)):
            return _plain(batch[column])

    def sample(self, column: int) -> list[str]:
        try:
            cells = self._cells(self._top, column, 0).cast(pa.string()) if self._top else pa.array([], pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return []
        return pc.utf8_trim_whitespace(cells).fill_null("").to_pylist()

    def float_dtype(self, columns: Sequence[int]) -> np.dtype | None:
        types = [getattr(self.types[column], "value_type", self.types[column]) for column in columns]
        if not types or not all(map(pa.types.is_floating, types)):
            return None
        return np.dtype(f"f{max(datatype.byte_width for datatype in types)}")

    def slabs(self, wanted: Sequence[int]) -> Iterator[tuple[int, Slab]]:
        start = 0
        stored = [column for column in wanted if not self._even_index or column < len(self.types) - 1] or [0]
        batches = self.batches(self.step, stored)
        for batch in self.work.tracked(batches, self.origin, None, _batch_bytes):
            count = len(batch[stored[0]])
            yield count, partial(by_column, {column: self._cells(batch, column, start) for column in wanted})
            start += count


def read_parquet(file: File) -> Sheet:
    @contextmanager
    def opened() -> Iterator[pq.ParquetFile]:
        with damaged(file.origin, pa.ArrowException, OSError), file.seekable() as stream:
            yield pq.ParquetFile(
                stream,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # nanoseconds would overflow in the year 2262
            )

    with opened() as reader:
        schema = reader.schema_arrow
    names = schema.names
    are_distinct = len(set(names)) == len(names) and "." not in "".join(names)

    def batches(step: int, wanted: Sequence[int]) -> Iterator[dict[int, pa.Array]]:
        chosen = [names[column] for column in wanted] if are_distinct else None
        with opened() as reader:
            for batch in filter(len, reader.iter_batches(step, columns=chosen, use_threads=False)):
                yield {column: batch.column(names[column] if are_distinct else column) for column in wanted}

    return ArrowSheet(file.work, file.origin, schema, batches)


def _read_dataset(work: Work, dataset: Any, origin: str) -> Sheet:
    """In the dataset's own order. Its metadata is only the first file's, so it is left out."""
    import pyarrow.dataset

    options: dict[str, Any] = {"use_threads": False, "batch_readahead": 1, "fragment_readahead": 1}
    if isinstance(getattr(dataset, "format", None), pyarrow.dataset.ParquetFileFormat):
        options["fragment_scan_options"] = pyarrow.dataset.ParquetFragmentScanOptions(
            use_buffered_stream=True, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )

    def batches(step: int, wanted: Sequence[int]) -> Iterator[dict[int, pa.Array]]:
        columns = {str(column): pc.field(dataset.schema.names[column]) for column in wanted}
        with _urls.errors("read", origin):
            for batch in dataset.to_batches(columns=columns, batch_size=max(step, _LEAST_SCAN_ROWS), **options):
                for first in range(0, len(batch), step):
                    yield {column: batch.column(str(column)).slice(first, step) for column in wanted}

    return ArrowSheet(work, origin, dataset.schema.remove_metadata(), batches)


def is_frame(value: Any) -> bool:
    """A DataFrame, or an Arrow table, stream or dataset; but not a lone column of one."""
    has_columns = hasattr(value, "columns") or hasattr(value, "schema")
    return has_columns and any(hasattr(value, mark) for mark in ("__arrow_c_stream__", "iloc", "scanner"))


def _of_one_type(column: Any) -> Any:
    """A pandas column of mixed objects is text, so that it stops no import that does not use it."""
    try:
        pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return column.astype("string")
    return column


def read_frame(work: Work, frame: Any, origin: str) -> Sheet:
    if hasattr(frame, "scanner"):
        return _read_dataset(work, frame, origin)
    with blaming(f"{origin} cannot become an Arrow table", (pa.ArrowException, *BAD_DATA)):
        if hasattr(frame, "iloc") and any(dtype == "object" for dtype in frame.dtypes):
            frame = frame.apply(_of_one_type)
        table = pa.Table.from_pandas(frame) if hasattr(frame, "iloc") else pa.table(frame)

    def batches(step: int, wanted: Sequence[int]) -> Iterator[dict[int, pa.Array]]:
        return ({column: batch.column(column) for column in wanted} for batch in filter(len, table.to_batches(step)))

    return ArrowSheet(work, origin, table.schema, batches)
