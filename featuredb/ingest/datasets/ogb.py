"""The Open Graph Benchmark's raw folders: CSV or binary, with or without node types."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import GRAPH, LINKS, SPLITS, table_name
from ..assemble.dataset import Dataset, edge_pairs
from ..assemble.tables import as_rows
from ..base import limits
from ..base.faults import blaming
from ..base.lazy import LazyArray, in_memory, integers, is_storable, zipped
from ..base.work import Work
from ..formats.detect import Item
from ..formats.lines import blocks, lines
from ..formats.npy import read_npz
from ..formats.objects import read_pt
from ..formats.picking import read_id_columns, read_numbers
from ..formats.text import TextSheet
from ..sources.files import File, Folder, open_zip

_SPLIT_FILES = dict(zip(("train", "valid", "test"), SPLITS, strict=True))
# ogbn-products and proteins, and ogbl-ppa, ddi and collab, list each edge once, and OGB's loader adds its reverse. Only
# their splits name them, and collab's years of edges.
_ONE_WAY = r"split/(sales_ranking|species|throughput|target)/.*|raw/edge_year\.csv\.gz"
_CSV = r"raw/(?:[\w-]+/([^/]+)/)?(edge|(?:node|edge)[-_]\w+|species|num-(?:node|edge)-list)\.csv\.gz"
# The store's leaves for OGB's keys. Its CSV files spell some differently from its binary ones.
_LEAVES = {"node_feat": "x", "node_label": "y", "species": "node_species", "edge_feat": "edge_attr"}
_CSV_KEYS = {"edge": "edge_index", "num-node-list": "num_nodes_list", "num-edge-list": "num_edges_list"}


class _OgbArray(NamedTuple):
    key: str
    owner: str  # the node type or edge type that it is for
    rows: LazyArray


def _numbers(file: File) -> LazyArray:
    return read_numbers(TextSheet(file, bare=True))


def _only_count(rows: LazyArray) -> int:
    if len(rows) != 1 or rows.width != 1:
        raise InvalidInputError(
            f"{rows.origin} lists {len(rows):,} graphs, but a store holds one; use an ogbn-* dataset"
        )
    return int(integers(rows).load().item())


def _cells(file: File) -> list[list[str]]:
    file.read_all(limits.HEADER_BYTES)
    return [line.split(",") for _, line in lines(blocks(file)) if line]


def _csv(folder: Folder) -> Iterator[_OgbArray]:
    homes = ["raw/"]  # of the graphs
    if folder.match(r"raw/(num-node-dict|triplet-type-list)\.csv\.gz"):
        folder.require("raw/num-node-dict.csv.gz", "raw/triplet-type-list.csv.gz")
        homes = [f"raw/relations/{'___'.join(triple)}/" for triple in _cells(folder["raw/triplet-type-list.csv.gz"])]
        file = folder["raw/num-node-dict.csv.gz"]
        with blaming(f"{file.origin} is not one graph's node counts"):
            for node_type, count in zip(*_cells(file), strict=True):
                yield _OgbArray("num_nodes_list", node_type, in_memory(np.array(int(count)), file.origin))
    else:
        remark = "" if "raw/node-feat.csv.gz" in folder else ", and raw/node-feat.csv.gz if the dataset has features"
        folder.require("raw/edge.csv.gz", "raw/num-node-list.csv.gz", "raw/num-edge-list.csv.gz", remark=remark)
    folder.require(*(home + name for home in homes for name in ("edge.csv.gz", "num-edge-list.csv.gz")))
    for found in folder.match(_CSV):
        owner, key = found.groups()
        rows = read_id_columns(folder[found[0]], 2) if key == "edge" else _numbers(folder[found[0]])
        yield _OgbArray(_CSV_KEYS.get(key, key), owner or "", rows)


def _binary(folder: Folder) -> Iterator[_OgbArray]:
    """With types, there is a file for each key, and in it an array for each type."""
    is_typed = "raw/edge_index_dict.npz" in folder
    if is_typed:
        folder.require("raw/num_nodes_dict.npz")
    for found in folder.match(r"raw/(data|num_nodes|(?:node|edge)[-_]\w+?)(?:_dict)?\.npz"):
        required = ("edge_index", "num_nodes_list", "num_edges_list") if found[1] == "data" else ()
        for name, rows in read_npz(open_zip(folder[found[0]]), *required).items():
            key = found[1].replace("num_nodes", "num_nodes_list") if is_typed else name
            yield _OgbArray(key, name if is_typed else "", edge_pairs(rows) if key == "edge_index" else rows)


def _add(dataset: Dataset, key: str, owner: str, rows: LazyArray) -> None:
    graph = owner.replace("___", "/") or GRAPH
    leaf = _LEAVES.get(key.replace("-", "_"), key)
    values = rows if leaf in ("x", "edge_attr") else rows.flat()
    if key == "num_nodes_list":
        dataset.counts[owner] = _only_count(rows)
    elif key == "edge_index":
        dataset.add_graph(graph, rows)
    elif key == "num_edges_list":
        pairs = dataset.graphs[graph].pairs
        count = _only_count(rows)
        if len(pairs) != count:
            raise InvalidInputError(f"{pairs.origin} has {len(pairs):,} edges, but {rows.origin} says {count:,}")
    elif key.startswith("edge") and graph in dataset.graphs:
        dataset.graphs[graph].features[leaf] = values
    elif key.startswith(("node", "species")):
        dataset.tables[table_name(owner, leaf)] = values


def add_split_dict(work: Work, dataset: Dataset, file: File, node_type: str) -> None:
    """`split_dict.pt` maps train, valid and test to ids, or to the ids of each node type."""
    for key, item in read_pt(file).items():
        split, _, owner = key.partition("/")
        if split in _SPLIT_FILES and owner and owner not in dataset.counts:
            _add_links(work, dataset, split, {owner: item})
        elif split in _SPLIT_FILES and (owner or node_type) in dataset.counts:
            dataset.tables[table_name(owner or node_type, _SPLIT_FILES[split])] = as_rows(work, item)
        else:
            dataset.tables[table_name(node_type, re.sub("[-/]", "_", key) + "_idx")] = as_rows(work, item)


def _add_splits(work: Work, dataset: Dataset, folder: Folder) -> None:
    names = sorted({found[1] for found in folder.match(r"split/([^/]+)/.*")})
    if not names:
        return
    split = folder.under(f"split/{work.choose_split(names)}/")
    found = split.match(r"(?:([^/]+)/)?(?:train|valid|test)\.csv\.gz")
    if "split_dict.pt" in split:
        add_split_dict(work, dataset, split["split_dict.pt"], "")
    elif found:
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
        rows = as_rows(work, item)
        if is_storable(rows.dtype):
            dataset.tables[table_name(LINKS, _SPLIT_FILES[split].removesuffix("idx") + key)] = rows
        else:
            work.note(f"skipped {rows.origin}: it is not numbers")


def _interleaved(even: LazyArray, odd: LazyArray) -> LazyArray:
    rows = zipped(lambda *chunks: np.stack(chunks, axis=1).reshape(-1, *even.shape[1:]), even, odd)
    return replace(rows, shape=(2 * len(even), *even.shape[1:]), locate=lambda row: even.where(row // 2))


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    dataset = Dataset()
    is_binary = "raw/edge_index_dict.npz" in folder or "raw/data.npz" in folder
    arrays = _binary(folder) if is_binary else _csv(folder)
    for array in sorted(arrays, key=lambda array: array.key not in ("num_nodes_list", "edge_index")):  # those go first
        _add(dataset, array.key, array.owner, array.rows)
    if not is_binary and GRAPH in dataset.graphs and folder.match(_ONE_WAY):
        edges = dataset.graphs[GRAPH]
        edges.pairs = _interleaved(edges.pairs, edges.pairs.flipped())
        edges.is_undirected = True
        edges.features = {name: _interleaved(rows, rows) for name, rows in edges.features.items()}
        work.note("followed each edge with its reverse, as OGB's loader does for this dataset")
    _add_splits(work, dataset, folder)
    return dataset
