"""Gives each node of the input its row number."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import IDS
from ..base.lazy import INT64, LazyArray, in_memory
from ..base.work import Work
from ..idmap import IdMap

_BITMAP_IDS = 1 << 30  # 1.5 bits for each possible id, so at most 192 MiB
_ONE = np.uint64(1)


class Numbering:
    """Ids that are row numbers already. `basis` ends the sentence "... is not among the N nodes"."""

    is_text = False

    def __init__(self, count: int, basis: str) -> None:
        self.count, self.basis = count, basis

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Row numbers, negative for ids that are not nodes."""
        return np.where(ids < self.count, ids, -1)

    def table(self) -> LazyArray | None:
        """The id of each row, where that has to be stored."""
        return None

    def rows(self, ids: LazyArray) -> LazyArray:
        if ids.dtype.kind == "S" and not self.is_text:
            raise InvalidInputError(
                f"{ids.origin} names its nodes with text, but the {self.count:,} nodes {self.basis} have only numbers; "
                "give the features an id column"
            )

        def change(start: int, chunk: np.ndarray) -> np.ndarray:
            found = self.find(chunk.astype("S") if self.is_text else chunk)
            if chunk.dtype.kind != "S":
                refuse_negative(ids, start, chunk)
            ids.refuse(start, chunk, found < 0, f"node {{}} is not among the {self.count:,} nodes {self.basis}")
            return found

        return ids.map(change, INT64)


def refuse_negative(ids: LazyArray, start: int, chunk: np.ndarray) -> None:
    ids.refuse(start, chunk, chunk < 0, "the node id {} is negative")


class _Bitmap(Numbering):
    """Integers with gaps. An id's row is the count of set bits below its own."""

    def __init__(self, sources: list[LazyArray], largest: int, basis: str) -> None:
        self._words = np.zeros(largest // 64 + 1, np.uint64)
        for source in sources:
            for start, chunk in source.numbered():
                refuse_negative(source, start, chunk)
                ids = chunk.reshape(-1)
                np.bitwise_or.at(self._words, ids >> 6, _ONE << (ids & 63).astype(np.uint64))
        self._below = np.zeros(len(self._words) + 1, np.int32)
        for start in range(0, len(self._words), 1 << 20):
            counts = _popcount(self._words[start : start + (1 << 20)])
            self._below[start + 1 : start + 1 + len(counts)] = self._below[start] + np.cumsum(counts)
        super().__init__(int(self._below[-1]), basis)

    def find(self, ids: np.ndarray) -> np.ndarray:
        index = np.clip(ids >> 6, 0, len(self._words) - 1)
        words, bits = self._words[index], _ONE << (ids & 63).astype(np.uint64)
        is_node = ((words & bits) != 0) & (index == ids >> 6)
        return np.where(is_node, self._below[index] + _popcount(words & (bits - _ONE)), -1)

    def table(self) -> LazyArray:
        def read() -> Iterator[np.ndarray]:
            for start in range(0, len(self._words), 1 << 14):
                bits = np.unpackbits(self._words[start : start + (1 << 14)].view(np.uint8), bitorder="little")
                yield np.flatnonzero(bits) + 64 * start

        return LazyArray("the node ids", (self.count,), INT64, read)


def _popcount(words: np.ndarray) -> np.ndarray:
    """NumPy 1 has no `bitwise_count`."""
    pairs, nibbles, octets, ones = (np.uint64(0x0101010101010101 * byte) for byte in (0x55, 0x33, 0x0F, 0x01))
    words = words - ((words >> _ONE) & pairs)
    words = (words & nibbles) + ((words >> np.uint64(2)) & nibbles)
    return ((((words + (words >> np.uint64(4))) & octets) * ones) >> np.uint64(56)).view(np.int64)


class _Sorted(Numbering):
    """Text, or integers too far apart for a bitmap. Holds each distinct id in memory."""

    def __init__(self, ids: np.ndarray, basis: str) -> None:
        super().__init__(len(ids), basis)
        self._ids, self.is_text = ids, ids.dtype.kind == "S"

    def find(self, ids: np.ndarray) -> np.ndarray:
        wanted, inverse = np.unique(ids.reshape(-1), return_inverse=True)  # searching in order is kind to the cache
        found = np.minimum(np.searchsorted(self._ids, wanted.astype(self._ids.dtype)), self.count - 1)
        return np.where(self._ids[found] == wanted, found, -1)[inverse].reshape(ids.shape)

    def table(self) -> LazyArray:
        return text_table(self._ids, "the node ids") if self.is_text else in_memory(self._ids, "the node ids")


class _Stored(Numbering):
    def __init__(self, ids: IdMap, basis: str) -> None:
        super().__init__(len(ids), basis)
        self._ids, self.is_text = ids, ids._is_text

    def find(self, ids: np.ndarray) -> np.ndarray:
        return self._ids._find(ids.reshape(-1)).reshape(ids.shape)


def text_table(texts: np.ndarray, origin: str) -> LazyArray:
    """Byte strings as rows of uint8, padded with zeros."""
    return in_memory(np.ascontiguousarray(texts).view(np.uint8).reshape(len(texts), texts.itemsize), origin)


def _unique(parts: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate(parts)
    parts.clear()
    values.sort()
    return values[np.concatenate([[True], values[1:] != values[:-1]])] if len(values) else values


def distinct(sources: list[LazyArray], basis: str) -> Numbering:
    """Number the ids that occur in `sources`, in sorted order."""
    is_text = any(source.dtype.kind == "S" for source in sources)
    if not is_text and (largest := max(source.max() for source in sources)) < _BITMAP_IDS:
        bitmap = _Bitmap(sources, max(0, largest), basis)
        return Numbering(bitmap.count, basis) if bitmap.count == largest + 1 else bitmap

    parts = [np.empty(0, "S1" if is_text else INT64)]
    for source in sources:
        for start, chunk in source.numbered():
            if not is_text:
                refuse_negative(source, start, chunk)
            parts.append(_unique([chunk.reshape(-1).astype("S" if is_text else INT64, copy=False)]))
            if 2 * sum(map(len, parts[1:])) > len(parts[0]):
                parts.append(_unique(parts))
    return _Sorted(_unique(parts), basis)


def stored_counts(work: Work) -> dict[str, int]:
    """What in the store says which nodes exist, each with its count of them: x and graph, or failing those y."""
    info = work.db.info()
    counts = {name: info["tables"][name]["shape"][0] for name in ("x", "y") if name in info["tables"]}
    if isinstance(count := info["graphs"].get("graph", {}).get("num_nodes"), int):
        counts["graph"] = count
    return {name: count for name, count in counts.items() if name != "y"} or counts


def stored_numbering(work: Work, written: set[str]) -> Numbering | None:
    """The numbering of what stays in the store, which new tables and edges have to follow."""
    kept = [count for name, count in stored_counts(work).items() if name not in written]
    if not kept:
        return None
    basis = f"already in {work.db.path}"
    return _Stored(IdMap(work.db), basis) if IDS in work.db else Numbering(kept[0], basis)


def is_renumbered(numbering: Numbering) -> bool:
    return type(numbering) is not Numbering
