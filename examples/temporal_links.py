"""Predict who will write to whom, from a store of timed messages, and compare with EdgeBank.

The input is a CSV with the columns u, i and ts, such as UCI's messages (Panzarasa et al. 2009). As in Poursafaei et
al. (2022), the first 70% of the events train, the next 15% validate and the rest test, each against a random
destination.
"""

import argparse
import copy
import tempfile

import numpy as np
import pyarrow.csv
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import scatter

import featuredb as fdb
from featuredb.adapters.pyg import LinkNeighborLoader

HIDDEN = 64
RECENT = 20
EPOCHS = 3


def as_pairs(batch: Data) -> Data:
    """A triplet's two pairs, the real ones first."""
    ends = batch.src_index.repeat(2), torch.cat([batch.dst_pos_index, batch.dst_neg_index])
    batch.edge_label_index = torch.stack(ends)
    batch.edge_label_time = batch.seed_time.repeat(2)
    batch.edge_label = torch.tensor([1.0, 0.0]).repeat_interleave(len(batch.seed_time))
    return batch


class Model(nn.Module):
    """Each end sums its recent messages by their age and direction. A pair adds those between its two ends."""

    def __init__(self) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(2, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(3 * HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, batch: Data) -> Tensor:
        neighbor, seed = batch.edge_index
        src, dst = batch.edge_label_index
        age = (batch.seed_time[batch.batch[seed]] - batch.time).log1p() / 10
        messages = self.message(torch.stack([age, batch.edge_attr], 1)) / RECENT**0.5
        recent = scatter(messages, seed, dim_size=3 * len(batch.seed_time))
        is_between = batch.n_id[neighbor] == batch.n_id[batch.src_index[batch.batch[seed]]]
        between = scatter(messages[is_between], seed[is_between], dim_size=len(recent))
        return self.head(torch.cat([recent[src], recent[dst], between[dst]], 1)).flatten()


def average_precision(scores: Tensor, labels: Tensor) -> float:
    """Equal scores count as one threshold."""
    _, level = torch.unique(-scores, return_inverse=True)
    hits = level.bincount(labels)
    return float((hits * hits.cumsum(0) / level.bincount().cumsum(0)).sum() / hits.sum())


def store_events(db: fdb.Database, src: np.ndarray, dst: np.ndarray, time: np.ndarray) -> None:
    """Each is an edge in both directions."""
    with db.write() as tx:
        tx.put_graph("graph", np.hstack([[src, dst], [dst, src]]))
        tx.put("graph/time", np.tile(time, 2))
        tx.put("graph/edge_attr", np.repeat(np.array([1, 0], np.float32), len(time)))  # 1 if it was received
        tx.index_graph("graph", time="graph/time")


def main(path: str, db: fdb.Database) -> None:
    table = pyarrow.csv.read_csv(path).sort_by("ts")
    src, dst, time = (table[name].to_numpy().astype(np.int64) for name in ("u", "i", "ts"))
    store_events(db, src, dst, time)

    torch.manual_seed(0)
    train, val, test = (
        LinkNeighborLoader(
            db,
            [RECENT],
            np.stack([src[part], dst[part]]),
            edge_label_time=time[part] - 1,  # so that no event sees itself
            exclude_targets=False,  # which would hide the pair's events of the second before
            time_attr="time",
            temporal_strategy="last",
            neg_sampling="triplet",
            transform=as_pairs,
            batch_size=200,
            shuffle=True,
        )
        for part in np.split(np.arange(len(time)), np.searchsorted(time, np.quantile(time, [0.7, 0.85]), "right"))
    )
    model = Model()
    best_score = 0.0
    best_weights = model.state_dict()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    first_seen = dict(zip(zip(src[::-1].tolist(), dst[::-1].tolist(), strict=True), time[::-1].tolist(), strict=True))

    def edge_bank(batch: Data) -> Tensor:
        """Says yes to any pair that has been seen before."""
        pairs = map(tuple, batch.n_id[batch.edge_label_index].T.tolist())
        return (torch.tensor([first_seen.get(pair, time[-1]) for pair in pairs]) <= batch.edge_label_time).float()

    @torch.no_grad()
    def scores(loader: LinkNeighborLoader) -> tuple[float, float]:
        """The model's, and EdgeBank's."""
        parts = [(model(batch), edge_bank(batch), batch.edge_label) for batch in loader]
        predicted, remembered, labels = map(torch.cat, zip(*parts, strict=True))
        return average_precision(predicted, labels), average_precision(remembered, labels)

    for epoch in range(EPOCHS):
        for batch in train:
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(batch), batch.edge_label).backward()
            optimizer.step()
        score, _ = scores(val)
        print(f"epoch {epoch}: validation {score:.3f}")
        if score > best_score:
            best_score = score
            best_weights = copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    print("test average precision {:.3f}, EdgeBank's {:.3f}".format(*scores(test)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", help="the CSV, which may be compressed")
    with tempfile.TemporaryDirectory(prefix="example-", dir=".") as folder:
        main(parser.parse_args().events, fdb.open(f"{folder}/g.fdb", "a"))
