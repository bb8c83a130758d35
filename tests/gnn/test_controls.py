"""What could show that the graph or the sampler adds nothing, and propagated inputs."""

import itertools
import json

import numpy as np
import pytest
import torch

import featuredb as fdb
import gnn
from gnn import feeds
from gnn.cli import main
from gnn.ranks import Ranks
from gnn.tasks import NodeTask
from gnn.trainer import Trainer


def weights(result):
    return torch.nn.utils.parameters_to_vector(result.model.parameters())


def test_the_mlp_never_sees_the_graph(store, data, small):
    settings = small | {"model": "mlp", "batching": "random"}
    linked, bare = (gnn.train(store(data | {"graph": data["graph"][:, :n]}), **settings) for n in (None, 0))
    assert torch.equal(weights(linked), weights(bare)) and linked.test_score == bare.test_score


def test_the_constant_guess_is_the_best_one_in_training(store, data, rng):
    def guess(y):
        db = fdb.open(store(data | {"y": y}))
        return NodeTask(db, gnn.Config()).constant_score()

    def f1(answer, y):
        return 2 * (y * answer).sum() / (y.sum() + len(y) * sum(answer))

    train = data["train_idx"]
    test = data["test_idx"]
    y = rng.choice(3, 300, p=[0.2, 0.6, 0.2])
    assert guess(y) == (y[test] == 1).mean()
    y = (rng.random((300, 5)) < [0.05, 0.7, 0.4, 0.1, 0.5]).astype(np.uint8)
    best = max(itertools.product([0, 1], repeat=5), key=lambda answer: f1(answer, y[train]))
    assert guess(y) == pytest.approx(f1(best, y[test]))


def test_compare_holds_all_but_the_sampler_fixed(store, data, tmp_path, capsys):
    command = ["compare", f"toy={store(data)}", "--out", str(tmp_path / "out"), "--hidden", "8", "--epochs", "2"]
    for seeds in (["0"], ["0", "1"]):
        assert (
            main([*command, "--aggregator", "mean", "--batch-size", "30", "--sizes", "3", "900", "--seeds", *seeds])
            == 0
        )
    runs = [json.loads(line) for line in (tmp_path / "out" / "runs.jsonl").read_text().splitlines()]
    assert len(runs) == 2 * (2 * 4 + 1)
    whole = {(run["test_micro_f1"], run["edges_kept"]) for run in runs if (run.get("samples"), run["seed"]) == (900, 0)}
    assert len(whole) == 1 and len({run["edges_kept"] for run in runs[:4]}) == 4
    mean = np.mean(
        [run["test_micro_f1"] for run in runs if (run.get("samples"), run["sampler"]) == (3, "bi-diffusion")]
    )
    assert f"| toy | 3 | {mean:.4f} ± " in " ".join(capsys.readouterr().out.split())
    assert main([*command, "--aggregator", "gcn"]) == 1


def test_hops_come_from_each_splits_own_subgraph(db, data, adjacency, tmp_path):
    trainer = Trainer(db, gnn.Config(hops=2), Ranks(torch.device("cpu")))
    inside = np.zeros(300)
    for split in ("train", "val", "test"):
        inside[data[f"{split}_idx"]] = 1
        seen = adjacency * np.outer(inside, inside)
        degree = seen.sum(1, keepdims=True)
        step = seen / np.maximum(degree, 1)
        expected = np.hstack([data["x"], step @ data["x"], step @ step @ data["x"], np.log1p(degree)])
        np.testing.assert_allclose(trainer.inputs[split]["x"][:], expected, atol=1e-5)
    rows = trainer.model.inputs(torch.from_numpy(trainer.x[data["train_idx"]]))
    assert rows.mean(0).abs().max() < 1e-5 and (rows.std(0, unbiased=False) - 1).abs().max() < 1e-5
    trainer.close()
    assert [path.name for path in tmp_path.iterdir()] == [db.path.name]


@pytest.mark.parametrize("settings", [{"model": "mlp"}, {"model": "graphsage", "sampling": "offline"}])
def test_a_model_with_hops_predicts_from_its_checkpoint(db, data, small, tmp_path, settings):
    result = gnn.train(db, hops=1, checkpoint=tmp_path / "run.pt", **small, **settings)
    gnn.predict(db, tmp_path / "run.pt")
    assert (db["predictions"][:] == data["y"])[data["test_idx"]].mean() == result.test_score > 0.8
    assert db.plans() == [] and not list(tmp_path.glob("gnn-hops-*"))


@pytest.mark.parametrize("layers", [1, 2])
def test_the_last_hop_is_the_mean_over_the_training_subgraph(db, data, adjacency, layers):
    config = gnn.Config(model="graphsage", last_hop=True, layers=layers)
    inside = np.zeros(300)
    trainer = Trainer(db, config, Ranks(torch.device("cpu")))
    inside[data["train_idx"]] = 1
    edges = adjacency * inside * inside[:, None]
    batch = next(feeds.gathered(trainer.x, trainer.draws.requests(0)))
    block = batch.blocks[0]
    is_real = batch.n_id < 300
    parents = batch.n_id[: block.num_dst]
    assert len(batch.blocks) == layers and is_real.sum() == block.num_dst
    assert np.array_equal(batch.x[is_real], data["x"][parents])
    means = torch.zeros(block.num_dst, 8).index_add(0, block.dst, batch.x[block.src])
    np.testing.assert_allclose(means, (edges @ data["x"] / edges.sum(1, keepdims=True).clip(1))[parents], atol=1e-5)
    trainer.close()


@pytest.mark.parametrize("sampling", ["online", "offline"])
def test_graphsage_learns_from_summaries_and_predicts_without_them(db, data, small, sampling):
    result = gnn.train(db, model="graphsage", last_hop=True, sampling=sampling, **small)
    predicted = db[gnn.predict(db, result.model)][data["test_idx"]]
    assert (predicted == data["y"][data["test_idx"]]).mean() == pytest.approx(result.test_score)
    assert result.test_score > 0.8 and db.plans() == []


@pytest.mark.parametrize(
    "settings",
    [{"model": "gcn"}, {"task": "link"}, {"hops": 1}, {"sampler": gnn.FullSampler()}, {"aggregator": "attention"}],
)
def test_the_last_hop_is_refused_where_a_mean_would_leak_or_mislead(db, settings):
    with pytest.raises(fdb.InvalidInputError, match="last_hop"):
        gnn.train(db, **{"model": "graphsage", "last_hop": True} | settings)
