"""Dates and spans in every spelling, against arithmetic on Python's own dates."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featuredb as fdb

START = dt.datetime(2024, 2, 1)
HOUR = dt.timedelta(hours=1)
DATES = [
    lambda t: t,
    lambda t: t.isoformat(),
    lambda t: t.replace(tzinfo=dt.timezone.utc).astimezone(dt.timezone(-5 * HOUR)),
    lambda t: pd.Timestamp(t),
    lambda t: pd.Series([t]).astype("M8[ns]"),
    lambda t: pd.DatetimeIndex([t], tz="UTC").tz_convert("Asia/Tokyo"),
    lambda t: pa.array([t]),
    *(lambda t, unit=unit: np.datetime64(t, unit) for unit in ("h", "m", "s", "ms", "us", "ns")),
]
SPANS = [lambda s: s, pd.Timedelta, *(lambda s, u=u: np.timedelta64(s).astype(f"m8[{u}]") for u in ("h", "s", "ns"))]


def put_times(tx, name, hours, kind):
    dates = np.datetime64(START, "h") + hours
    if kind in ("h", "us", "ns"):
        return tx.put(name, dates.astype(f"M8[{kind}]"))
    unit, dtype = kind
    tx.put(name, dates.astype(f"M8[{unit}]").astype(np.int64).astype(dtype))
    return tx.declare(name, time=unit)


KINDS = st.sampled_from(["h", "us", "ns", ("s", "i8"), ("ms", "i8"), ("s", "f8")])


@settings(max_examples=60)
@given(KINDS, st.none() | KINDS, st.booleans(), st.integers(0, 30), st.none() | st.integers(0, 9))
def test_any_spelling_and_unit_gives_the_same_sample(db, of_edges, of_nodes, is_indexed, now, window):
    rng = np.random.default_rng(now)
    edge_hours = rng.integers(0, 30, 50)
    node_hours = rng.integers(-20, 20, 51)
    with db.write() as tx:
        for name in db.tables():
            tx.drop(name)
        tx.put_graph("graph", [np.arange(1, 51), np.zeros(50, int)])
        put_times(tx, "graph/time", edge_hours, of_edges)
        if of_nodes:
            put_times(tx, "time", node_hours, of_nodes)
        tx.index_graph(time="graph/time" if is_indexed else None)
    assert not is_indexed or db.info()["graphs"]["graph"]["index"]["current"]
    age = now - (np.maximum(edge_hours, node_hours[1:]) if of_nodes else edge_hours)
    expected = np.flatnonzero((age >= 0) & (age <= (99 if window is None else window))).tolist()
    graph = db.graph()
    for number, spell in enumerate(DATES):
        span = None if window is None else SPANS[number % len(SPANS)](window * HOUR)
        sample = graph.sample([0], [-1], time="graph/time", seed_time=spell(START + now * HOUR), time_window=span)
        assert sorted(sample.e_id) == expected


@pytest.fixture
def dated(db):
    with db.write() as tx:
        tx.put_graph("graph", [[1, 2], [0, 0]])
        tx.put("graph/time", [dt.date(2024, 1, 1), dt.date(2024, 3, 1)])
    return db


def seen(db, **options):
    return db.graph().sample([0], [-1], time="graph/time", **options).e_id.tolist()


def test_a_date_is_never_rounded_into_the_future(dated):
    march = np.datetime64("2024-03-01", "ns")
    assert [seen(dated, seed_time=march + shift) for shift in (-1, 0)] == [[0], [0, 1]]
    assert seen(dated, seed_time=np.datetime64(10**12, "D")) == [0, 1]
    assert seen(dated, seed_time=np.datetime64(-(10**12), "D")) == []
    assert seen(dated, seed_time=dated["graph/time"][0]) == [0]  # a plain number is in the column's unit


def test_dates_join_a_column_in_its_unit(dated):
    with dated.write() as tx:
        tx.append("graph/time", pd.to_datetime(["2024-05-01 02:00+02:00"]))
        tx.update("graph/time", [0], np.array(["2023"], "M8[Y]"))
    assert dated["graph/time"][:].astype("M8[us]").tolist() == [
        dt.datetime(2023, 1, 1),
        *pd.to_datetime(["2024-03", "2024-05"]),
    ]
    assert dated.schema.tables["graph/time"].unit == "us"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db, tx: tx.append("graph/time", [1735689600]), "plain numbers, but 'graph/time' holds dates"),
        (lambda db, tx: tx.update("graph/time", [0], [5]), "plain numbers, but 'graph/time' holds dates"),
        (lambda db, tx: tx.append("graph/time", np.array([1], "M8[ns]")), "cannot hold exactly"),
        (lambda db, tx: tx.append("graph/time", np.array(["NaT"], "M8[s]")), "NaT"),
        (lambda db, tx: tx.append("count", np.array([1], "M8[s]")), r"tx.declare\('count', time=\"s\"\)"),
        (lambda db, tx: tx.put("t", [np.array([1], "M8[s]"), np.array([1])]), "dates and chunks of plain numbers"),
        (lambda db, tx: tx.declare("graph/time", time="s"), "holds them in 'us'"),
        (lambda db, tx: seen(db, seed_time=np.datetime64("NaT")), "NaT"),
        (lambda db, tx: seen(db, seed_time="1700"), "all dates or all numbers"),
        (lambda db, tx: seen(db, seed_time=np.timedelta64(1, "D")), "spans of time"),
        (lambda db, tx: seen(db, seed_time=START, time_window=np.timedelta64(1, "M")), "weeks or a smaller unit"),
        (lambda db, tx: seen(db, seed_time=START, time_window=-HOUR), "at least 0"),
    ],
)
def test_what_has_no_one_meaning_is_refused(dated, call, message):
    with dated.write() as tx:
        tx.put("count", [1])
        with pytest.raises(fdb.InvalidInputError, match=message):
            call(dated, tx)


def test_dates_and_plain_numbers_never_meet_in_a_sample(dated):
    with dated.write() as tx:
        tx.put("time", [0, 0, 1_800_000_000])
    with pytest.raises(fdb.InvalidInputError, match="'graph/time' holds dates, but 'time' holds plain numbers"):
        seen(dated, seed_time=START)
    with dated.write() as tx:
        tx.declare("time", time="s")
    assert seen(dated, seed_time="2025-01-01") == [0]
    with pytest.raises(fdb.InvalidInputError, match="seed_time needs a unit"):
        seen(dated, seed_time=1_800_000_000)
    with dated.write() as tx:
        tx.drop("time")
        tx.put("graph/time", [1, 2])
    for options in ({"seed_time": START}, {"seed_time": 1, "time_window": HOUR}):
        with pytest.raises(fdb.InvalidInputError, match="'graph/time' holds plain numbers"):
            seen(dated, **options)


def test_nodes_are_not_left_unlimited_beside_what_looks_like_their_time(dated):
    with dated.write() as tx:
        tx.put("created_at", np.array(["2020", "2030", "2020"], "M8[Y]"))
    with pytest.raises(fdb.InvalidInputError, match="leave 'nodes' unlimited, though table 'created_at'"):
        seen(dated, seed_time="2025-01-01")
    for time, e_id in [(True, [1]), (False, [0, 1])]:
        with dated.write() as tx:
            tx.declare("created_at", time=time)
        assert seen(dated, seed_time="2025-01-01") == e_id
