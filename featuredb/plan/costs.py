"""Estimating an epoch's reads from a sample of the rows; exactly, if the sample is the whole trace."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from .._arrays import stable_order
from ..io.backend import Device, scattered_reads
from ..io.jobs import predict
from ..io.native import PAGE_BYTES
from ..io.source import Pieces, Source
from .accesses import Accesses, Uses
from .layouts import NO_COPIES, ChainModel, Copies, Layout, Packed

_WINDOW_SLACK = 1.02  # a sample may undercount a window's cold rows
_MOST_EXACT_SLOTS = 1 << 42  # of all the readers together, for their reads to be predicted in one call


@dataclass(frozen=True)
class HotSet:
    """The rows in more than `threshold` batches, and the first `ties` of those in exactly that many."""

    threshold: int
    ties: int


def choose_hot(tables: list[Accesses], nbytes: int) -> list[HotSet]:
    """The most requested rows of all the tables that fit in `nbytes`."""
    if not tables:
        return []
    hotter_bytes = np.cumsum(sum(table.histogram * table.record.row_bytes for table in tables)[::-1])  # type: ignore[index]
    levels = int(np.searchsorted(hotter_bytes, nbytes, "right"))
    threshold = max(0, len(hotter_bytes) - 1 - levels)
    left = nbytes - (int(hotter_bytes[levels - 1]) if levels else 0)
    sets = []
    for table in tables:
        row_bytes = table.record.row_bytes
        ties = min(int(table.histogram[threshold]), left // row_bytes) if row_bytes else 0
        left -= ties * row_bytes
        sets.append(HotSet(threshold, ties) if row_bytes else HotSet(0, 0))
    return sets


class Readership:
    """What one table's readers want from disk, for one hot set and window, as its sample shows."""

    def __init__(self, table: Accesses, hot: HotSet, window: int) -> None:
        self.table = table
        self.hot = hot
        self.row_bytes = table.record.row_bytes
        self.reader_count = max(1, -(-table.trace.record.batches // window))
        histogram = table.histogram
        sample = table.sample
        self.hot_rows = int(histogram[hot.threshold + 1 :].sum()) + hot.ties
        tied = np.count_nonzero(sample.batch_counts == hot.threshold)
        sample_hot = sample.hot(hot.threshold, round(tied * hot.ties / max(int(histogram[hot.threshold]), 1)))
        self.uses = sample.uses(sample_hot, window)
        # The histogram is exact, so scaling by it leaves only the error in ratios between the sample's counts.
        cold = int(histogram[: hot.threshold + 1] @ np.arange(hot.threshold + 1)) - hot.ties * hot.threshold
        sampled = int(sample.batch_counts[~sample_hot].sum())
        self.scale = cold / sampled if sampled else 1.0
        self.use_count = len(self.uses.readers) * self.scale if sampled else cold
        self.window = window

    @functools.cached_property
    def chain_model(self) -> ChainModel:
        return ChainModel(self.reader_count, self.uses, self.scale)

    def window_rows(self) -> int:
        """Room for the cold rows of the largest window. What overflows is read by each batch for itself."""
        offsets = self.table.offsets
        if self.table.is_sampled_whole:
            return int(np.bincount(self.uses.readers).max(initial=0))
        largest = int(np.diff(np.r_[offsets[: -1 : self.window], offsets[-1]]).max())
        return min(largest, math.ceil(largest * self.use_count / self.table.count * _WINDOW_SLACK))

    def seconds(self, layout: Layout | None, device: Device, gap_bytes: float, share: float = 1) -> tuple[float, float]:
        """(An epoch's time, the rows copied), if the first `share` of the cold rows have copies."""
        uses = self.uses
        kept = 0 if layout is None else int(len(uses.rows) * share + 1e-6)
        copied = Uses(uses.rows[:kept], uses.readers[: uses.starts[kept]], uses.starts[: kept + 1], uses.use_of)
        copies = layout.assign(copied) if layout else NO_COPIES
        seconds = 0.0
        copy_rows = len(copies.keys) * self.scale
        if self.table.is_sampled_whole and self.table.record.rows * self.reader_count < _MOST_EXACT_SLOTS:
            return device.seconds(*self._exact_reads(copies, layout, gap_bytes)), copy_rows
        if layout is not None:
            runs, spread = layout.census(copied, copies, self.scale, (gap_bytes + PAGE_BYTES) / max(self.row_bytes, 1))
            seconds = self._read_seconds(len(copied.readers) * self.scale, runs, copy_rows * spread, device, gap_bytes)
        if kept < len(uses.rows):
            rest = (len(uses.readers) - len(copied.readers)) * self.scale
            area = self.table.record.rows
            seconds += self._read_seconds(rest, rest, area - (uses.rows[kept] if kept else 0), device, gap_bytes)
        return seconds, copy_rows

    def _exact_reads(self, copies: Copies, layout: Layout | None, gap_bytes: float) -> tuple[int, int]:
        """(bytes, requests), from the reader itself. Each reader gets its own pieces, so that one call serves all."""
        uses = self.uses
        count = len(copies.keys)
        table_rows = self.table.record.rows
        slots = np.repeat(uses.rows + count, np.diff(uses.starts))
        slots[: len(copies.copy_of)] = stable_order(stable_order(copies.keys))[copies.copy_of]
        slots += uses.readers.astype(np.int64) * (count + table_rows)
        if isinstance(layout, Packed):  # its chunks start on pages
            sizes = np.bincount(uses.readers, minlength=self.reader_count)
            slots -= (np.cumsum(sizes) - sizes)[uses.readers]
        pieces = Pieces(
            None, np.tile([count, table_rows], self.reader_count), np.zeros(2 * self.reader_count, np.int64)
        )
        source = Source("the plan", self.row_bytes, (count + table_rows) * self.reader_count, [pieces])
        source.set_gap(gap_bytes)
        return predict(source, slots)

    def _read_seconds(self, rows: float, runs: float, area_rows: float, device: Device, gap_bytes: float) -> float:
        if not rows or not runs:
            return 0.0
        return float(
            device.seconds(*scattered_reads(rows, runs, self.reader_count, area_rows, self.row_bytes, gap_bytes))
        )
