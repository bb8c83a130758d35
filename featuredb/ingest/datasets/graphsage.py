"""GraphSAGE's PPI and Reddit, in its own layout and in those that GraphSAINT and DGL gave them. JSON is streamed, since
Reddit's graph takes over a gigabyte."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ijson
import numpy as np

from ...errors import InvalidInputError
from ..assemble.dataset import Dataset
from ..assemble.idtables import add_given_ids
from ..assemble.labels import with_missing
from ..assemble.numbering import within
from ..assemble.undirected import add_reverse_edges
from ..base.faults import blaming
from ..base.lazy import INT64, LazyArray, converted, in_memory, span
from ..base.regroup import arranged
from ..base.texts import as_texts
from ..base.work import Work
from ..formats.npy import read_npy, read_npz
from ..formats.sparse import read_sparse_npz
from ..sources.files import File, Folder, open_zip

_TRAIN, _VAL, _TEST, _UNMARKED = range(4)
_BATCH_VALUES = 20_000


@contextmanager
def _batches(file: File, path: str, keyed: bool = False) -> Iterator[Iterator[list[Any]]]:
    """Lists of the values at `path`, or with `keyed` of the (key, value) pairs of the object there.

    A lookup or conversion that fails inside the block is reported as a fault of the file.
    """
    with (
        file.open() as stream,
        file.work.bar(file.origin, file.known_size) as bar,
        blaming(f"{file.origin} does not have the expected layout"),
        blaming(f"{file.origin} is truncated or damaged", (ijson.JSONError,)),
    ):
        values = (ijson.kvitems if keyed else ijson.items)(stream, path, use_float=True)

        def read() -> Iterator[list[Any]]:
            while batch := list(itertools.islice(values, _BATCH_VALUES)):
                bar.update(stream.tell() - bar.n if file.known_size else 0)
                yield batch

        yield read()


def _read_class_map(file: File, count: int, row_of: Callable[[str], int]) -> LazyArray:
    """Labels from an object that maps each node to a class, or to a list of zeros and ones."""
    positions = file.work.spill()
    values = file.work.spill()
    shapes = set()
    with _batches(file, "", keyed=True) as entries:
        for batch in entries:
            chunk = np.array([value for _, value in batch]).astype(INT64)
            shapes.add(chunk.shape[1:])
            if len(shapes) > 1:
                raise ValueError("nodes differ in their number of labels")
            positions.append(np.array([row_of(key) for key, _ in batch], INT64))
            values.append(chunk)
    labels = values.rows(file.origin, INT64)
    labels, missing = with_missing(converted(labels, np.dtype(np.int8)) if len(labels.shape) > 1 else labels)
    rows = within(positions.rows(file.origin, INT64), count, "of the graph")
    return arranged(file.work, labels, rows, count, missing)


def _role(node: dict) -> int:
    if "val" not in node or "test" not in node:
        return _UNMARKED
    if node["val"]:
        return _VAL
    return _TEST if node["test"] else _TRAIN


def _read_id_map(file: File) -> dict[str, int]:
    with _batches(file, "", keyed=True) as entries:
        row_of = {key: int(row) for batch in entries for key, row in batch}
    if not row_of or sorted(row_of.values()) != list(range(len(row_of))):
        raise InvalidInputError(f"{file.origin} does not number its {len(row_of):,} nodes from 0 without gaps")
    return row_of


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    folder.require(*(f"{prefix}{name}.json" for name in ("G", "id_map", "class_map")))
    graph = folder[prefix + "G.json"]
    row_of = _read_id_map(folder[prefix + "id_map.json"])
    dataset = Dataset(counts={"": len(row_of)})

    with _batches(graph, "nodes.item") as entries:
        nodes = [(node["id"], _role(node)) for batch in entries for node in batch]
        listed = [row_of[str(name)] for name, _ in nodes]
        names = np.array(sorted(row_of, key=row_of.__getitem__))
        are_numbers = all(isinstance(name, int) for name, _ in nodes)
        ids = in_memory(names.astype(INT64) if are_numbers else names, graph.origin)
    if not are_numbers or (ids.load() != np.arange(len(ids))).any():
        add_given_ids(work, dataset, "", ids if are_numbers else as_texts(work, ids), span(0, len(ids), ""), len(ids))
    roles = np.full(len(row_of), _UNMARKED)
    roles[listed] = [role for _, role in nodes]
    dataset.add_roles("", in_memory(roles, graph.origin), (_TRAIN, _VAL, _TEST))
    unmarked = np.count_nonzero(roles == _UNMARKED)
    if unmarked:
        work.note(f"{unmarked:,} nodes lack the val and test marks: left out their edges, as GraphSAGE's loader does")

    # networkx 1, which GraphSAGE requires, writes a link's ends as positions in the node list.
    ends: dict[str | int, int] = dict([*row_of.items(), *enumerate(listed)])
    if any(isinstance(name, int) and name != position for position, (name, _) in enumerate(nodes)):
        work.note(f"{graph.origin}: read the ends of links as positions in the node list, as networkx 1 writes them")
    with _batches(graph, "links.item") as entries:
        links = (np.array([(ends[link["source"]], ends[link["target"]]) for link in batch], INT64) for batch in entries)
        kept = (pairs[(roles[pairs] != _UNMARKED).all(axis=1)] for pairs in links)
        edges = dataset.add_graph("graph", work.spilled(kept, graph.origin, INT64, 2))
    if not len(edges.pairs):
        raise InvalidInputError(f"{graph.origin} has no links")
    with _batches(graph, "directed") as entries:
        is_directed = next(entries, [False])[0]
    if not is_directed:
        add_reverse_edges(work, edges)

    dataset.tables["y"] = _read_class_map(folder[prefix + "class_map.json"], len(row_of), row_of.__getitem__)
    if prefix + "feats.npy" in folder:
        dataset.tables["x"] = read_npy(folder[prefix + "feats.npy"])
    return dataset


def read_graphsaint(work: Work, folder: Folder, prefix: str) -> Dataset:
    folder.require("adj_full.npz", "feats.npy", "class_map.json", "role.json")
    adjacency = read_sparse_npz(folder["adj_full.npz"])
    tables = {"x": read_npy(folder["feats.npy"]), "y": _read_class_map(folder["class_map.json"], len(adjacency), int)}
    dataset = Dataset(tables, counts={"": len(adjacency)})
    dataset.add_graph("graph", adjacency.pairs)
    with _batches(folder["role.json"], "", keyed=True) as entries:
        roles = {role: np.array(ids, np.int64) for batch in entries for role, ids in batch}
        dataset.add_splits("", roles["tr"], roles["va"], roles["te"])
    return dataset


def read_dgl_reddit(work: Work, folder: Folder, prefix: str) -> Dataset:
    has_loops = "reddit_graph.npz" not in folder and "reddit_self_loop_graph.npz" in folder
    graph = "reddit_self_loop_graph.npz" if has_loops else "reddit_graph.npz"
    folder.require("reddit_data.npz", graph)
    arrays = read_npz(open_zip(folder["reddit_data.npz"]), "feature", "label", "node_types")
    adjacency = read_sparse_npz(folder[graph])
    dataset = Dataset({"x": arrays["feature"], "y": arrays["label"]}, counts={"": len(adjacency)})
    dataset.add_graph("graph", adjacency.pairs)
    dataset.add_roles("", arrays["node_types"], codes=(1, 2, 3))
    return dataset
