"""Rows as tensors, by the shortest way."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .. import Table
from .._arrays import as_tensor

_ID_TYPES = (torch.int64, torch.int32)


def tensor_of(value: Any) -> torch.Tensor:
    if type(value) is np.ndarray and value.dtype.kind != "V":  # bfloat16 is of that kind
        return torch.from_numpy(value)
    return value if isinstance(value, torch.Tensor) else as_tensor(value)


def are_host_ids(index: Any) -> bool:
    return type(index) is torch.Tensor and index.dtype in _ID_TYPES and index.is_cpu and not index.is_sparse


def host_rows(table: Table, ids: torch.Tensor) -> torch.Tensor:
    """`table.gather(ids)`. A gather empties the CPU's caches, which makes the general conversions dear."""
    return tensor_of(table.gather(ids.numpy()))
