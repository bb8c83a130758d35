"""What users would otherwise put under PyG's loader, with the same memory; and the same reads on other devices."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import featuredb

from . import baselines, streams
from .measure import Meter
from .workload import Workload

_ROWS_AT_ONCE = 1 << 16
_LANCE_THREADS = (8, 32, 128)


class AssumedDevice(NamedTuple):
    read_bytes_per_second: float
    written_bytes_per_second: float
    requests_per_second: float

    def least_seconds(self, row: dict[str, Any]) -> float:
        reading = row["bytes_read"] / self.read_bytes_per_second
        writing = row["bytes_written"] / self.written_bytes_per_second
        return max(reading + writing, row["requests"] / self.requests_per_second)


_DEVICES = {"consumer NVMe": AssumedDevice(3.5e9, 1e9, 400e3), "cloud volume": AssumedDevice(125e6, 125e6, 3000)}


def projected(row: dict[str, Any]) -> dict[str, float]:
    """The least seconds that each device would need for these bytes and requests."""
    return {name: device.least_seconds(row) for name, device in _DEVICES.items()}


def _requests(path: Path) -> int:
    """That the file's block device has served, to any process; 0 if it does not say."""
    device = path.stat().st_dev
    counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    if not counts.exists():
        return 0
    reads, _, _, _, writes, *_ = counts.read_text().split()
    return int(reads) + int(writes)


def loader(workload: Workload, fanout: list[int], options: dict | None) -> dict:
    before = _requests(workload.store)
    result = streams.loader(workload, fanout, options, is_tuned=True)
    return result | {"requests": 0 if options is None else _requests(workload.store) - before}


def _fetching(
    workload: Workload, fanout: list[int], memory_bytes: int, seconds: float, source: baselines.Evictable
) -> dict:
    """Only the rows are timed, as if workers hid all the sampling. The nodes of highest degree stay in memory."""
    graph = featuredb.open(workload.store).graph()
    seeds = workload.seeds
    meter = Meter()
    hottest = np.argsort(-graph.degree(np.arange(graph.num_dst)))[: memory_bytes // workload.row_bytes]
    fetch = baselines.cached(workload, source.take, hottest)
    requests = 0
    done = 0
    for sample in graph.sample_many(seeds, fanout, 0):
        source.evict()
        before = _requests(workload.store)
        with meter.running():
            fetch(sample.n_id)
        requests += _requests(workload.store) - before
        done += 1
        if meter.seconds > seconds:
            break
    return meter.result(done / len(seeds)) | {"requests": requests * len(seeds) / done}


def over_memmap(workload: Workload, fanout: list[int], memory_bytes: int, seconds: float) -> dict:
    return _fetching(workload, fanout, memory_bytes, seconds, baselines.mapped(workload))


def write_lance(workload: Workload, folder: Path) -> None:
    import lance
    import pyarrow as pa

    table = featuredb.open(workload.store).table(workload.table, cache=0)
    width = workload.width
    schema = pa.schema({"x": pa.list_(pa.from_numpy_dtype(table.dtype), width)})
    columns = (table[at : at + _ROWS_AT_ONCE].reshape(-1) for at in range(0, len(table), _ROWS_AT_ONCE))
    batches = (pa.record_batch([pa.FixedSizeListArray.from_arrays(column, width)], schema=schema) for column in columns)
    lance.write_dataset(batches, folder, schema, max_rows_per_file=len(table))
    os.sync()


def over_lance(workload: Workload, fanout: list[int], memory_bytes: int, seconds: float, folder: Path) -> dict:
    """`take` from one file, with the ids sorted, and the best of several numbers of I/O threads."""
    import lance

    def evict() -> None:
        for path in folder.glob("data/*"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def taker(threads: int) -> Callable[[np.ndarray], np.ndarray]:
        os.environ["LANCE_IO_THREADS"] = str(threads)
        dataset = lance.dataset(folder)
        return lambda ids: (
            dataset.take(ids, ["x"])["x"].combine_chunks().values.to_numpy().view(np.uint8).reshape(len(ids), -1)
        )

    def trial_seconds(threads: int) -> float:
        take = taker(threads)
        ids = np.sort(next(workload.batches()))
        evict()
        started = time.perf_counter()
        take(ids)
        return time.perf_counter() - started

    source = baselines.Evictable(taker(min(_LANCE_THREADS, key=trial_seconds)), evict)
    return _fetching(workload, fanout, memory_bytes, seconds, source)
