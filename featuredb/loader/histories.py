"""Which row of a history each sampled node gets: its latest at or before its seed's time."""

from __future__ import annotations

import numpy as np

from .. import InvalidInputError
from ..delivery.words import packed
from ..io.sampling import random_states
from ..sampling.relation import Frontier, Relation
from ..sampling.walk import Subgraph
from .neighborhoods import Neighborhoods
from .rows import RowSource

_END_OF_TIME = np.iinfo(np.int64).max
_OF_EVERY_BATCH = {"n_id", "e_id", "input_id", "batch", "batch_size", "num_nodes", "time", "seed_time", "target"}


def fetched_by(row: RowSource) -> tuple:
    """The key of the ids that are read for it. A node without a row reads the first, which its adapter blanks."""
    return row.owner, row.by, "fetched"


class Histories:
    """The search is one hop along the history's loops, which takes the last edge that the seed may see."""

    def __init__(self, neighborhoods: Neighborhoods, rows: list[RowSource]) -> None:
        for row in rows:
            tables = {attr for node_type, attr in neighborhoods.view.node_tables if node_type == row.owner}
            hidden = ({row.attr, row.by} & _OF_EVERY_BATCH) | ({row.by} & tables)
            if hidden:
                raise InvalidInputError(
                    f"{row.table!r} would hide batch.{min(hidden)}; import that history by another name"
                )
        self._relations: dict[RowSource, Relation] = {}
        for row in {(row.owner, row.by): row for row in rows}.values():  # one for each history
            graph = neighborhoods.view.state.tables[row.table].meaning.owner
            self._relations[row] = neighborhoods.history(graph)
        self._sample_count = 0

    @property
    def bytes_per_sample(self) -> float:
        """What a search has read from disk, on average."""
        return sum(relation.adjacency.bytes_read for relation in self._relations.values()) / max(self._sample_count, 1)

    def added_to(self, sample: Subgraph, seed_times: np.ndarray | None) -> Subgraph:
        """With each node's row of each history, or -1. Without times, that is its latest."""
        arrays: dict = sample.arrays()
        for row, relation in self._relations.items():
            nodes = arrays[row.owner, "n_id"]
            times = np.full(len(nodes), _END_OF_TIME) if seed_times is None else seed_times[arrays[row.owner, "batch"]]
            found = np.full(len(nodes), -1)
            is_reached = nodes < relation.adjacency.record.num_dst  # newer nodes may have been put since
            edges = relation.draw([Frontier(nodes[is_reached], times[is_reached])], 1, random_states([0])).edges()
            found[np.flatnonzero(is_reached)[edges.dst]] = edges.e_id
            arrays[row.owner, row.by] = found
            arrays[fetched_by(row)] = np.maximum(found, 0)
        self._sample_count += 1
        words, spans = packed(arrays)
        return sample._replace(words=words, spans=spans)
