"""GraphSAGE's PPI and Reddit: NAME-G.json, NAME-id_map.json, NAME-class_map.json and NAME-feats.npy."""

from __future__ import annotations

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import IDS, ORDER
from ..assemble.dataset import Dataset
from ..assemble.undirected import add_reverse_edges
from ..base.lazy import INT64, Spill, in_memory
from ..base.work import Work
from ..formats.npy import read_npy
from ..sources.files import File, Folder
from .jsonmaps import batches, read_class_map

MARKER = r"([^/]+-)(?:G|id_map)\.json"

_TRAIN, _VAL, _TEST, _UNMARKED = range(4)


def _role(node: dict) -> int:
    if "val" not in node or "test" not in node:
        return _UNMARKED
    return _VAL if node["val"] else _TEST if node["test"] else _TRAIN


def _add_id_map(dataset: Dataset, row_of: dict[str, int], are_numbers: bool) -> None:
    names = sorted(row_of, key=row_of.__getitem__)
    ids = np.array(names).astype(INT64) if are_numbers else np.char.encode(names, "utf-8")
    if not are_numbers or (ids != np.arange(len(ids))).any():
        dataset.tables[IDS] = in_memory(ids if are_numbers else ids.view(np.uint8).reshape(len(ids), -1), IDS)
        dataset.tables[ORDER] = in_memory(np.argsort(ids), ORDER)


def _read_id_map(file: File) -> dict[str, int]:
    with batches(file, "", keyed=True) as entries:
        row_of = {key: int(row) for batch in entries for key, row in batch}
    if not row_of or sorted(row_of.values()) != list(range(len(row_of))):
        raise InvalidInputError(f"{file.origin} does not number its {len(row_of):,} nodes from 0 without gaps")
    return row_of


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    folder.require(*(f"{prefix}{name}.json" for name in ("G", "id_map", "class_map")))
    graph = folder[prefix + "G.json"]
    row_of = _read_id_map(folder[prefix + "id_map.json"])
    dataset = Dataset(counts={"": len(row_of)})

    with batches(graph, "nodes.item") as entries:
        nodes = [(node["id"], _role(node)) for batch in entries for node in batch]
        listed = [row_of[str(name)] for name, _ in nodes]
        _add_id_map(dataset, row_of, are_numbers=all(isinstance(name, int) for name, _ in nodes))
    roles = np.full(len(row_of), _UNMARKED)
    roles[listed] = [role for _, role in nodes]
    dataset.add_roles("", in_memory(roles, graph.origin), (_TRAIN, _VAL, _TEST))
    if unmarked := np.count_nonzero(roles == _UNMARKED):
        work.note(f"{unmarked:,} nodes lack the val and test marks: left out their edges, as GraphSAGE's loader does")

    # networkx 1, which GraphSAGE requires, writes a link's ends as positions in the node list.
    ends: dict[str | int, int] = dict([*row_of.items(), *enumerate(listed)])
    if any(isinstance(name, int) and name != position for position, (name, _) in enumerate(nodes)):
        work.note(f"{graph.origin}: read the ends of links as positions in the node list, as networkx 1 writes them")
    links = Spill(work)
    with batches(graph, "links.item") as entries:
        for batch in entries:
            pairs = np.array([(ends[link["source"]], ends[link["target"]]) for link in batch], INT64)
            links.append(pairs[(roles[pairs] != _UNMARKED).all(axis=1)])
    edges = dataset.add_graph("graph", links.rows(graph.origin, INT64, (2,)))
    if not len(edges.pairs):
        raise InvalidInputError(f"{graph.origin} has no links")
    with batches(graph, "directed") as entries:
        is_directed = next(entries, [False])[0]
    if not is_directed:
        add_reverse_edges(work, edges)

    dataset.tables["y"] = read_class_map(folder[prefix + "class_map.json"], len(row_of), row_of.__getitem__)
    if prefix + "feats.npy" in folder:
        dataset.tables["x"] = read_npy(folder[prefix + "feats.npy"])
    return dataset
