"""Real SIGKILLs at random times, with a reader watching."""

import itertools
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from cases import SSD, assert_replays, assert_same
from scenarios import BATCHES, CAMPAIGN, assert_clean_after_gc

import featuredb as fdb


def rows_at(step):
    return np.arange(400 * 64, dtype=np.int32).reshape(400, 64) + step


def advance(db, step):
    with db.write() as tx:
        tx.put("x", rows_at(step)[:300] * (np.arange(300) >= 10)[:, None])
        tx.append("x", rows_at(step)[300:])
        tx.update("x", np.arange(10), rows_at(step)[:10])
        tx.put_graph("graph", [[step % 7], [0]], 7)
        tx.add_edges("graph", [[1, 2], [0, 0]])
        tx.remove_edges("graph", [1])
        tx.put("step", [step], of="nothing")
        tx.append("log/steps", [step]) if step else tx.put("log/steps", [0], of="nothing")
        tx.put("gone/x", [step + 1])
        tx.erase_nodes([0], "gone", copies="keep")


def work(path, acknowledged, phase):
    db = fdb.open(path, "a")
    for number in itertools.count(phase):
        if number % 4 == 0:
            step = int(db["step"][0]) + 1
            advance(db, step)
            acknowledged.value = step
            if step % 2:
                db.tag("last", replace=True)
        elif number % 4 == 1:
            db.create_plan("p", BATCHES, "x", disk="1x", window=2, replace=True, **SSD)
        else:
            db.compact() if number % 4 == 2 else db.gc()


def checked_step(db, tag=None):
    with db.snapshot(tag) as snapshot:
        step = int(snapshot["step"][0])
        assert_same(snapshot["x"][:], rows_at(step))
        assert snapshot.graph("graph").neighbors([0])[1].tolist() == [step % 7, 2]
        assert (snapshot["log/steps"][:].tolist(), snapshot["gone/x"][0]) == (list(range(step + 1)), 0)
    return step


@pytest.mark.filterwarnings("ignore:erase_nodes")
def test_the_store_survives_kills(db, rng):
    context = multiprocessing.get_context("fork")
    interrupted = 0
    advance(db, 0)
    kills = 1000 if CAMPAIGN else 40
    for kill in range(kills):
        acknowledged = context.Value("q", checked_step(db), lock=False)
        writer = context.Process(target=work, args=(db.path, acknowledged, kill))
        writer.start()
        deadline = time.monotonic() + rng.uniform(0.002, 0.2)
        while kill % 2 and time.monotonic() < deadline:
            checked_step(db)
        time.sleep(max(0, deadline - time.monotonic()))
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        reopened = fdb.open(db.path, "a")
        step = checked_step(reopened)
        assert step - acknowledged.value in (0, 1)
        assert all(checked_step(reopened, tag) <= step for tag in reopened.tags())
        if reopened.plans() and not reopened.info()["plans"]["p"]["stale"]:
            assert_replays(reopened.plan("p"), rows_at(step), BATCHES)
        interrupted += reopened.gc() > 0
        assert_clean_after_gc(db.path)
    print(f"\n{kills} kills; {interrupted} left files for gc; {db.version} commits landed")


def test_a_dead_writers_child_does_not_keep_the_lock(db):
    def hold(ready, release):
        with db.write():
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            ready.set()
            release.wait(600)
            os._exit(0)

    context = multiprocessing.get_context("fork")
    ready = context.Event()
    release = context.Event()
    context.Process(target=hold, args=(ready, release)).start()
    assert ready.wait(600)
    try:
        with db.write(timeout=300) as tx:
            tx.put("x", [1])
    finally:
        release.set()
    assert db["x"][0] == 1
