"""`train`: from a caller's arguments to a run."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

import featuredb as fdb

from .checkpoints import earlier_state, resumed_config
from .config import PLAN_ONLY, Config, named_settings
from .features import opened
from .feeds import AnyFeed, OnlineFeed, PlanFeed
from .model import AggregatorFactory
from .ranks import join, lacks_bfloat16, private_torch_state
from .results import Result
from .samplers import Sampler
from .trainer import Trainer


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
        settings["sampler"] = sampler
        sampler = None
    if isinstance(aggregator, str):
        settings["aggregator"] = aggregator
        aggregator = None
    named = named_settings(**settings)
    config = Config(**named)
    path = None if checkpoint is None else Path(checkpoint)
    if path is None and (resume or config.checkpoint_steps):
        raise fdb.InvalidInputError(f"{'resume' if resume else 'checkpoint_steps'} needs a checkpoint")

    with ExitStack() as stack:
        # The ranks must meet to learn the saved settings, and those may name another device.
        state = earlier_state(path, resume, stack.enter_context(join(config.device)))
        if state:
            config = resumed_config(Config(**state["config"]), named, path)
        ranks = stack.enter_context(join(config.device))
        stack.enter_context(private_torch_state(ranks.device))
        progress = progress if ranks.rank == 0 else False
        config = config.settled(settings, config.sampler_name == "adaptive" if sampler is None else sampler.learned)
        if ranks.rank == 0:
            for waste in _wasted(config, settings, ranks.device):
                warnings.warn(waste, stacklevel=2)
        store = opened(db, "r" if config.sampling == "online" else "a")
        trainer = stack.enter_context(closing(Trainer(store, config, ranks, sampler, aggregator)))
        if state:
            trainer.restore(state)
        feed: AnyFeed
        if config.sampling == "online":
            feed = OnlineFeed(trainer.inputs["train"], trainer.x, trainer.draws, ranks)
        else:
            owner = ranks.gather(_plan_owner(config, sampler, path))[0]
            feed = PlanFeed(trainer.inputs["train"], trainer.draws, ranks, progress, owner)
        stack.callback(feed.close)
        if state:
            feed.resume(len(state["history"]), state.get("feed"))
        return trainer.fit(feed, path, progress)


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
