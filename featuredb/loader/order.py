"""Which seeds make each batch of an epoch."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .. import InvalidInputError
from .._arrays import as_flat_ids, check_range, whole_number
from ..io.kernels import mix
from .ranks import LaunchedShare, Leg

_LISTED_SEEDS = 1 << 21  # more are shuffled by arithmetic, with no list of them
_BLOCK_SEEDS = 1 << 16  # whose positions are worked out at once
_FEISTEL_ROUNDS = 4

Picked = tuple[np.ndarray, int, bool]
"""A batch's positions among the seeds, its random seed, and whether it is padding."""


class Place(NamedTuple):
    epoch: int
    position: int
    """How many batches this rank has taken, since the last leg if there are any."""
    legs: tuple[Leg, ...] = ()


def seed_of(*key: int) -> int:
    return xxhash.xxh3_64_intdigest(repr(key).encode())


def _permuted(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Their images in a random permutation of `count`: a Feistel network, repeated on those that land outside."""
    half = np.uint64((count.bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    images = positions.astype(np.uint64)
    outside = np.arange(len(positions))
    while len(outside):
        left = images[outside] >> half
        right = images[outside] & mask
        for number in range(_FEISTEL_ROUNDS):
            left ^= mix(right + np.uint64(seed_of(seed, number))) & mask
            left, right = right, left
        images[outside] = left << half | right
        outside = outside[images[outside] >= count]
    return images.astype(np.int64)


def _reseeded(sampler: Any, seed: int) -> Any:
    """A copy that draws from that seed alone, if it is one of torch's random samplers or wraps one."""
    if hasattr(sampler, "generator") and "torch" in sys.modules:
        sampler = copy.copy(sampler)
        sampler.generator = sys.modules["torch"].Generator().manual_seed(seed)
    elif hasattr(sampler, "sampler"):
        sampler = copy.copy(sampler)
        sampler.sampler = _reseeded(sampler.sampler, seed)
    return sampler


class Batching:
    """A DataLoader's arguments, once `divide` has the number of seeds. Ranks share the batches of one process."""

    def __init__(
        self,
        *,
        batch_size: int = 1,
        shuffle: bool | None = None,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: str | None = None,
    ) -> None:
        self.batch_size = whole_number(batch_size, "batch_size", 1)
        self.seed = whole_number(seed, "seed", None)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self._ranks: dict[str, Any] = {"rank": rank, "world_size": world_size, "uneven": uneven}
        if sampler is not None and (shuffle or batch_sampler is not None):
            raise InvalidInputError("sampler sets the order, so it cannot go with shuffle or batch_sampler")
        if batch_sampler is not None and (shuffle or drop_last or batch_size != 1):
            raise InvalidInputError("batch_sampler makes the batches, so leave out batch_size, shuffle and drop_last")
        self.given: Any = batch_sampler if sampler is None else sampler
        self._is_batched = batch_sampler is not None
        self._drawer = getattr(self.given, "sampler", self.given)
        """What draws the positions: the sampler, or the one inside a batch sampler."""
        if world_size not in (None, 1) and hasattr(self._drawer, "num_replicas"):
            raise InvalidInputError("this sampler already gives one rank's seeds, so pass world_size=1")

    def divide(self, seed_count: int) -> None:
        self._seed_count = seed_count
        is_sized = self.given is None or isinstance(self.given, Sized)
        count = seed_count if self.given is None or not is_sized else len(self.given)
        if not self._is_batched:
            count = count // self.batch_size if self._drop_last else -(-count // self.batch_size)
        is_random = self._shuffle or hasattr(self._drawer, "generator")
        self.share = LaunchedShare(count if is_sized else 0, is_shuffled=is_random, **self._ranks)
        self.length = self.share.length if is_sized else None
        if not is_sized and self.share.world_size > 1:
            raise InvalidInputError("ranks can share only a sampler that has a length; pass world_size=1")

    @property
    def _has_own_generator(self) -> bool:
        """Ranks must draw alike, and so must a resumed run, unless the caller keeps a generator for it."""
        return self.share.world_size == 1 and getattr(self._drawer, "generator", None) is not None

    def settings(self) -> dict[str, Any]:
        shuffle = "computed" if self._shuffle and self._seed_count > _LISTED_SEEDS else self._shuffle
        return {
            "batches": self.share.longest,
            "seed": self.seed,
            "batch_size": self.batch_size,
            "shuffle": shuffle,
            "drop_last": self._drop_last,
            "uses_samplers_generator": self._has_own_generator,
            **self.share.settings(),
        }

    def _given_batches(self, epoch: int) -> Iterator[Any]:
        items = iter(self.given if self._has_own_generator else _reseeded(self.given, seed_of(self.seed, epoch)))
        if self._is_batched:
            yield from items
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self._drop_last:
                yield batch

    def _from_sampler(self, epoch: int, numbers: Iterator[tuple[int, bool]]) -> Iterator[Picked]:
        batches = self._given_batches(epoch)
        following = 0
        for number, is_padding in numbers:
            if number < following:
                batches = self._given_batches(epoch)
                following = 0
            given = next(itertools.islice(batches, number - following, None), None)
            if given is None:
                return
            following = number + 1
            positions = as_flat_ids(given, "the sampler's positions")
            check_range(positions, self._seed_count, "the loader's seeds, in the sampler's positions")
            yield positions, seed_of(self.seed, epoch, number), is_padding

    def _from_seeds(self, epoch: int, numbers: Iterator[tuple[int, bool]]) -> Iterator[Picked]:
        count = self._seed_count
        size = self.batch_size
        first = 0
        block: np.ndarray = np.empty(0, np.int64)
        if self._shuffle and count <= _LISTED_SEEDS:
            block = np.arange(count, dtype=np.int32)
            np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=(epoch,))).shuffle(block)
        for number, is_padding in numbers:
            start = number * size
            if not first <= start < first + len(block):
                first = start
                block = np.arange(start, min(start + size * (1 + _BLOCK_SEEDS // size), count))
                if self._shuffle:
                    block = _permuted(block, count, seed_of(self.seed, epoch))
            yield block[start - first :][:size].astype(np.int64), seed_of(self.seed, epoch, number), is_padding

    def batches(self, place: Place) -> Iterator[Picked]:
        """The rest of that epoch."""
        endless = zip(itertools.count(place.position), itertools.repeat(False))
        numbers = endless if self.length is None else self.share.after(place.legs).numbers(place.position)
        if self.given is None:
            return self._from_seeds(place.epoch, numbers)
        return self._from_sampler(place.epoch, numbers)
