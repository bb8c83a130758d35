"""Writes a checked dataset to the store, in one transaction."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._progress import bars
from ...errors import InvalidInputError
from ...storage.names import CLASS_NAMES, IDS, ORDER, SPLITS, node_types, owner_of, table_name
from ...transaction import Transaction
from ..base.lazy import LazyArray
from ..base.work import Work
from .dataset import Dataset
from .numbering import stored_counts
from .prepare import is_float_matrix, is_main_features


def _streamed(work: Work, name: str, rows: LazyArray) -> Iterator[np.ndarray]:
    if len(rows) == 0:
        yield np.empty(rows.shape, rows.dtype)
    with work.bar(name, len(rows) * rows.row_bytes) as bar:
        for chunk in rows.chunks():
            yield chunk
            bar.update(chunk.nbytes)


def _attachable(work: Work, tables: dict[str, LazyArray]) -> set[str]:
    for name, rows in tables.items():
        if is_main_features(work, name) and rows.attachment is None:
            raise InvalidInputError(
                f"cannot attach {rows.origin}: only uncompressed little-endian rows in C order can be used in place, "
                "without conversion; leave out --attach to copy them"
            )
    names = {
        n for n, rows in tables.items() if rows.attachment and (is_main_features(work, n) or is_float_matrix(n, rows))
    }
    if not names:
        raise InvalidInputError("--attach found no features to use in place")
    return names


def _outdated(work: Work, dataset: Dataset, written: set[str]) -> list[str]:
    """Tables that describe edges or nodes which are about to be replaced, and would be wrong for the new ones."""
    old_graphs = set(work.db.graphs())
    stale = {name for name in work.db.tables() if owner_of(name) in old_graphs & dataset.graphs.keys()}
    anchors = stored_counts(work).keys()
    if anchors and anchors <= written:
        stale |= {IDS, ORDER}
        if (IDS in work.db or IDS in written) and (
            kept := [n for n in ("y", *SPLITS) if n in work.db and n not in written]
        ):
            work.note(f"kept {', '.join(kept)} from before, though the nodes may be numbered differently now")
    if "y" in written:
        stale.add(CLASS_NAMES)
    return sorted(name for name in stale - written if name in work.db)


def _check_against_store(work: Work, dataset: Dataset, written: set[str]) -> None:
    work.claim(*sorted(written))
    for name, count in stored_counts(work).items():
        if name not in written and dataset.counts.get("", count) != count:
            raise InvalidInputError(
                f"the source has {dataset.counts['']:,} nodes, but {name} in {work.db.path} has {count:,}; "
                "import into a new store"
            )
    graphs = work.db.info()["graphs"]
    for name, rows in dataset.tables.items():
        owner = owner_of(name)
        if owner in graphs and owner not in written and len(rows) != (count := graphs[owner]["num_edge_ids"]):
            raise InvalidInputError(f"{rows.origin} has {len(rows):,} rows for {count:,} edges")


def _index(work: Work, tx: Transaction, graph: str, written: set[str]) -> None:
    """By the times and weights that the loaders' usual `time_attr` and `weight_attr` mean."""
    of_nodes = table_name(node_types(graph)[0], "time")
    usual = {
        "time": [f"{graph}/time", f"{graph}/edge_time", of_nodes],
        "weight": [f"{graph}/weight", f"{graph}/edge_weight"],
    }
    found = {what: next(filter(tx._state.tables.__contains__, names), None) for what, names in usual.items()}
    if written.isdisjoint([graph, *found.values()]):
        return
    given = {what: name for what, name in found.items() if name}
    for attempt in [given, *({what: name} for what, name in given.items() if len(given) > 1)] if given else ():
        try:
            return tx.index_graph(graph, **attempt)
        except InvalidInputError as error:
            work.note(f"{graph} cannot be sampled by every table of times and weights: {error}")


def write(work: Work, dataset: Dataset, attach: bool) -> None:
    tables = dataset.all_tables()
    written = tables.keys() | dataset.graphs.keys()
    if not written:
        raise InvalidInputError("the source holds nothing that a store can keep")
    attached = _attachable(work, tables) if attach else set()
    byte_count = sum(len(rows) * rows.row_bytes for name, rows in tables.items() if name not in attached)
    byte_count += sum(8 * (len(edges.pairs) + dataset.counts[edges.dst_type]) for edges in dataset.graphs.values())
    work.need_disk(byte_count, "the import")

    with bars(work.progress), work.db.write() as tx:
        tx._is_import = True
        _check_against_store(work, dataset, written)  # now that no other writer can come between
        for name in _outdated(work, dataset, written) if work.replace else ():
            tx.drop(name)
            work.note(f"dropped {name}, which belonged to what was replaced")
        for name, edges in dataset.graphs.items():  # first, as bad ids are the likeliest fault
            counts = dataset.counts[edges.src_type], dataset.counts[edges.dst_type]
            chunks = (chunk.T for chunk in _streamed(work, name, edges.pairs))
            tx.put_graph(name, chunks, num_nodes=counts[0] if edges.src_type == edges.dst_type else counts)
        for name, rows in tables.items():
            if name in attached and rows.attachment:
                tx.attach(name, **rows.attachment)
            else:
                tx.put(name, _streamed(work, name, rows))
        for name in tx._state.graphs:
            _index(work, tx, name, set(written))
