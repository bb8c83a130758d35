"""Where batches come from: sampled anew for each epoch, or replayed from a plan. featuredb's datasets read the rows."""

from __future__ import annotations

import atexit
import hashlib
import queue
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import featuredb as fdb
from featuredb.adapters.torch import GatherDataset, PlanDataset, StreamDataset, TensorBatch

from .config import Config
from .features import on_device, to_tensor
from .hops import with_stand_ins
from .ranks import Ranks
from .samplers import Block, Sampler
from .tasks import SPLITS, Task

_BATCHES_AHEAD = 2
# The settings that decide a plan's batches and layout.
_PLAN_SETTINGS = (
    *("task", "sampler_name", "layers", "samples", "fanout", "negatives", "batch_size", "batching", "seed"),
    *("clusters", "presample_epochs", "memory", "disk", "window"),
)


class Minibatch(NamedTuple):
    number: int  # with the epoch, this seeds dropout, so that a batch's gradient is the same on any rank
    n_id: np.ndarray
    x: Tensor
    blocks: list[Block]
    target: Tensor

    @classmethod
    def of(cls, batch: TensorBatch) -> Minibatch:
        """A plan numbers its batches itself."""
        payload = batch.payload
        blocks = payload["blocks"] if "blocks" in payload else _blocks(payload)
        number = int(payload.get("number", batch.index))
        target = torch.as_tensor(payload["target"])
        return cls(number, batch.ids.numpy(), to_tensor(batch.features), blocks, target)

    def to(self, device: torch.device) -> Minibatch:
        if device.type == "cpu":
            return self
        x = on_device(self.x, device)
        target = on_device(self.target, device)
        return self._replace(x=x, blocks=[block.to(device) for block in self.blocks], target=target)


def _as_arrays(request: fdb.Request, *kept: str) -> fdb.Request:
    """With the blocks as arrays that a stream or a plan can hold, and the rest of the payload that is `kept`."""
    assert request.payload
    blocks = request.payload["blocks"]
    arrays = {
        "sizes": np.array([(block.num_dst, len(block.degree), len(block.src)) for block in blocks]),
        "edges": np.concatenate([np.stack([block.src, block.dst]) for block in blocks], axis=1).astype(np.int32),
        "importance": np.concatenate([block.importance for block in blocks]),
        "degree": blocks[0].degree,
    }
    return fdb.Request(request.ids, {key: request.payload[key] for key in kept} | arrays)


def _blocks(arrays: dict[str, Tensor]) -> list[Block]:
    num_dst, num_src, num_edges = arrays["sizes"].T.tolist()
    edges = arrays["edges"].long().split(num_edges, dim=1)
    importance = arrays["importance"].split(num_edges)
    return [
        Block(src, dst, layer_importance, arrays["degree"][:nodes], parents)
        for (src, dst), layer_importance, nodes, parents in zip(edges, importance, num_src, num_dst, strict=True)
    ]


def gathered(x: fdb.Table, requests: Iterable[fdb.Request]) -> Iterator[Minibatch]:
    return map(Minibatch.of, GatherDataset(x, requests))


class Draws:
    """A split's batches. Each depends on the seed, the epoch and its number, and not on who draws it."""

    def __init__(self, task: Task, sampler: Sampler, config: Config, split: str = "train") -> None:
        self.task = task
        self.sampler = sampler
        self.config = config
        self._split = split
        key = config.seed, SPLITS.index(split)
        self._random_key = key
        # An epoch is both counted and drawn, and growing its batches reads the graph.
        self._keys = lru_cache(2)(lambda epoch: task.batches(split, np.random.default_rng((*key, epoch, 0))))

    def numbers(self, epoch: int, first: int = 0, step: int = 1) -> range:
        return range(first, len(self._keys(epoch)), step)

    def requests(self, epoch: int, first: int = 0, step: int = 1) -> Iterator[fdb.Request]:
        """Every `step`th batch, from the `first` on."""
        for number in self.numbers(epoch, first, step):
            rng = np.random.default_rng((*self._random_key, epoch, number + 1))
            graph, seeds, target = self.task.examples(self._split, self._keys(epoch)[number], rng)
            if self.config.last_hop and self._split == "train":
                sample = with_stand_ins(self.sampler.sample(graph, seeds, self.config.layers - 1, rng), graph)
            else:
                sample = self.sampler.sample(graph, seeds, self.config.layers, rng)
            yield fdb.Request(sample.n_id, {"number": number, "target": target, "blocks": sample.blocks})

    def ahead(self, requests: Iterator[fdb.Request]) -> Generator[fdb.Request]:
        """Makes them on another thread. A learned sampler needs the step's weights, and a caller's may use torch's
        random numbers, so those keep to this one."""
        if self.sampler.learned or type(self.sampler).__module__ != Sampler.__module__:
            yield from requests
        else:
            yield from _made_ahead(requests)


def _made_ahead(requests: Iterator[fdb.Request]) -> Generator[fdb.Request]:
    """It uses no `concurrent.futures`, where Ctrl-C can leave a lock held."""
    turns: queue.SimpleQueue[None] = queue.SimpleQueue()
    made: queue.SimpleQueue[fdb.Request | BaseException | None] = queue.SimpleQueue()
    is_wanted = True

    def make() -> None:
        try:
            while is_wanted:
                made.put(next(requests, None))
                turns.get()
        except BaseException as error:
            made.put(error)

    def stop() -> None:
        nonlocal is_wanted
        is_wanted = False
        turns.put(None)
        if thread.is_alive() and thread is not threading.current_thread():  # the collector may run this there
            thread.join()

    thread = threading.Thread(target=make, name="gnn-sample", daemon=True)
    try:
        atexit.register(stop)
        for _ in range(_BATCHES_AHEAD - 1):
            turns.put(None)
        thread.start()
        for request in iter(made.get, None):
            if isinstance(request, BaseException):
                raise request
            turns.put(None)
            yield request
    finally:
        stop()
        atexit.unregister(stop)


def _device_options(config: Config, ranks: Ranks) -> dict[str, Any]:
    if ranks.device.type == "cpu" and config.device_memory is None:
        return {}
    return {"device": ranks.device, "device_memory": config.device_memory or 0}


class OnlineFeed:
    """Samples every epoch anew, and the ranks take its batches in turn. Their rows come through one stream; or from
    `x`, if the sampler is learned, or has a `sample` whose result might not survive the trip through a payload."""

    plan_name = None

    def __init__(self, db: fdb.Database, x: fdb.Table, draws: Draws, ranks: Ranks) -> None:
        config = draws.config
        sampler = draws.sampler
        self._draws = draws
        self._ranks = ranks
        self._taken_before: dict[int, int] = {}
        """By epoch, how many of its batches an earlier run took."""

        def requests(epoch: int) -> Iterator[fdb.Request]:
            first = self._taken_before.get(epoch, 0) + ranks.rank
            return draws.requests(epoch, first, ranks.size) if epoch < config.epochs else iter(())

        def streamed(epoch: int) -> Iterator[fdb.Request]:
            return draws.ahead(_as_arrays(request, "number", "target") for request in requests(epoch))

        self.dataset: GatherDataset | StreamDataset
        if sampler.learned or type(sampler).sample is not Sampler.sample:
            self.dataset = GatherDataset(x, requests)
        else:
            options = {"memory": config.memory, "disk": config.disk, **_device_options(config, ranks)}
            self.dataset = StreamDataset(db, streamed, "x", **options)

    @property
    def method(self) -> str | None:
        """How it read, as `explain` names that; None if it has read nothing."""
        return self.dataset.explain()["method"] if self.dataset.stats.rows else None

    def epoch(self, number: int) -> tuple[int, Generator[Minibatch]]:
        """How many of its remaining batches fall to this rank, and those batches."""
        self.dataset.set_epoch(number)
        first = self._taken_before.get(number, 0) + self._ranks.rank
        count = len(self._draws.numbers(number, first, self._ranks.size))
        return count, (Minibatch.of(batch) for batch in islice(self.dataset, count))

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's serves all, since it has a batch at every step."""
        state = self.dataset.state_dict()
        taken = self._taken_before.get(state["epoch"], 0) + state["position"] * self._ranks.size
        return {"epoch": state["epoch"], "taken": taken, "checksum": self._draws.task.checksum}

    def resume(self, number: int, state: dict[str, Any] | None) -> None:
        """Other training edges or labels make other batches, of which none has been taken."""
        if state and state["epoch"] == number and state["checksum"] == self._draws.task.checksum:
            self._taken_before[number] = state["taken"]

    def close(self) -> None:
        self.dataset.close()


class PlanFeed:
    """Samples `presample_epochs` epochs into a plan, with the subgraphs and targets as payloads, and replays them.

    The plan's name is a digest of all that decides its batches, so only an equivalent run finds it again. One with a
    `salt` is temporary.
    """

    method = "plan"

    def __init__(self, db: fdb.Database, draws: Draws, ranks: Ranks, progress: bool | None, salt: str = "") -> None:
        config = draws.config
        memory = "10%" if config.memory is None else config.memory
        disk = "3x" if config.disk is None else config.disk
        config = replace(config, memory=memory, disk=disk)
        self._config = config
        host = ranks.host if config.plan_per_host else 0
        hosts = ranks.hosts if config.plan_per_host else 1
        rank = ranks.local_rank if hosts > 1 else ranks.rank
        size = ranks.local_size if hosts > 1 else ranks.size
        self._ranks = ranks
        self._host = host
        self._hosts = hosts
        self._db = db
        self._is_temporary = bool(salt)
        settings = [getattr(config, name) for name in _PLAN_SETTINGS]
        digest = hashlib.sha256(repr([*settings, draws.task.checksum, host, hosts, salt]).encode()).hexdigest()
        self.plan_name = f"gnn-{digest[:10]}"

        epochs = range(config.presample_epochs)
        if not all(ranks.gather(any(draws.numbers(epoch, host, hosts) for epoch in epochs))):
            raise fdb.InvalidInputError(f"there are fewer batches than the {hosts} hosts; lower batch_size")
        drawn = chain.from_iterable(draws.requests(epoch, host, hosts) for epoch in epochs)
        requests = (_as_arrays(request, "target") for request in drawn)

        # Hosts may or may not share a store. So each plan's first reader builds it, then any host that still lacks it.
        for my_turn in (rank == 0, ranks.local_rank == 0):
            if my_turn:  # the handle keeps gc from a temporary plan
                self._built = self._ensured(requests, progress)
            ranks.gather(None)
        share = {"rank": rank, "world_size": size, "uneven": "keep", **_device_options(config, ranks)}
        self.dataset = PlanDataset(db.plan(self.plan_name), shuffle=True, seed=config.seed, **share)

    def _ensured(self, requests: Iterator[Any], progress: bool | None) -> fdb.Plan:
        """Replaces only a plan that nobody can replay, since another run may be training from it."""
        db = self._db
        name = self.plan_name
        config = self._config

        def is_usable() -> bool:
            plans = db.info()["plans"]
            return name in plans and not plans[name]["outdated_by"]

        if not is_usable():
            options: dict[str, Any] = {"memory": config.memory, "disk": config.disk, "window": config.window}
            options |= {"replace": name in db.plans(), "temporary": self._is_temporary, "progress": progress}
            try:
                return db.create_plan(name, requests, "x", depends_on=["graph"], **options)
            except fdb.InvalidInputError:
                if not is_usable():  # otherwise another run has built the same plan meanwhile
                    raise
        return db.refresh_plan(name, progress=progress) if db.info()["plans"][name]["stale"] else db.plan(name)

    def epoch(self, number: int) -> tuple[int, Generator[Minibatch]]:
        """A shuffled pass over the plan lasts `presample_epochs`."""
        dataset = self.dataset
        parts = self._config.presample_epochs
        passes, part = divmod(number, parts)
        if dataset.epoch == passes:
            self._go_on(dataset.state_dict())
        else:
            dataset.set_epoch(passes)
        for_later = len(dataset) - len(dataset) * (part + 1) // parts
        count = max(dataset.remaining - for_later, 0)
        return count, (Minibatch.of(batch) for batch in islice(dataset, count))

    def _go_on(self, state: dict[str, Any]) -> None:
        """Within the same pass, even if that is at its end."""
        self.dataset.load_state_dict(state | {"is_finished": False})

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this. Their epochs differ in length, so each one's position is kept."""
        local = self.dataset.state_dict()
        by_host: dict[int, dict[str, Any]] = {}
        for host, state in self._ranks.gather((self._host, local)):
            of_host = by_host.setdefault(host, state | {"position": []})
            of_host["position"].append(state["position"])
        return {"epoch": local["epoch"], "hosts": [by_host[host] for host in sorted(by_host)]}

    def resume(self, number: int, state: dict[str, Any] | None) -> None:
        """A run's place means nothing in a plan of other batches, which is no reason to lose its weights."""
        passes, part = divmod(number, self._config.presample_epochs)
        if state and state["epoch"] == passes:
            if len(state["hosts"]) == self._hosts:
                with suppress(fdb.InvalidInputError):
                    return self._go_on(state["hosts"][self._host])
            warning = "the plan is not the saved run's, so some batches of this pass may come twice, or not at all"
            warnings.warn(warning, stacklevel=3)
        self.dataset.set_epoch(passes)
        self._go_on(self.dataset.state_dict() | {"position": len(self.dataset) * part // self._config.presample_epochs})

    def close(self) -> None:
        self.dataset.close()
        if self._is_temporary and self._ranks.local_rank == 0:
            with suppress(fdb.NotFoundError):  # a host that shares the store came first
                self._db.drop_plan(self.plan_name)


AnyFeed = OnlineFeed | PlanFeed
