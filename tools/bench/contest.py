"""What the cases share: the workload, the budgets, and the rounds in which contenders take turns."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import featuredb

from . import baselines, contenders
from .measure import Row, apart, summary
from .workload import Workload, prepare

UNLIMITED = "unlimited"
_RAM_SHARE = 1 / 3  # of the machine's memory: a baseline in RAM may copy its table

Contender = Callable[[int], Row]
"""Takes its turn in the round of that number."""


def isolated(function: Callable[..., Row], *arguments: Any, **options: Any) -> Contender:
    """A contender that makes this call in a new process."""
    return lambda number: apart(partial(function, *arguments, **options))


class Bench:
    def __init__(self, args: argparse.Namespace, home: Path, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.plans = scratch / "plans.fdb"
        self.threads: int = args.threads or len(os.sched_getaffinity(0))
        self.rows: list[Row] = []
        self.skipped: list[str] = []
        self._home = home
        self._bar = tqdm(desc="preparing the workload", disable=None, leave=False, bar_format="{desc} [{elapsed}]")
        found = featuredb.probe(scratch)
        self.ram_limit_bytes: float = found["memory_limit"] * _RAM_SHARE
        self.direct_io = "pread" if found["io_uring"] or found["o_direct"] else "io_uring"

    @cached_property
    def workload(self) -> Workload:
        workload = apart(prepare, self.args, self._home)
        contenders.scratch_store(workload, self.plans)
        return workload

    @property
    def first_disk(self) -> str:
        """For a case that tries just one disk budget."""
        return self.args.disk[0] if self.args.disk else "1x"

    def budgets(self, disk: str | None = None) -> dict[str, Any]:
        """A stream's options, with that disk budget or else the first."""
        room: str | int = disk or self.first_disk
        if room == UNLIMITED:
            room = shutil.disk_usage(self.scratch).free // 2
        return {"memory": self.args.memory, "disk": room, "scratch": self.scratch, "threads": self.args.threads}

    def entry(self, function: Callable[..., Row], *arguments: Any, **options: Any) -> Contender:
        """A contender whose function takes the workload first."""
        return isolated(function, self.workload, *arguments, **options)

    def gather_entry(self, threads: int | None, store: Path | None = None) -> Contender:
        """From the workload's table, or from `x` of that store."""
        table = "x" if store else self.workload.table
        return self.entry(contenders.gather, store or self.workload.store, table, self.args.seconds / 2, threads)

    def ram_entry(self) -> Contender:
        return self.entry(baselines.in_ram, self.args.seconds, self.threads)

    def compare(self, case: str, entries: dict[str, Contender], against: Sequence[str], **facts: Any) -> dict[str, Row]:
        """Adds a row for each contender, with its time over that of each one that it is set `against`."""
        rounds: dict[str, list[Row]] = {name: [] for name in entries}
        for number in range(self.args.repeats):
            for name, contender in entries.items():
                self.say(f"{case}: {name}, round {number + 1}")
                rounds[name].append(contender(number))
        rows = {}
        for name, results in rounds.items():
            others = {other: rounds[other] for other in against if other in rounds and other != name}
            rows[name] = {"case": case, "contender": name, **summary(results, others), **facts}
        self.rows += rows.values()
        return rows

    def has_modules(self, case: str, *modules: str) -> bool:
        """This and the next two note why the case is skipped, if it is."""
        is_installed = all(map(importlib.util.find_spec, modules))
        if not is_installed:
            self.skipped.append(f"{case}: it needs {' and '.join(modules)}")
        return is_installed

    def can_run_in_ram(self, case: str) -> bool:
        if self.workload.info["bytes"] > self.ram_limit_bytes:
            self.skipped.append(f"{case}: the table does not fit in memory")
            return False
        return self.has_modules(case, "torch")

    def can_sample(self, case: str, *modules: str) -> bool:
        if not self.workload.has_seeds or "graph" not in featuredb.open(self.workload.store):
            self.skipped.append(f"{case}: the workload has no graph to sample")
            return False
        return self.has_modules(case, *modules)

    def say(self, doing: str) -> None:
        self._bar.set_description_str(doing)

    def close(self) -> None:
        self._bar.close()
