"""Foreign keys as edges: one from each row to the row that its key names, and one back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...errors import InvalidInputError
from ...storage import levels
from ...storage.meanings import EDGE, Provenance
from ...storage.names import ends_in_name, plain_name
from ...storage.naming import twin_of
from ..base.bitmap import Bitmap
from ..base.lazy import INT64, LazyArray, constant, paired, zipped
from ..base.texts import Ids
from ..base.work import Work
from ..formats.picking import Pick, pick_given, pick_ids
from ..formats.sheet import Sheet
from .appending import guard_past
from .dataset import Dataset
from .numbering import Numbering, id_at
from .recalling import DANGLING_OPTION, LINK_OPTION, stored_links


@dataclass
class Link:
    """A column of foreign keys."""

    graph: str
    heading: str
    keys: Ids  # 0 where there is none
    is_given: LazyArray
    dangling: str

    @property
    def target(self) -> str:
        """The node type whose ids it holds."""
        return ends_in_name(self.graph)[1]


def link_picks(sheet: Sheet, column: int, target: str) -> list[Pick]:
    """For the keys of a link, and which of them are given."""
    return [pick_ids(sheet, column, sheet.work.has_text_ids(target), may_be_null=True), pick_given(column)]


def as_link(
    sheet: Sheet, column: int, ends: tuple[str, str], dangling: str | None, keys: Ids, given: LazyArray
) -> Link:
    """One that is appended to keeps its name, and its way with keys that name no row."""
    work = sheet.work
    heading = sheet.name(column)
    if given.all(np.logical_not):  # nulls say nothing of the kind of id
        keys = constant(0, given.shape, INT64, sheet.origin)
    graph = f"{ends[0]}/{heading.replace('/', '_')}/{ends[1]}"
    for stored_heading, name in stored_links(work, ends[0]).items() if work.append else ():
        if plain_name(stored_heading) == plain_name(heading):
            if ends_in_name(name) != ends:
                raise InvalidInputError(f"{sheet.origin}: {heading} links to {ends[1]}, but the store has {name}")
            graph = name
            dangling = dangling or work.state.graphs[name].meaning.provenance.options[DANGLING_OPTION]
    return Link(graph, heading, keys, given, dangling or "error")


def targets_of(work: Work, link: Link, nodes: Numbering) -> LazyArray:
    """The row that each key names among those nodes, or -1."""
    found = nodes.found[link.keys]
    dangling = zipped(lambda is_given, rows: is_given & (rows < 0), link.is_given, found)
    count = dangling.count()
    if count:
        row = dangling.first() or 0
        fault = f"{link.keys.where(row)}: {link.heading} holds {id_at(link.keys, row)}, which is no id of {link.target}"
        if link.dangling != "skip":
            raise InvalidInputError(f"{fault}; `dangling='skip'` gives the {count:,} such rows no edge")
        work.note(f"{fault}; the {count:,} such rows got no edge")
    return zipped(lambda rows, is_given: np.where(is_given & (rows >= 0), rows, -1), found, link.is_given)


def _replacing_stored(work: Work, dataset: Dataset, name: str, twin: str, pairs: LazyArray) -> LazyArray:
    """Those of the (row, target or -1) pairs that the stored edges do not say already. The edges that their rows had
    are to be removed."""
    if name not in work.state.graphs or twin not in work.state.graphs:
        raise InvalidInputError(f"the store has only one of {name} and {twin}; drop it, and give all rows again")
    graph = work.db.graph(twin)

    def news(chunk: np.ndarray) -> np.ndarray:
        is_stored = chunk[:, 0] < graph.num_dst
        bounds, targets, _ = graph.neighbors(chunk[is_stored, 0])
        counts = np.diff(bounds)
        before = np.full(len(chunk), -1)
        firsts = np.append(targets, -1)[bounds[:-1]]
        before[is_stored] = np.select([counts == 0, counts == 1], [-1, firsts], -2)  # several edges equal no key
        return chunk[before != chunk[:, 1]]

    pairs = work.spilled(map(news, pairs.chunks()), pairs.origin, INT64, 2)
    rows = pairs.column(0).keeping(lambda chunk: chunk < graph.num_dst)
    if len(rows):
        guard_past(work, f"{pairs.origin} has other keys for {len(rows):,} stored rows in {name}")
        nodes = Bitmap([rows])
        for graph_name, end in [(name, "src"), (twin, "dst")]:
            chunks = levels.live_edges(work.db._store.data, work.state.graphs[graph_name])
            removed = (edges.e_id[nodes.has(getattr(edges, end))] for edges in chunks)
            dataset.removed_edges[graph_name] = np.concatenate([np.empty(0, INT64), *removed])
        work.note(f"changed the keys of {len(rows):,} rows in {name}")
    return pairs


def add_link(work: Work, dataset: Dataset, link: Link, sources: LazyArray, nodes: Numbering) -> None:
    """`sources` are the numbers of the table's own rows, and `nodes` those that it links to."""
    name = link.graph
    twin = str(twin_of(name))
    taken = dataset.graphs.keys() & {name, twin}
    if taken:
        raise InvalidInputError(f"{link.keys.origin}: {link.heading} and another table would both be {min(taken)}")
    pairs = paired(sources, targets_of(work, link, nodes))
    if work.append and work.state.graphs.keys() & {name, twin}:
        pairs = _replacing_stored(work, dataset, name, twin, pairs)
    edges = work.spilled((chunk[chunk[:, 1] >= 0] for chunk in pairs.chunks()), pairs.origin, INT64, 2)
    dataset.add_graph(name, edges).is_undirected = False
    dataset.add_graph(twin, edges.flipped()).is_undirected = False
    dataset.links |= {name, twin}
    dataset.extended |= {name, twin}
    dataset.provenance[EDGE, name] = Provenance(options={LINK_OPTION: link.heading, DANGLING_OPTION: link.dangling})
