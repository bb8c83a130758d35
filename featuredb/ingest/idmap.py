"""The lookup between the ids in the imported files and row numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InvalidInputError, NotFoundError, OutOfRangeError
from ..storage.names import IDS, LONG_IDS, ORDER, long_rows, node_types, owner_of, table_name

if TYPE_CHECKING:
    from ..database import Database
    from ..snapshot import Snapshot
    from ..table import Table

_SEARCH_IDS = 1 << 15  # bounds the memory of a search among long ids


class IdMap:
    """Translates between a store's row numbers and the ids that its nodes had before import.

    Lookups read the store and hold nothing in memory. Where the ids were 0 to n - 1 already, the store has no map,
    and this is the identity.

    `node_type` is None for nodes without a type.

    Example:
        rows = IdMap(db).to_rows(["ana", "bo"])
    """

    _ids: Table | None = None
    _order: Table | None = None
    _long: Table | None = None
    _is_text = False

    def __init__(self, db: Database | Snapshot, node_type: str | None = None) -> None:
        """`node_type` may be left out if the nodes have none, or only one type has a map. Raises NotFoundError."""
        own = node_type or _only_type(db)
        names = [table_name(own, leaf) for leaf in (IDS, ORDER, LONG_IDS)]
        if names[0] not in db:
            self._count = self._live = _node_count(db, own)
            return
        snapshot = db._snapshot_of(names)
        self._ids, self._order, self._long = (snapshot.table(name) if name in snapshot else None for name in names)
        assert self._ids is not None
        self._is_text, self._count = len(self._ids.shape) == 2, len(self._ids)
        self._live = self._count if self._order is None else len(self._order)

    @classmethod
    def _identity(cls, count: int) -> IdMap:
        ids = cls.__new__(cls)
        ids._count = ids._live = count
        return ids

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<featuredb.ingest.IdMap of {self._count:,} nodes, with {'text' if self._is_text else 'integer'} ids>"

    def to_ids(self, rows: ArrayLike) -> np.ndarray:
        """The original id of each row, as int64 or str, in the shape of `rows`.

        Raises:
            OutOfRangeError: a row is past the last node.
            NotFoundError: a node was erased.

        Example:
            names = IdMap(db).to_ids([0, 1])
        """
        rows = _integers(np.asarray(rows), "row numbers")
        if (outside := rows[(rows < 0) | (rows >= self._count)]).size:
            raise OutOfRangeError(f"row {outside[0]} is outside the {self._count:,} nodes")
        ids = self._read(rows.reshape(-1)).reshape(rows.shape)
        if self._live < self._count:
            blank = ids == np.zeros((), ids.dtype)
            if (erased := rows[blank][self._search(ids[blank])[0] != rows[blank]]).size:
                raise NotFoundError(f"node {erased[0]} was erased, and has no id; {ORDER} lists the nodes that have")
        return np.char.decode(ids, "utf-8") if self._is_text and ids.size else ids

    def to_rows(self, ids: ArrayLike) -> np.ndarray:
        """The row number of each id, in the shape of `ids`.

        Raises:
            NotFoundError: no node has one of them.

        Example:
            rows = IdMap(db).to_rows(["ana", "bo"])
        """
        ids = np.asarray(ids)
        if self._is_text:
            wanted = ids if ids.dtype.kind == "S" else np.char.encode(ids.astype(str), "utf-8")
        else:
            wanted = _integers(ids, "this store's ids")
        rows = self._search(wanted.reshape(-1))[0].reshape(ids.shape)
        if (unknown := ids[rows < 0]).size:
            raise NotFoundError(f"no node has the id {unknown.tolist()[0]!r}")
        return rows

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if self._ids is None:
            return rows
        ids = self._ids.gather(rows)
        if not self._is_text:
            return ids
        if self._long is not None and len((found := long_rows(ids))[0]):
            ids = np.pad(ids, [(0, 0), (0, self._long.shape[1] - ids.shape[1])])
            ids[found[0]] = self._long.gather(found[1])
        return ids.view(f"S{ids.shape[1]}")[:, 0]

    def _row_at(self, ranks: np.ndarray) -> np.ndarray:
        return ranks if self._order is None else self._order.gather(ranks)

    def _search(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers or -1, and how many ids are below each: a binary search for many at once, one gather a step."""
        rows, below = np.full(len(ids), -1, np.int64), np.zeros(len(ids), np.int64)
        for first in range(0, len(ids) if self._live else 0, _SEARCH_IDS):
            part, span = slice(first, first + _SEARCH_IDS), self._live
            wanted, ranks = ids[part], below[part]
            while span > 1:
                half = span // 2
                ranks += half * (self._read(self._row_at(ranks + half)) <= wanted)
                span -= half
            found = self._read(nearest := self._row_at(ranks))
            rows[part] = np.where(found == wanted, nearest, -1)
            ranks += found < wanted
        return rows, below


def _only_type(db: Database | Snapshot) -> str:
    if any(name in db for name in (IDS, "x", "graph")):
        return ""
    types = [owner_of(name) for name in db.tables() if name.endswith("/" + IDS)]
    if len(types) > 1:
        raise NotFoundError(f"{db._store.root} has an id map for each of {', '.join(types)}; name the node type")
    return next(iter(types), "")


def _node_count(db: Database | Snapshot, node_type: str) -> int:
    if (x := table_name(node_type, "x")) in db.tables():
        return len(db[x])
    for name in db.graphs():
        if node_type in (types := node_types(name)) and (node_type or name == "graph"):
            return db.graph(name).num_dst if types[1] == node_type else db.graph(name).num_src
    raise NotFoundError(f"{db._store.root} has no id map: it lacks {table_name(node_type, IDS)}, {x} and their graph")


def _integers(values: np.ndarray, what: str) -> np.ndarray:
    if values.size and values.dtype.kind not in "iu":
        raise InvalidInputError(f"{what} are integers, not {values.dtype}")
    return values.astype(np.int64)
