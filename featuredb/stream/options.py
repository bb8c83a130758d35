"""What a stream was asked for, and what that allows for its tables on this machine."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import as_array, as_flat_ids, check_range, slices_of, whole_number
from .._sizes import Size, format_size, parse_size
from ..delivery.device import DeviceTier
from ..delivery.hot import device_bytes_of
from ..errors import InvalidInputError, StorageError
from ..io import backend, fs
from ..io.threads import Threads, local_ranks
from ..storage.records import TableRecord
from ..storage.state import State

ID_STEP = 1 << 18
"""How many ids of a long list are handled at once."""
_MAX_PREFETCH = 1024
_LARGE_TABLE_BYTES = 1 << 40  # so large that no share of it rounds to nothing


class Budget(NamedTuple):
    """In bytes."""

    memory: int
    disk: int
    device: int


def default_memory() -> int:
    return backend.memory_limit() // 4 // local_ranks()


def _checked_hot(hot: Any, table: str | None, state: State) -> dict[str, np.ndarray]:
    if hot is None:
        return {}
    if not isinstance(hot, Mapping) and table is None:
        raise InvalidInputError("without table=, hot must be a dict of ids by table name")
    lists: dict[Any, Any] = dict(hot) if isinstance(hot, Mapping) else {table: hot}
    for name, given in lists.items():
        rows = state.find("table", name).rows
        if table not in (None, name):
            raise InvalidInputError(f"hot names table {name!r}, but the stream reads only {table!r}")
        ids = given if isinstance(given, np.ndarray) else as_array(given, "hot")  # a memmap stays one
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            ids = as_flat_ids(given, "hot")
        lists[name] = ids
        for part in slices_of(ids, ID_STEP):
            check_range(as_flat_ids(part, "hot"), rows, f"table {name!r}, in hot")
    return lists


def scratch_folder(root: Path, scratch: Any) -> Path | None:
    """The one given; or else the store's or the temporary one, if either is writable and on a disk."""
    if scratch is None:
        folders = (root, Path(os.environ.get("TMPDIR") or "/var/tmp"))
        return next((f for f in folders if os.access(f, os.W_OK | os.X_OK) and not fs.is_in_memory(f)), None)
    if not isinstance(scratch, str | os.PathLike) or not os.fspath(scratch) or "\0" in os.fspath(scratch):
        raise InvalidInputError(f"scratch must name a folder, and {scratch!r} does not")
    folder = Path(os.path.realpath(os.path.expanduser(scratch)))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        code = errno.EACCES if folder.is_dir() else errno.ENOENT
        raise StorageError(code, f"scratch must be a folder that this user can write to, and {folder} is not")
    return folder


@dataclass(frozen=True)
class Options:
    table: str | None
    memory: Size | None
    disk: Size | None
    hot: dict[str, np.ndarray]
    scratch: Path | None
    """None if it was not given, and no folder will do."""
    prefetch: int
    device: DeviceTier | None
    device_memory: Size
    io: str
    share: bool
    threads: Threads

    @property
    def kept_buffers(self) -> int:
        """Of each kind: for the batches that are read ahead, the caller's, and the one before that."""
        return self.prefetch + 2

    def maps(self, tables: Sequence[TableRecord], beside_bytes: int = 0) -> bool:
        """Whether to map these tables, in a process that has mapped `beside_bytes` of others."""
        budget = self.budget(sum(t.nbytes for t in tables))
        table_bytes = sum(t.stored_bytes for t in tables)
        if budget.device:
            return False
        if self.memory is None:
            return self.io == "mmap" or (self.io == "auto" and backend.fits_in_memory(table_bytes + beside_bytes))
        fits = table_bytes <= budget.memory
        if self.io == "mmap" and not fits:
            raise InvalidInputError(
                f'io="mmap" would hold {format_size(table_bytes)} of tables, which is more than '
                f"memory={self.memory!r}; leave one of the two out"
            )
        return fits and self.io in ("auto", "mmap")

    def budget(self, table_bytes: int) -> Budget:
        memory = default_memory() if self.memory is None else parse_size(self.memory, "memory", table_bytes)
        if self.disk is not None:
            disk = parse_size(self.disk, "disk", table_bytes)
        else:
            disk = min(table_bytes, fs.free_bytes(self.scratch) // 2 // local_ranks()) if self.scratch else 0
        return Budget(memory, disk, device_bytes_of(self.device, self.device_memory, table_bytes))


def check_options(
    root: Path,
    state: State,
    table: str | None,
    *,
    memory: Size | None,
    disk: Size | None,
    hot: Any,
    scratch: str | os.PathLike[str] | None,
    prefetch: int,
    device: Any,
    device_memory: Size,
    io: str,
    share: bool | None,
    threads: Any = None,
) -> Options:
    if share not in (None, True, False):
        raise InvalidInputError(f"share must be True, False or None, not {share!r}")
    options = Options(
        table,
        memory,
        disk,
        _checked_hot(hot, table, state),
        scratch_folder(root, scratch),
        min(whole_number(prefetch, "prefetch"), _MAX_PREFETCH),
        DeviceTier.of(device),
        device_memory,
        backend.check_io(io),
        local_ranks() > 1 if share is None else share,
        Threads.of(threads),
    )
    if options.budget(_LARGE_TABLE_BYTES).device and io == "mmap":
        raise InvalidInputError('device_memory holds hot rows, and io="mmap" has none; leave one of the two out')
    if table is not None:
        options.maps([state.find("table", table)])
    return options
