"""Numbers, times and ids come through unchanged, or a note says how."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

TIMES = pd.to_datetime(["2024-01-31 00:00", "2024-02-13 17:05", "1969-12-01 09:30"])


def microseconds(times):
    return times.to_numpy().astype("datetime64[us]").astype(np.int64)


def edges_with(save, name, cells):
    return {"edges": save("e.csv", f"src,dst,{name}\n" + "".join(f"0,1,{cell}\n" for cell in cells))}


@pytest.mark.parametrize("name", ["time", "seen"])
@pytest.mark.parametrize("values", [[1289241911.72836, 1289241911.72837], [2**24 + 1, 5], [2**62 + 1, 2**62 + 2]])
def test_large_numbers_on_edges_stay_exact(load, save, name, values):
    assert load(edges_with(save, name, values))[f"graph/{name}"].tolist() == values


def test_integers_among_features_stay_distinct(load, save):
    table = pa.table({"id": [0, 1], "views": [67_000_001, 67_000_002]})
    for source in (table, save("n.csv", table.to_pandas().to_csv(index=False))):
        assert load({"features": source})["x"].ravel().tolist() == [67_000_001, 67_000_002]
        assert "views) holds" in load({"features": source}, dtype="float32").notes
        assert load({"features": source}, dtype="float64")["x"].ravel().tolist() == [67_000_001, 67_000_002]
    assert "rounded" not in load({"features": save("n.csv", "id,a\n0,0.1\n1,123.456\n")}).notes


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d %b %Y %H:%M",
        "%Y/%m/%d %H:%M",
    ],
)
def test_dates_in_any_spelling(load, save, spelling):
    load(edges_with(save, "date", TIMES.strftime(spelling))).holds({"graph/time": microseconds(TIMES)}, only=False)


def test_zones_and_fractions(load, save):
    cells = ["2024-03-01T12:00:00+02:00", "2024-03-01 12:00:00.000001", "2024-03-01T12:00:00.123456789Z"]
    store = load(edges_with(save, "ts", cells))
    assert (store["graph/time"] - 1709294400 * 10**6).tolist() == [-7200 * 10**6, 1, 123456]
    assert "cut to microseconds" in store.notes


@pytest.mark.parametrize("kind", [pa.timestamp("s"), pa.timestamp("ns"), pa.timestamp("ms", "Asia/Tokyo")])
def test_typed_times(load, kind):
    times = pa.array(microseconds(TIMES), pa.timestamp("us")).cast(kind)
    store = load(pa.table({"src": [0] * 3, "dst": [1] * 3, "time": times}))
    store.holds({"graph/time": microseconds(TIMES)}, only=False)


def test_doubtful_and_impossible_dates(load, refused, save):
    source = edges_with(save, "date", ["01/02/2024", "03/04/2024"])
    refused(source, "--date-format %d/%m/%Y or --date-format %m/%d/%Y")
    expected = microseconds(pd.to_datetime(["2024-02-01", "2024-04-03"]))
    assert np.array_equal(load(source, date_format="%d/%m/%Y")["graph/time"], expected)
    refused(edges_with(save, "date", ["13/02/2024", "31/02/2024"]), "line 3.*31/02/2024", date_format="%d/%m/%Y")
    refused(edges_with(save, "date", ["2024-02-13", ""]), "line 3.*where a time is expected")


@pytest.mark.parametrize("plain_lines", [0, 3000])
def test_zero_padded_ids_stay_apart(load, save, plain_lines):
    store = load(save("edges.csv", "src,dst\n" + "7,10\n" * plain_lines + "007,7\n07,010\n"))
    assert store.edges()[-2:] == [("007", "7"), ("07", "010")] and "leading zeros" in store.notes


def test_ids_up_to_64_bits(load, save):
    pairs = [(2**63 - 1, 2**53 + 1), (2**53, 0)]
    assert load(save("edges.csv", "".join(f"{a},{b}\n" for a, b in pairs))).edges() == pairs


@pytest.mark.parametrize("name", ["恭晦黄堆", "ë\u2212\u2212", "🙂", "Ã©", "№℃㎡"])
def test_utf8_is_never_taken_for_anything_else(load, save, name):
    assert load(save("edges.csv", f"src,dst\n{name},zoë\n")).edges() == [(name, "zoë")]


def test_a_stray_byte_garbles_nothing(load, refused, save):
    good = "zoë,andré\nrené,zoë\n".encode()
    stray = b"jos\xe9,ana\n"
    refused(save("edges.csv", b"src,dst\n" + good + stray), "line 4: .*--encoding cp1252")
    refused(save("edges.csv", b"src,dst\n" + stray + good), "line 2: .*--encoding cp1252")
    assert load(save("edges.csv", b"src,dst\n" + stray), encoding="cp1252").edges() == [("josé", "ana")]
    assert load(save("edges.csv", b"src,dst,note\nbo,ana,caf\xe9\n")).edges() == [("bo", "ana")]
    path = save("edges.csv", "\n".join(["src,dst", "Москва,Казань", "Казань,Пермь"]).encode("cp1251"))
    refused(path, "line 2.*--encoding")
    assert load(path, encoding="cp1251").edges() == [("Москва", "Казань"), ("Казань", "Пермь")]
    refused(path, "is no encoding", encoding="klingon")
