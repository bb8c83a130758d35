"""What an epoch of a finished plan will read, found by going through it without reading any rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._arrays import run_starts
from ..io.jobs import predict
from ..io.threads import in_parallel
from ..storage.scratch import Buckets
from .accesses import PICKS_PER_RANGE, cut_evenly, quantiles
from .search import batches_per_read
from .tiers import Tiers

_LEAST_STEP = 1 << 17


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


def dry_run(tiers: Tiers, window: int, buffered: bool, step: int, threads: int, folder: Path) -> np.ndarray:
    """(cold bytes, bytes from the table, bytes read, requests) for an epoch in order, as replay would read it.

    A window of more than `step` ids is taken in parts, each of which may count one request too many.
    """
    laid, batches = tiers.record, tiers.trace.record.batches
    together, step = batches_per_read(window, buffered), max(step, _LEAST_STEP)

    def of_window(first: int) -> np.ndarray:
        last, totals, room, last_held = min(first + window, batches), np.zeros(4, np.int64), laid.window_rows, -1
        for cold in _cold_in_order(tiers, first, last, step, folder) if room else ():
            if len(held := cold[:room]):
                totals[2:] += predict(tiers.source, held)
                room, last_held = room - len(held), held[-1]
        for at in range(first, last, together):
            slots = tiers.slots(at, min(at + together, last))
            totals[0] += np.count_nonzero(slots >= laid.hot_rows) * laid.row_bytes
            totals[1] += np.count_nonzero(slots >= laid.hot_rows + laid.copy_rows) * laid.row_bytes
            slots[slots <= last_held] = -1
            totals[2:] += predict(tiers.source, slots)
        return totals

    return sum(in_parallel(of_window, range(0, batches, window), threads), np.zeros(4, np.int64))
