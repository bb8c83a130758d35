import json

import pytest
from featuredb_tools.cli import main as featuredb_main

import featuredb as fdb
import gnn
from gnn.cli import main

SMALL = ["--hidden", "8", "--batch-size", "60", "--epochs", "2"]


def test_train_then_predict(store, data, tmp_path, capsys):
    path = str(store(data))
    checkpoint = str(tmp_path / "run.pt")
    assert main(["train", path, *SMALL, "--no-norm", "--checkpoint", checkpoint, "--json", "--progress"]) == 0
    out, err = capsys.readouterr()
    expected = gnn.train(path, hidden=8, batch_size=60, epochs=2, norm=False)
    assert json.loads(out)["test_micro_f1"] == expected.test_score and "epoch 2" in err

    assert main(["predict", path, "--checkpoint", checkpoint, "--output", "embeddings", "--table", "z"]) == 0
    with fdb.open(path) as db:
        assert db["z"].shape == (300, 8)


def test_resuming_needs_no_flag_repeated(store, data, tmp_path):
    command = ["train", str(store(data)), "--checkpoint", str(tmp_path / "run.pt")]
    assert main([*command, *SMALL, "--no-norm", "--no-root", "--model", "gat"]) == 0
    assert main([*command, "--resume", "--epochs", "3"]) == 0
    expected = gnn.Config(hidden=8, batch_size=60, epochs=3, norm=False, root=False, model="gat", sampling="online")
    assert gnn.load(tmp_path / "run.pt").config == expected


def test_an_error_is_one_line(store, data, capsys):
    assert main(["train", str(store({**data, "y": None}))]) == 1
    assert capsys.readouterr().err.splitlines() == [
        "gnn: the store has no labels (table 'y'); add them, or use the task 'link'"
    ]


@pytest.mark.parametrize("command", ["train", "predict", "reproduce", "compare"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--device" in capsys.readouterr().out


def test_reproduce_continues_and_marks_what_was_not_run(store, data, tmp_path, capsys):
    out = tmp_path / "results"
    command = ["reproduce", f"pubmed={store(data)}", "--out", str(out), "--depths", "2", *SMALL]
    assert main([*command, "--models", "gcn", "--seeds", "0", "--only", "scores"]) == 0
    first = (out / "runs.jsonl").read_text()
    (out / "runs.jsonl").write_text(first + '{"dataset": "pub')  # as a kill might leave it

    assert main([*command, "--models", "gcn", "as-gan", "--seeds", "0", "1"]) == 0
    runs = [json.loads(line) for line in (out / "runs.jsonl").read_text().splitlines()]
    assert [(run["model"], run["seed"]) for run in runs] == [
        (model, seed) for seed in (0, 1, None) for model in ("gcn", "as-gan")
    ]
    tables = (out / "tables.md").read_text()
    assert tables in capsys.readouterr().out
    tables = " ".join(tables.split())
    mean = (runs[0]["test_micro_f1"] + runs[2]["test_micro_f1"]) / 2
    assert f"| 2 | **{mean:.4f}** [2] / 0.8788 | not run / 0.8786 |" in tables
    assert "| 2 | **1.00** / 1.00 |" in tables and "Not run: reddit, ppi." in tables
    assert sorted(file.name for file in out.iterdir()) == ["depth.png", "runs.jsonl", "settings.json", "tables.md"]

    assert main([*command, "--lr", "0.1"]) == 1
    assert "lr=0.005" in capsys.readouterr().err


def test_reproduce_continues_a_folder_of_the_first_release(store, data, tmp_path):
    command = ["reproduce", f"toy={store(data)}", "--out", str(tmp_path), "--only", "report"]
    (tmp_path / "settings.json").write_text(json.dumps({"toy": {"task": "node", "sampling": "online"}}))
    assert main(command) == 1
    assert main([*command, "--no-root", "--batching", "random"]) == 0


def test_bls_gan_learns_pubmed_from_disk(real_data, ring, tmp_path, capsys):
    path = str(tmp_path / "p.fdb")
    assert not featuredb_main(["import", str(real_data / "pubmed"), path])
    assert main(["train", path, "--model", "bls-gan", "--epochs", "4", "--memory", "10%", "--json"]) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["test_micro_f1"] >= 0.88 and result["bytes_read"] > 0
    assert result["io"] == "io_uring"
