"""Reading one version of a graph."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..io.backend import choose_backend, device_of
from ..io.files import CheckedFile
from ..io.sampling import Hop, LevelFiles, NativeGraph
from ..io.stats import Counters
from .blobs import open_blob
from .records import Blob, GraphRecord, Level, Ordered, blobs_in
from .rows import UNMEASURED_GAP_BYTES


class Adjacency:
    """A graph's open files. They are mapped only if `io` is "mmap"."""

    def __init__(self, folder: Path, name: str, record: GraphRecord, io: str) -> None:
        self.record = record
        self._label = f"graph {name!r}"
        self._files = {blob: open_blob(folder, blob) for blob in blobs_in(record)}
        self.backend = choose_backend(io, list(self._files.values()), may_map=False)
        device = device_of(self._files[record.edges], self.backend.io)
        self._gap_bytes = device.request_bytes if device else UNMEASURED_GAP_BYTES
        self._reads = Counters()
        # As a foreign key's reverse has. Node i then has edge i, and the offsets need not be read.
        self._has_one_edge_each = (
            record.max_degree == 1
            and not record.removed
            and record.edges_in(record.levels[0]) == record.levels[0].bucket_count
        )
        self.plain = self._native({}, by_time=False, by_weight=False)

    @property
    def is_mapped(self) -> bool:
        return self.backend.io == "mmap"

    @property
    def bytes_read(self) -> int:
        """From disk, so none if it is mapped."""
        return self._reads.read().get("bytes_read", 0)

    def indexed(self, by_time: bool, by_weight: bool) -> NativeGraph:
        """The index must be whole, and have what is asked for."""
        assert self.record.index
        return self._native({ordered.level: ordered for ordered in self.record.index.levels}, by_time, by_weight)

    def _file(self, blob: Blob | None) -> CheckedFile | None:
        return self._files[blob] if blob else None

    def _files_of(self, level: Level, ordered: Ordered | None, by_time: bool, by_weight: bool) -> LevelFiles:
        lacks_offsets = self._has_one_edge_each and level.edges == self.record.edges
        return LevelFiles(
            level.shift,
            level.bucket_count,
            self.record.edges_in(level),
            offsets=None if lacks_offsets else self._files[level.offsets],
            nodes=self._file(level.nodes),
            edges=self._files[ordered.edges if ordered and ordered.edges else level.edges],
            times=self._file(ordered.times) if ordered and by_time else None,
            weights=self._file(ordered.weights) if ordered and by_weight else None,
        )

    def _native(self, orders: dict[int, Ordered], by_time: bool, by_weight: bool) -> NativeGraph:
        record = self.record
        levels = [self._files_of(level, orders.get(level.edges.id), by_time, by_weight) for level in record.levels]
        removed = [self._files_of(level, None, by_time, by_weight) for level in record.removed]
        counts = record.num_src, record.num_edge_ids
        return NativeGraph(
            self._label, levels, removed, record.width, counts, self.backend, self._gap_bytes, self._reads
        )

    def degrees(self, nodes: np.ndarray) -> np.ndarray:
        return Hop(self.plain, nodes).count()
