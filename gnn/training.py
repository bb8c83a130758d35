"""The training loop."""

from __future__ import annotations

import copy
import secrets
import time
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import featuredb as fdb

from .checkpoints import read_checkpoint, write_checkpoint
from .config import BUDGETS, PLAN_ONLY, Config, named_settings
from .features import check_finite, to_tensor
from .feeds import AnyFeed, Draws, Minibatch, OnlineFeed, PlanFeed, gathered
from .hops import hop_stores, moments
from .model import AggregatorFactory, Model
from .ranks import Ranks, join, lacks_bfloat16
from .samplers import NoSampler, Sampler, evaluation_sampler, named_sampler
from .tally import COVERAGE, Tally, warn_if_low
from .tasks import SPLITS, LinkTask, NodeTask, Task, open_inputs

# A resumed run may differ from the first in these settings only.
_FREE_SETTINGS = {"epochs", "patience", "device", "keep_plan", "plan_per_host", "checkpoint_steps", *BUDGETS}
_UNREAD_STEPS = 32
_WARM_UP = 0.05
_COUNTERS = ("rows", "cache_hits", "bytes_read", "bytes_written", "requests", "stall_seconds")


@dataclass(frozen=True)
class Result:
    """What `train` returns, on every rank."""

    model: Model = field(repr=False)  # as of the best epoch, in evaluation mode
    metric: str  # "micro_f1" or "auc"
    val_score: float
    test_score: float | None  # None if the store has no labelled test node
    best_epoch: int
    history: list[dict[str, float]] = field(repr=False)  # each epoch's loss, val_score, seconds and coverage
    plan: str | None
    io: dict[str, Any]  # the back end and the counters of the training batches' reads, summed over ranks
    constant_score: float | None = None  # the test score of the best answer that is the same for every node

    @property
    def coverage(self) -> dict[str, float]:
        """The most nodes that a layer had in training, the share of the seeds' edges that were kept, and the share of
        the seeds that kept none of theirs."""
        epochs = [epoch for epoch in self.history if COVERAGE[0] in epoch]
        means = {key: float(np.mean([epoch[key] for epoch in epochs])) for key in COVERAGE[1:] if epochs}
        return {COVERAGE[0]: max(epoch[COVERAGE[0]] for epoch in epochs), **means} if epochs else {}

    def summary(self) -> dict[str, Any]:
        """What `python -m gnn train --json` prints."""
        config = self.model.config
        return {
            f"test_{self.metric}": self.test_score,
            f"val_{self.metric}": self.val_score,
            f"constant_{self.metric}": self.constant_score,
            "model": config.model,
            "layers": config.layers,
            "seed": config.seed,
            "epochs": len(self.history),
            "best_epoch": self.best_epoch,
            "epoch_seconds": float(np.median([epoch["seconds"] for epoch in self.history])),
            **self.coverage,
            "plan": self.plan,
            **self.io,
        }

    def __str__(self) -> str:
        metric, io = {"micro_f1": "micro-F1", "auc": "AUC"}[self.metric], self.io
        test = "no test nodes" if self.test_score is None else f"test {metric} {self.test_score:.4f}"
        test += "" if self.constant_score is None else f" (a constant guess: {self.constant_score:.4f})"
        seen = "layers of up to {max_layer_nodes:,} nodes kept {edges_kept:.1%} of the seeds' edges\n"
        source = f"plan {self.plan}" if self.plan else "table x"
        return (
            f"{test}, validation {self.val_score:.4f} (epoch {self.best_epoch} of {len(self.history)})\n"
            f"{seen.format(**self.coverage) if self.coverage else ''}"
            f"{source} through {io['io']}: {io['rows']:,} rows, {io['cache_hits']:,} from cache, "
            f"{io['bytes_read'] / 2**20:,.1f} MiB read in {io['requests']:,} requests, "
            f"{io['bytes_written'] / 2**20:,.1f} MiB written, {io['stall_seconds']:.2f} s stalled"
        )


def train(
    db: fdb.Database | str | Path,
    *,
    sampler: Sampler | str | None = None,
    aggregator: AggregatorFactory | str | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Result:
    """Train on a store's `x`, `graph`, `y` and splits, until the validation score stops rising.

    `settings` are the fields of `Config`, and `preset`. `sampler` and `aggregator` take a name or your own part.
    Offline sampling writes a plan, so an open `db` needs mode "a". `checkpoint` is written after every epoch, and
    every `checkpoint_steps`. `resume` continues from it if it exists, under any number of ranks, with its saved value
    for every setting that is not named.
    `progress=None` draws bars only on a terminal. Under torchrun, every rank makes the same call.

    Raises:
        InvalidInputError: a setting is unknown or out of range, does not suit the store, or is not the resumed run's.
        NotFoundError: the store lacks a table or graph that the task needs.

    Example:
        result = gnn.train("p.fdb", model="bls-gan", layers=2, epochs=2, checkpoint="best.pt")
    """
    if isinstance(sampler, str):
        settings["sampler"], sampler = sampler, None
    if isinstance(aggregator, str):
        settings["aggregator"], aggregator = aggregator, None
    named = named_settings(**settings)
    config = Config(**named)
    path = None if checkpoint is None else Path(checkpoint)
    if path is None and (resume or config.checkpoint_steps):
        raise fdb.InvalidInputError(f"{'resume' if resume else 'checkpoint_steps'} needs a checkpoint")

    with ExitStack() as stack:
        # The ranks must meet to learn the saved settings, and those may name another device.
        state = _earlier_state(path, resume, stack.enter_context(join(config.device)))
        if state:
            config = _resumed(Config(**state["config"]), named, path)
        ranks = stack.enter_context(join(config.device))
        store = stack.enter_context(opened(db))
        stack.enter_context(private_torch_state(ranks.device))
        progress = progress if ranks.rank == 0 else False
        is_learned = config.sampler_name == "adaptive" if sampler is None else sampler.learned
        config = config.settled(settings, is_learned)
        for waste in _wasted(config, settings, ranks.device) if ranks.rank == 0 else ():
            warnings.warn(waste, stacklevel=2)
        trainer = stack.enter_context(closing(Trainer(store, config, ranks, sampler, aggregator)))
        if state:
            trainer.restore(state)
        feed: AnyFeed
        if config.sampling == "online":
            feed = OnlineFeed(trainer.inputs["train"], trainer.x, trainer.draws, ranks)
        else:
            writable = stack.enter_context(
                opened(trainer.inputs["train"] if config.hops or config.last_hop else db, "a")
            )
            salt = ranks.gather(_plan_owner(config, sampler, path))[0]
            feed = PlanFeed(writable, trainer.draws, ranks, progress, salt)
            if salt and ranks.local_rank == 0:
                stack.callback(_drop_plan, writable, feed.plan_name)
        stack.enter_context(feed.dataset)
        if state and "feed" in state:
            feed.load_state_dict(state["feed"])
        return trainer.fit(feed, path, progress)


def _drop_plan(db: fdb.Database, name: str) -> None:
    with suppress(fdb.NotFoundError):  # a host that shares the store came first
        db.drop_plan(name)


def _wasted(config: Config, named: Container[str], device: torch.device) -> Iterator[str]:
    """A warning for each setting that does harm, or nothing."""
    if config.precision == "bfloat16" and lacks_bfloat16(device):
        yield f"this {device.type} has no bfloat16 instructions, so float32 would be several times faster"
    if config.task == "link" and "batching" in named and config.batching != "random":
        yield "batching has no effect: link prediction draws its edges at random"
    if "clusters" in named and (config.task, config.batching) != ("node", "grown"):
        yield "clusters has no effect: only grown batches of nodes have any"
    for name in PLAN_ONLY:
        if name in named and config.sampling == "online":
            yield f"{name} has no effect: this run samples online, and makes no plan"


def _plan_owner(config: Config, own_sampler: Sampler | None, checkpoint: Path | None) -> str:
    """Empty for a plan that runs share. One that will be dropped is this run's alone, so no other run loses it."""
    if own_sampler is not None:  # it may change between runs in ways that no digest shows
        return secrets.token_hex()
    if config.keep_plan:
        return ""
    # By its checkpoint, a run that was killed finds its plan again, and drops it in the end.
    return secrets.token_hex() if checkpoint is None else str(checkpoint.resolve())


@contextmanager
def opened(db: fdb.Database | str | Path, mode: Any = "r") -> Iterator[fdb.Database]:
    """The caller's open store, or the existing one at a path."""
    if isinstance(db, fdb.Database):
        yield db
        return
    if mode != "r":
        fdb.open(db).close()  # "a" would create a store at a mistyped path
    with fdb.open(db, mode=mode) as store:
        yield store


@contextmanager
def private_torch_state(device: torch.device) -> Iterator[None]:
    """Keeps the caller's random streams, and flushes denormals meanwhile: they slow a CPU severalfold."""
    was_flushing = bool(torch.tensor(1e-39) * 1 == 0)
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_flush_denormal(was_flushing)


def _earlier_state(path: Path | None, resume: bool, ranks: Ranks) -> dict[str, Any] | None:
    """Only rank 0 touches the checkpoint, so hosts need no shared folder."""
    state = None
    if path is not None and ranks.rank == 0:
        if not path.parent.is_dir():
            raise fdb.NotFoundError(f"there is no folder {path.parent} for the checkpoint")
        if path.exists() and not resume:
            raise fdb.InvalidInputError(f"the checkpoint {path} exists; resume from it, or remove it")
        state = read_checkpoint(path) if path.exists() else None
    return ranks.gather(state)[0]


def _resumed(saved: Config, named: dict[str, Any], path: Path | None) -> Config:
    """The saved settings, with the free ones that the caller names."""
    if named.get("sampling") is None:  # which leaves the choice to the run
        named = named | {"sampling": saved.sampling}
    free = _FREE_SETTINGS - ({"epochs"} if saved.schedule == "linear" else set())
    for name, value in named.items():
        if name not in free and value != getattr(saved, name):
            raise fdb.InvalidInputError(f"cannot resume with {name}={value!r}: {path} has {getattr(saved, name)!r}")
    return replace(saved, **named)


class _Objective(nn.Module):
    """A batch's loss as one module, so that DDP sees a learned sampler's weights too."""

    def __init__(self, model: Model, sampler: Sampler, task: Task) -> None:
        super().__init__()
        self.model, self.sampler, self.task = model, sampler, task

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
        self.config, self.ranks, self._temporary = config, ranks, ExitStack()
        graph = open_inputs(db)[1]
        masks = {part: db[name] for part, name in db.schema.graphs["graph"].split.items()}
        self.task: Task = (
            NodeTask(db, graph, config) if config.task == "node" else LinkTask(graph, config, db.schema.erased(), masks)
        )
        self.inputs = dict.fromkeys(SPLITS, db)
        """The store whose `x` each split reads."""
        if config.hops:
            self.inputs = self._temporary.enter_context(hop_stores(db, self.task.graphs, config, ranks))
        elif config.last_hop:
            if sampler is not None or aggregator is not None:
                raise fdb.InvalidInputError("last_hop is for graphsage's own sampler and aggregator")
            graphs = {"train": self.task.graphs["train"]}
            self.inputs |= self._temporary.enter_context(hop_stores(db, graphs, config, ranks))
        self.x = self.inputs["train"].table("x", cache=config.memory)
        self._uncached = self.inputs["train"].table("x", cache=0)
        self.sampler = named_sampler(config, self.x) if sampler is None else sampler
        self.draws = Draws(self.task, self.sampler, config)

        torch.manual_seed(config.seed)
        self.shape = (int(np.prod(self.x.shape[1:])), self.task.out_dim, self.task.multilabel)
        self.model = Model(config, *self.shape, aggregator=aggregator)
        if config.hops and isinstance(self.task, NodeTask):
            self.model.get_buffer("moments").copy_(moments(self._uncached, self.task.train_nodes))
        self.objective = _Objective(self.model, self.sampler, self.task).to(ranks.device)
        self.averaged = copy.deepcopy(self.model).eval()
        self.optimizer = torch.optim.AdamW(
            self.objective.parameters(), lr=config.lr, weight_decay=config.weight_decay, fused=True
        )
        self._loss = DistributedDataParallel(self.objective) if ranks.size > 1 else self.objective
        self.steps = 0
        self.tally = Tally()
        """This rank's, of the epoch that has not ended."""
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] = {}

    def close(self) -> None:
        self._temporary.close()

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
            io={"io": feed.dataset.stats.io, **dict(zip(_COUNTERS, counters, strict=True))},
            constant_score=self.task.constant_score(),
        )

    def _best_epoch(self) -> int:
        """Counted from 1; 0 before any."""
        return int(np.argmax([-1] + [epoch["val_score"] for epoch in self.history]))

    def train_epoch(self, feed: AnyFeed, number: int, bar: tqdm, checkpoint: Path | None) -> dict[str, float]:
        """What is left of it. All ranks take as many steps as the one with most batches, or some would hang."""
        tally, period = self.tally, self.config.checkpoint_steps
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
                check_finite(loss, to_tensor(self.x.gather(n_id)), n_id)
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
            batch, share = self._filler, 0.0
        seed = int(np.random.SeedSequence((self.config.seed, epoch, batch.number)).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # torch.manual_seed records a stack trace for each idle back end
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.optimizer.zero_grad()
        objective, loss = self._loss(batch.to(self.ranks.device))
        (objective * share).backward()
        self.optimizer.step()

        self.steps += 1
        decay = min(self.config.average, self.steps / (self.steps + 9))  # forget the first steps quickly
        with torch.no_grad():
            for mean, weight in zip(self.averaged.parameters(), self.model.parameters(), strict=True):
                mean.lerp_(weight, 1 - decay)
            for mine, theirs in zip(self.averaged.buffers(), self.model.buffers(), strict=True):
                mine.copy_(theirs)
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
            check_finite(out, batch.x, batch.n_id)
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
            write_checkpoint(checkpoint, {**plain, **parts, **place, "best": self.best})

    def restore(self, state: dict[str, Any]) -> None:
        if tuple(state["shape"]) != self.shape:
            raise fdb.InvalidInputError(
                f"the checkpoint's (features, outputs, multi-label) are {state['shape']}, the store's {self.shape}"
            )
        for name in ("objective", "averaged", "optimizer"):
            getattr(self, name).load_state_dict(state[name])
        self.steps, self.history, self.best = state["steps"], state["history"], state["best"]
        tally = Tally(**state.get("tally", {}))
        self.tally = tally if self.ranks.rank == 0 else Tally(tally.steps, tally.seconds)  # so that sums count it once
