"""What is learned: which examples make a batch, which graph each split sees, the loss and the score."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import featuredb as fdb

from .batching import by_component, chunks, grown
from .config import Config
from .features import open_inputs
from .graphs import EdgeFilter, GraphView, count_edges

SPLITS = ("train", "val", "test")
_LABEL_ROWS = 1 << 16  # read at once
_MAX_CLASSES = 1 << 20
_MAX_HELD_OUT_EDGES = 20_000
_PERCENTILES = {"train": range(85), "val": range(85, 90), "test": range(90, 100)}


class Examples(NamedTuple):
    """One batch before sampling."""

    graph: GraphView
    seeds: np.ndarray
    target: np.ndarray


class NodeTask:
    """Inductive node classification. Training sees only training nodes; validation adds its own; testing sees all."""

    metric = "micro_f1"

    def __init__(self, db: fdb.Database, config: Config) -> None:
        self._config = config
        _, graph = open_inputs(db)
        if "y" not in db.tables():
            raise fdb.NotFoundError("the store has no labels (table 'y'); add them, or use the task 'link'")
        self._y = db.table("y")
        if len(self._y) != graph.num_nodes or len(self._y.shape) > 2:
            raise fdb.InvalidInputError(
                f"table 'y' has shape {self._y.shape}; it needs a class, or a row of 0s and 1s, "
                f"for each of {graph.num_nodes} nodes"
            )
        self.multilabel = len(self._y.shape) == 2 and self._y.shape[1] > 1
        self.out_dim = self._y.shape[1] if self.multilabel else 0
        self.checksum = 0

        roles = np.full(graph.num_nodes, len(SPLITS), np.uint8)
        self.nodes = {}
        erased = db.schema.erased()
        for role, split in enumerate(SPLITS):
            members = np.setdiff1d(_read_split(db, split, len(self._y)), erased, assume_unique=True)
            both = members[roles[members] < role]
            if len(both):
                raise fdb.InvalidInputError(
                    f"node {both[0]} is in both '{SPLITS[roles[both[0]]]}_idx' and '{split}_idx'"
                )
            roles[members] = role
            self.nodes[split] = self._labelled(split, members)
        filters = {"train": _among(roles, 0), "val": _among(roles, 1), "test": None}
        self.graphs = {split: GraphView(graph, keep, is_counted=False) for split, keep in filters.items()}
        count_edges(list(self.graphs.values()))
        self.checksum ^= self.graphs["train"].checksum

    def _labels(self, nodes: np.ndarray) -> np.ndarray:
        """Checked labels, with -1 for each that is missing: NaN or negative."""
        y = self._y.gather(nodes).astype(np.float64).reshape(len(nodes), -1)
        y[~(y >= 0)] = -1
        wrong = (y != np.floor(y)) | (y > (1 if self.multilabel else _MAX_CLASSES))
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            wanted = "0 or 1" if self.multilabel else f"a class number from 0 to {_MAX_CLASSES}"
            raise fdb.InvalidInputError(f"node {nodes[row]} has the label {y[row, column]} in 'y', not {wanted}")
        return y.astype(np.int8) if self.multilabel else y[:, 0].astype(np.int64)

    def _labelled(self, split: str, members: np.ndarray) -> np.ndarray:
        """The members that have a label. For the training split, this also counts the classes."""
        found = [members[:0]]
        for nodes in chunks(members, _LABEL_ROWS):
            y = self._labels(nodes)
            found.append(nodes[(y >= 0).reshape(len(nodes), -1).any(axis=1)])
            if split == "train":
                self.out_dim = max(self.out_dim, int(y.max()) + 1)
                self.checksum = zlib.crc32(nodes.tobytes() + y.tobytes(), self.checksum)
        labelled = np.concatenate(found)
        if split != "test" and not len(labelled):
            raise fdb.InvalidInputError(f"none of the {len(members)} nodes in '{split}_idx' has a label in 'y'")
        return labelled

    def batches(self, split: str, rng: np.random.Generator) -> list[Any]:
        """One pass over a split, as keys for `examples`."""
        nodes = self.nodes[split]
        config = self._config
        if split != "train":
            return list(chunks(nodes, config.eval_batch_size))
        nodes = rng.permutation(nodes)
        if config.batching == "random":
            return list(chunks(nodes, config.batch_size))
        if config.batching == "grown":
            batches = list(grown(self.graphs[split], nodes, config.batch_size, config.clusters, rng))
        else:
            batches = list(by_component(self.graphs[split], nodes, config.batch_size))
        return [batches[i] for i in rng.permutation(len(batches))]

    def examples(self, split: str, key: np.ndarray, rng: np.random.Generator) -> Examples:
        return Examples(self.graphs[split], key, self._labels(key))

    def loss(self, out: Tensor, target: Tensor) -> Tensor:
        if not self.multilabel:
            return functional.cross_entropy(out, target)
        known = (target >= 0).float()
        return functional.binary_cross_entropy_with_logits(out, target * known, known, reduction="sum") / known.sum()

    def score(self, out: Tensor, target: Tensor) -> tuple[float, float]:
        """The numerator and denominator of micro-F1, which add up over batches."""
        if not self.multilabel:
            return int((out.argmax(1) == target).sum()), len(target)
        predicted = (out > 0) & (target >= 0)
        true = target == 1
        return 2 * int((predicted & true).sum()), int(predicted.sum() + true.sum())

    def constant_score(self) -> float | None:
        """The test score of the one answer that does best on the training nodes."""
        labels = self.out_dim

        def counts(split: str) -> tuple[np.ndarray, np.ndarray]:
            """For each label: the nodes that have it, and those for which it is known."""
            true = np.zeros(labels, np.int64)
            known = np.zeros(labels, np.int64)
            for y in map(self._labels, chunks(self.nodes[split], _LABEL_ROWS)):
                true += (y == 1).sum(0) if self.multilabel else np.bincount(y[y < labels], minlength=labels)
                known += (y >= 0).sum(0)
            return true, known

        true, known = counts("train")
        test_true, test_known = counts("test")
        if not test_known.any():
            return None
        order = np.argsort(-true / np.maximum(known, 1), kind="stable")
        if not self.multilabel:
            return float(test_true[order[0]] / test_known[0])
        answer = order[: 1 + np.argmax(np.cumsum(true[order]) / (np.cumsum(known[order]) + true.sum()))]
        return float(2 * test_true[answer].sum() / max(test_known[answer].sum() + test_true.sum(), 1))


def _among(roles: np.ndarray, last: int) -> EdgeFilter:
    return lambda src, dst: (roles[src] <= last) & (roles[dst] <= last)


def _read_split(db: fdb.Database, split: str, num_nodes: int) -> np.ndarray:
    name = f"{split}_idx"
    if name not in db.tables():
        if split == "test":
            return np.empty(0, np.int64)
        raise fdb.NotFoundError(
            f"the store has no split: no table '{name}'; put node ids there, or import with --split 0.6,0.2,0.2"
        )
    ids = db.table(name)[:]
    if ids.dtype.kind not in "iu":
        raise fdb.InvalidInputError(f"table '{name}' must hold integer node ids, not {ids.dtype}")
    outside = ids[(ids < 0) | (ids >= num_nodes)]
    if len(outside):
        raise fdb.OutOfRangeError(f"table '{name}' holds node {outside[0]}, but there are {num_nodes} nodes")
    return np.unique(ids).astype(np.int64)


class LinkTask:
    """Link prediction. Unless the store has a split of the edges, a hash of its two ends puts each edge in
    training (85%), validation (5%) or test (10%).

    A target's row holds positions in the seeds: a node, its true neighbour, then its negative ones.
    """

    metric = "auc"
    multilabel = False

    def __init__(self, db: fdb.Database, config: Config) -> None:
        self._config = config
        _, graph = open_inputs(db)
        erased = db.schema.erased()
        self._live_below = erased - np.arange(len(erased))
        """For each erased node, how many others come before it."""
        self.out_dim = config.hidden
        self._masks = {split: db[name] for split, name in db.schema.graphs["graph"].split.items()}
        for mask in self._masks.values():
            if mask.shape != (graph.num_edge_ids,):
                raise fdb.InvalidInputError(f"{mask.name!r} needs an entry for each of {graph.num_edge_ids} edge ids")
        self._positives = {split: self._view(graph, split) for split in SPLITS}
        train = self._positives["train"]
        self.graphs = {"train": train, "val": train, "test": self._view(graph, "train", "val")}
        count_edges([*self._positives.values(), self.graphs["test"]])
        self.checksum = train.checksum
        self._ends = {split: np.cumsum(view.degree, dtype=np.int64) for split, view in self._positives.items()}
        for split, ends in self._ends.items():
            if not ends[-1:].any() and not (self._masks and split == "test"):
                raise fdb.InvalidInputError(f"{graph.num_edges} edges are too few: none fell in the {split} split")

    def _view(self, graph: fdb.Graph, *splits: str) -> GraphView:
        """The edges of these adjacent splits."""
        if self._masks:
            masks = [mask for split, mask in self._masks.items() if split in splits]
            return GraphView(graph, masks=masks, is_counted=False)
        low = _PERCENTILES[splits[0]].start
        high = _PERCENTILES[splits[-1]].stop

        def keep(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
            percentile = _pair_hash(src, dst) % np.uint64(100)
            return (percentile >= low) & (percentile < high)

        return GraphView(graph, keep, is_counted=False)

    def batches(self, split: str, rng: np.random.Generator) -> list[Any]:
        """An epoch draws as many edges as there are, with replacement, so a key is only a count."""
        count = int(self._ends[split][-1])
        size = self._config.batch_size
        if split != "train":
            count = min(count, _MAX_HELD_OUT_EDGES)
            size = self._config.eval_batch_size
        return [min(size, count - start) for start in range(0, count, size)]

    def examples(self, split: str, key: int, rng: np.random.Generator) -> Examples:
        view = self._positives[split]
        ends = self._ends[split]
        nodes = np.searchsorted(ends, rng.integers(ends[-1], size=key), side="right")
        degree = view.degree[nodes]
        neighbors = view.edges(nodes)[0][np.cumsum(degree) - degree + rng.integers(degree)]
        negatives = rng.integers(view.num_nodes - len(self._live_below), size=(key, self._config.negatives))
        negatives += np.searchsorted(self._live_below, negatives, "right")
        seeds, target = np.unique(np.column_stack([nodes, neighbors, negatives]), return_inverse=True)
        graph = self.graphs[split]
        if split == "train" or self._masks:  # it must see no edge that it is asked about, nor the reverse of one
            asked = _pair_hash(nodes, neighbors)
            graph = graph.hiding(lambda src, dst: ~np.isin(_pair_hash(src, dst), asked))
        return Examples(graph, seeds, target.reshape(key, -1))

    def _logits(self, out: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        vectors = functional.embedding(target, out)
        logits = (vectors[:, :1] * vectors[:, 1:]).sum(2) / out.shape[1] ** 0.5
        return logits[:, 0], logits[:, 1:].flatten()

    def loss(self, out: Tensor, target: Tensor) -> Tensor:
        positive, negative = self._logits(out, target)
        return functional.softplus(-positive).mean() + functional.softplus(negative).mean()

    def score(self, out: Tensor, target: Tensor) -> tuple[float, float]:
        """ROC AUC: the batch's (positive, negative) pairs that are in order, a tie being half, and all its pairs."""
        positive, negative = self._logits(out, target)
        negative = negative.sort().values
        positive = positive.contiguous()
        beaten = torch.searchsorted(negative, positive) + torch.searchsorted(negative, positive, right=True)
        return int(beaten.sum()) / 2, len(positive) * len(negative)

    def constant_score(self) -> float:
        """Every pair ties."""
        return 0.5


def _pair_hash(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser over an unordered pair, so both directions of an edge share a fate."""
    z = np.minimum(a, b).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.maximum(a, b).astype(np.uint64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


Task = NodeTask | LinkTask
