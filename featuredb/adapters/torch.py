"""Streams and plans as PyTorch datasets, and inference over the whole graph. See docs/pytorch.md."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from .. import Batch, Database, InvalidInputError, Plan, Table
from .._arrays import as_tensor, whole_number
from .._sizes import Size
from ..plan import order
from ._epochs import Epochs, GivenFeed, Place, Source, ranks, snapshot_of
from ._inference import device_of, infer_steps
from ._layers import label_of, prepared, step_of
from ._rows import tensor_of

__all__ = ["PlanDataset", "StreamDataset", "TensorBatch", "as_tensor", "infer"]

_MAX_WORKERS = 256
_NOWHERE = -1


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return {key: change(item) for key, item in value.items()} if isinstance(value, dict) else change(value)


def _is_host(device: Any) -> bool:
    return device is None or torch.device(device).type == "cpu"


def _count(value: Any, what: str, minimum: int = 0) -> int:
    """A whole number that fits a cell of `_Progress`."""
    if (number := whole_number(value, what, minimum)) >= 2**63:
        raise InvalidInputError(f"{what} must be below 2^63, not {value!r}")
    return number


@dataclasses.dataclass(frozen=True, eq=False)
class TensorBatch(Batch):
    """A `Batch` whose ids, features and payload are tensors."""

    epoch: int
    position: int
    """How many batches come before it in this rank's epoch."""

    def _changed(self, change: Callable[[Any], Any]) -> TensorBatch:
        ids, features, payload = (_each(part, change) for part in (self.ids, self.features, self.payload))
        return dataclasses.replace(self, ids=ids, features=features, payload=payload)

    def to(self, device: Any, non_blocking: bool = False) -> TensorBatch:
        """The same batch, with all its tensors on that device."""
        return self._changed(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> TensorBatch:
        """What `DataLoader(pin_memory=True)` calls."""
        return self._changed(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


def _as_tensors(batch: Batch, index: int, epoch: int, position: int) -> TensorBatch:
    ids, features, payload = (_each(part, tensor_of) for part in (batch.ids, batch.features, batch.payload))
    return TensorBatch(index, ids, features, payload, batch.is_padding, epoch, position)


def _with_no_note(batch: Any) -> tuple[Any, None]:
    return batch, None


class StreamDataset(Epochs, IterableDataset):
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
        db: Source,
        batches: Iterable[Any] | Callable[[int], Iterable[Any]],
        table: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(snapshot_of(db), GivenFeed(batches, _with_no_note), table, options)

    def __iter__(self) -> Iterator[TensorBatch]:
        if get_worker_info():
            raise InvalidInputError(
                "a StreamDataset reads ahead on its own threads, so its DataLoader needs num_workers=0; "
                "to sample in workers, give a DataLoader that does so as its batches"
            )
        return super().__iter__()

    def _finish(self, batch: Batch, note: Any, place: Place) -> TensorBatch:
        return _as_tensors(batch, place.position, *place)


class _Progress:
    """The epoch and the place in it. It lies in shared memory, so that persistent workers see it change."""

    def __init__(self) -> None:
        self._cells = torch.tensor([0, 0, 1, *[_NOWHERE] * _MAX_WORKERS]).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._cells = state["_cells"].share_memory_()  # a plain copy is private until now

    @property
    def epoch(self) -> int:
        return int(self._cells[0])

    @property
    def workers_began(self) -> bool:
        return bool(self._cells[1])

    @property
    def workers(self) -> int:
        """How many the epoch is split over."""
        return int(self._cells[2])

    def reset(self, epoch: int) -> None:
        self._cells[0], self._cells[1], self._cells[3:] = epoch, 0, _NOWHERE

    def resume(self, epoch: int, workers: int, positions: dict[int, int]) -> None:
        """Leaves each of these workers the position of its first batch."""
        self._cells[0], self._cells[2] = epoch, workers
        for worker, position in positions.items():
            self._cells[3 + worker] = position

    def pending(self, worker: int) -> int | None:
        position = int(self._cells[3 + worker])
        return None if position == _NOWHERE else position

    def begin(self, worker: int, workers: int, is_worker: bool) -> int:
        """The position of this worker's first batch. A restored one serves one pass only."""
        position = self.pending(worker)
        if self.workers != workers and bool((self._cells[3:] != _NOWHERE).any()):
            raise InvalidInputError(
                f"the position was saved in an epoch split over {self.workers} workers, but there are {workers} now; "
                "finish that epoch with as many (0 counts as 1)"
            )
        self._cells[1], self._cells[2], self._cells[3 + worker] = is_worker, workers, _NOWHERE
        return worker if position is None else position


class PlanDataset(IterableDataset):
    """One rank's share of a plan's epochs, as `TensorBatch`es that share memory with the replay.

    Iterate over it, or over `DataLoader(dataset, batch_size=None, num_workers=n)`, whose workers each replay one
    contiguous part. The options are those of `plan.epoch`; `rank` and `world_size` default to torch.distributed's.

    Example:
        for batch in PlanDataset(plan, shuffle=True):
            step(batch.features)
    """

    def __init__(
        self,
        plan: Plan,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: str = "pad",
        prefetch: int = 4,
        device: Any = None,
        device_memory: int | str = 0,
    ) -> None:
        if not isinstance(plan, Plan):
            raise InvalidInputError(f"expected a plan from db.plan(name), not {plan!r:.60}")
        rank, world_size = ranks(rank, world_size)
        self._rank, self._world_size = _count(rank, "rank"), _count(world_size, "world_size", 1)
        self._plan, self._uneven = plan, uneven
        self._length = len(order.share(np.arange(len(plan)), rank, world_size, uneven, 0)[0])
        self._order = {"shuffle": bool(shuffle), "seed": whole_number(seed, "seed", None)}
        self._reading = {"prefetch": prefetch, "device": device, "device_memory": device_memory}
        self._progress, self._position, self._workers = _Progress(), 0, 1

    def __repr__(self) -> str:
        return f"<PlanDataset of {len(self):,} batches, at epoch {self.epoch}>"

    def __len__(self) -> int:
        return self._length

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position restored for this same epoch is kept."""
        if _count(epoch, "the epoch's number") != self.epoch or self._progress.pending(0) is None:
            self._progress.reset(epoch)
            self._position = 0

    def __iter__(self) -> Iterator[TensorBatch]:
        info = get_worker_info()
        worker, self._workers = (info.id, info.num_workers) if info else (0, 1)
        if self._workers > _MAX_WORKERS:
            raise InvalidInputError(f"an epoch can be split over at most {_MAX_WORKERS} workers")
        if info and not _is_host(self._reading["device"]):
            raise InvalidInputError(
                f"device={self._reading['device']!r} cannot be used in a DataLoader's workers: pass num_workers=0, "
                "since native threads already read ahead, or move the batches in the training loop"
            )
        self._position = self._progress.begin(worker, self._workers, is_worker=info is not None)
        return self._batches(self.epoch, range(self._position, self._length, self._workers))

    def _batches(self, epoch: int, positions: range) -> Iterator[TensorBatch]:
        """A DataLoader asks its workers in turn, so position p is batch `p // workers` of part `p % workers`."""
        if not positions:
            return
        workers = positions.step
        done, part = divmod(positions.start, workers)
        if self._world_size == 1:  # as ranks of their own, the workers share one hot cache
            share = {"rank": part, "world_size": workers, "uneven": "keep", "start": done}
        else:
            each, extra = divmod(self._length, workers)
            start = part * each + min(part, extra) + done
            share = {"rank": self._rank, "world_size": self._world_size, "uneven": self._uneven, "start": start}
        options: dict[str, Any] = {**share, **self._order, **self._reading}
        with self._plan.epoch(epoch, **options) as batches:
            for position, batch in zip(positions, batches, strict=False):
                self._position = position + workers
                yield _as_tensors(batch, batch.index, epoch, position)

    def _settings(self) -> dict[str, Any]:
        """All that a position depends on."""
        window = self._plan.window if self._order["shuffle"] else None
        share = {"world_size": self._world_size, "uneven": self._uneven}
        return {"batches": len(self._plan), "window": window, **share, **self._order}

    def state_dict(self, after: TensorBatch | None = None) -> dict[str, Any]:
        """The epoch and the position in it, in types that JSON takes.

        A plain DataLoader's workers run ahead of the training loop, so under them pass the last batch it has used.
        """
        if after is not None:
            epoch, position, workers = after.epoch, after.position + 1, self._progress.workers
        elif get_worker_info() is None and self._progress.workers_began:
            raise InvalidInputError(
                "only the training loop knows how far a DataLoader's workers have been read: "
                "call state_dict(after=batch), or between epochs call set_epoch first"
            )
        else:
            epoch, position, workers = self.epoch, self._position, self._workers
        return {"epoch": epoch, "position": position, "workers": workers, "settings": self._settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken. One rank's state serves every rank."""
        if not isinstance(state, dict) or not {"epoch", "position", "workers", "settings"} <= state.keys():
            raise InvalidInputError(f"{state!r:.60} did not come from state_dict")
        epoch, position = _count(state["epoch"], "the saved epoch"), _count(state["position"], "the saved position")
        workers, info = _count(state["workers"], "the saved number of workers", 1), get_worker_info()
        for key, value in self._settings().items() if position else ():
            if (saved := state["settings"].get(key)) != value:
                raise InvalidInputError(f"the position was saved with {key}={saved!r}, but now {key}={value!r}")
        self._position, self._workers = position, workers
        if info:  # torchdata's StatefulDataLoader hands each worker the state that it took from it
            self._progress.resume(epoch, workers, {info.id: position})
            return
        self._progress.reset(epoch)
        if position:
            self._progress.resume(epoch, workers, {worker: position + worker for worker in range(workers)})


def infer(
    layers: Sequence[Callable[..., torch.Tensor]],
    db: Database | str | os.PathLike[str],
    out: str,
    *,
    table: str = "x",
    graph: str = "graph",
    weight: str | None = "auto",
    memory: Size = "10%",
    device: Any = None,
    replace: bool = False,
    progress: bool | None = None,
) -> Table:
    """As `featuredb.adapters.pyg.infer`, for `layers`, a list of callables, without PyG.

    Each takes `x` alone, or `(x, edge_index)` for some nodes and all their neighbours, the former first. If it names
    them, it also gets `batch_size`, the number of the former; `n_id`, every row's node; and `edge_weight`.

    `db`, `out`, `table`, `graph`, `weight`, `memory`, `device`, `replace`, `progress` and the errors are as there.

    Example:
        layers = [lambda x, edges: x.index_add(0, edges[1], x[edges[0]]), torch.relu]
        featuredb.adapters.torch.infer(layers, db, out="sums")
    """
    if not isinstance(layers, list | tuple | torch.nn.ModuleList) or not len(layers):
        raise InvalidInputError(f"layers must be a list of callables, not {layers!r:.60}")
    place = device_of(device, layers)
    copies = [prepared(layer, label_of(layer, number), place) for number, layer in enumerate(layers, 1)]
    steps = [step_of(layer, label_of(layer, number)) for number, layer in enumerate(copies, 1)]
    return infer_steps(steps, copies, db, out, table, graph, weight, memory, place, replace, progress)
