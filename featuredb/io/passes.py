"""A whole-graph pass's native parts. csrc/fdb.h has their contracts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .buffers import for_direct_reads
from .decoder import Decoder
from .files import CheckedFile
from .native import PAGE_BYTES, ffi, lib, pointer
from .ops import Op
from .source import Source

MAX_BITS = 16
"""Of a row's place in its slice or strip."""


class NativePass:
    """fdb_pass. With `heads`, it attends in place of summing."""

    def __init__(
        self,
        table: Source,
        decoder: Decoder | None,
        dtype: np.dtype,
        columns: int,
        slice_bits: int,
        sum_bytes: int,
        heads: int,
        slope: float,
    ) -> None:
        kind = dtype.name.upper() if "float" in dtype.name else "SIGNED" if dtype.kind == "i" else "UNSIGNED"
        self.slice_bits, self.slice_count = slice_bits, -(-table.row_count >> slice_bits)
        self.files, self._owned = [*table.files, *(decoder.files if decoder else ())], (table, decoder)
        items = getattr(lib, f"FDB_{kind}"), dtype.itemsize, columns
        codec = decoder.struct if decoder else ffi.NULL
        self.struct = ffi.new("fdb_pass *", (table.struct, codec, *items, slice_bits, sum_bytes, heads, slope))

    def deal(
        self, parts: Sequence[np.ndarray], first: int, src: np.ndarray, dst: np.ndarray, weights: np.ndarray | None
    ) -> Any:
        """An fdb_strip in `parts`: its sums, counts and bounds, all zeroed; its links and weights; and its scales, if
        that part is not empty."""
        types = "uint8_t", "double", "uint32_t", "fdb_link", "double", "double"
        strip = ffi.new(
            "fdb_strip *", [ffi.cast(f"{own} *", pointer(part)) for own, part in zip(types, parts, strict=True)]
        )
        if weights is None:
            strip.weights = ffi.NULL
        if not len(parts[-1]):
            strip.scales = ffi.NULL
        ends = (
            pointer(src, "int64_t"),
            pointer(dst, "int64_t"),
            ffi.NULL if weights is None else pointer(weights, "double"),
        )
        lib.fdb_deal_edges(*ends, len(src), first, self.slice_bits, self.slice_count, strip)
        return strip

    def set_strips(self, strips: Sequence[Any]) -> None:
        self.struct.strips = self._strips = ffi.new("fdb_strip[]", [strip[0] for strip in strips])
        self.struct.strip_count = len(strips)


class Slice:
    """fdb_slice: room for one slice of the table at a time, with a scale for each of its rows if they have any."""

    def __init__(self, owner: NativePass, row_bytes: int, is_scaled: bool) -> None:
        rows, self.owner = 1 << owner.slice_bits, owner
        self.scales = np.empty(rows * is_scaled)
        self._owned = (
            for_direct_reads(rows * row_bytes + 2 * PAGE_BYTES),
            np.empty(rows, np.int64),
            np.empty(rows, np.uint16),
        )
        arrays = self._owned[0], pointer(self._owned[1], "int64_t"), pointer(self._owned[2], "uint16_t")
        scales = pointer(self.scales, "double") if is_scaled else ffi.NULL
        self.struct = ffi.new("fdb_slice *", (owner.struct, 0, *arrays, scales))


@dataclass
class LoadSlice(Op):
    KIND, CTYPE = lib.FDB_OP_LOAD, "fdb_slice *[]"
    slice: Slice

    def fields(self) -> Any:
        return self.slice.struct

    def files(self) -> Sequence[CheckedFile]:
        return self.slice.owner.files


class AddSlice(LoadSlice):
    KIND = lib.FDB_OP_ADD
