"""The native loops of the planner and of top-k, on arrays. See csrc/plan/api.h and csrc/passes/api.h."""

from __future__ import annotations

import numpy as np

from .native import ffi, lib, pointer

BATCH_BITS: int = lib.FDB_BATCH_BITS
CHAIN_DEPTH: int = lib.FDB_CHAIN_DEPTH
SPAN_BINS: int = lib.FDB_SPAN_BINS
SPARE_BYTES = 8
"""Native code moves narrow integers a word at a time, so it needs these after the last."""


def mix(values: np.ndarray) -> np.ndarray:
    """One step of SplitMix64 from each value."""
    mixed = values.astype(np.uint64, order="C")
    lib.fdb_mix(pointer(mixed.reshape(-1), "uint64_t"), mixed.size)
    return mixed


def group_rows(accesses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(rows, starts, batch counts)."""
    rows, starts, counts = (np.empty(len(accesses) + 1, np.int64) for _ in range(3))
    outputs = (pointer(array, "int64_t") for array in (rows, starts, counts))
    count = lib.fdb_group_rows(pointer(accesses, "uint64_t"), len(accesses), *outputs)
    return rows[:count], starts[: count + 1], counts[:count]


def list_uses(
    accesses: np.ndarray, starts: np.ndarray, cold: np.ndarray, window: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(readers, use starts, each access's use)."""
    readers = np.empty(len(accesses), np.int32)
    use_of = np.empty(len(accesses), np.int32)
    use_starts = np.empty(np.count_nonzero(cold) + 1, np.int64)
    inputs = (pointer(accesses, "uint64_t"), pointer(starts, "int64_t"), pointer(cold), len(cold), window)
    count = lib.fdb_list_uses(
        *inputs, pointer(readers, "uint32_t"), pointer(use_starts, "int64_t"), pointer(use_of, "int32_t")
    )
    return readers[:count], use_starts, use_of


class Chains:
    """fdb_chains, without its price."""

    def __init__(self, reader_bits: int, depth: int, span_bins: np.ndarray, costs: np.ndarray) -> None:
        assert costs.shape == (CHAIN_DEPTH, SPAN_BINS) and costs.dtype == np.float32
        self._fields = (reader_bits, depth, pointer(span_bins), pointer(costs.reshape(-1), "float"))

    def cut(self, readers: np.ndarray, use_starts: np.ndarray, price: float) -> tuple[np.ndarray, np.ndarray]:
        """(each use's copy, each copy's key)."""
        copy_of = np.empty(len(readers), np.int32)
        keys = np.empty(len(readers), np.int64)
        inputs = (pointer(readers, "uint32_t"), pointer(use_starts, "int64_t"), len(use_starts) - 1)
        chains = ffi.new("fdb_chains *", (*self._fields, price))
        count = lib.fdb_chains_cut(chains, *inputs, pointer(copy_of, "int32_t"), pointer(keys, "uint64_t"))
        if count < 0:
            raise MemoryError("cannot allocate memory for planning")
        return copy_of, keys[:count]

    def census(self, sorted_keys: np.ndarray) -> np.ndarray:
        counts = np.zeros(3 * CHAIN_DEPTH * SPAN_BINS, np.int64)
        chains = ffi.new("fdb_chains *", self._fields)
        lib.fdb_chains_census(chains, pointer(sorted_keys, "uint64_t"), len(sorted_keys), pointer(counts, "int64_t"))
        return counts.reshape(3, CHAIN_DEPTH, SPAN_BINS)


def partition(buckets: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """(order, cuts): the positions that hold bucket b are order[cuts[b] : cuts[b + 1]], ascending."""
    buckets = buckets.astype(np.int32, copy=False)
    assert not len(buckets) or buckets.view(np.uint32).max() < count
    order = np.empty(len(buckets), np.int64)
    cuts = np.empty(count + 1, np.int64)
    lib.fdb_partition(pointer(buckets, "int32_t"), len(buckets), count, *(pointer(a, "int64_t") for a in (order, cuts)))
    return order, cuts


def partition_by(keys: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `partition`, into the buckets that ascending `bounds` separate. A key equal to a bound goes above it."""
    buckets = np.empty(len(keys), np.int32)
    inputs = (pointer(keys, "uint64_t"), len(keys), pointer(bounds, "uint64_t"), len(bounds))
    lib.fdb_find_buckets(*inputs, pointer(buckets, "int32_t"))
    return partition(buckets, len(bounds) + 1)


def move_rows(source: np.ndarray, sources: np.ndarray, out: np.ndarray, targets: np.ndarray, row_bytes: int) -> None:
    """Copies a row from each byte offset in `sources` to the one in `targets`."""
    for buffer, offsets in ((source, sources), (out, targets)):
        assert len(offsets) == len(sources)
        assert not len(offsets) or int(offsets.view(np.uint64).max()) + row_bytes <= buffer.nbytes
    ends = (pointer(source), pointer(sources, "int64_t"), pointer(out), pointer(targets, "int64_t"))
    lib.fdb_move_rows(*ends, len(sources), row_bytes)


def width_of(count: int) -> int:
    """The bytes that hold any number below `count`."""
    return max(1, -(-(count - 1).bit_length() // 8))


def narrow(values: np.ndarray, width: int, out: np.ndarray | None = None) -> np.ndarray:
    """The low `width` bytes of each int64. The `SPARE_BYTES` after them in `out` may change too."""
    nbytes = len(values) * width + SPARE_BYTES
    out = np.empty(nbytes, np.uint8) if out is None else out[:nbytes]
    assert len(out) == nbytes
    lib.fdb_narrow(pointer(values, "int64_t"), len(values), width, pointer(out))
    return out[:-SPARE_BYTES]


def keep_best(scores: np.ndarray, first_id: int, best_scores: np.ndarray, best_ids: np.ndarray) -> None:
    """Offers each query its row of `scores`."""
    assert best_scores.shape == best_ids.shape and len(scores) == len(best_ids)
    heaps = best_ids.shape[1], pointer(best_scores, "float"), pointer(best_ids, "int64_t")
    lib.fdb_keep_best(pointer(scores, "float"), *scores.shape, first_id, *heaps)


def sort_best(best_scores: np.ndarray, best_ids: np.ndarray) -> None:
    assert best_scores.shape == best_ids.shape
    lib.fdb_sort_best(*best_ids.shape, pointer(best_scores, "float"), pointer(best_ids, "int64_t"))
