"""`codec=`: which tables it applies to, and what it lost or would save."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..._arrays import dtype_named
from ..._sizes import format_size
from ...codecs import codec_for
from ...codecs.entries import is_set
from ...codecs.sparse import SparseCodec
from ...errors import InvalidInputError
from ...transaction import Transaction
from ..base.faults import blaming
from ..base.lazy import LazyArray
from ..base.manifest import Storage
from ..base.work import Work
from .dataset import Dataset
from .prepare import is_main_features

_WORTH_BYTES = 1 << 20  # a smaller table gets no note about codecs
_WORTH_TIMES = 3  # nor one that would shrink by less


def storage_of(work: Work, dataset: Dataset) -> dict[str, Storage]:
    """Of the tables that get a codec. One that grows keeps its own, and so does an export's unless it is converted."""
    grown = dataset.tails.keys() | dataset.updates.keys() | dataset.extended
    stored = {name: table.codec_name for name, table in work.state.tables.items() if name in grown}
    found = {} if work.attach or work.dtype else dict(dataset.manifest.storage)
    found |= {name: Storage(codec=codec or "") for name, codec in stored.items()}
    features = [name for name in sorted({*dataset.tables, *stored}) if is_main_features(work, name)]
    for name in features if work.codec else ():
        if stored.get(name, work.codec) != work.codec:
            raise InvalidInputError(f"{name} is not stored as {work.codec}, and `append=True` cannot change that")
        if found.get(name, Storage()).codec != work.codec:
            found[name] = Storage(codec=str(work.codec))
    return {name: storage for name, storage in found.items() if storage.codec}


def least_bytes(name: str, rows: LazyArray, codec: str | None) -> int:
    if codec is None:
        return len(rows) * rows.row_bytes
    return len(rows) * codec_for(codec, rows.dtype, rows.width, name).row_bytes


def _with_codec(tx: Transaction, name: str, **changes: Any) -> None:
    table = tx._state.tables[name]
    assert table.codec is not None
    tx._set("table", name, replace(table, codec=replace(table.codec, **changes)))


def put(work: Work, tx: Transaction, name: str, rows: Any, storage: Storage) -> None:
    """Exported values lie on their codec's old grid, so they get that again: a new one would round them twice."""
    if storage.parameters:
        tx.put(name, np.empty((0, *rows.shape[1:]), dtype_named(storage.dtype)), storage.codec)
        with blaming(f"the export's schema has a damaged codec for {name}"):
            stream = tx._staging.stream()
            stream.write(np.frombuffer(bytes.fromhex(storage.parameters), np.uint8))
            _with_codec(tx, name, parameters=stream.finish())
        tx.append(name, rows)
    else:
        tx.put(name, rows, storage.codec)
    loss = tx._state.tables[name].codec
    assert loss is not None
    if loss.max_error:
        errors = f"{loss.max_error:.3g} at most, and {loss.rms_error:.3g} RMS"
        work.note(f"{loss.name} changed the values of {name} by {errors}")
    _with_codec(tx, name, max_error=storage.max_error + loss.max_error, rms_error=storage.rms_error + loss.rms_error)


def noting_savings(work: Work, name: str, rows: LazyArray, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The chunks, after which it says what a lossless codec would save. It stops looking once neither would."""
    nbytes = len(rows) * rows.row_bytes
    columns = rows.width
    if not is_main_features(work, name) or nbytes < _WORTH_BYTES:
        yield from chunks
        return
    sparse = SparseCodec(rows.dtype, columns)
    lengths = np.zeros(columns + 1, np.int64)  # how many rows have each count of set values
    seen_bytes = 0
    are_bits = True
    is_mostly_zero = not sparse.objection()
    for chunk in chunks:
        if are_bits or is_mostly_zero:
            values = np.ascontiguousarray(chunk).reshape(len(chunk), columns)
            counts = np.count_nonzero(is_set(values), axis=1)
            are_bits = are_bits and np.count_nonzero(values == 1) == counts.sum()
            np.add.at(lengths, counts, 1)
            seen_bytes += chunk.nbytes
            is_mostly_zero = is_mostly_zero and sparse.bytes_for(lengths) < seen_bytes
        yield chunk
    sizes = {"bits": least_bytes(name, rows, "bits")} if are_bits else {}
    if is_mostly_zero:
        sizes["sparse"] = sparse.bytes_for(lengths)
    best = min(sizes, key=sizes.__getitem__, default=None)
    if best and _WORTH_TIMES * sizes[best] <= nbytes:
        work.note(
            f"{name} takes {format_size(nbytes)}; with `codec={best!r}` it would take {format_size(sizes[best])}, "
            "and lose nothing"
        )
