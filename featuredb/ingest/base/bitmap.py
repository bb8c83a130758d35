"""A set of whole numbers, at 1.5 bits for each up to the largest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from .lazy import INT64, LazyArray

_ONE = np.uint64(1)


class Bitmap:
    def __init__(self, chunks: Iterable[np.ndarray], largest: int) -> None:
        self._words = np.zeros(max(0, largest) // 64 + 1, np.uint64)
        for chunk in chunks:
            ids = chunk.reshape(-1)
            np.bitwise_or.at(self._words, ids >> 6, _ONE << (ids & 63).astype(np.uint64))
        self._below = np.zeros(len(self._words) + 1, np.int32 if largest < 2**31 - 1 else np.int64)
        for start in range(0, len(self._words), 1 << 20):
            counts = _popcount(self._words[start : start + (1 << 20)])
            self._below[start + 1 : start + 1 + len(counts)] = self._below[start] + np.cumsum(counts)
        self.count = int(self._below[-1])

    def ranks(self, ids: np.ndarray) -> np.ndarray:
        """How many members are below each, or -1 for one that is no member."""
        index = np.clip(ids >> 6, 0, len(self._words) - 1)
        words, bits = self._words[index], _ONE << (ids & 63).astype(np.uint64)
        is_member = ((words & bits) != 0) & (index == ids >> 6)
        return np.where(is_member, self._below[index] + _popcount(words & (bits - _ONE)), -1)

    def members(self, origin: str) -> LazyArray:
        def read() -> Iterator[np.ndarray]:
            for start in range(0, len(self._words), 1 << 14):
                bits = np.unpackbits(self._words[start : start + (1 << 14)].view(np.uint8), bitorder="little")
                yield np.flatnonzero(bits) + 64 * start

        return LazyArray(origin, (self.count,), INT64, read)


def _popcount(words: np.ndarray) -> np.ndarray:
    """NumPy 1 has no `bitwise_count`."""
    pairs, nibbles, octets, ones = (np.uint64(0x0101010101010101 * byte) for byte in (0x55, 0x33, 0x0F, 0x01))
    words = words - ((words >> _ONE) & pairs)
    words = (words & nibbles) + ((words >> np.uint64(2)) & nibbles)
    return ((((words + (words >> np.uint64(4))) & octets) * ones) >> np.uint64(56)).view(np.int64)
