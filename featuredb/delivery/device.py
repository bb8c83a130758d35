"""The device tier, in plain torch: the hottest rows stay on the device, and the rest go there for each batch."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .._arrays import as_tensor
from ..errors import InvalidInputError
from ..io.buffers import BufferPool
from .batch import Batch, SentBatch
from .words import packed, unpacked

_UINT8 = np.dtype(np.uint8)


@functools.cache
def _side_stream(device: Any) -> Any:
    """One for each device: torch's allocator reuses a block only on the stream that it was made for."""
    import torch

    return torch.cuda.Stream(device)


@functools.cache
def tensor_dtype(dtype: np.dtype) -> Any:
    return as_tensor(np.empty(0, dtype)).dtype


class HostBytes:
    """Memory that native code fills, through `array`, and that then goes to the device in one copy."""

    def __init__(self, array: np.ndarray, pinned: Any = None) -> None:
        self.array = array
        self._pinned = pinned

    def __getitem__(self, part: slice) -> HostBytes:
        return HostBytes(self.array[part], None if self._pinned is None else self._pinned[part])

    def tensor(self) -> Any:
        """torch keeps a pinned block from reuse until its copies have ended, if they were made from its own tensor."""
        return as_tensor(self.array) if self._pinned is None else self._pinned


def host_bytes(nbytes: int, pool: BufferPool, device: DeviceTier | None) -> HostBytes:
    """From torch's cache of pinned memory if the device gains by that, and otherwise from the pool."""
    pinned = device.pinned(nbytes) if device else None
    return HostBytes(pool.empty((nbytes,), _UINT8)) if pinned is None else HostBytes(pinned.numpy(), pinned)


class Sending:
    """Batches whose copies and kernels have been queued on the side stream."""

    def __init__(self, batches: list[Batch], stream: Any) -> None:
        self._batches = batches
        self._stream = stream
        self._done: Any = None if stream is None else stream.record_event()

    def _tensors(self) -> Iterator[Any]:
        for batch in self._batches:
            yield from batch.features.values() if isinstance(batch.features, dict) else [batch.features]
            if isinstance(batch, SentBatch):
                yield from (*batch.sent_ids.values(), *batch.sent_payload.values())

    def received(self) -> list[Batch]:
        """The caller's stream waits for them. The host does not."""
        if self._stream is not None:
            import torch

            current = torch.cuda.current_stream(self._stream.device)
            current.wait_event(self._done)
            for tensor in self._tensors():
                tensor.record_stream(current)  # so that its memory is not reused while the model still reads it
        return self._batches


class DeviceTier:
    """Rows are handled as the widest integers that divide them, which every device can index. All its tensors are made
    on one side stream. With `sends_all`, batches are `SentBatch`es."""

    def __init__(self, device: Any, sends_all: bool = False) -> None:
        import torch

        self._torch = torch
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise InvalidInputError(f"device={device!r} cannot be used: {str(error).splitlines()[0]}") from error
        self.name = str(self._device)
        self.sends_all = sends_all
        self._stream = _side_stream(self._device) if self._device.type == "cuda" else None

    def __reduce__(self) -> tuple:
        return DeviceTier, (self.name, self.sends_all)

    @staticmethod
    def of(given: Any) -> DeviceTier | None:
        return given if given is None or isinstance(given, DeviceTier) else DeviceTier(given)

    def _aside(self) -> AbstractContextManager:
        return contextlib.nullcontext() if self._stream is None else self._torch.cuda.stream(self._stream)

    def _row_layout(self, row_bytes: int) -> tuple[Any, int]:
        word_bytes = math.gcd(row_bytes, 8)
        return getattr(self._torch, f"int{8 * word_bytes}"), row_bytes // word_bytes

    def empty(self, count: int, row_bytes: int) -> Any:
        dtype, words = self._row_layout(row_bytes)
        with self._aside():
            return self._torch.empty((count, words), dtype=dtype, device=self._device)

    def upload(self, rows: Any, data: np.ndarray) -> None:
        if len(data):
            with self._aside():
                rows.copy_(as_tensor(data).view(rows.dtype).view(rows.shape))

    def copy_of(self, array: np.ndarray) -> Any:
        """For setting up, since the host waits for it."""
        with self._aside():
            return as_tensor(array).to(self._device)

    def pinned(self, nbytes: int) -> Any:
        """None if ordinary memory will do."""
        return None if self._stream is None else self._torch.empty(nbytes, dtype=self._torch.uint8, pin_memory=True)

    def send(self, make: Callable[[], Iterable[Batch]]) -> Sending:
        """`make` may call the methods below, none of which waits for the device."""
        with self._aside():
            return Sending(list(make()), self._stream)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return self._torch.zeros(shape, dtype=tensor_dtype(dtype), device=self._device)

    def joined(self, parts: list[Any], dtype: np.dtype) -> Any:
        return self._torch.cat([part.to(tensor_dtype(dtype)) for part in parts])

    def moved(self, data: HostBytes) -> Any:
        return data.tensor().to(self._device, non_blocking=self._stream is not None)

    def moved_views(self, data: HostBytes, views: Mapping[Any, np.ndarray]) -> dict[Any, Any]:
        """Tensors for contiguous views of its array, from one copy."""
        whole = self.moved(data)
        base = data.array.ctypes.data
        tensors = {}
        for key, view in views.items():
            if view.size:
                start = view.ctypes.data - base
                tensors[key] = whole[start : start + view.nbytes].view(tensor_dtype(view.dtype)).view(view.shape)
            else:
                tensors[key] = self.zeros(view.shape, view.dtype)
        return tensors

    def moved_copies(self, arrays: Mapping[Any, np.ndarray]) -> dict[Any, Any]:
        """The same for small arrays that lie anywhere."""
        words, spans = packed(arrays)
        data = host_bytes(words.nbytes, BufferPool(0), self)
        data.array[:] = words.view(np.uint8)
        return self.moved_views(data, unpacked(data.array, spans))

    def assemble(self, rest: HostBytes, slots: HostBytes | None, hot: Any, row_bytes: int) -> Any:
        """A batch that is not empty, as a matrix of bytes. `rest` has the rows that are not in `hot`, in order, and
        `slots` is int64. `hot` may be None."""
        torch = self._torch
        word_dtype, words = self._row_layout(row_bytes)
        rest_count = len(rest.array) // row_bytes
        others = self.moved(rest).view(word_dtype).view(rest_count, words) if rest_count else None
        if hot is None:
            assert others is not None
            return others.view(torch.uint8)
        assert slots is not None
        numbers = self.moved(slots).view(torch.int64)
        is_other = (numbers < 0) | (numbers >= len(hot))
        rows = hot.index_select(0, numbers.masked_fill(is_other, 0))
        if others is not None:  # `nonzero` would make the host wait for its length
            ranks = torch.arange(1, rest_count + 1, device=self._device)
            rows.index_copy_(0, torch.searchsorted(is_other.cumsum(0), ranks), others)
        return rows.view(torch.uint8)
