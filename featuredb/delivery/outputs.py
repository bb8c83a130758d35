"""The memory that a table's rows are read into, and making a batch's features of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..io.buffers import BufferPool
from ..storage.rows import Rows
from .device import DeviceTier, HostBytes, host_bytes, tensor_dtype


class Outputs:
    """Rows are decoded as they are read into it, by `decoder`, unless the device will do that."""

    def __init__(self, rows: Rows, pool: BufferPool, device: DeviceTier | None) -> None:
        record = rows.record
        self.dtype = record.numpy_dtype
        self.row_shape = record.row_shape
        self._pool = pool
        self._device = device
        self._codec = rows.codec if device and record.is_sent_encoded else None
        self.decoder = None if self._codec else rows.decoder
        self.row_bytes = record.sent_row_bytes if device else record.decoded_row_bytes
        self._parameters = device.copy_of(self._codec.parameters) if device and self._codec else None

    def allocate(self, count: int) -> HostBytes:
        """Room for the `count` rows that are not on the device already."""
        return host_bytes(count * self.row_bytes, self._pool, self._device)

    def features(self, filled: HostBytes, count: int, slots: HostBytes | None, on_device: Any) -> Any:
        """Of `count` rows. `on_device` holds the rows of the first slots, or is None; only then are `slots` needed."""
        shape = (count, *self.row_shape)
        if self._device is None:
            return np.ndarray(shape, self.dtype, filled.array)
        if not math.prod(shape):
            return self._device.zeros(shape, self.dtype)
        rows = self._device.assemble(filled, slots, on_device, self.row_bytes)
        dtype = tensor_dtype(self.dtype)
        rows = self._codec.decode_tensor(rows, dtype, self._parameters) if self._codec else rows.view(dtype)
        return rows.view(shape)
