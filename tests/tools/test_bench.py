import argparse
import importlib
import json
import types

import numpy as np
import pytest
import torch
from cases import SSD, files_of, random_rows, skewed_batches
from featuredb_tools.bench import baselines, frameworks, measure, peers, printing, workload
from featuredb_tools.cli import main

QUICK = ["--repeats", "1", "--seconds", "1"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield
    assert not list((tmp_path / "work").iterdir())


@pytest.fixture
def forked_contenders(monkeypatch):
    """Spawned ones would each import torch again. After a fork, OpenMP works only on one thread."""
    importlib.import_module("featuredb.adapters.pyg")
    monkeypatch.setattr(measure, "_START_METHOD", "fork")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_every_case_on_a_generated_workload(ring, capsys, forked_contenders):
    shape = ["--nodes", "6000", "--batches", "8", "--fanout", "4", "4", "--dim", "100"]
    assert main(["bench", *shape, *QUICK, "--disk", "1x", "--commits", "30", "--device", "cpu", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["workload"]["row_bytes"] == 400 and all(
        "pyg_lib" in reason or "lance" in reason for reason in result["skipped"]
    )
    rows = {(row["case"], row.get("contender")): row for row in result["rows"]}
    assert len({case for case, _ in rows}) == (31 if result["skipped"] else 37)
    assert 100 < rows["a loader's batch", "mapped"]["calls"] < 400
    assert rows["GraphSAGE on cpu, summarised", "from disk, in int8"]["busy_share"] > 0
    stream = rows["stream", "disk 1x"]
    assert stream["bytes_read"] > 0 and 0 < stream["first_batch_seconds"] < stream["seconds"]
    assert stream["stream"] == stream["rounds"][0]["stream"] and stream["stream"]["disk_budget"] >= 6000 * 400
    assert 1 <= stream["cold_bytes"] / rows["epoch, disk 1x", "device"]["cold_bytes"] * 1.02 < 1.04
    for contender in ("featuredb", "minhash"):  # the kernel's count agrees with the plan's
        row = rows["epoch, disk 1x", contender]
        assert 0 < row["bytes_read"] - row["plan"]["predicted_bytes"] < 500_000
    ours, device = rows["epoch, disk 1x", "featuredb"], rows["epoch, disk 1x", "device"]
    assert ours["ratios"]["device"] == pytest.approx(ours["seconds"] / device["seconds"])
    printing.print_result(result)
    printed = capsys.readouterr().out
    assert all(row["case"] in printed for row in result["rows"])


def test_a_ratio_is_the_median_of_each_rounds_and_is_shown_with_their_range(capsys):
    ours = [{"seconds": seconds} for seconds in (1, 6, 4)]
    theirs = [{"seconds": seconds} for seconds in (2, 2, 1)]
    printing.print_result({"rows": [{"case": "c", **measure.summary(ours, {"ram": theirs})}], "skipped": []})
    printed = capsys.readouterr().out
    assert "4 (1 to 6)" in printed and "3 x ram (0.5 to 4)" in printed


def test_a_streams_explanation_is_that_of_the_middle_round():
    methods = {1: "scan", 6: "direct", 4: "packing"}
    rounds = [{"seconds": seconds, "stream": {"method": method}} for seconds, method in methods.items()]
    row = measure.summary(rounds, {})
    assert (row["seconds"], row["stream"]) == (4, {"method": "packing"})


def test_a_users_plan_is_measured_and_their_store_untouched(db, rng, ring, capsys):
    with db.write() as tx:
        tx.put("feat", random_rows(rng, 3000))
    db.create_plan("p", skewed_batches(rng, 3000, 6, 200), "feat", **SSD)
    before = files_of(db.path)
    assert main(["bench", str(db.path), "p", "--cases", "epoch", *QUICK]) == 0
    printed = capsys.readouterr().out
    assert "6 batches ask for 1,200" in printed
    assert all(f"x {baseline}" in printed for baseline in ("device", "ram", "memmap", "scan"))
    assert files_of(db.path) == before
    assert main(["bench", str(db.path), "nope"]) == 1
    assert "no plan 'nope'" in capsys.readouterr().err


def test_generated_batches_are_distinct_nodes_of_one_tile(tmp_path):
    shape = {"nodes": 5000, "degree": 8, "batches": 4, "batch_size": 16, "fanout": [5, 5], "seed": 0}
    shape |= {"inside": 0.8, "seed_share": 1.0, "shuffle_ids": False}
    given = (argparse.Namespace(**shape, db=None, plan=None, dim=1, tiles=tiles) for tiles in (1, 4))
    plain, tiled = (list(workload.prepare(args, tmp_path).batches()) for args in given)
    assert all(16 < len(ids) == len(set(ids)) <= 16 * 31 for ids in plain)
    assert [(ids // 4).tolist() for ids in tiled] == [ids.tolist() for ids in plain]
    assert len(np.unique(np.concatenate(tiled))) == sum(map(len, tiled))


def test_the_loss_of_each_codec_is_measured(db, rng, capsys):
    y = rng.integers(0, 2, 300)
    with db.write() as tx:
        tx.put("x", rng.standard_normal((300, 12)) + 3 * y[:, None])
        tx.put("y", y)
        tx.put_graph("graph", rng.integers(0, 300, (2, 600)), 300)
        for split, ids in zip(("train", "val", "test"), np.split(np.arange(300), 3), strict=True):
            tx.put(f"{split}_idx", ids)
    assert main(["bench", str(db.path), "--suite", "loss", "--dim", "4", "--repeats", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    errors = [row["rms_error"] for row in result["rows"]]
    assert result["shape"] == [300, 4] and errors[0] == 0 and errors == sorted(set(errors))
    assert all(row["test_scores"][0] > 0.9 and row["test_aucs"][0] > 0.9 for row in result["rows"])


def test_the_memmap_baseline_gives_the_right_rows_and_projections_take_the_slower_limit(db, rng, tmp_path, monkeypatch):
    with db.write() as tx:
        tx.put("x", rows := random_rows(rng, 500))
    monkeypatch.setattr(baselines, "keep_freed_memory", lambda: None)
    load, ids = workload.Workload(tmp_path, db.path, "x"), rng.integers(0, 500, 300)
    for hot in (ids[:0], np.arange(0, 500, 3)):
        assert baselines.cached(load, baselines.mapped(load).take, hot)(ids).tobytes() == rows[ids].tobytes()
    seconds = peers.projected({"bytes_read": 7e9, "bytes_written": 1e9, "requests": 600_000})
    assert seconds == {"consumer NVMe": 3, "cloud volume": 200}


def test_the_frameworks_suite_runs_at_a_small_size(tmp_path, monkeypatch):
    for name, value in {"_NODES": 3000, "_BATCHES": 12, "_BATCH_SIZE": 8}.items():
        monkeypatch.setattr(frameworks, name, value)
    result = json.loads(json.dumps(frameworks.run(tmp_path, 1)))
    against = {name for row in result["rows"] for name in row["ratios"]}
    assert against == {"Table.gather", "Plan.epoch", "everything in RAM"}
    assert len({row["case"] for row in result["rows"]}) == 5


def test_contenders_in_one_process_swap_places_and_the_first_round_only_warms(monkeypatch):
    now = [0.0]
    order = []
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(name, *seconds):
        left = iter(seconds)
        return lambda: (order.append(name), now.append(now.pop() + next(left)))

    (row,) = measure.in_turn({"ours": taking("o", 99, 2, 30, 8)}, "theirs", taking("t", 1, 1, 10, 1), 3)
    assert (row["seconds"], row["ratios"], row["round_ratios"]) == (8, {"theirs": 3}, {"theirs": [2, 3, 8]})
    assert "".join(order) == "toottoot"
