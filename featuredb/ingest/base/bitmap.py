"""A set of whole numbers, at 1.5 bits for each up to the largest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .lazy import BOOL, INT64, LazyArray, span

_ONE = np.uint64(1)
_COUNTED_WORDS = 1 << 20  # at a time, which bounds the temporaries
_UNPACKED_WORDS = 1 << 14  # at a time, of which each may give 64 members


class Bitmap:
    def __init__(self, columns: Sequence[LazyArray], largest: int | None = None) -> None:
        """`largest` saves a pass over them."""
        largest = max(column.max() for column in columns) if largest is None else largest
        self._words = np.zeros(max(0, largest) // 64 + 1, np.uint64)
        octets = self._words.view(np.uint8)
        for chunk in (chunk for column in columns for chunk in column.chunks()):
            ids = chunk.reshape(-1)
            places = ids >> 3
            bits = np.uint8(1) << (ids.astype(np.uint8) & np.uint8(7))
            while len(places):  # of several bits for one byte, one is set in each round; `bitwise_or.at` is slower
                octets[places] |= bits
                lost = np.flatnonzero(octets.take(places) & bits == 0)
                places = places[lost]
                bits = bits[lost]
        self._below = np.zeros(len(self._words) + 1, np.int32 if largest < 2**31 - 1 else np.int64)
        for start in range(0, len(self._words), _COUNTED_WORDS):
            counts = _popcount(self._words[start : start + _COUNTED_WORDS])
            self._below[start + 1 : start + 1 + len(counts)] = self._below[start] + np.cumsum(counts)
        self.count = int(self._below[-1])

    def ranks(self, ids: np.ndarray) -> np.ndarray:
        """How many members are below each, or -1 for one that is no member."""
        ids = ids.astype(INT64, copy=False)
        index = ids >> 6
        shifted = self._words.take(index, mode="clip") << (~ids & 63).view(np.uint64)  # the id's bit is the highest
        ranks = self._below.take(index, mode="clip") + _popcount(shifted) - 1
        ranks[(shifted.view(np.int64) >= 0) | (index.view(np.uint64) >= len(self._words))] = -1
        return ranks

    def has(self, ids: np.ndarray) -> np.ndarray:
        return self.ranks(ids) >= 0

    def mask(self, count: int) -> LazyArray:
        return span(0, count, "a mask").map(self.has, BOOL)

    def members(self, origin: str) -> LazyArray:
        def read() -> Iterator[np.ndarray]:
            for start in range(0, len(self._words), _UNPACKED_WORDS):
                bits = np.unpackbits(self._words[start : start + _UNPACKED_WORDS].view(np.uint8), bitorder="little")
                yield np.flatnonzero(bits.view(bool)) + 64 * start

        return LazyArray(origin, (self.count,), INT64, read)


def _popcount(words: np.ndarray) -> np.ndarray:
    if hasattr(np, "bitwise_count"):  # from NumPy 2 on
        return np.bitwise_count(words).astype(INT64)
    pairs, nibbles, octets, ones = (np.uint64(0x0101010101010101 * byte) for byte in (0x55, 0x33, 0x0F, 0x01))
    words = words - ((words >> _ONE) & pairs)
    words = (words & nibbles) + ((words >> np.uint64(2)) & nibbles)
    return ((((words + (words >> np.uint64(4))) & octets) * ones) >> np.uint64(56)).view(np.int64)
