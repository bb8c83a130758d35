"""Reading one version of a table."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .._arrays import as_bytes, last_occurrences
from ..codecs import CODECS
from ..codecs.base import Codec
from ..errors import InvalidInputError
from ..io import backend, fs
from ..io.buffers import aligned_bytes
from ..io.decoder import Decoder
from ..io.files import CheckedFile, map_file
from ..io.jobs import Job
from ..io.ops import Read, Take
from ..io.readers import Backend
from ..io.source import Pieces, Source
from ..io.stats import Counters
from ..io.threads import Threads
from .blobs import open_blob, pin
from .records import Segment, TableRecord

_SCAN_BYTES = 16 << 20
_GATHER_ROWS = 1 << 22  # bounds the sort's memory
_DECODED_ROWS = 1 << 18
_MEASURE_FROM_ROWS = 4096  # a gather this long dwarfs the time to measure the device
UNMEASURED_GAP_BYTES = 8 << 10  # two reads that are no further apart become one, until the device is measured


def check_whole(file: CheckedFile, reading: Backend) -> None:
    """Reads every page, and raises at the first bad one."""
    buffer = aligned_bytes(min(file.nbytes, _SCAN_BYTES))
    for offset in range(0, file.nbytes, _SCAN_BYTES):
        Job([Read(file, offset, buffer[: file.nbytes - offset])]).run(reading)


def newest_rows(
    files: Sequence[CheckedFile], patches: Sequence[Segment], reading: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """The updated ids, ascending, and the place among all the patches' rows of each one's newest value."""
    ids = np.empty(sum(patch.rows for patch in patches), np.int64)
    if not len(ids):
        return ids, ids
    parts = np.split(ids, np.cumsum([patch.rows for patch in patches])[:-1])
    Job(Read(file, 0, part) for file, part in zip(files, parts, strict=True)).run(reading)
    newest = last_occurrences(ids)
    return ids[newest], newest


def open_codec(folder: Path, table: TableRecord) -> Codec | None:
    record = table.codec
    if record is None:
        return None
    codec = CODECS[record.name](table.numpy_dtype, math.prod(table.row_shape))
    codec.row_bytes = record.row_bytes
    if record.parameters:
        file = open_blob(folder, record.parameters)
        codec.parameters = np.empty(record.parameters.nbytes, np.uint8)
        Job([Read(file, 0, codec.parameters)]).run(backend.choose_backend("mmap", [file], may_map=True))
    return codec


class Rows:
    """A table's open files. `beside` are other fresh files that must work with the same back end."""

    def __init__(
        self, folder: Path, name: str, record: TableRecord, io: str, *, may_map: bool = False, beside: Sequence = ()
    ) -> None:
        self.record = record
        self.label = f"table {name!r}"
        self.files = [open_blob(folder, part.blob) for part in record.parts]
        may_map = may_map and (record.codec is None or backend.fits_in_memory(record.stored_bytes))
        self.backend = backend.choose_backend(io, [*self.files, *beside], may_map=may_map)
        self._updated_ids, places = newest_rows(self.files[len(record.segments) :], record.patches, self.backend)
        self._updated_places = places + record.rows
        self.source = self.source_after(0, [])
        self.source.set_gap(UNMEASURED_GAP_BYTES)
        self._measured = self.backend.io == "mmap"
        self._pins = [pin(folder, record.codec.parameters)] if record.codec and record.codec.parameters else []
        self.codec = codec = open_codec(folder, record)
        self.decoder = None
        long_rows = record.codec.long_rows if record.codec else ()
        self._long_rows = [Rows(folder, name, table, "mmap" if self._measured else io) for table in long_rows]
        if codec:
            sources = [rows.source for rows in self._long_rows]
            self.decoder = Decoder(codec.name, codec.dtype, codec.columns, codec.parameters, sources)

    def source_after(self, hot_rows: int, copies: Sequence[Pieces]) -> Source:
        """A source whose rows are `hot_rows`, then `copies`, then this table's."""
        record = self.record
        first = hot_rows + sum(int(np.sum(piece.row_counts)) for piece in copies)
        parts = [Pieces(file, [part.rows], [part.offset]) for file, part in zip(self.files, record.parts, strict=True)]
        patches = self._updated_ids, self._updated_places
        if first:  # or else they need no copy
            patches = self._updated_ids + first, self._updated_places + first
        return Source(
            self.label, record.row_bytes, first + record.rows, [*copies, *parts], patches=patches, hot_rows=hot_rows
        )

    def copy_in_place(self) -> None:
        """Copies straight from the maps, if there are any. Others may write to an attached file, so its pages are
        checked on every read instead."""
        if self.backend.io == "mmap" and not any(file.attached for file in self.files):
            self.source.copy_in_place()
        for rows in self._long_rows:
            rows.copy_in_place()

    def add_cache(self, nbytes: int) -> None:
        """A sparse table's long rows get their share."""
        sources = [self.source, *(rows.source for rows in self._long_rows)]
        whole = max(1, sum(source.cached_bytes for source in sources))
        for source in sources:
            source.add_cache(nbytes * source.cached_bytes // whole)

    def device(self) -> backend.Device | None:
        return backend.device_of(max(self.files, key=lambda file: file.nbytes), self.backend.io)

    def gather(
        self,
        ids: np.ndarray,
        out: np.ndarray,
        counters: Counters | None = None,
        threads: Threads | None = None,
        *,
        decodes: bool = True,
    ) -> None:
        """`ids` is flat int64, and `out` is contiguous."""
        if not self._measured and len(ids) >= _MEASURE_FROM_ROWS:
            self._measured = True
            device = self.device()
            if device:
                self.source.set_gap(device.request_bytes)
        flat = as_bytes(out)
        decoder = self.decoder if decodes else None
        row_bytes = (decoder or self.source).row_bytes
        for start in range(0, len(ids), _GATHER_ROWS):
            end = start + _GATHER_ROWS
            take = Take(self.source, ids[start:end], flat[start * row_bytes : end * row_bytes], decoder=decoder)
            Job([take]).run(self.backend, counters, threads)

    def read(self, start: int, stop: int, out: np.ndarray, counters: Counters | None = None) -> None:
        """Rows `start` to `stop`, which are in range, decoded."""
        if self.decoder:
            rows = as_bytes(out).reshape(stop - start, self.decoder.row_bytes)
            for at in range(start, stop, _DECODED_ROWS):
                ids = np.arange(at, min(at + _DECODED_ROWS, stop))
                self.gather(ids, rows[at - start :][: len(ids)], counters)
            return
        flat = as_bytes(out)
        row_bytes = self.source.row_bytes
        ranges = []
        first = 0
        for file, segment in zip(self.files, self.record.segments, strict=False):
            low = max(start, first)
            high = min(stop, first + segment.rows)
            if low < high:
                part = flat[(low - start) * row_bytes : (high - start) * row_bytes]
                ranges.append(Read(file, segment.offset + (low - first) * row_bytes, part))
            first += segment.rows
        Job(ranges).run(self.backend, counters)
        updated = self._updated_ids[slice(*np.searchsorted(self._updated_ids, [start, stop]))]
        if len(updated):
            newer = np.empty((len(updated), row_bytes), np.uint8)
            self.gather(updated, newer)
            flat.reshape(stop - start, row_bytes)[updated - start] = newer
        if counters:
            counters.add(rows=stop - start)

    def scan(self) -> Iterator[np.ndarray]:
        """The table's decoded bytes in order, in a buffer that the next step reuses."""
        rows = self.record.rows
        row_bytes = self.record.decoded_row_bytes
        step = max(1, _SCAN_BYTES // max(row_bytes, 1))
        buffer = aligned_bytes(min(step, rows) * row_bytes)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            self.read(start, stop, buffer[: (stop - start) * row_bytes])
            yield buffer[: (stop - start) * row_bytes]

    def view(self, check: bool) -> np.ndarray:
        record = self.record
        file = self.files[0]
        if record.codec:
            raise InvalidInputError(
                f"{self.label} is stored as {record.codec.name}, so its file does not hold the rows that it gives; "
                "use a slice or gather, or tx.convert it to None"
            )
        if len(record.parts) > 1:
            raise InvalidInputError(
                f"{self.label} has been appended to or updated, so it is not one array on disk; "
                "call db.compact() and take the table again, or use gather"
            )
        segment = record.segments[0]
        info = os.fstat(file.data.fd)
        if check or info.st_size < file.nbytes or (file.attached and info.st_mtime_ns != segment.blob.modified_ns):
            check_whole(file, self.backend)
        with fs.errors(f"map {file.path}"):
            mapping = map_file(file.data.fd, file.nbytes, backend.fits_in_memory(file.nbytes))
        return mapping[segment.offset : segment.offset + record.nbytes].view(record.numpy_dtype).reshape(record.shape)
