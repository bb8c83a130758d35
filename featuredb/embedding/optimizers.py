"""The optimisers' settings and state. csrc/embedding/optimize.c has their arithmetic."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import one_of
from ..errors import InvalidInputError
from ..io.training import Update
from ..storage.records import OptimizerRecord

_ADAGRAD = {"lr": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10}
_DEFAULTS = {  # torch's
    "sgd": {"lr": 1e-3},
    "adagrad": _ADAGRAD,
    "rowwise_adagrad": _ADAGRAD,
    "adam": {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8},
}
_BETAS = ("beta1", "beta2")
_FLOAT32 = np.finfo(np.float32)


def checked_setting(name: str, value: Any) -> float:
    """With an `eps` of zero, a gradient of zero would make a row NaN."""
    least = float(_FLOAT32.tiny) if name == "eps" else 0
    limit = 1 if name in _BETAS else float(_FLOAT32.max)
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not least <= float(number) < limit:
        raise InvalidInputError(f"{name} must be a number of at least {least:g} and below {limit:g}, not {value!r:.60}")
    return float(number)


def given_settings(given: Mapping[str, Any]) -> dict[str, float]:
    """Those that are not None, with `betas` as two."""
    settings = {name: value for name, value in given.items() if value is not None}
    unknown = settings.keys() - {*_ADAGRAD, "betas"}
    if unknown:
        raise InvalidInputError(
            f"{min(unknown)} is no argument of an Embedding; its settings are betas, {', '.join(_ADAGRAD)}"
        )
    if "betas" in settings:
        betas = settings.pop("betas")
        if not isinstance(betas, tuple | list) or len(betas) != len(_BETAS):
            raise InvalidInputError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r:.60}")
        settings |= dict(zip(_BETAS, betas, strict=True))
    return {name: checked_setting(name, value) for name, value in settings.items()}


@dataclass
class SparseOptimizer:
    name: str
    settings: dict[str, float]

    @classmethod
    def chosen(
        cls, table: str, name: str | None, given: Mapping[str, float], stored: OptimizerRecord | None
    ) -> SparseOptimizer:
        """What is not given is as the table was last trained, or else torch's default."""
        if name is None:
            name = stored.name if stored else "adagrad"
        one_of(name, tuple(_DEFAULTS), "optimizer")
        if stored and stored.name != name:
            raise InvalidInputError(
                f"table {table!r} has {stored.steps:,} steps of {stored.name!r}, whose state {name!r} cannot use; "
                "pass reset_optimizer=True to start afresh from its rows"
            )
        foreign = {"betas" if setting in _BETAS else setting for setting in given.keys() - _DEFAULTS[name].keys()}
        if foreign:
            raise InvalidInputError(f"optimizer={name!r} takes no {' or '.join(sorted(foreign))}")
        earlier = {key: checked_setting(key, value) for key, value in (stored.settings if stored else {}).items()}
        return cls(name, _DEFAULTS[name] | earlier | dict(given))

    def state_columns(self, columns: int) -> int:
        return {"sgd": 0, "adagrad": columns, "rowwise_adagrad": 1, "adam": 2 * columns}[self.name]

    def update(self, step: int) -> Update:
        """The first step is number 1."""
        settings = self.settings
        if self.name == "sgd":
            return Update(self.name, settings["lr"])
        if self.name == "adam":
            rate = settings["lr"] * math.sqrt(1 - settings["beta2"] ** step) / (1 - settings["beta1"] ** step)
            return Update(
                self.name, rate, settings["eps"], mean_gain=1 - settings["beta1"], square_gain=1 - settings["beta2"]
            )
        rate = settings["lr"] / (1 + (step - 1) * settings["lr_decay"])
        return Update(self.name, rate, settings["eps"], settings["initial_accumulator_value"])
