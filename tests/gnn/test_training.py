from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import force_method

import featuredb as fdb
import gnn
from gnn.config import MODELS
from gnn.feeds import OnlineFeed, PlanFeed
from gnn.ranks import Ranks
from gnn.tasks import LinkTask, NodeTask
from gnn.trainer import Trainer


def weights(result):
    return torch.nn.utils.parameters_to_vector(result.model.parameters())


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns(db, small, model):
    result = gnn.train(db, model=model, layers=3, **{**small, "epochs": 8})
    assert result.test_score > (0.6 if model == "mlp" else 0.75)
    assert result.plan is None and db.plans() == []


@pytest.mark.parametrize("method", ["direct", "scan", "packing"])
@pytest.mark.parametrize("task", ["node", "link"])
def test_budgets_change_how_a_stream_reads_and_not_the_weights(store, data, small, monkeypatch, method, task):
    class Gathering(gnn.BiDiffusionSampler):
        def sample(self, *arguments):
            return super().sample(*arguments)

    path = store({**data, "x": np.tile(data["x"], 512)})
    settings = {**small, "task": task, "batch_size": 20}
    settings |= {"epochs": 2, "batch_size": 60} if task == "link" else {}
    expected = gnn.train(path, sampler=Gathering(small["samples"]), **settings)
    force_method(monkeypatch, method)
    result = gnn.train(path, memory="45%", disk="4x", device_memory="5%", **settings)
    assert torch.equal(weights(result), weights(expected)) and result.io["rows"] == expected.io["rows"]
    assert result.io["io"] != "mmap" and (result.io["bytes_written"] > 0) == (method == "packing")
    assert (result.io["method"] == "packing") == (method == "packing") and expected.io["method"] == "gather"
    hits, no_hits = (replace(result, io=result.io | {"method": method, "cache_hits": count}) for count in (1200, 0))
    assert "1,200 from cache" in str(hits) and ("share each pass" in str(no_hits)) == (method != "direct")


@pytest.mark.parametrize("setting", [{"presample_epochs": 1}, {"window": 2}, {"keep_plan": True}])
def test_a_setting_that_only_plans_use_selects_one(db, small, setting):
    assert gnn.train(db, **setting, **small).plan in db.plans()
    for online in ({"sampling": "online"}, {"model": "as-gcn"}):
        with pytest.warns(UserWarning, match=f"{next(iter(setting))} has no effect"):
            assert gnn.train(db, **setting, **online, **small).plan is None


@pytest.mark.parametrize("settings", [{"sampling": "online"}, {"presample_epochs": 2}, {"model": "as-gan"}])
def test_a_seed_fixes_the_weights(db, small, settings):
    state = torch.get_rng_state()
    first, again, other = (weights(gnn.train(db, seed=seed, **settings, **small)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "fastgcn"},
        {"model": "as-gcn"},
        {"model": "graphsage"},
        {"batching": "components"},
        {"batching": "grown", "hops": 2},
    ],
)
def test_test_nodes_do_not_affect_the_weights(store, data, small, settings):
    rng = np.random.default_rng(1)
    test = data["test_idx"]
    changed = {name: value.copy() for name, value in data.items()}
    changed["x"][test] = rng.normal(size=(len(test), 8))
    changed["y"][test] = 7
    new = np.stack([rng.choice(test, 200), rng.integers(300, size=200)])
    changed["graph"] = np.concatenate([new, data["graph"][:, ~np.isin(data["graph"], test).any(0)], new[::-1]], axis=1)
    first, second = (gnn.train(store(entries), **settings, **small) for entries in (data, changed))
    assert torch.equal(weights(first), weights(second))
    assert first.test_score > second.test_score == 0


def test_early_stopping_returns_the_best_epoch(db, small):
    result = gnn.train(db, **{**small, "epochs": 100, "patience": 3})
    scores = [epoch["val_score"] for epoch in result.history]
    assert len(scores) == result.best_epoch + 3 and result.val_score == max(scores) == scores[result.best_epoch - 1]
    assert torch.equal(weights(result), weights(gnn.train(db, **{**small, "epochs": result.best_epoch})))


@pytest.mark.parametrize("disk", ["0", "3x"])
def test_a_plan_replays_the_batches_that_online_sampling_draws(db, data, small, disk):
    config = gnn.Config(presample_epochs=2, disk=disk, device_memory="5%", **small)
    ranks = Ranks(torch.device("cpu"))
    trainer = Trainer(db, config, ranks)

    def contents(feed, epochs):
        batches = [batch for epoch in epochs for batch in feed.epoch(epoch)[1]]
        assert all(np.array_equal(batch.x, data["x"][batch.n_id]) for batch in batches)
        blocks = [[(b.src, b.dst, b.importance, b.degree, b.num_dst) for b in batch.blocks] for batch in batches]
        return sorted(repr((batch.n_id, batch.target, parts)) for batch, parts in zip(batches, blocks, strict=True))

    offline = PlanFeed(db, trainer.draws, ranks, False)
    online = OnlineFeed(db, trainer.x, trainer.draws, ranks)
    assert contents(offline, [0, 1]) == contents(offline, [2, 3]) == contents(online, [0, 1])
    assert contents(offline, [0]) != contents(offline, [2])


def test_a_plan_is_reused_only_while_its_batches_would_be_the_same(db, data, small):
    small["sampling"] = "offline"
    first = gnn.train(db, **small)
    version = db.version
    assert gnn.train(db, **{**small, "hidden": 8}).plan == first.plan and db.version == version
    assert first.io["rows"] > 0 and first.io["bytes_read"] > 0

    with db.write() as tx:
        tx.put("x", -data["x"])
    second = gnn.train(db, **small)
    assert second.plan == first.plan and not torch.equal(weights(first), weights(second))

    with db.write() as tx:
        tx.put("y", (data["y"] + 1) % 3)
    third = gnn.train(db, **small)
    with db.write() as tx:
        tx.put_graph("graph", data["graph"][:, 100:], num_nodes=300)
    fourth = gnn.train(db, keep_plan=False, **small)
    assert len({first.plan, third.plan, fourth.plan}) == 3 and db.plans() == sorted([first.plan, third.plan])


def test_a_plan_is_sampled_again_after_its_graph_is_put_again(db, data, small):
    first = gnn.train(db, sampling="offline", **small)
    with db.write() as tx:
        tx.put_graph("graph", data["graph"], num_nodes=300)
    assert db.info()["plans"][first.plan]["outdated_by"] == ["graph"]
    assert torch.equal(weights(gnn.train(db, sampling="offline", **small)), weights(first))


@pytest.mark.parametrize("keep_plan", [True, False])
@pytest.mark.parametrize("other_keeps", [True, False])
def test_a_run_survives_another_that_starts_and_ends_meanwhile(db, small, monkeypatch, keep_plan, other_keeps):
    expected = gnn.train(db, keep_plan=False, **small)
    evaluate = Trainer.evaluate

    def interrupted(trainer, *given):
        monkeypatch.undo()
        gnn.train(db, keep_plan=other_keeps, **small)
        return evaluate(trainer, *given)

    monkeypatch.setattr(Trainer, "evaluate", interrupted)
    assert torch.equal(weights(gnn.train(db, keep_plan=keep_plan, **small)), weights(expected))
    assert len(db.plans()) == (keep_plan or other_keeps)


def test_of_two_runs_that_build_one_plan_the_slower_takes_the_first(db, small, monkeypatch):
    sample = gnn.Sampler.sample
    handles = []
    small["sampling"] = "offline"

    def overtaken(*arguments):
        monkeypatch.undo()
        handles.append(db.plan(gnn.train(db, **small).plan))
        return sample(*arguments)

    monkeypatch.setattr(gnn.Sampler, "sample", overtaken)
    assert [gnn.train(db, **small).plan] == db.plans() == [handles[0].name]
    assert len(list(handles[0].epoch(0))) == 5


def test_a_resumed_run_drops_the_plan_that_its_kill_left(db, small, tmp_path, monkeypatch):
    settings = {**small, "checkpoint": tmp_path / "run.pt", "keep_plan": False, "resume": True}
    with monkeypatch.context() as killed:
        killed.setattr(fdb.Database, "drop_plan", lambda *_: None)
        left = gnn.train(db, **{**settings, "epochs": 1}).plan
    assert db.plans() == [left]
    assert gnn.train(db, **settings).plan == left and db.plans() == []


@pytest.mark.parametrize("settings", [{"presample_epochs": 2}, {"model": "as-gcn"}, {"task": "link"}])
def test_a_resumed_run_equals_an_unbroken_one(db, small, tmp_path, settings):
    path = tmp_path / "run.pt"
    settings = {**small, **settings}
    gnn.train(db, checkpoint=path, **{**settings, "epochs": 1})
    resumed = gnn.train(db, checkpoint=path, resume=True, **settings)
    unbroken = gnn.train(db, **settings)
    assert [epoch["loss"] for epoch in resumed.history] == [epoch["loss"] for epoch in unbroken.history]
    assert torch.equal(weights(resumed), weights(unbroken))
    torch.testing.assert_close(gnn.load(path).state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)


def test_checkpoints_are_not_lost_or_misread(db, small, tmp_path):
    path = tmp_path / "run.pt"
    gnn.train(db, checkpoint=path, **small)
    saved = path.read_bytes()
    with pytest.raises(fdb.InvalidInputError, match="exists"):
        gnn.train(db, checkpoint=path, **small)
    with pytest.raises(fdb.InvalidInputError, match="layers=3"):
        gnn.train(db, checkpoint=path, resume=True, layers=3, **small)
    assert path.read_bytes() == saved
    for damaged in (b"", b"some text", saved[: len(saved) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(fdb.InvalidInputError, match="not a checkpoint"):
            gnn.load(path)


def test_multi_label_micro_f1_skips_missing_labels(store, data, small):
    y = np.concatenate([np.eye(3)[data["y"]], data["x"][:, 5:6] > 0], axis=1)
    y[::7, 1] = np.nan
    y[::11] = -1
    path = store({**data, "y": y})
    result = gnn.train(path, model="bls-gcn", **{**small, "epochs": 10})
    gnn.predict(path, result.model)
    with fdb.open(path) as db:
        predicted = db["predictions"][data["test_idx"]]
        true = y[data["test_idx"]]
    predicted = predicted[true >= 0] == 1
    true = true[true >= 0] == 1
    precision = true[predicted].mean()
    recall = predicted[true].mean()
    assert result.test_score == pytest.approx(2 * precision * recall / (precision + recall))
    assert result.test_score > 0.75


def test_unlabelled_nodes_give_messages_but_no_loss(store, data):
    y = data["y"].astype(np.float32)[:, None]
    y[::2] = np.nan
    y[1::10] = -1
    with fdb.open(store({**data, "y": y})) as db:
        task = NodeTask(db, gnn.Config())
        rng = np.random.default_rng(0)
        (batch,) = task.batches("train", rng)
        assert sorted(batch) == sorted(node for node in data["train_idx"] if y[node, 0] >= 0)
        assert task.examples("train", batch, rng).graph.degree[::2].any()


def test_component_batches_do_not_cut_small_components(store, data):
    chain = np.arange(299)[np.arange(299) % 20 != 19]
    entries = {
        **data,
        "graph": np.stack([chain, chain + 1]),
        "train_idx": np.arange(200),
        "val_idx": np.arange(200, 240),
    }
    with fdb.open(store({**entries, "test_idx": None})) as db:
        task = NodeTask(db, gnn.Config(batching="components", batch_size=50))
        batches = task.batches("train", np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(200))
    assert all(len(batch) == 40 and len(set(batch // 20)) == 2 for batch in batches)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16, np.int8, np.uint16, bool])
def test_features_of_any_dtype_and_shape(store, data, small, dtype):
    x = (data["x"] > 0.7).reshape(300, 2, 4)
    typed, plain = (gnn.train(store({**data, "x": x.astype(t)}), **small) for t in (dtype, np.float32))
    assert torch.equal(weights(typed), weights(plain))


@pytest.mark.parametrize("model", ["bls-gan", "as-gcn", "graphsage"])
def test_a_graph_without_edges_or_test_nodes_trains(store, data, small, model):
    path = store({**data, "graph": np.empty((2, 0), np.int64), "test_idx": None})
    result = gnn.train(path, model=model, precision="bfloat16", **small)
    assert result.val_score > 0.6 and result.test_score is None


@pytest.mark.parametrize("model", ["bls-gan", "as-gcn"])
@pytest.mark.parametrize("split", ["train_idx", "val_idx", "test_idx"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_feature_that_is_not_finite_is_named(store, data, small, model, split, value):
    data["x"][data[split][3], 5] = value
    with pytest.raises(fdb.InvalidInputError, match=f"feature 5 of node {data[split][3]} .* is {value}"):
        gnn.train(store(data), model=model, sampling="online", **small)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "no features"),
        ({"graph": None}, "no edges"),
        ({"y": None}, "no labels"),
        ({"train_idx": None}, "no split.*train_idx"),
        ({"val_idx": None}, "no split.*val_idx"),
        ({"x": np.ones((299, 2))}, "299 rows.*300 nodes"),
        ({"y": np.ones(299)}, r"shape \(299,\)"),
        ({"y": np.full(300, 0.5)}, "label 0.5"),
        ({"y": np.full((300, 2), 2)}, "not 0 or 1"),
        ({"y": np.full(300, -1)}, "none of the 180 nodes"),
        ({"val_idx": np.ones(300, bool)}, "integer node ids"),
        ({"val_idx": np.array([300])}, "holds node 300"),
        ({"val_idx": np.arange(300)}, "in both"),
    ],
)
def test_an_unfit_store_gets_a_message_that_names_the_cause(store, data, small, change, message):
    with pytest.raises(fdb.Error, match=message):
        gnn.train(store({**data, **change}), **small)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": 0}, "layers must be at least 1"),
        ({"lr": float("nan")}, "lr must be"),
        ({"dropout": 1}, "below 1"),
        ({"layers": "2"}, "type int"),
        ({"model": "cnn"}, "'cnn'"),
        ({"hops": 1, "task": "link"}, "very edges"),
        ({"preset": "fast"}, "'fast'"),
        ({"depth": 2}, "unknown setting 'depth'"),
        ({"heads": 3}, "3 heads"),
        ({"model": "as-gcn", "sampling": "offline"}, "online"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"device": "abacus"}, "abacus"),
        ({"disk": "lots"}, "lots"),
        ({"resume": True}, "needs a checkpoint"),
        ({"lr": 1e30, "norm": False, "sampling": "online"}, "lower lr"),
    ],
)
def test_bad_settings_are_named(db, small, settings, message):
    with pytest.raises(fdb.InvalidInputError, match=message):
        gnn.train(db, **{**small, **settings})
    assert db.plans() == []


def test_a_mistyped_path_creates_no_store(tmp_path):
    with pytest.raises(fdb.Error):
        gnn.train(tmp_path / "missing.fdb")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sampling", ["online", "offline"])
def test_own_sampler_and_aggregator(db, small, tmp_path, sampling):
    small["sampling"] = sampling

    class Uniform(gnn.LayerWiseSampler):
        def scores(self, graph, nodes, src, dst):
            return np.ones(len(nodes))

    class Sum(torch.nn.Linear):
        def forward(self, h, block):
            return super().forward(h[: block.num_dst].index_add(0, block.dst, h[block.src]))

    result = gnn.train(db, sampler=Uniform(50), aggregator=Sum, checkpoint=tmp_path / "c.pt", **small)
    assert result.test_score > 0.75 and db.plans() == []
    assert isinstance(gnn.load(tmp_path / "c.pt", aggregator=Sum).layers[0].aggregator, Sum)
    with pytest.raises(fdb.InvalidInputError, match="another aggregator"):
        gnn.load(tmp_path / "c.pt")


def test_link_prediction_needs_no_labels(store, data, small):
    path = store({"x": data["x"], "graph": data["graph"]})
    result = gnn.train(path, task="link", model="graphsage", negatives=2, **{**small, "batch_size": 100, "epochs": 5})
    assert result.summary()["test_auc"] > 0.7


def test_no_split_sees_the_edges_that_it_is_asked_about(db, adjacency):
    task = LinkTask(db, gnn.Config(task="link"))
    rng = np.random.default_rng(0)
    asked = {}
    visible = {}
    for split in ("train", "val", "test"):
        examples = task.examples(split, 100, rng)
        pairs = examples.seeds[examples.target[:, :2]]
        assert adjacency[pairs[:, 0], pairs[:, 1]].all()
        asked[split] = set(map(frozenset, pairs.tolist()))
        visible[split] = set(map(frozenset, zip(*examples.graph.edges(np.arange(300)), strict=True)))
        assert len(visible[split]) > adjacency.sum() / 4 and not asked[split] & visible[split]
    assert not (asked["val"] | asked["test"]) & (visible["train"] | asked["train"])
    assert not asked["test"] & visible["val"]


def test_auc_counts_ordered_pairs_and_half_the_ties(db):
    out = torch.tensor([[1.0], [3.0], [2.0], [2.0], [0.0]])
    target = torch.tensor([[0, 1, 3], [0, 2, 4]])  # positives score 3 and 2, negatives 2 and 0
    assert LinkTask(db, gnn.Config(task="link")).score(out, target) == (3.5, 4)


@pytest.mark.parametrize("model", ["bls-gan", "gcn"])
def test_predict_writes_a_row_for_every_node(db, data, small, model):
    result = gnn.train(db, model=model, eval_batch_size=64, **small)
    for output in ("predictions", "probabilities", "embeddings"):
        assert gnn.predict(db, result.model, output=output) == output
    logits = result.model.head(torch.tensor(db["embeddings"][:])).detach()
    np.testing.assert_allclose(db["probabilities"][:], logits.softmax(1), atol=1e-5)
    assert db["predictions"][:].tolist() == logits.argmax(1).tolist()
    accuracy = (db["predictions"][:] == data["y"])[data["test_idx"]].mean()
    assert accuracy == pytest.approx(result.test_score, abs=0.04 if model == "bls-gan" else 1e-9)


def test_predict_holds_one_bounded_batch_at_a_time(db, small, monkeypatch):
    model = gnn.train(db, model="bls-gan", layers=3, eval_batch_size=20, eval_samples=10, **small).model
    sizes = []
    gather = fdb.Table.gather
    monkeypatch.setattr(fdb.Table, "gather", lambda table, ids: sizes.append(len(ids)) or gather(table, ids))
    gnn.predict(db, model)
    assert len(sizes) == 300 / 20 and max(sizes) == 20 + 3 * 10


def test_predict_overwrites_nothing_unasked(db, data, small):
    model = gnn.train(db, **small).model
    gnn.predict(db, model)
    with pytest.raises(fdb.InvalidInputError, match="exists"):
        gnn.predict(db, model, output="embeddings", table="predictions")
    with pytest.raises(fdb.InvalidInputError, match="part of the dataset"):
        gnn.predict(db, model, table="y", replace=True)
    data["x"][299] = np.nan
    with db.write() as tx:
        tx.put("x", data["x"])
    with pytest.raises(fdb.InvalidInputError, match="node 299"):
        gnn.predict(db, model, output="embeddings", table="predictions", replace=True)
    assert db["predictions"].shape == (300,)


def test_the_linear_schedule_warms_up_and_ends_at_zero(db, small, tmp_path, monkeypatch):
    rates = []
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda t, *rest: rates.append(t.optimizer.param_groups[0]["lr"]) or step(t, *rest)
    )
    settings = small | {"schedule": "linear", "epochs": 10, "checkpoint": tmp_path / "run.pt"}
    gnn.train(db, **settings)
    np.testing.assert_allclose(rates, np.interp(np.arange(0.5, 50), [0, 2.5, 50], [0, small["lr"], 0]))
    with pytest.raises(fdb.InvalidInputError, match="epochs=20"):
        gnn.train(db, resume=True, **settings | {"epochs": 20})


class Learning(gnn.BiDiffusionSampler):
    learned = True

    def __init__(self):
        super().__init__(30)
        self.weight = torch.nn.Parameter(torch.zeros(1))


@pytest.mark.parametrize(
    ("settings", "saved_sampling"),
    [
        ({"sampling": "offline"}, None),
        ({"model": "as-gcn"}, None),
        ({"sampler": Learning()}, None),
        ({"sampling": "online"}, "online"),
    ],
)
def test_an_earlier_releases_checkpoint_keeps_its_meaning(db, small, tmp_path, settings, saved_sampling):
    settings = {"root": False, "batching": "random", **small, **settings}
    path = tmp_path / "run.pt"
    first = gnn.train(db, checkpoint=path, **settings | {"epochs": 1})
    state = torch.load(path)
    for name in ("root", "hops", "batching", "clusters", "schedule", "device_memory"):
        del state["config"][name]
    state["config"] |= {"sampling": saved_sampling, "memory": "10%", "disk": "3x"}
    state["history"] = [{key: state["history"][0][key] for key in ("loss", "val_score", "seconds")}]
    torch.save(state, path)
    torch.testing.assert_close(gnn.load(path).state_dict(), first.model.state_dict(), atol=0, rtol=0)
    resumed = gnn.train(db, checkpoint=path, resume=True, epochs=3, sampler=settings.get("sampler"))
    assert torch.equal(weights(resumed), weights(gnn.train(db, **settings))) and resumed.coverage


def test_a_resumed_run_takes_what_is_not_named_from_its_checkpoint(db, small, tmp_path):
    path = tmp_path / "run.pt"
    settings = small | {"model": "gcn", "seed": 4, "patience": 7, "memory": "50%"}
    first = gnn.train(db, checkpoint=path, **settings | {"epochs": 1})
    assert gnn.train(db, checkpoint=path, resume=True, sampling=None).model.config == first.model.config
    for named, words in [({"preset": "paper"}, "attention='paper'"), ({"seed": 0}, "seed=0: .* has 4")]:
        with pytest.raises(fdb.InvalidInputError, match=words):
            gnn.train(db, checkpoint=path, resume=True, **named)
    resumed = gnn.train(db, checkpoint=path, resume=True, epochs=3)
    unbroken = gnn.train(db, **settings)
    assert resumed.model.config == unbroken.model.config and torch.equal(weights(resumed), weights(unbroken))


def test_a_resumed_run_goes_to_its_saved_device_unless_another_is_named(db, small, tmp_path):
    path = tmp_path / "run.pt"
    gnn.train(db, checkpoint=path, **small | {"epochs": 1})
    state = torch.load(path)
    state["config"]["device"] = "cuda:99"
    torch.save(state, path)
    with pytest.raises(fdb.InvalidInputError, match="no device cuda:99"):
        gnn.train(db, checkpoint=path, resume=True)
    assert gnn.train(db, checkpoint=path, resume=True, device="cpu").model.config.device == "cpu"


def test_gc_clears_a_killed_runs_plan_and_not_a_running_ones(db, small, monkeypatch):
    evaluate = Trainer.evaluate
    seen = []
    monkeypatch.setattr(Trainer, "evaluate", lambda *given: seen.append((db.gc(), db.plans())) or evaluate(*given))
    monkeypatch.setattr(fdb.Database, "drop_plan", lambda *_: None)
    left = gnn.train(db, keep_plan=False, **small).plan
    kept = gnn.train(db, keep_plan=True, **small).plan
    assert seen[: small["epochs"]] == [(0, [left])] * small["epochs"] and db.plans() == [kept]


@pytest.mark.parametrize("flags", ["fpu avx2", "fpu avx512_bf16"])
def test_bfloat16_without_hardware_is_warned_of(db, small, monkeypatch, recwarn, tmp_path, flags):
    (tmp_path / "cpuinfo").write_text(f"flags: {flags}\n")
    monkeypatch.setattr("gnn.ranks.Path", lambda _: tmp_path / "cpuinfo")
    gnn.train(db, precision="bfloat16", **small | {"epochs": 1})
    assert any("no bfloat16 instructions" in str(caught.message) for caught in recwarn) == (flags == "fpu avx2")


@pytest.mark.parametrize("model", ["gcn", "graphsage", "gat"])
def test_predict_takes_whole_neighbourhoods_where_the_model_allows(db, data, small, model):
    network = gnn.train(db, model=model, layers=3, eval_batch_size=20, eval_samples=1, **small).model
    gnn.predict(db, network, output="embeddings")
    sample = gnn.FullSampler().sample(gnn.GraphView(db.graph()), np.arange(300), 3, None)
    expected = network.states(torch.from_numpy(data["x"]), sample.blocks)[1].detach()
    np.testing.assert_allclose(db["embeddings"][:], expected, atol=1e-4)


def test_settings_are_given_by_name():
    with pytest.raises(TypeError, match="positional"):
        gnn.Config("node")


@pytest.mark.parametrize("settings", [{"clusters": 2, "batching": "random"}, {"batching": "grown", "task": "link"}])
def test_a_way_of_batching_that_does_not_apply_is_warned_of(db, small, settings):
    with pytest.warns(UserWarning, match=f"{next(iter(settings))} has no effect"):
        gnn.train(db, **small | {"epochs": 1, "batch_size": 500}, **settings)


def test_predict_samples_where_a_hub_is_too_large(db, small, monkeypatch):
    model = gnn.train(db, model="gcn", **small).model
    gnn.predict(db, model, table="whole")
    monkeypatch.setattr("gnn.prediction._HUB_BYTES", 0)
    with db.write() as tx:
        tx.add_edges("graph", [[298] * 100, [299] * 100])
    with pytest.warns(UserWarning, match="100 neighbours do not fit"):
        gnn.predict(db, model)
    assert db["predictions"][:299].tolist() == db["whole"][:299].tolist()


def test_link_prediction_uses_the_stores_split(db):
    rng = np.random.default_rng(0)
    pairs = np.divmod(rng.choice(60 * 60, 900, replace=False), 60)
    part = rng.integers(3, size=900)
    with db.write() as tx:
        tx.put("x", rng.random((60, 4), np.float32))
        tx.put_graph("graph", np.stack(pairs), 60)
        for number, split in enumerate(("train", "val", "test")):
            tx.put(f"graph/{split}_mask", part == number)
    task = LinkTask(db, gnn.Config(task="link"))

    def edges(last, first=0):
        return {(s, d) for s, d, p in zip(*pairs, part, strict=True) if first <= p <= last and s != d}

    for number, (split, seen) in enumerate({"train": 0, "val": 0, "test": 1}.items()):
        assert set(zip(*task.graphs[split].edges(np.arange(60)), strict=True)) == edges(seen)
        examples = task.examples(split, 50, rng)
        assert set(map(tuple, examples.seeds[examples.target[:, 1::-1]])) <= edges(number, number)


def test_a_held_out_edges_reverse_is_hidden_though_the_store_trains_on_it(db, data):
    forward = data["graph"][0] < data["graph"][1]
    with db.write() as tx:
        tx.put("graph/train_mask", forward)
        tx.put("graph/val_mask", ~forward)
    examples = LinkTask(db, gnn.Config(task="link")).examples("val", 50, np.random.default_rng(0))
    asked = set(map(frozenset, examples.seeds[examples.target[:, :2]].tolist()))
    visible = set(map(frozenset, zip(*examples.graph.edges(np.arange(300)), strict=True)))
    assert visible == set(map(frozenset, data["graph"].T.tolist())) - asked


class Halved(gnn.MeanAggregator):
    """Its weights have the names and shapes of its parent's."""

    def forward(self, h, block):
        return super().forward(h, block) / 2


@pytest.mark.parametrize("parts", [{"aggregator": Halved}, {"sampler": gnn.FullSampler()}])
def test_a_checkpoint_is_not_used_without_the_parts_of_your_own(db, small, tmp_path, parts):
    path = tmp_path / "run.pt"
    gnn.train(db, model="graphsage", checkpoint=path, **parts, **small | {"epochs": 1})
    with pytest.raises(fdb.InvalidInputError, match="of your own that the saved run had"):
        gnn.train(db, checkpoint=path, resume=True, epochs=2)
    if "aggregator" in parts:
        with pytest.raises(fdb.InvalidInputError, match="another aggregator"):
            gnn.predict(db, path)
    assert len(gnn.train(db, checkpoint=path, resume=True, epochs=2, **parts).history) == 2


@pytest.mark.parametrize("model", ["gcn", "graphsage", "gat"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_predicting_layer_by_layer_names_a_feature_that_is_not_finite(db, data, small, model, value):
    network = gnn.train(db, model=model, skip=False, norm=False, **small | {"epochs": 1}).model
    data["x"][120, 5] = value
    with db.write() as tx:
        tx.put("x", data["x"])
    with pytest.raises(fdb.InvalidInputError, match="feature 5 of node 120"):
        gnn.predict(db, network)
    assert "predictions" not in db


def test_no_erased_node_is_drawn_as_a_negative(db):
    erased = [0, 1, 57, 299]
    with db.write() as tx:
        tx.erase_nodes(erased)
    task = LinkTask(db, gnn.Config(task="link"))
    examples = task.examples("val", 5000, np.random.default_rng(0))
    assert set(examples.seeds[examples.target[:, 2:]].flat) == set(range(300)) - set(erased)


def test_predictions_count_as_a_copy_of_the_nodes(db, small):
    gnn.predict(db, gnn.train(db, model="graphsage", **small).model)
    with pytest.raises(fdb.InvalidInputError, match="'predictions'"), db.write() as tx:
        tx.erase_nodes([3])
