"""The native parts of trainable rows. csrc/embedding/api.h has their contracts."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .buffers import aligned_bytes
from .files import CheckedFile
from .native import PAGE_BYTES, ffi, lib, pointer
from .ops import Op
from .source import Source

MAX_WINDOWS: int = lib.FDB_MAX_WINDOWS
NEVER: int = lib.FDB_NEVER
ID_BYTES = 8
"""What a record has beside its row."""
FLOAT_BYTES = 4


class Update(NamedTuple):
    """fdb_update, with its kind by name."""

    kind: str
    rate: float
    eps: float = 0.0
    initial_sum: float = 0.0
    mean_gain: float = 0.0
    square_gain: float = 0.0


class Parameters:
    """fdb_parameters: two float32 matrices with a row for each slot. They may be columns of one."""

    def __init__(self, weights: np.ndarray, state: np.ndarray) -> None:
        self.weights = weights
        self.state = state
        starts = [ffi.cast("float *", part.ctypes.data) for part in (weights, state)]
        strides = [part.strides[0] // FLOAT_BYTES for part in (weights, state)]
        self._struct = ffi.new("fdb_parameters *", (*starts, weights.shape[1], state.shape[1], *strides))

    def copy_weights(self, slots: np.ndarray, out: np.ndarray) -> None:
        assert out.shape == (len(slots), self.weights.shape[1])
        lib.fdb_copy_weights(self._struct, pointer(slots, "int64_t"), len(slots), pointer(out, "float"))

    def apply(self, update: Update, slots: np.ndarray, gradients: np.ndarray, steps: np.ndarray) -> int | None:
        """Adds one to `steps[0]`; or returns the position of a gradient that is not finite, and changes nothing."""
        assert gradients.shape == (len(slots), self.weights.shape[1]) and gradients.dtype == np.float32
        rule = ffi.new("fdb_update *", (getattr(lib, f"FDB_{update.kind.upper()}"), *update[1:]))
        bad = ffi.new("uint64_t *")
        arrays = pointer(slots, "int64_t"), pointer(gradients, "float")
        status = lib.fdb_apply_gradients(self._struct, rule, *arrays, len(slots), pointer(steps, "uint64_t"), bad)
        if status == -errno.ENOMEM:
            raise MemoryError("cannot allocate memory to sum the gradients")
        return bad[0] if status else None


def row_bits(rows: int) -> np.ndarray:
    return np.zeros(rows // 64 + 1, np.uint64)


def mark_distinct(ids: np.ndarray, bits: np.ndarray) -> int:
    return lib.fdb_mark_distinct(pointer(ids, "int64_t"), len(ids), pointer(bits, "uint64_t"))


def next_uses(ids: np.ndarray, window: int, due: np.ndarray) -> np.ndarray:
    found = np.empty(len(ids), np.uint8)
    lib.fdb_find_next_uses(pointer(ids, "int64_t"), len(ids), window, pointer(due), pointer(found))
    return found


class NativePool:
    """fdb_pool. It needs `set_slots` and `start_from` before any operation."""

    def __init__(
        self,
        shape: tuple[int, int],
        state_columns: int,
        window_count: int,
        range_rows: int,
        scratch: CheckedFile,
        block_bytes: int,
    ) -> None:
        rows, self._columns = shape
        self._state_columns = state_columns
        self._scratch = scratch
        self._owned: dict[str, Any] = {}
        self.files = [scratch]
        self.struct = pool = ffi.new("fdb_pool *", (rows, self._columns * FLOAT_BYTES, state_columns * FLOAT_BYTES))
        pool.window_count = window_count
        pool.range_rows = range_rows
        pool.range_count = -(-rows // range_rows)
        pool.scratch = scratch.struct
        pool.block_bytes = block_bytes
        self.first_due = self._set("first_due", aligned_bytes(rows))
        self._set("tails", aligned_bytes((window_count + pool.range_count) * PAGE_BYTES))

    def _set(self, field: str, array: np.ndarray, ctype: str = "uint8_t") -> np.ndarray:
        self._owned[field] = array
        setattr(self.struct, field, pointer(array, ctype))
        return array

    def set_slots(self, count: int) -> None:
        """All vacant. Whatever the earlier ones held is lost."""
        columns = self._columns + self._state_columns
        self.memory = self._set("slots", aligned_bytes(count * columns * FLOAT_BYTES).view(np.float32))
        slots = self.memory.reshape(count, columns)
        self.parameters = Parameters(slots[:, : self._columns], slots[:, self._columns :])
        self._set("ids", aligned_bytes(count * ID_BYTES).view(np.int64), "int64_t")
        self._set("due", np.full(count, lib.FDB_VACANT, np.uint8))
        self._set("used", np.full(count, lib.FDB_VACANT, np.uint8))
        self._set("order", np.empty(count, np.uint32), "uint32_t")
        self.struct.slot_count = count

    def start_from(self, weights: Source, state: Source | None) -> None:
        """Every row is in these tables, and the inboxes are empty. The slots must be vacant."""
        pool = self.struct
        self._owned["sources"] = weights, state
        self.files = [self._scratch, *weights.files, *(state.files if state else ())]
        pool.weights = weights.struct
        pool.state = state.struct if state else ffi.NULL
        pool.inboxes = self._owned["inboxes"] = ffi.new("fdb_inbox[]", pool.window_count + pool.range_count)
        self._set("moved", row_bits(pool.row_count), "uint64_t")
        block_count = self._scratch.nbytes // pool.block_bytes
        self._set("next_block", np.arange(1, block_count + 1, dtype=np.uint32), "uint32_t")
        pool.free_block = 0

    def rows_at_home(self, number: int) -> int:
        """How many that range's inbox has."""
        return self.struct.inboxes[self.struct.window_count + number].count


@dataclass
class PoolOp(Op):
    CTYPE = "fdb_pool *[]"
    pool: NativePool

    def fields(self) -> Any:
        return self.pool.struct

    def files(self) -> Sequence[CheckedFile]:
        return self.pool.files


class Redeal(PoolOp):
    KIND = lib.FDB_OP_REDEAL


class SendHome(PoolOp):
    KIND = lib.FDB_OP_SEND_HOME


@dataclass
class Advance(PoolOp):
    KIND = lib.FDB_OP_ADVANCE
    CTYPE = "fdb_advance[]"
    window: int
    ids: np.ndarray
    next_uses: np.ndarray
    slots: np.ndarray

    def fields(self) -> tuple:
        assert len(self.ids) == len(self.next_uses) == len(self.slots)
        given = pointer(self.ids, "int64_t"), pointer(self.next_uses), len(self.ids)
        return self.pool.struct, self.window, *given, pointer(self.slots, "int64_t")


@dataclass
class Overlay(PoolOp):
    KIND = lib.FDB_OP_OVERLAY
    CTYPE = "fdb_overlay[]"
    number: int
    weights: np.ndarray
    state: np.ndarray

    def fields(self) -> tuple:
        return self.pool.struct, self.number, pointer(self.weights), pointer(self.state)
