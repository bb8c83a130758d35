"""The memory that a table's rows are read into, and making a batch's features of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..io.buffers import BufferPool
from ..storage.records import TableRecord
from .device import DeviceTier


class Outputs:
    def __init__(self, record: TableRecord, pool: BufferPool, device: DeviceTier | None) -> None:
        self._dtype, self._row_shape, self.row_bytes = record.numpy_dtype, record.row_shape, record.row_bytes
        self._pool, self._device = pool, device

    def allocate(self, count: int) -> tuple[np.ndarray, Any]:
        """Room for the `count` rows that are not on the device already: the bytes to fill, and the same bytes in the
        form that `features` takes."""
        pinned = self._device.pinned(count * self.row_bytes) if self._device else None
        if pinned is not None:
            return pinned.numpy(), pinned
        rows = self._pool.empty((count * self.row_bytes,), np.dtype(np.uint8))
        return rows, rows

    def features(self, filled: Any, slots: np.ndarray, on_device: Any) -> Any:
        """`on_device` holds the rows of the first slots, or is None."""
        shape = (len(slots), *self._row_shape)
        if self._device is None:
            return filled.view(self._dtype).reshape(shape)
        return self._device.assemble(filled, slots, on_device, shape, self._dtype)
