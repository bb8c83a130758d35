"""Making an embedding's table, and giving it rows for new nodes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from .. import declarations, schema
from .._arrays import among, as_array, whole_number
from ..database import Database
from ..errors import InvalidInputError, NotFoundError
from ..io.training import FLOAT_BYTES
from ..storage.meanings import EDGE, ITEM, NODE
from ..storage.records import TableRecord
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.store import check_name
from ..transaction import Transaction

_GROUP_VALUES = 1 << 18  # each group of rows has a generator of its own, so no row depends on when it was added


def erased_rows(folder: Path, state: State, table: TableRecord) -> np.ndarray:
    if table.meaning.per != NODE or table.meaning.owner not in state.node_types:
        return np.empty(0, np.int64)
    return schema.erased_nodes(folder, state.node_types[table.meaning.owner])


def check_trainable(name: str, table: TableRecord) -> None:
    if table.dtype != "float32" or len(table.row_shape) != 1 or not table.row_shape[0]:
        raise InvalidInputError(f"an embedding is a matrix of float32, but {name!r} is {table.dtype} {table.shape}")
    if table.codec:
        raise InvalidInputError(
            f"table {name!r} is stored as {table.codec_name}, which cannot hold trained rows exactly; "
            f"first call tx.convert({name!r}, None)"
        )
    if table.meaning.per in (EDGE, ITEM):
        raise InvalidInputError(
            f"an embedding belongs to nodes or to nothing, but {name!r} is of {table.meaning.owner!r}"
        )


@dataclass
class Blueprint:
    """What the caller has said of the table. Of one that exists, it is checked."""

    name: str
    dim: int | None
    rows: int | None
    of: str | None
    init: float | Callable[[np.ndarray], Any] | None
    seed: int | None

    def __post_init__(self) -> None:
        check_name(self.name)
        self.dim = None if self.dim is None else whole_number(self.dim, "dim", 1)
        self.rows = None if self.rows is None else whole_number(self.rows, "rows")
        self.of = None if self.of is None else declarations.check_of(self.of)
        self.seed = None if self.seed is None else whole_number(self.seed, "seed")
        init = self.init
        is_number = isinstance(init, numbers.Real) and not isinstance(init, bool) and 0 <= float(init) < math.inf
        if not (init is None or callable(init) or is_number):
            raise InvalidInputError(
                f"init must be a standard deviation, or a function from ids to their rows, not {init!r:.60}"
            )
        if callable(init) and self.seed is not None:
            raise InvalidInputError("seed is for normal rows; a function as init draws its own")

    def _node_type(self, state: State) -> str | None:
        """The one that `of` names, if the store has it."""
        node_type = "" if self.of == schema.UNTYPED and self.of not in state.node_types else self.of
        return node_type if node_type in state.node_types else None

    def _length(self, state: State, node_type: str | None, known: int) -> int:
        count = known if node_type is None else state.node_types[node_type].count
        if self.rows is not None and self.rows < known:
            raise InvalidInputError(f"rows={self.rows:,}, but table {self.name!r} has {known:,}")
        return max(count, known, self.rows or 0)

    def wanted_rows(self, state: State) -> int:
        """Raises unless the table is, or can be made, as was said."""
        table = state.tables.get(self.name)
        if table is None:
            if self.name in state.graphs:
                raise InvalidInputError(f"{self.name!r} is a graph; give the embedding another name")
            if self.dim is None or (self.rows is None and self.of is None):
                raise NotFoundError(f"the store has no table {self.name!r}; to make it, give dim=, and rows= or of=")
            node_type = self._node_type(state)
            if node_type is None and (self.rows is None or self.of in state.graphs or self.of in state.tables):
                known = [name or schema.UNTYPED for name in schema.ranked_node_types(state)]
                raise NotFoundError(f"of={self.of!r} is no node type; the store has {known}")
            return self._length(state, node_type, 0)
        check_trainable(self.name, table)
        if self.dim not in (None, table.row_shape[0]):
            raise InvalidInputError(f"dim={self.dim}, but table {self.name!r} has {table.row_shape[0]} columns")
        if self.of not in (None, schema.of_in_words(table.meaning)):
            raise InvalidInputError(
                f"table {self.name!r} is not of={self.of!r}; if it should be, call tx.declare({self.name!r}, of=...)"
            )
        return self._length(state, table.meaning.owner if table.meaning.per == NODE else None, table.rows)

    def _normal(self, group: int, shape: tuple[int, int], deviation: float) -> np.ndarray:
        seed = xxhash.xxh3_64_intdigest(self.name.encode()) if self.seed is None else self.seed
        return np.random.default_rng([seed, group]).standard_normal(shape, np.float32) * np.float32(deviation)

    def _checked(self, rows: Any, shape: tuple[int, int]) -> np.ndarray:
        rows = as_array(rows, "what init gave")
        if rows.shape != shape or rows.dtype.kind not in "fiu":
            raise InvalidInputError(f"init gave {rows.dtype} {rows.shape}, where numbers of shape {shape} were due")
        with np.errstate(over="ignore"):
            rows = rows.astype(np.float32)
        if not np.isfinite(rows).all():
            raise InvalidInputError("init gave a value that is not a finite float32")
        return rows

    def _new_rows(self, ids: range, dim: int, deviation: float, erased: np.ndarray) -> Iterator[np.ndarray]:
        group_rows = max(1, _GROUP_VALUES // dim)
        yield np.empty((0, dim), np.float32)
        for start in range(ids.start - ids.start % group_rows, ids.stop, group_rows):
            group_ids = np.arange(max(start, ids.start), min(start + group_rows, ids.stop))
            if callable(self.init):
                rows = self.init(group_ids.copy())
            else:
                given = deviation if self.init is None else self.init
                rows = self._normal(start // group_rows, (int(group_ids[-1]) + 1 - start, dim), given)
                rows = rows[group_ids[0] - start :]
            rows = self._checked(rows, (len(group_ids), dim))
            rows[among(group_ids, erased)] = 0
            yield rows

    def _deviation_of(self, folder: Path, table: TableRecord) -> float:
        """That of its first rows, so that new ones do not stand out."""
        rows = np.empty((min(table.rows, max(1, _GROUP_VALUES // table.row_shape[0])), *table.row_shape), np.float32)
        Rows(folder, self.name, table, "auto").read(0, len(rows), rows)
        return float(rows.std(dtype=np.float64)) if len(rows) else 1.0

    def _complete(self, tx: Transaction) -> None:
        state = tx._state
        folder = tx._staging.folder
        count = self.wanted_rows(state)
        table = state.tables.get(self.name)
        known = table.rows if table else 0
        dim = table.row_shape[0] if table else self.dim
        assert dim is not None
        tx._staging.require(FLOAT_BYTES * dim * (count - known), f"table {self.name!r}")
        if table is None:
            tx.put(self.name, self._new_rows(range(count), dim, 1.0, self._erased(folder, state)), of=self.of)
        elif count > known:
            deviation = self._deviation_of(folder, table)
            tx.append(self.name, self._new_rows(range(known, count), dim, deviation, erased_rows(folder, state, table)))
            declarations.check_length(tx._settled(tx._state, {}), self.name)

    def _erased(self, folder: Path, state: State) -> np.ndarray:
        node_type = self._node_type(state)
        return np.empty(0, np.int64) if node_type is None else schema.erased_nodes(folder, state.node_types[node_type])

    def carry_out(self, db: Database) -> None:
        """Makes the table or its missing rows, in a commit of their own. A read-only store's table stays as it is."""
        state = db._state
        table = state.tables.get(self.name)
        count = self.wanted_rows(state)
        if table is None or (count > table.rows and db._mode == "a"):
            with db.write() as tx:
                self._complete(tx)
