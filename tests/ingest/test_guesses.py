"""What the importer infers about columns is right, or said aloud, or asked."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

RING = [[0, 1, 2], [1, 2, 0]]
RATINGS = "1,1,4,900000001\n1,3,4,900000002\n2,1,3,900000003\n3,2,5,900000004\n"


@pytest.mark.parametrize(
    "header",
    [
        "amount,to_account,from_account",
        "value,to_address,from_address",
        "Amount,Receiver,Sender",
        "year,:END_ID(Shop),:START_ID(Shop)",
        "count,CITED,CITING",
    ],
)
def test_ends_are_found_by_their_headings_in_any_place(load, save, header):
    store = load({"edges": save("e.csv", f"{header}\n70,2,1\n100,3,2\n250,1,3\n")})
    leaf = header.split(",")[0].lower()
    store.holds({"graph": RING, "original_id": [1, 2, 3], f"graph/{leaf}": [70, 100, 250]})


def test_ends_that_no_heading_tells_are_said_or_asked(load, refused, save):
    assert "from left to right" in load({"edges": save("e.csv", "left,right\n0,1\n1,2\n2,0\n")}).notes
    doubtful = {"edges": save("d.csv", "from_bank,from_city,to_bank,to_city\n0,5,1,6\n1,6,2,7\n2,7,0,5\n")}
    refused(doubtful, "--column src=NAME --column dst=NAME")
    load(doubtful, columns={"src": "from_bank", "dst": "to_bank"}).holds({"graph": RING}, only=False)


@pytest.mark.parametrize("header", ["userId,movieId", "user_id,movie_id", "USER,MOVIE"])
def test_users_and_films_stay_apart(load, save, header):
    path = save("ratings.csv", f"{header},rating,timestamp\n{RATINGS}")
    for source in (path, {"edges": path}):
        store = load(source)
        assert store.edges("user/to/movie") == [(1, 1), (1, 3), (2, 1), (3, 2)]
        assert store.num_nodes == {"user/to/movie": (3, 3)} and "two node types" in store.notes
        assert store["user/to/movie/timestamp"].tolist() == list(range(900000001, 900000005))


def test_ends_that_may_be_two_kinds_need_the_flag(load, refused, save):
    source = {"edges": save("e.csv", f"drug_id,gene_id,score,timestamp\n{RATINGS}")}
    refused(source, "--node-types drug,gene if so, or --node-types none")
    assert load(source, node_types="drug,binds,gene").num_nodes == {"drug/binds/gene": (3, 3)}
    assert load(source, node_types="none").num_nodes == {"graph": 3}


def test_a_list_without_a_header_says_that_it_has_one_id_space(load, save):
    store = load(save("trust.csv", "7,1,10,1400000000\n4,1,3,1400086400\n7,4,-1,1400172800\n"))
    assert store.edges() == [(7, 1), (4, 1), (7, 4)] and "--node-types" in store.notes
    assert store["graph/edge_attr"][:, 1].tolist() == [1400000000, 1400086400, 1400172800]


def test_a_declared_bipartite_graph(load, save):
    store = load(save("out.clubs", "% bip unweighted\n% 4 2 3\n1 1\n1 2\n2 2\n2 3\n"))
    assert store.num_nodes == {"source/to/target": (2, 3)}


@pytest.mark.parametrize(
    "text",
    [
        "% sym unweighted\n0 1\n1 2\n",
        "# Undirected graph: roads.txt\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n",
        "Source,Target,Type\n0,1,Undirected\n1,2,undirected\n",
    ],
)
def test_declared_symmetry(load, save, text):
    path = save("roads.txt", text)
    store = load(path)
    assert store.edges() == [(0, 1), (1, 2), (1, 0), (2, 1)] and "--no-undirected" in store.notes
    assert load(path, undirected=False).edges() == [(0, 1), (1, 2)]


def test_only_the_edges_that_say_so_are_undirected(load, save):
    text = "Source,Target,Type,Id,Label,Weight\n0,1,Directed,0,,1\n1,2,Undirected,1,,2\n"
    store = load(save("edges.csv", text))
    store.holds({"graph": [[0, 1, 2], [1, 2, 1]], "graph/weight": [1, 2, 2]}, only=False)
    assert "skipped label: empty" in store.notes


@pytest.mark.parametrize(
    "text",
    [
        "ant\teats\tleaf\nwren\teats\tant\nwren\tnests_in\toak\nant\tnests_in\toak\n",
        "head\trelation\ttail\nant\teats\tleaf\nwren\teats\tant\nwren\tnests_in\toak\nant\tnests_in\toak\n",
        "object,subject,predicate\nleaf,ant,eats\nant,wren,eats\noak,wren,nests_in\noak,ant,nests_in\n",
    ],
)
def test_triples_keep_their_relation(load, save, text):
    answers = {"header": False, "columns": {"src": 1, "relation": 2, "dst": 3}} if text.startswith("ant") else {}
    store = load({"edges": save("kg.txt", text)}, **answers)
    assert store.edges() == [("ant", "leaf"), ("wren", "ant"), ("wren", "oak"), ("ant", "oak")]
    assert store.texts("relation_name") == ["eats", "nests_in"] and store["graph/edge_type"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "text",
    [
        "u1,book,u2\nu2,pen,u3\nu3,book,u1\nu1,pen,u3\n",  # who bought what, on whose advice
        "u1,acme,clerk\nu2,acme,cook\nu3,acme,clerk\nu4,acme,boss\n",
        "u1,/home,edge\nu2,/cart,opera\nu3,/home,opera\nu4,/cart,edge\n",
    ],
)
def test_values_alone_make_no_triples(load, refused, save, text):
    source = {"edges": save("e.csv", text)}
    refused(source, "--column relation=2 --column dst=3, or --column src=1 --column dst=2")
    assert load(source, columns={"src": 1, "dst": 2}).edges() == [tuple(row.split(",")[:2]) for row in text.split()]


@pytest.mark.parametrize(
    "text",
    [
        "u1,knows,u2\nu2,knows,u3\nu3,knows,u4\n",
        "Q1,P27,Q30\nQ2,P19,Q64\nQ3,P27,Q31\n",
        "/m/1,/film/by,/m/7\n/m/2,/film/with,/m/8\n/m/3,/film/by,/m/9\n",
    ],
)
def test_triples_that_need_no_flag(load, save, text):
    assert load({"edges": save("e.csv", text)}).edges() == [tuple(row.split(",")[::2]) for row in text.split()]


def test_triples_with_numbers(load, refused, save):
    store = load({"edges": save("a.tsv", "11\t_kind_of\t14\n12\t_part_of\t15\n13\t_kind_of\t11\n")})
    assert store.edges() == [(11, 14), (12, 15), (13, 11)]
    source = {"edges": save("b.tsv", "".join(f"{n}\t{n % 3}\t{(7 * n) % 50}\n" for n in range(50)))}
    refused(source, "--column relation=2")
    store = load(source, columns={"src": 1, "relation": 2, "dst": 3})
    store.holds({"graph": [np.arange(50), np.arange(50) * 7 % 50], "graph/edge_type": np.arange(50) % 3})


def test_a_knowledge_graph_in_three_files(load, save, tmp_path):
    save("kg/train.txt", "ant\teats\tleaf\nwren\teats\tant\nant\tnests_in\toak\n")
    save("kg/valid.txt", "wren\tnests_in\toak\n")
    save("kg/test.txt", "wren\teats\tleaf\n")
    store = load(tmp_path / "kg")
    assert store.edges()[2:] == [("ant", "oak"), ("wren", "oak"), ("wren", "leaf")]
    store.holds({"graph/train_mask": [1, 1, 1, 0, 0], "graph/test_mask": [0, 0, 0, 0, 1]}, only=False)


def test_adjacency_matrices(load, refused, save):
    matrix = np.roll(np.eye(5, dtype=int), 1, axis=1)
    edges = [(n, (n + 1) % 5) for n in range(5)]
    assert load(save("adj.csv", pd.DataFrame(matrix).to_csv(index=False, header=False))).edges() == edges
    assert load({"edges": save("adj.npy", matrix)}).edges() == edges
    names = list("edcba")
    store = load({"edges": save("named.csv", pd.DataFrame(matrix * 2.5, names, names).to_csv())})
    assert store.edges() == [(names[a], names[b]) for a, b in edges] and set(store["graph/weight"]) == {2.5}
    square = {"edges": save("square.csv", "0,2,3\n2,0,1\n3,1,0\n")}
    refused(square, "--edges-format list or --edges-format matrix")
    assert [len(load(square, edges_format=layout).edges()) for layout in ("list", "matrix")] == [3, 6]


@pytest.mark.parametrize(
    ("text", "columns", "edges"),
    [
        ("0,1,1\n1,0,1\n1,1,1\n", {"src": 1, "dst": 2}, [(0, 1), (1, 0), (1, 1)]),
        ("0.5,1,2\n1.5,2,3\n2.5,3,1\n", {"time": 1, "src": 2, "dst": 3}, [(1, 2), (2, 3), (3, 1)]),
    ],
)
def test_a_square_that_could_be_a_list_is_asked_about(load, refused, save, text, columns, edges):
    source = {"edges": save("e.csv", text)}
    refused(source, "--edges-format list or --edges-format matrix")
    assert load(source, columns=columns).edges() == edges


def test_a_square_of_fractions_is_a_matrix(load, save):
    assert load({"edges": save("e.csv", "0,0.5,0\n0,0,2\n1.5,0,0\n")}).edges() == [(0, 1), (1, 2), (2, 0)]


@pytest.mark.parametrize("header", ["", "position,size\n"])
def test_shuffled_row_numbers_may_be_ranks(load, refused, save, header):
    source = {"features": save("n.csv", f"{header}2,0.5\n0,1.5\n1,2.5\n")}
    refused(source, "--id-column or --no-id-column")
    assert load(source, id_column=False)["x"].tolist() == [[2, 0.5], [0, 1.5], [1, 2.5]]
    assert load(source, id_column=True)["x"].tolist() == [[1.5], [2.5], [0.5]]
    assert load({"features": save("o.csv", f"{header}0,0.5\n1,1.5\n2,2.5\n")})["x"].tolist() == [[0.5], [1.5], [2.5]]


def test_a_matrix_with_fewer_nodes_than_the_features(load):
    store = load({"edges": scipy.sparse.eye(4, format="csr"), "features": np.ones((6, 2), np.float32)})
    assert "matrix of 4 nodes, but there are 6" in store.notes


def test_a_registry_number_is_never_the_label(load, refused, save):
    edges = save("edges.csv", "0,1\n1,2\n2,0\n")
    labels = save("y.csv", "id,facebook_id,page_name,page_type\n0,1450001,Ash,tv\n1,19,Elm,firm\n2,5680,Oak,tv\n")
    store = load({"edges": edges, "labels": labels})
    assert store["y"].tolist() == [1, 0, 1] and "skipped facebook_id" in store.notes
    save("y.csv", labels.read_text().replace("facebook_id", "registry"))
    refused({"edges": edges, "labels": labels}, "--column label=registry or --column label=page_type")
    assert load({"labels": labels}, columns={"label": "page_type"})["y"].tolist() == [1, 0, 1]


def test_lists_in_cells_do_not_hide_the_delimiter(load, save):
    text = 'movieId,title,genres,year\n1,Up,Comedy|Drama,2009\n2,"Her, again",Drama|Romance,2013\n3,It,A|B|C,2017\n'
    assert load({"features": save("movies.csv", text)})["x"].tolist() == [[2009], [2013], [2017]]


@pytest.mark.parametrize("header", ["film_id,user_id", "Film,User", "title,userId", "film,who"])
def test_node_types_find_their_columns(load, save, header):
    store = load(save("r.csv", f"{header},rating\n70,1,5\n80,1,4\n"), node_types="user,film")
    assert store.edges("user/to/film") == [(1, 70), (1, 80)]


def test_two_edges_with_times_are_not_taken_for_two_lines(load, refused, save):
    path = save("day.csv", "1,11,5,978300760\n1,66,3,978302109\n")
    refused({"edges": path}, "--edges-format list")
    assert load({"edges": path}, columns={"time": 4}).edges() == [(1, 11), (1, 66)]


def test_labels_for_other_nodes_than_the_edges(load, refused, save):
    labels = save("y.csv", "id,label,new_id\n1450,1,2\n4400,0,0\n6100,1,1\n")
    source = {"edges": save("edges.csv", "0,1\n1,2\n2,0\n"), "labels": labels}
    refused(source, "no id in .* occurs in .*--column id=NAME")
    load(source, columns={"id": "new_id"}).holds({"graph": RING, "y": [0, 1, 1]})


def test_a_row_of_totals_is_pointed_out(load, save):
    assert "line 4: 'Total' became a node" in load({"features": save("n.csv", "id,a\nana,1\nbo,2\nTotal,3\n")}).notes


def test_a_class_may_be_named_none(load, save):
    store = load({"labels": save("y.csv", "id,label\n0,none\n1,mild\n2,\n3,None\n4,NA\n")})
    assert store.texts("class_name") == ["None", "mild", "none"] and store["y"].tolist() == [2, 1, -1, 0, -1]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("train_mask,val_mask,test_mask", ["1,0,0", "1,0,0", "0,1,0", "0,0,1"]),
        ("is_train,IS_VALID,isTest", ["True,False,False", "true,false,false", "False,True,False", "FALSE,FALSE,TRUE"]),
        ("split", ["train", "Training", "dev", "TEST"]),
    ],
)
def test_a_split_is_never_a_feature(load, save, header, cells):
    text = f"id,{header},a,b\n" + "".join(f"{n},{cell},{n}.5,1\n" for n, cell in enumerate(cells))
    x = [[n + 0.5, 1] for n in range(4)]
    load({"features": save("n.csv", text)}).holds({"x": x, "train_idx": [0, 1], "val_idx": [2], "test_idx": [3]})


def test_masks_in_every_form(load, refused, save):
    x = np.ones((6, 2), np.float32)
    masks = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]], bool)
    for key, mask in [("train_mask", masks), ("train_mask", masks.T), ("train_masks", masks)]:
        store = load({"x": x, key: mask})
        assert store["train_idx"].tolist() == [0, 1, 2] and "2 splits" in store.notes
    assert load({"x": x, "train": save("train.txt", "1\n1\n1\n0\n0\n0\n")})["train_idx"].tolist() == [0, 1, 2]
    refused({"x": x, "test_mask": masks[0, :4]}, r"mask of shape \(4,\), but there are 6 nodes")


@pytest.mark.parametrize("cell", ['"[{}, {}]"', '"{},{}"', "[{} {}]", "{} {}", "{};{}", '"({}, {})"', '"[{}\n {}]"'])
def test_a_vector_in_one_cell(load, save, cell):
    text = "id,feature,label\n" + "".join(f"{n},{cell.format(n, n + 0.5)},{n % 2}\n" for n in (2, 0, 1))
    load({"features": save("n.csv", text)}).holds({"x": [[0, 0.5], [1, 1.5], [2, 2.5]], "y": [0, 1, 0]})


def test_a_ragged_vector_names_its_line(refused, save):
    refused({"features": save("n.csv", 'id,v\n0,"[1, 2]"\n1,"[1, 2, 3]"\n')}, "line 3.*first row has 2 values")


def test_a_skipped_cell_may_span_lines(load, save, tiny_chunks):
    frame = pd.DataFrame({"id": range(4), "bio": ['a "b",\n\n# c', "d", "e\r\nf" * 30, "g"], "age": [1, 2, 3, 4]})
    store = load({"features": save("n.csv", frame.to_csv(index=False))})
    assert store["x"].tolist() == [[1], [2], [3], [4]] and "skipped bio" in store.notes


def test_ids_that_count_from_one(load, save):
    edges = save("A.txt", "1, 2\n2, 3\n3, 1\n")
    labels = save("node_labels.txt", "5\n6\n7\n")
    store = load({"edges": edges, "labels": labels})
    store.holds({"graph": RING, "y": [5, 6, 7], "original_id": [1, 2, 3]})
    assert "--one-based" in store.notes
    store = load({"edges": save("few.txt", "1, 2\n2, 1\n"), "labels": labels}, one_based=True)
    store.holds({"graph": [[0, 1], [1, 0]]}, only=False)


def test_a_tu_folder_is_named(refused, save):
    for leaf in ("A", "graph_indicator", "graph_labels", "node_labels"):
        folder = save(f"TOY/TOY_{leaf}.txt", "1, 2\n" if leaf == "A" else "1\n1\n").parent
    refused(folder, "set of many graphs.*--edges")


def test_numbers_and_names_among_ids_without_a_header(load, save):
    save("g/toy.cites", "11\t12\n12\tmoss99\n")
    folder = save("g/toy.content", "11\t0\t1\tAI\n12\t1\t1\tDB\n13\t0\t0\tAI\nmoss99\t1\t0\tDB\n").parent
    store = load(folder, text_ids=True)
    assert store.edges() == [("11", "12"), ("12", "moss99")] and store["x"].tolist() == [[0, 1], [1, 1], [0, 0], [1, 0]]


def test_each_node_type_has_its_own_ids(load, save):
    store = load(save("users.csv", "id,age\nbo,30\nana,20\n"), name="user/x")
    store = load(save("items.csv", "id,price\n70,1\n50,2\n"), store.path, name="item/x")
    store = load({"edges": save("buys.csv", "user,item\nbo,50\n")}, store.path, name="user/buys/item")
    assert store.texts("user/original_id") == ["ana", "bo"] and store["item/original_id"].tolist() == [50, 70]
    store.holds({"user/buys/item": [[1], [0]], "user/x": [[20], [30]], "item/x": [[2], [1]]}, only=False)
