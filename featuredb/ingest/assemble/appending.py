"""`--append`: new nodes, changed rows and new edges, beside what the store has."""

from __future__ import annotations

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import NOT_BY_NODE, SPLITS, node_types, owner_of, table_name
from ...storage.records import IMPORTED
from ..base import words
from ..base.bitmap import Bitmap
from ..base.lazy import (
    BOOL,
    FLOAT64,
    INT64,
    ROUNDING,
    LazyArray,
    chained,
    converted,
    is_float,
    is_whole,
    moved,
    paired,
    span,
    where_true,
)
from ..base.regroup import arranged
from ..base.work import Work
from ..formats.sheet import noting_rounding
from ..formats.sparse import Sparse
from .dataset import Dataset
from .labels import normalised, with_missing
from .parts import NodePart
from .stored import stored_table


def check_guessed_type(work: Work, origin: str, name: str, is_graph: bool) -> None:
    """Where no option gave the types, rows that fit nothing in the store are likelier a slip than a new kind."""
    graphs = work.db.graphs()
    types = {own for graph in graphs for own in node_types(graph)}
    types |= {owner_of(table) for table in work.db.tables() if owner_of(table) not in graphs}
    if (stored := graphs if is_graph else types) and name not in stored:
        flags = " or ".join(
            f"--node-types {own.replace('/', ',') if own not in ('', 'graph') else 'none'}"
            for own in sorted(stored)[:8]
        )
        raise InvalidInputError(f"cannot tell which {'graph' if is_graph else 'nodes'} {origin} adds to; pass {flags}")


def check_names(work: Work, table: str, names: str, are_names: bool) -> None:
    if table in work.db and are_names != (names in work.db):
        stored, given = ("numbers", "names") if are_names else ("names", "numbers")
        raise InvalidInputError(f"{table} was imported from {stored}, but the new rows have {given}")


def _like_stored(work: Work, dataset: Dataset, name: str, values: LazyArray) -> LazyArray:
    """In the stored table's dtype. A column that outgrows float32, as times do, is written again in a wider one."""
    stored, leaf = stored_table(work, name), name.rpartition("/")[2]
    if leaf == "y":
        values = values.flat() if is_float(stored.dtype) else normalised(values)
    if values.row_bytes // values.dtype.itemsize == 1 == stored.row_bytes // stored.dtype.itemsize:
        values = values.map(lambda _, chunk: chunk.reshape(-1, *stored.shape[1:]), values.dtype, stored.shape[1:])
    if values.shape[1:] != stored.shape[1:]:
        raise InvalidInputError(
            f"{values.origin} has rows of shape {values.shape[1:]}, but {name} has {stored.shape[1:]}"
        )
    if leaf == "x" and work.dtype is not None and work.dtype != stored.dtype:
        raise InvalidInputError(f"{name} holds {stored.dtype}, which --append cannot change to {work.dtype}")
    by = 0 if words.TIME.fullmatch(leaf) else ROUNDING
    if values.dtype == stored.dtype or values.all(lambda chunk: ~moved(chunk, stored.dtype, by)):
        return converted(values, stored.dtype)
    if leaf in ("x", "y") or stored.dtype.itemsize < 4:
        return (
            noting_rounding(work, values, stored.dtype) if is_float(stored.dtype) else converted(values, stored.dtype)
        )
    wider = INT64 if values.dtype == INT64 and stored.all(is_whole) else FLOAT64
    if not all(own.all(lambda chunk: ~moved(chunk, wider, 0)) for own in (stored, values)):
        raise InvalidInputError(
            f"no dtype holds both the {stored.dtype} of {name} and the {values.dtype} of {values.origin}"
        )
    work.note(f"{name} is now {wider}, since {stored.dtype} cannot hold the new values")
    dataset.tables[name] = converted(stored, wider)
    dataset.extended.add(name)
    return converted(values, wider)


def change_split(work: Work, dataset: Dataset, name: str, given: LazyArray, members: LazyArray) -> None:
    """Of the nodes that were `given`, only `members` are in the split from now on."""
    old, spoken_for = converted(stored_table(work, name).flat(), INT64), Bitmap(given.chunks(), given.max())
    kept = where_true(old.map(lambda _, chunk: spoken_for.ranks(chunk) < 0, BOOL), old)
    dataset.tables[name] = chained(kept, members)
    dataset.extended.add(name)


def change_rows(
    work: Work, dataset: Dataset, name: str, part: NodePart, leaf: str, positions: LazyArray, count: int
) -> None:
    """Rows for some of the nodes: the stored ones are updated, and the new ones follow them."""
    values, given = part.values[leaf], Bitmap(positions.chunks(), count)
    if leaf == "x" and part.feature_numbers is not None:
        ranks = positions.map(lambda _, chunk: given.ranks(chunk), INT64)
        shape = given.count, work.db[name].shape[-1]
        values = Sparse(shape, paired(ranks, part.feature_numbers), values).rows(work)
        positions = given.members(part.origin)
    elif given.count < len(positions):
        ranks = positions.map(lambda _, chunk: given.ranks(chunk), INT64)
        for _ in arranged(work, ranks, ranks, given.count).read():  # which names the lines
            pass
    if leaf in SPLITS:
        return change_split(work, dataset, name, positions, where_true(values, positions))
    values, missing = _like_stored(work, dataset, name, values), None
    old_count = len(work.db[name])
    is_old = positions.map(lambda _, chunk: chunk < old_count, BOOL)
    is_new = is_old.map(lambda _, chunk: ~chunk, BOOL)
    dataset.updates[name] = where_true(is_old, positions), where_true(is_old, values)
    places = where_true(is_new, positions).map(lambda _, chunk: chunk - old_count, INT64)
    if leaf == "y":
        missing = with_missing(values)[1]
    elif len(places) < count - old_count:
        raise InvalidInputError(
            f"{part.origin} has rows for {len(places):,} of the {count - old_count:,} nodes that {name} lacks"
        )
    dataset.tails[name] = arranged(work, where_true(is_new, values), places, count - old_count, missing)
    return None


def _lagging(work: Work, dataset: Dataset, owner: str, old_count: int, what: str) -> None:
    """What an import wrote must go on having a row for each; what was computed later may lag."""
    for name, table in work.db.snapshot()._state.tables.items():
        if owner_of(name) == owner and table.rows == old_count and name not in dataset.tails:
            if name.rpartition("/")[2] in NOT_BY_NODE and what.endswith("nodes"):
                continue
            if table.lineage & IMPORTED:
                raise InvalidInputError(f"{name} needs rows for the {what}; give its columns too, or drop it")
            work.note(f"{name} has no rows for the {what}")


def add_nodes(work: Work, dataset: Dataset, node_type: str, old_count: int, count: int) -> None:
    """New nodes for which no label was given are unlabelled."""
    if count == old_count:
        return
    what = f"{count - old_count:,} new {node_type + ' ' * bool(node_type)}nodes"
    y = table_name(node_type, "y")
    if y in work.db and y not in dataset.tails:
        stored = stored_table(work, y)
        able, missing = with_missing(stored)
        if able.dtype == stored.dtype and len(stored) == old_count:
            shape = stored.shape[1:]
            dataset.tails[y] = span(old_count, count, y).map(
                lambda _, c: np.full((len(c), *shape), missing, stored.dtype), stored.dtype, shape
            )
    _lagging(work, dataset, node_type, old_count, what)
    work.note(f"added {what}, numbered from {old_count:,}")


def add_edges(work: Work, dataset: Dataset) -> None:
    """The features of edges that join a stored graph follow its tables' rows."""
    graphs = work.db.info()["graphs"]
    for name, edges in dataset.graphs.items():
        if name not in graphs or name not in dataset.extended:
            continue
        old_count = graphs[name]["num_edge_ids"]
        for leaf, values in edges.features.items():
            if (table := f"{name}/{leaf}") not in work.db or len(work.db[table]) != old_count:
                has = [own.rpartition("/")[2] for own in work.db.tables() if owner_of(own) == name]
                raise InvalidInputError(
                    f"{values.origin} has {leaf}, which the stored edges of {name} lack (they have "
                    f"{', '.join(has) or 'no tables'}); skip it with --column skip=NAME, or rename it in a --schema"
                )
            dataset.tails[table] = _like_stored(work, dataset, table, values)
        edges.features = {}
        if len(edges.pairs):
            _lagging(work, dataset, name, old_count, f"{len(edges.pairs):,} new edges")
        work.note(f"added {len(edges.pairs):,} edges to {name}, with ids from {old_count:,}")
