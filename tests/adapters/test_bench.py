import json

from featuredb_tools.bench import frameworks


def test_the_suite_runs_at_a_small_size(tmp_path, monkeypatch):
    for name, value in {"_NODES": 3000, "_BATCHES": 12, "_BATCH_SIZE": 8}.items():
        monkeypatch.setattr(frameworks, name, value)
    result = json.loads(json.dumps(frameworks.run(tmp_path, 1)))
    baselines = {row["baseline"] for row in result["rows"]}
    assert baselines == {"Table.gather", "Plan.epoch", "everything in RAM"}
    assert all(row["seconds"] > 0 and row["ratio"] > 0 for row in result["rows"])
