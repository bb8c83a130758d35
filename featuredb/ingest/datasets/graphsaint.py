"""GraphSAINT's Flickr, Reddit, Yelp, PPI and Amazon: adj_full.npz, feats.npy, class_map.json and role.json."""

from __future__ import annotations

import numpy as np

from ..assemble.dataset import Dataset
from ..base.work import Work
from ..formats.npy import read_npy
from ..formats.sparse import read_sparse_npz
from ..sources.files import Folder
from .jsonmaps import batches, read_class_map

MARKER = r"()(?:adj_full\.npz|role\.json)"


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    folder.require("adj_full.npz", "feats.npy", "class_map.json", "role.json")
    adjacency = read_sparse_npz(folder["adj_full.npz"])
    count = adjacency.shape[0]
    dataset = Dataset(counts={"": count})
    dataset.tables["x"] = read_npy(folder["feats.npy"])
    dataset.tables["y"] = read_class_map(folder["class_map.json"], count, int)
    dataset.add_graph("graph", adjacency.pairs)
    with batches(folder["role.json"], "", keyed=True) as entries:
        roles = {role: np.array(ids, np.int64) for batch in entries for role, ids in batch}
        dataset.add_splits("", roles["tr"], roles["va"], roles["te"])
    return dataset
