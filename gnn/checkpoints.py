"""Checkpoint files: tensors and plain values, read without running any code that they might hold."""

from __future__ import annotations

import os
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import featuredb as fdb

from .config import BUDGETS, Config
from .model import AggregatorFactory, Model
from .ranks import Ranks

_FORMAT = "featuredb-gnn-1"
# A resumed run may differ from the first in these settings only.
_FREE_SETTINGS = {"epochs", "patience", "device", "keep_plan", "plan_per_host", "checkpoint_steps", *BUDGETS}
LATER_SETTINGS: dict[str, Any] = {"root": False, "batching": "random"}
"""What a run did if it was saved before these settings existed. For any other, it did what the default does."""


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Replace the file atomically, so that a run killed at any moment leaves a whole checkpoint."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save({"format": _FORMAT, **state}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """With every setting, though an earlier release wrote it."""
    settings = LATER_SETTINGS | state["config"]
    if settings["sampling"] is None:  # it meant offline, unless the sampler was learned along with the model
        trained = len(state["optimizer"]["param_groups"][0]["params"])
        is_learned = Config(**settings).sampler_name == "adaptive" or trained > len(state["averaged"])
        settings["sampling"] = "online" if is_learned else "offline"
    return state | {"config": settings}


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise fdb.NotFoundError(f"there is no checkpoint at {path}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise fdb.InvalidInputError(f"{path} is damaged, or is not a checkpoint") from error
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise fdb.InvalidInputError(f"{path} is not a checkpoint written by gnn")
    return _migrated(state)


def earlier_state(path: Path | None, resume: bool, ranks: Ranks) -> dict[str, Any] | None:
    """Only rank 0 touches the checkpoint, so hosts need no shared folder."""
    state = None
    if path is not None and ranks.rank == 0:
        if not path.parent.is_dir():
            raise fdb.NotFoundError(f"there is no folder {path.parent} for the checkpoint")
        if path.exists() and not resume:
            raise fdb.InvalidInputError(f"the checkpoint {path} exists; resume from it, or remove it")
        state = read_checkpoint(path) if path.exists() else None
    return ranks.gather(state)[0]


def resumed_config(saved: Config, named: dict[str, Any], path: Path | None) -> Config:
    """The saved settings, with the free ones that the caller names."""
    if named.get("sampling") is None:  # which leaves the choice to the run
        named = named | {"sampling": saved.sampling}
    free = _FREE_SETTINGS - ({"epochs"} if saved.schedule == "linear" else set())
    for name, value in named.items():
        if name not in free and value != getattr(saved, name):
            raise fdb.InvalidInputError(f"cannot resume with {name}={value!r}: {path} has {getattr(saved, name)!r}")
    return replace(saved, **named)


def load(path: str | Path, aggregator: AggregatorFactory | None = None) -> Model:
    """The model with the best validation score in the checkpoint at `path`; or the latest, before any has one.

    Pass `aggregator` if you trained with your own.

    Raises:
        NotFoundError: there is no such file.
        InvalidInputError: it is damaged, is not a checkpoint, or holds another aggregator's weights.

    Example:
        gnn.train("p.fdb", epochs=1, checkpoint="best.pt")
        model = gnn.load("best.pt")
    """
    state = read_checkpoint(path)
    if aggregator is None and state.get("is_own", {}).get("aggregator"):
        raise fdb.InvalidInputError(f"{path} was trained with another aggregator than its model's; pass that one")
    in_dim, out_dim, multilabel = state["shape"]
    model = Model(Config(**state["config"]), in_dim, out_dim, multilabel, aggregator)
    try:
        model.load_state_dict(state["best"] or state["averaged"])
    except RuntimeError as error:
        raise fdb.InvalidInputError(f"{path} holds the weights of another aggregator; pass that one") from error
    return model.eval()
