"""The training loop."""

from __future__ import annotations

import copy
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import featuredb as fdb

from .checkpoints import write_checkpoint
from .config import Config
from .features import check_finite
from .feeds import AnyFeed, Draws, Minibatch, gathered
from .hops import input_stores, moments
from .model import AggregatorFactory, Model
from .ranks import Ranks
from .results import Result, Tally, warn_if_low
from .samplers import NoSampler, Sampler, evaluation_sampler, named_sampler
from .tasks import LinkTask, NodeTask, Task

_UNREAD_STEPS = 32  # whose losses are left on the device, since reading one waits for it
_WARM_UP = 0.05  # the share of a linear schedule in which the rate rises
_AVERAGE_LAG_STEPS = 9  # the average's decay is at most steps / (steps + this), so it soon forgets the first steps
_COUNTERS = ("rows", "cache_hits", "bytes_read", "bytes_written", "requests", "stall_seconds")


class _Objective(nn.Module):
    """A batch's loss as one module, so that DDP sees a learned sampler's weights too."""

    def __init__(self, model: Model, sampler: Sampler, task: Task) -> None:
        super().__init__()
        self.model = model
        self.sampler = sampler
        self.task = task

    def forward(self, batch: Minibatch) -> tuple[Tensor, Tensor]:
        """What to minimise, and the task's own loss."""
        below, top = self.model.states(batch.x, batch.blocks)
        loss = self.task.loss(self.model.head(top).float(), batch.target)
        return loss + self.sampler.loss(batch.blocks[-1], batch.x, below), loss.detach()


class Trainer:
    """The state of one run. Evaluation uses `averaged`, a running average of the weights being trained."""

    def __init__(
        self,
        db: fdb.Database,
        config: Config,
        ranks: Ranks,
        sampler: Sampler | None = None,
        aggregator: AggregatorFactory | None = None,
    ) -> None:
        self.config = config
        self.ranks = ranks
        self._temporary = ExitStack()
        self._is_own = {"sampler": sampler is not None, "aggregator": aggregator is not None}
        """Whether each is the caller's, whose code a checkpoint cannot hold."""
        if config.last_hop and any(self._is_own.values()):
            raise fdb.InvalidInputError("last_hop is for graphsage's own sampler and aggregator")
        self.task: Task = NodeTask(db, config) if config.task == "node" else LinkTask(db, config)
        self.inputs = self._temporary.enter_context(input_stores(db, self.task.graphs, config, ranks))
        self.x = self.inputs["train"].table("x", cache=config.memory)
        self._uncached = self.inputs["train"].table("x", cache=0)
        self.sampler = named_sampler(config, self.x) if sampler is None else sampler
        self.draws = Draws(self.task, self.sampler, config)

        torch.manual_seed(config.seed)
        self.shape = (int(np.prod(self.x.shape[1:])), self.task.out_dim, self.task.multilabel)
        self.model = Model(config, *self.shape, aggregator=aggregator)
        if config.hops and isinstance(self.task, NodeTask):
            self.model.get_buffer("moments").copy_(moments(self._uncached, self.task.nodes["train"]))
        self.objective = _Objective(self.model, self.sampler, self.task).to(ranks.device)
        self.averaged = copy.deepcopy(self.model).eval()
        self.optimizer = torch.optim.AdamW(
            self.objective.parameters(), lr=config.lr, weight_decay=config.weight_decay, fused=True
        )
        self._loss = nn.parallel.DistributedDataParallel(self.objective) if ranks.size > 1 else self.objective
        self.steps = 0
        self.tally = Tally()
        """This rank's, of the epoch that has not ended."""
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] = {}

    def close(self) -> None:
        self._temporary.close()
        self._loss = self.objective  # DDP holds the process group, which must end when the ranks leave it

    def fit(self, feed: AnyFeed, checkpoint: Path | None, progress: bool | None) -> Result:
        config = self.config
        is_memory_spent = config.memory is not None and feed.dataset.stats.io != "mmap"
        cache = 0 if is_memory_spent else None
        validation = self.inputs["val"].table("x", cache=cache)
        with tqdm(unit="batch", leave=False, disable=None if progress is None else not progress) as bar:
            while len(self.history) < min(config.epochs, self._best_epoch() + config.patience):
                summary = self.train_epoch(feed, len(self.history), bar, checkpoint)
                if not self.history and self.ranks.rank == 0 and not isinstance(self.sampler, NoSampler):
                    warn_if_low(summary)
                score = self.evaluate("val", validation) or 0.0
                self.history.append(summary | {"val_score": score})
                if self._best_epoch() == len(self.history):
                    self.best = copy.deepcopy(self.averaged.state_dict())
                self._save(checkpoint, feed)
                bar.set_postfix({"loss": f"{summary['loss']:.4f}", f"val_{self.task.metric}": f"{score:.4f}"})

        self.averaged.load_state_dict(self.best)
        counters = self.ranks.sum([getattr(feed.dataset.stats, name, 0) for name in _COUNTERS])
        return Result(
            model=self.averaged,
            metric=self.task.metric,
            val_score=self.history[self._best_epoch() - 1]["val_score"],
            test_score=self.evaluate("test", self.inputs["test"].table("x", cache=cache)),
            best_epoch=self._best_epoch(),
            history=self.history,
            plan=feed.plan_name,
            io={"io": feed.dataset.stats.io, "method": feed.method, **dict(zip(_COUNTERS, counters, strict=True))},
            constant_score=self.task.constant_score(),
        )

    def _best_epoch(self) -> int:
        """Counted from 1; 0 before any."""
        return int(np.argmax([-1] + [epoch["val_score"] for epoch in self.history]))

    def train_epoch(self, feed: AnyFeed, number: int, bar: tqdm, checkpoint: Path | None) -> dict[str, float]:
        """What is left of it. All ranks take as many steps as the one with most batches, or some would hang."""
        tally = self.tally
        period = self.config.checkpoint_steps
        start = time.perf_counter() - tally.seconds
        count, batches = feed.epoch(number)
        steps = tally.steps + max(self.ranks.gather(count))
        bar.set_description(f"epoch {number + 1}", refresh=False)
        bar.reset(steps - tally.steps)
        unread: list[tuple[Tensor, np.ndarray]] = []
        with closing(batches):
            while tally.steps < steps:
                self._set_rate((number + (tally.steps + 0.5) / steps) / self.config.epochs)
                batch = next(batches, None)
                loss = self.step(batch, number)
                tally.steps += 1
                if batch is not None:
                    tally.add(batch.blocks)
                    unread.append((loss, batch.n_id))
                is_due = period and self.steps % period == 0 and tally.steps < steps
                if is_due or len(unread) == _UNREAD_STEPS or tally.steps == steps:
                    tally.loss += self._read_losses(unread)
                    tally.seconds = time.perf_counter() - start
                if is_due:
                    self._save(checkpoint, feed)
                bar.update()
        self.tally = Tally()
        return tally.over(self.ranks).summary()

    def _read_losses(self, unread: list[tuple[Tensor, np.ndarray]]) -> float:
        """Empties the list of steps' losses and nodes, and returns their sum. Only this waits for the device."""
        losses = torch.stack([loss for loss, _ in unread]).tolist() if unread else []
        for value, (loss, n_id) in zip(losses, unread, strict=True):
            if not np.isfinite(value):
                check_finite(loss, self.x, n_id)
        unread.clear()
        return sum(losses)

    def _set_rate(self, progress: float) -> None:
        if self.config.schedule == "linear":
            for group in self.optimizer.param_groups:
                group["lr"] = self.config.lr * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))

    def step(self, batch: Minibatch | None, epoch: int) -> Tensor:
        """A rank that has run out of batches joins the step with a gradient of zero."""
        share = 1.0
        if batch is None:
            batch = self._filler
            share = 0.0
        seed = int(np.random.SeedSequence((self.config.seed, epoch, batch.number)).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # torch.manual_seed records a stack trace for each idle back end
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.optimizer.zero_grad()
        objective, loss = self._loss(batch.to(self.ranks.device))
        (objective * share).backward()
        self.optimizer.step()

        self.steps += 1
        decay = min(self.config.average, self.steps / (self.steps + _AVERAGE_LAG_STEPS))
        with torch.no_grad():
            for mean, weight in zip(self.averaged.parameters(), self.model.parameters(), strict=True):
                mean.lerp_(weight, 1 - decay)
            for copied, buffer in zip(self.averaged.buffers(), self.model.buffers(), strict=True):
                copied.copy_(buffer)
        return loss

    @cached_property
    def _filler(self) -> Minibatch:
        return next(gathered(self._uncached, self.draws.requests(0)))

    @torch.no_grad()
    def evaluate(self, split: str, x: fdb.Table) -> float | None:
        """The score over a split, whose features are `x`. Its batches are the same at every call."""
        draws = Draws(self.task, evaluation_sampler(self.config), self.config, split)
        counts = np.zeros(2)
        for stored in gathered(x, draws.ahead(draws.requests(0, self.ranks.rank, self.ranks.size))):
            batch = stored.to(self.ranks.device)
            out = self.averaged(batch.x, batch.blocks)
            check_finite(out, x, batch.n_id)
            counts += self.task.score(out, batch.target)
        hits, total = self.ranks.sum(counts.tolist())
        return hits / total if total else None

    def _save(self, checkpoint: Path | None, feed: AnyFeed) -> None:
        """All ranks call this, and the first writes."""
        if checkpoint is None:
            return
        place = {"feed": feed.state_dict(), "tally": asdict(self.tally.over(self.ranks))}
        if self.ranks.rank == 0:
            plain = {"config": asdict(self.config), "shape": self.shape, "steps": self.steps, "history": self.history}
            parts = {name: getattr(self, name).state_dict() for name in ("objective", "averaged", "optimizer")}
            write_checkpoint(checkpoint, {**plain, **parts, **place, "best": self.best, "is_own": self._is_own})

    def restore(self, state: dict[str, Any]) -> None:
        if tuple(state["shape"]) != self.shape:
            raise fdb.InvalidInputError(
                f"the checkpoint's (features, outputs, multi-label) are {state['shape']}, the store's {self.shape}"
            )
        if state.get("is_own", self._is_own) != self._is_own:
            raise fdb.InvalidInputError("to resume, pass the sampler and aggregator of your own that the saved run had")
        for name in ("objective", "averaged", "optimizer"):
            getattr(self, name).load_state_dict(state[name])
        self.steps = state["steps"]
        self.history = state["history"]
        self.best = state["best"]
        tally = Tally(**state.get("tally", {}))
        self.tally = tally if self.ranks.rank == 0 else Tally(tally.steps, tally.seconds)  # so that sums count it once
