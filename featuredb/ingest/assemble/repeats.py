"""Tells edges that the store was given before, so that a job which runs twice adds nothing twice."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xxhash

from ... import schema
from ..._arrays import as_bytes
from ...storage.meanings import EDGE
from ...storage.names import leaf_of
from ..base.texts import Ids, Texts, laid_out
from ..base.work import Work
from .parts import EdgePart


def _digests(values: Ids, is_pairs: bool) -> list[bytes]:
    """They depend on the values alone, not on how those are cut into chunks."""
    if isinstance(values, Texts):
        lengths_hash = xxhash.xxh3_128()
        data_hash = xxhash.xxh3_128()
        for texts in values.chunks():
            bounds, data = laid_out(texts)
            lengths_hash.update(np.diff(bounds).data)
            data_hash.update(data.data)
        return [lengths_hash.digest(), data_hash.digest()]
    hashes = [xxhash.xxh3_128() for _ in range(2 if is_pairs else 1)]
    for chunk in values.read():
        for column_hash, column in zip(hashes, chunk.T if is_pairs else [chunk], strict=False):
            column_hash.update(as_bytes(column).data)
    return [column_hash.digest() for column_hash in hashes]


def digest_of(part: EdgePart) -> str:
    """Of the edges as they were given: the same for another file name, compression or order of columns."""
    whole = xxhash.xxh3_128()
    for ids in part.ends:
        whole.update(b"".join(_digests(ids, is_pairs=len(part.ends) == 1)))
    for leaf in sorted(part.values):
        whole.update(leaf.encode() + b"".join(_digests(part.values[leaf], is_pairs=False)))
    return whole.hexdigest()


def _mirrored(work: Work, part: EdgePart, twin: str) -> EdgePart:
    leaves = set(map(leaf_of, schema.tables_per(work.state, EDGE, twin)))
    values = {leaf: rows for leaf, rows in part.values.items() if leaf in leaves}
    return replace(part, name=twin, ends=part.sides()[::-1], values=values, shape=None, nodes=None, is_table=False)


def twins_of(work: Work, parts: list[EdgePart], given: set[str]) -> list[EdgePart]:
    """A graph that has mirrored another so far goes on doing so, unless it is `given` edges of its own."""
    graphs = work.state.graphs
    mirrored = []
    for part in parts if work.append else ():
        twin = graphs[part.name].meaning.reverse if part.name in graphs else ""
        if twin and twin not in given and graphs[twin].num_edge_ids == graphs[part.name].num_edge_ids:
            mirrored.append(_mirrored(work, part, twin))
    return mirrored


def without_repeats(work: Work, parts: list[EdgePart]) -> list[EdgePart]:
    """Each of the others has its digest."""
    fresh = []
    for part in parts:
        part.digest = digest_of(part)
        graph = work.state.graphs.get(part.name)
        if work.append and graph and part.digest in graph.meaning.digests:
            work.note(f"{part.name} was given the edges of {part.ends[0].origin} before, so they were not added again")
            work.rows_left_out += len(part.ends[0]) if part.is_table else 0
        else:
            fresh.append(part)
    return fresh
