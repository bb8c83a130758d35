"""What goes into a plan or a stream, and what comes out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import as_array, as_flat_ids, check_range, storable_dtype
from ..errors import InvalidInputError


@dataclass(frozen=True, eq=False)
class Request:
    """One batch to read: its row `ids` (or a dict of them by table name), and a `payload` of arrays to hand back with
    it.

    Example:
        request = featuredb.Request([3, 1], {"y": np.array([0, 1])})
    """

    ids: Any
    payload: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    """One batch of a plan or a stream. Its arrays stay valid for as long as anything refers to them."""

    index: int
    """Its position among the batches that were given."""
    ids: Any
    """int64, as given; a dict by table name if there was no `table=`."""
    features: Any
    """`array[ids]`, or a dict of such. Tensors if there is a `device`."""
    payload: dict[str, Any]
    is_padding: bool
    """Whether it is a repeat that only evens out the ranks."""


@dataclass(frozen=True, eq=False)
class SentBatch(Batch):
    """For loaders, which want all of a batch on the device. These are its ids and payload there."""

    sent_ids: dict[str, Any]
    sent_payload: dict[Any, Any]


def check_batches(batches: Any) -> None:
    if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise InvalidInputError(f"batches must be an iterable of id arrays or Requests, not {batches!r:.60}")


def parse_request(batch: Any, table: str | None, what: str) -> tuple[Mapping[str, Any], dict[str, np.ndarray]]:
    """Its ids by table name, for `checked_ids`, and its payload as arrays that a store can hold."""
    ids, payload = (batch.ids, batch.payload) if isinstance(batch, Request) else (batch, None)
    if table is None and not isinstance(ids, Mapping):
        raise InvalidInputError(f"{what} does not say which table it reads; pass table=, or ids as a dict by table")
    if table is not None and isinstance(ids, Mapping):
        raise InvalidInputError(f"{what} has a dict of ids, which needs a call without table={table!r}")
    if payload is not None and not (isinstance(payload, Mapping) and all(isinstance(key, str) for key in payload)):
        raise InvalidInputError(f"the payload of {what} must be a dict from text to arrays, not {payload!r:.60}")
    arrays = {}
    for key, value in (payload or {}).items():
        label = f"payload {key!r} of {what}"
        array = as_array(value, label)
        arrays[key] = array.astype(storable_dtype(array.dtype, label), copy=False)
    return ids if table is None else {table: ids}, arrays


def checked_ids(ids: Any, table: str, rows: int, what: str) -> np.ndarray:
    ids = as_flat_ids(ids, f"the ids of {what}")
    check_range(ids, rows, f"table {table!r}, in {what}")
    return ids
