"""Planetoid's Cora, Citeseer and Pubmed: `ind.NAME.allx` and its siblings."""

from __future__ import annotations

import itertools

import numpy as np
import scipy

from ...errors import InvalidInputError
from ..assemble.dataset import Dataset
from ..base.faults import blaming
from ..base.lazy import in_memory
from ..base.work import Work
from ..formats.picking import read_id_columns
from ..formats.sparse import Sparse
from ..formats.unpickle import load_pickle
from ..sources.files import File, Folder

_VALIDATION_NODES = 500


def _edges(file: File) -> np.ndarray:
    """The adjacency lists repeat some edges and hold a few self-loops. PyG drops both, and so does this."""
    lists = load_pickle(file)
    with blaming(f"{file.origin} is not a dict of adjacency lists"):
        sources = np.repeat(np.fromiter(lists, np.int64), [len(targets) for targets in lists.values()])
        targets = np.fromiter(itertools.chain.from_iterable(lists.values()), np.int64)
    return np.unique(np.stack([targets, sources], axis=1)[sources != targets], axis=0)[:, ::-1]


def read(work: Work, folder: Folder, prefix: str) -> Dataset:
    folder.require(*(prefix + part for part in ("allx", "tx", "y", "ally", "ty", "graph", "test.index")))
    parts = {part: load_pickle(folder[prefix + part]) for part in ("allx", "tx", "y", "ally", "ty")}
    for part, value in parts.items():
        if getattr(value, "ndim", 0) != 2 or 0 in value.shape or (scipy.sparse.issparse(value) and "y" in part):
            raise InvalidInputError(f"{folder[prefix + part].origin} does not hold a matrix")
    allx, tx, y, ally, ty = parts.values()
    test = read_id_columns(folder[prefix + "test.index"], 1).load()[:, 0]
    work.rows_read.clear()  # in the summary, these would pass for the whole dataset
    known = len(ally)
    fits = (allx.shape[0], tx.shape, ty.shape) == (known, (len(test), allx.shape[1]), (len(test), ally.shape[1]))
    if not fits or test.min() < known or len(np.unique(test)) != len(test):
        raise InvalidInputError(f"{folder.origin}: the sizes of the {prefix}* files do not agree with the test index")

    # Row i of tx and ty belongs to node test[i]. Citeseer skips some ids; those nodes get zeros and no label.
    nodes = np.concatenate([np.arange(known), test])
    count = int(nodes.max()) + 1
    work.need_disk(count * allx.shape[1] * 4, f"{folder.origin}, with a test node numbered {count - 1:,},")
    x = scipy.sparse.vstack([scipy.sparse.coo_matrix(allx), scipy.sparse.coo_matrix(tx)]).tocoo()
    entries = in_memory(np.stack([nodes[x.row], x.col], axis=1), folder.origin)
    one_hot = np.concatenate([ally, ty])
    classes = np.full(count, -1)
    classes[nodes] = np.where(one_hot.any(axis=1), one_hot.argmax(axis=1), -1)

    dataset = Dataset(counts={"": count})
    dataset.tables["x"] = Sparse((count, x.shape[1]), entries, in_memory(x.data.astype(np.float32), prefix)).rows(work)
    dataset.tables["y"] = in_memory(classes, prefix + "ally")
    graph = folder[prefix + "graph"]
    dataset.add_graph("graph", in_memory(_edges(graph), graph.origin))

    validation = np.arange(len(y), min(len(y) + _VALIDATION_NODES, known))
    is_public = work.choose_split(["full", "public"]) == "public"
    train = np.arange(len(y)) if is_public else np.setdiff1d(np.flatnonzero(classes[:known] >= 0), validation)
    dataset.add_splits("", train, validation, np.sort(test))
    return dataset
