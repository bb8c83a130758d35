"""Checkpoint files: tensors and plain values, read without running any code that they might hold."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

import torch

import featuredb as fdb

from .config import Config
from .model import AggregatorFactory, Model

_FORMAT = "featuredb-gnn-1"
LATER_SETTINGS: dict[str, Any] = {
    "root": False,
    "hops": 0,
    "batching": "random",
    "clusters": 1,
    "schedule": "constant",
    "device_memory": None,
}
"""What a run did if it was saved before these settings existed."""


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
    in_dim, out_dim, multilabel = state["shape"]
    model = Model(Config(**state["config"]), in_dim, out_dim, multilabel, aggregator)
    try:
        model.load_state_dict(state["best"] or state["averaged"])
    except RuntimeError as error:
        raise fdb.InvalidInputError(f"{path} holds the weights of another aggregator; pass that one") from error
    return model.eval()
