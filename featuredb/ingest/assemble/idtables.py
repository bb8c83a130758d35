"""The tables of an id map: written for new nodes, or extended."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...storage.names import IDS, LONG_IDS, LONG_MARK, ORDER, table_name
from ..base import limits
from ..base.bitmap import Bitmap
from ..base.lazy import CHUNK_BYTES, INT64, LazyArray, are_equal, chained, filled, span, zipped
from ..base.regroup import arranged
from ..base.texts import Ids, Texts, laid_out, padded
from ..base.work import Work
from ..idmap import IdMap
from .dataset import Dataset
from .numbering import Numbering, by_value

PADDING_BYTES = 32 << 20
"""Up to this size, ids are all padded to the longest."""
_MARK_BYTES = 8  # of a row that stands for a long id: LONG_MARK, and then that id's number
_REWRITTEN_ROWS = 1 << 15  # of the stored ids, at a time
_UINT8 = np.dtype(np.uint8)

TextChunks = Callable[[], Iterable[pa.Array]]


def _lengths(texts: pa.Array) -> np.ndarray:
    return np.diff(laid_out(texts)[0])


def padded_table(chunks: TextChunks, count: int, width: int, origin: str) -> LazyArray:
    return LazyArray(
        origin, (count, width), _UINT8, lambda: (rows for texts in chunks() for rows in padded(texts, width))
    )


def text_tables(chunks: TextChunks) -> dict[str, LazyArray]:
    """IDS, and LONG_IDS too if setting the longest ids apart halves the size."""
    counts = np.zeros(limits.ID_BYTES + 1, np.int64)
    for texts in chunks():
        counts += np.bincount(_lengths(texts), minlength=len(counts))
    count = int(counts.sum())
    most = max(1, int(np.flatnonzero(counts).max(initial=0)))
    longer = count - np.cumsum(counts)
    sizes = count * np.arange(len(counts)) + most * longer  # of both tables, for each width of the first
    width = _MARK_BYTES + int(sizes[_MARK_BYTES:].argmin())
    if count * most <= max(PADDING_BYTES, 2 * sizes[width]):
        return {IDS: padded_table(chunks, count, most, "the node ids")}

    def short() -> Iterator[np.ndarray]:
        done = 0
        for texts in chunks():
            lengths = _lengths(texts)
            for rows in padded(texts, width):
                long = np.flatnonzero(lengths[: len(rows)] > width)
                lengths = lengths[len(rows) :]
                rows[long] = 0
                marks = (done + np.arange(len(long))) << 8 | LONG_MARK
                rows[long, :_MARK_BYTES] = marks.astype("<u8").view(np.uint8).reshape(-1, _MARK_BYTES)
                done += len(long)
                yield rows

    def long() -> Iterator[pa.Array]:
        return (texts.filter(_lengths(texts) > width) for texts in chunks())

    return {
        IDS: LazyArray("the node ids", (count, width), _UINT8, short),
        LONG_IDS: padded_table(long, int(longer[width]), most, "the node ids"),
    }


def stored_ids(ids: IdMap, rows: np.ndarray) -> pa.Array:
    """Text as binary, without padding it all to the longest."""
    if not ids._is_text:
        return pa.array(ids._read(rows))
    step = max(1, 4 * CHUNK_BYTES // limits.ID_BYTES)
    parts = [pa.array(ids._read(rows[first : first + step]), pa.binary()) for first in range(0, len(rows), step)]
    return pa.concat_arrays(parts or [pa.array([], pa.binary())])


def ids_or_nulls(known: IdMap, rows: np.ndarray) -> pa.Array:
    """Null for a node that was added by row."""
    ids = stored_ids(known, rows).cast(pa.string() if known._is_text else pa.int64())
    return pc.if_else(pa.array(known._has_id(rows)), ids, None)


def add_given_ids(work: Work, dataset: Dataset, node_type: str, ids: Ids, rows: LazyArray, count: int) -> None:
    """The map of `count` nodes that the source has numbered itself: `ids[i]` is that of the node `rows[i]`."""
    ranks = by_value(work, [ids], [], "").rows(ids)
    order = arranged(work, rows, ranks, len(rows))
    tables = text_tables(ids.chunks) if isinstance(ids, Texts) else {IDS: ids}
    tables[IDS] = arranged(work, tables[IDS], rows, count, 0)
    if len(rows) < count or not are_equal(order, rows):
        tables[ORDER] = order
    dataset.tables |= {table_name(node_type, leaf): table for leaf, table in tables.items()}


def _merged_order(known: IdMap, ranks: LazyArray) -> LazyArray:
    """The rows by rising id, where each new one comes after so many of the known."""
    count = known._live + len(ranks)
    new_places = Bitmap([zipped(np.add, ranks, span(0, len(ranks), ""))], count)

    def read() -> Iterator[np.ndarray]:
        done = 0  # of the new rows
        for start, is_new in new_places.mask(count).numbered():
            rows = len(known) + done + np.cumsum(is_new) - 1
            rows[~is_new] = known._row_at(start - done + np.arange(np.count_nonzero(~is_new)))
            done += int(is_new.sum())
            yield rows

    return LazyArray("the order of the ids", (count,), INT64, read)


def _after_blanks(added: LazyArray, known: IdMap) -> LazyArray:
    """Nodes that were added by row have no id, but keep their places."""
    return chained(filled(len(known) - known._mapped, added, 0), added)


def add_id_tables(work: Work, dataset: Dataset, node_type: str, numbering: Numbering, known: IdMap | None) -> None:
    added = numbering.added
    if added is None:
        return
    name, order = (table_name(node_type, leaf) for leaf in (IDS, ORDER))
    old_count = len(known) if known is not None else 0
    if not isinstance(added, LazyArray):
        _add_texts(work, dataset, node_type, added, known)
    elif known is not None and known._ids is not None:
        dataset.tails[name] = _after_blanks(added, known)
    elif added.max() == numbering.count - 1 and added.all(lambda chunk: chunk >= old_count):
        return  # the ids are still the rows
    else:
        rows = span(0, old_count, name)  # were the stored nodes' ids; those of erased ones are zero
        old = rows.map(lambda chunk: chunk * known._has_id(chunk), INT64) if known else rows
        dataset.tables[name] = chained(old, added)
    if known is None:
        work.note(f"numbered the nodes 0 to {numbering.count - 1} in the order of their ids, which {name} keeps")
        return
    ranks = numbering.ranks
    assert ranks is not None
    if order in work.db or known._live < old_count or not ranks.all(lambda chunk: chunk == old_count):
        dataset.tables[order] = _merged_order(known, ranks)
    dataset.extended |= {name, order, table_name(node_type, LONG_IDS)}


def _add_texts(work: Work, dataset: Dataset, node_type: str, added: Texts, known: IdMap | None) -> None:
    name = table_name(node_type, IDS)
    if known is not None:
        width = work.db[name].shape[1]
        if all(_lengths(texts).max() <= width for texts in added.chunks()):
            dataset.tails[name] = _after_blanks(padded_table(added.chunks, len(added), width, added.origin), known)
            return

    def chunks() -> Iterable[pa.Array]:
        rows = span(0, len(known) if known else 0, name).chunks(_REWRITTEN_ROWS)
        return itertools.chain((stored_ids(known, chunk) for chunk in rows if known), added.chunks())

    tables = text_tables(chunks)
    if known is not None and table_name(node_type, LONG_IDS) in work.db:  # the old one may hold erased ids
        tables.setdefault(LONG_IDS, padded_table(list, 0, 1, name))
    dataset.tables |= {table_name(node_type, leaf): rows for leaf, rows in tables.items()}
