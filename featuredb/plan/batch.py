"""What goes into a plan, and what comes out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Request:
    """One batch to plan: its row ids (or a dict of them by table name), and arrays to hand back with it."""

    ids: Any
    payload: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    """One replayed batch. Its arrays stay valid for as long as anything refers to them."""

    index: int
    """Its position among the batches that the plan was given."""
    ids: Any
    """int64, as given; a dict by table name if the plan was made without `table=`."""
    features: Any
    """`array[ids]`, or a dict of such. Tensors if the epoch has a `device`."""
    payload: dict[str, Any]
    is_padding: bool
    """Whether it is a repeat that only evens out the ranks."""
