"""An epoch that one number of ranks begins, and others go on with."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, RandomSampler

import featuredb as fdb
from featuredb.adapters.pyg import LinkNeighborLoader, NeighborLoader, PlanLoader, record_plan
from featuredb.adapters.torch import PlanDataset
from featuredb.loader.ranks import Leg, ShareOfRest
from featuredb.plan.order import RankShare

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

UNEVEN = ("pad", "drop", "keep")
BATCHES = 13


def shares_of(left, world_size, uneven, workers=1):
    """Each rank's (batch, is_padding) in the order that it gets them, by lists."""
    shared = left[: len(left) - len(left) % world_size] if uneven == "drop" else left
    shares = [[(shared[at], False) for at in part] for part in np.array_split(range(len(shared)), world_size)]
    for rank, share in enumerate(shares):
        if uneven == "pad" and len(share) < len(shares[0]):
            share.append((left[rank % len(left)], True))
        turns = itertools.zip_longest(*np.array_split(range(len(share)), workers))
        share[:] = [share[at] for turn in turns for at in turn if at is not None]
    return shares


def test_what_legs_leave_is_what_lists_say():
    one_leg = list(itertools.product((1, 2, 3), UNEVEN, (1, 2), range(4)))
    for count, legs in itertools.product((0, 1, 5, 8), itertools.product(one_leg, repeat=2)):
        left = list(range(count))
        for world_size, uneven, workers, steps in legs:
            taken = {pair for share in shares_of(left, world_size, uneven, workers) for pair in share[:steps]}
            left = [batch for batch in left if (batch, False) not in taken]
        rest = ShareOfRest(RankShare(count, 0, 1, "keep"), [Leg.checked(*leg) for leg in legs])
        assert [batch for batch, _ in rest.numbers(0)] == left


def test_a_huge_epoch_is_never_listed():
    rest = ShareOfRest(RankShare(10**15, 1, 2, "pad"), [Leg(1000, "pad", 1, (10**9,))])
    assert rest.length == (10**15 - 10**12) // 2 and next(rest.numbers(0)) == (500 * 10**12 + 10**9, False)


@pytest.fixture(scope="module")
def makers(tmp_path_factory):
    """For each kind of loader, what makes one from a rank's options."""
    rng = np.random.default_rng(0)
    db = fdb.open(tmp_path_factory.mktemp("elastic") / "g.fdb", "a")
    with db.write() as tx:
        tx.put("x", rng.random((38, 4), np.float32))
        tx.put_graph("graph", rng.integers(38, size=(2, 190)), 38)
    plan = record_plan(db, "p", NeighborLoader(db, [2], batch_size=3, seed=0), window=2, bandwidth=1e9, iops=5e4)
    links = {"batch_size": 15, "neg_sampling": "binary", "shuffle": True}
    return {
        "nodes": lambda **share: NeighborLoader(db, [2], batch_size=3, shuffle=True, seed=4, **share),
        "on disk": lambda **share: NeighborLoader(db, [2], batch_size=3, seed=4, io="pread", memory="10%", **share),
        "sampler": lambda **share: NeighborLoader(
            db, [2], batch_size=3, sampler=RandomSampler(range(38)), seed=4, **share
        ),
        "links": lambda **share: LinkNeighborLoader(db, [2], seed=4, **links, **share),
        "plan": lambda **share: PlanLoader(plan, shuffle=True, **share),
        "dataset": lambda **share: PlanDataset(plan, shuffle=True, **share),
    }


def contents(batch):
    """All that it sampled, and whether it is padding."""
    sampled = batch.ids["x"].tolist() if hasattr(batch, "ids") else [batch.input_id.tolist(), batch.n_id.tolist()]
    return repr(sampled), getattr(batch, "is_padding", False)


divisions = st.tuples(st.integers(1, 4), st.sampled_from(UNEVEN))


@pytest.mark.parametrize("kind", ["nodes", "on disk", "sampler", "links", "plan", "dataset"])
@settings(max_examples=15)
@given(st.lists(st.tuples(divisions, st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=4), divisions)
def test_each_remaining_batch_comes_once(makers, kind, stops, last):
    alone = makers[kind]()
    alone.set_epoch(2)
    left, following = ([contents(batch)[0] for batch in alone] for _ in range(2))
    assert len(set(left)) == BATCHES
    alone.set_epoch(2)
    state = alone.state_dict()
    earlier = None
    for (world_size, uneven), steps, saver in [*stops, (last, BATCHES, 0)]:
        loaders = [makers[kind](rank=rank, world_size=world_size, uneven=uneven) for rank in range(world_size)]
        division = world_size, uneven if world_size > 1 else ""
        if division != earlier:
            shares = shares_of(left, world_size, uneven)
            earlier = division
        if steps < BATCHES:
            steps = min(steps, max(len(shares[0]) - 1, 0))  # the epoch goes on
        for loader, share in zip(loaders, shares, strict=True):
            loader.load_state_dict(json.loads(json.dumps(state)))
            loader.set_epoch(2)
            assert loader.remaining == len(share)
            assert [contents(batch) for batch in itertools.islice(loader, steps)] == share[:steps]
            left = [batch for batch in left if (batch, False) not in share[:steps]]
            del share[:steps]
        state = loaders[saver % world_size].state_dict()
    assert len(left) < (world_size if uneven == "drop" else 1)
    assert [[contents(batch) for batch in loader] for loader in loaders] == shares_of(following, world_size, uneven)


@pytest.mark.parametrize("uneven", UNEVEN)
def test_workers_go_on_with_what_other_ranks_workers_left(makers, uneven):
    left = [contents(batch)[0] for batch in makers["dataset"]()]
    state = makers["dataset"]().state_dict()
    for world_size, workers, steps in [(2, 2, 2), (1, 3, 2), (3, 0, 1), (1, 2, BATCHES)]:
        for rank, share in enumerate(shares_of(left, world_size, uneven, workers or 1)):
            dataset = makers["dataset"](rank=rank, world_size=world_size, uneven=uneven)
            dataset.load_state_dict(state)
            batches = list(itertools.islice(DataLoader(dataset, None, num_workers=workers), steps))
            assert list(map(contents, batches)) == share[:steps]
            left = [batch for batch in left if (batch, False) not in share[:steps]]
        state = dataset.state_dict(after=batches[-1])
    assert not left and state["is_finished"] and len(list(dataset)) == BATCHES


def test_ranks_that_did_not_step_together_give_all_their_positions(makers):
    loaders = [makers["nodes"](rank=rank, world_size=2) for rank in (0, 1)]
    taken = [
        contents(batch) for loader, n in zip(loaders, (1, 4), strict=True) for batch in itertools.islice(loader, n)
    ]
    state = loaders[0].state_dict() | {"position": [1, 4]}
    alone = makers["nodes"]()
    alone.load_state_dict(state)
    assert sorted([*taken, *map(contents, alone)]) == sorted(map(contents, makers["nodes"]()))
    loaders[1].load_state_dict(state)
    assert loaders[1].remaining == 3
    with pytest.raises(fdb.InvalidInputError, match="3 numbers, for world_size=2"):
        alone.load_state_dict(state | {"position": [1, 2, 3]})


def test_a_trainer_that_counts_by_len_is_warned(makers):
    first = makers["nodes"]()
    list(itertools.islice(first, 5))
    loader = makers["nodes"](rank=0, world_size=2)
    loader.load_state_dict(first.state_dict())
    list(itertools.islice(loader, len(loader) - 5))
    with pytest.warns(UserWarning, match="epoch 0.* 2 of its batches"):
        loader.set_epoch(1)


def test_ranks_take_the_seed_that_one_process_drew(homogeneous):
    first = NeighborLoader(homogeneous[0], [2], range(9), shuffle=True)
    seeds = [int(batch.n_id[0]) for batch in itertools.islice(first, 3)]
    for rank in (0, 1):
        loader = NeighborLoader(homogeneous[0], [2], range(9), shuffle=True, rank=rank, world_size=2)
        loader.load_state_dict(first.state_dict())
        seeds += [int(batch.n_id[0]) for batch in loader]
    assert sorted(seeds) == list(range(9))


def test_other_ranks_are_no_excuse_for_other_batches(homogeneous):
    def loader(seeds=range(9), **options):
        return NeighborLoader(homogeneous[0], [2], seeds, seed=0, **options)

    ranks = {"rank": 0, "world_size": 2}
    first = loader()
    next(iter(first))
    second = loader(**ranks)
    second.load_state_dict(first.state_dict())
    for state in (first.state_dict(), second.state_dict()):
        for other, cause in [(loader(range(1, 10), **ranks), "seeds"), (loader(batch_size=2, **ranks), "batch")]:
            with pytest.raises(fdb.InvalidInputError, match=f"saved with {cause}"):
                other.load_state_dict(state)
    sampler = RandomSampler(range(9), generator=torch.Generator())
    first = loader(sampler=sampler)
    next(iter(first))
    with pytest.raises(fdb.InvalidInputError, match="uses_samplers_generator=True"):
        loader(sampler=sampler, **ranks).load_state_dict(first.state_dict())


def test_running_workers_hear_of_what_other_ranks_left(makers):
    first = makers["dataset"](rank=0, world_size=2)
    next(iter(first))
    dataset = makers["dataset"]()
    running = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    order = [batch.index for batch in running]
    dataset.load_state_dict(first.state_dict())
    assert [batch.index for batch in running] == order[1:7] + order[8:]
    assert len(list(running)) == BATCHES


def test_a_workers_own_state_is_not_guessed_from(makers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader", reason="needs `pip install torchdata`")
    first = makers["dataset"](rank=0, world_size=2)
    saved = stateful.StatefulDataLoader(first, None, num_workers=1)
    other = stateful.StatefulDataLoader(makers["dataset"](), None, num_workers=1)
    next(iter(saved))
    other.load_state_dict(saved.state_dict())
    with pytest.raises(fdb.InvalidInputError, match="after=batch"):
        list(other)
