"""Writing the copies, in one pass over the table.

The file is cut into regions that fit in memory. The pass appends each copy to its region, in row order; then each
region is read, put in order, and written back in place. So packing needs no more disk than the copies themselves.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from .._arrays import run_starts
from .._progress import tracked
from ..io.buffers import aligned_bytes
from ..io.kernels import move_rows, partition_by
from ..io.native import PAGE_BYTES, page_ceil
from ..storage.records import Blob
from ..storage.rows import Rows
from ..storage.scratch import Buckets
from ..storage.writing import BlobFile
from .accesses import cut_evenly

_ROW_OVERHEAD_BYTES = 24  # the offsets that moving a row takes, spread over the three buffers


def piece_offsets(row_counts: np.ndarray, row_bytes: int) -> np.ndarray:
    """Where each piece starts, on a page of its own, and where the last one ends."""
    return np.r_[0, np.cumsum(page_ceil(row_counts * row_bytes))].astype(np.int64)


class Packer:
    """Holds three buffers of about `buffer_bytes`."""

    def __init__(self, rows: Rows, buffer_bytes: int, progress: bool | None) -> None:
        self._rows = rows
        self._row_bytes = rows.record.row_bytes
        self._progress = progress
        most = max(1, buffer_bytes // (self._row_bytes + _ROW_OVERHEAD_BYTES))
        whole_pages = PAGE_BYTES // math.gcd(self._row_bytes, PAGE_BYTES)  # so that no piece needs padding
        self._piece_rows = most - most % whole_pages
        if not self._piece_rows:
            self._piece_rows = max(most, PAGE_BYTES // max(self._row_bytes, 1))
        self._piece_bytes = page_ceil(self._piece_rows * self._row_bytes)

    def capacity(self, disk_bytes: int) -> int:
        """The copies that fit in a file of at most `disk_bytes`."""
        if not self._row_bytes:
            return 0
        pieces, rest = divmod(disk_bytes - disk_bytes % PAGE_BYTES, self._piece_bytes)
        return pieces * self._piece_rows + rest // self._row_bytes

    def pieces(self, copy_count: int, chunk_rows: np.ndarray | None, disk_bytes: int) -> np.ndarray:
        """Each piece's row count. Each chunk starts a piece, and so a page, if the budget has room for that."""
        cuts = np.r_[0 : copy_count : self._piece_rows, copy_count]
        if chunk_rows is not None:
            starts = np.cumsum(chunk_rows) - chunk_rows
            long = chunk_rows > self._piece_rows
            inside = [
                np.arange(at, at + count, self._piece_rows)
                for at, count in zip(starts[long], chunk_rows[long], strict=True)
            ]
            aligned = np.unique(np.concatenate([starts, *inside, [copy_count]]))
            if piece_offsets(np.diff(aligned), self._row_bytes)[-1] <= disk_bytes:
                cuts = aligned
        return np.diff(cuts)

    def pack(self, file: BlobFile, pieces: np.ndarray, copies: Iterable[tuple[np.ndarray, np.ndarray]]) -> Blob:
        """`copies` gives (ascending rows, their positions among the copies)."""
        row_bytes = self._row_bytes
        offsets = piece_offsets(pieces, row_bytes)
        firsts = np.r_[0, np.cumsum(pieces)].astype(np.int64)
        region_pieces = cut_evenly(offsets, self._piece_bytes)
        region_offsets = offsets[region_pieces]
        region_firsts = firsts[region_pieces]
        file.allocate(int(offsets[-1]))
        buffer_bytes = min(self._piece_bytes, int(offsets[-1]))
        incoming = aligned_bytes(buffer_bytes)
        outgoing = [aligned_bytes(buffer_bytes + 2 * PAGE_BYTES * len(region_offsets)) for _ in range(2)]

        # Append each copy to its region. One outgoing buffer is filled while the other is written.
        arrivals = Buckets(file.paths[0].parent, np.min_scalar_type(firsts[-1]), len(region_offsets) - 1)
        ends = region_offsets[:-1].copy()
        tails = np.zeros((arrivals.count, PAGE_BYTES), np.uint8)
        for rows, positions in copies:
            for at in range(0, len(rows), self._piece_rows):
                part = slice(at, at + self._piece_rows)
                order, cuts = partition_by(positions[part], region_firsts[1:-1])
                arrivals.add(positions[part][order], cuts)
                marks = run_starts(rows[part])
                self._rows.gather(rows[part][marks], incoming[: np.count_nonzero(marks) * row_bytes], decodes=False)
                sources = (np.cumsum(marks)[order] - 1) * row_bytes
                file.write_behind(self._deal(incoming, sources, cuts, outgoing[0], ends, tails))
                outgoing.reverse()
        file.wait()

        # Put each region in order.
        for region in tracked(range(arrivals.count), f"ordering the copies of {self._rows.label}", self._progress):
            positions = arrivals.read(region).astype(np.int64)
            start = int(region_offsets[region])
            file.read_back(incoming[: page_ceil(len(positions) * row_bytes)], start)
            out = outgoing[0][: region_offsets[region + 1] - start]
            inside = slice(region_pieces[region], region_pieces[region + 1])
            out.reshape(-1, PAGE_BYTES)[(offsets[1:][inside] - start) // PAGE_BYTES - 1] = 0  # the padding
            shifts = np.repeat(offsets[inside] - start - firsts[inside] * row_bytes, pieces[inside])
            targets = positions * row_bytes + shifts[positions - region_firsts[region]]
            move_rows(incoming, np.arange(len(positions)) * row_bytes, out, targets, row_bytes)
            file.write_behind([(out, start)])
            outgoing.reverse()
        return file.finish(int(offsets[-1]))

    def _deal(
        self,
        rows: np.ndarray,
        sources: np.ndarray,
        cuts: np.ndarray,
        out: np.ndarray,
        ends: np.ndarray,
        tails: np.ndarray,
    ) -> list[tuple[np.ndarray, int]]:
        """The writes that append rows to their regions. Direct writes take whole pages, so each begins with the
        unfinished page that the last one left in `tails`."""
        counts = np.diff(cuts)
        carried = ends % PAGE_BYTES
        sizes = page_ceil(carried + counts * self._row_bytes)
        bases = np.cumsum(sizes) - sizes
        targets = np.arange(len(sources)) * self._row_bytes + np.repeat(
            bases + carried - cuts[:-1] * self._row_bytes, counts
        )
        move_rows(rows, sources, out, targets, self._row_bytes)
        writes = []
        for region in np.flatnonzero(counts):
            pages = out[bases[region] :][: sizes[region]]
            kept = carried[region]
            pages[:kept] = tails[region, :kept]
            tails[region] = pages[-PAGE_BYTES:]
            writes.append((pages, int(ends[region] - kept)))
        ends += counts * self._row_bytes
        return writes
