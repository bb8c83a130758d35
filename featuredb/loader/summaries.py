"""`last_hop=`: each node of the hop before gets one stand-in neighbour, whose row sums up all of its real ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import InvalidInputError, schema
from ..delivery.words import INT64, Span
from ..sampling.walk import Subgraph
from .rows import RowSource
from .view import EdgeType, NodeType, StoreView, ends


class Summary(NamedTuple):
    table: str
    source: str
    """The table whose rows it sums up."""


def refusal(cause: str) -> InvalidInputError:
    return InvalidInputError(f"last_hop cannot be used {cause}")


def _summary(view: StoreView, edge_type: EdgeType, given: Any) -> Summary:
    if not isinstance(given, str):
        raise InvalidInputError(f"last_hop must name a table, or be a dict of such by edge type, not {given!r:.60}")
    graph = view.graphs[edge_type].name
    src_type, dst_type = ends(edge_type)
    name = view.table_called(given, "last_hop", dst_type)
    made = view.state.tables[name].meaning.derivation
    how = made.propagation if made else None
    source = how.table if how and how.graph == graph else view.table_of(src_type, "x")
    cure = f"db.propagate({source!r}, out={name!r}, graph={graph!r}, replace=True)"
    if how is None or how.table == name:
        raise InvalidInputError(f"last_hop={name!r} is not known to hold just what db.propagate gave; run {cure}")
    if how.graph != graph or how.norm == "sym" or how.hops > 1 or how.self_loops or how.weight:
        raise InvalidInputError(
            f"last_hop={name!r} is {how}, but must be the plain mean or sum of one hop over {graph!r}"
        )
    changed = schema.outdated_by(view.state, name)
    if changed:
        raise InvalidInputError(f"last_hop={name!r} is stale, since {changed[0]!r} has changed; run {cure}")
    return Summary(name, how.table)


def summaries_of(view: StoreView, given: Any) -> dict[EdgeType, Summary]:
    """In the order of the store's edge types. Those that `given` leaves out are sampled."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) and len(view.graphs) != 1:
        raise InvalidInputError(f"last_hop must be a dict of tables by edge type; the store has {list(view.graphs)}")
    by_type = given if isinstance(given, Mapping) else dict.fromkeys(view.graphs, given)
    unknown = [key for key in by_type if key not in view.graphs]
    if unknown:
        raise InvalidInputError(f"last_hop names {unknown[0]!r}, but the edge types are {list(view.graphs)}")
    return {key: _summary(view, key, by_type[key]) for key in view.graphs if key in by_type}


class StandIns:
    """Which rows a batch's stand-ins get: a summary's, in place of the table that it sums up. In any other table they
    get their owners' rows; or zeros, if some of the owners are of another node type."""

    def __init__(self, summaries: Mapping[EdgeType, Summary], rows: Sequence[RowSource]) -> None:
        self.summaries = summaries
        self._routes: dict[NodeType, list[EdgeType]] = {}
        """By the type of their stand-ins."""
        for key, summary in summaries.items():
            src_type, _ = ends(key)
            self._routes.setdefault(src_type, []).append(key)
            if not any(row.table == summary.source and row.owner == src_type for row in rows):
                raise refusal(
                    f"unless the batches hold {summary.source!r}, which {summary.table!r} sums up; see attrs="
                )
            for row in rows:
                if row.by == "e_id" and row.owner == key:
                    raise refusal(f"with edge features, which a stand-in lacks; leave {row.table!r} out with attrs=")
                if row.table == summary.table:
                    raise refusal(f"while the batches hold {row.table!r} itself; leave it out with attrs=")
        self._rows = [row for row in rows if row.by == "n_id" and row.owner in self._routes]

    def counts(self, edge_counts: Mapping[Any, list[int]]) -> dict[NodeType, int]:
        """Of a sample's stand-ins, which are the last of each type's nodes."""
        return {owner: sum(edge_counts[key][-1] for key in keys) for owner, keys in self._routes.items()}

    def stacks(self, sample: Subgraph, id_spans: dict[str, Span]) -> list[list[str | int]]:
        """Returns the parts of the arrays that the stand-ins make longer, and gives each part its ids in `id_spans`."""
        stacks = []
        counts = self.counts(sample.edge_counts)
        for row in self._rows:
            keys = self._routes[row.owner]
            is_summed = [self.summaries[key].source == row.table for key in keys]
            if not any(is_summed) and all(ends(key)[1] == row.owner for key in keys):
                continue
            (total,), _, start = id_spans[row.table]
            done = total - counts[row.owner]
            id_spans[row.table] = (done,), INT64, start
            parts: list[str | int] = [row.table]
            for key, has_rows in zip(keys, is_summed, strict=True):
                count = sample.edge_counts[key][-1]
                table = self.summaries[key].table
                parts.append(table if has_rows else count)
                if has_rows:
                    id_spans[table] = (count,), INT64, start + INT64.itemsize * done
                done += count
            stacks.append(parts)
        return stacks
