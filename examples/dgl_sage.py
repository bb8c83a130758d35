"""Train DGL's GraphSAGE in a GraphBolt pipeline whose features are in a store. docs/dgl.md gives the environment."""

import dgl.graphbolt as gb
import numpy as np
import torch
from dgl.nn import SAGEConv
from example_store import example_store
from torch.nn.functional import cross_entropy

import featuredb as fdb
from featuredb.adapters.dgl import StreamLoader


def main(db: fdb.Database) -> None:
    torch.manual_seed(0)
    indptr, sources, _ = db.graph().neighbors(np.arange(db.graph().num_nodes))
    graph = gb.fused_csc_sampling_graph(torch.from_numpy(indptr), torch.from_numpy(sources))

    def loader(split: str) -> StreamLoader:
        seeds = torch.from_numpy(db[split][:])
        items = gb.ItemSampler(gb.ItemSet((seeds, db["y"][seeds]), names=("seeds", "labels")), 256, shuffle=True)
        return StreamLoader(db, items.sample_neighbor(graph, [10, 5]), {"feat": "x"}, memory="10%", disk="1x")

    first = SAGEConv(db["x"].shape[1], 32, "mean")
    last = SAGEConv(32, int(db["y"][:].max()) + 1, "mean")

    def scores(batch: gb.MiniBatch) -> torch.Tensor:
        outer, inner = batch.blocks
        return last(inner, first(outer, batch.node_features["feat"]).relu())

    optimizer = torch.optim.Adam([*first.parameters(), *last.parameters()], lr=0.01)
    train = loader("train_idx")
    for epoch in range(2):
        for batch in train:
            optimizer.zero_grad()
            loss = cross_entropy(scores(batch), batch.labels)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: last loss {loss:.3f}")

    with torch.no_grad():
        correct = [scores(batch).argmax(1) == batch.labels for batch in loader("test_idx")]
    print(f"test accuracy {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    with example_store(__doc__) as store:
        main(store)
