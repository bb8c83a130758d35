"""An epoch's sums: its loss, and how much of the seeds' neighbourhoods the sampler let the model see."""

from __future__ import annotations

import warnings
from dataclasses import asdict, dataclass, replace

from .ranks import Ranks
from .samplers import Block

COVERAGE = ("max_layer_nodes", "edges_kept", "seeds_cut_off")
_LOW = 0.25


@dataclass
class Tally:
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
        each = ranks.gather(asdict(self))
        sums = Tally(**{name: sum(own[name] for own in each) for name in each[0]})
        largest = max(own["largest_layer"] for own in each)
        return replace(sums, steps=self.steps, seconds=self.seconds, largest_layer=largest)

    def summary(self) -> dict[str, float]:
        """The mean loss, the seconds, and the COVERAGE: the largest layer, the share of the seeds' edges that were
        kept, and the share of the seeds with edges that kept none."""
        kept = self.edges_kept / self.edges if self.edges else 1.0
        cut_off = (self.linked - self.linked_kept) / max(self.linked, 1)
        coverage = dict(zip(COVERAGE, (self.largest_layer, kept, cut_off), strict=True))
        return {"loss": self.loss / max(self.batches, 1), "seconds": self.seconds, **coverage}


def warn_if_low(coverage: dict[str, float]) -> None:
    if coverage["seeds_cut_off"] > _LOW:
        warnings.warn(
            f"{coverage['seeds_cut_off']:.0%} of the seeds get none of their neighbours, and only "
            f"{coverage['edges_kept']:.1%} of their edges are kept, so the model hardly sees the graph; "
            "raise samples, or use batching 'grown' with fewer clusters",
            stacklevel=4,
        )
