"""Stored rows as model inputs."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

import featuredb as fdb
from featuredb.adapters.torch import as_tensor


def to_tensor(rows: np.ndarray | Tensor) -> Tensor:
    """Rows of any shape as a matrix that shares their memory."""
    return (as_tensor(rows) if isinstance(rows, np.ndarray) else rows).reshape(len(rows), -1)


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """By way of pinned memory, from which a copy does not make the host wait."""
    return (tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor).to(device, non_blocking=True)


def check_finite(result: Tensor, x: Tensor, n_id: np.ndarray) -> None:
    """If `result`, computed from the features `x` of nodes `n_id`, is not finite, raise an error that says why.

    NaN spreads to the result, so sound batches cost no pass over their features.
    """
    if torch.isfinite(result).all():
        return
    bad = torch.nonzero(~torch.isfinite(x.float()))
    if len(bad):
        row, column = bad[0].tolist()
        raise fdb.InvalidInputError(
            f"feature {column} of node {n_id[row]} in table 'x' is {x[row, column].item()}; "
            "replace such values first, for example with tx.update"
        )
    raise fdb.InvalidInputError("the model's output is not finite, though its input is: lower lr or scale the features")
