"""What torchrun starts on each host: pull, and train one epoch from wherever this host's checkpoint says.

host_run.py URL FOLDER [STEP]      With STEP it stops before that step, says so, and waits to be killed.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch_geometric.nn import SAGEConv

import featuredb
from featuredb.adapters.pyg import NeighborLoader


def main(url, folder, last_step=None):
    db = featuredb.pull(url, folder / "g.fdb", tag="run")
    dist.init_process_group("gloo")
    ranks = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    loader = NeighborLoader(db, [3], "train_idx", batch_size=16, shuffle=True, seed=0, **ranks)
    torch.manual_seed(0)
    model = SAGEConv(4, 4)
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    shared = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step, batch in enumerate(loader):
        if step == last_step:
            (folder / "stopped").touch()
            time.sleep(600)
        count = batch.batch_size
        loss = torch.nn.functional.cross_entropy(shared(batch.x, batch.edge_index)[:count], batch.y[:count])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
        seeds = {"seeds": batch.n_id[:count].tolist(), "rows": batch.x[:count].tolist()}
        with (folder / "steps.jsonl").open("a") as file:
            print(json.dumps(ranks | seeds | {"loss": loss.item(), "weight": model.lin_r.weight.tolist()}), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
