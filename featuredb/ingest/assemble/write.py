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
from .dataset import Dataset, GivenRows
from .prepare import is_float_matrix, is_main_features

_EDGE_BYTES = _NODE_BYTES = 8  # about what a graph takes on disk, for each edge and each destination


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
    taken = sorted(name for name in written - dataset.extended if name in work.db) if work.append else []
    if taken:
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
        if is_by_edge and owner not in written and len(rows) != graphs[owner].num_edge_ids:
            raise InvalidInputError(f"{rows.origin} has {len(rows):,} rows for {graphs[owner].num_edge_ids:,} edges")


def _write_graphs(work: Work, tx: Transaction, dataset: Dataset, grown: set[str]) -> None:
    """With `append=True`, every stored graph also grows with its nodes."""
    for name, edges in dataset.graphs.items():
        counts = dataset.counts[edges.src_type], dataset.counts[edges.dst_type]
        chunks = (chunk.T for chunk in _streamed(work, name, edges.pairs))
        num_nodes = counts[0] if edges.src_type == edges.dst_type else counts
        if len(dataset.removed_edges.get(name, ())):
            tx.remove_edges(name, dataset.removed_edges[name])
        if name in grown:
            tx.add_edges(name, chunks, num_nodes)
        else:
            tx.put_graph(name, chunks, num_nodes)
        describing.graph(tx, dataset, name)
    for name, graph in tx._state.graphs.items() if work.append else ():
        old = graph.num_src, graph.num_dst
        new = [max(count, dataset.counts.get(end, 0)) for end, count in zip(graph.meaning.ends, old, strict=False)]
        if new and tuple(new) != old:
            tx.add_edges(name, np.empty((2, 0), np.int64), (new[0], new[1]) if graph.bipartite else max(new))


def _changes(work: Work, state: State, name: str, given: GivenRows) -> Iterator[Records]:
    """The stored rows that differ, with their new values. The others stay, so that the plans over them stay fresh."""
    positions, values = given
    table = work.db.table(name, io="pread")
    record = state.tables[name]
    is_target = record.meaning.role in (LABELS, *SUBSETS)
    is_old = positions.map(lambda chunk: chunk < len(table), BOOL)
    for ids, rows in together(where_true(is_old, positions), where_true(is_old, values)):
        old = table[ids]
        new = times.as_stored(rows, name, record, values.origin)
        differs = (old != new) & ((old == old) | (new == new))
        is_news = differs & ~(np.abs(old - new) <= record.codec.max_error) if record.codec else differs
        if is_news.any() and not is_target:
            guard_past(work, f"{values.origin} would overwrite row {ids[np.nonzero(is_news)[0][0]]} of {name}")
        if differs.any():
            is_changed = differs.reshape(len(ids), -1).any(axis=1)
            yield ids[is_changed], rows[is_changed]


def _update(work: Work, tx: Transaction, name: str, given: GivenRows) -> None:
    count = 0
    for ids, rows in _changes(work, tx._state, name, given):
        tx.update(name, ids, rows)
        count += len(ids)
    if count:
        work.note(f"changed {count:,} rows of {name}")


class _DatasetWriter:
    """Settles once which tables are attached, copied or encoded, for a dry run and a real one alike."""

    def __init__(self, work: Work, dataset: Dataset, tables: dict[str, LazyArray]) -> None:
        self._work = work
        self._dataset = dataset
        self._tables = tables
        self._written = tables.keys() | dataset.graphs.keys()
        self._attached = _attachable(work, tables) if work.attach else set()
        self._copied = [
            (name, rows) for name, rows in [*tables.items(), *dataset.tails.items()] if name not in self._attached
        ]
        self._storage = encoding.storage_of(work, dataset)
        self._codecs = {name: storage.codec for name, storage in self._storage.items()}

    def least_bytes(self) -> int:
        byte_count = sum(encoding.least_bytes(name, rows, self._codecs.get(name)) for name, rows in self._copied)
        for edges in self._dataset.graphs.values():
            byte_count += _EDGE_BYTES * len(edges.pairs) + _NODE_BYTES * self._dataset.counts[edges.dst_type]
        return byte_count

    def rehearse(self) -> None:
        """Reads it all, which finds the faults."""
        work = self._work
        dataset = self._dataset
        _check_against_store(work, dataset, self._written)
        replacing.outdated(work, dataset, self._written, replacing.replaced_types(work, dataset, self._written))
        for name, rows in [*((name, edges.pairs) for name, edges in dataset.graphs.items()), *self._copied]:
            chunks = partial(_streamed, work, name, rows, self._codecs.get(name))
            if name in self._codecs and name in self._tables:
                check_encodable(name, Passes(chunks, rows.shape), self._codecs[name])
            else:
                sum(map(len, chunks()))
        for name in sorted(dataset.updates.keys() - dataset.dated):
            sum(map(len, _changes(work, work.state, name, dataset.updates[name])))

    def _write_tables(self, tx: Transaction) -> None:
        for name, rows in self._tables.items():
            if name in self._attached and rows.attachment:
                tx.attach(name, **rows.attachment)
            else:
                _put(self._work, tx, name, rows, self._storage.get(name))
            describing.table(tx, self._dataset, name)
        for name, given in self._dataset.updates.items():
            _update(self._work, tx, name, given)
        for name, rows in self._dataset.tails.items():
            tx.append(name, _streamed(self._work, name, rows, self._codecs.get(name)))

    def write(self, tx: Transaction) -> None:
        work = self._work
        dataset = self._dataset
        _check_against_store(work, dataset, self._written)  # now that no other writer can come between
        replaced = replacing.replaced_types(work, dataset, self._written)
        for name in replacing.outdated(work, dataset, self._written, replaced):
            tx.drop(name)
            work.note(f"dropped {name}, which belonged to what was replaced")
        describing.node_types(tx, dataset, replaced)
        for name in dataset.dated:
            tx._state = tx._state.described("table", name, unit="us", from_dates=True)
        grown = dataset.graphs.keys() & tx._state.graphs.keys() if work.append else set()
        _write_graphs(work, tx, dataset, grown)  # first, as bad ids are the likeliest fault
        self._write_tables(tx)
        if dataset.is_restored:
            describing.exported(tx, dataset.manifest, changed=set(dataset.graphs) if work.undirected else set())
        tx._state = tx._settled(tx._state, {})
        describing.erased(tx, dataset)
        fresh = self._written - grown - dataset.extended.intersection(self._tables)
        for name in tx._state.graphs:
            describing.index(work, tx, name, fresh, dataset.manifest.indexes.get(name))


def write(work: Work, dataset: Dataset, version: int) -> None:
    """`version` is the store's when the import began."""
    tables = dataset.all_tables()
    for graph, edges in dataset.graphs.items():
        for leaf in edges.features:
            dataset.meanings.setdefault(f"{graph}/{leaf}", Meaning(EDGE, graph))
    if not (tables or dataset.graphs or dataset.tails) and (work.append or not any(dataset.counts.values())):
        if dataset.has_repeats:
            return
        raise InvalidInputError("the source holds nothing that a store can keep")
    writer = _DatasetWriter(work, dataset, tables)
    work.need_disk(writer.least_bytes(), "the import")
    if work.dry_run:
        writer.rehearse()
        return
    with bars(work.progress), work.db.write() as tx:
        if dataset.follows_store and work.db.version != version:
            raise InvalidInputError(f"{work.db.path} was changed while the import read its ids; run the import again")
        writer.write(tx)
        for check in work.last_checks:
            check()
