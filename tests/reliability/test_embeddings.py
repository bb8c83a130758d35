"""Training under kills, damage, a full disk and failed file operations, and within its memory."""

import errno
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import time

import numpy as np
import pytest
from cases import assert_same, files_of, run_python, skewed_batches
from reliability.test_failed_operations import FAULTS, run_failing
from scenarios import CAMPAIGN, assert_clean_after_gc
from training import allow_tiny_budgets, current, stored, train

import featuredb as fdb
from featuredb.adapters.torch import Embedding
from featuredb.io import fs

BATCHES = skewed_batches(np.random.default_rng(0), 1500, 60, 40)


@pytest.fixture(autouse=True)
def tiny_budgets(monkeypatch):
    allow_tiny_budgets(monkeypatch)


def opened(db, name="emb", memory="10%"):
    return Embedding(db, name, dim=16, rows=1500, of="nothing", seed=0, optimizer="adam", lr=0.1, memory=memory)


def unbroken(db, batches):
    with opened(db, "unbroken", "100%") as emb:
        train(emb, batches)
    return stored(db, "unbroken")


def train_two_for_ever(path, acknowledged):
    db = fdb.open(path, "a")
    first = opened(db)
    second = opened(db, "twin", "100%")
    for end in itertools.count(first.steps + 7, 7):
        for emb in (first, second):
            train(emb, (BATCHES * (end // len(BATCHES) + 1))[:end])
        first.commit(second)
        acknowledged.value = end


def test_a_kill_loses_only_what_came_after_the_last_commit(db, rng):
    context = multiprocessing.get_context("fork")
    for name in ("emb", "twin"):
        with opened(db, name) as emb:
            train(emb, BATCHES[:1])
    for _ in range(200 if CAMPAIGN else 6):
        acknowledged = context.Value("q", stored(db, "emb")[2], lock=False)
        trainer = context.Process(target=train_two_for_ever, args=(db.path, acknowledged))
        trainer.start()
        time.sleep(rng.uniform(0.01, 0.2))
        os.kill(trainer.pid, signal.SIGKILL)
        trainer.join()
        assert trainer.exitcode == -signal.SIGKILL
        steps = stored(db, "emb")[2]
        assert steps - acknowledged.value in (0, 7)
        assert stored(db, "emb") == stored(db, "twin") == unbroken(db, (BATCHES * (steps // 60 + 1))[:steps])
        assert_clean_after_gc(db.path)


@pytest.mark.parametrize("when", [0, 25, 60])
def test_damaged_scratch_is_reported_and_never_committed(db, when):
    """The last is found by the commit."""
    emb = opened(db)
    train(emb, BATCHES[:10])
    emb.commit()
    before = stored(db, "emb")
    scratch = emb._trainer.residence._scratch
    stream = emb.stream(BATCHES)
    with pytest.raises(fdb.CorruptionError, match="scratch file"):
        for number in range(len(BATCHES) + 1):
            batch = next(stream, None)
            if number == when:
                emb._trainer.residence._wait()
                fs.set_direct(scratch.data.fd, False)
                for offset in range(9, scratch.nbytes, 4096):
                    os.pwrite(scratch.data.fd, b"damage", offset)
            if batch:
                batch.features.sum().backward()
                emb.step()
        emb.commit()
    with pytest.raises(fdb.StorageError, match="since its last commit are lost"):
        emb.commit()
    emb.close(discard=True)
    assert stored(db, "emb") == before
    assert_clean_after_gc(db.path)


@pytest.mark.parametrize("memory", ["10%", "100%"])
@pytest.mark.parametrize("part", ["rows", "state"])
def test_a_damaged_table_or_state_is_reported_by_training_and_by_verify(db, memory, part):
    with opened(db) as emb:
        train(emb, BATCHES[:5])
    table = db._state.tables["emb"]
    blob = (table if part == "rows" else table.optimizer.state).segments[0].blob
    with (db.path / "data" / f"{blob.id:016x}.seg").open("r+b") as file:
        file.seek(3 * 4096)
        file.write(b"damage")
    with pytest.raises(fdb.CorruptionError, match=f"page 3 of .*{blob.id:016x}"):
        train(opened(db, memory=memory), BATCHES)
    (problem,) = db.verify()
    assert problem.startswith("table 'emb'") and f"{blob.id:016x}" in problem


def test_a_full_disk_refuses_scratch_at_once_and_a_commit_loses_nothing(db, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    emb = opened(db)
    train(emb, BATCHES[:30])
    before = files_of(db.path)
    for name, fault in (("allocate", full), ("write", full), ("free_bytes", lambda folder: 100_000)):
        with monkeypatch.context() as patch, pytest.raises(fdb.StorageError) as raised:
            patch.setattr(fs, name, fault)
            opened(db) if name == "allocate" else emb.commit()
        assert raised.value.errno == errno.ENOSPC and files_of(db.path) == before
    train(emb, BATCHES)
    emb.commit()
    assert stored(db, "emb") == unbroken(db, BATCHES)


def test_whichever_operation_of_a_commit_fails_it_can_be_repeated(db, tmp_path):
    with opened(db) as emb:
        train(emb, BATCHES[:3])
    old = stored(db, "emb")
    new = unbroken(db, BATCHES[:9])
    for nth in itertools.count(step=1 if CAMPAIGN else 3):
        copy = fdb.open(shutil.copytree(db.path, tmp_path / str(nth)), "a")
        with opened(copy) as emb:
            train(emb, BATCHES[:9])
            reached, returned = run_failing(emb.commit, nth, list(FAULTS)[nth % len(FAULTS)])
            assert stored(copy, "emb") in ([new] if returned else [old, new])
            assert_same(current(emb), db["unbroken"][:])
        assert stored(copy, "emb") == new
        assert_clean_after_gc(copy.path)
        if not reached:
            break
    assert nth > 10


PEAK = """
import json, re, sys, numpy as np, featuredb
from featuredb.embedding.creation import Blueprint
from featuredb.embedding.trainer import RowTrainer, commit

def resident(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

db, (rows, dim, memory) = featuredb.open(sys.argv[1], "a"), json.loads(sys.argv[2])
rng, before = np.random.default_rng(0), resident("VmRSS")
means = dict(memory=memory, disk=None, scratch=None, io="auto", threads=None, reset_optimizer=False)
trainer = RowTrainer(db, Blueprint("emb", dim, rows, None, 0, None), "adam", {}, **means)
size = 2**16 // dim
for batch, loan in trainer.stream((rng.integers(rows, size=size) for _ in range(rows // size)), lambda: True):
    trainer.take_back(loan, lambda: batch.features + 1)
    trainer.step()
commit([trainer], None, False)
print(resident("VmHWM") - before, trainer.explain()["method"])
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it needs Linux")
@pytest.mark.parametrize(("rows", "dim"), [(8_000_000 if CAMPAIGN else 3_000_000, 2), (800, 16384)])
def test_an_epoch_and_its_commit_stay_within_memory_and_the_allowance(db, rows, dim):
    memory = 40 << 20
    peak, method = run_python(PEAK, str(db.path), json.dumps([rows, dim, memory])).split()
    assert method == "packed" and memory / 2 < int(peak) < memory + (80 << 20)
    shutil.rmtree(db.path)
