"""Ways to lay out copies. Each is a pure function of one range's uses, which says which uses share a copy and
gives each copy a key. Copies lie on disk in the order of their keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from .._arrays import run_starts
from ..io.kernels import BATCH_BITS, CHAIN_DEPTH, SPAN_BINS, Chains
from .accesses import Uses
from .order import mix


class Copies(NamedTuple):
    copy_of: np.ndarray
    """For each use, ascending."""
    keys: np.ndarray


NO_COPIES = Copies(np.empty(0, np.int32), np.empty(0, np.int64))


class Census(NamedTuple):
    """What the cost model needs to know of a layout."""

    runs: float
    """Stretches of adjacent copies that one reader wants, summed over the readers."""
    spread: float
    """The share of all copies that one reader's runs are scattered over."""


class Layout(Protocol):
    name: str

    def assign(self, uses: Uses) -> Copies: ...

    def census(self, uses: Uses, copies: Copies, scale: float, gap_rows: float) -> Census:
        """An estimate for a trace of which these uses are a random sample, one row in `scale`.

        A reader skips a stretch of `gap_rows` or more that it does not want.
        """


class Packed:
    """A copy for every use: each reader gets one chunk."""

    name = "packed"

    def __init__(self, reader_count: int) -> None:
        self.reader_count = reader_count

    def assign(self, uses: Uses) -> Copies:
        return Copies(np.arange(len(uses.readers), dtype=np.int32), uses.readers.astype(np.int64))

    def census(self, uses: Uses, copies: Copies, scale: float, gap_rows: float) -> Census:
        return Census(min(self.reader_count, len(uses.readers) * scale), 1)


def minhash_values(reader_count: int) -> np.ndarray:
    """(2, readers): each reader under datasketch's two permutations. A set's MinHash is the least over it."""
    from datasketch import MinHash as Sketch  # slow to import, and few plans need it

    factors, addends = Sketch(num_perm=2, seed=1, scheme="affine32").permutations
    values = np.arange(reader_count, dtype=np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's finaliser
        values = (values ^ (values >> np.uint32(shift))) * np.uint32(factor)
    return factors[:, None] * values + addends[:, None]


def stand_in_values(reader_count: int) -> np.ndarray:
    """As good as minhash_values for costing a layout, without the import."""
    return mix(np.arange(2 * reader_count)).reshape(2, reader_count)


class MinHash:
    """DiskGNN's: a row used once in a segment of `segment` readers is packed with its reader. One used more often
    is stored once, in the segment's disk cache, which is sorted by two MinHashes of the row's readers."""

    name = "minhash"
    _SHARED = 1 << 62

    def __init__(self, reader_count: int, segment: int, hashes: Callable[[int], np.ndarray] = minhash_values) -> None:
        self.reader_count = reader_count
        self.segment = segment
        # Ranks sort as the hashes do, and fit in a key.
        self._ranks = hashes(reader_count).argsort(axis=1).argsort(axis=1).astype(np.int32)

    @staticmethod
    def new_copies(uses: Uses, segment: int) -> np.ndarray:
        marks = run_starts(uses.readers // np.int32(segment))
        marks[uses.starts[:-1]] = True
        return marks

    def assign(self, uses: Uses) -> Copies:
        marks = self.new_copies(uses, self.segment)
        starts = np.flatnonzero(marks)
        first = uses.readers[starts].astype(np.int64)
        keys = first // self.segment
        for ranks in self._ranks if len(starts) else ():
            keys = keys << BATCH_BITS | np.minimum.reduceat(ranks[uses.readers], starts)
        shared = np.diff(starts, append=len(marks)) > 1
        return Copies(np.cumsum(marks, dtype=np.int32) - 1, np.where(shared, self._SHARED | keys, first))

    def census(self, uses: Uses, copies: Copies, scale: float, gap_rows: float) -> Census:
        keys = copies.keys[copies.copy_of]
        mask = (1 << BATCH_BITS) - 1
        shared = keys >= self._SHARED
        leads = self._ranks[0][uses.readers] == keys >> BATCH_BITS & mask
        seconds = shared & ~leads & (self._ranks[1][uses.readers] == keys & mask)
        # The reader that gives a MinHash wants every copy with that value; any other use is a run by itself.
        scattered = np.count_nonzero(shared & ~leads & ~seconds) * scale
        pairs = min(np.count_nonzero(seconds) * scale, self.reader_count * (self.segment - 1) / 2)
        cached = np.count_nonzero(copies.keys >= self._SHARED) / max(len(copies.keys), 1)
        return Census(2 * self.reader_count + pairs + scattered, cached * min(1, self.segment / self.reader_count))


def _log_choose(log_factorials: np.ndarray, n: np.ndarray, k: np.ndarray) -> np.ndarray:
    return np.where(
        n >= k, log_factorials[np.maximum(n, 0)] - log_factorials[k] - log_factorials[(n - k).clip(0)], -np.inf
    )


def _occupied(mean: np.ndarray) -> np.ndarray:
    """Groups for each row, when rows fall at random into groups that expect `mean` of them."""
    mean = np.maximum(mean, 1e-12)
    return -np.expm1(-mean) / mean


class ChainModel:
    """How many copies are likely to begin with the same readers.

    Copies are sorted by their readers, so all that begin with the same j readers are one run for the j-th. Such a
    prefix costs one request, shared by the rows that have it. Short prefixes of readers that are close together
    are common, and so are cheap for each row.
    """

    def __init__(self, reader_count: int, uses: Uses, scale: float) -> None:
        self.reader_bits = reader_count.bit_length()
        self.depth = min(CHAIN_DEPTH, 63 // self.reader_bits)
        spans = np.arange(reader_count)
        self.span_bins = np.minimum(spans, SPAN_BINS * np.sqrt(spans / reader_count)).astype(np.uint8)
        log_factorials = np.r_[0, np.cumsum(np.log(np.arange(1, reader_count + CHAIN_DEPTH + 1)))]
        length = np.arange(2, CHAIN_DEPTH + 1)[:, None]

        # The prefixes that could exist, by length and span.
        possible = (reader_count - spans) * np.exp(_log_choose(log_factorials, spans - 1, length - 2))
        self.prefixes = np.zeros((CHAIN_DEPTH, SPAN_BINS))
        self.prefixes[0, 0] = reader_count
        self.prefixes[1:] = [np.bincount(self.span_bins, row, SPAN_BINS) for row in possible]

        # The rows whose successive readers would make up one given prefix, if readers were drawn at random.
        widths = np.bincount(self.span_bins, minlength=SPAN_BINS)
        middles = (np.bincount(self.span_bins, spans, SPAN_BINS) / np.maximum(widths, 1)).astype(np.int64)
        counts, rows = np.unique(np.diff(uses.starts), return_counts=True)
        ways = _log_choose(log_factorials, reader_count - 1 - middles[:, None], (counts - length[:, None]).clip(0))
        chance = np.exp(ways - _log_choose(log_factorials, np.array(reader_count), counts)) * (
            counts >= length[:, None]
        )
        costs = np.zeros((CHAIN_DEPTH, SPAN_BINS), np.float32)
        costs[1:] = _occupied(chance @ (rows * scale) / length)  # about one in `length` starts a chain
        self.chains = Chains(self.reader_bits, self.depth, self.span_bins, costs)


class Chained:
    """Each copy serves a few successive readers of its row. A row's readers are cut into the chains that minimise
    the expected requests, plus `price` requests for each copy."""

    name = "chained"

    def __init__(self, model: ChainModel, price: float) -> None:
        self._model = model
        self.price = price

    def assign(self, uses: Uses) -> Copies:
        return Copies(*self._model.chains.cut(uses.readers, uses.starts, self.price))

    def census(self, uses: Uses, copies: Copies, scale: float, gap_rows: float) -> Census:
        model = self._model
        keys = np.sort(copies.keys)
        wanted, distinct, seen_once = model.chains.census(keys)
        # Two upper bounds: the sample's repeats are real, and no trace is more scattered than a random one.
        at_random = wanted * scale * _occupied(wanted * scale / np.maximum(model.prefixes, 1))
        runs = np.minimum(distinct + seen_once * (scale - 1), at_random)
        too_deep = (len(uses.readers) - wanted.sum()) * scale
        # A reader wants nothing under a prefix that ends in a later reader, and skips it if it is long enough.
        is_long = wanted * scale >= gap_rows * np.maximum(runs, 1)
        mask = (1 << model.reader_bits) - 1
        latest = leaders = keys >> (model.depth - 1) * model.reader_bits
        for position in range(1, model.depth):
            if is_long[position].any():
                readers = keys >> (model.depth - 1 - position) * model.reader_bits & mask
                latest = np.maximum(latest, readers * is_long[position][model.span_bins[(readers - leaders).clip(0)]])
        passed = np.cumsum(np.bincount(latest - 1, minlength=len(model.span_bins)))
        spread = passed[uses.readers].mean() / len(keys) if len(keys) else 1
        return Census(float(runs.sum() + too_deep), float(spread))
