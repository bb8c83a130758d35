"""Makes a graph undirected on disk."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..base.lazy import LazyArray, Spill, chained, in_memory, together
from ..base.regroup import Records, place, regroup
from ..base.work import Work
from .dataset import EdgeList
from .numbering import refuse_negative

BUCKET_EDGES = 1 << 20
_BOOL = np.dtype(bool)


def _one_way(work: Work, pairs: LazyArray) -> Iterator[Records]:
    """(edge numbers, True) for the edges whose reverse is absent. An edge and its reverse meet in one bucket."""
    bucket_count = len(pairs) // BUCKET_EDGES + 1

    def dealt() -> Iterator[tuple[np.ndarray, Records]]:
        for start, chunk in pairs.numbered():
            refuse_negative(pairs, start, chunk)
            pairs.refuse(start, chunk, chunk >= 2**31, "the node id {} is over the limit of 2**31 for --undirected")
            src, dst = chunk.T
            pair = np.minimum(src, dst) << 31 | np.maximum(src, dst)
            mixed = (pair.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
            numbers = np.flatnonzero(src != dst)
            if len(numbers):
                yield (
                    mixed.view(np.int64)[numbers] % bucket_count,
                    ((pair << 1 | (src < dst))[numbers], numbers + start),
                )

    for bucket in regroup(work, dealt(), bucket_count):
        if pieces := list(bucket):
            keys, numbers = (np.concatenate(column) for column in zip(*pieces, strict=True))
            order = np.argsort(keys)
            keys = keys[order]
            reverse = keys[np.minimum(np.searchsorted(keys, keys ^ 1), len(keys) - 1)]
            lonely = numbers[order[reverse != keys ^ 1]]
            yield lonely, np.ones(len(lonely), bool)


def add_reverse_edges(work: Work, edges: EdgeList) -> None:
    """Append the reverse of each edge that lacks one, with the same features. The given edges keep their `e_id`."""
    spill, count = Spill(work), 0
    for block in place(work, _one_way(work, edges.pairs), len(edges.pairs), in_memory(np.empty(0, bool), ""), False):
        spill.append(block)
        count += int(np.count_nonzero(block))
    mask = spill.rows(edges.pairs.origin, _BOOL)

    def chosen(rows: LazyArray) -> LazyArray:
        shape = (count, *rows.shape[1:])
        return LazyArray(rows.origin, shape, rows.dtype, lambda: (chunk[keep] for keep, chunk in together(mask, rows)))

    edges.pairs = chained(edges.pairs, chosen(edges.pairs).map(lambda _, chunk: chunk[:, ::-1], edges.pairs.dtype))
    edges.features = {name: chained(rows, chosen(rows)) for name, rows in edges.features.items()}
