"""Where each row of a table or a plan lies, in the form that native code reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .files import CheckedFile
from .native import PAGE_BYTES, ffi, lib, pointer

_FILTER_BITS_PER_KEY = 32
_PIECE = np.dtype([("first_row", np.uint64), ("offset", np.uint64), ("file", np.uint64)])  # fdb_piece
_MAX_CACHED_ROWS = 2**32 - 2


@dataclass(frozen=True)
class Pieces:
    """Runs of densely packed rows in one file: run i has row_counts[i] rows from byte offsets[i]."""

    file: CheckedFile | None
    """None serves only to predict reads."""
    row_counts: Sequence[int] | np.ndarray
    offsets: Sequence[int] | np.ndarray


class Source:
    """Rows numbered from 0: first `hot_rows` in memory, then the pieces in order.

    Only rows below `row_count` may be asked for. `patches` is (ascending rows, the rows that replace them).
    `label` names the source in errors.
    """

    def __init__(
        self,
        label: str,
        row_bytes: int,
        row_count: int,
        pieces: Sequence[Pieces],
        *,
        patches: tuple[np.ndarray, np.ndarray] | None = None,
        hot_rows: int = 0,
    ) -> None:
        self.label = label
        self.row_bytes = row_bytes
        self.row_count = row_count
        self.files = [piece.file for piece in pieces if piece.file]
        self.struct = ffi.new("fdb_source *", {"row_bytes": row_bytes, "row_count": row_count, "hot_rows": hot_rows})
        self.is_mapped = all(file.mapping is not None for file in self.files)
        self.struct.access = lib.fdb_from_maps if self.is_mapped else lib.fdb_by_requests
        self._owned: dict[str, object] = {}
        self._set_pieces(pieces, hot_rows)
        if patches is not None and len(patches[0]):
            self._set_patches(*patches)

    def _set(self, field: str, array: np.ndarray, ctype: str) -> None:
        self._owned[field] = array
        setattr(self.struct, field, pointer(array, ctype))

    def _set_pieces(self, pieces: Sequence[Pieces], first_row: int) -> None:
        table = np.zeros(sum(len(piece.offsets) for piece in pieces) + 1, _PIECE)
        first_rows = table["first_row"]
        first_rows[0] = first_row
        at = 0
        for piece in pieces:
            end = at + len(piece.offsets)
            first_rows[at + 1 : end + 1] = piece.row_counts
            table["offset"][at:end] = piece.offsets
            table["file"][at:end] = int(ffi.cast("uintptr_t", piece.file.struct)) if piece.file else 0
            at = end
        first_rows[:] = np.cumsum(first_rows)
        assert self.row_count <= int(first_rows[-1])
        self._owned["pieces"] = table
        self.struct.pieces = ffi.cast("fdb_piece *", pointer(table))
        self.struct.piece_count = at

    def _set_patches(self, keys: np.ndarray, rows: np.ndarray) -> None:
        mask = (1 << max(6, min(self.row_count, _FILTER_BITS_PER_KEY * len(keys)).bit_length())) - 1
        bits = (keys & mask).astype(np.uint64)
        words = np.zeros((mask + 1) // 64, np.uint64)
        np.bitwise_or.at(words, bits >> np.uint64(6), np.uint64(1) << (bits & np.uint64(63)))
        self._set("patch_keys", keys, "uint64_t")
        self._set("patch_rows", rows, "uint64_t")
        self._set("patch_filter", words, "uint64_t")
        shift = (4 * self.row_count // len(keys)).bit_length()  # a few keys for each start
        self._set("patch_starts", np.searchsorted(keys, np.arange((self.row_count >> shift) + 2) << shift), "uint64_t")
        self.struct.patch_count = len(keys)
        self.struct.patch_mask = mask
        self.struct.patch_shift = shift

    def set_hot(self, rows: np.ndarray, skip_rows: int = 0) -> None:
        """`rows` holds the hot rows from `skip_rows` on. A take leaves the rows below that out."""
        assert rows.nbytes == (self.struct.hot_rows - skip_rows) * self.row_bytes
        self._set("hot", rows, "uint8_t")
        self.struct.skip_rows = skip_rows

    def set_gap(self, gap_bytes: float) -> None:
        self.struct.gap_pages = int(gap_bytes) // PAGE_BYTES

    def copy_in_place(self) -> None:
        assert self.is_mapped
        self.struct.access = lib.fdb_in_place

    @property
    def cached_bytes(self) -> int:
        """The size of a cache that holds every row."""
        return self.row_count * (self.row_bytes + lib.FDB_CACHE_OVERHEAD_BYTES)

    def add_cache(self, nbytes: int) -> None:
        """`nbytes` covers the cache's own bookkeeping too."""
        capacity = min(nbytes // (self.row_bytes + lib.FDB_CACHE_OVERHEAD_BYTES), self.row_count, _MAX_CACHED_ROWS)
        if capacity and self.row_bytes:
            cache = lib.fdb_cache_create(capacity, self.row_bytes)
            if cache == ffi.NULL:
                raise MemoryError(f"cannot allocate a cache of {nbytes:,} bytes")
            self._owned["cache"] = self.struct.cache = ffi.gc(cache, lib.fdb_cache_destroy)
