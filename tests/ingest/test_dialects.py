"""A typed graph with awkward ids, nulls and times, as four writers save it: the same store, or a question whose
answer gives that store."""

import csv
import datetime as dt
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb.ingest import Edges, IdMap, Nodes, export_data

WORDS = [
    "#baking",
    "%C3%85",
    "#",
    "NA",
    "NULL",
    "None",
    "a,b",
    "a;b",
    "a|b",
    'the "boss"',
    "zoë",
    "漢字",
    "o'hara",
    "x y",
]
IDS = {
    "words": st.sampled_from(WORDS) | st.text("abc", min_size=1, max_size=3),
    "gaps": st.integers(0, 500),
    "large": st.integers(2**53, 2**63 - 1),
    "padded": st.integers(0, 99).map("{:04}".format),
    "uuids": st.integers(0, 2**32).map(lambda n: str(uuid.UUID(int=n * 0x9E3779B97F4A7C15F39CC061))),
}
TIMES = st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(9999, 1, 1)) | st.just(dt.datetime(2024, 2, 29))
ANSWERS = {"null_words=False": {"null_words": False}, "comments=False": {"comments": False}}
BUYS = ("user", "buys", "item")


@dataclass
class Shop:
    users: pa.Table
    buys: pa.Table


@st.composite
def shops(draw):
    users, items = (
        draw(st.lists(IDS[draw(st.sampled_from(list(IDS)))], min_size=2, max_size=6, unique=True)) for _ in range(2)
    )
    count = draw(st.integers(1, 8))

    def column(values, size):
        return draw(st.lists(values, min_size=size, max_size=size))

    nodes = {
        "user_id": users,
        "age": column(st.integers(0, 99) | st.integers(2**24, 2**40), len(users)),
        "bio": pa.array(column(st.sampled_from([None, "two\nlines", "red, green", "# no"]), len(users)), pa.string()),
        "label": ["plum", *column(st.sampled_from([None, "pear", "plum"]), len(users) - 1)],
    }
    edges = {
        "user_id": column(st.sampled_from(users), count),
        "item_id": column(st.sampled_from(items), count),
        "time": pa.array(column(TIMES, count), pa.timestamp("us")),
        "weight": column(st.integers(1, 4000).map(lambda n: n / 16), count),
    }
    return Shop(pa.table(nodes), pa.table(edges))


def by_pandas(**options):
    return lambda table, path: table.to_pandas().to_csv(path, **options)


def by_csv_module(**options):
    def write(table, path):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, **options).writerows([table.column_names, *(row.values() for row in table.to_pylist())])

    return write


def by_duckdb(options):
    def write(table, path):
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.register("given", table)
            connection.execute(f"COPY given TO '{path}' ({options})")

    return write


WRITERS = {
    "pandas": by_pandas(index=False),
    "pandas, with its index": by_pandas(),
    "pandas, German": by_pandas(index=False, sep=";", decimal=",", encoding="utf-8-sig"),
    "pandas, UTF-16": by_pandas(index=False, sep="\t", encoding="utf-16", na_rep="\\N"),
    "pandas, Parquet": lambda table, path: table.to_pandas().set_index("user_id").to_parquet(path),
    "pyarrow": pyarrow.csv.write_csv,
    "pyarrow, INT96": lambda table, path: pq.write_table(table, path, flavor="spark", store_schema=False),
    "csv": by_csv_module(),
    "csv, tabs": by_csv_module(dialect="excel-tab"),
    "csv, all quoted": by_csv_module(dialect="unix"),
    "DuckDB": by_duckdb("FORMAT csv"),
    "DuckDB, pipes": by_duckdb("FORMAT csv, DELIMITER '|', NULLSTR '\\N'"),
    "DuckDB, Parquet": by_duckdb("FORMAT parquet"),
}


def answering(load, source):
    options = {}
    while True:
        try:
            return load(source, **options)
        except fdb.InvalidInputError as error:
            answers = [answer for words, answer in ANSWERS.items() if words in str(error)]
            if not answers or answers[0].keys() <= options.keys():
                raise
            options |= answers[0]


def check(store, shop):
    users = shop.users.to_pydict()
    buys = shop.buys.to_pydict()
    ids = IdMap(fdb.open(store.path), "user")
    rows = ids.to_rows(users["user_id"])
    classes = [*store.texts("user/class_name"), None]
    assert len(ids) == len(rows)
    assert store["user/x"][rows].ravel().tolist() == users["age"]
    assert [classes[y] for y in store["user/y"][rows]] == users["label"]
    assert store.edges("user/buys/item") == list(zip(buys["user_id"], buys["item_id"], strict=True))
    assert store["user/buys/item/time"].astype("M8[us]").tolist() == buys["time"]
    assert store["user/buys/item/weight"].tolist() == buys["weight"]


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=10, phases=[Phase.generate])  # shrinking would take minutes
@given(shop=shops())
def test_every_writer_gives_the_same_store(load, writer, shop):
    with tempfile.TemporaryDirectory() as folder:
        users = Path(folder, "users")
        buys = Path(folder, "buys")
        WRITERS[writer](shop.users, users)
        WRITERS[writer](shop.buys, buys)
        store = answering(load, [Nodes(users, type="user"), Edges(buys, type=BUYS)])
    check(store, shop)
    assert store.rows == (len(shop.users) + len(shop.buys),) * 2


@settings(max_examples=10, phases=[Phase.generate])  # shrinking would take minutes
@given(shop=shops())
def test_exports_come_back(load, shop):
    store = answering(load, [Nodes(shop.users, type="user"), Edges(shop.buys, type=BUYS)])
    with tempfile.TemporaryDirectory() as folder:
        export_data(store.path, Path(folder, "all"))
        load(Path(folder, "all")).holds(store)
        (users,) = export_data(store.path, Path(folder, "users.parquet"), ["user/x", "user/y"])
        (buys,) = export_data(store.path, Path(folder, "buys.parquet"), ["user/buys/item"])
        again = load(buys, load(users).path)
    again.holds(store)
    assert np.array_equal(again["user/buys/item"], store["user/buys/item"])
