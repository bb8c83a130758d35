"""The memory that a table's rows are read into, and making a batch's features of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._arrays import as_tensor
from ..io.buffers import BufferPool
from ..storage.rows import Rows
from .device import DeviceTier

_UINT8 = np.dtype(np.uint8)


class Outputs:
    """Rows are decoded as they are read into it, by `decoder`, unless the device will do that."""

    def __init__(self, rows: Rows, pool: BufferPool, device: DeviceTier | None) -> None:
        record = rows.record
        self._dtype, self._row_shape, self._pool, self._device = record.numpy_dtype, record.row_shape, pool, device
        self._codec = rows.codec if device and record.is_sent_encoded else None
        self.decoder = None if self._codec else rows.decoder
        self.row_bytes = record.sent_row_bytes if device else record.decoded_row_bytes
        self._parameters = device.copy_of(self._codec.parameters) if device and self._codec else None

    def allocate(self, count: int) -> tuple[np.ndarray, Any]:
        """Room for the `count` rows that are not on the device already: the bytes to fill, and the same bytes in the
        form that `features` takes."""
        pinned = self._device.pinned(count * self.row_bytes) if self._device else None
        if pinned is not None:
            return pinned.numpy(), pinned
        rows = self._pool.empty((count * self.row_bytes,), _UINT8)
        return rows, rows

    def features(self, filled: Any, slots: np.ndarray, on_device: Any) -> Any:
        """`on_device` holds the rows of the first slots, or is None."""
        shape = (slots.size, *self._row_shape)
        if self._device is None:
            return np.ndarray(shape, self._dtype, filled)
        if not math.prod(shape):
            return self._device.copy_of(np.empty(shape, self._dtype))
        rows = self._device.assemble(filled, slots, on_device, self.row_bytes)
        dtype = as_tensor(np.empty(0, self._dtype)).dtype
        return (self._codec.decode_tensor(rows, dtype, self._parameters) if self._codec else rows.view(dtype)).view(
            shape
        )
