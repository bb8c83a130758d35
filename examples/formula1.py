"""Predict which Formula 1 drivers will fail to finish a race in the next 30 days, from nine related tables.

The input is a folder of the Ergast database's CSV files. The task and its protocol are those of RelBench's driver-dnf
(Robinson et al. 2024): train before 2005, validate until 2010, and test after that with all later rows hidden. It needs
pandas and pytorch-frame.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor, nn
from torch_frame import stype
from torch_frame.nn import EmbeddingEncoder, LinearEncoder, StypeWiseFeatureEncoder
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, PositionalEncoding, SAGEConv

import featuredb as fdb
from featuredb.adapters.frame import Frames
from featuredb.adapters.pyg import NeighborLoader
from featuredb.ingest import Nodes, Task, export_data, import_data

VALIDATION = pd.Timestamp("2005-01-01")
TEST = pd.Timestamp("2010-01-01")
HORIZON = pd.Timedelta(days=30)
MOST_DATES = 40  # of validation, and of test
FINISHED = 1  # a result's statusId
HIDDEN = 64
COLUMN_WIDTH = 16
FANOUT = [32, 32]
DAY_SECONDS = 86_400

KEYS = {"circuitId": "circuits", "constructorId": "constructors", "driverId": "drivers", "raceId": "races"}
COLUMNS = {  # each table's numbers, and its categories
    "circuits": ("lat lng alt", "country"),
    "constructors": ("", "nationality"),
    "drivers": ("dob", "nationality"),
    "races": ("year round", "name"),
    "results": ("number grid position positionOrder points laps milliseconds fastestLap rank", "statusId"),
    "driver_standings": ("points position wins", ""),
    "constructor_results": ("points", ""),
    "constructor_standings": ("points position wins", ""),
    "qualifying": ("number position", ""),
}


def read_tables(folder: Path) -> dict[str, pd.DataFrame]:
    """Only races have dates, so every row of a race takes its start. Qualifying is on the day before."""
    tables = {name: pd.read_csv(next(folder.glob(f"{name}.csv*")), na_values=r"\N") for name in COLUMNS}
    races = tables["races"]
    starts = pd.to_datetime(races["date"] + " " + races["time"].fillna("00:00:00")).set_axis(races["raceId"])
    for name, table in tables.items():
        if "raceId" in table:
            table["date"] = table["raceId"].map(starts) - pd.Timedelta(days=int(name == "qualifying"))
    tables["drivers"]["dob"] = pd.to_datetime(tables["drivers"]["dob"])
    tables["results"]["dnf"] = tables["results"]["statusId"] != FINISHED
    return tables


def make_labels(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each date, and each driver who races within the horizon of it."""
    dates = {
        "train": pd.date_range(VALIDATION - HORIZON, results["date"].min(), freq=-HORIZON),
        "val": pd.date_range(VALIDATION, periods=MOST_DATES, freq=HORIZON),
        "test": pd.date_range(TEST, periods=MOST_DATES, freq=HORIZON),
    }
    parts = []
    for split in dates:
        for date in dates[split]:
            coming = results[(results["date"] > date) & (results["date"] <= date + HORIZON)]
            parts.append(coming.groupby("driverId", as_index=False)["dnf"].max().assign(date=date, split=split))
    return pd.concat(parts, ignore_index=True)


def described(name: str, table: pd.DataFrame) -> Nodes:
    numbers, categories = COLUMNS[name]
    return Nodes(
        table,
        type=name,
        id=table.columns[0],
        time="date" if "date" in table else None,
        features=numbers.split(),
        categorical=categories.split() or None,
        links={key: KEYS[key] for key in table.columns[1:] if key in KEYS} or None,
    )


class Model(nn.Module):
    """Each row is encoded with its age at the seed's time, and two layers of GraphSAGE join the rows."""

    def __init__(self, frames: Frames) -> None:
        super().__init__()
        self.columns = nn.ModuleDict()
        self.rows = nn.ModuleDict()
        for name, store in frames.data.node_items():
            kinds = {stype.numerical: LinearEncoder(), stype.categorical: EmbeddingEncoder()}
            encoders = {kind: kinds[kind] for kind in store.tf.col_names_dict}
            self.columns[name] = StypeWiseFeatureEncoder(
                COLUMN_WIDTH, frames.col_stats_dict[name], store.tf.col_names_dict, encoders
            )
            self.rows[name] = nn.Sequential(nn.Flatten(), nn.LazyLinear(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN))
        self.age = nn.Sequential(PositionalEncoding(HIDDEN), nn.Linear(HIDDEN, HIDDEN))
        self.convs = nn.ModuleList(
            HeteroConv({kind: SAGEConv(HIDDEN, HIDDEN) for kind in frames.data.edge_types}) for _ in FANOUT
        )
        self.norm = nn.LayerNorm(HIDDEN, elementwise_affine=False)
        self.head = nn.Linear(HIDDEN, 1)

    def forward(self, batch: HeteroData) -> Tensor:
        seeds = batch["drivers"]
        states = {}
        for name, store in batch.node_items():
            states[name] = self.rows[name](self.columns[name](store.tf)[0])
            if "time" in store:
                states[name] = states[name] + self.age((seeds.seed_time[store.batch] - store.time) / DAY_SECONDS)
        for conv in self.convs:
            states = {name: self.norm(state).relu() for name, state in conv(states, batch.edge_index_dict).items()}
        return self.head(states["drivers"][: seeds.batch_size]).flatten()


@torch.no_grad()
def predict(model: Model, loader: NeighborLoader) -> np.ndarray:
    """In the order of the split's rows."""
    return torch.cat([model.eval()(batch).sigmoid() for batch in loader]).numpy()


def auroc(scores: Any, labels: Any) -> float:
    hits = np.asarray(scores)[labels == 1]
    misses = np.asarray(scores)[labels == 0]
    return float(mannwhitneyu(hits, misses).statistic / len(hits) / len(misses))


def train(db: fdb.Database, epochs: int, until: pd.Timestamp | None) -> np.ndarray:
    """The test split's scores, from the epoch that validates best."""
    frames = Frames(db, until=VALIDATION)
    options: dict[str, Any] = {"until": until, "temporal_strategy": "last", "batch_size": 512, "transform": frames}
    loaders = {
        split: NeighborLoader(db, FANOUT, task=("driver-dnf", split), shuffle=split == "train", **options)
        for split in ("train", "val", "test")
    }
    model = Model(frames)
    model(loaders["train"]([0]))  # gives the lazy layers their sizes
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    best_score = 0.0
    best_model = model
    for epoch in range(epochs):
        for batch in loaders["train"]:
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model.train()(batch), batch["drivers"].y.float()).backward()
            optimizer.step()
        score = auroc(predict(model, loaders["val"]), db["tasks/driver-dnf/val/y"][:])
        print(f"epoch {epoch}: validation AUROC {score:.3f}")
        if score > best_score:
            best_score = score
            best_model = copy.deepcopy(model)
    return predict(best_model, loaders["test"])


def past_rates(results: pd.DataFrame, seeds: pd.DataFrame, until: pd.Timestamp | None) -> list[float]:
    """The baseline: how often the driver has failed to finish so far, or else how often anyone has."""
    rates = []
    for driver, date in zip(seeds["id"], seeds["time"], strict=True):
        known = results[results["date"] <= min(date, until or date)]
        past = known["dnf"][known["driverId"] == driver]
        rates.append((past if len(past) else known["dnf"]).mean())
    return rates


def main(args: argparse.Namespace, db: fdb.Database) -> None:
    torch.manual_seed(args.seed)
    tables = read_tables(args.folder)
    labels = make_labels(tables["results"])
    task = Task(labels, name="driver-dnf", type="drivers", id="driverId", time="date", label="dnf", split="split")
    import_data([*(described(name, table) for name, table in tables.items()), task], db)
    until = None if args.all_rows else TEST
    scores = train(db, args.epochs, until)
    with db.write() as tx:
        tx.put("score", scores, of="tasks/driver-dnf/test")
    export_data(db, args.out, "tasks/driver-dnf/test", replace=True)
    tested = pd.read_parquet(args.out)
    baseline = auroc(past_rates(tables["results"], tested, until), tested["y"])
    print(f"test AUROC {auroc(tested['score'], tested['y']):.3f}, past rate {baseline:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of Ergast's CSV files")
    parser.add_argument("--out", default="driver-dnf.parquet", help="for the test split's predictions")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all-rows", action="store_true", help="let each test seed see all rows up to its own time")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), fdb.open(f"{folder}/f1.fdb", "a"))
