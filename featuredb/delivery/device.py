"""The device tier, in plain torch: the hottest rows stay on the device, and the rest go there for each batch."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import numpy as np

from .._arrays import as_tensor
from ..errors import InvalidInputError


@functools.cache
def _side_stream(device: Any) -> Any:
    """One for each device: torch's allocator reuses a block only on the stream that it was made for."""
    import torch

    return torch.cuda.Stream(device)


class DeviceTier:
    """Rows are handled as the widest integers that divide them, which every device can index."""

    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise InvalidInputError(f"device={device!r} cannot be used: {str(error).splitlines()[0]}") from error
        self.name = str(self._device)
        self._stream = _side_stream(self._device) if self._device.type == "cuda" else None

    def _words(self, row_bytes: int) -> tuple[Any, int]:
        word_bytes = math.gcd(row_bytes, 8)
        return getattr(self._torch, f"int{8 * word_bytes}"), row_bytes // word_bytes

    def empty(self, count: int, row_bytes: int) -> Any:
        dtype, words = self._words(row_bytes)
        return self._torch.empty((count, words), dtype=dtype, device=self._device)

    def upload(self, rows: Any, data: np.ndarray) -> None:
        if len(data):
            rows.copy_(as_tensor(data).view(rows.dtype).view(rows.shape))

    def pinned(self, nbytes: int) -> Any:
        """Host memory for a batch, or None if ordinary memory will do. torch reuses a pinned block only once the
        copies from it have finished."""
        return self._torch.empty(nbytes, dtype=self._torch.uint8, pin_memory=True) if self._stream else None

    def copy_of(self, array: np.ndarray) -> Any:
        return as_tensor(array).to(self._device)

    def assemble(self, rest: Any, slots: np.ndarray, hot: Any, row_bytes: int) -> Any:
        """A batch that is not empty, as a matrix of bytes that is ready on the current stream.

        `rest` is the bytes of the rows that are not in `hot`, in order, as an array or a pinned tensor. `hot` may be
        None.
        """
        torch, (word, words) = self._torch, self._words(row_bytes)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            rows = self._moved(rest).view(word).view(-1, words) if len(rest) else None
            if hot is not None:
                here = slots.view(np.uint64) < len(hot)
                rest, rows = rows, hot.index_select(0, self._moved(slots * here))
                if rest is not None:
                    rows.index_copy_(0, self._moved(np.flatnonzero(~here)), rest)
        assert rows is not None
        if self._stream:
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._stream)
            rows.record_stream(current)  # so that its memory is not reused while the model still reads it
        return rows.view(torch.uint8)

    def _moved(self, data: Any) -> Any:
        tensor = as_tensor(data) if isinstance(data, np.ndarray) else data
        if self._stream and not tensor.is_pinned():
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=self._stream is not None)
