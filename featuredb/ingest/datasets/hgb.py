"""The Heterogeneous Graph Benchmark: node.dat, link.dat, label.dat and info.dat. Types are named as in PyG."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..assemble.dataset import Dataset
from ..assemble.numbering import within
from ..base import limits
from ..base.faults import blaming
from ..base.lazy import FLOAT32, INT64, Spill, in_memory, together
from ..base.work import Work
from ..formats.cells import Cells
from ..formats.lines import blocks, lines
from ..formats.picking import Pick, bare_table, pick_floats, read_columns
from ..sources.files import File, Folder


class _NodeList(NamedTuple):
    types: np.ndarray  # of each node, by its id
    rows: np.ndarray  # its number among those of its type
    names: dict[int, str]  # of the types


def _type_names(folder: Folder) -> tuple[dict[int, str], dict[int, str]]:
    """Node type names, and what each link type means. info.dat is JSON, or for Freebase two tables."""
    if "info.dat" not in folder:
        return {}, {}
    text = folder["info.dat"].read_all(limits.HEADER_BYTES).decode("utf-8-sig", "replace")
    with blaming(f"{folder.origin}/info.dat: expected the names of node and link types"):
        if text.lstrip().startswith("{"):
            info = json.loads(text)
            nodes = info["node.dat"].get("node type", info["node.dat"])
            links = info["link.dat"].get("link type", info["link.dat"])
            return {int(k): str(v) for k, v in nodes.items()}, {int(k): v["meaning"] for k, v in links.items()}
        nodes = re.findall(r"(?m)^(\d+)\t+([A-Z_]+)\s*$", text.partition("LINK\tSTART")[0])
        links = re.findall(r"(?m)^(\d+)\t+\d+\t+\d+\t+(\S+)", text)
        return {int(k): v.lower() for k, v in nodes}, {int(k): v for k, v in links}


def _read_nodes(work: Work, file: File) -> tuple[np.ndarray, dict[int, Spill]]:
    """The type of each node, and the features of each type."""
    types = [np.empty(0, np.int64)]
    features: dict[int, Spill] = defaultdict(work.spill)
    widths: dict[int, int] = {}
    count = 0
    for first, block in work.tracked(blocks(file), file.origin, file.known_size, lambda block: len(block.text)):
        fault = f"{file.origin}, from line {first}: expected id, name, type and features, with ids from 0 on"
        with blaming(fault):
            rows = pa.array([line + "\t" for line in block.split("\n") if line], pa.string())
            cells = pc.split_pattern(rows, "\t")
            ids, kinds = (pc.list_element(cells, column).cast(pa.int64()).to_numpy() for column in (0, 2))
            if (ids != np.arange(count, count + len(ids))).any():
                raise ValueError("an id is out of order")
            for kind in np.unique(kinds).tolist():
                texts = pc.list_element(cells, 3).filter(pa.array(kinds == kind))
                values = pc.split_pattern(texts, ",")
                lengths = np.where(pc.equal(texts, ""), 0, pc.list_value_length(values))
                if (lengths != widths.setdefault(kind, lengths[0])).any():
                    raise ValueError(f"nodes of type {kind} differ in their number of features")
                if lengths[0]:
                    features[kind].append(values.flatten().cast(pa.float32()).to_numpy().reshape(len(texts), -1))
        types.append(kinds)
        count += len(ids)
    return np.concatenate(types), features


def _relation(meaning: str | None, link_type: int, dst: str) -> str:
    """`paper-cite-paper` gives `cite`, and `author-paper` gives `to`."""
    words = (meaning or "").split("-")
    if len(words) < 2:
        return str(link_type)
    return "to" if dst in (words[1], words[1][1:]) else words[1]


def _add_links(work: Work, dataset: Dataset, file: File, nodes: _NodeList, meanings: dict[int, str]) -> None:
    picks = Pick([0, 1], Cells.ids, INT64), Pick([2], Cells.ids, INT64), pick_floats([3])
    ends, kinds, weights = read_columns(bare_table(file, 4), *picks)
    # Both by the link's type, its source's and its destination's.
    pair_spills: dict[tuple[int, int, int], Spill] = defaultdict(work.spill)
    weight_spills: dict[tuple[int, int, int], Spill] = defaultdict(work.spill)
    for pairs, kind, weight in together(within(ends, len(nodes.types), "in node.dat"), kinds, weights):
        triples, group = np.unique(np.column_stack([kind, nodes.types[pairs]]), axis=0, return_inverse=True)
        for index, triple in enumerate(triples.tolist()):
            chosen = group.reshape(-1) == index
            pair_spills[tuple(triple)].append(nodes.rows[pairs[chosen]])
            weight_spills[tuple(triple)].append(weight[chosen, 0])

    names = nodes.names
    for link_type, src, dst in sorted(pair_spills):
        relation = _relation(meanings.get(link_type), link_type, names[dst])
        if f"{names[src]}/{relation}/{names[dst]}" in dataset.graphs:
            relation += f"_{link_type}"
        edges = pair_spills[link_type, src, dst].rows(file.origin, INT64)
        graph = dataset.add_graph(f"{names[src]}/{relation}/{names[dst]}", edges)
        rows = weight_spills[link_type, src, dst].rows(file.origin, FLOAT32)
        if not rows.all(lambda chunk: chunk == 1):
            graph.features["weight"] = rows


def _add_labels(work: Work, dataset: Dataset, folder: Folder, nodes: _NodeList) -> None:
    classes: dict[str, dict[int, list[int]]] = defaultdict(dict)
    splits: dict[str, list[int]] = defaultdict(list)
    # Never label.dat.test_full: in DBLP's, the classes agree with the real ones no more often than chance.
    for name, split in [("label.dat", "train_idx"), ("label.dat.test", "test_idx")]:
        for number, line in lines(blocks(folder[name])) if name in folder else ():
            if not line:
                continue
            with blaming(f"{folder.origin}/{name}, line {number}: expected a node's id, name, type and classes"):
                node, _, _, given = [*line.split("\t"), ""][:4]
                found = [int(text) for text in given.split(",") if text]
                if min([int(node), *found]) < 0 or max(found, default=0) >= limits.COLUMNS:
                    raise ValueError("a number is out of range")
                node_type = nodes.names[nodes.types[int(node)]]
                row = int(nodes.rows[int(node)])
            splits[f"{node_type}/{split}"].append(row)
            classes[node_type][row] = found

    for node_type, labelled in classes.items():
        rows = np.repeat(list(labelled), [len(found) for found in labelled.values()])
        values = np.array([value for found in labelled.values() for value in found], np.int64)
        if any(len(found) > 1 for found in labelled.values()):
            y = np.full((dataset.counts[node_type], values.max() + 1), -1, np.int8)
            y[list(labelled)] = 0
            y[rows, values] = 1
        else:
            y = np.full(dataset.counts[node_type], -1, np.int64)
            y[rows] = values
        dataset.tables[f"{node_type}/y"] = in_memory(y, f"{folder.origin}/label.dat")
    dataset.tables.update({name: in_memory(np.sort(rows), name) for name, rows in splits.items()})
    if splits:
        work.note("HGB publishes no validation nodes: hold some of train_idx back")


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    folder.require("node.dat", "link.dat")
    given, meanings = _type_names(folder)
    types, features = _read_nodes(work, folder["node.dat"])
    names = {kind: given.get(kind, str(kind)).replace("/", "_") for kind in np.unique(types).tolist()}
    dataset = Dataset()
    local = np.empty(len(types), np.int64)
    for kind, name in names.items():
        dataset.counts[name] = int(np.count_nonzero(types == kind))
        local[types == kind] = np.arange(dataset.counts[name])
        if kind in features:
            dataset.tables[f"{name}/x"] = features[kind].rows(folder["node.dat"].origin, FLOAT32)
    nodes = _NodeList(types, local, names)
    _add_links(work, dataset, folder["link.dat"], nodes, meanings)
    _add_labels(work, dataset, folder, nodes)
    return dataset
