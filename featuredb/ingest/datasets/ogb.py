"""The Open Graph Benchmark's raw folders: CSV or binary, with or without node types."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import LINKS, SPLITS, table_name
from ..assemble.dataset import Dataset, EdgeList, edge_pairs
from ..assemble.tables import as_rows
from ..base import limits
from ..base.lazy import INT64, LazyArray, integers, is_storable
from ..base.work import Work
from ..formats.detect import Item
from ..formats.lines import blocks, lines
from ..formats.npy import read_npz
from ..formats.objects import read_pt
from ..formats.picking import Pick, read_columns, read_numbers
from ..formats.text import TextSheet
from ..sources.files import File, Folder, open_zip

MARKER = r"()raw/(?:(?:edge|num-node-list|num-node-dict|triplet-type-list)\.csv\.gz|(?:data|edge_index_dict)\.npz)"

_SPLIT_FILES = dict(zip(("train", "valid", "test"), SPLITS, strict=True))
# ogbn-products and proteins, and ogbl-ppa, ddi and collab, list each edge once, and OGB's loader adds its reverse. Only
# their splits name them, and collab's years of edges.
_ONE_WAY = r"split/(sales_ranking|species|throughput|target)/.*|raw/edge_year\.csv\.gz"


def _numbers(file: File) -> LazyArray:
    return read_numbers(TextSheet(file, bare=True))


def _only_count(rows: LazyArray) -> int:
    if len(rows) != 1 or rows.row_bytes != rows.dtype.itemsize:
        raise InvalidInputError(
            f"{rows.origin} lists {len(rows):,} graphs, but a store holds one; use an ogbn-* dataset"
        )
    return int(integers(rows).load().item())


def _check_count(pairs: LazyArray, expected: LazyArray) -> LazyArray:
    if len(pairs) != (count := _only_count(expected)):
        raise InvalidInputError(f"{pairs.origin} has {len(pairs):,} edges, but {expected.origin} says {count:,}")
    return pairs


def _add_node_table(dataset: Dataset, node_type: str, key: str, rows: LazyArray) -> None:
    leaf = {"node_feat": "x", "node_label": "y"}.get(key.replace("-", "_"), key)
    dataset.tables[table_name(node_type, leaf)] = rows if leaf == "x" else rows.flat()


def _add_edge_table(edges: EdgeList, key: str, rows: LazyArray) -> None:
    is_main = key.replace("-", "_") == "edge_feat"
    edges.features["edge_attr" if is_main else key] = rows if is_main else rows.flat()


def _add_csv_edges(dataset: Dataset, folder: Folder, name: str, prefix: str) -> None:
    (pairs,) = read_columns(TextSheet(folder[prefix + "edge.csv.gz"], bare=True).require_width(2), Pick([0, 1], INT64))
    edges = dataset.add_graph(name, _check_count(pairs, _numbers(folder[prefix + "num-edge-list.csv.gz"])))
    for found in folder.under(prefix).match(r"(edge[-_]\w+)\.csv\.gz"):
        _add_edge_table(edges, found[1], _numbers(folder[prefix + found[0]]))


def _read_csv(dataset: Dataset, folder: Folder) -> None:
    folder.require(
        "raw/edge.csv.gz",
        "raw/num-node-list.csv.gz",
        "raw/num-edge-list.csv.gz",
        remark="" if "raw/node-feat.csv.gz" in folder else ", and raw/node-feat.csv.gz if the dataset has features",
    )
    dataset.counts[""] = _only_count(_numbers(folder["raw/num-node-list.csv.gz"]))
    _add_csv_edges(dataset, folder, "graph", "raw/")
    for found in folder.match(r"raw/(node[-_]\w+|species)\.csv\.gz"):
        _add_node_table(dataset, "", "node_species" if found[1] == "species" else found[1], _numbers(folder[found[0]]))


def _cells(file: File) -> list[list[str]]:
    file.read_all(limits.HEADER_BYTES)
    return [line.split(",") for _, line in lines(blocks(file)) if line]


def _read_typed_csv(dataset: Dataset, folder: Folder) -> None:
    folder.require("raw/num-node-dict.csv.gz", "raw/triplet-type-list.csv.gz")
    try:
        node_types, counts = _cells(folder["raw/num-node-dict.csv.gz"])
        dataset.counts = dict(zip(node_types, map(int, counts), strict=True))
    except ValueError:
        raise InvalidInputError(f"{folder.origin}/raw/num-node-dict.csv.gz is not one graph's node counts") from None
    relations = {"/".join(t): f"raw/relations/{'___'.join(t)}/" for t in _cells(folder["raw/triplet-type-list.csv.gz"])}
    folder.require(
        *(prefix + file for prefix in relations.values() for file in ("edge.csv.gz", "num-edge-list.csv.gz"))
    )
    for name, prefix in relations.items():
        _add_csv_edges(dataset, folder, name, prefix)
    for found in folder.match(r"raw/node-(?:feat|label)/([^/]+)/(node[-_]\w+)\.csv\.gz"):
        _add_node_table(dataset, found[1], found[2], _numbers(folder[found[0]]))


def _arrays(folder: Folder, name: str, *keys: str) -> dict[str, LazyArray]:
    archive = open_zip(folder[name])
    archive.require(*(f"{key}.npy" for key in keys))
    return read_npz(archive)


def _read_binary(dataset: Dataset, folder: Folder) -> None:
    arrays = _arrays(folder, "raw/data.npz", "edge_index", "num_nodes_list", "num_edges_list")
    dataset.counts[""] = _only_count(arrays["num_nodes_list"])
    edges = dataset.add_graph("graph", _check_count(edge_pairs(arrays.pop("edge_index")), arrays["num_edges_list"]))
    if "raw/node-label.npz" in folder:
        arrays.update(_arrays(folder, "raw/node-label.npz", "node_label"))
    for key, rows in arrays.items():
        if key.startswith("node_"):
            _add_node_table(dataset, "", key, rows)
        elif key.startswith("edge_"):
            _add_edge_table(edges, key, rows)


def _read_typed_binary(dataset: Dataset, folder: Folder) -> None:
    dataset.counts = {name: _only_count(rows) for name, rows in _arrays(folder, "raw/num_nodes_dict.npz").items()}
    for key, rows in _arrays(folder, "raw/edge_index_dict.npz").items():
        dataset.add_graph(key.replace("___", "/"), edge_pairs(rows))
    for found in folder.match(r"raw/(?!edge_index_dict)((node|edge)[-_]\w+?)(?:_dict)?\.npz"):
        for key, rows in _arrays(folder, found[0]).items():
            if found[2] == "node":
                _add_node_table(dataset, key, found[1], rows)
            elif (edges := dataset.graphs.get(key.replace("___", "/"))) is not None:
                _add_edge_table(edges, found[1], rows)


def add_split_dict(work: Work, dataset: Dataset, file: File, node_type: str) -> None:
    """`split_dict.pt` maps train, valid and test to ids, or to the ids of each node type."""
    for key, item in read_pt(file).items():
        split, _, owner = key.partition("/")
        if split in _SPLIT_FILES and owner and owner not in dataset.counts:
            _add_links(work, dataset, split, {owner: item})
        elif split in _SPLIT_FILES and (owner or node_type) in dataset.counts:
            dataset.tables[table_name(owner or node_type, _SPLIT_FILES[split])] = as_rows(work, item)
        else:
            dataset.tables[table_name(node_type, key.replace("-", "_").replace("/", "_") + "_idx")] = as_rows(
                work, item
            )


def _add_splits(work: Work, dataset: Dataset, folder: Folder) -> None:
    names = sorted({found[1] for found in folder.match(r"split/([^/]+)/.*")})
    if not names:
        return
    split = folder.under(f"split/{work.choose_split(names)}/")
    if "split_dict.pt" in split:
        add_split_dict(work, dataset, split["split_dict.pt"], "")
    elif found := split.match(r"(?:([^/]+)/)?(?:train|valid|test)\.csv\.gz"):
        for node_type in sorted({match[1] or "" for match in found}):
            files = [table_name(node_type, f"{name}.csv.gz") for name in _SPLIT_FILES]
            split.require(*files)
            dataset.add_splits(node_type, *(_numbers(split[file]) for file in files))
    else:
        split.require(*(f"{name}.pt" for name in _SPLIT_FILES))
        for name in _SPLIT_FILES:
            _add_links(work, dataset, name, read_pt(split[f"{name}.pt"]))


def _add_links(work: Work, dataset: Dataset, split: str, arrays: Mapping[str, Item]) -> None:
    """The pairs to predict and their negatives, under OGB's keys: `link/val_edge`, `link/test_edge_neg`."""
    for key, item in arrays.items():
        if is_storable((rows := as_rows(work, item)).dtype):
            dataset.tables[table_name(LINKS, _SPLIT_FILES[split].removesuffix("idx") + key)] = rows
        else:
            work.note(f"skipped {rows.origin}: it is not numbers")


def _doubled(rows: LazyArray, flip: bool) -> LazyArray:
    def twice(chunk: np.ndarray) -> np.ndarray:
        return np.stack([chunk, chunk[:, ::-1] if flip else chunk], axis=1).reshape(-1, *chunk.shape[1:])

    shape = (2 * len(rows), *rows.shape[1:])
    return LazyArray(rows.origin, shape, rows.dtype, lambda: map(twice, rows.read()), lambda row: rows.where(row // 2))


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    dataset = Dataset()
    if "raw/edge_index_dict.npz" in folder:
        _read_typed_binary(dataset, folder)
    elif "raw/data.npz" in folder:
        _read_binary(dataset, folder)
    elif folder.match(r"raw/(num-node-dict|triplet-type-list)\.csv\.gz"):
        _read_typed_csv(dataset, folder)
    else:
        _read_csv(dataset, folder)
        if folder.match(_ONE_WAY):
            edges = dataset.graphs["graph"]
            edges.pairs, edges.is_undirected = _doubled(edges.pairs, flip=True), True
            edges.features = {name: _doubled(rows, flip=False) for name, rows in edges.features.items()}
            work.note("followed each edge with its reverse, as OGB's loader does for this dataset")
    _add_splits(work, dataset, folder)
    return dataset
