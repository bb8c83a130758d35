"""The operations that a job is made of. csrc/fdb.h lists them, and each part's api.h has their contracts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .decoder import Decoder
from .files import CheckedFile
from .kernels import SPARE_BYTES
from .lanes import NativeLane
from .native import PAGE_BYTES, buffer, ffi, lib, pointer
from .source import Source

_LARGE_BYTES = 1 << 20
_LONG_BYTES = 64 << 20  # to move, or so many scattered rows to read, may take long enough for Ctrl-C to matter
_LONG_SCATTERED_ROWS = 1024


class Op:
    """It keeps alive whatever its native form points at."""

    KIND: ClassVar[int]
    CTYPE: ClassVar[str]

    def fields(self) -> tuple:
        raise NotImplementedError

    def files(self) -> Sequence[CheckedFile]:
        """Those that an error may name."""
        return ()

    def explain(self, status: int, fault: Any) -> None:
        """Raises its own error, if that failure is one which only its kind has."""

    def is_long(self) -> bool:
        """Whether it may take long enough for Ctrl-C to matter."""
        return False

    def about_bytes(self) -> int:
        """What it moves, if threads can share that."""
        return 0


@dataclass
class Read(Op):
    """Fill `out` from `offset`. With a `width`, the file holds integers that wide, and `out` is int64."""

    KIND = lib.FDB_OP_READ
    CTYPE = "fdb_range[]"
    file: CheckedFile
    offset: int
    out: np.ndarray
    width: int = 0

    def fields(self) -> tuple:
        assert not self.width or self.out.dtype == np.int64
        nbytes = self.out.size * self.width if self.width else self.out.nbytes
        return self.file.struct, self.offset, nbytes, self.width, pointer(self.out)

    def files(self) -> Sequence[CheckedFile]:
        return (self.file,)

    def is_long(self) -> bool:
        return self.out.nbytes >= _LONG_BYTES

    def about_bytes(self) -> int:
        return self.out.nbytes


@dataclass
class Write(Op):
    """Only to scratch, from the start of a page."""

    KIND = lib.FDB_OP_WRITE
    CTYPE = "fdb_range[]"
    file: CheckedFile
    offset: int
    data: np.ndarray

    def fields(self) -> tuple:
        assert self.offset % PAGE_BYTES == 0 and self.file.sums.flags.writeable
        return self.file.struct, self.offset, self.data.nbytes, 0, pointer(self.data)

    def files(self) -> Sequence[CheckedFile]:
        return (self.file,)


@dataclass
class Copy(Op):
    KIND = lib.FDB_OP_COPY
    CTYPE = "fdb_copy[]"
    data: np.ndarray
    out: np.ndarray

    def fields(self) -> tuple:
        assert self.data.nbytes == self.out.nbytes
        return buffer("uint8_t[]", self.data), buffer("uint8_t[]", self.out), self.out.nbytes


class Squeeze(Op):
    """Puts int64 `words` into fewer bytes."""

    KIND = lib.FDB_OP_SQUEEZE
    CTYPE = "fdb_squeeze[]"

    def __init__(self, words: np.ndarray) -> None:
        self._words = words
        self._bytes = np.empty(words.nbytes + words.size // lib.FDB_SQUEEZE_WORDS + 1 + SPARE_BYTES, np.uint8)
        self._nbytes = ffi.new("uint64_t *")

    def fields(self) -> tuple:
        return buffer("int64_t[]", self._words), self._words.size, buffer("uint8_t[]", self._bytes), self._nbytes

    def result(self) -> np.ndarray:
        """Once its job has ended."""
        if self._bytes.nbytes > _LARGE_BYTES:  # shrunk in place, it would leave a hole that the next does not fit
            self._bytes = self._bytes[: self._nbytes[0]].copy()
        self._bytes.resize(self._nbytes[0], refcheck=False)
        return self._bytes


@dataclass
class Restore(Op):
    """Fills `words` from what `Squeeze` made of them."""

    KIND = lib.FDB_OP_RESTORE
    CTYPE = "fdb_squeeze[]"
    squeezed: np.ndarray
    words: np.ndarray

    def fields(self) -> tuple:
        return buffer("int64_t[]", self.words), self.words.size, buffer("uint8_t[]", self.squeezed)


class Dealt(NamedTuple):
    bounds: Any
    """A native array, as `offsets` is."""
    offsets: Any
    cold_count: int
    first_tier_count: int
    nbytes: int


class Deal(Op):
    """Sorts the cold ones of some int64 ids by their range."""

    KIND = lib.FDB_OP_DEAL
    CTYPE = "fdb_deal[]"

    def __init__(self, lane: NativeLane, ids: np.ndarray) -> None:
        self._lane = lane
        self._ids = ids
        self._ranges = lane.struct.range_count
        self._width = lane.struct.width
        self._bounds = ffi.new("int64_t[]", self._ranges + 2)
        self._offsets = np.empty(ids.size * self._width + SPARE_BYTES, np.uint8)

    def fields(self) -> tuple:
        ids = buffer("int64_t[]", self._ids)
        return self._lane.struct, ids, self._ids.size, self._bounds, buffer("uint8_t[]", self._offsets)

    def result(self) -> Dealt:
        """Once its job has ended."""
        cold_count = self._bounds[self._ranges]
        first_tier_count = self._bounds[self._ranges + 1]
        self._offsets.resize(cold_count * self._width + SPARE_BYTES, refcheck=False)
        offsets = buffer("uint8_t[]", self._offsets)
        return Dealt(self._bounds, offsets, cold_count, first_tier_count, self._offsets.nbytes)


@dataclass
class Take(Op):
    """Copy `rows` of the source to `out`, which needs no room for the rows that the source skips."""

    KIND = lib.FDB_OP_TAKE
    CTYPE = "fdb_take[]"
    source: Source
    rows: np.ndarray
    out: np.ndarray | None
    in_memory: np.ndarray | None = None
    """Rows that lie in a buffer already."""
    decoder: Decoder | None = None

    def fields(self) -> tuple:
        source = self.source
        assert self.out is None or source.struct.skip_rows or self.out.nbytes == self._out_bytes
        assert self.rows.itemsize == 8
        held = (ffi.NULL, 0)
        if self.in_memory is not None:
            held = pointer(self.in_memory), self.in_memory.nbytes // max(source.row_bytes, 1)
        target = ffi.NULL if self.out is None else pointer(self.out)
        codec = self.decoder.struct if self.decoder else ffi.NULL
        return source.struct, buffer("int64_t[]", self.rows), self.rows.size, target, *held, codec

    @property
    def _out_bytes(self) -> int:
        return self.rows.size * (self.decoder or self.source).row_bytes

    def files(self) -> Sequence[CheckedFile]:
        return [*self.source.files, *(self.decoder.files if self.decoder else ())]

    def is_long(self) -> bool:
        is_scattered = self.source.struct.access != lib.fdb_in_place and self.rows.size >= _LONG_SCATTERED_ROWS
        return is_scattered or self._out_bytes >= _LONG_BYTES

    def about_bytes(self) -> int:
        return self._out_bytes + (0 if self.source.is_mapped else self.rows.size * PAGE_BYTES)


class Fill(Take):
    """Read the distinct cold `rows` into `in_memory`, and point `rows` at them."""

    KIND = lib.FDB_OP_FILL


@dataclass
class Pack(Op):
    """`struct` is an fdb_pack, whose pieces lie within `offsets`."""

    KIND = lib.FDB_OP_PACK
    CTYPE = "fdb_pack[]"
    lane: NativeLane
    struct: Any
    offsets: list[Any]

    def fields(self) -> Any:
        return self.struct[0]

    def files(self) -> Sequence[CheckedFile]:
        return self.lane.files


@dataclass
class LaneTake(Take):
    """`rows` are ids of the lane's table. `cursors` is a uint32 (block, row) for each range, and is used up."""

    KIND = lib.FDB_OP_LANE_TAKE
    CTYPE = "fdb_lane_take[]"
    _: KW_ONLY
    lane: NativeLane
    cursors: np.ndarray | None
    slots: np.ndarray | None

    def fields(self) -> tuple:
        assert self.slots is None or self.slots.nbytes == self.rows.nbytes
        cursors = ffi.NULL if self.cursors is None else buffer("fdb_cursor[]", self.cursors)
        slots = ffi.NULL if self.slots is None else buffer("int64_t[]", self.slots)
        return Take.fields(self), self.lane.struct, cursors, slots
