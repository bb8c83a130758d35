"""An S3 server of the tests' own. Each client is given its endpoint, region and keys, so none looks anything up."""

import itertools
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from cases import random_rows

import featuredb as fdb
from featuredb.remote import records, transfers

KEY = "AKIDTESTKEY"
SECRET = "very/secret+key"
_numbers = itertools.count()


class Server:
    """moto, started with the command `prefix`, which may put it in a network namespace."""

    key = KEY
    secret = SECRET

    def __init__(self, host="127.0.0.1", prefix=(), **environment):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.endpoint = f"{host}:{self.port}"
        command = [*prefix, sys.executable, "-m", "moto.server", "-H", host, "-p", str(self.port)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=os.environ | environment, **quiet)
        listening = f":{self.port:04X} 00000000:0000 0A"
        deadline = time.monotonic() + 120
        while not self._is_up(host, listening if prefix else None):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail("the S3 server did not start")
            time.sleep(0.05)

    def _is_up(self, host, listening):
        if listening:  # where only its own namespace can connect
            return listening in Path(f"/proc/{self._process.pid}/net/tcp").read_text()
        with socket.socket() as probe:
            return probe.connect_ex((host, self.port)) == 0

    def url(self, path, user=f"{KEY}:very%2Fsecret%2Bkey@"):
        return f"s3://{user}{path}?region=us-east-1&endpoint_override={self.endpoint}&scheme=http"

    def request(self, method, path, data=None):
        request = urllib.request.Request(f"http://{self.endpoint}/{path}", data, {"Content-Type": "text/plain"})
        request.method = method
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).read()

    def stop(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture(scope="session", autouse=True)
def no_lookups():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="session")
def start_server(no_lookups):
    return Server


@pytest.fixture(scope="session")
def server(start_server):
    started = start_server()
    try:
        started.request("PUT", "bucket")
        yield started
    finally:
        started.stop()


@pytest.fixture
def s3(server):
    return server.url(f"bucket/store-{next(_numbers)}")


@pytest.fixture
def remote(tmp_path):
    """A folder."""
    return tmp_path / "remote"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(records, "PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1 << 16)


@pytest.fixture
def source(tmp_path, rng):
    db = fdb.open(tmp_path / "source.fdb", "a")
    with db.write() as tx:
        tx.put("x", random_rows(rng, 600))
        tx.put("y", np.arange(600))
        tx.put_graph("graph", rng.integers(600, size=(2, 2000)), 600)
    return db


@pytest.fixture
def copy(tmp_path):
    """A path where nothing is yet."""
    return tmp_path / "host" / "copy.fdb"
