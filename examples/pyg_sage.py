"""Train PyG's stock GraphSAGE from a plan, and test it with PyG's NeighborLoader over the store."""

import torch
from example_store import example_store
from torch.nn.functional import cross_entropy
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, GraphStore, NeighborSampler, PlanLoader, record_plan

FANOUT = [10, 5]


def neighbor_loader(db: fdb.Database, split: str) -> NeighborLoader:
    stores, sampler = (FeatureStore(db), GraphStore(db)), NeighborSampler(db, FANOUT)
    seeds = torch.from_numpy(db[split][:])
    return NeighborLoader(stores, FANOUT, seeds, neighbor_sampler=sampler, batch_size=256, shuffle=True)


def main(db: fdb.Database) -> None:
    torch.manual_seed(0)
    plan = record_plan(db, "pyg-example", neighbor_loader(db, "train_idx"), memory="10%", disk="3x", replace=True)
    loader = PlanLoader(plan, shuffle=True)

    model = GraphSAGE(db["x"].shape[1], 32, num_layers=2, out_channels=int(db["y"][:].max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(2):
        for batch in loader:
            optimizer.zero_grad()
            loss = cross_entropy(model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size])
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: last loss {loss:.3f}")

    with torch.no_grad():
        test = neighbor_loader(db, "test_idx")
        correct = [(model(batch.x, batch.edge_index).argmax(1) == batch.y)[: batch.batch_size] for batch in test]
    print(f"test accuracy {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    with example_store(__doc__) as store:
        main(store)
