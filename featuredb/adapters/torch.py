"""Streams and plans as PyTorch datasets, and inference over the whole graph. See docs/pytorch.md."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from .. import Batch, Database, InvalidInputError, Plan
from .._arrays import as_tensor
from ..loader.epochs import GatherEpochs, GivenFeed, PlanEpochs, StoreLike, StreamEpochs
from ..loader.order import Place
from ..loader.ranks import Leg
from ._embedding import Embedding
from ._inference import infer_layers
from ._layers import add_callable, labelled
from ._rows import tensor_of

__all__ = ["Embedding", "GatherDataset", "PlanDataset", "StreamDataset", "TensorBatch", "as_tensor", "infer"]

_MAX_WORKERS = 256
_MAX_LEGS_BYTES = 1 << 16
_START_COLUMNS = 3  # of `PlanDataset._starts`
_EPOCH, _POSITION, _LEGS_BYTES = range(_START_COLUMNS)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    return {key: change(item) for key, item in value.items()} if isinstance(value, dict) else change(value)


@dataclasses.dataclass(frozen=True, eq=False)
class TensorBatch(Batch):
    """A `Batch` whose ids, features and payload are tensors."""

    epoch: int
    position: int
    """How many batches come before it in this rank's epoch, or since that was resumed by other ranks."""
    _legs: tuple[Leg, ...] = dataclasses.field(default=(), repr=False)

    def _changed(self, change: Callable[[Any], Any]) -> TensorBatch:
        ids, features, payload = (_mapped(part, change) for part in (self.ids, self.features, self.payload))
        return dataclasses.replace(self, ids=ids, features=features, payload=payload)

    def to(self, device: Any, non_blocking: bool = False) -> TensorBatch:
        """The same batch, with all its tensors on that device."""
        return self._changed(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> TensorBatch:
        """What `DataLoader(pin_memory=True)` calls."""
        return self._changed(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


def _as_tensors(batch: Batch, index: int, place: Place) -> TensorBatch:
    ids, features, payload = (_mapped(part, tensor_of) for part in (batch.ids, batch.features, batch.payload))
    return TensorBatch(index, ids, features, payload, batch.is_padding, place.epoch, place.position, place.legs)


class StreamDataset(StreamEpochs, IterableDataset):
    """Fresh batches with their rows, as `TensorBatch`es. Each pass is the next epoch.

    `batches` gives this process's id arrays or `Request`s. It is an iterable, which each pass goes through again, or
    a function from an epoch's number to one, which lets the dataset read ahead into the next epoch. `table` and
    `options` are those of `db.stream`.

    Example:
        dataset = StreamDataset(db, sample_epoch, "x", memory="10%", disk="1x")
        for batch in dataset:
            step(batch.features)
    """

    def __init__(
        self,
        db: StoreLike,
        batches: Iterable[Any] | Callable[[int], Iterable[Any]],
        table: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(db, GivenFeed(batches), table, options)

    def __iter__(self) -> Iterator[TensorBatch]:
        if get_worker_info():
            raise InvalidInputError(
                "a StreamDataset reads ahead on its own threads, so its DataLoader needs num_workers=0; "
                "to sample in workers, give a DataLoader that does so as its batches"
            )
        return super().__iter__()

    def _finish(self, batch: Batch, note: Any, place: Place) -> TensorBatch:
        return _as_tensors(batch, place.position, place)


class GatherDataset(GatherEpochs, IterableDataset):
    """As `StreamDataset`, for `batches` that depend on the steps before them: it draws none ahead.

    `table` is a handle, whose cache it reads through. A payload may hold anything, and comes back as it is.

    Example:
        for batch in GatherDataset(db.table("x", cache="10%"), sample_epoch):
            step(batch.features)
    """

    def __iter__(self) -> Iterator[TensorBatch]:
        if get_worker_info():
            raise InvalidInputError("every worker would give all of a GatherDataset's batches; pass num_workers=0")
        return super().__iter__()

    def _finish(self, batch: Batch, note: Any, place: Place) -> TensorBatch:
        ids = tensor_of(batch.ids)
        features = tensor_of(batch.features)
        return TensorBatch(batch.index, ids, features, batch.payload, False, place.epoch, place.position, place.legs)


class PlanDataset(PlanEpochs, IterableDataset):
    """One rank's share of a plan's epochs, as `TensorBatch`es that share memory with the replay.

    Iterate over it, or over `DataLoader(dataset, batch_size=None, num_workers=n)`, whose workers each replay one
    contiguous part. Each pass is the next epoch. `options` are `shuffle`, `seed`, `rank`, `world_size`, `uneven`,
    `prefetch`, `threads`, `device` and `device_memory`, as for `plan.epoch`.

    Example:
        for batch in PlanDataset(plan, shuffle=True):
            step(batch.features)
    """

    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(plan, **options)
        # These lie in shared memory, so that the workers of one pass tell those of the next, and persistent ones hear.
        self._starts = torch.zeros((_MAX_WORKERS, _START_COLUMNS), dtype=torch.int64).share_memory_()
        """The epoch and position at which each worker's next pass begins, and how much of `_legs` counts."""
        self._legs = torch.zeros(_MAX_LEGS_BYTES, dtype=torch.uint8).share_memory_()
        """As JSON."""
        self._workers = torch.tensor(1).share_memory_()
        """How many the epoch is split over."""
        self._workers_began = torch.tensor(False).share_memory_()
        self._set_starts(self._place)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for tensor in (self._starts, self._legs, self._workers, self._workers_began):
            tensor.share_memory_()  # a plain copy is private until now

    def _set_start(self, workers: int | slice, place: Place) -> None:
        legs = json.dumps(place.legs).encode() if place.legs else b""
        if len(legs) > _MAX_LEGS_BYTES:
            raise InvalidInputError(f"this epoch has changed ranks too often; call set_epoch({place.epoch + 1})")
        self._legs[: len(legs)] = torch.tensor(list(legs))
        self._starts[workers] = torch.tensor([place.epoch, place.position, len(legs)])

    def _set_starts(self, place: Place, first_worker: int = 0) -> None:
        self._set_start(slice(first_worker, None), place)
        self._starts[first_worker:, _POSITION] += torch.arange(first_worker, _MAX_WORKERS)

    def _start_of(self, worker: int) -> Place:
        start = self._starts[worker].tolist()
        legs = json.loads(self._legs[: start[_LEGS_BYTES]].numpy().tobytes() or "[]")
        return Place(start[_EPOCH], start[_POSITION], tuple(Leg.checked(*leg) for leg in legs))

    def _move_to(self, place: Place) -> None:
        super()._move_to(place)
        self._set_starts(place)
        self._workers_began.fill_(False)

    def _now(self) -> Place:
        """Once workers have begun a pass, it is the start of the next."""
        if self._workers_began and not get_worker_info():
            self._place = Place(int(self._starts[0, _EPOCH]), 0)
            self._pass = self._restored = None
        return self._place

    def __iter__(self) -> Iterator[TensorBatch]:
        info = get_worker_info()
        worker = info.id if info else 0
        workers = info.num_workers if info else 1
        if workers > _MAX_WORKERS:
            raise InvalidInputError(f"an epoch can be split over at most {_MAX_WORKERS} workers")
        if info and self._device is not None and torch.device(self._device).type != "cpu":
            raise InvalidInputError(
                f"device={self._device!r} cannot be used in a DataLoader's workers: pass num_workers=0, "
                "since native threads already read ahead, or move the batches in the training loop"
            )
        start = self._start_of(worker)
        if worker < start.position < self._share.after(start.legs).length and self._workers != workers:
            raise InvalidInputError(
                f"the position was saved in an epoch split over {int(self._workers)} workers, but there are {workers} "
                "now; finish that epoch with as many (0 counts as 1)"
            )
        self._place = self._now()
        self._workers.fill_(workers)
        self._workers_began.fill_(info is not None)
        if info is None:
            return super().__iter__()
        self._set_start(worker, Place(start.epoch + 1, worker))
        if worker == 0:
            self._set_starts(Place(start.epoch + 1, 0), workers)
        self._place = start
        return self._part(start, workers)

    def _rest(self, place: Place, workers: int = 1) -> Any:
        if not get_worker_info():
            self._set_starts(Place(place.epoch + 1, 0))
        return super()._rest(place, workers)

    def _part(self, start: Place, workers: int) -> Iterator[TensorBatch]:
        self._share.check_world()
        for batch, _ in self._rest(start, workers):
            place = self._place
            self._place = place._replace(position=place.position + workers)
            yield self._finish(batch, None, place)

    def _finish(self, batch: Batch, note: Any, place: Place) -> TensorBatch:
        return _as_tensors(batch, batch.index, place)

    def state_dict(self, after: TensorBatch | None = None) -> dict[str, Any]:
        """The epoch and the position in it, in types that JSON takes.

        A plain DataLoader's workers run ahead of the training loop, so under them pass the last batch it has used.
        """
        if after is None and self._workers_began and not get_worker_info():
            raise InvalidInputError(
                "only the training loop knows how far a DataLoader's workers have been read: "
                "call state_dict(after=batch), or between epochs call set_epoch first"
            )
        place = self._place if after is None else Place(after.epoch, after.position + 1, after._legs)
        return self._state_at(place) | {"workers": int(self._workers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        place = self._saved_place(state)
        info = get_worker_info()  # torchdata's StatefulDataLoader hands each worker the state that it took from it
        if info and self._is_redivided(state):
            raise InvalidInputError(
                "a worker's own state does not say how far the others were, so other ranks cannot take it up; "
                "save dataset.state_dict(after=batch), and load it into the dataset"
            )
        self._workers.fill_(state.get("workers", 1))
        if info:
            self._set_start(info.id, place)
        else:
            super().load_state_dict(state)


def infer(
    layers: Sequence[Any], db: Database | str | os.PathLike[str], out: str | dict[str, str], **options: Any
) -> Any:
    """As `featuredb.adapters.pyg.infer`, for `layers`, a list of callables, without PyG.

    Each takes `x` alone, or `(x, edge_index)` for some nodes and all their neighbours, the former first. If it names
    them, it also gets `batch_size`, the number of the former; `n_id`, every row's node; `edge_weight`; and
    `edge_attr`. On a bipartite graph, `x` and `n_id` are pairs: the neighbours', and then the former's.

    `db`, `out`, `options` and the errors are as there.

    Example:
        layers = [lambda x, edges: x.index_add(0, edges[1], x[edges[0]]), torch.relu]
        featuredb.adapters.torch.infer(layers, db, out="sums", message_edges="all")
    """
    if not labelled(layers):
        raise InvalidInputError(f"layers must be a list of callables, not {layers!r:.60}")
    return infer_layers(labelled(layers), add_callable, db, out, **options)
