"""Foreign keys as edges: one from each row to the row that its key names, and one back."""

from __future__ import annotations

import numpy as np

from ...errors import InvalidInputError
from ...storage import levels
from ...storage.meanings import EDGE, Provenance
from ...storage.naming import twin_of
from ..base.bitmap import Bitmap
from ..base.lazy import BOOL, INT64, LazyArray, marked, paired
from ..base.work import Work
from .appending import guard_past
from .dataset import Dataset
from .numbering import FoundRows, id_at
from .parts import Link
from .recalling import DANGLING_OPTION, LINK_OPTION


def targets_of(work: Work, link: Link, rows: FoundRows) -> LazyArray:
    """The row that each key names, or -1. `rows` are those that the numbering found for the keys."""
    pairs = paired(link.is_given.map(lambda chunk: chunk.astype(INT64), INT64), rows.unchecked)
    dangling = marked(pairs.map(lambda chunk: (chunk[:, 0] == 1) & (chunk[:, 1] < 0), BOOL, ()))
    if len(dangling):
        row = int(next(dangling.chunks(1))[0])
        fault = f"{link.keys.where(row)}: {link.heading} holds {id_at(link.keys, row)}, which is no id of {link.target}"
        if link.dangling != "skip":
            raise InvalidInputError(f"{fault}; `dangling='skip'` gives the {len(dangling):,} such rows no edge")
        work.note(f"{fault}; the {len(dangling):,} such rows got no edge")
    return pairs.map(lambda chunk: np.where(chunk[:, 0] == 1, chunk[:, 1], -1), INT64, ())


def _changed(work: Work, twin: str, pairs: LazyArray) -> LazyArray:
    """Those of the (row, target or -1) pairs that the stored edges do not say already."""
    graph = work.db.graph(twin)
    changed = work.spill()
    for chunk in pairs.chunks():
        is_stored = chunk[:, 0] < graph.num_dst
        bounds, targets, _ = graph.neighbors(chunk[is_stored, 0])
        counts = np.diff(bounds)
        before = np.full(len(chunk), -1)
        firsts = np.append(targets, -1)[bounds[:-1]]
        before[is_stored] = np.select([counts == 0, counts == 1], [-1, firsts], -2)  # several edges equal no key
        changed.append(chunk[before != chunk[:, 1]])
    return changed.rows(pairs.origin, INT64, (2,))


def _edges_at(work: Work, name: str, end: str, nodes: Bitmap) -> np.ndarray:
    """The ids of the stored edges whose `end`, "src" or "dst", is one of these nodes."""
    chunks = levels.live_edges(work.db._store.data, work.state.graphs[name])
    return np.concatenate([np.empty(0, INT64), *(own.e_id[nodes.has(getattr(own, end))] for own in chunks)])


def _replacing_stored(work: Work, dataset: Dataset, name: str, twin: str, pairs: LazyArray) -> LazyArray:
    """The pairs that are news. The edges that their rows had are to be removed."""
    if name not in work.state.graphs or twin not in work.state.graphs:
        raise InvalidInputError(f"the store has only one of {name} and {twin}; drop it, and give all rows again")
    pairs = _changed(work, twin, pairs)
    stored_count = work.state.graphs[twin].num_dst
    rows = pairs.column(0).keeping(lambda chunk: chunk < stored_count)
    if len(rows):
        guard_past(work, f"{pairs.origin} has other keys for {len(rows):,} stored rows in {name}")
        nodes = Bitmap([rows])
        dataset.removed_edges[name] = _edges_at(work, name, "src", nodes)
        dataset.removed_edges[twin] = _edges_at(work, twin, "dst", nodes)
        work.note(f"changed the keys of {len(rows):,} rows in {name}")
    return pairs


def add_link(work: Work, dataset: Dataset, link: Link, sources: LazyArray, targets: LazyArray) -> None:
    """`sources` are the numbers of the table's own rows."""
    name = link.graph
    twin = str(twin_of(name))
    if taken := dataset.graphs.keys() & {name, twin}:
        raise InvalidInputError(f"{link.keys.origin}: {link.heading} and another table would both be {min(taken)}")
    pairs = paired(sources, targets)
    if work.append and work.state.graphs.keys() & {name, twin}:
        pairs = _replacing_stored(work, dataset, name, twin, pairs)
    spill = work.spill()
    for chunk in pairs.chunks():
        spill.append(chunk[chunk[:, 1] >= 0])
    edges = spill.rows(pairs.origin, INT64, (2,))
    dataset.add_graph(name, edges).is_undirected = False
    dataset.add_graph(twin, edges.flipped()).is_undirected = False
    dataset.links |= {name, twin}
    dataset.extended |= {name, twin}
    dataset.provenance[EDGE, name] = Provenance(options={LINK_OPTION: link.heading, DANGLING_OPTION: link.dangling})
