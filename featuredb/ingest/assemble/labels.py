"""Labels in the store's form: classes are int64, with -1 for a node that has none."""

from __future__ import annotations

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ..base import limits
from ..base.lazy import BOOL, INT64, LazyArray, converted, is_float, is_whole
from ..base.texts import Texts, as_strings, longest
from ..base.work import Work
from .dataset import Dataset
from .idtables import padded_table
from .stored import stored_table


def normalised(labels: LazyArray) -> LazyArray:
    """One whole number for each node becomes a class. Regression targets and multi-label rows stay as they are."""
    labels = labels.flat()
    if len(labels.shape) != 1:
        return labels
    if not is_float(labels.dtype):
        return converted(labels, INT64)
    if not labels.all(lambda chunk: np.isnan(chunk) | is_whole(chunk)):
        return labels
    return labels.map(lambda _, chunk: np.where(np.isnan(chunk), -1, chunk).astype(INT64), INT64)


def coded(work: Work, dataset: Dataset, table: str, columns: list[Texts], keeps_stored: bool) -> list[LazyArray]:
    """Names as numbers, in sorted order after any that stay in `table`, which gets them all. The empty name is -1."""
    old = pa.array([], pa.binary())
    if keeps_stored and table in work.db:
        old = pa.concat_arrays(
            [old, *(pa.array(as_strings(c), pa.binary()) for c in stored_table(work, table).chunks())]
        )
        dataset.extended.add(table)
    found = pa.array([b""])
    for texts in columns:
        for values, _ in texts.encoded():
            if len(found := pc.unique(pa.concat_arrays([found, values]))) > limits.CLASSES:
                raise InvalidInputError(f"{texts.origin} names over {limits.CLASSES:,} classes or relations, the limit")
    names = pa.concat_arrays([old, found[1:].filter(pc.invert(pc.is_in(found[1:], old))).sort()])
    spellings: dict[str, str] = {}
    for name in names.cast(pa.string()).to_pylist():
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            work.note(f"{columns[0].origin}: {other!r} and {name!r} became two classes")
            break
    if len(names) > len(old) or not len(old):
        dataset.tables[table] = padded_table(lambda: [names], len(names), longest(names), columns[0].origin)
    return [own.map(lambda v: pc.index_in(v, names).fill_null(-1).to_numpy().astype(INT64), INT64) for own in columns]


def is_labelled(labels: LazyArray) -> LazyArray:
    def test(_: int, chunk: np.ndarray) -> np.ndarray:
        missing = np.isnan(chunk) if is_float(chunk.dtype) else chunk < 0
        return np.asarray(~missing.reshape(len(chunk), -1).all(axis=1))

    return labels.map(test, BOOL, ())


def with_missing(labels: LazyArray) -> tuple[LazyArray, float]:
    """The labels in a dtype that can mark a node as unlabelled, and that mark."""
    if is_float(labels.dtype):
        return labels, np.nan
    return converted(labels, np.promote_types(labels.dtype, np.int8)), -1
