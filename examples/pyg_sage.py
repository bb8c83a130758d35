"""Train PyG's stock GraphSAGE from disk. Only the loader's import and arguments differ from PyG in RAM."""

import torch
from example_store import example_store
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE

import featuredb as fdb
from featuredb.adapters.pyg import NeighborLoader


def main(db: fdb.Database) -> None:
    torch.manual_seed(0)
    loader = NeighborLoader(db, [10, 5], "train_idx", batch_size=64, shuffle=True, memory="10%", disk="1x")
    print(loader.explain())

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
        test = NeighborLoader(db, [10, 5], "test_idx", batch_size=256, memory="10%")
        correct = [(model(batch.x, batch.edge_index).argmax(1) == batch.y)[: batch.batch_size] for batch in test]
    print(f"test accuracy {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    with example_store(__doc__) as store:
        main(store)
