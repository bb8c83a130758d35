"""Where batches come from: sampled anew and streamed, sampled and gathered one by one, or replayed from a plan."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

import featuredb as fdb
from featuredb.adapters.torch import StreamDataset

from .config import Config
from .features import to_tensor
from .ranks import Ranks
from .samplers import BiDiffusionSampler, Block, NoSampler, Sample, Sampler
from .tasks import SPLITS, Task

_BATCHES_AHEAD = 2
# The settings that decide a plan's batches and layout.
_PLAN_SETTINGS = (
    *("task", "sampler_name", "layers", "samples", "fanout", "negatives", "batch_size", "batching", "seed"),
    "clusters",
    *("presample_epochs", "memory", "disk", "window"),
)


@dataclass(frozen=True)
class Minibatch:
    index: int  # with the epoch, this seeds dropout, so that a batch's gradient is the same on any rank
    n_id: np.ndarray
    x: Tensor
    blocks: list[Block]
    target: Tensor

    @classmethod
    def gather(cls, x: fdb.Table, index: int, sample: Sample, target: np.ndarray) -> Minibatch:
        return cls(index, sample.n_id, to_tensor(x.gather(sample.n_id)), sample.blocks, torch.from_numpy(target))

    def to(self, device: torch.device) -> Minibatch:
        if device.type == "cpu":
            return self
        blocks = [block.to(device) for block in self.blocks]
        return Minibatch(
            self.index,
            self.n_id,
            self.x.to(device, non_blocking=True),
            blocks,
            self.target.to(device, non_blocking=True),
        )


def _keys(task: Task, config: Config, split: str, epoch: int) -> list[Any]:
    return task.batches(split, np.random.default_rng((config.seed, SPLITS.index(split), epoch, 0)))


def draw(
    task: Task,
    sampler: Sampler,
    config: Config,
    split: str,
    epoch: int,
    share: int = 0,
    shares: int = 1,
    keys_of: Any = _keys,
) -> tuple[int, Iterator[tuple[int, Sample, np.ndarray]]]:
    """How many batches of an epoch fall to one of `shares`, and each one's index, sample and target.

    A batch depends on the seed, the epoch and its index, and not on who draws it.
    """
    stream = (config.seed, SPLITS.index(split), epoch)
    keys = list(enumerate(keys_of(task, config, split, epoch)))[share::shares]

    def batches() -> Iterator[tuple[int, Sample, np.ndarray]]:
        for index, key in keys:
            rng = np.random.default_rng((*stream, index + 1))
            examples = task.examples(split, key, rng)
            yield index, sampler.sample(examples.graph, examples.seeds, config.layers, rng), examples.target

    return len(keys), batches()


def _ahead(items: Iterator[Any], sampler: Sampler) -> Generator[Any]:
    """Makes the items on another thread. A learned sampler needs the step's weights, and a caller's may use torch's
    random numbers, so those keep to this one."""
    if sampler.learned or type(sampler).__module__ != Sampler.__module__:
        yield from items
        return
    pool = ThreadPoolExecutor(1, "gnn-sample")
    try:
        coming = deque(pool.submit(next, items, None) for _ in range(_BATCHES_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


class Feeder(Protocol):
    @property
    def plan_name(self) -> str | None: ...

    @property
    def stats(self) -> Any: ...

    def epoch(self, number: int) -> tuple[int, Generator[Minibatch]]:
        """How many batches fall to this rank, and those batches."""


def _device_options(config: Config, ranks: Ranks) -> dict[str, Any]:
    if ranks.device.type == "cpu" and config.device_memory is None:
        return {}
    return {"device": ranks.device, "device_memory": config.device_memory or 0}


class StreamFeed:
    """Samples every epoch anew, ahead of training, and reads all their rows through one stream."""

    plan_name = None

    def __init__(self, db: fdb.Database, task: Task, sampler: Sampler, config: Config, ranks: Ranks) -> None:
        keys_of = lru_cache(2)(_keys)  # an epoch is both counted and drawn, and growing its batches reads the graph

        def drawn(number: int) -> tuple[int, Iterator[tuple[int, Sample, np.ndarray]]]:
            return draw(task, sampler, config, "train", number, ranks.rank, ranks.size, keys_of)

        def requests(number: int) -> Iterator[fdb.Request]:
            for index, sample, target in drawn(number)[1] if number < config.epochs else ():
                yield fdb.Request(sample.n_id, {"index": np.array([index]), **_payload(sample, target)})

        self._drawn, self._layers = drawn, config.layers
        options = {"memory": config.memory, "disk": config.disk, **_device_options(config, ranks)}
        self._dataset = StreamDataset(db, lambda number: _ahead(requests(number), sampler), "x", **options)

    @property
    def stats(self) -> Any:
        return self._dataset.stats

    def epoch(self, number: int) -> tuple[int, Generator[Minibatch]]:
        self._dataset.set_epoch(number)
        batches = (_unpacked(int(batch.payload["index"]), batch, self._layers) for batch in self._dataset)
        return self._drawn(number)[0], batches

    def close(self) -> None:
        self._dataset.close()


class GatherFeed:
    """Samples a batch, then gathers its rows: for evaluation, and for a learned sampler."""

    plan_name = None

    def __init__(self, x: fdb.Table, task: Task, sampler: Sampler, config: Config, ranks: Ranks, split: str) -> None:
        self._x, self._task, self._sampler, self._config = x, task, sampler, config
        self._ranks, self._split = ranks, split

    @property
    def stats(self) -> Any:
        return self._x.stats

    def epoch(self, number: int) -> tuple[int, Generator[Minibatch]]:
        ranks = self._ranks
        count, drawn = draw(self._task, self._sampler, self._config, self._split, number, ranks.rank, ranks.size)
        return count, _ahead((Minibatch.gather(self._x, *batch) for batch in drawn), self._sampler)


def evaluation_sampler(config: Config) -> Sampler:
    """Takes every neighbour, until that would add more than `eval_samples` nodes to a layer."""
    return NoSampler() if config.sampler_name == "none" else BiDiffusionSampler(config.eval_samples)


class PlanFeed:
    """Samples `presample_epochs` epochs into a plan, with the subgraphs and targets as payloads, and replays them.

    The plan's name is a digest of all that decides its batches, so only an equivalent run finds it again.
    """

    def __init__(
        self,
        db: fdb.Database,
        task: Task,
        sampler: Sampler,
        config: Config,
        ranks: Ranks,
        progress: bool | None,
        salt: str = "",
    ) -> None:
        memory, disk = "10%" if config.memory is None else config.memory, "3x" if config.disk is None else config.disk
        self._config = config = replace(config, memory=memory, disk=disk)
        self._device_options = _device_options(config, ranks)
        share, shares = (ranks.host, ranks.hosts) if config.plan_per_host else (0, 1)
        self._rank, self._size = (ranks.local_rank, ranks.local_size) if shares > 1 else (ranks.rank, ranks.size)
        settings = [getattr(config, name) for name in _PLAN_SETTINGS]
        digest = hashlib.sha256(repr([*settings, task.checksum, share, shares, salt]).encode()).hexdigest()
        self.plan_name = f"gnn-{digest[:10]}"

        epochs = [draw(task, sampler, config, "train", n, share, shares) for n in range(config.presample_epochs)]
        if not min(ranks.gather(sum(count for count, _ in epochs))):
            raise fdb.InvalidInputError(f"there are fewer batches than the {shares} hosts; lower batch_size")
        requests = (fdb.Request(sample.n_id, _payload(sample, y)) for _, drawn in epochs for _, sample, y in drawn)

        # Hosts may or may not share a store. So each plan's first reader builds it, then any host that still lacks it.
        for my_turn in (self._rank == 0, ranks.local_rank == 0):
            if my_turn:  # the handle keeps gc from a temporary plan
                self._plan = _ensure_plan(db, self.plan_name, requests, config, bool(salt), progress)
            ranks.gather(None)
        self._plan = db.plan(self.plan_name)

    @property
    def stats(self) -> Any:
        return self._plan.stats

    def epoch(self, number: int) -> tuple[int, Generator[Minibatch]]:
        """A shuffled pass over the plan lasts `presample_epochs`."""
        config = self._config
        passes, part = divmod(number, config.presample_epochs)

        def replay(start: int) -> Any:
            return self._plan.epoch(
                passes,
                shuffle=True,
                seed=config.seed,
                rank=self._rank,
                world_size=self._size,
                uneven="keep",
                start=start,
                **self._device_options,
            )

        with closing(replay(0)) as whole:
            start, stop = (len(whole) * n // config.presample_epochs for n in (part, part + 1))

        def batches() -> Generator[Minibatch]:
            with closing(replay(start)) as stored:
                for batch in islice(stored, stop - start):
                    yield _unpacked(batch.index, batch, config.layers)

        return stop - start, batches()


def _ensure_plan(
    db: fdb.Database, name: str, requests: Iterator[fdb.Request], config: Config, temporary: bool, progress: bool | None
) -> fdb.Plan:
    """Replaces only a plan that nobody can replay, since another run may be training from it."""

    def is_usable() -> bool:
        return name in (plans := db.info()["plans"]) and not plans[name]["outdated_by"]

    if not is_usable():
        options: dict[str, Any] = {"memory": config.memory, "disk": config.disk, "window": config.window}
        try:
            return db.create_plan(
                name,
                requests,
                "x",
                replace=name in db.plans(),
                temporary=temporary,
                depends_on=["graph"],
                progress=progress,
                **options,
            )
        except fdb.InvalidInputError:
            if not is_usable():  # otherwise another run has built the same plan meanwhile
                raise
    plan = db.plan(name)
    return db.refresh_plan(name, progress=progress) if db.info()["plans"][name]["stale"] else plan


def _payload(sample: Sample, target: np.ndarray) -> dict[str, np.ndarray]:
    blocks = sample.blocks
    return {
        "target": target,
        "sizes": np.array([(block.num_dst, len(block.degree), len(block.src)) for block in blocks]),
        "edges": np.concatenate([np.stack([block.src, block.dst]) for block in blocks], axis=1).astype(np.int32),
        "importance": np.concatenate([block.importance for block in blocks]),
        "degree": blocks[0].degree.numpy(),
    }


def _unpacked(index: int, stored: fdb.Batch, layers: int) -> Minibatch:
    payload = {key: np.asarray(value) for key, value in stored.payload.items()}
    num_dst, num_src, num_edges = payload["sizes"].T.tolist()
    edges = torch.from_numpy(payload["edges"].astype(np.int64)).split(num_edges, dim=1)
    importance = torch.tensor(payload["importance"]).split(num_edges)
    degree = torch.tensor(payload["degree"])
    blocks = [Block(edges[i][0], edges[i][1], importance[i], degree[: num_src[i]], num_dst[i]) for i in range(layers)]
    return Minibatch(index, np.asarray(stored.ids), to_tensor(stored.features), blocks, torch.tensor(payload["target"]))
