"""The order of an epoch, and each rank's share of it. docs/plans.md specifies both; they must never change."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import one_of, whole_number
from ..errors import InvalidInputError
from ..io.kernels import mix


def shuffled(count: int, window: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation of the windows, then of the batches in each."""
    base = mix(mix(np.array([seed % 2**64], np.uint64)) + np.uint64(epoch % 2**64))
    batches = np.arange(count, dtype=np.uint64)
    windows = batches // np.uint64(window)
    return np.lexsort((mix(base + batches * np.uint64(2) + np.uint64(1)), mix(base + windows * np.uint64(2))))


def part(count: int, number: int, parts: int) -> range:
    """One of so many contiguous parts. The first ones take the remainder."""
    size, extra = divmod(count, parts)
    first = number * size + min(number, extra)
    return range(first, first + size + (number < extra))


class RankShare:
    """One rank's part of an order of `count` batches."""

    def __init__(self, count: int, rank: Any, world_size: Any, uneven: Any) -> None:
        self.count = count
        self.world_size = whole_number(world_size, "world_size", 1)
        self.rank = whole_number(rank, "rank")
        self.uneven = one_of(uneven, ("pad", "drop", "keep"), "uneven")
        if self.rank >= self.world_size:
            raise InvalidInputError(f"rank {rank} is out of range for world_size={world_size}")
        shared = count - count % self.world_size if uneven == "drop" else count
        self.own = part(shared, self.rank, self.world_size)
        self.longest = len(part(shared, 0, self.world_size))
        self.length = self.longest if uneven == "pad" else len(self.own)

    def numbers(self, start: int) -> Iterator[tuple[int, bool]]:
        """After its first `start` batches: each one's number in the order, and whether it is padding."""
        yield from zip(self.own[start:], itertools.repeat(False))
        if start <= len(self.own) < self.length:
            yield self.rank % self.count, True
