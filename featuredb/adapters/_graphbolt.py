"""GraphBolt's minibatches through a stream. It needs nothing of DGL's but the minibatches themselves."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import Batch, InvalidInputError, Request
from .._arrays import as_array
from ..loader.epochs import Drawing, GivenFeed, StoreLike, StreamEpochs
from ..loader.order import Place
from ._rows import tensor_of

Keys = Iterable[str] | Mapping[Any, str] | None


class _Piece(NamedTuple):
    """Some rows of a table's share of a batch, which belong under `key`: among the nodes, or in that layer's edges."""

    layer: int | None
    key: Any
    table: str
    start: int
    stop: int


def _tables(keys: Keys, what: str) -> dict[Any, str]:
    """By the minibatch's key: a name, or (type, name)."""
    if isinstance(keys, Mapping):
        tables = dict(keys)
    else:
        tables = {name: name for name in ([keys] if isinstance(keys, str) else keys or ())}
    for key, table in tables.items():
        if not isinstance(table, str) or not (isinstance(key, str) or (isinstance(key, tuple) and len(key) == 2)):
            raise InvalidInputError(
                f"{what} must list tables, or map keys to them, as in {{'feat': 'x'}} or "
                f"{{('paper', 'feat'): 'paper/x'}}; it has {key!r}: {table!r}"
            )
    return tables


def _wanted(ids: Any, tables: dict[Any, str], what: str) -> Iterator[tuple[Any, str, Any]]:
    """Each key, its table, and its ids. A type that the sample did not reach has none."""
    by_type = ids if isinstance(ids, Mapping) else {None: ids}
    by_type = {":".join(kind) if isinstance(kind, tuple) else kind: found for kind, found in by_type.items()}
    for key, table in tables.items():
        if ids is None:
            raise InvalidInputError(f"the minibatch has no {what} by which to read {table!r}")
        if isinstance(key, tuple) != isinstance(ids, Mapping):
            form = "(type, name)" if isinstance(ids, Mapping) else "a name, with no type"
            raise InvalidInputError(f"the key {key!r} does not suit the minibatch's {what}: it must be {form}")
        found = by_type.get(key[0] if isinstance(key, tuple) else None)
        if found is not None:
            yield key, table, found


def _split(nodes: dict[Any, str], edges: dict[Any, str], minibatch: Any) -> Drawing:
    """Its tensors go into the payload, which the budgets cover. The objects around them stay in memory, pickled."""
    if not hasattr(minibatch, "node_ids"):
        raise InvalidInputError(f"expected one of GraphBolt's minibatches, not a {type(minibatch).__name__}")
    groups: list[tuple[int | None, Iterator]] = [(None, _wanted(minibatch.node_ids(), nodes, "input_nodes"))]
    groups += [
        (at, _wanted(minibatch.edge_ids(at), edges, "original_edge_ids")) for at in range(minibatch.num_layers())
    ]
    parts: dict[str, list[np.ndarray]] = {table: [] for table in (*nodes.values(), *edges.values())}
    pieces = []
    for layer, wanted in groups:
        for key, table, ids in wanted:
            start = sum(map(len, parts[table]))
            parts[table].append(as_array(ids, "a minibatch's ids"))
            pieces.append(_Piece(layer, key, table, start, start + len(ids)))
    tensors: dict[int, torch.Tensor] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or value.requires_grad or value.layout != torch.strided:
                return None
            tensors[id(value)] = value
            return list(tensors).index(id(value)), value.device

    skeleton = io.BytesIO()
    Pickler(skeleton).dump(minibatch)
    ids = {table: np.concatenate(arrays) if arrays else [] for table, arrays in parts.items()}
    payload = {str(at): tensor for at, tensor in enumerate(tensors.values())}
    return Request(ids, payload), (skeleton.getvalue(), pieces)


class StreamLoader(StreamEpochs):
    """Adds features to GraphBolt's minibatches, in place of `fetch_feature`. Each pass is the next epoch.

    `minibatches` is a data pipe or a `gb.DataLoader` that samples, or a function from an epoch's number to one.
    `node_features` and `edge_features` map the minibatch's keys to tables, or list tables that are their own keys.
    `options` are those of `db.stream`. With a `device`, the whole minibatch arrives there.

        pipe = gb.ItemSampler(items, batch_size=256, shuffle=True).sample_neighbor(graph, [10, 10])
        loader = StreamLoader("g.fdb", pipe, {"feat": "x"}, memory="10%", disk="1x")
    """

    def __init__(
        self,
        db: StoreLike,
        minibatches: Iterable[Any] | Callable[[int], Iterable[Any]],
        node_features: Keys = None,
        edge_features: Keys = None,
        **options: Any,
    ) -> None:
        nodes = _tables(node_features, "node_features")
        edges = _tables(edge_features, "edge_features")
        if not nodes and not edges:
            raise InvalidInputError("name the tables to read in node_features or edge_features")
        self._device = options.get("device")
        super().__init__(db, GivenFeed(minibatches, functools.partial(_split, nodes, edges)), None, options)
        for table in (*nodes.values(), *edges.values()):
            self._state.find("table", table)

    def _finish(self, batch: Batch, note: Any, place: Place) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> torch.Tensor:
                number, device = key
                return tensor_of(batch.payload[str(number)]).to(device)

        skeleton, pieces = note
        minibatch = Unpickler(io.BytesIO(skeleton)).load()
        nodes = dict(minibatch.node_features or {})
        edges = [dict(layer) for layer in minibatch.edge_features or [{}] * minibatch.num_layers()]
        for piece in pieces:
            features = nodes if piece.layer is None else edges[piece.layer]
            features[piece.key] = tensor_of(batch.features[piece.table])[piece.start : piece.stop]
        minibatch.set_node_features(nodes)
        minibatch.set_edge_features(edges)
        return minibatch if self._device is None else minibatch.to(self._device)
