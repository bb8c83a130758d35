"""A PyG batch as a request, and back.

The payload has the key "pyg": UTF-8 JSON, `[is_hetero, [[type, {attribute: [kind, value]}], ...]]`, where the type is
null, a node type or an edge type. The kinds: "rows" and "ids" name a table that was read, "tensor" and "array" name
another key of the payload, and "json" gives the value itself.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from ... import Batch, InvalidInputError, Request
from ..._arrays import as_array
from ...delivery.batch import SentBatch
from ...loader.rows import RowSource
from .._rows import tensor_of
from .objects import assembled

_MANIFEST = "pyg"


def as_request(batch: Data | HeteroData, planned: list[RowSource], what: str) -> Request:
    """All that is not `planned` goes into the payload."""
    manifest = []
    ids: dict[str, np.ndarray] = {}
    payload: dict[str, np.ndarray] = {}
    for store in batch.stores:
        fields = {}
        shared_ids: dict[str, np.ndarray] = {}  # a stream holds one array once
        for row in planned:
            if row.owner != store._key:
                continue
            index = store[row.by]
            ids[row.table] = shared_ids.setdefault(row.by, as_array(index, row.by))
            fields[row.attr] = ("rows", row.table)
            if isinstance(index, torch.Tensor) and index.dtype == torch.int64:
                fields[row.by] = ("ids", row.table)
        for attr, value in store.items():
            if attr not in fields:
                fields[attr] = _kept(value, payload, f"{attr!r} of {what}")
        manifest.append((store._key, fields))
    payload[_MANIFEST] = np.frombuffer(json.dumps([isinstance(batch, HeteroData), manifest]).encode(), np.uint8)
    return Request(ids, payload)


def _kept(value: Any, payload: dict[str, np.ndarray], what: str) -> tuple[str, Any]:
    """A field of the manifest. An array goes into `payload`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        key = str(len(payload))
        payload[key] = as_array(value.as_tensor() if hasattr(value, "as_tensor") else value, what)  # an EdgeIndex
        return "tensor" if isinstance(value, torch.Tensor) else "array", key
    if isinstance(value, np.generic):
        value = value.item()
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{what} is a {type(value).__name__}, but a plan holds only dense tensors, numbers, text and lists; "
            "make it in PlanLoader's transform instead"
        ) from error
    return "json", value


def as_data(batch: Batch) -> Data | HeteroData:
    if _MANIFEST not in batch.payload:
        raise InvalidInputError("this plan was not made by record_plan; read it with plan.epoch or PlanDataset")
    is_hetero, manifest = json.loads(as_array(batch.payload[_MANIFEST], _MANIFEST).tobytes())
    sources = {"rows": batch.features, "ids": batch.ids, "tensor": batch.payload, "array": batch.payload}
    if isinstance(batch, SentBatch):
        sources |= {"ids": batch.sent_ids, "tensor": batch.sent_payload}
    stores: dict[Any, dict[str, Any]] = {}
    for key, fields in manifest:
        store: dict[str, Any] = {}
        stores[tuple(key) if isinstance(key, list) else key] = store
        for attr, (kind, value) in fields.items():
            found = value if kind == "json" else tensor_of(sources[kind][value])
            store[attr] = as_array(found, attr) if kind == "array" else found
    return assembled(stores, is_hetero)
