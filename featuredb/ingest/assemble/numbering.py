"""Gives each node of the input its row number."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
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


@dataclass
class Numbering:
    """`basis` ends the sentence "... is not among the N nodes"."""

    count: int
    basis: str
    found: dict[Ids, LazyArray]  # the rows of each column of ids; negative where one names no node
    is_by_position: bool = False  # so that rows without ids can be matched to the nodes
    added: Ids | None = None  # the ids of the nodes that the store does not have yet, unless they are their rows
    ranks: LazyArray | None = None  # how many of the store's ids are below each of those

    def rows(self, ids: Ids) -> LazyArray:
        """They raise, once they are read, where an id names no node."""
        rows = self.found[ids]

        def read() -> Iterator[np.ndarray]:
            for start, chunk in rows.numbered():
                if chunk.min() < 0:
                    index = start * rows.width + int((chunk < 0).argmax())
                    node = id_at(ids, index)
                    fault = f"node {node} is not among the {self.count:,} nodes {self.basis}"
                    fault = f"the node id {node} is negative" if node.startswith("-") else fault
                    raise InvalidInputError(f"{rows.where(index // rows.width)}: {fault}")
                yield chunk

        return LazyArray(rows.origin, rows.shape, INT64, read, rows.locate)

    def refuse_repeats(self, ids: Ids) -> None:
        distinct(self.rows(ids), self.count, partial(id_at, ids))


def id_at(ids: Ids, index: int) -> str:
    """As a message shows it."""
    for chunk in ids.chunks():
        cells = chunk.reshape(-1) if isinstance(chunk, np.ndarray) else chunk
        if index < len(cells):
            break
        index -= len(cells)
    return repr(cells[index].as_py().decode()) if isinstance(ids, Texts) else str(cells[index])


def _counted(ids: LazyArray, count: int, first: int = 0) -> LazyArray:
    return ids.map(lambda chunk: np.where(chunk < count + first, chunk - first if first else chunk, -1), INT64)


def within(ids: LazyArray, count: int, basis: str) -> LazyArray:
    """Ids that are row numbers."""
    return Numbering(count, basis, {ids: _counted(ids, count)}).rows(ids)


def _as_numbers(work: Work, ids: Ids, reason: str) -> LazyArray:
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
    """The ids count the rows, from `first`."""
    found = {ids: _counted(_as_numbers(work, ids, f"the {count:,} nodes {basis}"), count, first) for ids in columns}
    return Numbering(count, basis, found, True, span(first, count + first, "the node ids") if first else None)


def _as_bytes(work: Work, ids: LazyArray) -> Texts:
    """Eight bytes each, which sort as the numbers do."""
    words = (np.ascontiguousarray(chunk, ">i8").reshape(-1) for chunk in ids.chunks())
    return Texts(work, ids.origin).extend(from_lengths(np.full(len(chunk), 8), chunk.view(np.uint8)) for chunk in words)


def _by_sorting(work: Work, columns: dict, defining: list, is_text: bool, known: IdMap | None, basis: str) -> Numbering:
    """`columns` has each column of ids as text or as numbers."""
    count = len(known) if known else 0
    texts = Texts(work, "the node ids")
    numbers = work.spill()
    ranks = work.spill()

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
        if ids is None:
            texts.append(values.take(new))
        else:
            numbers.append(ids[new])
        return rows

    def shaped(ids: Ids, flat: LazyArray) -> LazyArray:
        shape = ids.shape if isinstance(ids, LazyArray) else flat.shape
        return LazyArray(ids.origin, shape, INT64, lambda: (c.reshape(-1, *shape[1:]) for c in flat.read()), ids.locate)

    encoded = [as_texts(work, ids) if is_text else _as_bytes(work, ids) for ids in columns.values()]
    numbered = number_texts(work, encoded, len(set(defining)), assign)
    found = {ids: shaped(ids, flat) for ids, flat in zip(columns, numbered, strict=True)}
    added = texts if is_text else numbers.rows("the node ids", INT64)
    return Numbering(count, basis, found, added=added if len(added) or not known else None, ranks=ranks.rows("", INT64))


def by_value(work: Work, defining: list[Ids], others: list[Ids], basis: str, known: IdMap | None = None) -> Numbering:
    """The nodes are those that are `known`, then the further ids of `defining`, in sorted order."""
    columns = {ids: ids for ids in [*defining, *others]}
    # A name that no defining column has is reported as no node.
    is_text = any(isinstance(ids, Texts) and (ids in defining or not ids.are_numbers) for ids in columns)
    if is_text if known is None else known._is_text:
        if known is None and any(isinstance(ids, Texts) and ids.are_numbers for ids in defining):
            work.note("some ids have leading zeros, so all were kept as text, as `text_ids=True` would")
        return _by_sorting(work, columns, defining, True, known, basis)
    numbers = {ids: _as_numbers(work, ids, f"the nodes {basis}") for ids in columns}
    checked = {ids: numbers[ids].refusing(lambda chunk: chunk < 0, "the node id {} is negative") for ids in defining}
    largest = None if known is not None else max(numbers[ids].max() for ids in defining)
    if largest is None or largest >= BITMAP_IDS:
        return _by_sorting(work, numbers | checked, defining, False, known, basis)
    bitmap = Bitmap(list(checked.values()), largest)
    if bitmap.count == largest + 1:
        return Numbering(bitmap.count, basis, {ids: _counted(numbers[ids], bitmap.count) for ids in columns}, True)
    found = {ids: numbers[ids].map(bitmap.ranks, INT64) for ids in columns}
    return Numbering(bitmap.count, basis, found, added=bitmap.members("the node ids"))
