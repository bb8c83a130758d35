"""An epoch of trainable rows from disk, beside torch's in RAM and a memmap's."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import featuredb

from .measure import Meter, keep_freed_memory, resident_bytes
from .workload import pareto_weights

COLUMNS = 64
ROW_BYTES = 2 * 4 * COLUMNS
"""With Adagrad's state."""
_THIRD_IDS = 4096  # of a batch: two of power-law ids, and one of uniform ones
_ROWS_PER_BATCH = 4000
_LEAST_BATCHES = 4
_CHUNK_ROWS = 1 << 16
_RATE = 0.1
_DEVIATION = 0.1
_EPS = 1e-10
_NAME = "emb"


class Schedule(NamedTuple):
    """The batches grow in number with the rows, so that a row is used as often at any size."""

    folder: Path
    rows: int

    @property
    def batch_count(self) -> int:
        return max(self.rows // _ROWS_PER_BATCH, _LEAST_BATCHES)

    @property
    def id_count(self) -> int:
        return 3 * _THIRD_IDS * self.batch_count

    def batches(self) -> Iterator[np.ndarray]:
        with (self.folder / "ids").open("rb") as file:
            for _ in range(self.batch_count):
                yield np.fromfile(file, np.int64, 3 * _THIRD_IDS)


def _backward(rows: Any) -> None:
    """BPR, the cheapest model there is, so that it hides as little as possible."""
    import torch

    user, liked, other = rows.chunk(3)
    torch.nn.functional.softplus((user * (other - liked)).sum(1)).sum().backward()


def prepare(schedule: Schedule, seed: int) -> None:
    """The table has had a step, so that its state is on disk too, as in any epoch but the first."""
    from featuredb.adapters.torch import Embedding

    schedule.folder.mkdir()
    rng = np.random.default_rng(seed)
    mass = np.cumsum(pareto_weights(schedule.rows, rng))
    with (schedule.folder / "ids").open("wb") as file:
        for _ in range(schedule.batch_count):
            popular = np.searchsorted(mass, np.sort(rng.random(2 * _THIRD_IDS)) * mass[-1])
            np.concatenate([rng.permutation(popular), rng.integers(schedule.rows, size=_THIRD_IDS)]).tofile(file)
    del mass
    db = featuredb.open(schedule.folder / "emb.fdb", "a")
    with Embedding(db, _NAME, dim=COLUMNS, rows=schedule.rows, init=_DEVIATION, lr=_RATE, memory="10%") as emb:
        for batch in emb.stream([next(schedule.batches())]):
            _backward(batch.features)
            emb.step()
    db.gc()


def memory_bytes(schedule: Schedule, options: dict[str, Any]) -> int:
    from featuredb.adapters.torch import Embedding

    with Embedding(featuredb.open(schedule.folder / "emb.fdb"), _NAME, **options) as emb:
        return emb.explain()["memory_budget"]


def ours(schedule: Schedule, options: dict[str, Any]) -> dict:
    """From opening the table until its commit is durable."""
    import torch

    from featuredb.adapters.torch import Embedding

    torch.set_num_threads(1)
    keep_freed_memory()
    _backward(torch.zeros(3 * _THIRD_IDS, COLUMNS, requires_grad=True))  # so that torch's own memory is there before
    db = featuredb.open(schedule.folder / "emb.fdb", "a")
    meter = Meter()
    before = resident_bytes()
    with meter.running(), Embedding(db, _NAME, **options) as emb:
        for batch in emb.stream(schedule.batches()):
            _backward(batch.features)
            emb.step()
    db.gc()
    stats = emb.stats
    return meter.result() | {"rss_before_bytes": before, "missed_share": 1 - stats.cache_hits / stats.rows}


def in_ram(schedule: Schedule, threads: int) -> dict:
    """In huge pages, and with glibc's allocator tuned. It neither loads nor saves within its time."""
    import torch

    torch.set_num_threads(threads)
    torch.sparse.check_sparse_tensor_invariants.disable()
    keep_freed_memory()
    weights = torch.from_numpy(np.array(featuredb.open(schedule.folder / "emb.fdb").table(_NAME, cache=0)[:]))
    layer = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    optimizer = torch.optim.Adagrad(layer.parameters(), _RATE)
    optimizer.state[layer.weight]["sum"] = torch.from_numpy(np.full(weights.shape, 0, np.float32))
    meter = Meter()
    with meter.running():
        for ids in schedule.batches():
            _backward(layer(torch.from_numpy(ids)))
            optimizer.step()
            optimizer.zero_grad()
    return meter.result()


def over_memmap(schedule: Schedule, memory_bytes: int, seconds: int) -> dict:
    """A row lies beside its state, and each batch asks ahead for its pages. They are written back and evicted whenever
    they fill `memory_bytes`, as a kernel with that much would have to. It is timed on its first batches."""
    import torch

    torch.set_num_threads(1)
    keep_freed_memory()
    table = featuredb.open(schedule.folder / "emb.fdb").table(_NAME, cache=0)
    path = schedule.folder / "memmap"
    with path.open("w+b") as file:
        path.unlink()
        for first in range(0, len(table), _CHUNK_ROWS):
            rows = table[first : first + _CHUNK_ROWS]
            file.write(np.stack([rows, np.zeros_like(rows)], 1).data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0)
        mapping.madvise(mmap.MADV_RANDOM)
        stored = np.frombuffer(mapping, np.float32).reshape(-1, 2, COLUMNS)
        is_resident = np.zeros(len(mapping) // mmap.PAGESIZE + 1, bool)

        def evict() -> None:
            mapping.flush()
            mapping.madvise(mmap.MADV_DONTNEED)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            is_resident[:] = False

        evict()
        meter = Meter()
        done = 0
        for ids in schedule.batches():
            with meter.running():
                distinct, places = np.unique(ids, return_inverse=True)
                pages = np.unique(distinct * ROW_BYTES // mmap.PAGESIZE)
                for page in pages[~is_resident[pages]].tolist():
                    mapping.madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, 1)
                is_resident[pages] = True
                held = torch.from_numpy(stored[distinct])
                weights = held[:, 0].clone().requires_grad_()
                _backward(weights.index_select(0, torch.from_numpy(places)))
                assert weights.grad is not None
                held[:, 1].addcmul_(weights.grad, weights.grad)
                held[:, 0].addcdiv_(weights.grad, held[:, 1].sqrt() + _EPS, value=-_RATE)
                stored[distinct] = held.numpy()
                done += 1
                if np.count_nonzero(is_resident) * mmap.PAGESIZE >= memory_bytes or done == schedule.batch_count:
                    evict()
            if meter.seconds > seconds and not is_resident.any():
                break
    return meter.result(done / schedule.batch_count)
