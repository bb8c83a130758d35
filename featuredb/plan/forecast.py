"""What an epoch of a finished plan will read, found by going through it without reading any rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import run_starts
from ..io.jobs import predict
from ..io.threads import in_parallel
from ..storage.scratch import Buckets
from .accesses import PICKS_PER_RANGE, cut_evenly, quantiles
from .search import batches_per_read
from .tiers import Tiers

_LEAST_STEP_IDS = 1 << 17


@dataclass
class EpochReads:
    cold_bytes: int = 0
    uncopied_bytes: int = 0
    """Those of the cold bytes that come from the table itself."""
    bytes_read: int = 0
    requests: int = 0

    def __add__(self, other: EpochReads) -> EpochReads:
        return EpochReads(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def _distinct(slots: np.ndarray) -> np.ndarray:
    slots.sort()
    return slots[run_starts(slots)]


def _cold_in_order(tiers: Tiers, first: int, last: int, step: int, folder: Path) -> Iterator[np.ndarray]:
    """The distinct cold slots of those batches, ascending, about `step` at a time."""
    cuts = first + np.array(cut_evenly(tiers.trace.id_offsets[tiers.table][first : last + 1], step))

    def chunks() -> Iterator[np.ndarray]:
        for chunk in itertools.pairwise(cuts):
            slots = tiers.slots(*chunk)
            yield _distinct(slots[slots >= tiers.record.hot_rows])

    if len(cuts) == 2:
        yield from chunks()
        return
    random = np.random.default_rng(0)
    picks = np.concatenate([random.choice(cold, -(-len(cold) * PICKS_PER_RANGE // step)) for cold in chunks()])
    bounds = quantiles(picks, len(picks) // PICKS_PER_RANGE + 1)
    buckets = Buckets(folder, np.int64, len(bounds) + 1)
    for cold in chunks():
        buckets.add(cold, np.r_[0, np.searchsorted(cold, bounds), len(cold)])
    for bucket in range(buckets.count):
        yield _distinct(buckets.read(bucket))


def dry_run(tiers: Tiers, window: int, buffered: bool, step: int, threads: int, folder: Path) -> EpochReads:
    """For an epoch in order, as replay would read it.

    A window of more than `step` ids is taken in parts, each of which may count one request too many.
    """
    laid = tiers.record
    batches = tiers.trace.record.batches
    together = batches_per_read(window, buffered)
    step = max(step, _LEAST_STEP_IDS)

    def of_window(first: int) -> EpochReads:
        last = min(first + window, batches)
        reads = EpochReads()
        room = laid.window_rows
        last_held = -1
        for cold in _cold_in_order(tiers, first, last, step, folder) if room else ():
            held = cold[:room]
            if len(held):
                reads += EpochReads(0, 0, *predict(tiers.source, held))
                room -= len(held)
                last_held = held[-1]
        for at in range(first, last, together):
            slots = tiers.slots(at, min(at + together, last))
            cold_bytes = int(np.count_nonzero(slots >= laid.hot_rows)) * laid.row_bytes
            uncopied_bytes = int(np.count_nonzero(slots >= laid.hot_rows + laid.copy_rows)) * laid.row_bytes
            slots[slots <= last_held] = -1
            reads += EpochReads(cold_bytes, uncopied_bytes, *predict(tiers.source, slots))
        return reads

    return sum(in_parallel(of_window, range(0, batches, window), threads), EpochReads())
