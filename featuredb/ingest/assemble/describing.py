"""Records in the schema what an import knows of the things that it writes."""

from __future__ import annotations

import dataclasses

import numpy as np

from ... import schema
from ...erasure.eraser import with_erased
from ...errors import InvalidInputError
from ...storage import indexes, meanings, naming
from ...storage.meanings import EDGE, NODE, Derivation, Ingredient, Meaning, Provenance
from ...storage.records import NodeTypeRecord, new_id
from ...transaction import Transaction
from ..base.manifest import Manifest
from ..base.work import Work
from .dataset import Dataset
from .recalling import LINK_OPTION


def node_types(tx: Transaction, dataset: Dataset, replaced: dict[str, bool]) -> None:
    """Before their tables, so that they keep the source's order and counts."""
    state = tx._state
    for node_type, count in dataset.counts.items():
        if "/" in node_type:  # stands for an end of a bipartite graph whose name has no types
            continue
        known = state.node_types.get(node_type)
        if known is None:
            known = NodeTypeRecord(max((other.rank + 1 for other in state.node_types.values()), default=0), count)
        elif node_type in replaced:  # which brings back any that were erased
            known = NodeTypeRecord(known.rank, count, numbering=new_id() if replaced[node_type] else known.numbering)
        provenance = dataset.provenance.get((NODE, node_type), known.provenance)
        known = dataclasses.replace(known, count=max(count, known.count), is_given=True, provenance=provenance)
        state = state.changed("node_type", node_type, known)
    tx._state = state


def graph(tx: Transaction, dataset: Dataset, name: str) -> None:
    edges = dataset.graphs[name]
    known = tx._state.graphs[name].meaning
    provenance = dataset.provenance.get((EDGE, name), Provenance())
    is_known = known.provenance.keys or (LINK_OPTION in known.provenance.options and name not in dataset.links)
    tx._state = tx._state.described(
        "graph",
        name,
        is_undirected=edges.is_undirected if known.is_undirected is None else known.is_undirected,
        provenance=known.provenance if is_known else provenance,
        digests=(*known.digests, *edges.digests),
        history=edges.history or known.history,
    )
    if edges.is_declared:
        tx._state = tx._state.described("graph", name, ends=(edges.src_type, edges.dst_type), is_declared=True)


def table(tx: Transaction, dataset: Dataset, name: str) -> None:
    """Of one that was just put. Where the source does not say what it belongs to, the naming rules do."""
    record = tx._state.tables[name]
    if name in dataset.extended and name in tx._before.tables:
        meaning = tx._before.tables[name].meaning
    else:
        said = dataset.meanings.get(name, Meaning())
        meaning = dataclasses.replace(
            said, unit=record.meaning.unit or said.unit, from_dates=record.meaning.from_dates, is_imported=True
        )
        if said.per in (NODE, EDGE):
            by_name = naming.owned(name, dataclasses.replace(record, meaning=meaning), said.per, said.owner)
            meaning = dataclasses.replace(by_name, role=said.role or by_name.role, is_declared=True)
    tx._state = tx._state.changed("table", name, dataclasses.replace(record, meaning=meaning))


def exported(tx: Transaction, manifest: Manifest, changed: set[str]) -> None:
    """Gives an export's tables and graphs the meanings that they had. Those that are `changed` are new to any table
    that was derived from them."""
    state = tx._state

    def renewed(source: Ingredient) -> Ingredient:
        is_same = manifest.lineages.get(source.name) == source.lineage and source.name not in changed
        return dataclasses.replace(source, lineage=state.lineage_of(source.name) or 0) if is_same else source

    for name, record in manifest.node_types.items():
        state = state.changed(
            "node_type", name, dataclasses.replace(state.node_types[name], provenance=record.provenance)
        )
    for name, graph in manifest.graphs.items():
        is_undirected = state.graphs[name].meaning.is_undirected or graph.is_undirected
        state = state.described("graph", name, **vars(graph) | {"is_undirected": is_undirected})
    for name, meaning in manifest.tables.items():
        made = meaning.derivation
        if made:
            how = None if name in changed else made.propagation
            made = Derivation(tuple(map(renewed, made.sources)), made.reach, how)
            meaning = dataclasses.replace(meaning, derivation=made)
        if name in state.tables:
            state = state.described("table", name, **vars(meaning))
    tx._state = state


def erased(tx: Transaction, dataset: Dataset) -> None:
    """Those that an export lists."""
    for node_type, listed in dataset.erased.items():
        ids = listed.load().reshape(-1)
        count = tx._state.node_types[node_type].count if node_type in tx._state.node_types else 0
        if ((ids < 0) | (ids >= count)).any():
            raise InvalidInputError(f"{listed.origin} lists erased nodes that are not among the {count:,} nodes")
        tx._state = with_erased(tx._staging, tx._state, node_type, np.unique(ids))


def index(work: Work, tx: Transaction, name: str, written: set[str], exported: tuple[str, ...] | None) -> None:
    """A graph keeps the index that it has, and gains the times and weights that were just written, or else those that
    it was `exported` with."""
    state = tx._state
    record = state.graphs[name]
    time = schema.with_role(state, meanings.TIME, name)
    if time is None and record.meaning.ends:
        time = schema.with_role(state, meanings.TIME, record.meaning.ends[0])
    usual = time, schema.with_role(state, meanings.WEIGHT, name)
    kept = indexes.named_by(record.index) if record.index else (None, None)
    added = [table if name in written or table in written else None for table in usual]
    if exported is not None and name in written:
        added = [table if table in state.tables else None for table in exported]
    wanted = tuple(old if old in state.tables else new for old, new in zip(kept, added, strict=True))
    given = {what: table for what, table in zip(("time", "weight"), wanted, strict=True) if table}
    if not given or (wanted == kept and indexes.is_current(name, record, state.tables)):
        return
    attempts = [given]
    if len(given) > 1 and not record.index:  # one of them may serve without the other
        attempts += [{what: table} for what, table in given.items()]
    for attempt in attempts:
        try:
            return tx.index_graph(name, **attempt)
        except InvalidInputError as error:
            work.note(f"{name} cannot be sampled by every table of times and weights: {error}")
