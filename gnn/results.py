"""What a run reports: each epoch's sums, and its result."""

from __future__ import annotations

import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from .model import Model
from .ranks import Ranks
from .samplers import Block

_MOST_CUT_OFF = 0.25  # the share of the seeds that may lose all their edges without a warning


@dataclass
class Tally:
    """An epoch's loss, and how much of the seeds' neighbourhoods the sampler let the model see."""

    steps: int = 0
    seconds: float = 0.0
    batches: int = 0
    loss: float = 0.0
    largest_layer: int = 0
    edges: int = 0
    """The seeds'."""
    edges_kept: int = 0
    linked: int = 0
    """The seeds that have edges."""
    linked_kept: int = 0

    def add(self, blocks: list[Block]) -> None:
        top = blocks[-1]
        degree = top.degree[: top.num_dst]
        self.batches += 1
        self.largest_layer = max(self.largest_layer, len(blocks[0].degree))
        self.edges += int(degree.sum())
        self.edges_kept += len(top.dst)
        self.linked += int(degree.count_nonzero())
        self.linked_kept += len(top.dst.unique_consecutive())

    def over(self, ranks: Ranks) -> Tally:
        """All the ranks', who take their steps together."""
        tallies = ranks.gather(asdict(self))
        sums = Tally(**{name: sum(tally[name] for tally in tallies) for name in tallies[0]})
        largest = max(tally["largest_layer"] for tally in tallies)
        return replace(sums, steps=self.steps, seconds=self.seconds, largest_layer=largest)

    def summary(self) -> dict[str, float]:
        """An entry of `Result.history`, but for its score."""
        kept = self.edges_kept / self.edges if self.edges else 1.0
        cut_off = (self.linked - self.linked_kept) / max(self.linked, 1)
        coverage = {"max_layer_nodes": self.largest_layer, "edges_kept": kept, "seeds_cut_off": cut_off}
        return {"loss": self.loss / max(self.batches, 1), "seconds": self.seconds, **coverage}


def warn_if_low(coverage: dict[str, float]) -> None:
    if coverage["seeds_cut_off"] > _MOST_CUT_OFF:
        warnings.warn(
            f"{coverage['seeds_cut_off']:.0%} of the seeds get none of their neighbours, and only "
            f"{coverage['edges_kept']:.1%} of their edges are kept, so the model hardly sees the graph; "
            "raise samples, or use batching 'grown' with fewer clusters",
            stacklevel=4,
        )


@dataclass(frozen=True)
class Result:
    """What `train` returns, on every rank."""

    model: Model = field(repr=False)  # as of the best epoch, in evaluation mode
    metric: str  # "micro_f1" or "auc"
    val_score: float
    test_score: float | None  # None if the store has no labelled test node
    best_epoch: int
    history: list[dict[str, float]] = field(repr=False)  # each epoch's loss, val_score, seconds and coverage
    plan: str | None
    io: dict[str, Any]  # the back end, the method and the counters of the training batches' reads, summed over ranks
    constant_score: float | None  # the test score of the best answer that is the same for every node

    @property
    def coverage(self) -> dict[str, float]:
        """The most nodes that a layer had in training, the share of the seeds' edges that were kept, and the share of
        the seeds that kept none of theirs."""
        epochs = [epoch for epoch in self.history if "edges_kept" in epoch]  # the first release saved none
        joins: dict[str, Any] = {"max_layer_nodes": np.max, "edges_kept": np.mean, "seeds_cut_off": np.mean}
        return {key: join([epoch[key] for epoch in epochs]).item() for key, join in joins.items() if epochs}

    def summary(self) -> dict[str, Any]:
        """What `python -m gnn train --json` prints."""
        config = self.model.config
        return {
            f"test_{self.metric}": self.test_score,
            f"val_{self.metric}": self.val_score,
            f"constant_{self.metric}": self.constant_score,
            "model": config.model,
            "layers": config.layers,
            "seed": config.seed,
            "epochs": len(self.history),
            "best_epoch": self.best_epoch,
            "epoch_seconds": float(np.median([epoch["seconds"] for epoch in self.history])),
            **self.coverage,
            "plan": self.plan,
            **self.io,
        }

    def _served_from_memory(self) -> str:
        """A stream may rightly keep no hot rows, and then a bare 0 would read as memory left unused."""
        if self.io["io"] == "mmap":
            return "from the page cache"
        if not self.io["cache_hits"] and self.io["method"] in ("scan", "packing"):
            return "none cached (the memory saves more reads by letting batches share each pass over x)"
        return f"{self.io['cache_hits']:,} from cache"

    def __str__(self) -> str:
        metric = {"micro_f1": "micro-F1", "auc": "AUC"}[self.metric]
        io = self.io
        test = "no test nodes" if self.test_score is None else f"test {metric} {self.test_score:.4f}"
        if self.constant_score is not None:
            test += f" (a constant guess: {self.constant_score:.4f})"
        seen = "layers of up to {max_layer_nodes:,} nodes kept {edges_kept:.1%} of the seeds' edges\n"
        source = f"plan {self.plan}" if self.plan else "table x"
        return (
            f"{test}, validation {self.val_score:.4f} (epoch {self.best_epoch} of {len(self.history)})\n"
            f"{seen.format(**self.coverage) if self.coverage else ''}"
            f"{source} through {io['io']}: {io['rows']:,} rows, {self._served_from_memory()}, "
            f"{io['bytes_read'] / 2**20:,.1f} MiB read in {io['requests']:,} requests, "
            f"{io['bytes_written'] / 2**20:,.1f} MiB written, {io['stall_seconds']:.2f} s stalled"
        )
