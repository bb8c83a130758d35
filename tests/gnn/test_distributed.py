"""Two ranks on loopback. 180 training nodes make five batches, so the ranks' shares are uneven."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import zip_longest

import psutil
import pytest
import torch

import featuredb as fdb
import gnn
from gnn.checkpoints import read_checkpoint
from gnn.feeds import OnlineFeed, PlanFeed
from gnn.ranks import Ranks
from gnn.trainer import Trainer

SETTINGS = {"hidden": 8, "batch_size": 40, "samples": 20, "dropout": 0.0, "patience": 1000}
TIMEOUT = 900
CPU = torch.device("cpu")


@pytest.fixture
def torchrun():
    """Starts `torchrun -m gnn train` on one host with two ranks, or on two with one each."""
    started = []

    def start(paths, *flags, program=("-m", "gnn")):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        settings = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
        for host, path in enumerate(paths):
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            ]
            command += [f"--nnodes={len(paths)}", f"--node-rank={host}", f"--nproc-per-node={2 // len(paths)}"]
            command += [*program, "train", str(path), "--json", *settings, *map(str, flags)]
            env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        return started[-len(paths) :]

    yield start
    for process in started:
        kill(process)


def kill(launcher):
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
    launcher.wait()
    launcher.stdout.close()


def finish(launchers):
    printed = "".join(launcher.communicate(timeout=TIMEOUT)[0] for launcher in launchers)
    assert [launcher.returncode for launcher in launchers] == [0] * len(launchers)
    (line,) = [line for line in printed.splitlines() if line.startswith("{")]
    return json.loads(line)


def accumulate(path, config, places):
    """One process that adds up the gradients of the batches that the ranks would take at each step."""
    with fdb.open(path, mode="a") as db:
        trainer = Trainer(db, config, Ranks(CPU))
        is_offline = config.sampling == "offline"
        feeds = [
            PlanFeed(db, trainer.draws, place, False) if is_offline else OnlineFeed(db, db["x"], trainer.draws, place)
            for place in places
        ]
        rows = 0
        for epoch in range(config.epochs):
            shares = (
                [list(feed.epoch(epoch)[1]) for feed in feeds] if is_offline else [f.epoch(epoch)[1] for f in feeds]
            )
            seen = []
            for step in zip_longest(*shares):
                trainer.optimizer.zero_grad()
                for batch in filter(None, step):
                    (trainer.objective(batch)[0] / 2).backward()
                    seen += batch.n_id[: len(batch.target)].tolist()
                    rows += len(batch.n_id)
                trainer.optimizer.step()
            assert sorted(seen) == sorted(db["train_idx"][:])
    return trainer.objective.state_dict(), rows


class Alone(Ranks):
    """A rank's place, without the other rank."""

    def gather(self, value):
        return [value] * self.size


ONE_HOST = [Alone(CPU, rank, 2, local_rank=0, local_size=2) for rank in (0, 1)]
TWO_HOSTS = [Alone(CPU, rank, 2, host=rank, hosts=2) for rank in (0, 1)]


def test_ranks_on_one_gpu_are_refused():
    with pytest.raises(fdb.InvalidInputError, match="several ranks are on cuda:0"):
        Alone(torch.device("cuda:0"), 0, 2).check_devices()


@pytest.mark.parametrize("sampling", ["online", "offline"])
def test_a_killed_run_resumes_and_matches_one_process(torchrun, store, data, tmp_path, sampling):
    path = store(data)
    checkpoint = tmp_path / "run.pt"
    (launcher,) = torchrun([path], "--checkpoint", checkpoint, "--epochs", 1000, "--sampling", sampling)
    deadline = time.monotonic() + TIMEOUT
    while not checkpoint.exists():
        assert launcher.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    kill(launcher)

    before = read_checkpoint(checkpoint)["history"]
    epochs = len(before) + 2
    result = finish(torchrun([path], "--checkpoint", checkpoint, "--resume", "--epochs", epochs, "--memory", "50%"))
    state = read_checkpoint(checkpoint)
    assert result["epochs"] == epochs and state["history"][: len(before)] == before
    weights, rows = accumulate(path, gnn.Config(epochs=epochs, sampling=sampling, **SETTINGS), ONE_HOST)
    torch.testing.assert_close(state["objective"], weights, atol=1e-4, rtol=0)
    earlier = accumulate(path, gnn.Config(epochs=len(before), sampling=sampling, **SETTINGS), ONE_HOST)[1]
    assert result["rows"] == rows - earlier  # the ranks together read each batch of the last two epochs once


def test_each_host_plans_its_own_share(torchrun, store, data, tmp_path):
    paths = [store(data), store(data)]
    checkpoint = tmp_path / "run.pt"
    finish(torchrun(paths, "--plan-per-host", "--checkpoint", checkpoint, "--epochs", 2))
    for path, batches in zip(paths, (3, 2), strict=True):
        with fdb.open(path) as db:
            assert [len(db.plan(name)) for name in db.plans()] == [batches]
    weights, _ = accumulate(
        store(data), gnn.Config(epochs=2, sampling="offline", plan_per_host=True, **SETTINGS), TWO_HOSTS
    )
    torch.testing.assert_close(read_checkpoint(checkpoint)["objective"], weights, atol=1e-4, rtol=0)


COUNTING_THREADS = """
import pathlib, runpy
try:
    runpy.run_module("gnn", run_name="__main__")
finally:
    threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), threads
"""


def test_a_learned_sampler_trains_online_and_leaves_no_threads(torchrun, store, data, tmp_path):
    """One that is left can abort the process as it exits."""
    path = store(data)
    checkpoint = tmp_path / "run.pt"
    script = tmp_path / "counting.py"
    script.write_text(COUNTING_THREADS)
    finish(torchrun([path], "--model", "as-gan", "--checkpoint", checkpoint, "--epochs", 2, program=[str(script)]))
    weights, _ = accumulate(path, gnn.Config(model="as-gan", epochs=2, **SETTINGS), ONE_HOST)
    assert weights["sampler.weight"].any()
    torch.testing.assert_close(read_checkpoint(checkpoint)["objective"], weights, atol=1e-4, rtol=0)
