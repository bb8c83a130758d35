"""Zeros and ones, a bit each."""

from __future__ import annotations

from typing import Any

import numpy as np

from .base import Codec, Encoded, UnfitError, refuse
from .entries import Entries, is_set

_RULE = "bits holds only 0 and 1; sparse keeps any value"


class Bits(Codec):
    name = "bits"

    def __init__(self, dtype: np.dtype, columns: int) -> None:
        super().__init__(dtype, columns)
        self.row_bytes = -(-columns // 8)

    def takes_entries(self, are_given: bool) -> bool:
        return are_given

    def encode(self, rows: np.ndarray | Entries, ids: np.ndarray) -> Encoded:
        if not isinstance(rows, Entries):
            ones = rows == 1
            refuse(is_set(rows) != ones, rows, _RULE)
            return Encoded(np.packbits(ones, axis=1, bitorder="little"))
        wrong = rows.values != 1
        if wrong.any():
            at = int(wrong.argmax())
            raise UnfitError(int(rows.rows[at]), int(rows.columns[at]), rows.values[at], _RULE)
        packed = np.zeros((len(rows), self.row_bytes), np.uint8)
        bits = (1 << (rows.columns & 7)).astype(np.uint8)
        np.add.at(packed.reshape(-1), rows.rows * self.row_bytes + (rows.columns >> 3), bits)
        return Encoded(packed)

    def decode_tensor(self, stored: Any, dtype: Any, parameters: Any) -> Any:
        import torch

        places = torch.arange(8, dtype=torch.uint8, device=stored.device)
        return (stored[:, :, None] >> places & 1).flatten(1)[:, : self.columns].to(dtype).contiguous()
