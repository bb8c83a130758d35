"""DGL GraphBolt's on-disk datasets, which a metadata.yaml describes."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from typing import Any

import yaml

from ...storage.names import SPLITS, table_name
from ..assemble.dataset import Dataset, edge_pairs
from ..assemble.labels import normalised, with_missing
from ..assemble.numbering import within
from ..assemble.tables import as_rows
from ..base import limits
from ..base.faults import BAD_DATA, blaming
from ..base.lazy import LazyArray, chained, integers
from ..base.regroup import arranged
from ..base.words import role_of
from ..base.work import Work
from ..formats.npy import read_npy
from ..formats.objects import read_pt
from ..formats.picking import read_id_columns
from ..sources.files import File, Folder

_SETS = dict(zip(("train_set", "validation_set", "test_set"), SPLITS, strict=True))


def _file(folder: Folder, entry: dict[str, Any]) -> File:
    return folder[posixpath.normpath(entry["path"])]


def _array(work: Work, folder: Folder, entry: dict[str, Any]) -> LazyArray:
    file = _file(folder, entry)
    return as_rows(work, read_pt(file)[""]) if entry["format"] == "torch" else read_npy(file)


def _type(entry: dict[str, Any]) -> str:
    return (entry.get("type") or "").replace(":", "/")


def _add_features(work: Work, dataset: Dataset, folder: Folder, entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        rows = _array(work, folder, entry)
        name = entry["name"]
        if entry["domain"] == "edge":
            dataset.graphs[_type(entry) or "graph"].features["edge_attr" if name == "feat" else name] = rows
        else:
            role = role_of(name)
            usual = table_name(_type(entry), role) if role in ("x", "y") else None
            dataset.tables[usual if usual and usual not in dataset.tables else table_name(_type(entry), name)] = rows


def _add_task(work: Work, dataset: Dataset, folder: Folder, task: dict[str, Any]) -> None:
    """Seed nodes become splits and their labels `y`. Other arrays, such as node pairs, keep their names."""
    labelled_nodes: dict[str, list[LazyArray]] = defaultdict(list)
    given_labels: dict[str, list[LazyArray]] = defaultdict(list)
    for key, split in _SETS.items():
        for group in task.get(key) or []:
            node_type = _type(group)
            arrays = {entry.get("name") or "seeds": _array(work, folder, entry) for entry in group["data"]}
            seeds = next((n for n in ("seeds", "seed_nodes") if n in arrays and len(arrays[n].shape) == 1), None)
            if seeds is not None:
                ids = within(integers(arrays.pop(seeds)), dataset.counts[node_type], "in metadata.yaml")
                dataset.tables[table_name(node_type, split)] = ids
                if "labels" in arrays:
                    labelled_nodes[node_type].append(ids)
                    given_labels[node_type].append(arrays.pop("labels"))
            for name, rows in arrays.items():
                owner = node_type.replace("/", "_")
                dataset.tables[table_name(owner, f"{split.removesuffix('_idx')}_{name}")] = rows
    for node_type, nodes in labelled_nodes.items():
        name = table_name(node_type, "y")
        if name not in dataset.tables:
            labels, missing = with_missing(normalised(chained(*given_labels[node_type])))
            dataset.tables[name] = arranged(work, labels, chained(*nodes), dataset.counts[node_type], missing)


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    described = folder["metadata.yaml"]
    with blaming(f"{described.origin} is not GraphBolt's metadata", (yaml.YAMLError, *BAD_DATA)):
        metadata = yaml.safe_load(described.read_all(limits.YAML_BYTES))
        graph = metadata["graph"]
        dataset = Dataset(counts={_type(entry): int(entry["num"]) for entry in graph["nodes"]})
        for entry in graph["edges"]:
            file = _file(folder, entry)
            pairs = read_id_columns(file, 2) if entry["format"] == "csv" else edge_pairs(read_npy(file))
            dataset.add_graph(_type(entry) or "graph", pairs)
        _add_features(work, dataset, folder, (graph.get("feature_data") or []) + (metadata.get("feature_data") or []))
        tasks = {task.get("name") or str(index): task for index, task in enumerate(metadata.get("tasks") or [])}
        if tasks:
            _add_task(work, dataset, folder, tasks[work.choose_split(list(tasks))])
    return dataset
