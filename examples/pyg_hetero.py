"""Classify the authors of HGB's DBLP from one plan over several tables. First: featuredb import DBLP.zip DB"""

import argparse

import torch
from torch.nn.functional import cross_entropy, one_hot
from torch_geometric.data import HeteroData
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GraphSAGE, to_hetero

import featuredb as fdb
from featuredb.adapters.pyg import FeatureStore, GraphStore, NeighborSampler, PlanLoader, record_plan


def main(db: fdb.Database) -> None:
    torch.manual_seed(0)
    stores = (FeatureStore(db), GraphStore(db))
    sampler = NeighborSampler(db, [5, 2])
    venue_count = db.graph("paper/to/venue").num_dst

    def with_venues(batch: HeteroData) -> HeteroData:
        batch["venue"].x = one_hot(batch["venue"].n_id, venue_count).float()  # they have no features
        return batch

    train, test = (torch.from_numpy(db[f"author/{split}_idx"][:]) for split in ("train", "test"))
    sampled = NodeLoader(stores, sampler, ("author", train), batch_size=128, shuffle=True)
    plan = record_plan(db, "hetero-example", sampled, memory="10%", disk="1x", replace=True)
    loader = PlanLoader(plan, shuffle=True, transform=with_venues)
    print(f"planned {', '.join(plan.tables)}")

    first = next(iter(loader))
    model = to_hetero(GraphSAGE(-1, 32, num_layers=2, out_channels=4), first.metadata())

    def scores_and_labels(batch: HeteroData) -> tuple[torch.Tensor, torch.Tensor]:
        count = batch["author"].batch_size
        return model(batch.x_dict, batch.edge_index_dict)["author"][:count], batch["author"].y[:count]

    scores_and_labels(first)  # sizes the lazy layers
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        for batch in loader:
            optimizer.zero_grad()
            loss = cross_entropy(*scores_and_labels(batch))
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: last loss {loss:.3f}")

    with torch.no_grad():
        batches = NodeLoader(stores, sampler, ("author", test), batch_size=128, transform=with_venues)
        correct = [scores.argmax(1) == labels for scores, labels in map(scores_and_labels, batches)]
    print(f"test accuracy {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db")
    main(fdb.open(parser.parse_args().db, "a"))
