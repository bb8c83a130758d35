"""Rows are conserved, guesses are independent, declared types are kept, and no label leaks."""

import argparse
import ast
import datetime as dt
import decimal
import errno
import fcntl
import itertools
import re
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from featuredb_tools import importer
from featuredb_tools.flags import as_flags

import featuredb as fdb
import featuredb.ingest
from featuredb.ingest import Edges, Nodes, export_data, import_data
from featuredb.ingest.base.options import OPTIONS


@pytest.fixture
def parquet(tmp_path):
    def parquet(name, columns, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **options)
        return path

    return parquet


@pytest.mark.parametrize("header", ["", "source,target\n"])
@pytest.mark.parametrize("place", [0, 1, 2500])
@pytest.mark.parametrize("name", ["#baking", "%C3%85", "# so"])
def test_a_marked_line_that_could_be_a_row_never_vanishes(load, refused, save, header, place, name):
    rows = [("ana", "bo"), ("bo", "ana")] * 1300
    marked = [*rows[:place], (name, "ana"), *rows[place:]]
    source = {"edges": save("e.csv", header + "".join(f"{a},{b}\n" for a, b in marked))}
    refused(source, f"line {place + 1 + bool(header)}: .*--comments or --no-comments")
    assert load(source, comments=False).edges() == marked
    assert load(source, comments=True).edges() == rows


def test_comments_that_could_not_be_rows_are_counted(load, save):
    store = load({"features": save("v.txt", "the 0.5 1\n% 1.5 2\n# just words\n# 2.5 3\n\nof 3.5 4\n")})
    assert store.texts("original_id") == ["#", "%", "of", "the"]
    assert store.rows == (4, 4) and "skipped 1 lines" in store.notes


def test_rows_that_were_given_before_are_read_but_not_stored(load, save):
    path = save("e.csv", "src,dst\n0,1\n1,2\n")
    store = load(path)
    assert store.rows == (2, 2) and load(path, store.path, append=True).rows == (2, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_id,item_id,features\n0,0,0.5,1.5\n1,1,0.5,2.5\n1,0,0.5,3.5\n", "3 names for the 4 columns"),
        ("source,target\na,b\nsource,target\nb,c\n", "line 3: .*the header again or a row"),
        ("user1,user2\nuser17,user23\nuser23,user40\n", "--header or --no-header"),
        ("p,q,r\n1,2,3\n2,3,4\n4,1,9\n5,5,5\n", "--column src=NAME"),
        ("drug,gene\n1,2\n2,1\n", "--node-types drug,gene"),
        (",gala,quiz\nines,1,0\nomar,1,1\npia,0,1\n", "--edges-format matrix"),
        ("src_type,src,dst_type,dst\nuser,1,item,1\nitem,1,shop,1\n", "several types .item, shop, user"),
        ("1,dune,5\n2,heat,1\n5,up,5\n3,jaws,2\n1,her,1\n", "--column relation=2"),
        ("ana,rome,hi\nbo,rome,yo\ncy,oslo,hm\ndi,oslo,oh\n", "--column relation=2"),
        ("2024-01-05,ana,bo\n2024-01-15,bo,cy\n2024-01-25,cy,ana\n2024-01-26,cy,bo\n", "--column src=NAME"),
        ("1700000001 1 2\n1700000002 2 3\n1700000003 3 1\n1700000005 3 2\n", "--column src=NAME"),
        ("1,ana,bo\n2,bo,cy\n3,cy,ana\n4,ana,cy\n", "--column src=NAME"),
        ("".join(f"{row},{row % 7},{row % 5}\n" for row in range(20)), "--column src=NAME"),
        ("ana,1,bo\nbo,2,cy\ncy,1,ana\n", "--column relation=2"),
        ("1,0,0,1,0\n0,1,1,0,0\n1,1,0,0,1\n", "--edges-format matrix"),
        ("0,2,3\n1,0,1\n4,1,0\n", "--edges-format matrix"),
        ("src,dst\nana,bo\nbo,NULL\n", "line 3: .*--no-null-words"),
        ("src,dst\nana,bo\nbo,\\N\n", "line 3: .*where an id or a name is expected"),
        ("src,dst,n\n1,NULL,4\n2,NULL,5\n", "line 2: .*--no-null-words"),
        ("src,dst\n1,2\n2,NA\n", "line 3: .*where an id is expected"),
        ("src,dst\n1,2\n2,1.23457e+11\n", "lost digits"),
    ],
    ids=lambda value: value[:20],
)
def test_what_decides_the_graph_is_not_guessed(refused, save, text, message):
    refused({"edges": save("e.csv", text)}, message)


def test_a_first_column_is_ids_only_where_nothing_else_fits(load, refused, save):
    features = save("x.csv", "2,0.5\n0,1.5\n1,2.5\n90,3.5\n")
    refused({"edges": save("a.csv", "0,1\n1,2\n"), "features": features}, "--id-column or --no-id-column")
    assert load({"edges": save("b.csv", "0,1\n1,90\n"), "features": features})["x"].shape == (4, 1)
    refused({"features": save("r.csv", "rank,size\n2,0.5\n1,1.5\n3,2.5\n")}, "--id-column or --no-id-column")


@pytest.mark.parametrize("escape", ["\\", '"'])
@pytest.mark.parametrize("name", ['the "boss"', '5"', 'a", b', '"x"\\', 'say \\"hi\\", go'])
def test_quotes_are_escaped_by_backslashes_or_doubled(load, save, escape, name):
    def cell(text):
        text = text.replace("\\", "\\\\") if escape == "\\" else text
        return '"' + text.replace('"', escape + '"') + '"'

    rows = [("ana", "bo"), (name, "ana"), ("bo", name), ("c,\\", "bo")]
    assert load(save("e.csv", "src,dst\n" + "".join(f"{cell(a)},{cell(b)}\n" for a, b in rows))).edges() == rows


def test_backslashes_that_turn_out_late_to_be_escapes(load, refused, save, tiny_chunks):
    text = "src,dst,note\n{},bo,x\n" + "bo,ana,x\n" * 20 + '"\\"c",bo,"' + 'a \\"b\\"\n' * 20 + '"\nbo,ana,x\n'
    assert load(save("a.csv", text.format("ana"))).edges()[-2:] == [('"c', "bo"), ("bo", "ana")]
    refused(save("b.csv", text.format('"a\\\\,b"')), "backslashes escape quotes from line")


@pytest.mark.parametrize(("heading", "width"), [("comma_separated_list_of_features", 2), ("features", 3)])
def test_a_last_heading_for_all_the_features(load, save, heading, width):
    text = f"user_id,item_id,timestamp,state_label,{heading}\n"
    text += "".join(f"{n // 2},{n % 2},{n}.0,0{f',{n}.5' * width}\n" for n in range(3))
    store = load(save("e.csv", text))
    assert store.edges("user/to/item") == [(0, 0), (0, 1), (1, 0)]
    store = load(save("f.csv", text.replace(",0,0", ",1,0")), store.path, append=True)
    assert store["user/to/item/edge_attr"].tolist() == [[n + 0.5] * width for n in range(3)] * 2


@pytest.mark.parametrize(
    "option", [{"null_words": False}, {"text_ids": True}, {"id_column": True}, {"features_format": "coo"}]
)
def test_an_option_for_tables_is_refused_for_arrays(load, refused, sample, option):
    refused(sample, "is for tables", **option)
    load(sample, allow_leaks=True, id_column=False, features_format="dense").holds(sample)


def test_a_lone_table_that_could_be_either(load, refused, save):
    refused(save("a.csv", "age,height\n30,170\n41,182\n"), "--edges or --features")
    events = load(save("b.csv", ",u,i,ts,label,idx\n0,1,2,0,0,1\n1,3,1,9,0,2\n"))
    assert events.edges() == [(1, 2), (3, 1)]


def test_a_header_option_that_fits_no_file_is_refused(refused, save):
    refused({"edges": save("e.csv", "0,1\n1,2\n")}, "--header is for", header=True)


def test_a_matrix_of_two_kinds(load, save):
    path = save("m.csv", ",gala,quiz,fair\nines,1,0,0\nomar,1,1,0\npia,0,0,0\n")
    store = load({"edges": path}, edges_format="matrix", node_types="person,event")
    assert store.edges("person/to/event") == [("ines", "gala"), ("omar", "gala"), ("omar", "quiz")]
    assert store.num_nodes == {"person/to/event": (3, 3)}


NODES = (
    "paper,a,b,year,label,split\n3,30,31,2001,1,train\n0,0.5,1,2002,0,test\n2,20,21,2003,1,val\n1,9,8,2004,0,train\n"
)
EDGES = "src,dst,relation,weight,timestamp\n0,1,p,1,5\n1,2,q,2,6\n2,3,p,3,7\n"
TRUTHS = {"features": "a,b,year", "label": "label", "split": "split", "id": "paper", "src": "src", "weight": "weight"}


@pytest.mark.parametrize(
    "roles", [*itertools.combinations(TRUTHS, 1), *itertools.combinations(TRUTHS, 2)], ids="+".join
)
def test_saying_what_would_be_inferred_changes_nothing(load, save, roles):
    source = {"features": save("n.csv", NODES), "edges": save("e.csv", EDGES)}
    load(source, columns={role: TRUTHS[role] for role in roles}).holds(load(source))


def test_naming_some_columns_keeps_the_other_guesses(load, refused, save):
    edges = save("e.csv", "src,dst,fee,weight,timestamp\n0,1,4,1,5\n2,3,4,2,6\n")
    labels = save("y.csv", "paper,year,topic\n3,2001,1\n0,2002,0\n2,2003,1\n1,2004,0\n")
    store = load({"edges": edges, "labels": labels}, columns={"label": "topic", "edge_features": "fee"})
    store.holds({"y": [0, 0, 1, 1], "graph/weight": [1, 2], "graph/timestamp": [5, 6]}, only=False)
    refused({"labels": save("z.csv", "label,paper\n1,3\n0,0\n")}, "--column id=paper, or --no-id-column")
    assert "graph/weight" not in load({"edges": save("b.csv", "1,2,4,50\n2,1,3,60\n1,1,3,70\n")}, columns={"time": 4})


def test_zero_padded_ids_of_one_type_leave_the_other_as_numbers(load, save):
    store = load(save("e.csv", "user,item\n007,10\n7,9\n"), node_types="user,item")
    assert store.edges("user/to/item") == [("007", 10), ("7", 9)]


def test_declared_types(load, parquet):
    keys = [uuid.UUID(int=n * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128) for n in (1, 2)]
    ticks = [1700000000123456789, 1700000000123456790]
    for scale in (0, 3):
        ids = pa.array([key.bytes for key in keys], pa.binary(16))
        times = pa.array(map(decimal.Decimal, ticks), pa.decimal128(38, scale + (scale > 0)))
        store = load(parquet("e.parquet", {"src": ids, "dst": ids[::-1], "time": times}))
        assert store.edges()[0] == tuple(map(str, keys)) and store["graph/time"].tolist() == ticks
    accounts = [pa.array(map(decimal.Decimal, ends), pa.decimal128(38, 0)) for ends in ([205, 307], [101, 205])]
    store = load(parquet("w.parquet", dict(zip(["to_account", "from_account"], accounts, strict=True))))
    assert store.edges() == [(101, 205), (205, 307)]


def test_sparks_vectors_and_hives_null(load, parquet):
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
        {"type": 0, "size": 3, "indices": [2], "values": [5.0]},
        {"type": 0, "size": 3, "indices": [], "values": []},
    ]
    members = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    vectors = pa.array(vectors, pa.struct(members))
    parquet("n/label=a/part-0.parquet", {"id": [0, 1], "features": vectors[:2]})
    part = parquet("n/label=__HIVE_DEFAULT_PARTITION__/part-0.parquet", {"id": [2], "features": vectors[2:]})
    store = load({"features": part.parents[1]})
    store.holds({"x": [[1, 2, 3], [0, 0, 5], [0, 0, 0]], "y": [0, 0, -1]}, only=False)


def test_a_page_that_fails_its_checksum(refused, parquet):
    values = np.arange(1000) + 0.5
    path = parquet("n.parquet", {"f": values}, write_page_checksum=True, compression="none", use_dictionary=False)
    path.write_bytes(path.read_bytes().replace(values[500].tobytes(), values[7].tobytes()))
    refused({"features": path}, "damaged.*CRC")


def test_zones_and_times_of_day(load, refused, save):
    def times(text, **options):
        return load(save("e.csv", text), **options)["graph/time"].astype("M8[us]").tolist()

    morning = dt.datetime(2025, 5, 13, 9)
    evening = dt.datetime(2025, 5, 13, 17, 30)
    for clocks in [("09:00:00", "17:30:00"), ("9:00 AM", "5:30 PM")]:
        assert times("src,dst,Date,Time\n" + "".join(f"0,1,2025-05-13,{c}\n" for c in clocks)) == [morning, evening]
    refused(save("e.csv", "src,dst,a,b\n0,1,2025-05-13,2025-05-14\n"), "time is 2 columns", columns={"time": "a,b"})
    zoned = "src,dst,time\n0,1,13/05/2025 11:00 {}\n"
    assert times(zoned.format("+0200"), date_format="%d/%m/%Y %H:%M %z") == [morning]
    refused(save("e.csv", zoned.format("EST")), "only UTC has a name", date_format="%d/%m/%Y %H:%M %Z")


def test_weights_do_not_change_in_silence(load):
    store = load([Edges(pa.table({"src": [0, 1], "dst": [1, 0], "weight": [1e-50, 2e-46], "sum": [1.00000001, 1]}))])
    assert store["graph/weight"].tolist() == [1e-50, 2e-46] and "1.00000001 and any like it" in store.notes


def test_forms_of_numbers_that_other_programs_write(load, refused, save):
    assert load(save("r.csv", '"","from","to"\n"1",999999,1e+06\n')).edges() == [(999999, 1000000)]
    assert load({"features": save("f.dat", "1::Up::1.5\n2::'Tis a Pity::2.5\n")})["x"].tolist() == [[1.5], [2.5]]
    for cell in ("[np.float32(0.5), np.float32(1.5)]", "tensor([0.5000, 1.5000])"):
        assert load({"features": save("v.csv", f'id,v\na,"{cell}"\n')})["x"].tolist() == [[0.5, 1.5]]
    refused({"features": save("c.csv", "id,v\na,[0.1 0.2 ... 0.9]\n")}, "shortened")


def test_null_words_among_classes(load, refused, save):
    assert load({"labels": save("a.csv", "id,label\n0,p\n1,\\N\n2,NULL\n3,NA\n")})["y"].tolist() == [0, -1, -1, -1]
    regions = {"labels": save("b.csv", "id,label\n0,EU\n1,NA\n")}
    refused(regions, "line 3: .*--no-null-words, or else --null-words")
    assert [load(regions, null_words=answer)["y"].tolist() for answer in (False, True)] == [[0, 1], [0, -1]]


def test_a_column_that_nobody_uses_stops_nothing(load, refused, save):
    text = "src,dst,place,gap,sum\n" + '0,1,3,1,"1,234"\n' * 2500 + '1,0,R,\\N,"1,234"\n'
    path = save("e.csv", text)
    store = load(path, columns={"skip": "sum"})
    assert "graph/place" not in store and "line 2502" in store.notes and np.isnan(store["graph/gap"][-1])
    assert load(save("f.csv", "src,dst,place,gap\n1,1,4,2\n"), store.path, append=True)["graph/gap"][-1] == 2
    refused([Edges(path, tables="place")], "--column skip=place")
    frame = pd.DataFrame({"id": [0, 1], "a": [1.0, 2.0], "junk": [{"k": 1}, "text"]})
    assert load({"features": frame})["x"].tolist() == [[1], [2]]


@pytest.mark.parametrize("index", [["k"], ["k", "j"]])
def test_an_index_is_no_feature(load, index):
    frame = pd.DataFrame({"id": [1, 0], "a": [1.0, 2.0], "k": [7, 8], "j": [5, 5]})[["id", "a", *index]]
    assert load({"features": frame.set_index(index)})["x"].tolist() == [[2], [1]]
    assert load({"features": frame.drop(columns="id").set_index(index)}, id_column=False)["x"].tolist() == [[1], [2]]


def test_a_label_is_never_a_feature(load, refused, save, tiny_chunks):
    frame = pd.DataFrame({"id": range(20), "amount": np.arange(20) / 2, "is_fraud": np.arange(20) % 2})
    source = {"features": frame, "labels": frame[["id", "is_fraud"]]}
    assert load(source)["x"].shape == (20, 1)
    refused(source, "is_fraud would be both a label and a feature", columns={"features": "amount,is_fraud"})
    assert load({"features": frame.assign(label=0, target=1)})["x"].shape == (20, 2)
    x = frame.to_numpy()
    y = frame.is_fraud.to_numpy()
    refused({"x": x, "y": y}, "feature 3 of x equals the label")
    refused({"x": save("x.npy", x), "y": y}, "feature 3 .* equals the label", attach=True)
    with pytest.raises(fdb.InvalidInputError, match="equals the label"):
        load({"y": y}, load({"x": x}).path)
    load({"x": x, "y": y}, allow_leaks=True).holds({"x": x, "y": y})
    load({"x": x, "y": np.append(y[:-1], 0)}).holds({"x": x}, only=False)


def test_a_label_among_several_or_among_sparse_features(load, refused, tiny_chunks):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (80, 6))
    y = rng.integers(0, 2, (80, 3))
    y[::9] = -1
    load({"x": x, "y": y})
    x[:, 4] = y[:, 1] == 1
    refused({"x": x, "y": y}, "feature 5 of x equals the label")
    for codec in (None, "sparse"):
        refused({"x": scipy.sparse.csr_matrix(x), "y": y[:, 1]}, "feature 5 .* equals the label", codec=codec)
    values = rng.random((80, 2))
    refused({"x": values, "y": values[:, 1]}, "feature 2 .* equals the label", dtype="float16")


@pytest.mark.parametrize("given", [["a", "b", "label"], ["a", "b"], ["label"]], ids="+".join)
def test_a_label_among_appended_features(load, given):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(60), "a": rng.random(60), "b": np.arange(60) % 2, "label": np.arange(60) // 30})
    frame.loc[30:, "label"] = np.arange(30) % 3 % 2
    path = load({"features": frame}).path
    day = frame[20:].iloc[::-1].copy()
    if len(given) == 3:
        day["id"] += 25
    role = "labels" if given == ["label"] else "features"
    load({role: day[["id", *given]]}, path, append=True)
    day[given[-1]] = day["label" if given[-1] == "b" else "b"]
    with pytest.raises(fdb.InvalidInputError, match=r"feature 2 .* equals the label"):
        load({role: day[["id", *given]]}, path, append=True)


def test_splits_that_overlap(load, refused):
    x = np.ones((10, 2))
    refused({"x": x, "train_idx": np.arange(8), "test_idx": np.arange(5, 10)}, "share 3 nodes.*--allow-leaks")
    refused({"x": x, "val_mask": np.arange(10) < 3, "test_mask": np.arange(10) > 1}, "share 1 nodes")
    with pytest.raises(fdb.InvalidInputError, match="share 2 nodes"):
        load({"test_idx": [6, 7, 8]}, load({"x": x, "train_idx": np.arange(8)}).path)
    edges = pd.DataFrame({"src": [0, 1], "dst": [1, 0], "a": [1, 1], "b": [0, 1]})
    refused([Edges(edges, split={"train": "a", "test": "b"})], "share 1 edges")


def test_negative_labels(load, refused, save):
    source = {"labels": save("y.csv", "id,label\n0,-1\n1,1\n2,\n")}
    refused(source, "-1 beside only .1.*--negative-labels classes")
    assert load(source, negative_labels="unlabelled")["y"].tolist() == [-1, 1, -1]
    load(source, negative_labels="values").holds({"y": [-1, 1, np.nan]})
    load(source, negative_labels="unchanged").holds({"y": [-1, 1, np.nan]})
    store = load(source, negative_labels="classes")
    assert store["y"].tolist() == [0, 1, -1] and store.texts("class_name") == ["-1", "1"]
    assert load({"labels": save("z.csv", "id,label\n2,-1\n")}, store.path, append=True)["y"].tolist() == [0, 1, 0]
    refused({"y": [0, -100, 2]}, "the label -100")
    load({"y": [-1, 3, -20]}, split=(1, 0, 0)).holds(
        {"y": np.float32([-1, 3, -20]), "train_idx": [0, 1, 2]}, only=False
    )


@pytest.mark.parametrize("header", ["src,dst,time\n", "src,dst,ts\n", "src,dst,relation\n", ""])
def test_undirected_mirrors_every_event(load, save, tiny_chunks, header):
    events = np.random.default_rng(0).integers(0, 4, (60, 3)).tolist()
    prefix = "r" * ("relation" in header)
    path = save("e.csv", header + "".join(f"{a},{b},{prefix}{value}\n" for a, b, value in events))
    store = load({"edges": path}, undirected=True)
    (values,) = (store[name] for name in store if name.startswith("graph/"))
    mirrors = [[b, a, value] for a, b, value in events if [b, a, value] not in events]
    assert np.vstack([store["graph"], values]).T.tolist() == events + mirrors


@pytest.mark.parametrize(
    ("mark", "layout"),
    [("_delta_log/0.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_tables_that_keep_outdated_files(refused, save, parquet, tmp_path, mark, layout):
    save(f"t/{mark}", "{}")
    part = parquet("t/data/part-0.parquet", {"src": [0], "dst": [1]})
    for source in (tmp_path / "t", {"edges": tmp_path / "t"}, {"edges": part.parent}):
        refused(source, layout)


def test_a_url_is_no_local_path(load, refused, sample, tmp_path, monkeypatch):
    store = load(sample)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for source in ("nowhere://b/e.csv", {"edges": "nowhere://b/e.csv"}, [Nodes("nowhere://b/n.csv")]):
        refused(source, "a URL is such as")
    for target in ("nowhere://b/o.parquet", Path("nowhere://b/out"), "o.csv"):
        with pytest.raises(fdb.InvalidInputError, match=r"a URL is such as|one slash|cannot export to a \.csv"):
            export_data(store.path, target)
    with pytest.raises(fdb.InvalidInputError, match="begins a URL"):
        import_data(sample, "nowhere://b/g.fdb")
    assert not list(Path().iterdir())


def test_a_file_system_without_flock(load, sample, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    path = load(sample).path
    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(fdb.StorageError, match="a store needs flock"):
        fdb.open(path)["x"][0]


def test_messages_name_keywords_that_exist():
    for path in Path(featuredb.ingest.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        for text in (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)):
            assert "dry-run" in text or not re.search(r"(^|\s)--[a-z]", text), path
            assert set(re.findall(r"`(\w+)=", text)) <= {*OPTIONS, "schema"}, path


def test_the_command_has_a_flag_for_each_option():
    parser = argparse.ArgumentParser()
    importer.add_parser(parser.add_subparsers())
    given = vars(parser.parse_args(["import", "a", "b"]))
    assert OPTIONS.keys() - given.keys() == {"columns", "keys", "progress"}


def test_a_second_file_does_not_round_the_firsts_times(refused):
    frames = [pd.DataFrame({"src": [0], "dst": [1], "time": [time]}) for time in (2**60 + 1, 0.5)]
    refused(list(map(Edges, frames)), f"{2**60 + 1} would be rounded")


def test_the_command_shows_flags_but_leaves_the_users_text():
    message = "holds '`dim=3`'; pass `header=False`, `columns={'label': 'page type'}` or `source['edges']`"
    assert as_flags(message) == "holds '`dim=3`'; pass --no-header, --column 'label=page type' or --edges"
