"""How fast this machine copies rows and writes scratch. Each is measured once in a process."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import StorageError
from ..io.backend import Device, choose_backend
from ..io.buffers import aligned_bytes
from ..io.jobs import Job
from ..io.ops import Take, Write
from ..io.readers import Backend
from ..io.source import Source
from ..io.threads import Threads
from ..storage.scratch import Scratch
from .options import Options

_NOMINAL_COPY_BANDWIDTH = 8e9
_SAMPLE_BYTES = 16 << 20
_ROW_BYTES = 512
_ATTEMPTS = 3  # the first also pays for new pages and blocks


class Speeds(NamedTuple):
    """In bytes a second."""

    copying: float
    writing: float


_copying: dict[int, float] = {}
"""By the number of threads."""
_writing: dict[int, float] = {}
"""By device."""


def _least_seconds(job: Job, backend: Backend, threads: Threads | None) -> float:
    seconds = []
    for _ in range(_ATTEMPTS):
        started = time.perf_counter()
        job.run(backend, threads=threads)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _time_copying(threads: Threads) -> float:
    count = _SAMPLE_BYTES // _ROW_BYTES
    source = Source("a sample", _ROW_BYTES, count, [], hot_rows=count)
    rows = aligned_bytes(_SAMPLE_BYTES)
    rows[:] = 1  # untouched pages would all be the same one
    source.set_hot(rows)
    take = Take(source, np.random.default_rng(0).permutation(count), aligned_bytes(_SAMPLE_BYTES))
    return _SAMPLE_BYTES / _least_seconds(Job([take]), Backend("mmap"), threads)


def _time_writing(folder: Path, io: str) -> float:
    file = Scratch(folder, _SAMPLE_BYTES)
    noise = aligned_bytes(_SAMPLE_BYTES)
    np.random.default_rng(0).random(out=noise.view(np.float64))  # which a disk cannot compress
    with contextlib.closing(file.data):
        job = Job([Write(file, 0, noise)])
        return _SAMPLE_BYTES / _least_seconds(job, choose_backend(io, [file], may_map=False), None)


def nominal(device: Device) -> Speeds:
    return Speeds(_NOMINAL_COPY_BANDWIDTH, device.bandwidth)


def measured(options: Options, disk_bytes: int, device: Device) -> Speeds:
    """Writes are timed within `disk_bytes`. Where they cannot be, they count as fast as the device's reads."""
    threads = options.threads
    folder = options.scratch
    if threads.count not in _copying:
        _copying[threads.count] = _time_copying(threads)
    if folder is None:
        return Speeds(_copying[threads.count], device.bandwidth)
    number = os.stat(folder).st_dev
    if number not in _writing and disk_bytes >= _SAMPLE_BYTES:
        with contextlib.suppress(StorageError):  # the scratch itself will meet that error
            _writing[number] = _time_writing(folder, options.io)
    return Speeds(_copying[threads.count], _writing.get(number, device.bandwidth))
