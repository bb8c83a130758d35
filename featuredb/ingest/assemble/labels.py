"""Labels in the store's form: classes are int64, with -1 for a node that has none."""

from __future__ import annotations

import unicodedata

import numpy as np

from ..base.lazy import FLOAT32, INT64, LazyArray, converted, is_float
from ..base.work import Work
from ..formats.sheet import is_whole
from .numbering import distinct, text_table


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


def from_columns(work: Work, labels: LazyArray) -> tuple[LazyArray, LazyArray | None]:
    """Labels parsed from a table, and the names of the classes where they were text. Names are numbered in order."""
    if labels.dtype.kind != "S":
        labels = normalised(labels)
        return converted(labels, FLOAT32) if is_float(labels.dtype) else labels, None
    numbering = distinct([labels], "")
    padded = numbering.table()
    assert padded is not None
    names = padded.load().view(f"S{padded.shape[1]}")[:, 0]
    spellings: dict[str, str] = {}
    for name in np.char.decode(names, "utf-8").tolist():
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            work.note(f"{labels.origin}: {other!r} and {name!r} became two classes")
            break
    unnamed = int(names[0] == b"")  # the empty name sorts first, and becomes -1
    classes = labels.flat().map(lambda _, chunk: numbering.find(chunk) - unnamed, INT64)
    return classes, text_table(names[unnamed:], labels.origin)


def is_labelled(labels: LazyArray) -> LazyArray:
    def test(_: int, chunk: np.ndarray) -> np.ndarray:
        missing = np.isnan(chunk) if is_float(chunk.dtype) else chunk < 0
        return np.asarray(~missing.reshape(len(chunk), -1).all(axis=1))

    return labels.map(test, np.dtype(bool), ())


def with_missing(labels: LazyArray) -> tuple[LazyArray, float]:
    """The labels in a dtype that can mark a node as unlabelled, and that mark."""
    if is_float(labels.dtype):
        return labels, np.nan
    return converted(labels, np.promote_types(labels.dtype, np.int8)), -1
