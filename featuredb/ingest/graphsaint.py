"""GraphSAINT's Flickr, Reddit, Yelp, PPI and Amazon: adj_full.npz, feats.npy, class_map.json and role.json."""

from __future__ import annotations

import numpy as np

from .dataset import Dataset
from .files import Folder
from .job import Job
from .jsonmaps import batches, read_class_map
from .npy import read_npy
from .sparse import read_sparse_npz

MARKER = r"()(?:adj_full\.npz|role\.json)"


def read(job: Job, folder: Folder, prefix: str) -> Dataset:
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
