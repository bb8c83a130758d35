"""Which tables limit a temporal sample, by the schema. No type is left unlimited beside what looks like its time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import schema
from ..errors import InvalidInputError
from ..storage import indexes, meanings, names, values
from ..storage.meanings import NODE
from ..storage.records import IndexedTable, TableRecord
from ..storage.state import State
from ..storage.times import Clock
from .columns import Column


class Owner(NamedTuple):
    """A node type, if `per` is NODE, or else a graph."""

    per: str
    name: str


def _suspects(state: State, owner: Owner, tables: dict[str, TableRecord]) -> Iterable[str]:
    """Descriptions of the owner's columns that look like its time."""
    for name, table in sorted(tables.items()):
        meaning = table.meaning
        if meaning.is_no_time or meaning.ids_of or meaning.role == meanings.ID_MAP:
            continue
        is_headed_so = names.LIKE_A_TIME.fullmatch(names.plain_name(schema.attribute_of(name, table)))
        if meaning.unit or meaning.role == meanings.TIME or (table.is_scalar and is_headed_so):
            yield f"table {name!r}"
        for heading in meaning.headings if not table.is_scalar or meaning.role == meanings.FEATURES else ():
            if names.LIKE_A_TIME.fullmatch(names.plain_name(heading)):
                yield f"the column {heading!r} of table {name!r}"
    record = state.node_types.get(owner.name) if owner.per == NODE else state.graphs[owner.name].meaning
    for heading in record.provenance.skipped_times if record else ():
        yield f"the column {heading!r}, which the import skipped,"


def time_tables(state: State, owners: Iterable[Owner], named: dict[Owner, str], what: str) -> dict[Owner, str]:
    """The table that limits each of the owners that has one. `named` are those that the caller's `what` names.

    If those are their owners' own times, every other owner's own time applies too. Any other table may count in
    another way, as years do beside seconds.
    """
    are_declared = all(state.tables[name].meaning.role == meanings.TIME for name in named.values())
    found = {}
    for owner in owners:
        tables = schema.tables_per(state, *owner)
        declared = [name for name, table in tables.items() if table.meaning.role == meanings.TIME]
        if owner in named:
            found[owner] = named[owner]
        elif are_declared and len(declared) == 1:
            found[owner] = declared[0]
        else:
            suspect = next(iter(_suspects(state, owner, tables)), None)
            if not suspect:
                continue
            name = owner.name or schema.UNTYPED
            tables_to_declare = "it" if are_declared else f"it and of {min(named.values())!r}"
            raise InvalidInputError(
                f"{what} would leave {name!r} unlimited, though {suspect} looks like its time. If it is, say so of "
                f"{tables_to_declare}: tx.declare(TABLE, time=True), or --column time=NAME in the import. If "
                f"{name!r} has no time, say tx.declare({name!r}, time=False)"
            )
    return found


def takes_last(strategy: Any, time_window: Any, is_temporal: bool, what: str) -> bool:
    if strategy not in ("uniform", "last"):
        raise InvalidInputError(f'temporal_strategy must be "uniform" or "last", not {strategy!r}')
    if not is_temporal and (strategy == "last" or time_window is not None):
        raise InvalidInputError(f"{'time_window' if strategy == 'uniform' else 'temporal_strategy'} needs {what}")
    return strategy == "last"


@dataclass(frozen=True)
class Timing:
    """The times of one graph's edges, of their sources, or both. The seeds' times and `time_window` are by `clock`."""

    keys: tuple[IndexedTable, ...]
    columns: tuple[Column, ...]
    clock: Clock
    takes_last: bool
    time_window: float | None
    until: np.ndarray | None = None
    """One time, past which no seed sees."""

    def of_edges(self, src: np.ndarray, e_id: np.ndarray) -> np.ndarray:
        pairs = zip(self.keys, self.columns, strict=True)
        return indexes.latest(self.keys, [column.times(src if key.of_nodes else e_id) for key, column in pairs])

    def limits(self, seed_times: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The earliest and the latest that each seed may see, as `of_edges` counts."""
        is_whole = all(column.dtype.kind in "iub" for column in self.columns)
        scale = min(self.clock.scale_of(column.unit) for column in self.columns)
        earliest, latest = values.limits(seed_times, self.time_window, is_whole, scale)
        if self.until is not None:
            latest = np.minimum(latest, values.limits(self.until, None, is_whole, scale)[1])
        return earliest, latest
