"""One array of a batch that holds the rows of several tables, one after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..delivery.device import DeviceTier, HostBytes
from ..delivery.outputs import Outputs


class Stack:
    """`parts` are tables' names, the first of which names the result, or numbers of rows of zeros.

    The result has the first table's dtype, unless that is not a float and another table follows. Where no conversion
    is needed on the host, every table is read straight into its place.
    """

    def __init__(
        self,
        parts: Sequence[str | int],
        ids: Mapping[str, np.ndarray],
        outputs: Mapping[str, Outputs],
        device: DeviceTier | None,
    ) -> None:
        names = [part for part in parts if isinstance(part, str)]
        self._parts = parts
        self._name = names[0]
        self._device = device
        self._outputs = first = outputs[self._name]
        dtypes = [outputs[name].dtype for name in names]
        self._dtype = dtypes[-1] if first.dtype.kind in "iub" else first.dtype
        counts = [ids[part].size if isinstance(part, str) else part for part in parts]
        self._count = sum(counts)
        self._whole = None
        self.targets: dict[str, HostBytes] = {}
        """Where to read each table's rows, if they go straight to their places."""
        if device is None and len(set(dtypes)) == 1:
            self._whole = first.allocate(self._count)
            start = 0
            for part, count in zip(parts, counts, strict=True):
                target = self._whole[start : start + count * first.row_bytes]
                start += count * first.row_bytes
                if isinstance(part, str):
                    self.targets[part] = target
                else:
                    target.array[:] = 0

    def join(self, features: dict[str, Any]) -> None:
        """Replaces the tables' features by the result."""
        zeros = self._device.zeros if self._device else np.zeros
        row_shape = self._outputs.row_shape
        pieces: list[Any] = [features.pop(part) if isinstance(part, str) else part for part in self._parts]
        if self._whole is not None:
            features[self._name] = self._outputs.features(self._whole, self._count, None, None)
            return
        pieces = [zeros((piece, *row_shape), self._dtype) if isinstance(piece, int) else piece for piece in pieces]
        if self._device:
            features[self._name] = self._device.joined(pieces, self._dtype)
        else:
            features[self._name] = np.concatenate([piece.astype(self._dtype, copy=False) for piece in pieces])
