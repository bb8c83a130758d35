"""Push, train on two hosts, lose one, and finish on the other.

Each host, and the S3 server, has a network namespace whose only link goes to the others. Where namespaces cannot be
made, all three are on loopback.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pytest

import featuredb as fdb

TIMEOUT = 600
NODES = 500
SEEDS = 300
LAST_STEP = 3


class Host(NamedTuple):
    address: str = "127.0.0.1"
    device: str = "lo"
    prefix: tuple = ()
    """What runs a command there."""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def joined(names):
    """The first has a bridge, and each of the others a cable to it. No device is ever in this process's namespace."""
    hub = names[0]
    ip("-n", hub, "link", "add", "eth0", "type", "bridge")
    for number, name in enumerate(names[1:]):
        ip("-n", hub, "link", "add", f"port{number}", "type", "veth", "peer", "name", "eth0", "netns", name)
        ip("-n", hub, "link", "set", f"port{number}", "master", "eth0", "up")
    hosts = [Host(f"192.0.2.{number}", "eth0", ("ip", "netns", "exec", name)) for number, name in enumerate(names, 1)]
    for name, host in zip(names, hosts, strict=True):
        ip("-n", name, "address", "add", f"{host.address}/24", "dev", "eth0")
        ip("-n", name, "link", "set", "eth0", "up")
        ip("-n", name, "link", "set", "lo", "up")
    return hosts


@pytest.fixture
def hosts():
    names = [f"featuredb-{secrets.token_hex(4)}" for _ in range(3)]
    with contextlib.ExitStack() as made:
        try:
            for name in names if shutil.which("ip") else ():
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
            found = joined(names)
        except (OSError, subprocess.CalledProcessError):
            found = [Host()] * 3
        print("the hosts are at", *(host.address for host in found))
        yield found


def kill(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@pytest.fixture
def start(hosts):
    """Runs Python on a host."""
    with contextlib.ExitStack() as started:

        def run(host, *arguments):
            environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": host.device}
            process = subprocess.Popen([*host.prefix, sys.executable, *map(str, arguments)], env=environment)
            started.callback(kill, process)
            return process

        yield run


@pytest.fixture
def url(hosts, start, start_server):
    server = start_server(hosts[0].address, hosts[0].prefix)
    try:
        url = server.url("bucket/g")
        code = "import pyarrow.fs, sys; pyarrow.fs.FileSystem.from_uri(sys.argv[1])[0].create_dir('bucket')"
        assert start(hosts[0], "-c", code, f"{url}&allow_bucket_creation=true").wait(TIMEOUT) == 0
        yield url
    finally:
        server.stop()


def torchrun(start, hosts, number, *arguments, port):
    flags = [f"--nnodes={len(hosts)}", f"--node-rank={number}", f"--master-addr={hosts[0].address}"]
    flags += [f"--master-port={port}", f"--local-addr={hosts[number].address}"]
    return start(
        hosts[number], "-m", "torch.distributed.run", *flags, Path(__file__).with_name("host_run.py"), *arguments
    )


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def steps_in(folder):
    path = folder / "steps.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines(True) if line[-1] == "\n"] if path.exists() else []


def test_a_run_outlives_a_host(db, hosts, start, url, tmp_path, rng):
    labels = rng.integers(4, size=NODES)
    x = (np.eye(4)[labels] + rng.random((NODES, 4)) / 10).astype(np.float32)
    seeds = rng.permutation(NODES)[:SEEDS]
    with db.write() as tx:
        tx.put("x", x)
        tx.put("y", labels)
        tx.put("train_idx", seeds)
        tx.put_graph("graph", rng.integers(NODES, size=(2, 3000)), NODES)
    db.tag("run")
    assert start(hosts[0], "-m", "featuredb_tools", "push", db.path, url, "--tag", "run").wait(TIMEOUT) == 0
    shutil.rmtree(db.path)

    lost = tmp_path / "lost"
    left = tmp_path / "left"
    port = free_port()
    doomed = torchrun(start, hosts[1:], 0, url, lost, LAST_STEP, port=port)
    survivor = torchrun(start, hosts[1:], 1, url, left, port=port)
    deadline = time.monotonic() + TIMEOUT
    while not ((lost / "stopped").exists() and len(steps_in(left)) == LAST_STEP):
        assert doomed.poll() is None and survivor.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)
    kill(doomed)
    assert survivor.wait(TIMEOUT) != 0
    assert fdb.open(lost / "g.fdb").verify() == []
    assert torchrun(start, hosts[2:], 0, url, left, port=free_port()).wait(TIMEOUT) == 0

    first = steps_in(lost)
    second = steps_in(left)
    assert [step["weight"] for step in first] == [step["weight"] for step in second[:LAST_STEP]]
    assert [step["world_size"] for step in second] == [2] * LAST_STEP + [1] * (-(-SEEDS // 16) - 2 * LAST_STEP)
    trained = [seed for step in first + second for seed in step["seeds"]]
    assert sorted(trained) == sorted(seeds.tolist())
    assert [row for step in first + second for row in step["rows"]] == x[trained].tolist()
    assert second[LAST_STEP]["loss"] < second[0]["loss"] and second[-1]["loss"] < second[0]["loss"] / 2
