"""The limits that this process's control groups set, in either version of them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def _folders(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    """Those of our groups that have this controller, and of their parents."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for folder in (Path(group), *Path(group).parents):
                yield root / controllers / folder.relative_to("/")


def _numbers(*paths: Path) -> list[int]:
    """None at all if a file is missing, or says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for path in paths for word in path.read_text().split()]
    return []


def memory_limits(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> list[int]:
    """In bytes."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    folders = _folders("memory", membership, root)
    return [limit for folder in folders for name in names for limit in _numbers(folder / name)]


@functools.cache
def cpu_quota(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> float:
    """In cores; infinite if there is none."""
    quota = math.inf
    for folder in _folders("cpu", membership, root):
        times = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(times) == 2 and min(times) > 0:
            allowed, period = times
            quota = min(quota, allowed / period)
    return quota
