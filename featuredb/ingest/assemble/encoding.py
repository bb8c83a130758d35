"""`codec=`: which tables it applies to, and what it lost or would save."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ..._sizes import format_size
from ...codecs import codec_for
from ...codecs.entries import is_set
from ...codecs.sparse import SparseCodec
from ...errors import InvalidInputError
from ...storage.records import TableRecord
from ..base.lazy import LazyArray
from ..base.work import Work
from .dataset import Dataset
from .prepare import is_main_features

_WORTH_BYTES, _WORTH_TIMES = 1 << 20, 3  # a smaller saving gets no note


def codecs_of(work: Work, dataset: Dataset) -> dict[str, str]:
    """By table. One that grows keeps the codec that it has."""
    grown = dataset.tails.keys() | dataset.updates.keys() | dataset.extended
    stored = {name: table["codec"] for name, table in work.db.info()["tables"].items() if name in grown}
    codecs = {name: codec for name, codec in stored.items() if codec}
    features = [name for name in {*dataset.tables, *stored} if is_main_features(work, name)]
    if work.codec and not features and not work.append:
        raise InvalidInputError("`codec=` is for the nodes' features, and this import has none; see featuredb convert")
    for name in features if work.codec else ():
        if stored.get(name, work.codec) != work.codec:
            raise InvalidInputError(f"{name} is not stored as {work.codec}, and `append=True` cannot change that")
        codecs[name] = str(work.codec)
    return codecs


def least_bytes(name: str, rows: LazyArray, codec: str | None) -> int:
    if codec is None:
        return len(rows) * rows.row_bytes
    return len(rows) * codec_for(codec, rows.dtype, math.prod(rows.shape[1:]), name).row_bytes


def note_loss(work: Work, name: str, table: TableRecord) -> None:
    if table.codec and table.codec.max_error:
        errors = f"{table.codec.max_error:.3g} at most, and {table.codec.rms_error:.3g} RMS"
        work.note(f"{table.codec.name} changed the values of {name} by {errors}")


def noting_savings(work: Work, name: str, rows: LazyArray, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The chunks, after which it says what a lossless codec would save. It stops looking once neither would."""
    nbytes, columns = len(rows) * rows.row_bytes, math.prod(rows.shape[1:])
    if not is_main_features(work, name) or nbytes < _WORTH_BYTES:
        yield from chunks
        return
    sparse, lengths, are_bits, seen_bytes = SparseCodec(rows.dtype, columns), np.zeros(columns + 1, np.int64), True, 0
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
    sizes |= {"sparse": sparse.bytes_for(lengths)} if is_mostly_zero else {}
    if sizes and _WORTH_TIMES * sizes[best := min(sizes, key=sizes.__getitem__)] <= nbytes:
        work.note(
            f"{name} takes {format_size(nbytes)}; with `codec={best!r}` it would take {format_size(sizes[best])}, "
            "and lose nothing"
        )
