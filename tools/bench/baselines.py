"""What featuredb is measured against. None of these checks a checksum."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import featuredb

from .measure import Meter, keep_freed_memory
from .workload import Workload

_PAGE = mmap.PAGESIZE
_MIB = 1 << 20
_HUGE_PAGE = 2 * _MIB
_TRIAL_BYTES = 512 * _MIB
_STRETCH_BYTES = 2048 * _MIB  # read between two looks at the clock
_SETTINGS = [(2, 4 * _MIB), (4, _MIB), (4, 4 * _MIB), (16, _MIB // 2)]  # threads, bytes for each request


def _huge_pages(nbytes: int) -> np.ndarray:
    block = mmap.mmap(-1, -(-nbytes // _HUGE_PAGE) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(block, np.uint8)
    buffer[:] = 1
    return buffer


class _Direct:
    """A file opened with O_DIRECT, and threads that each have a buffer."""

    def __init__(self, path: str | Path, threads: int, block_bytes: int, flags: int = os.O_RDONLY) -> None:
        self.fd = os.open(path, flags | os.O_DIRECT, 0o600)
        self.block_bytes = block_bytes
        self._buffers = [_huge_pages(block_bytes + 2 * _PAGE) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(threads)

    def each_block(self, nbytes: int, work: Callable[[int, np.ndarray], object]) -> None:
        numbers = itertools.count()
        count = -(-nbytes // self.block_bytes)

        def drain(buffer: np.ndarray) -> None:
            for number in numbers:
                if number >= count:
                    return
                work(number, buffer)

        list(self._pool.map(drain, self._buffers))

    def read(self, nbytes: int) -> int:
        """In order, round and round the file. Returns the bytes read, a whole number of blocks."""
        size = self.block_bytes
        blocks = max(1, os.fstat(self.fd).st_size // size)
        self.each_block(nbytes, lambda number, buffer: os.preadv(self.fd, [buffer[:size].data], number % blocks * size))
        return -(-nbytes // size) * size


def _fastest_reader(workload: Workload) -> _Direct:
    def seconds_per_byte(reader: _Direct) -> float:
        started = time.perf_counter()
        nbytes = reader.read(min(table["bytes"], _TRIAL_BYTES))
        return (time.perf_counter() - started) / nbytes

    table = workload.info
    largest = max(_PAGE, table["bytes"] // _PAGE * _PAGE)
    return min(
        (_Direct(table["file"], threads, min(size, largest)) for threads, size in _SETTINGS), key=seconds_per_byte
    )


def cold_bytes(workload: Workload, memory_bytes: int) -> int:
    """What the batches ask for of rows that miss the best cache of that size."""
    counts = np.sort(request_counts(workload))
    return int(counts[: max(len(counts) - memory_bytes // workload.row_bytes, 0)].sum()) * workload.row_bytes


def request_counts(workload: Workload) -> np.ndarray:
    counts = np.zeros(workload.info["shape"][0], np.int32)
    for ids in workload.batches():
        counts[ids] += 1
    return counts


def device(workload: Workload, nbytes: int, seconds: float) -> dict:
    """Reading `nbytes` in order, with the best of several settings."""
    reader = _fastest_reader(workload)
    meter = Meter()
    done = 0
    nbytes = max(nbytes, 1)
    while done < nbytes and meter.seconds < seconds:
        with meter.running():
            done += reader.read(min(nbytes - done, _STRETCH_BYTES))
    return meter.result(done / nbytes)


def copy_in_order(workload: Workload, nbytes: int, scratch: Path) -> dict:
    """Reading the table, and writing and syncing `nbytes`."""
    reader = _fastest_reader(workload)
    meter = Meter()
    path = scratch / "written"
    size = 4 * _MIB
    writer = _Direct(path, 4, size, os.O_WRONLY | os.O_CREAT)
    table_bytes = workload.info["bytes"]
    path.unlink()
    with meter.running():
        reader.read(table_bytes)
        os.posix_fallocate(writer.fd, 0, -(-max(nbytes, 1) // size) * size)
        writer.each_block(nbytes, lambda number, buffer: os.pwrite(writer.fd, buffer[:size].data, number * size))
        os.fsync(writer.fd)
    return meter.result()


def timed_batches(workload: Workload, meter: Meter, seconds: float, serve: Callable[[np.ndarray], object]) -> dict:
    """Calls `serve`, which runs the meter, on the batches until the time is up."""
    rows = 0
    for ids in workload.batches():
        serve(ids)
        rows += len(ids)
        if rows and meter.seconds > seconds:
            break
    return meter.result(rows / int(workload.offsets[-1]))


def load_rows(workload: Workload) -> np.ndarray:
    """The table in anonymous memory, which NumPy backs with huge pages, as the widest words that fit."""
    table = workload.info
    word = math.gcd(workload.row_bytes, 4)
    data = np.fromfile(table["file"], np.uint8, table["bytes"], offset=table["offset"])
    return data.view({4: np.float32, 2: np.int16, 1: np.uint8}[word]).reshape(table["shape"][0], -1)


def in_ram(workload: Workload, seconds: float, threads: int) -> dict:
    import torch

    torch.set_num_threads(threads)
    table = torch.from_numpy(load_rows(workload))
    meter = Meter()
    out = torch.from_numpy(np.ones((np.diff(workload.offsets).max(), table.shape[1]), table.numpy().dtype))

    def serve(ids: np.ndarray) -> None:
        index = torch.from_numpy(ids)
        rows = out[: len(ids)]
        with meter.running():
            torch.index_select(table, 0, index, out=rows)

    return timed_batches(workload, meter, seconds, serve)


class Evictable(NamedTuple):
    """Rows that come through the page cache."""

    take: Callable[[np.ndarray], np.ndarray]
    """The bytes of ascending rows."""
    evict: Callable[[], None]


def mapped(workload: Workload) -> Evictable:
    """MADV_RANDOM, and MADV_WILLNEED on each batch's pages."""
    table = workload.info
    row_bytes = workload.row_bytes
    fd = os.open(table["file"], os.O_RDONLY)
    mapping = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
    mapping.madvise(mmap.MADV_RANDOM)
    rows = np.frombuffer(mapping, np.uint8, table["bytes"], table["offset"]).reshape(-1, row_bytes)

    def take(ids: np.ndarray) -> np.ndarray:
        starts = table["offset"] + ids * row_bytes
        firsts = starts // _PAGE
        ends = -(-(starts + row_bytes) // _PAGE)
        opens = firsts > np.r_[-1, ends[:-1]][: len(firsts)]
        for first, end in zip(firsts[opens].tolist(), ends[np.roll(opens, -1)].tolist(), strict=True):
            mapping.madvise(mmap.MADV_WILLNEED, first * _PAGE, (end - first) * _PAGE)
        return rows.take(ids, axis=0, mode="clip")

    def evict() -> None:
        mapping.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    return Evictable(take, evict)


def cached(
    workload: Workload, take: Callable[[np.ndarray], np.ndarray], hot: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from ids to their rows' bytes, which holds the `hot` ones in memory and takes the others."""
    keep_freed_memory()
    table = featuredb.open(workload.store).table(workload.table, cache=0)
    slots = np.full(workload.info["shape"][0], -1)
    slots[hot] = np.arange(len(hot))
    held = table[hot if len(hot) else [0]].reshape(max(len(hot), 1), -1).view(np.uint8)

    def fetch(ids: np.ndarray) -> np.ndarray:
        places = slots[ids]
        out = held.take(places, axis=0, mode="clip")
        cold = np.flatnonzero(places < 0)
        if len(cold):
            cold = cold[np.argsort(ids[cold])]
            out[cold] = take(ids[cold])
        return out

    return fetch


def memmap(workload: Workload, memory_bytes: int, seconds: float) -> dict:
    """With the best cache of that size. Evicting the map's pages between batches is not timed."""
    source = mapped(workload)
    meter = Meter()
    fetch = cached(workload, source.take, np.argsort(-request_counts(workload))[: memory_bytes // workload.row_bytes])

    def serve(ids: np.ndarray) -> None:
        source.evict()
        with meter.running():
            fetch(ids)

    return timed_batches(workload, meter, seconds, serve)


def _windows(workload: Workload, most_rows: int) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """As many batches as fit, with their distinct rows."""
    batches: list[np.ndarray] = []
    rows = np.empty(0, np.int64)
    for ids in workload.batches():
        more = np.union1d(rows, ids)
        if len(more) > most_rows and batches:
            yield batches, rows
            batches = []
            more = np.unique(ids)
        batches.append(ids)
        rows = more
    yield batches, rows


def scan(workload: Workload, memory_bytes: int, seconds: float) -> dict:
    """One pass over the table for each window of batches. Working out the windows is not timed."""
    table = workload.info
    row_bytes = workload.row_bytes
    meter = Meter()
    done = 0
    step = max(1, 4 * _MIB // row_bytes)
    largest = int(np.diff(workload.offsets).max())
    reader = _Direct(table["file"], 4, step * row_bytes)
    held = np.ones((max(memory_bytes // row_bytes, largest), row_bytes), np.uint8)
    out = np.ones((largest, row_bytes), np.uint8)

    def pick(rows: np.ndarray) -> Callable[[int, np.ndarray], None]:
        def work(number: int, buffer: np.ndarray) -> None:
            start = table["offset"] + number * reader.block_bytes
            skew = start % _PAGE
            os.preadv(reader.fd, [buffer[: -(-(skew + reader.block_bytes) // _PAGE) * _PAGE].data], start - skew)
            low, high = np.searchsorted(rows, [number * step, (number + 1) * step])
            block = buffer[skew : skew + reader.block_bytes].reshape(step, row_bytes)
            block.take(rows[low:high] - number * step, axis=0, out=held[low:high], mode="clip")

        return work

    for batches, rows in _windows(workload, len(held)):
        places = [np.searchsorted(rows, ids) for ids in batches]
        with meter.running():
            reader.each_block(table["bytes"], pick(rows))
            for index in places:
                held.take(index, axis=0, out=out[: len(index)], mode="clip")
        done += sum(map(len, batches))
        if done and meter.seconds > seconds:
            break
    return meter.result(done / int(workload.offsets[-1]))
