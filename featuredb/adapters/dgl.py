"""DGL's GraphBolt: minibatches whose features are streamed, and a table as a feature. See docs/dgl.md."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .. import Database, InvalidInputError, Table
from .._arrays import as_array, as_tensor
from ..io.workers import PendingCall, Workers
from ._graphbolt import StreamLoader
from ._rows import are_host_ids, host_rows

if TYPE_CHECKING or importlib.util.find_spec("dgl"):
    from dgl.graphbolt import Feature as _Base
else:  # the class needs nothing of DGL's, though GraphBolt's caches check the base of what they wrap
    _Base = object

__all__ = ["Feature", "StreamLoader"]

_READ_THREADS = 4


@functools.lru_cache(maxsize=1)
def _readers(pid: int) -> Workers:
    """One pool for each process, since a forked child inherits none of the threads."""
    return Workers(_READ_THREADS)


class _Future:
    """GraphBolt's kind of future."""

    def __init__(self, rows: PendingCall[np.ndarray], device: torch.device) -> None:
        self._rows = rows
        self._device = device

    def wait(self) -> torch.Tensor:
        return as_tensor(self._rows.result()).to(self._device)  # here, so that it uses the caller's stream


class Feature(_Base):
    """A GraphBolt feature that reads `table`. To `update` it, also give the `db` that holds it, open for writing."""

    def __init__(self, table: Table, *, db: Database | None = None, metadata: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise InvalidInputError(f'expected a table such as db["x"], not {table!r:.60}')
        self._table = table
        self._db = db
        self._metadata = dict(metadata or {})

    def __repr__(self) -> str:
        return f"Feature({self._table!r})"

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at `ids`, on their device; or all of them."""
        if ids is not None and are_host_ids(ids):
            return host_rows(self._table, ids)
        rows = self._table[:] if ids is None else self._table.gather(ids)
        return rows if isinstance(rows, torch.Tensor) else as_tensor(rows)

    def read_async(self, ids: torch.Tensor) -> Iterator[_Future]:
        """One stage, which starts the read on another thread and yields an object whose `wait()` gives the rows."""
        own_ids = as_array(ids, "ids").copy()
        yield _Future(_readers(os.getpid()).submit(self._table.gather, own_ids), ids.device)

    def read_async_num_stages(self, ids_device: torch.device) -> int:
        return 1

    def size(self) -> torch.Size:
        """The shape of one row."""
        return torch.Size(self._table.shape[1:])

    def count(self) -> int:
        return len(self._table)

    def metadata(self) -> dict[str, Any]:
        return self._metadata

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Write the rows at `ids`, or replace the table, in one durable transaction. Later reads see it."""
        name = self._table.name
        if self._db is None:
            raise InvalidInputError(f'a table is read-only; to update it, make Feature(db["{name}"], db=db)')
        with self._db.write() as tx:
            if ids is None:
                tx.put(name, value)
            else:
                tx.update(name, ids, value)
        *_, cache, threads = self._table._arguments
        self._table = self._db.table(name, self._table.stats.io, cache, threads=threads)
