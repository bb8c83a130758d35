"""Labels in the store's form: classes are int64, with -1 for a node that has none."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidInputError
from ...storage.meanings import NOTHING, VOCABULARY, Meaning
from ...storage.names import CLASS_NAMES, table_name, vocabulary_of
from ..base import limits
from ..base.lazy import FLOAT32, INT64, LazyArray, converted, is_float, is_whole, stacked
from ..base.texts import Texts, as_strings, longest
from ..base.work import Work
from ..formats.picking import noting_rounding
from .dataset import Dataset
from .idtables import padded_table

KEEPING_SIGNS = ("values", "unchanged")
"""The choices of `negative_labels` under which numbers do not become classes."""


def normalised(labels: LazyArray) -> LazyArray:
    """One whole number for each node becomes a class. Regression targets and multi-label rows stay as they are."""
    labels = labels.flat()
    if len(labels.shape) != 1:
        return labels
    if not is_float(labels.dtype):
        return converted(labels, INT64)
    if not labels.all(lambda chunk: np.isnan(chunk) | (is_whole(chunk) & (chunk >= -1))):
        return labels
    return labels.map(lambda chunk: np.where(np.isnan(chunk), -1, chunk).astype(INT64), INT64)


def check_names(work: Work, table: str, names: str, are_names: bool) -> None:
    if table in work.db and are_names != (names in work.db):
        stored, given = ("numbers", "names") if are_names else ("names", "numbers")
        raise InvalidInputError(f"{table} was imported from {stored}, but the new rows have {given}")


def _as_names(work: Work, classes: LazyArray) -> Texts:
    arrays = (pa.array(chunk, from_pandas=True).cast(pa.int64()).cast(pa.string()) for chunk in classes.chunks())
    return Texts(work, classes.origin, classes.locate).extend(array.fill_null("") for array in arrays)


def _with_negatives_read(work: Work, labels: LazyArray) -> LazyArray | Texts:
    """-1 marks an unlabelled node. But beside only +1 it is as likely a class, and a lower number may be either."""
    if work.negative_labels == "unchanged":
        work.use("negative_labels")
        return labels
    flat = labels.flat()
    if len(flat.shape) != 1 or flat.dtype.kind not in "if" or not flat.all(lambda c: np.isnan(c) | (c == np.floor(c))):
        return labels
    negatives = {int(value) for chunk in flat.read() for value in np.unique(chunk[chunk < 0])[:2]}
    choice = work.use("negative_labels")
    if choice is None and len(negatives) > 1:  # no mark for a missing label comes in several values
        work.note(f"{labels.origin} has several negative labels, so all were kept as values for regression")
        choice = "values"
    if choice == "classes":
        return _as_names(work, flat)
    if choice == "values":
        return labels if is_float(labels.dtype) else noting_rounding(work, labels, FLOAT32)
    are_signs = flat.all(lambda chunk: np.isnan(chunk) | (np.abs(chunk) == 1)) and not flat.all(lambda c: c != 1)
    if choice is None and negatives and (are_signs or negatives != {-1}):
        beside = " beside only +1" if are_signs else ""
        raise InvalidInputError(
            f"{labels.origin} has the label {min(negatives)}{beside}, which may or may not mean "
            "unlabelled; pass `negative_labels='classes'`, `negative_labels='values'` for regression, or "
            "`negative_labels='unlabelled'`"
        )
    return labels.map(lambda chunk: np.maximum(chunk, -1), labels.dtype) if negatives - {-1} else labels


def settled(work: Work, dataset: Dataset, name: str, node_type: str, labels: LazyArray | Texts) -> LazyArray:
    """The values for the table `name`. Names are numbered, and their table is added."""
    names = table_name(node_type, CLASS_NAMES)
    is_appended = work.append and name in work.db
    if isinstance(labels, LazyArray) and (work.negative_labels or not (is_appended or dataset.is_export)):
        labels = _with_negatives_read(work, labels)
    elif isinstance(labels, LazyArray) and is_appended and names in work.db:
        are_numbers = all(text.lstrip(b"-").isdigit() for text in as_strings(work.db[names][:]))
        labels = _as_names(work, labels.flat()) if are_numbers and labels.flat().all(lambda c: ~(c % 1 > 0)) else labels
    if is_appended:
        check_names(work, name, names, isinstance(labels, Texts))
    if isinstance(labels, Texts):
        return coded(work, dataset, names, [labels], work.append)[0]
    if work.negative_labels in KEEPING_SIGNS and not dataset.is_as_given:
        return labels.flat()
    return labels if is_appended or dataset.is_as_given else normalised(labels)


def coded(work: Work, dataset: Dataset, table: str, columns: list[Texts], keeps_stored: bool) -> list[LazyArray]:
    """Names as numbers, and the empty one as -1. `table` gets them all: any that stay in it, those that an export
    has numbered, and then the others in sorted order."""
    old = pa.array([], pa.binary())
    if keeps_stored and table in work.db:
        old = pa.array(as_strings(work.stored(table).load()), pa.binary())
        dataset.extended.add(table)
    given = pa.array(dataset.manifest.names.get(table, ()), pa.binary())
    found = pa.array([b""])
    for texts in columns:
        for values, _ in texts.encoded():
            found = pc.unique(pa.concat_arrays([found, values]))
            if len(found) > limits.CLASSES:
                raise InvalidInputError(f"{texts.origin} names over {limits.CLASSES:,} classes or relations, the limit")
    names = pc.unique(pa.concat_arrays([old, given, found[1:].sort()]))
    spellings: dict[str, str] = {}
    for name in names.cast(pa.string()).to_pylist():
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            work.note(f"{columns[0].origin}: {other!r} and {name!r} became two classes")
            break
    if len(names) > len(old) or not len(old):
        dataset.tables[table] = padded_table(lambda: [names], len(names), longest(names), columns[0].origin)

    def codes(values: pa.Array) -> np.ndarray:
        return pc.index_in(values, names).fill_null(-1).to_numpy().astype(INT64)

    return [texts.map(codes, INT64) for texts in columns]


def coded_categories(
    work: Work, dataset: Dataset, node_type: str, headings: Sequence[str], columns: list[Texts]
) -> LazyArray:
    """Their codes side by side. Each column's vocabulary is added, or grows."""
    name = table_name(node_type, "categories")
    is_appended = work.append and name in work.db
    if is_appended:
        headings = work.state.tables[name].meaning.headings
    vocabularies = [vocabulary_of(node_type, heading) for heading in headings]
    if len(set(vocabularies)) != len(columns):
        raise InvalidInputError(f"{columns[0].origin}: {name} needs one column for each of {', '.join(headings)}")
    codes = []
    for vocabulary, texts in zip(vocabularies, columns, strict=True):
        if is_appended and vocabulary not in work.db:
            raise InvalidInputError(f"the store lacks {vocabulary}, so it is unknown what the codes in {name} mean")
        codes += coded(work, dataset, vocabulary, [texts], work.append)
        dataset.meanings[vocabulary] = Meaning(NOTHING, node_type, role=VOCABULARY)
    return stacked(*codes)


def has_label(rows: np.ndarray) -> np.ndarray:
    missing = np.isnan(rows) if is_float(rows.dtype) else rows < 0
    return np.asarray(~missing.reshape(len(rows), -1).all(axis=1))


def with_missing(labels: LazyArray) -> tuple[LazyArray, float]:
    """The labels in a dtype that can mark a node as unlabelled, and that mark."""
    if is_float(labels.dtype):
        return labels, np.nan
    return converted(labels, np.promote_types(labels.dtype, np.int8)), -1
