"""This process's device, and its place among those that torchrun started."""

from __future__ import annotations

import importlib
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

import featuredb as fdb

_BFLOAT16_CAPABILITY = 8  # CUDA's major version, from Ampere on
_DENORMAL = 1e-39  # in float32


@dataclass(frozen=True)
class Ranks:
    """One process is a world of one, for which every collective does nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: int = 0
    hosts: int = 1

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. All ranks wait here for each other."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def sum(self, values: Sequence[float]) -> list[float]:
        return [sum(column) for column in zip(*self.gather(values), strict=True)]

    def check_devices(self) -> None:
        """A launcher may give each rank a GPU of its own as cuda:0, so the name alone proves nothing."""
        place = self.host, socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), self.device
        if self.device.type == "cuda" and len(set(self.gather(place))) < self.size:
            raise fdb.InvalidInputError(f"several ranks are on {self.device}; device 'cuda' gives each its own GPU")


def open_device(name: str, local_rank: int = 0) -> torch.device:
    if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9]\d?))?", str(name)):
        raise fdb.InvalidInputError(f"device must be cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    device = torch.device("cuda", local_rank if device.index is None else device.index)
    if device.index >= torch.cuda.device_count():
        raise fdb.InvalidInputError(f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(device)
    return device


def lacks_bfloat16(device: torch.device) -> bool:
    """False where there is no telling."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return major < _BFLOAT16_CAPABILITY
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "bf16" not in flags.read_text()


@contextmanager
def private_torch_state(device: torch.device) -> Iterator[None]:
    """Keeps the caller's random streams, and flushes denormals meanwhile: they slow a CPU severalfold."""
    was_flushing = bool(torch.tensor(_DENORMAL) * 1 == 0)
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextmanager
def join(device_name: str) -> Iterator[Ranks]:
    """Join the process group that torchrun's environment describes, unless the caller has, or there is none."""

    def env(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    device = open_device(device_name, env("LOCAL_RANK", 0))
    starts_group = env("WORLD_SIZE", 1) > 1 and not distributed.is_initialized()
    if starts_group:
        # Imported later, as optimisers do, it would keep the group for ever in its functions' defaults. The group's
        # threads would then be running as Python exits, which can abort the process.
        importlib.import_module("torch.distributed.nn")
        # The other ranks wait while one builds the plan, which can take hours.
        has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()  # a resumed run's device comes later
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
        distributed.init_process_group(backend, timeout=timedelta(days=1))
    if not distributed.is_initialized():
        yield Ranks(device)
        return
    try:
        rank = distributed.get_rank()
        size = distributed.get_world_size()
        local = env("LOCAL_RANK", rank), env("LOCAL_WORLD_SIZE", size)
        ranks = Ranks(device, rank, size, *local, env("GROUP_RANK", 0), env("GROUP_WORLD_SIZE", 1))
        ranks.check_devices()
        yield ranks
    finally:
        if starts_group:
            distributed.destroy_process_group()
