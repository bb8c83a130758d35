"""The native graph sampler."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import out_of_range
from .files import CheckedFile, native_error
from .native import ffi, lib, pointer

_CALLS = {"degree": lib.fdb_graph_degree, "neighbors": lib.fdb_graph_neighbors, "sample": lib.fdb_graph_sample}
_NONE = np.empty(0, np.int64)


def _adopt(vector: Any) -> np.ndarray:
    if vector.data == ffi.NULL:
        return np.empty(0, np.int64)
    return np.frombuffer(ffi.buffer(ffi.gc(vector.data, lib.fdb_free), vector.count * 8), np.int64)


class Adjacency:
    """A CSC graph in two mapped files."""

    def __init__(
        self, label: str, offsets: CheckedFile, edges: CheckedFile, nodes: int, count: int, width: int
    ) -> None:
        self._label, self._files = label, (offsets, edges)
        self._struct = ffi.new("fdb_graph *", (offsets.struct, edges.struct, nodes, count, width))

    def call(
        self,
        name: str,
        nodes: np.ndarray,
        counts: np.ndarray,
        fanout: np.ndarray = _NONE,
        seed: int = 0,
        excluded: np.ndarray = _NONE,
    ) -> list[np.ndarray]:
        """Runs fdb_graph_<name> of csrc/fdb.h, which fills `counts`. Returns n_id, src, dst and e_id."""
        sample = ffi.new("fdb_sample *", {"seed": seed % 2**64, "counts": pointer(counts, "int64_t")})
        sample.nodes, sample.node_count = pointer(nodes, "int64_t"), len(nodes)
        sample.fanout, sample.hop_count = pointer(fanout, "int64_t"), len(fanout)
        sample.excluded, sample.excluded_count = pointer(excluded, "int64_t"), len(excluded)
        status = _CALLS[name](self._struct, sample)
        results = [_adopt(vector) for vector in (sample.n_id, sample.src, sample.dst, sample.e_id)]
        if status == lib.FDB_BAD_ID:
            raise out_of_range(sample.fault.value, self._struct.node_count, self._label)
        if status:
            raise native_error(status, sample.fault, self._files)
        return results
