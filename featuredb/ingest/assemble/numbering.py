"""Gives each node of the input its row number."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ..base.bitmap import Bitmap
from ..base.lazy import INT64, LazyArray, span
from ..base.regroup import distinct
from ..base.texts import Ids, Texts, as_strings, as_texts, from_lengths, laid_out, longest, padded
from ..base.work import Work
from ..idmap import IdMap
from .dictionary import number_texts

BITMAP_IDS = 1 << 30  # 1.5 bits for each possible id, so at most 192 MiB


@dataclass(frozen=True)
class FoundRows(LazyArray):
    """Row numbers that raise, once they are read, where an id names no node."""

    unchecked: LazyArray = field(kw_only=True)  # negative there instead


@dataclass
class Numbering:
    """`basis` ends the sentence "... is not among the N nodes"."""

    count: int
    basis: str
    rows: list[FoundRows]  # for each column of ids
    is_by_position: bool = False  # so that rows without ids can be matched to the nodes
    added: Ids | None = None  # the ids of the nodes that the store does not have yet, unless they are their rows
    ranks: LazyArray | None = None  # how many of the store's ids are below each of those


def _not_negative(ids: LazyArray) -> LazyArray:
    return ids.refusing(lambda chunk: chunk < 0, "the node id {} is negative")


def _all_found(ids: Ids, rows: LazyArray, count: int, basis: str) -> FoundRows:
    def read() -> Iterator[np.ndarray]:
        for start, chunk in rows.numbered():
            if chunk.min() < 0:
                index = start * rows.width + int((chunk < 0).argmax())
                raise InvalidInputError(f"{rows.where(index // rows.width)}: {_why_missing(ids, index, count, basis)}")
            yield chunk

    return FoundRows(rows.origin, rows.shape, INT64, read, rows.locate, unchecked=rows)


def id_at(ids: Ids, index: int) -> str:
    """As a message shows it."""
    for chunk in ids.chunks():
        cells = chunk.reshape(-1) if isinstance(chunk, np.ndarray) else chunk
        if index < len(cells):
            break
        index -= len(cells)
    return repr(cells[index].as_py().decode()) if isinstance(ids, Texts) else str(cells[index])


def refuse_repeats(ids: Ids, rows: LazyArray, count: int) -> None:
    distinct(rows, count, partial(id_at, ids))


def _why_missing(ids: Ids, index: int, count: int, basis: str) -> str:
    node = id_at(ids, index)
    if node.startswith("-"):
        return f"the node id {node} is negative"
    return f"node {node} is not among the {count:,} nodes {basis}"


def within(ids: LazyArray, count: int, basis: str, first: int = 0) -> FoundRows:
    """Ids that count the rows, from `first`."""
    rows = ids.map(lambda chunk: np.where(chunk < count + first, chunk - first if first else chunk, -1), INT64)
    return _all_found(ids, rows, count, basis)


def as_numbers(work: Work, ids: Ids, reason: str) -> LazyArray:
    """`reason` names the nodes that have only numbers."""
    if isinstance(ids, LazyArray):
        return ids
    try:
        numbers = ids.map(lambda values: values.cast(pa.string()).cast(pa.int64()).to_numpy(), INT64)
        if ids.are_numbers and numbers.max() >= 0:
            work.note(f"{ids.origin}: read ids such as 007 as numbers, like those of {reason}")
            return numbers
    except pa.ArrowInvalid:
        pass
    raise InvalidInputError(
        f"{ids.origin} names its nodes with text, but {reason} have only numbers; give the features an id column, "
        "or pass `text_ids=True` from the first import on"
    )


def by_position(work: Work, columns: list[Ids], count: int, basis: str, first: int = 0) -> Numbering:
    numbers = [as_numbers(work, ids, f"the {count:,} nodes {basis}") for ids in columns]
    rows = [within(ids, count, basis, first) for ids in numbers]
    return Numbering(count, basis, rows, True, span(first, count + first, "the node ids") if first else None)


def _by_bitmap(defining: list[LazyArray], others: list[LazyArray], largest: int, basis: str) -> Numbering:
    bitmap = Bitmap([_not_negative(ids) for ids in defining], largest)
    count, columns = bitmap.count, defining + others
    if count == largest + 1:
        return Numbering(count, basis, [within(ids, count, basis) for ids in columns], True)
    rows = [_all_found(ids, ids.map(bitmap.ranks, INT64), count, basis) for ids in columns]
    return Numbering(count, basis, rows, added=bitmap.members("the node ids"))


def _as_bytes(work: Work, ids: LazyArray) -> Texts:
    """Eight bytes each, which sort as the numbers do."""
    words = (np.ascontiguousarray(chunk, ">i8").reshape(-1) for chunk in ids.chunks())
    return Texts(work, ids.origin).extend(from_lengths(np.full(len(own), 8), own.view(np.uint8)) for own in words)


def _by_sorting(work: Work, defining: list, others: list, is_text: bool, known: IdMap | None, basis: str) -> Numbering:
    count = len(known) if known else 0
    texts, numbers, ranks = Texts(work, "the node ids"), work.spill(), work.spill()

    def assign(values: pa.Array, is_defined: np.ndarray) -> np.ndarray:
        nonlocal count
        ids = None if is_text else laid_out(values)[1].view(">i8").astype(INT64)
        rows = below = np.full(len(values), -1)
        if known:
            chunks = map(as_strings, padded(values, longest(values))) if ids is None else [ids]
            rows, below = map(np.concatenate, zip(*map(known._search, chunks), strict=True))
        new = np.flatnonzero(is_defined & (rows < 0))
        ranks.append(below[new] if known else new[:0])
        rows[new] = count + np.arange(len(new))
        count += len(new)
        texts.append(values.take(new)) if ids is None else numbers.append(ids[new])
        return rows

    def shaped(ids: Ids, rows: LazyArray) -> FoundRows:
        if isinstance(ids, LazyArray):
            shape, flat = ids.shape, rows
            rows = replace(ids, read=lambda: (chunk.reshape(-1, *shape[1:]) for chunk in flat.read()), transpose=None)
        return _all_found(ids, replace(rows, attachment=None), count, basis)

    encoded = [[(as_texts if is_text else _as_bytes)(work, ids) for ids in own] for own in (defining, others)]
    rows = list(map(shaped, defining + others, number_texts(work, encoded[0], encoded[1], assign)))
    added = texts if is_text else numbers.rows("the node ids", INT64)
    return Numbering(count, basis, rows, added=added if len(added) or not known else None, ranks=ranks.rows("", INT64))


def by_value(work: Work, defining: list[Ids], others: list[Ids], basis: str, known: IdMap | None = None) -> Numbering:
    """The nodes are those that are `known`, then the further ids of `defining`, in sorted order.

    The rows are those of the defining columns, then those of the others.
    """
    is_text = known._is_text if known is not None else any(isinstance(ids, Texts) for ids in defining)
    if known is None and not is_text and any(isinstance(ids, Texts) and not ids.are_numbers for ids in others):
        is_text = True  # and the first that is no node is reported
    if is_text:
        if known is None and any(isinstance(ids, Texts) and ids.are_numbers for ids in defining):
            work.note("some ids have leading zeros, so all were kept as text, as `text_ids=True` would")
        return _by_sorting(work, defining, others, True, known, basis)
    numbers = [[as_numbers(work, ids, f"the nodes {basis}") for ids in own] for own in (defining, others)]
    if known is None and (largest := max(ids.max() for ids in numbers[0])) < BITMAP_IDS:
        return _by_bitmap(numbers[0], numbers[1], largest, basis)
    return _by_sorting(work, list(map(_not_negative, numbers[0])), numbers[1], False, known, basis)
