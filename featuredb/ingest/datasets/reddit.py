"""DGL's Reddit: reddit_data.npz and reddit_graph.npz."""

from __future__ import annotations

from ..assemble.dataset import Dataset
from ..base.work import Work
from ..formats.npy import read_npz
from ..formats.sparse import read_sparse_npz
from ..sources.files import Folder, open_zip

MARKER = r"()reddit_(?:self_loop_)?(?:data|graph)\.npz"


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    has_loops = "reddit_graph.npz" not in folder and "reddit_self_loop_graph.npz" in folder
    graph = "reddit_self_loop_graph.npz" if has_loops else "reddit_graph.npz"
    folder.require("reddit_data.npz", graph)
    archive = open_zip(folder["reddit_data.npz"])
    archive.require("feature.npy", "label.npy", "node_types.npy")
    arrays = read_npz(archive)
    adjacency = read_sparse_npz(folder[graph])

    dataset = Dataset({"x": arrays["feature"], "y": arrays["label"]}, counts={"": adjacency.shape[0]})
    dataset.add_graph("graph", adjacency.pairs)
    dataset.add_roles("", arrays["node_types"], codes=(1, 2, 3))
    return dataset
