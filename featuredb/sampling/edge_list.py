"""A relation's edges in the order of their ids, which a graph stored by destination cannot give."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._arrays import as_bytes, stable_order
from ..io.backend import choose_backend
from ..io.jobs import Job
from ..io.native import PAGE_BYTES
from ..io.ops import Take
from ..io.source import Pieces, Source
from ..storage.scratch import Buckets, Scratch
from .relation import Relation

_ROW = np.dtype([("src", np.int64), ("dst", np.int64), ("e_id", np.int64)])
_E_ID = 2  # its column, where rows are a matrix of int64
_BUCKET_IDS = 1 << 18
_MAX_BUCKETS = 1024


def _by_id(relation: Relation, folder: Path) -> Iterator[np.ndarray]:
    id_count = relation.adjacency.record.num_edge_ids
    step = max(_BUCKET_IDS, id_count // _MAX_BUCKETS)
    buckets = Buckets(folder, _ROW, id_count // step + 1)
    for edges in relation.every_edge():
        order = stable_order(edges.e_id)
        rows = np.stack(edges, 1).take(order, 0)
        buckets.add(rows.view(_ROW).reshape(-1), rows[:, _E_ID].searchsorted(np.arange(buckets.count + 1) * step))
    for bucket in range(buckets.count):
        rows = buckets.read(bucket).view(np.int64).reshape(-1, 3)
        yield rows.take(stable_order(rows[:, _E_ID]), 0)


class EdgesById:
    """Those that are not hidden: in memory if all would fit `memory_bytes`, or else in scratch in `folder`."""

    def __init__(self, relation: Relation, folder: Path, memory_bytes: int, io: str) -> None:
        self.count = 0
        most = relation.adjacency.record.num_edges
        self._rows = np.empty((most if most * _ROW.itemsize <= memory_bytes else 0, 3), np.int64)
        self.nbytes = self._rows.nbytes
        self._source: Source | None = None
        if len(self._rows) == most:
            for rows in _by_id(relation, folder):
                self._rows[self.count :][: len(rows)] = rows
                self.count += len(rows)
            return
        file = Scratch(folder)
        tail = np.empty(0, np.uint8)
        for rows in _by_id(relation, folder):
            self.count += len(rows)
            data = np.concatenate([tail, as_bytes(rows)])
            pages, tail = np.split(data, [len(data) - len(data) % PAGE_BYTES])
            if len(pages):
                file.append(pages)
        file.append(np.pad(tail, (0, PAGE_BYTES - len(tail))))
        self._backend = choose_backend("auto" if io == "mmap" else io, [file], may_map=False)
        self._source = Source("the loader's edges", _ROW.itemsize, self.count, [Pieces(file, [self.count], [0])])

    def take(self, positions: np.ndarray) -> np.ndarray:
        """(3, n): their sources, destinations and ids."""
        if self._source is None:
            return self._rows.take(positions, 0).T.copy()
        rows = np.empty((len(positions), 3), np.int64)
        Job([Take(self._source, np.array(positions), rows)]).run(self._backend)
        return rows.T.copy()
