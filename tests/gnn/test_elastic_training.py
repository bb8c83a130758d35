"""Checkpoints in mid-epoch, and other numbers of ranks after them. torchrun runs this file as its script."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

import featuredb as fdb
import gnn
from gnn.checkpoints import read_checkpoint, write_checkpoint
from gnn.trainer import Trainer

SETTINGS = {"hidden": 8, "batch_size": 20, "samples": 20, "epochs": 2, "schedule": "linear", "checkpoint_steps": 1}
RUNS = {"online": {}, "learned": {"model": "as-gcn"}, "offline": {"sampling": "offline"}}
RUNS |= {"two epochs in a plan": {"presample_epochs": 2, "batch_size": 28}}


def go_on(store, checkpoint, steps, **settings):
    """Is interrupted just before the step after those, if there is one."""
    step = Trainer.step
    taken = []

    def noted(trainer, batch, epoch):
        if len(taken) == steps:
            raise KeyboardInterrupt
        taken.append(batch and batch.n_id[: len(batch.target)].tolist())
        return step(trainer, batch, epoch)

    with mock.patch.object(Trainer, "step", noted), suppress(KeyboardInterrupt):
        gnn.train(store, checkpoint=checkpoint, resume=True, **SETTINGS | settings)
    return list(filter(None, taken))


def untimed(state):
    return [epoch | {"seconds": 0} for epoch in state["history"]]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_broken_in_mid_epoch_ends_as_an_unbroken_one(db, tmp_path, name):
    expected = go_on(db, tmp_path / "whole.pt", None, **RUNS[name], checkpoint_steps=0)
    found = go_on(db, tmp_path / "run.pt", 5, **RUNS[name], checkpoint_steps=2)[:4]
    assert gnn.load(tmp_path / "run.pt").config.checkpoint_steps == 2
    for steps in (3, 4, None):
        found += go_on(db, tmp_path / "run.pt", steps, **RUNS[name])
    assert found == expected
    whole = read_checkpoint(tmp_path / "whole.pt")
    broken = read_checkpoint(tmp_path / "run.pt")
    torch.testing.assert_close(broken["averaged"], whole["averaged"], rtol=0, atol=0)
    assert untimed(broken) == untimed(whole)


def test_one_rank_then_two_then_one_take_each_batch_once(store, data, tmp_path):
    path = store(data)
    found = {name: go_on(path, tmp_path / f"{name}.pt", 2, **settings) for name, settings in RUNS.items()}
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, __file__, path, tmp_path, "5"]
    subprocess.run(command, check=True, timeout=900, env=env)
    for name, settings in RUNS.items():
        for rank in (0, 1):
            of_rank = json.loads((tmp_path / f"{rank}.json").read_text())[name]
            assert len(of_rank) >= 4
            found[name] += of_rank
        assert read_checkpoint(tmp_path / f"{name}.pt")["tally"]["steps"]
        found[name] += go_on(path, tmp_path / f"{name}.pt", None, **settings)
        assert sorted(found[name]) == sorted(go_on(path, tmp_path / f"whole {name}.pt", None, **settings))


def test_a_checkpoint_without_a_place_goes_on_from_its_epoch(db, tmp_path):
    settings = RUNS["two epochs in a plan"]
    path = tmp_path / "run.pt"
    found = go_on(db, path, 7, **settings)
    write_checkpoint(path, {key: item for key, item in read_checkpoint(path).items() if key not in ("feed", "tally")})
    assert found + go_on(db, path, None, **settings) == go_on(db, tmp_path / "whole.pt", None, **settings)


def test_a_place_in_other_hosts_plans_is_warned_of(db, tmp_path):
    path = tmp_path / "run.pt"
    go_on(db, path, 3, sampling="offline")
    state = read_checkpoint(path)
    state["feed"]["hosts"] *= 2
    write_checkpoint(path, state)
    with pytest.warns(UserWarning, match="may come twice"):
        assert len(go_on(db, path, None)) == 18


def test_an_epoch_begins_again_once_the_training_nodes_have_changed(db, data, tmp_path):
    path = tmp_path / "run.pt"
    go_on(db, path, 3)
    with db.write() as tx:
        tx.put("train_idx", data["train_idx"][:100])
    assert sorted(seed for batch in go_on(db, path, 5) for seed in batch) == sorted(data["train_idx"][:100])


def test_checkpoint_steps_needs_a_checkpoint(db):
    with pytest.raises(fdb.InvalidInputError, match="checkpoint_steps needs a checkpoint"):
        gnn.train(db, checkpoint_steps=5)


if __name__ == "__main__":
    store = sys.argv[1]
    folder = Path(sys.argv[2])
    steps = int(sys.argv[3])
    torch.distributed.init_process_group("gloo")
    taken = {name: go_on(store, folder / f"{name}.pt", steps, **settings) for name, settings in RUNS.items()}
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(taken))
    torch.distributed.destroy_process_group()
