"""A whole-graph pass's native parts. csrc/passes/api.h has their contracts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .buffers import for_direct_reads
from .decoder import Decoder
from .files import CheckedFile
from .native import PAGE_BYTES, ffi, lib, pointer
from .ops import Op
from .source import Source

MAX_BITS = 16
"""Of a row's place in its slice or strip."""


class StripParts(NamedTuple):
    """The bytes of fdb_strip's arrays. `weights` and `scales` may be empty."""

    sums: np.ndarray
    counts: np.ndarray
    bounds: np.ndarray
    links: np.ndarray
    weights: np.ndarray
    scales: np.ndarray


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
        kind = "SIGNED" if dtype.kind == "i" else "UNSIGNED"
        if "float" in dtype.name:
            kind = dtype.name.upper()
        self.slice_bits = slice_bits
        self.slice_count = -(-table.row_count >> slice_bits)
        self.files = [*table.files, *(decoder.files if decoder else ())]
        self._owned = (table, decoder)
        items = getattr(lib, f"FDB_{kind}"), dtype.itemsize, columns
        codec = decoder.struct if decoder else ffi.NULL
        self.struct = ffi.new("fdb_pass *", (table.struct, codec, *items, slice_bits, sum_bytes, heads, slope))

    def deal(self, parts: StripParts, first: int, src: np.ndarray, dst: np.ndarray, weights: np.ndarray | None) -> Any:
        """An fdb_strip in `parts`, whose sums, counts and bounds must be zeroed."""
        ctypes = "uint8_t", "double", "uint32_t", "fdb_link", "double", "double"
        arrays = [ffi.cast(f"{ctype} *", pointer(part)) for ctype, part in zip(ctypes, parts, strict=True)]
        strip = ffi.new("fdb_strip *", arrays)
        if weights is None:
            strip.weights = ffi.NULL
        if not len(parts.scales):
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
        rows = 1 << owner.slice_bits
        self.owner = owner
        self.scales = np.empty(rows * is_scaled)
        data = for_direct_reads(rows * row_bytes + 2 * PAGE_BYTES)
        self._arrays = (
            data,
            pointer(np.empty(rows, np.int64), "int64_t"),
            pointer(np.empty(rows, np.uint16), "uint16_t"),
        )
        scales = pointer(self.scales, "double") if is_scaled else ffi.NULL
        self.struct = ffi.new("fdb_slice *", (owner.struct, 0, *self._arrays, scales))


@dataclass
class LoadSlice(Op):
    KIND = lib.FDB_OP_LOAD
    CTYPE = "fdb_slice *[]"
    slice: Slice

    def fields(self) -> Any:
        return self.slice.struct

    def files(self) -> Sequence[CheckedFile]:
        return self.slice.owner.files


class AddSlice(LoadSlice):
    KIND = lib.FDB_OP_ADD
