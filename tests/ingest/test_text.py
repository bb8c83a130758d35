import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata

import numpy as np
import pytest

import featuredb as fdb
from featuredb.ingest import IdMap

NUMBERS = ["10", "20", "35", "47", "58"]
NAMES = ["Ana", "Bo", "Chloé", "Dee", "Eli"]
EDGES = [(0, 1, 0.5), (1, 2, 1.25), (2, 0, 2.0), (4, 3, -0.75), (3, 0, 8.5), (0, 4, 1.0)]
X = np.array([[0.5, 1, -2.25], [1.5, 0, 3], [2.5, 1, 0.125], [3.5, 0, 7], [4.5, 1, 9]], np.float32)
EXPECTED = {
    "graph": np.array([edge[:2] for edge in EDGES]).T,
    "graph/weight": np.array([edge[2] for edge in EDGES], np.float32),
    "x": X,
    "y": np.array([1, 0, 1, -1, 0]),
}


def clean_files(ids):
    rows = {
        "edges": [("source", "target", "weight"), *((ids[a], ids[b], weight) for a, b, weight in EDGES)],
        "features": [("id", "f0", "f1", "f2"), *((ids[node], *X[node]) for node in (3, 0, 4, 2, 1))],
        "labels": [("id", "label"), *((ids[node], EXPECTED["y"][node]) for node in (2, 1, 0, 4))],
    }
    return {role: "".join(",".join(map(str, row)) + "\n" for row in table) for role, table in rows.items()}


def without_header(text):
    return text.partition("\n")[2]


SAVED_AS = {
    "clean": lambda t: t,
    "bom": lambda t: t.encode("utf-8-sig"),
    "bom and no header": lambda t: without_header(t).encode("utf-8-sig"),
    "utf-16": lambda t: t.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda t: codecs.BOM_UTF16_BE + t.encode("utf-16-be"),
    "utf-16 without a bom": lambda t: t.encode("utf-16-le"),
    "accents as macos stores them": lambda t: unicodedata.normalize("NFD", t),
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "cr": lambda t: t.replace("\n", "\r"),
    "no last newline": lambda t: t.rstrip(),
    "tabs": lambda t: t.replace(",", "\t"),
    "pipes": lambda t: t.replace(",", "|"),
    "semicolons": lambda t: t.replace(",", ";"),
    "decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda t: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', t),
    "spaces": lambda t: t.replace(",", " "),
    "aligned": lambda t: re.sub(r"[^,\n]+,?", lambda cell: f"{cell[0].rstrip(','):>9}", t),
    "spaces after commas": lambda t: t.replace(",", ", "),
    "quotes": lambda t: re.sub(r"[^,\n]+", r'"\g<0>"', t),
    "spaces before quotes": lambda t: re.sub(r"[^,\n]+", r' "\g<0>"', t),
    "no header": without_header,
    "upper-case header": lambda t: t.partition("\n")[0].upper() + "\n" + without_header(t),
    "header in a comment": lambda t: "# " + t,
    "header twice": lambda t: t + t.partition("\n")[0] + "\n",
    "title": lambda t: "My graph\n\n" + t,
    "padded title": lambda t: "My graph" + "," * t.partition("\n")[0].count(",") + "\n" + t,
    "title and no header": lambda t: "My graph of 2024\n" + without_header(t),
    "excel separator line": lambda t: "sep=;\n" + t.replace(",", ";"),
    "comments": lambda t: "# Made by hand\n% with care, too\n" + t + "# the end\n",
    "empty rows": lambda t: "\n" + t.replace("\n", "\n\n,,\n  \n"),
    "trailing delimiters": lambda t: t.replace("\n", ",\n"),
    "pandas index": lambda t: "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(t.splitlines())),
    "ids as floats": lambda t: re.sub(r"\b(10|20|35|47|58)\b", r"\1.0", t),
    "ids as np.savetxt writes them": lambda t: re.sub(r"\b(10|20|35|47|58)\b", lambda m: f"{int(m[0]):.18e}", t),
    "gzip": lambda t: gzip.compress(t.encode()),
    "bzip2": lambda t: bz2.compress(t.encode()),
    "xz": lambda t: lzma.compress(t.encode()),
}


@pytest.mark.parametrize("ids", [NUMBERS, NAMES], ids=["numbers", "names"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them(load, save, tiny_chunks, way, ids):
    store = load({role: save(role, SAVED_AS[way](text)) for role, text in clean_files(ids).items()})
    del store["original_id"]
    store.holds(EXPECTED)
    assert list(map(str, IdMap(fdb.open(store.path)).to_ids(range(5)))) == ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n\n# note\n1,-2\n", "line 4: the node id -2 is negative"),
        ("0,1\n1,2\n2,x\n3,4\n", "line 3: column 2 holds 'x', not a whole number.*--text-ids"),
        ("0,x\n1,2\n3,4\n5,6\n", "line 1: column 2 holds 'x'"),
        ("src,dst\n0,1\n1,2.5\n", r"line 3: column 2 \(dst\) holds '2.5'"),
        ("0,1\n1,99999999999999999999\n", "line 2: .* up to 64 bits"),
        ("0,1\n1,1.23457E+11\n", "line 2: .* lost digits"),
        ("0,1\n1,2\n2,\n", "line 3: column 2 holds nothing"),
        ("0,1\n1,2\n2,3\n3", "line 4: 1 columns, where other lines have 2"),
        ("7\n0,1\n1,2\n2,3\n", "line 1: 1 columns"),
        ('a,b\nb,c\nc,"d\nd,a\nb,a\n', "line 3: a quote is not closed"),
        ('a,b\nb,c\nb,a\nc,"d\n', "line 4: a quote is not closed"),
        ("0\t1\t1,234\n1\t2\t5,678\n", "line 1: .*'1,234', whose comma could mark thousands or decimals"),
        ("0;1;0,5\n1;2;1.250\n2;0;1,5\n", "line 2: .* decimal commas"),
        ("cats,dogs\nant,bee\nbee,fly\n", "line 1: .* --header or --no-header"),
        ("a,b\nb,c\n#tag,a\n", "line 3: .* could be a comment or a row; pass --comments or --no-comments"),
        ("a,b,c\nb,c,a\n", "could be .head, relation, tail.* --column src=1 --column relation=2"),
        ("0,1\n1,2\n" + "0,1\n" * 2000 + "\0\0\0\0", "line 2003: a NUL byte"),
        ("source,target\n", "no data below its header"),
        ("# nothing\n", "holds no data"),
        ("", "is empty"),
        ("#DIV/0!,1\n0,1\n1,2\n2,3\n", "line 1: column 1 holds '#DIV/0!'"),
        ('source,target\n"two\nlines",b\nb,c\nc,b\n', "line 2: .* which spans lines"),
        ("src,dst,weight\n,,kg\n0,1,2\n1,2,3\n", "line 2: column 1 .src. holds nothing"),
        ("0 1 2\n1 2 0\n", "line 1: .* two weighted edges or"),
        ("0\n1\n", "has one column"),
        ("<!DOCTYPE html>\n<p>Sign in</p>\n", "is a web page"),
        ("%%MatrixMarket matrix coordinate\n3 3 1\n1 2 1\n", "Matrix Market"),
        ("a,b\nb," + "c" * 2000 + "\n", "line 2: .* limit of 1,024 bytes"),
    ],
    ids=lambda value: value[:25],
)
def test_faults_name_file_line_and_cause(refused, save, text, message):
    refused({"edges": save("e.csv", text)}, f"e.csv.*{message}")


def test_a_fault_far_down_the_file_is_found(refused, save, tiny_chunks):
    text = "src dst\n" + "0 1\n\n# note\n" * 300 + "0 30\n"
    refused({"edges": save("e.csv", text), "features": np.zeros((30, 1))}, "line 902: node 30 is not among the 30")


def test_decimal_commas_that_start_late(load, save):
    store = load({"edges": save("e.csv", "0;1;1\n" * 2500 + "1;0;0,5\n")})
    assert store["graph/weight"][-2:].tolist() == [1, 0.5]


def test_the_limit_on_line_length(refused, save):
    refused(save("e.csv.gz", gzip.compress(b"0,1\n" + b"1" * (40 << 20), 1)), "line 2: the line is over the limit")


def test_the_limit_on_expansion(refused, save, monkeypatch):
    monkeypatch.setattr("featuredb.ingest.base.limits.EXPANSION_FLOOR_BYTES", 1 << 20)
    refused(save("e.csv.xz", lzma.compress(b"0,1\n" * (1 << 20), preset=0)), "expands to over 1,100 times")


def test_a_doubtful_header_follows_the_flag(load, save):
    path = save("e.csv", "cats,dogs\nant,bee\nbee,fly\n")
    assert load(path, header=True)["graph"].shape == (2, 2)
    assert load(path, header=False)["graph"].shape == (2, 3)


def test_edge_columns_are_found_by_name_and_follow_e_id(load, save):
    text = "Time,To,Kind,From,Weight\n1700000001,0,a,2,0.5\n1700000002,0,b,1,2\n1700000003,2,a,0,3\n"
    store = load(save("e.csv", text))
    times = np.arange(1700000001, 1700000004)
    weights = np.float32([0.5, 2, 3])
    store.holds({"graph": [[2, 1, 0], [0, 0, 2]], "graph/time": times, "graph/weight": weights})
    assert "skipped kind" in store.notes


def test_edges_saved_as_two_lines(load, save, sample):
    text = io.StringIO()
    np.savetxt(text, sample["graph"])
    load({"edges": save("e.txt", text.getvalue())}).holds({"graph": sample["graph"]})


@pytest.mark.parametrize("header", ["", "0,1,2\n", "a,b,c\n"])
def test_features_in_row_order(load, save, header):
    x = X + np.float32(0.25)
    load(save("f.csv", header + "".join(",".join(map(str, row)) + "\n" for row in x))).holds({"x": x})


def test_the_index_that_pandas_writes_is_an_id(load, save):
    load(save("f.csv", ",0,1\n1,0.5,1.5\n0,2.5,3.5\n")).holds({"x": [[2.5, 3.5], [0.5, 1.5]]})


def test_a_first_column_that_may_be_ids_needs_the_flag(load, refused, save):
    source = {"features": save("f.csv", "70,0.5\n30,1.5\n50,2.5\n")}
    refused(source, "line 1: .* --id-column or --no-id-column")
    load(source, id_column=True).holds({"x": [[1.5], [2.5], [0.5]], "original_id": [30, 50, 70]})
    load(source, id_column=False).holds({"x": [[70, 0.5], [30, 1.5], [50, 2.5]]})


def test_node_feature_value_triples(load, refused, save, tiny_chunks):
    edges = save("e.csv", "5,7\n7,9\n")
    triples = "9,0,1.5\n5,2,2\n9,2,3\n"
    expected = {"x": np.float32([[0, 0, 2], [0, 0, 0], [1.5, 0, 3]]), "original_id": [5, 7, 9]}
    headed = save("h.csv", "node_id,feature_id,value\n" + triples)
    bare = save("b.csv", triples)
    load({"edges": edges, "features": headed}).holds(expected, only=False)
    refused({"edges": edges, "features": bare}, "--features-format dense or --features-format coo")
    load({"edges": edges, "features": bare}, features_format="coo").holds(expected, only=False)
    reordered = save("r.csv", "value,note,feature,node\n1.5,a,0,9\n2,b,2,5\n3,c,2,9\n")
    load({"edges": edges, "features": reordered}).holds(expected, only=False)
    assert load({"features": headed}, dim=8)["x"].shape == (2, 8)
    refused({"features": headed}, "line 3: the index 2 is outside", dim=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,f\n0,1.5\n1,2.5\n0,3.5\n", "f.csv, line 4: this node already has a row, at .*line 2"),
        ("id,f\n0,1.5\n2,2.5\n", "e.csv, line 1: node 1 is not among the 2 nodes in .*f.csv"),
        ("0.5,1.5\n", "e.csv, line 1: node 1 is not among the 1 nodes in .*f.csv"),
        ("0.5,1.5\n2.5,\n", "line 2: column 2 holds nothing, where a number is expected"),
        ("0.5,1.5\n2.5,1e50\n", "line 2: the value 1e.50 does not fit float32"),
    ],
)
def test_faults_in_features(refused, save, text, message):
    refused({"edges": save("e.csv", "0,1\n"), "features": save("f.csv", text)}, message)


@pytest.mark.parametrize("missing", ["-1", "NaN", "NA", '""'])
def test_unlabelled_nodes(load, save, missing):
    load({"labels": save("y.csv", f"label\n2.0\n{missing}\n0.0\n")}).holds({"y": np.array([2, -1, 0])})


def test_labels_of_other_kinds(load, save):
    edges = {"edges": save("e.csv", "0,1\n1,2\n2,3\n")}
    named = load({**edges, "labels": save("a.csv", "id,class\n3,cat\n0,dog\n1,\n2,cat\n")})
    assert named["y"].tolist() == [1, -1, 0, 0]
    assert [bytes(row) for row in named["class_name"]] == [b"cat", b"dog"]
    multi = load({**edges, "labels": save("b.csv", "id,a,b\n2,1,1\n0,0,1\n")})
    multi.holds({"y": np.int8([[0, 1], [-1, -1], [1, 1], [-1, -1]])}, only=False)
    real = load({**edges, "labels": save("c.csv", "id,y\n1,0.5\n")})
    real.holds({"y": np.float32([np.nan, 0.5, np.nan, np.nan])}, only=False)


def test_a_label_among_the_features_is_no_feature(load, save, tmp_path):
    save("cora/cora.content", "31\t0\t1\tTheory\n10\t1\t1\tRules\n22\t1\t0\tTheory\n")
    save("cora/cora.cites", "10\t31\n22\t10\n")
    expected = {"x": [[1, 1], [1, 0], [0, 1]], "y": [0, 1, 1], "graph": [[0, 1], [2, 0]], "original_id": [10, 22, 31]}
    load(tmp_path / "cora").holds(expected, only=False)


def test_doubtful_labels(load, refused, save):
    refused({"labels": save("a.csv", "id\n3\n4\n")}, "none of labels")
    refused({"labels": save("b.csv", "0,5\n2,6\n2,7\n1,5\n")}, "line 3: this node already has a row")
    assert "'Cat' and 'cat' became two classes" in load({"labels": save("c.csv", "label\ncat\nCat\n")}).notes


def test_headings_tell_edges_from_features(load, save):
    load(save("a.csv", "id,age,height\n1,30,2\n0,40,1\n")).holds({"x": [[40, 1], [30, 2]]})
    load(save("b.csv", "f0,f1,f2\n1,0,1\n1,1,0\n")).holds({"x": [[1, 0, 1], [1, 1, 0]]})
    load({"edges": save("c.csv", "id,user,friend\n7,0,1\n8,1,2\n")}).holds(
        {"graph": [[0, 1], [1, 2]], "graph/id": [7, 8]}
    )
    load(save("edges.csv", "0,1,0.5,2\n1,0,1.5,3\n")).holds({"graph": [[0, 1], [1, 0]]}, only=False)
