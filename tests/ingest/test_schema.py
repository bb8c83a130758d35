"""One path for every table, and the ways to say which column is what."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import featuredb as fdb
from featuredb.ingest import Edges, Nodes, import_data

CLICKS = ("user", "clicks", "item")


@pytest.fixture
def shop():
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"user_id": [f"u{n}" for n in rng.permutation(40)], "age": rng.integers(18, 80, 40)})
    users["vector"] = (rng.integers(0, 64, (40, 3)) / 8).tolist()
    users["churned"] = rng.choice(["no", "yes"], 40)
    users["bio"] = "words, and more"
    clicks = pd.DataFrame({"count": rng.integers(1, 9, 200), "item_id": rng.integers(0, 30, 200) * 7})
    clicks["user_id"] = rng.choice(users.user_id, 200)
    clicks["ts"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, 200), "s")
    return users, clicks


@pytest.fixture
def as_form(tmp_path):
    def as_form(frame, name, form):
        if form in ("frame", "arrow"):
            return frame if form == "frame" else pa.Table.from_pandas(frame)
        ending, _, is_folder = form.partition(" ")
        path = tmp_path / form / (name if is_folder else f"{name}.{ending}")
        (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        for number, rows in enumerate(np.array_split(np.arange(len(frame)), 11 if is_folder else 1)):
            part = frame.iloc[rows, :: -1 if number % 2 else 1]
            getattr(part, f"to_{ending}")(path / f"part-{number}.{ending}" if is_folder else path, index=False)
        if is_folder:
            (path / "_SUCCESS").touch()
        return path

    return as_form


FORMS = ["csv", "parquet", "csv parts", "parquet parts", "frame", "arrow"]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_store(load, shop, as_form, tiny_chunks, form):
    users, clicks = shop
    sources = as_form(users, "users", form), as_form(clicks, "clicks", form)
    store = load(
        [
            Nodes(sources[0], type="user", id="user_id", features=["age", "vector"], label="churned"),
            Edges(sources[1], type=CLICKS, src="user_id", dst="item_id", time="ts", weight="count"),
        ]
    )
    users = users.sort_values("user_id")
    expected = {
        "user/x": np.column_stack([users.age, users.vector.tolist()]).astype(np.float32),
        "user/y": (users.churned == "yes").to_numpy().astype(np.int64),
        "item/original_id": np.unique(clicks.item_id),
        "user/clicks/item/time": clicks.ts.to_numpy().astype("datetime64[us]").astype(np.int64),
        "user/clicks/item/weight": clicks["count"].to_numpy().astype(np.float32),
    }
    store.holds(expected, only=False)
    assert store.keys() - expected.keys() == {"user/clicks/item", "user/original_id", "user/class_name"}
    assert store.edges("user/clicks/item") == list(zip(clicks.user_id, clicks.item_id, strict=True))
    assert store.texts("user/original_id") == list(users.user_id) and "skipped bio" in store.notes


@pytest.mark.parametrize("form", FORMS)
def test_inference_is_the_same_for_every_form(load, as_form, form):
    nodes = pd.DataFrame({"id": range(40, 10, -1), "a": np.arange(30, dtype=np.float32) / 2, "label": [0, 1] * 15})
    edges = pd.DataFrame({"dst": range(11, 41), "src": 11})
    source = {"features": as_form(nodes, "nodes", form), "edges": as_form(edges, "edges", form)}
    expected = {"x": nodes[["a"]].to_numpy()[::-1], "y": [1, 0] * 15, "graph": [[0] * 30, range(30)]}
    for given in [source] + ([] if form in ("frame", "arrow") else [source["edges"].parent]):
        load(given).holds({**expected, "original_id": np.arange(11, 41)})


@pytest.mark.parametrize("ids", [[12, 10, 13, 11], [10, 11, 12, 13], list("cadb")])
def test_the_index_of_a_frame_holds_its_ids(load, tmp_path, ids):
    frame = pd.DataFrame({"a": np.arange(4, dtype=np.float32), "b": np.float32(1)}, pd.Index(ids, name="account"))
    frame.to_parquet(tmp_path / "n.parquet")
    for source in (frame, tmp_path / "n.parquet"):
        assert load({"features": source})["x"].tolist() == frame.sort_index().to_numpy().tolist()


def test_a_partitions_folder_is_a_column(load, tmp_path):
    table = pa.table({"src": [0, 1, 2], "dst": [1, 2, 0], "day": [9, 10, 11]})
    pq.write_to_dataset(table, tmp_path / "edges", ["day"])
    load({"edges": tmp_path / "edges"}, columns={"time": "day"}).holds(
        {"graph": [[0, 1, 2], [1, 2, 0]], "graph/time": np.array([9, 10, 11])}
    )


def test_parts_must_agree(refused, save):
    save("edges/part-0.csv", "src,dst,weight\n0,1,1\n")
    refused({"edges": save("edges/part-1.csv", "src,dst,rating\n0,1,1\n").parent}, "differ in their columns: rating")


def test_several_types_share_their_id_maps(load):
    follows = pd.DataFrame({"a": ["bo", "cy"], "b": ["ana", "bo"]})
    buys = pd.DataFrame({"what": ["bo", "tea"], "who": ["di", "ana"]})
    store = load(
        [
            Edges(follows, type=("user", "follows", "user"), src="a", dst="b", undirected=True),
            Edges(buys, type=("user", "buys", "item"), src="who", dst="what"),
        ]
    )
    assert store.edges("user/follows/user") == [("bo", "ana"), ("cy", "bo"), ("ana", "bo"), ("bo", "cy")]
    assert store.edges("user/buys/item") == [("di", "bo"), ("ana", "tea")]
    assert store.num_nodes == {"user/follows/user": 4, "user/buys/item": (4, 2)}


def test_runs_of_columns_further_tables_and_skips(load, save):
    path = save("n.csv", "f0,f1,f2,key,since,zip,salary\n1,2,3,b,2024-01-02,10115,5\n4,5,6,a,2024-01-01,80331,6\n")
    store = load([Nodes(path, id="key", features="f0..f2", time="since", tables={"pay": "column 7"}, skip="zip")])
    assert store["x"].tolist() == [[4, 5, 6], [1, 2, 3]] and store["pay"].tolist() == [6, 5]
    assert store["time"].tolist() == [19723 * 86400 * 10**6, 19724 * 86400 * 10**6] and "zip" not in store.notes
    store = load(path, columns={"id": "KEY", "label": "salary", "skip": "zip,f0"})
    assert store["x"].tolist() == [[5, 6], [2, 3]] and store["y"].tolist() == [6, 5] and "since" in store.notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"src": "payer"}}, "no column 'payer'; it has a, b, note"),
        ({"columns": {"src": "a", "dst": "a"}}, "both ends"),
        ({"columns": {"colour": "a"}}, "role is one of"),
        ({"columns": {"label": "a"}}, "for a table of nodes"),
        ({"columns": {"weight": "note"}}, "line 2.*not a number"),
        ({"node_types": "a/b,c"}, "--node-types is"),
        ({"date_format": "%d.%m.%Y"}, "--date-format is for columns of dates"),
        ({"edges_format": "grid"}, "--edges-format is"),
    ],
)
def test_options_are_honoured_or_refused(refused, save, options, message):
    refused({"edges": save("e.csv", "a,b,note\n0,1,hi\n1,2,ho\n")}, message, **options)


def test_options_that_arrays_cannot_honour(refused, sample):
    refused({"features": sample["x"]}, "--encoding is for text", encoding="cp1251")
    refused({"features": sample["x"]}, "--column is for tables", columns={"id": "a"})
    refused([Nodes(sample["x"], id="a")], "its source is an array")
    with pytest.raises(fdb.InvalidInputError, match="an edge type is"):
        Edges("e.csv", type=("a", "b/c", "d"))


@pytest.mark.parametrize(
    ("names", "option", "message"),
    [
        (["x", "graph"], {"seed": 0}, "--seed is for splits that are drawn"),
        (["graph"], {"dtype": "float16"}, "--dtype is for features"),
        (["graph"], {"dim": 5}, "--dim is for features"),
        (["x"], {"undirected": True}, "--undirected is for graphs"),
        (["graph"], {"edges_format": "list"}, r"of shape \(2, 100\), is not as --edges-format list says"),
    ],
)
def test_an_option_with_nothing_to_act_on(refused, sample, names, option, message):
    refused({name: sample[name] for name in names}, message, **option)


def test_an_option_that_a_table_contradicts(load, refused, save):
    nodes = save("n.csv", "id,a\n1,0.5\n0,1.5\n")
    edges = save("e.csv", "0,1\n")
    refused([Nodes(nodes, id="id")], "--id-column is for", id_column=False)
    refused([Nodes(nodes, type="user")], "--node-types is for", node_types="none")
    refused([Edges(edges, layout="list")], "--edges-format is for", edges_format="matrix")
    refused({"labels": nodes}, "--features-format is for", features_format="coo")
    refused({"features": save("one.csv", "0.5\n1.5\n")}, "no column is left for the ids", id_column=True)
    refused([Nodes(np.ones((2, 2)), layout="coo")], "no other layout")
    path = load({"features": nodes}).path
    for source, option in [({"edges": edges}, {"codec": "int8"}), ({"features": nodes}, {"dim": 3})]:
        with pytest.raises(fdb.InvalidInputError, match=f"`{next(iter(option))}=` is"):
            load(source, path, append=True, **option)


def test_a_schemas_options_need_not_all_serve_other_files(load, save, tmp_path):
    source = {"features": save("n.csv", "id,a\n1,0.5\n0,1.5\n"), "edges": save("e.csv", "src,dst\n0,1\n")}
    options = {"dtype": "float16", "split": (0.5, 0.5, 0), "seed": 3, "edges_format": "list"}
    schema = save("schema.yaml", import_data(source, tmp_path / "g.fdb", dry_run=True, **options).schema)
    path = load(None, schema=schema).path
    assert load({"edges": save("f.csv", "src,dst\n1,0\n")}, path, schema=schema, append=True).edges() == [
        (0, 1),
        (1, 0),
    ]


def test_a_dry_run_writes_nothing_and_its_schema_repeats_it(load, shop, as_form, save, tmp_path):
    users, clicks = shop
    source = {"features": as_form(users, "users", "csv"), "edges": as_form(clicks, "clicks", "parquet parts")}
    options = {"node_types": "user,clicks,item", "columns": {"label": "churned"}, "dtype": "float16"}
    before = sorted(tmp_path.iterdir())
    planned = import_data(source, tmp_path / "g.fdb", dry_run=True, **options)
    assert sorted(tmp_path.iterdir()) == before
    direct = load(source, **options)
    assert sorted(direct) == sorted(planned.tables + planned.graphs) and direct["user/x"].dtype == np.float16
    load(None, schema=save("schema.yaml", planned.schema)).holds(direct)
    load(source, schema=tmp_path / "schema.yaml").holds(direct)

    tree = yaml.safe_load(planned.schema)
    tree["nodes"][0]["features"] = ["vector"]
    edited = load(None, schema=save("schema.yaml", yaml.safe_dump(tree)))
    assert np.array_equal(edited["user/x"], direct["user/x"][:, 1:]) and "skipped age" in edited.notes


def test_a_dry_run_finds_the_faults_and_leaves_a_store_alone(load, contents, save):
    store = load({"features": np.ones((2, 2), np.float32)})
    with pytest.raises(fdb.InvalidInputError, match="line 2: node 5"):
        import_data(save("edges.csv", "0,1\n1,5\n"), store.path, dry_run=True)
    assert import_data(save("edges.csv", "0,1\n"), store.path, dry_run=True).graphs == ["graph"]
    contents(store.path).holds(store)


def test_a_schema_repeats_an_import_of_arrays_and_odd_headings(load, save, sample, tmp_path):
    edges = save("g/edges.csv", 'no,"a, b",1,yes: #\n0,1,5,6\n1,2,7,8\n')
    save("g/x.npy", sample["x"])
    options = {"columns": {"src": "no", "dst": "a, b"}, "split": (0.5, 0.25, 0.25), "seed": 3, "undirected": True}
    for source in (edges.parent, {"edges": edges, "features": tmp_path / "g/x.npy"}):
        schema = import_data(source, tmp_path / "g.fdb", dry_run=True, **options).schema
        load(None, schema=save("schema.yaml", schema)).holds(load(source, **options))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("edges: [", "not YAML"),
        ("!!python/object/apply:os.getcwd []", "not YAML"),
        ("edge: []", "but not edge"),
        ("edges: [{source: e.csv, sorce: a}]", "but not sorce"),
        ("edges: [{src: a}]", "has no source"),
        ("edges: [{source: e.csv, src: [a, b]}]", "2 columns, where one is needed"),
        ("edges: [{source: e.csv, src: 1.5}]", "no column 1.5"),
        ("edges: [{source: e.csv, type: user}]", "an edge type is"),
        ("edges: [{source: e.csv, undirected: 'no'}]", "no column 'no'"),
        ("edges: [{source: 5}]", "give it a path"),
        ("{edges: [{source: e.csv}], options: {keys: 5}}", "--key cannot"),
        ("{edges: [{source: e.csv}], options: {text_ids: 'no'}}", "--text-ids cannot"),
        ("{edges: [{source: e.csv}], options: {name: 5}}", "name"),
    ],
)
def test_faults_in_a_schema(refused, save, text, message):
    save("e.csv", "a,b\n0,1\n")
    refused(None, message, schema=save("schema.yaml", text))
