"""The PyG adapter over a graph that changes."""

import numpy as np
import pytest
import torch
from torch_geometric.loader import NodeLoader, RandomNodeLoader

import featuredb as fdb
from featuredb.adapters.pyg import (
    FeatureStore,
    GraphStore,
    LinkNeighborLoader,
    NeighborLoader,
    NeighborSampler,
    PlanLoader,
    record_plan,
)


def change(db, data):
    """Returns the ids of the edges that are left."""
    new = torch.randint(200, (2, 50))
    rows = torch.randn(50, 3)
    with db.write() as tx:
        tx.add_edges("graph", new)
        tx.append("graph/edge_attr", rows)
        tx.remove_edges("graph", np.arange(0, 950, 4))
    data.edge_index = torch.cat([data.edge_index, new], 1)
    data.edge_attr = torch.cat([data.edge_attr, rows])
    return [e_id for e_id in range(950) if e_id % 4]


def test_loaders_and_layouts_see_the_changes(homogeneous):
    db, data = homogeneous
    live = change(db, data)
    (batch,) = NeighborLoader(db, [-1], batch_size=200, memory="10%")
    assert sorted(batch.e_id.tolist()) == live and torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    (links,) = LinkNeighborLoader(db, [1], edge_label="edge_attr", batch_size=950)
    assert torch.equal(links.edge_label, data.edge_attr[live])
    assert torch.equal(links.n_id[links.edge_label_index], data.edge_index[:, live])
    for layout in ("coo", "csr", "csc"):
        row, col, perm = getattr(GraphStore(db), layout)()
        row = torch.repeat_interleave(row.diff()) if layout == "csr" else row
        col = torch.repeat_interleave(col.diff()) if layout == "csc" else col
        assert sorted(perm.tolist()) == live and torch.equal(torch.stack([row, col]), data.edge_index[:, perm])


def test_a_loader_over_a_tag_gives_the_same_batches_later(homogeneous):
    def epoch(source):
        return [batch.to_dict() for batch in NeighborLoader(source, [3, 2], "train_idx", batch_size=64, seed=5)]

    db, data = homogeneous
    change(db, data)
    expected = epoch(db)
    db.tag("week51")
    with db.write() as tx:
        tx.erase_nodes(range(30), copies="keep")
    db.compact(), db.gc()
    torch.testing.assert_close(epoch(fdb.open(db.path).snapshot("week51")), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["ours", "stores", "in RAM"])
def test_a_recorded_plan_must_be_sampled_again_after_its_graph_changes(homogeneous, quick, kind):
    db, data = homogeneous
    data.n_id = torch.arange(200)
    loader = {
        "ours": lambda: NeighborLoader(db, [2], batch_size=100),
        "stores": lambda: NodeLoader(
            (FeatureStore(db), GraphStore(db)), NeighborSampler(db, [2]), data.n_id, batch_size=100
        ),
        "in RAM": lambda: RandomNodeLoader(data, 2),
    }[kind]()
    plan = record_plan(db, "train", loader, **quick)
    assert len(list(PlanLoader(plan))) == 2
    with db.write() as tx:
        tx.put_graph("graph", data.edge_index.flip(1), 200)
    with pytest.raises(fdb.StalePlanError, match="sampled again"):
        list(PlanLoader(plan))
    if kind != "in RAM":  # it still samples the commit at which it was made
        with pytest.raises(fdb.StalePlanError, match="'graph' has changed"):
            record_plan(db, "train", loader, replace=True, **quick)
