"""The lookup between the ids in the imported files and row numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InvalidInputError, NotFoundError, OutOfRangeError
from ..storage.names import IDS, ORDER

if TYPE_CHECKING:
    from ..database import Database
    from ..snapshot import Snapshot


class IdMap:
    """Translates between a store's row numbers and the ids that its nodes had before import.

    Lookups read the store and hold nothing in memory. Where the ids were 0 to n - 1 already, the store has no map,
    and this is the identity.
    """

    def __init__(self, db: Database | Snapshot) -> None:
        snapshot = db._snapshot_of((IDS, ORDER) if IDS in db else ("x", "graph"))
        self._ids = snapshot.table(IDS) if IDS in snapshot else None
        self._order = snapshot.table(ORDER) if ORDER in snapshot else None
        self._is_text = self._ids is not None and len(self._ids.shape) == 2
        if self._ids is not None:
            self._count = len(self._ids)
        elif "x" in snapshot.tables():
            self._count = len(snapshot.table("x"))
        elif "graph" in snapshot.graphs():
            self._count = snapshot.graph("graph").num_dst
        else:
            raise NotFoundError(f"{db._store.root} has no id map: it lacks {IDS}, x and graph")
        self._live = self._count if self._order is None else len(self._order)

    def __len__(self) -> int:
        return self._count

    def to_ids(self, rows: Any) -> np.ndarray:
        """The original id of each row, as int64 or str, in the shape of `rows`. An erased one raises NotFoundError."""
        rows = _integers(np.asarray(rows), "row numbers")
        if (outside := rows[(rows < 0) | (rows >= self._count)]).size:
            raise OutOfRangeError(f"row {outside[0]} is outside the {self._count:,} nodes")
        ids = self._read(rows.reshape(-1)).reshape(rows.shape)
        if self._live < self._count:
            blank = ids == np.zeros((), ids.dtype)
            if (erased := rows[blank][self._find(ids[blank]) != rows[blank]]).size:
                raise NotFoundError(f"node {erased[0]} was erased, and has no id; {ORDER} lists the nodes that have")
        return np.char.decode(ids, "utf-8") if self._is_text and ids.size else ids

    def to_rows(self, ids: Any) -> np.ndarray:
        """The row number of each id, in the shape of `ids`. An unknown id raises `NotFoundError`."""
        ids = np.asarray(ids)
        if self._is_text:
            wanted = ids if ids.dtype.kind == "S" else np.char.encode(ids.astype(str), "utf-8")
        else:
            wanted = _integers(ids, "this store's ids")
        rows = self._find(wanted.reshape(-1)).reshape(ids.shape)
        if (unknown := ids[rows < 0]).size:
            raise NotFoundError(f"no node has the id {unknown.tolist()[0]!r}")
        return rows

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if self._ids is None:
            return rows
        ids = self._ids.gather(rows)
        return ids.view(f"S{ids.shape[1]}")[:, 0] if self._is_text else ids

    def _row_at(self, ranks: np.ndarray) -> np.ndarray:
        return ranks if self._order is None else self._order.gather(ranks)

    def _find(self, ids: np.ndarray) -> np.ndarray:
        """Row numbers, or -1: a binary search for all ids at once, one gather a step."""
        if self._live == 0 or len(ids) == 0:
            return np.full(len(ids), -1, np.int64)
        ranks, span = np.zeros(len(ids), np.int64), self._live
        while span > 1:
            half = span // 2
            ranks += half * (self._read(self._row_at(ranks + half)) <= ids)
            span -= half
        rows = self._row_at(ranks)
        return np.where(self._read(rows) == ids, rows, -1)


def _integers(values: np.ndarray, what: str) -> np.ndarray:
    if values.size and values.dtype.kind not in "iu":
        raise InvalidInputError(f"{what} are integers, not {values.dtype}")
    return values.astype(np.int64)
