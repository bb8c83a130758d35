"""`append=True`: new nodes, changed rows and new edges, beside what the store has."""

from __future__ import annotations

import numpy as np

from ... import schema
from ...errors import InvalidInputError
from ...storage import meanings
from ...storage.meanings import EDGE, NODE
from ...storage.names import leaf_of, table_name
from ...storage.times import is_dated
from ..base import lazy, limits, words
from ..base.bitmap import Bitmap
from ..base.lazy import BOOL, FLOAT64, INT64, LazyArray, chained, converted, filled, is_float, moved, where_true
from ..base.options import saying
from ..base.regroup import arranged
from ..base.work import Work
from ..formats.picking import noting_rounding, vanishing
from .dataset import Dataset, GivenRows
from .labels import normalised, with_missing

_MICROSECONDS = range(10**14, 10**17)  # from 1973 to the year 5138; no other unit gives a modern date such a number


def check_guessed_type(work: Work, origin: str, name: str, is_graph: bool) -> None:
    """Where no option gave the types, rows that fit nothing in the store are likelier a slip than a new kind."""
    stored = work.state.graphs if is_graph else work.state.node_types
    if stored and name not in stored:
        choices = ["none" if known in ("", "graph") else known.replace("/", ",") for known in sorted(stored)]
        flags = " or ".join(f"`node_types={choice!r}`" for choice in choices[: limits.LISTED_NAMES])
        raise InvalidInputError(f"cannot tell which {'graph' if is_graph else 'nodes'} {origin} adds to; pass {flags}")


def _are_microseconds(times: LazyArray) -> bool:
    return times.dtype.kind in "if" and times.map(np.abs, times.dtype).max() in _MICROSECONDS


def _check_times(work: Work, dataset: Dataset, name: str, values: LazyArray) -> None:
    """Dates and plain numbers never meet. Formats 1 and 2 kept no unit, but their imports made dates microseconds."""
    meaning = work.state.tables[name].meaning
    is_time = is_dated(values.dtype) or words.TIME.fullmatch(leaf_of(name))
    has_dates = meaning.from_dates
    if is_time and meaning.is_imported and not meaning.is_declared and not meaning.unit and len(values):
        has_dates = _are_microseconds(work.stored(name)) and not _are_microseconds(values)
        if has_dates and is_dated(values.dtype):
            dataset.dated.add(name)
            work.note(f"{name} holds dates in microseconds, which the schema now says")
            return
    if has_dates and not is_dated(values.dtype) and len(values):
        raise InvalidInputError(
            f"{values.origin} has plain numbers for {name}, which holds dates; write them as dates, such as "
            "2025-03-04 08:00:00"
        )
    if is_dated(values.dtype) and not meaning.unit:
        raise InvalidInputError(
            f"{values.origin} has dates for {name}, which holds plain numbers; if those count from 1970, give their "
            f'unit first, with tx.declare("{name}", time="s"), or "ms", "us" or "ns"'
        )


def like_stored(work: Work, dataset: Dataset, name: str, values: LazyArray) -> LazyArray:
    """In the stored table's dtype. A column that outgrows float32, as times do, is written again in a wider one."""
    stored = work.stored(name)
    leaf = name.rpartition("/")[2]
    _check_times(work, dataset, name, values)
    if leaf == "y":
        values = values.flat() if is_float(stored.dtype) else normalised(values)
    if values.width == 1 == stored.width:
        values = values.map(lambda chunk: chunk.reshape(-1, *stored.shape[1:]), values.dtype, stored.shape[1:])
    if values.shape[1:] != stored.shape[1:]:
        raise InvalidInputError(
            f"{values.origin} has rows of shape {values.shape[1:]}, but {name} has {stored.shape[1:]}"
        )
    if is_dated(values.dtype) or not len(values):
        return values if len(values) else filled(0, stored, 0)
    if values.dtype == stored.dtype:
        return values
    by = 0 if words.TIME.fullmatch(leaf) else lazy.ROUNDING
    fits = values.all(lambda chunk: ~moved(chunk, stored.dtype, by) & ~vanishing(chunk))
    if fits or leaf in ("x", "y") or stored.dtype.itemsize < 4:
        is_noted = is_float(stored.dtype) and not (fits and leaf == "x")
        return noting_rounding(work, values, stored.dtype) if is_noted else converted(values, stored.dtype)
    wider = INT64 if values.dtype == INT64 and stored.are_whole() else FLOAT64
    if not all(rows.all(lambda chunk: ~moved(chunk, wider, 0)) for rows in (stored, values)):
        raise InvalidInputError(
            f"no dtype holds both the {stored.dtype} of {name} and the {values.dtype} of {values.origin}"
        )
    work.note(f"{name} is now {wider}, since {stored.dtype} cannot hold the new values")
    dataset.extend(name, converted(stored, wider))
    return converted(values, wider)


def guard_past(work: Work, change: str) -> None:
    """In a store with times, a seed in the past would see what `change` says is to be overwritten."""
    if not work.change_past and any(table.meaning.role == meanings.TIME for table in work.state.tables.values()):
        raise InvalidInputError(
            f"{change}, so the past would change: earlier seeds would see today's values. Keep values that change in a "
            "History, and keys that do in Edges with a time; or pass `change_past=True` to correct a mistake"
        )


def change_split(work: Work, dataset: Dataset, name: str, given: LazyArray, members: LazyArray) -> None:
    """Of the nodes that were `given`, only `members` are in the split from now on."""
    spoken_for = Bitmap([given])
    kept = converted(work.stored(name).flat(), INT64).keeping(lambda chunk: ~spoken_for.has(chunk))
    dataset.extend(name, chained(kept, members))


def change_rows(work: Work, dataset: Dataset, name: str, positions: LazyArray, values: LazyArray, count: int) -> None:
    """Rows for some of `count` nodes: the stored ones are updated, and the new ones follow them."""
    values = like_stored(work, dataset, name, values)
    old_count = len(work.db[name])
    is_new = positions.map(lambda chunk: chunk >= old_count, BOOL)
    dataset.updates[name] = GivenRows(positions, values)
    places = where_true(is_new, positions).map(lambda chunk: chunk - old_count, INT64)
    missing = None
    if leaf_of(name) == "y":
        _, missing = with_missing(values)
    elif len(places) < count - old_count:
        raise InvalidInputError(
            f"{values.origin} has rows for {len(places):,} of the {count - old_count:,} nodes that {name} lacks"
        )
    dataset.tails[name] = arranged(work, where_true(is_new, values), places, count - old_count, missing)


def _refuse_lagging(work: Work, dataset: Dataset, per: str, owner: str, old_count: int, what: str) -> None:
    """What an import wrote must go on having a row for each; what was computed later may lag."""
    for name, table in sorted(schema.tables_per(work.state, per, owner).items()):
        is_served = name in dataset.tails or table.meaning.role == meanings.ID_MAP
        is_served |= name in dataset.tables and len(dataset.tables[name]) > old_count
        if table.rows == old_count and not table.meaning.axis and not is_served:
            if table.meaning.is_imported:
                raise InvalidInputError(f"{name} needs rows for the {what}; give its columns too, or drop it")
            work.note(f"{name} has no rows for the {what}")


def _keep_masks_up(work: Work, dataset: Dataset, node_type: str, count: int) -> None:
    """A mask goes on saying what the list of its split does."""
    for name, table in schema.tables_per(work.state, NODE, node_type).items():
        if table.meaning.role not in meanings.SUBSETS or table.meaning.axis or not table.meaning.is_imported:
            continue
        stored = work.stored(name)
        tail = filled(count - table.rows, stored, 0)
        listed = dataset.tables.get(table_name(node_type, f"{table.meaning.role}_idx"))
        if listed is not None:
            dataset.extend(name, lazy.zipped(_with_first_split, chained(stored, tail), Bitmap([listed]).mask(count)))
        elif len(tail):
            dataset.tails[name] = tail


def _with_first_split(masks: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    rows = masks.reshape(len(masks), -1).copy()
    rows[:, 0] = is_member
    return rows.reshape(masks.shape)


def add_nodes(work: Work, dataset: Dataset, node_type: str, old_count: int, count: int) -> None:
    """New nodes for which no label or split was given are unlabelled, and in no split."""
    _keep_masks_up(work, dataset, node_type, count)
    if count == old_count:
        return
    what = f"{count - old_count:,} new " + (f"{node_type} nodes" if node_type else "nodes")
    for name, table in schema.tables_per(work.state, NODE, node_type).items():
        if table.meaning.role == meanings.LABELS and name not in dataset.tails:
            stored = work.stored(name)
            able, missing = with_missing(stored)
            if able.dtype == stored.dtype:
                dataset.tails[name] = filled(count - table.rows, stored, missing)
    _refuse_lagging(work, dataset, NODE, node_type, old_count, what)
    work.note(f"added {what}, numbered from {old_count:,}")


def add_edges(work: Work, dataset: Dataset) -> None:
    """The features of edges that join a stored graph follow its tables' rows."""
    state = work.state
    for name, edges in dataset.graphs.items():
        if name not in state.graphs or name not in dataset.extended:
            continue
        old_count = state.graphs[name].num_edge_ids
        stored = schema.tables_per(state, EDGE, name)
        by_leaf = {leaf_of(table): table for table in stored}
        # Of two tables with one leaf, that which is named after the graph counts.
        by_leaf |= {leaf_of(table): table for table in stored if table == f"{name}/{leaf_of(table)}"}
        time = None if "time" in by_leaf else schema.with_role(state, meanings.TIME, name)
        if time:
            by_leaf["time"] = time
        for leaf, values in edges.features.items():
            if leaf not in by_leaf or stored[by_leaf[leaf]].rows != old_count:
                raise InvalidInputError(
                    f"{values.origin} has {leaf}, which the stored edges of {name} lack (they have "
                    f"{', '.join(map(leaf_of, sorted(stored))) or 'no tables'}); skip it with "
                    f"{saying(skip='NAME')}, or rename it in a `schema=`"
                )
            dataset.tails[by_leaf[leaf]] = like_stored(work, dataset, by_leaf[leaf], values)
        edges.features = {}
        if len(edges.pairs):
            _refuse_lagging(work, dataset, EDGE, name, old_count, f"{len(edges.pairs):,} new edges")
        work.note(f"added {len(edges.pairs):,} edges to {name}, with ids from {old_count:,}")
