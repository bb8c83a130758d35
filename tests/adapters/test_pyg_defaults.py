"""The loaders' defaults leak nothing, lose no seed, and hold no more than they are given."""

import collections
import gc
import os
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
from cases import run_python
from torch.utils.data import DistributedSampler, WeightedRandomSampler

import featuredb as fdb
from featuredb.adapters.pyg import LinkNeighborLoader, NeighborLoader, PlanLoader, record_plan

RATES = ("user", "rates", "item")
RATED = ("item", "rev_rates", "user")


def put(db, edges, count, **tables):
    with db.write() as tx:
        tx.put_graph("graph", edges, count)
        for name, rows in tables.items():
            tx.put(name.replace("__", "/"), rows)


def seeds_of(batches):
    return [seed for batch in batches for seed in batch.n_id[: batch.batch_size].tolist()]


@pytest.mark.parametrize("io", ["auto", "pread"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_timed_target_sees_exactly_its_past(db, rng, is_indexed, io):
    edges = rng.integers(6, size=(2, 150))
    times = rng.integers(12, size=150)
    put(db, edges, 6, graph__time=times)
    with db.write() as tx:
        tx.index_graph(time="graph/time" if is_indexed else None)
    for at, batch in enumerate(LinkNeighborLoader(db, [-1], edge_label_time="time", time_attr="time", io=io)):
        is_pair = (np.sort(edges, 0) == np.sort(edges[:, at : at + 1], 0)).all(0)
        allowed = np.isin(edges[1], edges[:, at]) & (times <= times[at] - is_pair)
        assert set(batch.e_id.tolist()) == set(np.flatnonzero(allowed))


@pytest.mark.parametrize("io", ["auto", "pread"])
def test_messages_and_targets_follow_the_split(db, rng, io):
    edges = rng.integers(30, size=(2, 400))
    part = rng.integers(3, size=400)
    put(db, edges, 30, **{f"graph__{name}_mask": part == at for at, name in enumerate(("train", "val", "test"))})
    for given, parts in [
        (None, [0]),
        ("all", [0, 1, 2]),
        (("train", "val"), [0, 1]),
        ("test_mask", [2]),
        (part == 1, [1]),
    ]:
        (batch,) = NeighborLoader(db, [-1], batch_size=30, message_edges=given, io=io)
        assert sorted(batch.e_id.tolist()) == np.flatnonzero(np.isin(part, parts)).tolist()
    for given, wanted in [(None, 0), ("val", 1), ("test_mask", 2)]:
        (batch,) = LinkNeighborLoader(db, [3, 3], given, batch_size=400, io=io)
        assert np.array_equal(batch.n_id[batch.edge_label_index], edges[:, part == wanted])
        assert not part[batch.e_id].any()
    with pytest.raises(fdb.InvalidInputError, match="each of 'graph''s 400 edge ids"):
        NeighborLoader(db, [1], message_edges=np.ones(3, bool))


def test_the_twin_of_a_split_relation_needs_a_mask_too(db, rng):
    edges = rng.integers(9, size=(2, 50))
    is_train = np.arange(50) < 30
    with db.write() as tx:
        tx.put_graph("/".join(RATES), edges, (9, 9))
        tx.put_graph("/".join(RATED), edges[::-1], (9, 9))
        tx.put("/".join(RATES) + "/train_mask", is_train)
    with pytest.raises(fdb.InvalidInputError, match="'item/rev_rates/user' holds held-out edges"):
        NeighborLoader(db, [-1], "user")
    (batch,) = NeighborLoader(db, [-1, -1], "user", batch_size=9, message_edges={RATED: is_train})
    assert sorted(batch[RATES].e_id.tolist()) == sorted(batch[RATED].e_id.tolist()) == list(range(30))


@pytest.mark.parametrize("listed", [4, 1 << 16])
def test_negatives_are_uniform_over_the_nodes_that_exist(db, monkeypatch, listed):
    monkeypatch.setattr("featuredb.loader.negatives._EARLIEST_NODES", listed)
    put(db, [[0], [1]], 1000, time=np.arange(1000))
    options = {"time_attr": "time", "neg_sampling": {"mode": "triplet", "amount": 3000}, "seed": 0}
    (batch,) = LinkNeighborLoader(db, [0], [[0, 0], [1, 1]], edge_label_time=[2, 9], batch_size=2, **options)
    for negatives, count in zip(batch.n_id[batch.dst_neg_index], (3, 10), strict=True):
        assert negatives.bincount().numpy() == pytest.approx([3000 / count] * count, rel=0.25)
    with pytest.raises(fdb.InvalidInputError, match="no node exists yet"):
        list(LinkNeighborLoader(db, [0], [[0], [1]], edge_label_time=[-1], **options))


def test_ranks_must_say_how_many_they_are(homogeneous, monkeypatch):
    db, _ = homogeneous
    early = NeighborLoader(db, [1])
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    for attempt in (lambda: NeighborLoader(db, [1]), lambda: next(iter(early))):
        with pytest.raises(fdb.InvalidInputError, match=r"world_size=4.*world_size=1"):
            attempt()
    assert seeds_of(NeighborLoader(db, [1], batch_size=10, world_size=4)) == list(range(150, 200))
    assert seeds_of(NeighborLoader(db, [1], batch_size=10, world_size=1)) == list(range(200))


def test_only_a_shuffled_pass_pads_and_then_it_says_so(homogeneous, quick):
    db, _ = homogeneous
    plan = record_plan(db, "val", NeighborLoader(db, [2], range(30), batch_size=10), **quick)
    for make in (lambda **o: PlanLoader(plan, **o), lambda **o: NeighborLoader(db, [2], range(30), batch_size=10, **o)):
        for shuffle in (False, True):
            batches = [batch for rank in (0, 1) for batch in make(shuffle=shuffle, rank=rank, world_size=2)]
            assert len(batches) == 3 + shuffle
            assert sorted(seeds_of(batch for batch in batches if not batch.is_padding)) == list(range(30))


def test_ranks_share_a_weighted_sampler(homogeneous):
    def seeds(**options):
        sampler = WeightedRandomSampler(torch.arange(200) % 2, 70, replacement=False)
        loader = NeighborLoader(homogeneous[0], [1], sampler=sampler, batch_size=10, seed=3, **options)
        return [seeds_of(batch for batch in loader if not getattr(batch, "is_padding", False)) for _ in range(2)]

    whole = seeds()
    shares = [seeds(rank=rank, world_size=3) for rank in range(3)]
    assert [[seed for share in shares for seed in share[epoch]] for epoch in (0, 1)] == whole
    assert whole[0] != whole[1] and len(set(whole[0])) == 70 and all(seed % 2 for seed in whole[0])
    with pytest.raises(fdb.InvalidInputError, match="world_size=1"):
        NeighborLoader(homogeneous[0], [1], sampler=DistributedSampler(range(200), 2, 0), rank=0, world_size=2)


@pytest.mark.parametrize(("host", "ranks"), [("0", 4), ("1", 4), ("2", 2)])
def test_slurm_says_how_many_ranks_share_the_host(monkeypatch, host, ranks):
    alone = fdb.stream.options.default_memory()
    for name, value in {"STEP_TASKS_PER_NODE": "4(x2),2", "STEP_NUM_TASKS": "10", "NODEID": host}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert fdb.stream.options.default_memory() == alone // ranks


@pytest.mark.parametrize("changed", ["seeds", "graph", None])
def test_a_position_is_refused_once_the_seeds_or_the_graph_change(db, rng, changed):
    put(db, rng.integers(20, size=(2, 60)), 20, train_idx=np.arange(17))
    loader = NeighborLoader(db, [2], "train_idx", batch_size=4)
    next(iter(loader))
    with db.write() as tx:
        tx.update("train_idx", [16], [19 if changed == "seeds" else 16])
        if changed == "graph":
            tx.add_edges("graph", [[1], [2]])
    db.compact()
    later = NeighborLoader(db, [2], "train_idx", batch_size=4)
    if changed:
        with pytest.raises(fdb.InvalidInputError, match=f"saved with {changed}="):
            later.load_state_dict(loader.state_dict())
    else:
        later.load_state_dict(loader.state_dict())
        assert seeds_of(later) == list(range(4, 17))


def test_many_edges_need_no_list_in_memory(db, rng, monkeypatch):
    for name, value in {"loader.order._LISTED_SEEDS": 9, "loader.order._BLOCK_SEEDS": 150}.items():
        monkeypatch.setattr(f"featuredb.{name}", value)
    monkeypatch.setattr("featuredb.sampling.edge_list._BUCKET_IDS", 100)
    monkeypatch.setattr("featuredb.loader.feed._SMALL_EDGE_LIST_BYTES", 0)
    edges = rng.integers(50, size=(2, 1000))
    put(db, edges, 50, graph__stars=np.arange(1000.0))
    loader = LinkNeighborLoader(db, [1], edge_label="stars", batch_size=64, shuffle=True, memory="16KiB")
    orders = []
    for batches in (list(loader), list(loader)):
        for batch in batches:
            assert np.array_equal(batch.n_id[batch.edge_label_index], edges[:, batch.input_id])
            assert torch.equal(batch.edge_label.long(), batch.input_id)
        orders.append(torch.cat([batch.input_id for batch in batches]).numpy())
        assert sorted(orders[-1]) == list(range(1000)) and abs(np.corrcoef(orders[-1], range(1000))[0, 1]) < 0.15
    assert (orders[0] != orders[1]).mean() > 0.9


@pytest.mark.parametrize("options", [{}, {"io": "pread", "memory": "50%"}])
@pytest.mark.parametrize("closes", [False, True])
def test_a_loader_lets_go_without_the_collector(homogeneous, options, closes):
    db, _ = homogeneous
    list(NeighborLoader(db, [2], batch_size=50, **options))
    gc.collect()
    gc.disable()
    try:
        loader = NeighborLoader(db, [2], batch_size=1, **options)
        next(iter(loader))
        if closes:
            loader.close()
        else:
            loader = None
        with db.write() as tx:
            tx.drop("x"), tx.drop("graph")
        assert db.gc() > 200 * 12 * 4 + 900 * 8
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        assert not [link for link in links if link.startswith(str(db.path / "data"))]
    finally:
        gc.enable()


def test_a_short_loader_reads_only_its_own_rows(db, rng):
    put(db, rng.integers(20_000, size=(2, 90_000)), 20_000, x=np.ones((20_000, 128), np.float32))
    loader = NeighborLoader(db, [3], range(8), batch_size=8, memory="30%")
    (batch,) = loader
    stats = loader.stats
    assert (stats.rows, stats.warmup_bytes, stats.bytes_written) == (batch.num_nodes, 0, 0)


@pytest.mark.parametrize("io", ["auto", "pread"])
def test_an_error_comes_after_the_batches_before_it(homogeneous, io):
    def failing_sampler():
        yield from range(70)
        raise KeyError("no more")

    seen = []
    with pytest.raises(KeyError, match="no more") as caught:
        seen.extend(NeighborLoader(homogeneous[0], [2], sampler=failing_sampler(), io=io))
    assert seeds_of(seen) == list(range(70))
    assert traceback.extract_tb(caught.tb)[-1].name == "failing_sampler"


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("rule", ["uniform", "weighted", "indexed", "last"])
def test_a_hub_draws_fairly_among_its_allowed_edges(db, monkeypatch, rule, replace):
    monkeypatch.setattr("featuredb.sampling.relation._CANDIDATES", 128)
    ids = np.arange(600)
    weights = 1.0 + 2 * (ids >= 300)
    put(db, [ids, np.full(600, 600)], 601, graph__weight=weights, graph__time=ids)
    with db.write() as tx:
        tx.remove_edges("graph", ids[ids % 5 > 0])
        tx.index_graph(weight="graph/weight" if rule == "indexed" else None)
    options = {"weight_attr": "weight"} if rule in ("weighted", "indexed") else {}
    if rule == "last":
        options = {"time_attr": "time", "input_time": 500, "temporal_strategy": "last"}
    options |= {"message_edges": ids % 2 == 0, "replace": replace, "disjoint": True, "seed": 0, "batch_size": 300}
    (batch,), (on_disk,) = (NeighborLoader(db, [4], [600] * 300, io=io, **options) for io in ("auto", "pread"))
    drawn = batch.e_id.view(300, 4)
    assert torch.equal(batch.e_id, on_disk.e_id) and (replace or all(len(set(row)) == 4 for row in drawn.tolist()))
    counts = collections.Counter(batch.e_id.tolist())
    assert sorted(counts) == ([470, 480, 490, 500] if rule == "last" else list(range(0, 600, 10)))
    if rule != "last":
        assert (drawn >= 300).float().mean() == pytest.approx(0.5 if rule == "uniform" else 0.745, abs=0.045)


INTERRUPTED = """
import os, signal, sys, threading
from featuredb.adapters.pyg import NeighborLoader

def make(io):
    return NeighborLoader(sys.argv[1], [3, 3], batch_size=2, shuffle=True, seed=0, memory="50%", io=io)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts by ignoring it
running = []
for io in ("auto", "pread"):
    loader, expected = make(io), make(io)
    expected.set_epoch(1)
    expected = [batch.e_id.tolist() for batch in expected]
    batches = iter(loader)
    next(batches)
    child = os.fork()
    if not child:
        os._exit([batch.e_id.tolist() for batch in loader] != expected)
    assert os.waitpid(child, 0)[1] == 0 and len(list(batches)) == 99
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            list(loader)
    except KeyboardInterrupt:
        loader.set_epoch(1)
    assert [batch.e_id.tolist() for batch in loader] == expected
    running.append(iter(loader))
    next(running[-1])
print("done")
"""


INTERRUPTED_AT_EACH_LINE = """
import itertools, sys, time
from featuredb.io import jobs
from featuredb.io.readers import Backend

for last in itertools.count():
    lines = itertools.count()
    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == jobs.__file__ and next(lines) == last:
            raise KeyboardInterrupt
        return trace
    sys.settrace(trace)
    try:
        jobs.Pipeline(Backend("mmap"), 4)
    except KeyboardInterrupt:
        pass
    sys.settrace(None)
    if next(lines) <= last:
        break
    deadline = time.monotonic() + 10
    while len(os.listdir("/proc/self/task")) > threads:
        assert time.monotonic() < deadline, last
print(last)
"""


def test_no_thread_outlives_a_pipeline_wherever_ctrl_c_comes():
    counted = "import os, featuredb; threads = len(os.listdir('/proc/self/task'))"
    assert int(run_python(counted + INTERRUPTED_AT_EACH_LINE)) > 10


def test_fork_ctrl_c_and_exit_in_mid_epoch(homogeneous):
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, homogeneous[0].path], capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stdout) == (0, "done\n") and "Traceback" not in done.stderr, done.stderr
