"""The lookup between the ids in the imported files and row numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import schema
from .._arrays import among, whole_number
from ..errors import InvalidInputError, NotFoundError, OutOfRangeError
from ..snapshot import Snapshot
from ..storage import meanings
from ..storage.names import long_rows
from ..storage.state import State

if TYPE_CHECKING:
    from ..database import Database

_SEARCH_IDS = 1 << 15  # bounds the memory of a search among long ids


class _Searched(NamedTuple):
    rows: np.ndarray  # -1 for an id that no node has
    ranks: np.ndarray  # how many of the store's ids are below each


class IdMap:
    """Translates between a store's row numbers and the ids that its nodes had before import.

    Lookups read the store, and hold in memory only which nodes were erased. Where the ids were 0 to n - 1 already, the
    store has no map, and this is the identity.

    `node_type` is None or "" for nodes without a type.

    Example:
        rows = IdMap(db).to_rows(["ana", "bo"])
    """

    def __init__(self, db: Database | Snapshot, node_type: str | None = None) -> None:
        """`node_type` may be left out if the nodes have none, or only one type has a map. Raises NotFoundError."""
        node_type = _only_type(db._state) if node_type is None else node_type

        def tables(state: State) -> tuple[Snapshot, list[str | None]]:
            roles = (meanings.ID_MAP, meanings.ID_ORDER, meanings.LONG_ID_MAP)
            names = [schema.with_role(state, role, node_type) for role in roles]
            return Snapshot(db._store, state.only(names)), names

        snapshot, names = db._with_state(tables)
        self._count = schema.find_node_type(snapshot._state, node_type).count
        self._erased = snapshot.schema.erased(node_type)
        self._ids, self._order, self._long = (snapshot.table(name) if name and names[0] else None for name in names)
        self._is_text = self._ids is not None and len(self._ids.shape) == 2
        self._mapped = self._count if self._ids is None else len(self._ids)
        """Later nodes were added by row, and have no id."""
        if self._ids is None:
            self._live = self._count - len(self._erased)
        else:
            self._live = self._mapped if self._order is None else len(self._order)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, node_id: object) -> bool:
        """Whether a node has this one id."""
        given = np.asarray(node_id)
        is_id = given.ndim == 0 and given.dtype.kind in ("iuSU" if self._is_text else "iu")
        return is_id and bool(self.to_rows(given, default=-1) >= 0)

    def __repr__(self) -> str:
        return f"<featuredb.ingest.IdMap of {self._count:,} nodes, with {'text' if self._is_text else 'integer'} ids>"

    def to_ids(self, rows: ArrayLike) -> np.ndarray:
        """The original id of each row, as int64 or str, in the shape of `rows`.

        Raises:
            OutOfRangeError: a row is past the last node.
            NotFoundError: a node was erased, or was added by row and has no id.

        Example:
            names = IdMap(db).to_ids([0, 1])
        """
        rows = _integers(np.asarray(rows), "row numbers")
        outside = rows[(rows < 0) | (rows >= self._count)]
        if outside.size:
            raise OutOfRangeError(f"row {outside[0]} is outside the {self._count:,} nodes")
        flat = rows.reshape(-1)
        nameless = flat[~self._has_id(flat)]
        if nameless.size:
            cause = "erased" if among(nameless[:1], self._erased)[0] else "added by row"
            raise NotFoundError(f"node {nameless[0]} was {cause}, so it has no id")
        ids = self._read(flat).reshape(rows.shape)
        return np.char.decode(ids, "utf-8") if self._is_text and ids.size else ids

    def to_rows(self, ids: ArrayLike, default: int | None = None) -> np.ndarray:
        """The row number of each id, in the shape of `ids`. An id that no node has gets `default`, if one is given.

        Raises:
            NotFoundError: no node has one of them, and there is no default.

        Example:
            rows = IdMap(db).to_rows(["ana", "bo"])
        """
        ids = np.asarray(ids)
        if self._is_text:
            wanted = ids if ids.dtype.kind == "S" else np.char.encode(ids.astype(str), "utf-8")
        else:
            wanted = _integers(ids, "this store's ids")
        rows = self._search(wanted.reshape(-1)).rows.reshape(ids.shape)
        if default is not None:
            return np.where(rows < 0, whole_number(default, "default", None), rows)
        unknown = ids[rows < 0]
        if unknown.size:
            raise NotFoundError(f"no node has the id {unknown.tolist()[0]!r}")
        return rows

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if self._ids is None:
            return rows
        ids = self._ids.gather(rows.clip(max=self._mapped - 1))
        ids[rows >= self._mapped] = 0
        if not self._is_text:
            return ids
        if self._long is not None:
            marked, long = long_rows(ids)
            if len(marked):
                ids = np.pad(ids, [(0, 0), (0, self._long.shape[1] - ids.shape[1])])
                ids[marked] = self._long.gather(long)
        return ids.view(f"S{ids.shape[1]}")[:, 0]

    def _has_id(self, rows: np.ndarray) -> np.ndarray:
        has_id = (rows < self._mapped) & ~among(rows, self._erased)
        if self._order is not None and self._live < self._mapped:
            ids = self._read(rows)
            blank = np.flatnonzero(has_id & (ids == np.zeros((), ids.dtype)))
            has_id[blank] = self._search(ids[blank]).rows == rows[blank]
        return has_id

    def _row_at(self, ranks: np.ndarray) -> np.ndarray:
        """Of the nodes that have an id, by rising id."""
        if self._ids is None:
            return ranks + np.searchsorted(self._erased - np.arange(len(self._erased)), ranks, "right")
        return ranks if self._order is None else self._order.gather(ranks)

    def _search(self, ids: np.ndarray) -> _Searched:
        """A binary search for many at once, one gather a step."""
        rows = np.full(len(ids), -1, np.int64)
        below = np.zeros(len(ids), np.int64)
        for first in range(0, len(ids) if self._live else 0, _SEARCH_IDS):
            part = slice(first, first + _SEARCH_IDS)
            wanted = ids[part]
            ranks = below[part]
            span = self._live
            while span > 1:
                half = span // 2
                ranks += half * (self._read(self._row_at(ranks + half)) <= wanted)
                span -= half
            nearest = self._row_at(ranks)
            found = self._read(nearest)
            rows[part] = np.where(found == wanted, nearest, -1)
            ranks += found < wanted
        return _Searched(rows, below)


def _only_type(state: State) -> str:
    mapped = [name for name in schema.ranked_node_types(state) if state.node_types[name].id_kind != "rows"]
    if "" in state.node_types or not mapped:
        return ""
    if len(mapped) > 1:
        raise NotFoundError(f"the store has an id map for each of {', '.join(sorted(mapped))}; name the node type")
    return mapped[0]


def _integers(values: np.ndarray, what: str) -> np.ndarray:
    if values.size and values.dtype.kind not in "iu":
        raise InvalidInputError(f"{what} are integers, not {values.dtype}")
    return values.astype(np.int64)
