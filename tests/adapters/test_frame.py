"""TensorFrames and their statistics, against PyTorch Frame's own from the same DataFrame."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_frame import stype
from torch_frame.data import Dataset, StatType
from torch_frame.nn import EmbeddingEncoder, LinearEmbeddingEncoder, LinearEncoder, StypeWiseFeatureEncoder

import featuredb as fdb
from featuredb.adapters.frame import Frames
from featuredb.adapters.pyg import NeighborLoader
from featuredb.ingest import History, Nodes, Task, import_data

DAYS = pd.date_range("2025-01-01", periods=40)
UNTIL = DAYS[29]


@pytest.fixture
def sales(db, rng):
    rows = pd.DataFrame({"user_id": rng.integers(0, 3, 40), "shop_id": 0, "price": rng.choice([1, 4, np.nan], 40)})
    rows["kind"] = [*rng.choice(np.array(["book", "toy", None]), 30), *["drone"] * 10]
    rows["ts"] = DAYS
    users = pd.DataFrame({"user_id": range(3), "bio": ["a", "bb", "ccc"], "motto": ["dddd", "", "e"]})
    text = {"bio": lambda texts: [[len(t), 1] for t in texts], "motto": lambda texts: [[len(t)] * 3 for t in texts]}
    ranks = pd.DataFrame({"user_id": [0, 0], "since": DAYS[[0, 35]], "rank": [1.0, 9.0]})
    labels = pd.DataFrame({"user_id": range(3), "date": DAYS[-1], "label": [0, 1, 0]})
    specs = [
        Nodes(users, type="user", id="user_id", text=text),
        Nodes(pd.DataFrame({"shop_id": [0]}), type="shop", id="shop_id"),
        Nodes(rows, type="sale", id=False, time="ts", categorical="kind", links={"user_id": "user", "shop_id": "shop"}),
        History(ranks, name="level", type="user", id="user_id", time="since"),
        Task(labels, name="churn", type="user", id="user_id"),
    ]
    import_data(specs, db)
    return rows


def test_frames_are_pytorch_frames_own(db, sales):
    known = Dataset(sales[sales["ts"] <= UNTIL], {"price": stype.numerical, "kind": stype.categorical}).materialize()
    frames = Frames(db, until=UNTIL)
    stats = frames.col_stats_dict["sale"]
    known_stats = known.col_stats
    for figure in (StatType.MEAN, StatType.STD, StatType.QUANTILES):
        assert stats["price"][figure] == pytest.approx(known_stats["price"][figure])
    names = stats["kind"][StatType.COUNT][0]
    their_names = known_stats["kind"][StatType.COUNT][0]
    assert sorted(zip(*stats["kind"][StatType.COUNT], strict=True)) == sorted(
        zip(*known_stats["kind"][StatType.COUNT], strict=True)
    )

    (batch,) = NeighborLoader(db, [-1, -1], task="churn", batch_size=3, transform=frames)
    found = batch["sale"].tf
    wanted = known.convert_to_tensor_frame(sales.iloc[batch["sale"].n_id])
    assert found.col_names_dict == wanted.col_names_dict == frames.data["sale"].tf.col_names_dict
    np.testing.assert_array_equal(found.feat_dict[stype.numerical], wanted.feat_dict[stype.numerical])
    assert [[*names, None][code] for code in found.feat_dict[stype.categorical][:, 0]] == [
        [*their_names, None][code] for code in wanted.feat_dict[stype.categorical][:, 0]
    ]
    assert batch["sale"].time.tolist() == [day.timestamp() for day in DAYS[batch["sale"].n_id.numpy()]]
    assert batch["user"].seed_time.tolist() == [DAYS[-1].timestamp()] * 3 and batch["user"].y.tolist() == [0, 1, 0]


def test_texts_histories_and_bare_types_pass_through_its_encoders(db, sales):
    frames = Frames(db, until=UNTIL)
    assert frames.col_stats_dict["user"]["level_rank"][StatType.MEAN] == 1
    (batch,) = NeighborLoader(db, [2, 2], task="churn", batch_size=3, transform=frames)
    np.testing.assert_array_equal(batch["user"].tf.feat_dict[stype.numerical][:, 0], [9, np.nan, np.nan])
    assert batch["user"].tf.feat_dict[stype.embedding][0, 1].tolist() == [4, 4, 4]
    kinds = {
        stype.numerical: LinearEncoder,
        stype.categorical: EmbeddingEncoder,
        stype.embedding: LinearEmbeddingEncoder,
    }
    for node_type, frame in batch.tf_dict.items():
        names = frames.data[node_type].tf.col_names_dict
        encoders = {kind: kinds[kind]() for kind in names}
        encoded, _ = StypeWiseFeatureEncoder(4, frames.col_stats_dict[node_type], names, encoders)(frame)
        assert encoded.shape == (batch[node_type].num_nodes, frame.num_cols, 4) and torch.isfinite(encoded).all()
    with pytest.raises(fdb.InvalidInputError, match="add that to attrs="):
        next(iter(NeighborLoader(db, [2], task="churn", attrs=["x"], transform=frames)))
