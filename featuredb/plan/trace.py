"""The trace: every batch's ids and payload, stored as they were given."""

from __future__ import annotations

import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..delivery.batch import checked_ids, parse_request
from ..errors import InvalidInputError
from ..io.backend import choose_backend
from ..io.files import CheckedFile
from ..io.jobs import Job
from ..io.kernels import BATCH_BITS, narrow, width_of
from ..io.ops import Read
from ..storage.blobs import open_blob
from ..storage.records import TraceRecord, TraceTable
from ..storage.store import Store
from ..storage.writing import Staging
from .payload import write_payload

MAX_BATCHES = (1 << BATCH_BITS) - 1


class _IdWriter:
    def __init__(self, store: Store, staging: Staging, name: str, earlier_batches: int) -> None:
        self._name = name
        self._rows = store.catalog.read().find("table", name).rows
        self._stream = staging.stream()
        self._width = width_of(self._rows)
        self.offsets = array.array("q", [0] * (earlier_batches + 1))

    def add(self, ids: Any, what: str) -> None:
        ids = checked_ids(ids, self._name, self._rows, what)
        self._stream.write(narrow(ids, self._width))
        self.offsets.append(self.offsets[-1] + len(ids))

    def finish(self) -> TraceTable:
        return TraceTable(self._name, self._stream.finish(), self._width)


def write_trace(store: Store, staging: Staging, batches: Iterable[Any], table: str | None) -> TraceRecord:
    writers = {} if table is None else {table: _IdWriter(store, staging, table, 0)}
    payloads = staging.stream()
    payload_offsets = array.array("q", [0])
    for number, batch in enumerate(batches):
        if number == MAX_BATCHES:
            raise InvalidInputError(f"a plan holds at most {MAX_BATCHES:,} batches")
        what = f"batch {number}"
        wanted, payload = parse_request(batch, table, what)
        writers |= {name: _IdWriter(store, staging, name, number) for name in wanted if name not in writers}
        for name, writer in writers.items():
            writer.add(wanted.get(name, []), what)
        write_payload(payloads, payload)
        payload_offsets.append(payloads.nbytes)
    offsets = staging.stream()
    offsets.write(np.array([*(writer.offsets for writer in writers.values()), payload_offsets], np.int64).T)
    tables = tuple(writer.finish() for writer in writers.values())
    return TraceRecord(len(payload_offsets) - 1, table is None, tables, payloads.finish(), offsets.finish())


class Trace:
    """An open trace. `beside` are other fresh files that must work with the same back end."""

    def __init__(self, folder: Path, record: TraceRecord, io: str, beside: Sequence[CheckedFile] = ()) -> None:
        self.record = record
        self.id_files = [open_blob(folder, table.ids) for table in record.tables]
        self.payloads = open_blob(folder, record.payloads)
        offsets = open_blob(folder, record.offsets)
        self.backend = choose_backend(io, [*beside, *self.id_files, self.payloads, offsets], may_map=False)
        matrix = np.empty((record.batches + 1, len(record.tables) + 1), np.int64)
        Job([Read(offsets, 0, matrix)]).run(self.backend)
        ends = [*(table.count for table in record.tables), record.payloads.nbytes]
        if matrix[0].any() or (matrix[1:] < matrix[:-1]).any() or matrix[-1].tolist() != ends:
            raise offsets.damage(0, "holds batch offsets that do not fit the plan")
        *self.id_offsets, self.payload_offsets = np.ascontiguousarray(matrix.T)

    def id_read(self, table: int, batch: int, out: np.ndarray) -> Read:
        """The read of `len(out)` ids from the start of `batch`."""
        width = self.record.tables[table].width
        return Read(self.id_files[table], int(self.id_offsets[table][batch]) * width, out, width)

    def size(self, table: int, first: int, last: int) -> int:
        return int(self.id_offsets[table][last] - self.id_offsets[table][first])

    def every_id(self, table: int, step: int) -> Iterator[np.ndarray]:
        traced = self.record.tables[table]
        for start in range(0, traced.count, step):
            ids = np.empty(min(step, traced.count - start), np.int64)
            Job([Read(self.id_files[table], start * traced.width, ids, traced.width)]).run(self.backend)
            yield ids

    def ids(self, table: int, first: int, last: int) -> np.ndarray:
        """The ids of batches `first` to `last`, back to back."""
        ids = np.empty(self.size(table, first, last), np.int64)
        Job([self.id_read(table, first, ids)]).run(self.backend)
        return ids
