"""Codecs through the importer, the exporter and the command."""

import numpy as np
import pytest
import scipy.sparse
from cases import assert_same
from featuredb_tools import upkeep
from featuredb_tools.cli import main

import featuredb as fdb
from featuredb._sizes import format_size
from featuredb.codecs import CODECS
from featuredb.codecs.entries import Entries
from featuredb.ingest import import_data


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_import_convert_and_export_agree(draw, codec, capsys):
    assert tuple(CODECS) == upkeep.CODECS
    np.save("x.npy", draw(500))
    assert main(["import", "--features", "x.npy", "a.fdb", "--codec", codec]) == 0
    assert ("changed the values" in capsys.readouterr().err) == CODECS[codec].is_lossy
    assert main(["import", "--features", "x.npy", "b.fdb"]) == main(["convert", "b.fdb", "x", codec.upper()]) == 0
    assert main(["export", "a.fdb", "out", "x"]) == main(["head", "a.fdb", "x"]) == 0
    assert_same(np.load("out/x.npy"), fdb.open("b.fdb")["x"][:])
    capsys.readouterr()
    assert main(["info", "a.fdb"]) == 0
    told = capsys.readouterr().out
    assert f"{format_size(fdb.open('a.fdb')['x'].stored_bytes)} as {codec} (" in told
    assert ("error at most" if CODECS[codec].is_lossy else "exact") in told


@pytest.mark.parametrize("codec", ["sparse", "bits"])
def test_sparse_input_stays_sparse(rng, monkeypatch, codec):
    matrix = scipy.sparse.random(3000, 500, 0.01, "csc", random_state=0, data_rvs=np.ones)
    scipy.sparse.save_npz("x.npz", matrix)
    monkeypatch.setattr(Entries, "dense", None)
    monkeypatch.setattr("featuredb.ingest.formats.sparse._BUCKET_ENTRIES", 1000)
    import_data({"features": "x.npz"}, "g.fdb", codec=codec, dtype="float16")
    assert_same(fdb.open("g.fdb")["x"][:], matrix.toarray().astype(np.float16))


@pytest.mark.parametrize(("scale", "codec"), [(1, "bits"), (2, "sparse")])
def test_an_import_stays_dense_and_says_what_it_could_save(rng, scale, codec):
    rows = np.float32(rng.random((2000, 300)) < rng.random((2000, 1)) ** 20) * scale
    (note,) = import_data({"features": rows}, "g.fdb").notes
    import_data({"features": rows}, "small.fdb", codec=codec)
    assert fdb.open("g.fdb")["x"].codec is None
    assert f"`codec={codec!r}` it would take {format_size(fdb.open('small.fdb')['x'].stored_bytes)}" in note
    assert import_data({"features": rows + 0.5}, "dense.fdb").notes == []


def test_a_schema_keeps_the_codec_and_an_append_follows_the_table(tmp_path):
    (tmp_path / "a.csv").write_text("id,f0,f1\nann,0,1\nbob,1,0\n")
    (tmp_path / "b.csv").write_text("id,f0,f1\nbob,1,1\ncyd,0,0\n")
    (tmp_path / "s.yaml").write_text(import_data({"features": "a.csv"}, "g.fdb", codec="bits", dry_run=True).schema)
    import_data(None, "g.fdb", schema="s.yaml")
    with pytest.raises(fdb.InvalidInputError, match="`append=True` cannot change"):
        import_data({"features": "b.csv"}, "g.fdb", append=True, codec="sparse")
    import_data({"features": "b.csv"}, "g.fdb", append=True)
    x = fdb.open("g.fdb")["x"]
    assert x.codec == "bits" and x[:].tolist() == [[0, 1], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ({"features": "x.npy"}, {"codec": "int8", "attach": True}, "`attach=True`"),
        ({"features": "x.npy"}, {"codec": "zip"}, "`codec=` is"),
        ({"features": "x.npy"}, {"codec": "bits", "dry_run": True}, "row 0, column 2"),
        ({"edges": np.array([[0, 1, 2], [1, 2, 0]])}, {"codec": "int8"}, "has none"),
    ],
)
def test_a_codec_is_honoured_or_refused(tmp_path, source, options, words):
    np.save("x.npy", np.arange(6.0).reshape(2, 3))
    with pytest.raises(fdb.InvalidInputError, match=words):
        import_data(source, "g.fdb", **options)
    assert not (tmp_path / "g.fdb").exists()


def test_coauthor_physics_fits_in_20_mb(real_data):
    path = real_data / "coauthor-physics" / "ms_academic_phy.npz"
    import_data(path, "g.fdb", codec="sparse")
    parts = np.load(path)
    x = fdb.open("g.fdb")["x"]
    matrix = scipy.sparse.csr_matrix(tuple(parts[f"attr_{part}"] for part in ("data", "indices", "indptr")), x.shape)
    assert x.stored_bytes < 20e6
    assert_same(x[::17], matrix[::17].toarray())
