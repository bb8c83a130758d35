"""The order of an epoch, and each rank's share of it. docs/plans.md specifies both; they must never change."""

from __future__ import annotations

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


def share(order: np.ndarray, rank: Any, world_size: Any, uneven: str, start: Any) -> tuple[np.ndarray, np.ndarray]:
    """This rank's batches from `start` on, and which of them are padding."""
    rank, world_size = whole_number(rank, "rank"), whole_number(world_size, "world_size", 1)
    if rank >= world_size:
        raise InvalidInputError(f"rank {rank} is out of range for world_size={world_size}")
    each, extra = divmod(len(order), world_size)
    if one_of(uneven, ("pad", "drop", "keep"), "uneven") == "drop":
        extra = 0
    first = rank * each + min(rank, extra)
    own = order[first : first + each + (rank < extra)]
    batches = np.r_[own, order[rank % len(order)]] if uneven == "pad" and 0 < extra <= rank else own
    if (start := whole_number(start, "start")) > len(batches):
        raise InvalidInputError(f"start={start} is past the end of this rank's {len(batches)} batches")
    return batches[start:], (np.arange(len(batches)) >= len(own))[start:]
