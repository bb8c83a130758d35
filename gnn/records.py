"""A folder of finished runs, and of the settings that they share."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import featuredb as fdb

from .checkpoints import LATER_SETTINGS
from .config import BUDGETS, Config

_UNPINNED = ("seed", "device", "keep_plan", "checkpoint_steps", *BUDGETS)


class Log:
    """`runs.jsonl` in a folder whose datasets were run with `config`, but for the settings that are `varied`. A last
    line that a kill cut short is dropped."""

    def __init__(self, folder: Path, datasets: Iterable[str], config: Config, varied: tuple[str, ...] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for dataset in datasets:
            _pin_settings(folder, dataset, config, varied)
        self._path = path = folder / "runs.jsonl"
        with path.open("a+b") as file:
            file.seek(0)
            text = file.read()
            whole = text[: text.rfind(b"\n") + 1]
            if whole != text:
                file.truncate(len(whole))
        try:
            self.runs: list[dict[str, Any]] = [json.loads(line) for line in whole.splitlines()]
        except ValueError as error:
            raise fdb.InvalidInputError(f"{path} has a line that is not JSON: {error}") from error

    def __contains__(self, cell: dict[str, Any]) -> bool:
        return any(cell.items() <= run.items() for run in self.runs)

    def add(self, run: dict[str, Any]) -> None:
        self.runs.append(run)
        with self._path.open("a") as file:
            print(json.dumps(run), file=file)
        print(json.dumps(run), file=sys.stderr, flush=True)


def _pin_settings(folder: Path, dataset: str, config: Config, varied: tuple[str, ...]) -> None:
    """Record a dataset's settings, and refuse to mix runs with other ones into its tables."""
    path = folder / "settings.json"
    pinned = json.loads(path.read_text()) if path.exists() else {}
    settings = {name: value for name, value in asdict(config).items() if name not in (*_UNPINNED, *varied)}
    for name, earlier in asdict(Config(**LATER_SETTINGS | pinned.setdefault(dataset, settings))).items():
        if settings.get(name, earlier) != earlier:
            raise fdb.InvalidInputError(
                f"{folder} holds runs of {dataset} with {name}={earlier!r}, not {settings.get(name)!r}; "
                "repeat those settings, or choose another folder"
            )
    path.write_text(json.dumps(pinned, indent=1) + "\n")
