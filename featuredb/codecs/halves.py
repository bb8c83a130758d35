"""Floats in two bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import dtype_named
from .base import Codec, Encoded, refuse

_WITHOUT_SIGN = 0x7FFF


class _Halves(Codec):
    is_lossy = True

    def __init__(self, dtype: np.dtype, columns: int) -> None:
        super().__init__(dtype, columns)
        self.row_bytes = 2 * columns

    def objection(self) -> str | None:
        objection = super().objection()
        if not objection and self.dtype.itemsize == 2:
            return f"its {self.dtype} takes two bytes already"
        return objection

    def encode(self, rows: np.ndarray, ids: np.ndarray) -> Encoded:
        with np.errstate(all="ignore"):
            halves = rows.astype(dtype_named(self.name))
            infinity = np.array(np.inf, halves.dtype).view(np.uint16)
        is_infinite = (halves.view(np.uint16) & _WITHOUT_SIGN) == infinity
        if is_infinite.any():
            refuse(is_infinite & np.isfinite(rows), rows, f"that is too large for {self.name}")
        return Encoded(halves.view(np.uint8))

    def decode_tensor(self, stored: Any, dtype: Any, parameters: Any) -> Any:
        import torch

        return stored.view(getattr(torch, self.name)).to(dtype)


class Float16(_Halves):
    name = "float16"


class BFloat16(_Halves):
    name = "bfloat16"
