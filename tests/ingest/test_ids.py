import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featuredb as fdb
from featuredb.ingest import IdMap

NEAR = st.integers(0, 300)
FAR = st.integers(0, 2**63 - 1)
TEXT = st.text("abé漢 ,", max_size=12).map(lambda text: f"n{text}x")


@settings(max_examples=30)
@given(st.one_of(*(st.lists(st.tuples(ids, ids), min_size=1, max_size=40) for ids in (NEAR, FAR, TEXT))))
def test_any_ids_can_be_looked_up_both_ways(load, tiny_chunks, edges):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "e.csv")
        path.write_text("source,target\n" + "".join(f'"{a}","{b}"\n' for a, b in edges), encoding="utf-8")
        store = load(path)
    ids = IdMap(fdb.open(store.path))
    nodes = sorted({node for edge in edges for node in edge})
    assert len(ids) == store.num_nodes["graph"] == len(nodes)
    assert ids.to_ids(range(len(nodes))).tolist() == nodes
    assert ids.to_ids(store["graph"].T).tolist() == list(map(list, edges))
    assert ids.to_rows(edges).tolist() == store["graph"].T.tolist()


def test_unknown_ids_and_rows(load, save):
    ids = IdMap(fdb.open(load(save("e.csv", "src,dst\nbob,al\n")).path))
    assert ids.to_rows("bob") == 1
    for unknown in ("bo", "bobby", "", "zed"):
        with pytest.raises(fdb.NotFoundError, match=f"no node has the id .*{unknown}"):
            ids.to_rows(["al", unknown])
    for row in (-1, 2):
        with pytest.raises(fdb.OutOfRangeError, match=f"row {row}"):
            ids.to_ids([0, row])


def test_ids_without_gaps_need_no_map(load, save):
    assert "original_id" not in load(save("e.csv", "0,2\n2,1\n"))


def test_gaps_stay_where_ids_are_row_numbers(load, save):
    path = save("e.csv", "0,7\n7,3\n")
    for store in (load(path, num_nodes=9), load({"edges": path, "features": np.zeros((9, 1))})):
        assert store["graph"].tolist() == [[0, 7], [7, 3]] and store.num_nodes["graph"] == 9


def test_text_ids_keep_their_zeros(load, save):
    store = load(save("e.csv", "src,dst\n007,7\n0704.0001,7\n"), text_ids=True)
    assert IdMap(fdb.open(store.path)).to_ids([0, 1, 2]).tolist() == ["007", "0704.0001", "7"]


def test_names_cannot_match_rows_that_have_none(refused, save):
    refused({"edges": save("e.csv", "src,dst\na,b\n"), "features": np.zeros((2, 3))}, "give the features an id column")


def test_a_later_import_follows_the_stores_numbering(load, save):
    db = load(save("e.csv", "30,10\n10,20\n")).path
    with pytest.raises(fdb.InvalidInputError, match="has no id column"):
        load(np.zeros((3, 2)), db)
    with pytest.raises(fdb.InvalidInputError, match="line 2: node 15 is not among the 3 nodes already in"):
        load({"labels": save("bad.csv", "id,label\n15,1\n")}, db)
    with pytest.raises(fdb.InvalidInputError, match="node 2 has none"):
        load({"features": save("few.csv", "id,f\n20,2.5\n10,1.5\n")}, db)
    load({"features": save("f.csv", "id,f\n20,2.5\n30,3.5\n10,1.5\n")}, db)
    store = load({"labels": save("y.csv", "id,label\n30,1\n")}, db)
    store.holds({"graph": [[2, 0], [0, 1]], "x": [[1.5], [2.5], [3.5]], "y": [-1, -1, 1], "original_id": [10, 20, 30]})


def test_edges_added_to_features_keep_their_gaps(load, save):
    db = load(np.zeros((9, 2))).path
    store = load(save("e.csv", "0,7\n7,3\n"), db)
    assert store["graph"].tolist() == [[0, 7], [7, 3]] and store.num_nodes["graph"] == 9


@pytest.mark.parametrize(("text", "known", "unknown"), [("5,9\n", 9, 6), ("0,1\n", 1, 2), ("ana,bo\n", "bo", "b")])
def test_unknown_ids(load, save, text, known, unknown):
    ids = IdMap(fdb.open(load({"edges": save("e.csv", "src,dst\n" + text)}).path))
    assert known in ids and not any(other in ids for other in (unknown, None, 1.5, -1, 2**70, [known], "9"))
    assert ids.to_rows([[unknown, known]], default=-7).tolist() == [[-7, 1]]
