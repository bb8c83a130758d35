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
_LEAVES = {"node_feat": "x", "node_label": "y", "node_label_19": "y", "node_label_2K": "y_2k"}


def _node_array(file: File, key: str) -> LazyArray:
    """The large and full sets name their files .npy, but these are float32 without a header."""
    if file.head(len(MAGIC)) == MAGIC:
        return read_npy(file)
    file.work.note(f"{file.origin} has no header: read it as float32, as IGB's loader does")
    return read_raw(file, FLOAT32, (_FEATURES,) if key == "node_feat" else ())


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
        if paper or found[1] == "paper":
            rows = _node_array(folder[found[0]], found[2])
            name = table_name(paper and found[1], _LEAVES.get(found[2], found[2]))
            dataset.tables[name] = normalised(rows) if "label" in found[2] else rows
    count = dataset.counts[paper] = len(dataset.tables[table_name(paper, "x")])

    if is_mag:
        folder.require("meta.pt", "split_dict.pt")
        meta = read_pt(folder["meta.pt"])
        for node_type in sorted(meta.keys() & {"author", "institution"}):
            dataset.counts[node_type] = int(as_rows(work, meta[node_type]).load().item())
        add_split_dict(work, dataset, folder["split_dict.pt"], paper)
    elif work.choose_split(["contiguous", "random"][:: 1 if count == _FULL_PAPERS and not paper else -1]) == "random":
        dataset.fractions = 0.6, 0.2, 0.2
        work.note("IGB's loader splits at random, as `seed=` did here; `split='contiguous'` takes the papers in order")
    else:
        labelled = _FULL_LABELLED if count == _FULL_PAPERS else count
        train, validation = int(labelled * 0.6), int(labelled * 0.2)
        bounds = [0, train, train + validation, labelled]
        dataset.add_splits(paper, *(span(start, stop, "the split") for start, stop in itertools.pairwise(bounds)))
    return dataset
