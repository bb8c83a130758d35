"""Floats as small integers, on a grid for each column. The code 0 is always an exact zero."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from .base import Codec, Encoded, refuse

_COARSE_SPACINGS = 16  # with fewer of the dtype's values in one step of the grid, the two are nearly as coarse


class _Scaled(Codec):
    """A column's range takes the middle three quarters of the codes, so later rows may reach a little beyond it."""

    is_lossy = needs_fitting = True
    bits: ClassVar[int]

    def __init__(self, dtype: np.dtype, columns: int) -> None:
        super().__init__(dtype, columns)
        self.row_bytes = -(-columns * self.bits // 8)
        self._middle_code = 1 << (self.bits - 1)
        self._wide = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)

    def allows(self, row_bytes: int, parameter_bytes: int) -> bool:
        return (row_bytes, parameter_bytes) == (self.row_bytes, 2 * self.columns * self._wide.itemsize)

    def _refuse_infinite(self, rows: np.ndarray) -> None:
        refuse(~np.isfinite(rows), rows, f"{self.name} holds only finite numbers; float16 and bfloat16 keep it")

    def fit(self, chunks: Iterable[np.ndarray]) -> None:
        low = np.full(self.columns, np.inf)
        high = np.full(self.columns, -np.inf)
        for rows in filter(len, chunks):
            rows = rows.astype(self._wide, copy=False)
            low = np.minimum(low, rows.min(axis=0))
            high = np.maximum(high, rows.max(axis=0))
            if not (np.isfinite(low).all() and np.isfinite(high).all()):
                self._refuse_infinite(rows)
        has_values = low <= high
        low = np.where(has_values, low, 0)
        high = np.where(has_values, high, 0)
        middles = np.where(low == high, low, low / 2 + high / 2).astype(self._wide)
        reach = np.maximum(high - middles, middles - low)
        steps = (reach / (self._middle_code * 3 // 4)).astype(self._wide)
        # Where the dtype itself is nearly as coarse as the grid, its rounding adds to the error, so all codes are used.
        with np.errstate(all="ignore"):
            largest = np.maximum(-low, high).astype(self.dtype)
            spacing = (largest - np.nextafter(largest, np.zeros_like(largest))).astype(np.float64)
        finer = (reach / (self._middle_code - 1)).astype(self._wide)
        finer = np.where(
            finer * (self._middle_code - 1.0) < reach, np.nextafter(finer, np.inf, dtype=self._wide), finer
        )
        is_coarse = (reach > 0) & (_COARSE_SPACINGS * spacing > steps)
        self.parameters = np.stack([middles, np.where(is_coarse, finer, steps)])

    def _codes(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.astype(self._wide, copy=False)
        middles, steps = self.parameters.view(self._wide).reshape(2, -1)
        with np.errstate(all="ignore"):
            codes = rows - middles
            if not steps.all():  # a constant column holds that value alone
                codes[:, steps == 0] = np.where(codes[:, steps == 0] == 0, 0, np.inf)
            codes /= np.where(steps == 0, 1, steps).astype(self._wide)
        np.rint(codes, out=codes)
        is_zero = rows == 0
        if not -self._middle_code < codes.min() <= codes.max() < self._middle_code:
            self._refuse_infinite(rows)
            rule = (
                f"that is beyond the range that {self.name} was fitted to in that column; put the table again, or "
                f"convert it to None, change it, and convert it to {self.name}"
            )
            refuse((np.abs(codes) >= self._middle_code) & ~is_zero, rows, rule)
            codes[is_zero] = 0
        codes += self._middle_code
        return codes.astype(np.uint8) * ~is_zero

    def _decoded(self, codes: Any, dtype: Any, parameters: Any) -> Any:
        import torch

        middles, steps = parameters.view(getattr(torch, self._wide.name)).view(2, -1)
        values = codes.to(steps.dtype).sub_(self._middle_code).mul_(steps).add_(middles)
        return values.masked_fill_(codes == 0, 0).to(dtype)


class Int8(_Scaled):
    name = "int8"
    bits = 8

    def encode(self, rows: np.ndarray, ids: np.ndarray) -> Encoded:
        return Encoded(self._codes(rows))

    def decode_tensor(self, stored: Any, dtype: Any, parameters: Any) -> Any:
        return self._decoded(stored, dtype, parameters)


class Int4(_Scaled):
    name = "int4"
    bits = 4

    def encode(self, rows: np.ndarray, ids: np.ndarray) -> Encoded:
        codes = self._codes(rows)
        packed = codes[:, ::2].copy()
        packed[:, : self.columns // 2] |= codes[:, 1::2] << 4
        return Encoded(packed)

    def decode_tensor(self, stored: Any, dtype: Any, parameters: Any) -> Any:
        import torch

        codes = torch.stack([stored & 15, stored >> 4], dim=2).flatten(1)[:, : self.columns]
        return self._decoded(codes.contiguous(), dtype, parameters)
