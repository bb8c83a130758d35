"""Table: what users read rows from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import as_array, as_flat_ids, as_ids, as_tensor, check_range, is_tensor
from ._sizes import Size, parse_size
from .errors import InvalidInputError
from .io.backend import check_io
from .io.buffers import BufferPool
from .io.stats import Counters, Stats
from .io.threads import Threads
from .storage.records import TableRecord
from .storage.rows import Rows
from .storage.store import Store

if TYPE_CHECKING:
    from torch import Tensor

_POOLED_BUFFERS = 2  # the caller may still hold one result while it asks for the next
_POOLED_BYTES = 512 << 20
_WARM_STEP_BYTES = 32 << 20


def _reopen(store: Store, name: str, *arguments: Any) -> Table:
    with store.reopening(f"table {name!r}"):
        return Table(store, name, *arguments)


class Table:
    """A table as of one commit; get one from `db[name]` or `db.table(name, ...)`.

    Later commits, `compact` and `gc` do not change it. Threads may share it, and it survives fork and pickling.
    """

    def __init__(
        self, store: Store, name: str, record: TableRecord, io: str, cache: Size | None, threads: int | None
    ) -> None:
        cache_bytes = 0 if cache is None else parse_size(cache, "cache", record.nbytes)
        self._threads = Threads(threads)
        self._arguments = (store, name, record, io, cache, threads)
        self._name = name
        self._record = record
        self._shape = record.shape
        self._dtype = record.numpy_dtype
        self._rows = Rows(store.data, name, record, check_io(io), may_map=cache is None)
        self._has_cache = cache_bytes > 0
        self._rows.add_cache(cache_bytes)
        if not cache_bytes:
            self._rows.copy_in_place()
        self._buffers = BufferPool(_POOLED_BUFFERS, _POOLED_BYTES)
        self._counters = Counters()

    def __reduce__(self) -> tuple:
        return _reopen, self._arguments

    def __repr__(self) -> str:
        as_codec = f" as {self.codec}" if self.codec else ""
        return f"<featuredb.Table {self._name!r} {self._dtype} {self._shape}{as_codec}>"

    def __len__(self) -> int:
        return self._shape[0]

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def nbytes(self) -> int:
        """Of the rows that it gives, whatever the codec."""
        return self._record.nbytes

    @property
    def codec(self) -> str | None:
        """How its rows are stored, such as "int8"; None if they are stored as they are."""
        return self._record.codec_name

    @property
    def stored_bytes(self) -> int:
        """What its rows take on disk once it is compact. That is `nbytes`, unless it has a codec."""
        return self._record.stored_bytes

    @property
    def stats(self) -> Stats:
        return Stats(self._rows.backend.io, self._rows.backend.reason, **self._counters.read())

    @overload
    def gather(self, ids: Tensor, out: None = None) -> Tensor: ...
    @overload
    def gather(self, ids: ArrayLike, out: Tensor) -> Tensor: ...
    @overload
    def gather(self, ids: ArrayLike, out: np.ndarray | None = None) -> np.ndarray: ...
    def gather(self, ids: ArrayLike, out: np.ndarray | Tensor | None = None) -> np.ndarray | Tensor:
        """The rows `array[ids]`, checked against their checksums; a tensor if `ids` is one.

        `out` is a contiguous array or CPU tensor of exactly that shape and dtype. It is filled and returned, and
        holds nothing of use after an error.

        Raises:
            OutOfRangeError: an id is negative, or past the last row.
            CorruptionError: a page does not match its checksum.

        Example:
            rows = x.gather([3, 1, 3])
        """
        wanted = as_ids(ids)
        shape = wanted.shape + self._shape[1:]
        if out is None:
            rows = self._buffers.empty(shape, self._dtype)
        else:
            rows = self._checked_out(out, shape)
            if np.may_share_memory(wanted, rows):
                wanted = wanted.copy()
        self._rows.gather(wanted.reshape(-1), rows, self._counters, self._threads)
        if out is not None:
            return out
        return as_tensor(rows).to(cast("Tensor", ids).device) if is_tensor(ids) else rows

    def _checked_out(self, out: Any, shape: tuple[int, ...]) -> np.ndarray:
        is_on_host = out.device.type == "cpu" if is_tensor(out) else isinstance(out, np.ndarray)
        if not is_on_host:
            raise InvalidInputError(f"out must be an ndarray or a CPU tensor, not {out!r:.60}")
        array = as_array(out, "out")
        if array.shape != shape or array.dtype != self._dtype:
            raise InvalidInputError(f"out is {array.dtype} {array.shape}, but the rows are {self._dtype} {shape}")
        if not (array.flags.c_contiguous and array.flags.writeable):
            raise InvalidInputError("out must be contiguous and writable")
        return array

    def __getitem__(self, key: Any) -> Any:
        """`x[ids]`, `x[i]`, or `x[lo:hi:step]`. Slices follow Python's rules; ids must be in range."""
        if isinstance(key, tuple):
            raise InvalidInputError(f"a table takes one index, for its rows, not {key!r:.60}; write x[ids][:, ...]")
        if not isinstance(key, slice):
            rows: Any = self.gather(key)
            return rows if rows.ndim else rows[()]
        try:
            start, stop, step = key.indices(len(self))
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"cannot take {key}: {error}") from error
        if step != 1:
            return self.gather(np.arange(start, stop, step))
        stop = max(start, stop)
        rows = self._buffers.empty((stop - start, *self._shape[1:]), self._dtype)
        self._rows.read(start, stop, rows, self._counters)
        return rows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise InvalidInputError("reading a table copies it; view() maps it instead")
        return self[:].astype(dtype or self._dtype, copy=False)

    def view(self, *, check: bool = True) -> np.ndarray:
        """The whole table, memory-mapped and read-only. Unless `check` is False, every page is read and checked first;
        damage that comes later is not seen.

        Raises:
            CorruptionError: a page does not match its checksum.
            InvalidInputError: it has a codec; or it was appended to or updated, and not compacted since.

        Example:
            column_means = x.view().mean(axis=0)
        """
        return self._rows.view(bool(check))

    def warm(self, ids: ArrayLike) -> None:
        """Load the rows `ids` into the cache, such as the nodes of highest degree. Give no more than it holds.

        Raises:
            InvalidInputError: the table was opened without a cache.

        Example:
            db.table("x", cache="10%").warm(np.argsort(-g.degree(np.arange(len(x))))[:20])
        """
        if not self._has_cache:
            raise InvalidInputError(f'there is no cache to warm; open one with db.table({self._name!r}, cache="1GiB")')
        wanted = np.unique(as_flat_ids(ids))
        check_range(wanted, len(self), self._rows.label)
        step = max(1, _WARM_STEP_BYTES // max(1, self._record.decoded_row_bytes))
        for part in np.split(wanted, range(step, len(wanted), step)):
            rows = self._buffers.empty(part.shape + self._shape[1:], self._dtype)
            for _ in range(2):  # the second read marks the rows as used, so that one-off rows go before them
                self._rows.gather(part, rows)
