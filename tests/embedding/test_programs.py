"""The example and the benchmark's case, on small data."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from featuredb_tools.bench import measure
from featuredb_tools.cli import main


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # after a fork, OpenMP works only on one
    yield
    torch.set_num_threads(threads)


def test_the_recommender_matches_torch_and_beats_popularity(rng, monkeypatch, capsys):
    """A user visits only the items of its own group."""
    lines = (" ".join(map(str, [user, *user % 20 + 20 * rng.permutation(25)[:15]])) for user in range(400))
    Path("train.txt").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "argv", ["recommender.py", "train.txt", "--epochs", "3"])
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "recommender.py"), run_name="__main__")
    popularity, in_ram, from_disk = map(float, re.findall(r"Recall@20 (\S+)", capsys.readouterr().out))
    assert popularity < 0.1 and in_ram > 0.9 and from_disk == pytest.approx(in_ram, abs=0.01)


def test_the_benchmark_compares_with_torch_and_a_memmap(ring, monkeypatch, capsys):
    monkeypatch.setattr(measure, "_START_METHOD", "fork")
    assert (
        main(["bench", "--cases", "embedding", "--nodes", "30000", "--repeats", "1", "--threads", "1", "--json"]) == 0
    )
    rows = {row["contender"]: row for row in json.loads(capsys.readouterr().out)["rows"]}
    ours = rows["featuredb"]
    baseline = rows["torch, threads=1"]
    assert ours["ratios"]["torch, threads=1"] == pytest.approx(ours["seconds"] / baseline["seconds"])
    assert ours["memory_bytes"] == 30000 * 512 // 10 and rows["memmap"]["bytes_written"] > 0
    assert 2 <= rows["featuredb, held"]["tables_moved"] < ours["tables_moved"]
