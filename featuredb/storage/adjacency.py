"""Reading one version of a graph."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..io.backend import choose_backend, device_of
from ..io.sampling import Hop, LevelFiles, NativeGraph
from ..io.stats import Counters
from .blobs import open_blob
from .records import Blob, GraphRecord, Level, Ordered, blobs_in

_UNMEASURED_GAP_BYTES = 8 << 10


class Adjacency:
    """A graph's open files. They are mapped only if `io` is "mmap"."""

    def __init__(self, folder: Path, name: str, record: GraphRecord, io: str) -> None:
        self.record, self._label = record, f"graph {name!r}"
        self._files = {blob: open_blob(folder, blob) for blob in blobs_in(record)}
        self.backend = choose_backend(io, list(self._files.values()), may_map=False)
        device = device_of(self._files[record.edges], self.backend.io)
        self._gap_bytes = device.request_bytes if device else _UNMEASURED_GAP_BYTES
        self._reads = Counters()
        # As a foreign key's reverse has. Node i then has edge i, and the offsets need not be read.
        self._has_one_edge_each = (
            record.max_degree == 1
            and not record.removed
            and record.edges_in(record.levels[0]) == record.levels[0].bucket_count
        )
        self.plain = self._native({}, False, False)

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

    def _native(self, orders: dict[int, Ordered], by_time: bool, by_weight: bool) -> NativeGraph:
        def files(level: Level) -> LevelFiles:
            blobs: list[Blob | None] = [level.offsets, level.nodes, level.edges]
            if self._has_one_edge_each and level.edges == record.edges:
                blobs[0] = None
            if ordered := orders.get(level.edges.id):
                blobs[2] = ordered.edges or level.edges
                blobs += [ordered.times if by_time else None, ordered.weights if by_weight else None]
            opened: list = [blob and self._files[blob] for blob in blobs]
            return LevelFiles(level.shift, level.bucket_count, record.edges_in(level), *opened)

        record = self.record
        levels, removed = ([files(level) for level in each] for each in (record.levels, record.removed))
        counts = record.num_src, record.num_edge_ids
        return NativeGraph(
            self._label, levels, removed, record.width, counts, self.backend, self._gap_bytes, self._reads
        )

    def degrees(self, nodes: np.ndarray) -> np.ndarray:
        return Hop(self.plain, nodes).count()
