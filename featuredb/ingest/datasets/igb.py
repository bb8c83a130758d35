"""IGB and OGB's MAG240M, which both keep a folder of .npy files for each node and edge type under `processed`."""

from __future__ import annotations

import itertools
import re

from ...storage.names import table_name
from ...storage.npy import MAGIC
from ..assemble.dataset import Dataset, edge_pairs
from ..assemble.labels import normalised
from ..assemble.tables import as_rows
from ..base.lazy import FLOAT32, LazyArray, span
from ..base.work import Work
from ..formats.npy import read_npy, read_raw
from ..formats.objects import read_pt
from ..sources.files import File, Folder
from .ogb import add_split_dict

_FEATURES = 1024
_FULL_PAPERS = 269_346_174
_FULL_LABELLED = 227_130_858  # the papers of IGB-full that have one of the 19 classes; they come first
_FRACTIONS = 0.6, 0.2, 0.2  # for training, validation and testing
_LEAVES = {"node_feat": "x", "node_label": "y", "node_label_19": "y", "node_label_2K": "y_2k"}


def _node_array(file: File, key: str) -> LazyArray:
    """The large and full sets name their files .npy, but these are float32 without a header."""
    if file.head(len(MAGIC)) == MAGIC:
        return read_npy(file)
    file.work.note(f"{file.origin} has no header: read it as float32, as IGB's loader does")
    return read_raw(file, FLOAT32, (_FEATURES,) if key == "node_feat" else ())


def _add_igb_split(work: Work, dataset: Dataset, paper: str) -> None:
    count = dataset.counts[paper]
    choices = ["contiguous", "random"] if count == _FULL_PAPERS and not paper else ["random", "contiguous"]
    if work.choose_split(choices) == "random":
        dataset.fractions = _FRACTIONS
        work.note("IGB's loader splits at random, as `seed=` did here; `split='contiguous'` takes the papers in order")
        return
    labelled = _FULL_LABELLED if count == _FULL_PAPERS else count
    train, validation, _ = (int(labelled * fraction) for fraction in _FRACTIONS)
    bounds = [0, train, train + validation, labelled]
    dataset.add_splits(paper, *(span(start, stop, "the split") for start, stop in itertools.pairwise(bounds)))


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    relations = {
        re.sub("_{2,3}", "/", found[1]): edge_pairs(read_npy(folder[found[0]]))
        for found in folder.match(r"processed/([^/]+__[^/]+__[^/]+)/edge_index\.npy")
    }
    is_mag = bool(folder.match(r"processed/paper___cites___paper/.*|meta\.pt"))
    cites = "paper___cites___paper" if is_mag else "paper__cites__paper"
    folder.require("processed/paper/node_feat.npy", f"processed/{cites}/edge_index.npy")
    paper = "paper" if len(relations) > 1 else ""

    dataset = Dataset()
    for name, pairs in relations.items():
        dataset.add_graph(name if paper else "graph", pairs)
    for found in folder.match(r"processed/([^/]+)/(node_(?:feat|year|label\w*))\.npy"):
        node_type, key = found.groups()
        if paper or node_type == "paper":
            rows = _node_array(folder[found[0]], key)
            name = table_name(node_type if paper else "", _LEAVES.get(key, key))
            dataset.tables[name] = normalised(rows) if "label" in key else rows
    dataset.counts[paper] = len(dataset.tables[table_name(paper, "x")])

    if is_mag:
        folder.require("meta.pt", "split_dict.pt")
        meta = read_pt(folder["meta.pt"])
        for node_type in sorted(meta.keys() & {"author", "institution"}):
            dataset.counts[node_type] = int(as_rows(work, meta[node_type]).load().item())
        add_split_dict(work, dataset, folder["split_dict.pt"], paper)
    else:
        _add_igb_split(work, dataset, paper)
    return dataset
