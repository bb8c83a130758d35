"""Writes a checked dataset to the store, in one transaction."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._progress import bars
from ...errors import InvalidInputError
from ...storage import times
from ...storage.inputs import Passes
from ...storage.meanings import EDGE, LABELS, SUBSETS, Meaning
from ...storage.names import prefix_of
from ...storage.state import State
from ...storage.tables import check_encodable
from ...transaction import Transaction
from ..base.lazy import BOOL, LazyArray, together, where_true
from ..base.manifest import Storage
from ..base.regroup import Records
from ..base.work import Work
from . import describing, encoding, replacing
from .appending import guard_past
from .dataset import Dataset
from .prepare import is_float_matrix, is_main_features


def _streamed(work: Work, name: str, rows: LazyArray, codec: str | None = None) -> Iterator[Any]:
    """For a codec, sparse rows stay so."""
    if len(rows) == 0:
        yield np.empty(rows.shape, rows.dtype)
    chunks: Any = rows.entries() if codec and rows.entries else rows.chunks()
    yield from work.tracked(chunks, name, len(rows) * rows.row_bytes, lambda chunk: len(chunk) * rows.row_bytes)


def _put(work: Work, tx: Transaction, name: str, rows: LazyArray, storage: Storage | None) -> None:
    if storage is None:
        return tx.put(name, encoding.noting_savings(work, name, rows, _streamed(work, name, rows)))
    twice: Any = Passes(lambda: _streamed(work, name, rows, storage.codec), rows.shape)
    return encoding.put(work, tx, name, twice, storage)


def _attachable(work: Work, tables: dict[str, LazyArray]) -> set[str]:
    """The features, and any other matrix of floats that can be."""
    names = {name for name, rows in tables.items() if rows.attachment and is_float_matrix(name, rows)}
    for name in filter(partial(is_main_features, work), tables):
        if tables[name].attachment is None:
            raise InvalidInputError(
                f"cannot attach {tables[name].origin}: only uncompressed little-endian rows in C order can be used in "
                "place, without conversion; leave out `attach=True` to copy them"
            )
        names.add(name)
    if not names:
        raise InvalidInputError("`attach=True` found no features to use in place")
    return names


def _check_against_store(work: Work, dataset: Dataset, written: set[str]) -> None:
    work.claim(*sorted(written - dataset.extended))
    if work.append and (taken := sorted(name for name in written - dataset.extended if name in work.db)):
        raise InvalidInputError(f"cannot append to {', '.join(taken)}: the new rows come without ids")
    for node_type in {"", *dataset.numbered} - (dataset.numbered.keys() if work.append else set()):
        for name, count in work.stored_counts(node_type).items():
            if name not in written and dataset.counts.get(node_type, count) != count:
                raise InvalidInputError(
                    f"the source has {dataset.counts[node_type]:,} nodes, but {name} in {work.db.path} has {count:,}; "
                    "import into a new store"
                )
    graphs = work.state.graphs
    for name, rows in dataset.tables.items():
        owner = prefix_of(name)
        is_by_edge = owner in graphs and (name not in dataset.meanings or dataset.meanings[name].per == EDGE)
        if is_by_edge and owner not in written and len(rows) != (count := graphs[owner].num_edge_ids):
            raise InvalidInputError(f"{rows.origin} has {len(rows):,} rows for {count:,} edges")


def _write_graphs(work: Work, tx: Transaction, dataset: Dataset, grown: set[str]) -> None:
    """With `append=True`, every stored graph also grows with its nodes."""
    for name, edges in dataset.graphs.items():
        counts = dataset.counts[edges.src_type], dataset.counts[edges.dst_type]
        chunks = (chunk.T for chunk in _streamed(work, name, edges.pairs))
        num_nodes = counts[0] if edges.src_type == edges.dst_type else counts
        if len(dataset.removed_edges.get(name, ())):
            tx.remove_edges(name, dataset.removed_edges[name])
        (tx.add_edges if name in grown else tx.put_graph)(name, chunks, num_nodes)
        describing.graph(tx, dataset, name)
    for name, graph in tx._state.graphs.items() if work.append else ():
        old = graph.num_src, graph.num_dst
        new = [max(count, dataset.counts.get(own, 0)) for own, count in zip(graph.meaning.ends, old, strict=False)]
        if new and tuple(new) != old:
            tx.add_edges(name, np.empty((2, 0), np.int64), (new[0], new[1]) if graph.bipartite else max(new))


def _changes(work: Work, state: State, name: str, positions: LazyArray, values: LazyArray) -> Iterator[Records]:
    """The stored rows that differ, with their new values. The others stay, so that the plans over them stay fresh."""
    table, record = work.db.table(name, io="pread"), state.tables[name]
    is_target = record.meaning.role in (LABELS, *SUBSETS)
    is_old = positions.map(lambda chunk: chunk < len(table), BOOL)
    for ids, rows in together(where_true(is_old, positions), where_true(is_old, values)):
        old, new = table[ids], times.as_stored(rows, name, record, values.origin)
        differs = (old != new) & ((old == old) | (new == new))
        is_news = differs & ~(np.abs(old - new) <= record.codec.max_error) if record.codec else differs
        if is_news.any() and not is_target:
            guard_past(work, f"{values.origin} would overwrite row {ids[np.nonzero(is_news)[0][0]]} of {name}")
        if differs.any():
            is_changed = differs.reshape(len(ids), -1).any(axis=1)
            yield ids[is_changed], rows[is_changed]


def _update(work: Work, tx: Transaction, name: str, positions: LazyArray, values: LazyArray) -> None:
    count = 0
    for ids, rows in _changes(work, tx._state, name, positions, values):
        tx.update(name, ids, rows)
        count += len(ids)
    if count:
        work.note(f"changed {count:,} rows of {name}")


def write(work: Work, dataset: Dataset, version: int) -> None:
    """`version` is the store's when the import began. A dry run reads it all, which finds the faults."""
    tables = dataset.all_tables()
    for graph, edges in dataset.graphs.items():
        for leaf in edges.features:
            dataset.meanings.setdefault(f"{graph}/{leaf}", Meaning(EDGE, graph))
    written = tables.keys() | dataset.graphs.keys()
    if not written and not dataset.tails and (work.append or not any(dataset.counts.values())):
        if dataset.has_repeats:
            return
        raise InvalidInputError("the source holds nothing that a store can keep")
    attached = _attachable(work, tables) if work.attach else set()
    copied = [(name, rows) for name, rows in [*tables.items(), *dataset.tails.items()] if name not in attached]
    storage = encoding.storage_of(work, dataset)
    codecs = {name: own.codec for name, own in storage.items()}
    byte_count = sum(encoding.least_bytes(name, rows, codecs.get(name)) for name, rows in copied)
    byte_count += sum(8 * (len(edges.pairs) + dataset.counts[edges.dst_type]) for edges in dataset.graphs.values())
    work.need_disk(byte_count, "the import")
    if work.dry_run:
        _check_against_store(work, dataset, written)
        replacing.outdated(work, dataset, written, replacing.replaced_types(work, dataset, written))
        for name, rows in [*((name, edges.pairs) for name, edges in dataset.graphs.items()), *copied]:
            chunks = partial(_streamed, work, name, rows, codecs.get(name))
            if name in codecs and name in tables:
                check_encodable(name, Passes(chunks, rows.shape), codecs[name])
            else:
                sum(map(len, chunks()))
        for name in dataset.updates.keys() - dataset.dated:
            sum(map(len, _changes(work, work.state, name, *dataset.updates[name])))
        return

    with bars(work.progress), work.db.write() as tx:
        if dataset.follows_store and work.db.version != version:
            raise InvalidInputError(f"{work.db.path} was changed while the import read its ids; run the import again")
        _check_against_store(work, dataset, written)  # now that no other writer can come between
        replaced = replacing.replaced_types(work, dataset, written)
        for name in replacing.outdated(work, dataset, written, replaced):
            tx.drop(name)
            work.note(f"dropped {name}, which belonged to what was replaced")
        describing.node_types(tx, dataset, replaced)
        for name in dataset.dated:
            tx._state = tx._state.described("table", name, unit="us", from_dates=True)
        grown = dataset.graphs.keys() & tx._state.graphs.keys() if work.append else set()
        _write_graphs(work, tx, dataset, grown)  # first, as bad ids are the likeliest fault
        for name, rows in tables.items():
            if name in attached and rows.attachment:
                tx.attach(name, **rows.attachment)
            else:
                _put(work, tx, name, rows, storage.get(name))
            describing.table(tx, dataset, name)
        for name, change in dataset.updates.items():
            _update(work, tx, name, *change)
        for name, rows in dataset.tails.items():
            tx.append(name, _streamed(work, name, rows, codecs.get(name)))
        if dataset.is_restored:
            describing.exported(tx, dataset.manifest, changed=set(dataset.graphs) if work.undirected else set())
        tx._state = tx._settled(tx._state, {})
        describing.erased(tx, dataset)
        fresh = written - grown - dataset.extended.intersection(tables)
        for name in tx._state.graphs:
            describing.index(work, tx, name, fresh, dataset.manifest.indexes.get(name))
        for check in work.last_checks:
            check()
