"""Making an embedding, its errors, its commits, and what the rest of the store does with it."""

import gc
import json
import os
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from cases import assert_same, files_of, run_python
from featuredb_tools.cli import main
from training import current, loss_of, state_of, stored, train

import featuredb as fdb
from featuredb import ingest
from featuredb.adapters.torch import Embedding
from featuredb.io.jobs import Pipeline


@pytest.fixture
def emb(db, memory):
    with db.write() as tx:
        tx.put_graph("graph", [[0, 1], [1, 2]], 2000)
    made = Embedding(db, "emb", dim=8, of="nodes", seed=0, lr=0.1, memory=memory)
    yield made
    made.close(discard=True)


def test_new_rows_follow_init_and_seed_and_not_when_they_were_added(db):
    Embedding(db, "whole", dim=100, rows=9000, init=0.1, seed=1)
    for rows in (0, 10, 2700, 9000):
        Embedding(db, "grown", dim=100, rows=rows, init=0.1, seed=1)
    assert_same(db["grown"][:], db["whole"][:])
    assert db["whole"][:].std() == pytest.approx(0.1, rel=0.01) and len(np.unique(db["whole"][:][:, 0])) > 8990
    for name in "ab":
        Embedding(db, name, dim=4, rows=5000)
    assert db["a"][:].std() == pytest.approx(1, rel=0.03) and not (db["a"][:] == db["b"][:]).any()
    Embedding(db, "own", dim=2, rows=3, init=lambda ids: np.c_[ids, -ids])
    assert db["own"][:].tolist() == [[0, 0], [1, -1], [2, -2]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("new", {}, "give dim="),
        ("new", {"dim": 4, "of": "usr"}, "no node type"),
        ("new", {"dim": 4, "of": "graph"}, "no node type"),
        ("new", {"dim": 4, "of": "nodes", "rows": 11}, "there are 10 nodes"),
        ("new", {"dim": 0, "rows": 4}, "dim must"),
        ("new", {"dim": 4, "rows": 4, "init": "xavier"}, "standard deviation"),
        ("new", {"dim": 4, "rows": 4, "init": lambda ids: ids}, "shape"),
        ("new", {"dim": 1, "rows": 4, "init": lambda ids: np.full((4, 1), 1e60)}, "finite"),
        ("new", {"dim": 4, "rows": 4, "optimizer": "lion"}, "optimizer must"),
        ("new", {"dim": 4, "rows": 4, "lr": float("nan")}, "lr must"),
        ("new", {"dim": 4, "rows": 4, "memory": "lots"}, "not a size"),
        ("new", {"dim": 4, "rows": 4000, "memory": "10%", "disk": "1x"}, "too little"),
        ("graph", {"dim": 4, "rows": 4}, "is a graph"),
        ("emb", {"dim": 5}, "has 4 columns"),
        ("emb", {"rows": 9}, "has 10"),
        ("emb", {"rows": 11}, "there are 10 nodes"),
        ("emb", {"of": "nothing"}, "is not of"),
        ("emb", {"momentum": 0.9}, "no argument"),
        ("emb", {"betas": (0.9, 0.99)}, "takes no betas"),
        ("emb", {"optimizer": "adam", "betas": (0.9, 1)}, "below 1"),
        ("emb", {"optimizer": "sgd", "eps": 0.1, "betas": (0.9, 0.99)}, "takes no betas or eps"),
        ("emb", {"eps": 0}, "eps must"),
        ("emb", {"io": "mmap"}, "io must"),
        ("emb", {"device": "nowhere"}, "cannot be used"),
        ("half", {}, "matrix of float32"),
        ("coded", {}, "tx.convert"),
    ],
)
def test_a_bad_argument_is_refused_and_changes_nothing(db, name, options, message):
    with db.write() as tx:
        tx.put_graph("graph", [[0], [1]], 10)
        tx.put("emb", np.ones((10, 4), np.float32))
        tx.put("half", np.ones((10, 4), np.float16))
        tx.put("coded", np.ones((10, 4), np.float32), "int8")
    before = files_of(db.path)
    with pytest.raises(fdb.Error, match=message):
        Embedding(db, name, **options)
    assert files_of(db.path) == before


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30, 1.5e19])
def test_a_gradient_that_is_not_finite_changes_no_row(emb, value):
    """The last is too large only once the repeats are summed."""
    before = current(emb)
    stream = emb.stream([[1, 5, 7, 7], [1]])
    gradient = torch.ones(4, 8)
    gradient[2:, 3] = value
    next(stream).features.backward(gradient)
    with pytest.raises(fdb.InvalidInputError, match=r"row 7 .* not finite"):
        emb.step()
    assert emb.steps == 0
    assert_same(current(emb), before)
    next(stream).features.sum().backward()
    emb.step()
    assert np.flatnonzero((current(emb) != before).any(1)).tolist() == [1]


def test_a_step_needs_a_fresh_gradient(emb):
    first, second = emb.stream([[1], [2]])
    with pytest.raises(fdb.InvalidInputError, match="no gradient"):
        emb.step()
    first.features.sum().backward()
    emb.zero_grad()
    with pytest.raises(fdb.InvalidInputError, match="no gradient"):
        emb.step()
    first.features.sum().backward()
    emb.step()
    after = current(emb)
    with pytest.raises(fdb.InvalidInputError, match="no gradient"):
        emb.step()
    with pytest.raises(fdb.InvalidInputError, match="before its last step"):
        second.features.sum().backward()
    assert emb.steps == 1
    assert_same(current(emb), after)


def test_a_gradient_may_be_clipped_and_a_batch_changed(db, memory):
    with Embedding(db, "emb", dim=4, rows=500, init=0, optimizer="sgd", lr=1, memory=memory) as emb:
        ids = np.array([3])
        for batch in emb.stream(ids.__iadd__(1) for _ in range(2)):
            batch.ids.zero_()
            (9 * batch.features).sum().backward()
            torch.nn.utils.clip_grad_value_(batch.features, 2)
            emb.step()
    assert db["emb"][:7][:, 0].tolist() == [0, 0, 0, 0, -2, -2, 0]


@pytest.mark.parametrize("bad", [[2000], [-1], [0.5]])
def test_a_bad_id_is_raised_after_the_batches_before_it(db, emb, batches, bad):
    with pytest.raises((fdb.OutOfRangeError, fdb.InvalidInputError), match="batch 9"):
        train(emb, [*batches[:9], bad, *batches[9:]])
    with Embedding(db, "expected", dim=8, rows=2000, seed=0, lr=0.1) as expected:
        train(expected, batches[:9])
    assert_same(current(emb), db["expected"][:])


def test_readers_see_the_last_commit_and_several_embeddings_share_one(db, emb, batches):
    other = Embedding(db, "other", dim=3, rows=2000, optimizer="adam", memory="10%")
    version = db.version
    before = db["emb"][:]
    for embedding in (emb, other):
        train(embedding, batches)
    assert db.version == version
    assert_same(db["emb"][:], before)
    emb.commit(other, tables={"model/bias": torch.ones(3)})
    assert db.version == version + 1 and db["model/bias"][:].tolist() == [1, 1, 1]
    for embedding in (emb, other):
        assert_same(db[embedding.name][:], current(embedding))
    emb.commit(other)
    assert db.version == version + 1


def test_leaving_with_uncommitted_steps_is_never_silent(db, batches, memory):
    emb = Embedding(db, "emb", dim=8, rows=2000, memory=memory)
    train(emb, batches[:3])
    with pytest.raises(fdb.InvalidInputError, match="3 steps that are not committed"):
        emb.close()
    with pytest.raises(ZeroDivisionError), emb:
        train(emb, batches, lambda step: 1 / (step - 5))
    emb.commit()
    train(emb, batches[:7])
    with pytest.warns(RuntimeWarning, match="last 2 of the 7 steps"):
        del emb
        gc.collect()
    assert stored(db, "emb")[2] == 5


def test_an_exit_with_uncommitted_steps_warns(db):
    """Without torch, which takes seconds to import."""
    code = """
import sys, numpy as np, featuredb
from featuredb.embedding.creation import Blueprint
from featuredb.embedding.trainer import RowTrainer
sys.stderr = sys.stdout
means = dict(memory="10%", disk=None, scratch=None, io="auto", threads=None, reset_optimizer=False)
trainer = RowTrainer(featuredb.open(sys.argv[1], "a"), Blueprint("emb", 64, 9000, None, None, None), None, {}, **means)
stream = trainer.stream([[number] * 500 for number in range(50)], lambda: True)
trainer.take_back(next(stream)[1], lambda: np.ones((500, 64)))
trainer.step()
"""
    assert "last 1 of the 1 steps of embedding 'emb' were never committed" in run_python(code, str(db.path))


def test_ctrl_c_while_rows_move_loses_no_step(db, batches, monkeypatch):
    with Embedding(db, "plain", dim=8, rows=2000, seed=0) as emb:
        train(emb, batches)
    wait = Pipeline.wait
    calls = iter(range(10**6))

    def interrupted(pipeline, job):
        if next(calls) in (0, 4, 5, 11, 30):
            raise KeyboardInterrupt
        wait(pipeline, job)

    emb = Embedding(db, "emb", dim=8, rows=2000, seed=0, memory="10%")
    monkeypatch.setattr(Pipeline, "wait", interrupted)
    interruptions = 0
    while not db.info()["tables"]["emb"]["optimizer"]:
        try:
            train(emb, batches)
            emb.commit()
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions == 5 and stored(db, "emb") == stored(db, "plain")


def test_settings_resume_and_another_optimiser_must_be_asked_for(db, batches):
    with Embedding(db, "emb", dim=8, rows=2000, optimizer="adam", lr=0.3, betas=(0.5, 0.6)) as emb:
        train(emb, batches[:4])
        emb.lr = 0.2
    assert (Embedding(db, "emb").lr, Embedding(db, "emb").steps, Embedding(db, "emb", lr=1).lr) == (0.2, 4, 1)
    with pytest.raises(fdb.InvalidInputError, match="reset_optimizer"):
        Embedding(db, "emb", optimizer="sgd")
    with Embedding(db, "emb", optimizer="sgd", reset_optimizer=True) as emb:
        train(emb, batches[:2])
    told = {"name": "sgd", "steps": 2, "settings": {"lr": 1e-3}, "bytes": 0}
    assert db.info()["tables"]["emb"]["optimizer"] == told
    with db.write() as tx:
        tx.put("emb", np.zeros((5, 8), np.float32))
    assert Embedding(db, "emb").steps == 0


@pytest.mark.parametrize("change", ["update", "drop", "train"])
def test_another_writers_change_is_not_lost_in_silence(db, emb, batches, change):
    train(emb, batches)
    if change == "train":
        with Embedding(db, "emb") as rival:
            train(rival, batches[:1])
    else:
        with db.write() as tx:
            tx.drop("emb") if change == "drop" else tx.update("emb", [5], np.ones((1, 8), np.float32))
    db.gc()
    with pytest.raises(fdb.DivergedError, match="another writer"):
        emb.commit()
    emb.commit(overwrite=True)
    assert_same(db["emb"][:], current(emb))
    assert db.schema.tables["emb"].of == "nodes"


@pytest.mark.parametrize("is_open", [False, True])
def test_erasure_reaches_the_state_and_training_never_undoes_it(db, emb, batches, is_open):
    gone = np.unique(batches[0][:3])
    train(emb, batches[:20])
    emb.commit()
    secrets = [part[node].tobytes() for part in (db["emb"][:], state_of(db, "emb")) for node in gone]
    assert state_of(db, "emb")[gone].all()
    train(emb, batches[: 20 + 5 * is_open])
    with db.write() as tx:
        tx.erase_nodes(gone)
    assert not state_of(db, "emb")[gone].any()
    db.compact()
    train(emb, [*batches[:30], gone])
    emb.commit()
    train(emb, [*batches[:31], gone])
    assert not current(emb)[gone].any()
    emb.commit()
    assert not db["emb"][gone].any() and not state_of(db, "emb")[gone].any()
    db.gc()
    assert not any(secret in data for secret in secrets for data in files_of(db.path).values())


def test_compact_and_gc_leave_no_erased_state(db, emb, batches):
    train(emb, batches)
    emb.commit()
    emb.close()
    node = batches[0][0]
    state = state_of(db, "emb")
    with db.write() as tx:
        tx.erase_nodes([node])
    db.compact()
    db.gc()
    assert not any(state[node].tobytes() in data for data in files_of(db.path).values())
    state[node] = 0
    assert_same(state_of(db, "emb"), state)


def test_new_nodes_get_new_rows_and_state(db, memory):
    def add(names, **options):
        edges = pd.DataFrame({"src": names, "dst": names[::-1]})
        ingest.import_data([ingest.Edges(edges)], db, **options)

    add([f"a{number}" for number in range(400)])
    emb = Embedding(db, "emb", dim=16, of="nodes", init=0.01, lr=1e-3, memory=memory)
    train(emb, [np.arange(400)])
    add([f"b{number}" for number in range(100)], append=True)
    with pytest.raises(fdb.OutOfRangeError, match="commit"):
        next(emb.stream([[450]]))
    newcomer = Embedding(db, "emb")
    assert newcomer.shape == (500, 16) and db["emb"][400:].std() == pytest.approx(0.01, rel=0.1)
    fresh = db["emb"][400:]
    trained = current(emb)
    emb.commit()
    assert_same(db["emb"][:], np.r_[trained, fresh])
    add(["c0", "c1"], append=True)
    train(emb, [None, [450, 501]])
    emb.commit()
    assert np.flatnonzero(state_of(db, "emb")[400:].any(1)).tolist() == [50, 101]


def test_a_commit_survives_tags_push_pull_gc_and_export(db, batches, memory, tmp_path, capsys):
    with db.write() as tx:
        tx.put_graph("graph", [[0, 1], [1, 2]], 2000)
    with Embedding(db, "emb", dim=8, of="nodes", optimizer="adam", memory=memory) as emb:
        train(emb, batches[:20])
        emb.commit()
        db.tag("half")
        train(emb, batches)
    db.gc()
    db.push(tmp_path / "remote", tag="half")
    pulled = fdb.open(fdb.pull(tmp_path / "remote", tmp_path / "p.fdb", tag="half").path, "a")
    with Embedding(pulled, "emb", memory=memory) as resumed:
        assert resumed.steps == 20
        train(resumed, batches)
    assert stored(pulled, "emb") == stored(db, "emb")
    assert db.tables() == ["emb"] and db.verify() == pulled.verify() == []
    assert main(["info", str(db.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tables"]["emb"]["optimizer"]["bytes"] == 2000 * 16 * 4
    assert main(["export", str(db.path), str(tmp_path / "out")]) == 0
    assert_same(np.load(tmp_path / "out" / "emb.npy"), db["emb"][:])


def test_a_table_in_pieces_or_attached_trains_like_any_other(db, rng, batches, memory, tmp_path):
    start = rng.standard_normal((2000, 8), np.float32)
    np.save(tmp_path / "start.npy", start[:900] * (np.arange(900) % 7 > 0)[:, None])
    with db.write() as tx:
        tx.put("plain", start)
        tx.attach("pieces", tmp_path / "start.npy")
        tx.append("pieces", start[900:])
        tx.update("pieces", np.arange(0, 900, 7), start[:900:7])
    for name in ("plain", "pieces"):
        with Embedding(db, name, memory=memory) as emb:
            train(emb, batches)
    assert stored(db, "pieces") == stored(db, "plain")


def test_a_read_only_store_serves_rows_and_refuses_the_first_step(db, emb, memory):
    reader = Embedding(fdb.open(db.path), "emb", memory=memory)
    assert_same(current(reader), db["emb"][:])
    with pytest.raises(fdb.InvalidInputError, match="read-only"):
        train(reader, [[1]])


def test_ranks_copies_and_children_are_refused(db, emb, monkeypatch):
    with pytest.raises(fdb.InvalidInputError, match="pickled"):
        pickle.dumps(emb)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        with pytest.raises(fdb.InvalidInputError, match="another process"):
            emb.stream([])
    monkeypatch.setenv("WORLD_SIZE", "2")
    for call in (lambda: Embedding(db, "emb"), lambda: emb.stream([])):
        with pytest.raises(fdb.InvalidInputError, match="2 ranks"):
            call()


def test_batches_go_to_the_device_and_gradients_come_back(db, batches, memory):
    batch = next(Embedding(db, "a", dim=8, rows=2000, seed=0, device="meta").stream([fdb.Request([1], {"y": [2]})]))
    assert batch.features.is_meta and batch.ids.is_meta and batch.payload["y"].is_meta and batch.features.is_leaf
    with Embedding(db, "a", device="cpu", memory=memory) as emb:
        for batch in emb.stream(batches):
            loss_of(batch.features.double(), batch.index).backward()
            emb.step()
    with Embedding(db, "b", dim=8, rows=2000, seed=0) as emb:
        train(emb, batches)
    np.testing.assert_allclose(db["a"][:], db["b"][:], atol=1e-6)


def test_a_dropped_table_is_not_made_again_behind_an_open_embedding(db, emb):
    with db.write() as tx:
        tx.drop("emb")
    with pytest.raises(fdb.NotFoundError, match="no table 'emb'"):
        emb.stream([[1]])


def test_a_state_of_another_shape_is_refused(db, batches):
    with Embedding(db, "emb", dim=8, rows=2000, optimizer="adam") as emb:
        train(emb, batches[:1])
    with db.write() as tx:
        table = tx._state.tables["emb"]
        tx._set("table", "emb", replace(table, optimizer=replace(table.optimizer, name="rowwise_adagrad")))
    with pytest.raises(fdb.CorruptionError, match="does not fit"):
        Embedding(db, "emb", memory="10%")
