"""Train a plain PyTorch model from a plan, through a DataLoader with workers, and resume it in mid-epoch."""

from collections.abc import Iterator

import numpy as np
import torch
from example_store import example_store
from torch.nn.functional import cross_entropy, embedding_bag
from torch.utils.data import DataLoader

import featuredb as fdb
from featuredb.adapters.torch import PlanDataset


def requests(db: fdb.Database, split: str) -> Iterator[fdb.Request]:
    """The rows of 256 nodes and then of up to 10 neighbours of each, with their labels."""
    graph = db.graph()
    labels = db["y"]
    nodes = np.random.default_rng(0).permutation(db[split][:])
    for start in range(0, len(nodes), 256):
        seeds = nodes[start : start + 256]
        indptr, neighbors, _ = graph.neighbors(seeds, fanout=10, seed=start)
        yield fdb.Request(np.concatenate([seeds, neighbors]), {"starts": indptr[:-1], "y": labels[seeds]})


def with_neighbor_means(rows: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    count = len(starts)
    return torch.cat([rows[:count], embedding_bag(torch.arange(count, len(rows)), rows, starts)], dim=1)


def main(db: fdb.Database) -> None:
    torch.manual_seed(0)
    plan = db.create_plan("torch-example", requests(db, "train_idx"), table="x", memory="10%", disk="3x", replace=True)
    model = torch.nn.Linear(2 * db["x"].shape[1], int(db["y"][:].max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def train(state: dict | None = None, stop_after: int | None = None) -> dict | None:
        dataset = PlanDataset(plan, shuffle=True)
        loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
        if state:
            dataset.load_state_dict(state)
        for epoch in range(dataset.epoch, 3):
            dataset.set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad()
                scores = model(with_neighbor_means(batch.features, batch.payload["starts"]))
                cross_entropy(scores, batch.payload["y"]).backward()
                optimizer.step()
                if batch.position == stop_after:
                    return dataset.state_dict(after=batch)
        return None

    state = train(stop_after=len(plan) // 2)
    print(f"stopped at {state}; resuming")
    train(state)

    x = db["x"]
    correct = []
    for request in requests(db, "test_idx"):
        assert request.payload is not None
        starts, labels = (torch.from_numpy(request.payload[key]) for key in ("starts", "y"))
        correct.append(model(with_neighbor_means(x[torch.from_numpy(request.ids)], starts)).argmax(1) == labels)
    print(f"test accuracy {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    with example_store(__doc__) as store:
        main(store)
