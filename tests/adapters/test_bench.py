import json
import types

from featuredb_tools.bench import frameworks, measure


def test_the_suite_runs_at_a_small_size(tmp_path, monkeypatch):
    for name, value in {"_NODES": 3000, "_BATCHES": 12, "_BATCH_SIZE": 8}.items():
        monkeypatch.setattr(frameworks, name, value)
    result = json.loads(json.dumps(frameworks.run(tmp_path, 1)))
    baselines = {row["baseline"] for row in result["rows"]}
    assert baselines == {"Table.gather", "Plan.epoch", "everything in RAM"}
    assert len({row["case"] for row in result["rows"]}) == 5


def test_a_ratio_is_the_median_of_the_rounds_after_the_first(monkeypatch):
    now = [0.0]
    order = []
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(name, *seconds):
        left = iter(seconds)
        return lambda: (order.append(name), now.append(now.pop() + next(left)))

    rows = measure.in_turn({"ours": taking("o", 99, 2, 30, 8)}, "theirs", taking("t", 1, 1, 10, 1), 3)
    assert rows == [{"case": "ours", "seconds": 8, "baseline": "theirs", "ratio": 3}] and "".join(order) == "toottoot"
