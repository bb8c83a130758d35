"""Imports from URLs and exports to them, against the same files on disk."""

import errno
import gzip
import io
import traceback
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from featuredb_tools.cli import main
from remotes import data_of, holds

import featuredb as fdb
from featuredb.ingest import Edges, Nodes, export_data, import_data
from featuredb.ingest.assemble import prepare
from featuredb.ingest.base import urlpath
from featuredb.ingest.export import arrays, parquet

EDGES = "src,dst,weight\nana,bo,1\nbo,cy,2\ncy,ana,3\n"
USERS = pa.table({"id": ["cy", "ana", "bo"], "age": [3.0, 1.0, 2.0]})


def below(url, name):
    return url.replace("?", f"/{name}?", 1)


def upload(folder, url):
    files, root = pyarrow.fs.FileSystem.from_uri(url)
    for name, data in on_disk(folder).items():
        with files.open_output_stream(f"{root}/{name}", compression=None) as file:
            file.write(data)


def on_disk(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def objects(url):
    files, root = pyarrow.fs.FileSystem.from_uri(url)
    listed = files.get_file_info(pyarrow.fs.FileSelector(root, recursive=True, allow_not_found=True))
    return {info.path[len(root) + 1 :]: files.open_input_file(info.path).read() for info in listed if info.is_file}


def assert_no_secret(told):
    if isinstance(told, BaseException):
        told = "".join(traceback.format_exception(told.with_traceback(None))) + repr(told)
    assert "secret" not in told and "AKID" not in told


@pytest.fixture
def inputs(tmp_path, s3):
    folder = tmp_path / "inputs"
    (folder / "parts" / "edges").mkdir(parents=True)
    (folder / "edges.csv.gz").write_bytes(gzip.compress(EDGES.encode()))
    (folder / "parts" / "edges" / "part-0.csv").write_text(EDGES)
    (folder / "parts" / "edges" / "part-1.csv").write_text("src,dst,weight\nbo,ana,4\n")
    pq.write_table(USERS, folder / "parts" / "nodes.parquet")
    np.save(folder / "x.npy", np.asfortranarray(np.arange(12.0).reshape(4, 3)))
    with zipfile.ZipFile(folder / "g.zip", "w") as archive:
        archive.writestr("edges.csv", EDGES)
    upload(folder, s3)
    return folder


@pytest.mark.parametrize(
    "source_at",
    [
        lambda at: at("edges.csv.gz"),
        lambda at: at("g.zip"),
        lambda at: at("parts"),
        lambda at: {"features": at("x.npy")},
        lambda at: [Nodes(at("parts/nodes.parquet")), Edges(at("parts/edges"))],
    ],
)
def test_an_import_equals_that_of_local_files(inputs, s3, tmp_path, source_at):
    import_data(source_at(lambda name: inputs / name), tmp_path / "local.fdb")
    imported = import_data(source_at(lambda name: below(s3, name)), tmp_path / "url.fdb")
    assert data_of(fdb.open(tmp_path / "url.fdb")) == data_of(fdb.open(tmp_path / "local.fdb"))
    assert_no_secret(f"{imported} {imported.schema}")
    assert not holds(tmp_path / "url.fdb", b"secret") and not holds(tmp_path / "url.fdb", b"AKID")


def test_a_printed_schema_leads_to_the_same_server(inputs, s3, server, tmp_path, monkeypatch):
    schema = import_data(below(s3, "parts"), tmp_path / "a.fdb").schema
    assert (
        schema.count("s3://") == schema.count(f"?region=us-east-1&endpoint_override={server.endpoint}&scheme=http") == 2
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", server.secret)
    (tmp_path / "schema.yaml").write_text(schema)
    import_data(None, tmp_path / "b.fdb", schema=tmp_path / "schema.yaml")
    assert data_of(fdb.open(tmp_path / "b.fdb")) == data_of(fdb.open(tmp_path / "a.fdb"))


def test_datasets(inputs, s3, tmp_path):
    files, root = pyarrow.fs.FileSystem.from_uri(s3)
    users = pyarrow.dataset.dataset(f"{root}/parts/nodes.parquet", filesystem=files)
    edges = pyarrow.dataset.dataset(inputs / "parts" / "edges", format="csv").filter(
        pyarrow.dataset.field("weight") > 1
    )
    for number, source in enumerate([[Nodes(users), Edges(edges)], {"features": users, "edges": edges}]):
        import_data(source, tmp_path / f"{number}.fdb")
        db = fdb.open(tmp_path / f"{number}.fdb")
        assert db["x"][:].tolist() == [[1], [2], [3]] and db["graph/weight"][:].tolist() == [2, 3, 4]


@pytest.mark.parametrize("most_moved", [urlpath.MOST_MOVED_BYTES, 0])
def test_an_export_equals_a_local_one(source, s3, tmp_path, monkeypatch, capsys, most_moved):
    monkeypatch.setattr(urlpath, "MOST_MOVED_BYTES", most_moved)
    export_data(source, tmp_path / "out")
    assert main(["export", str(source.path), s3]) == 0
    assert_no_secret("".join(capsys.readouterr()))
    assert objects(s3) == on_disk(tmp_path / "out")
    import_data(s3, tmp_path / "back.fdb")
    assert data_of(fdb.open(tmp_path / "back.fdb"))["tables"] == data_of(source)["tables"]
    with pytest.raises(fdb.InvalidInputError, match=r"s3://bucket/store-\d+/x\.npy exists"):
        export_data(source, s3, ["x"])


def failing_after(function, count):
    calls = iter(range(count))

    def call(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return function(*arguments)

    return call


def test_an_interrupted_folder_is_refused(source, s3, tmp_path, monkeypatch):
    for place in (s3, tmp_path / "out"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(arrays, "exported_rows", failing_after(arrays.exported_rows, 1))
            export_data(source, place)
        export_data(source, place, ["x"], replace=True)
        with pytest.raises(fdb.InvalidInputError, match="an export that did not finish"):
            import_data(place, tmp_path / "back.fdb")
        export_data(source, place, replace=True)
        assert import_data(place, tmp_path / "back.fdb", dry_run=True).tables == ["x", "y"]


def test_an_interrupted_parquet_file_leaves_the_old_one(source, s3, monkeypatch):
    url = below(s3, "y.parquet")
    export_data(source, url, ["y"])
    before = objects(s3)
    assert pq.read_table(io.BytesIO(before["y.parquet"]))["y"].to_pylist() == list(range(600))
    monkeypatch.setattr(parquet, "CHUNK_ROWS", 100)
    monkeypatch.setattr(parquet, "exported_rows", failing_after(parquet.exported_rows, 3))
    with pytest.raises(KeyboardInterrupt):
        export_data(source, url, ["y"], replace=True)
    assert objects(s3) == before


def assert_refused(call, kind, match):
    with pytest.raises(kind, match=match) as caught:
        call()
    assert_no_secret(caught.value)
    return caught.value


def test_refusals(inputs, source, server, s3, tmp_path):
    db = tmp_path / "new.fdb"
    before = objects(s3)
    nowhere = server.url("nowhere/e.parquet")
    assert_refused(lambda: import_data(below(s3, "no.csv"), db), fdb.NotFoundError, r"no\.csv: no such file")
    assert_refused(lambda: import_data(below(s3, "x.npy"), db, attach=True), fdb.InvalidInputError, "cannot attach")
    assert_refused(lambda: import_data([Edges(nowhere)], db), fdb.StorageError, "the bucket does not exist")
    assert_refused(lambda: export_data(source, nowhere), fdb.StorageError, "the bucket does not exist")
    server.request("POST", "moto-api/reset-auth", b"0")
    try:
        for call in (lambda: import_data(s3, db), lambda: export_data(source, below(s3, "out"), replace=True)):
            assert assert_refused(call, fdb.StorageError, "credentials were refused").errno == errno.EACCES
    finally:
        server.request("POST", "moto-api/reset-auth", b"inf")
    assert not db.exists() and objects(s3) == before


def test_a_part_of_a_delta_table(inputs, s3, tmp_path):
    (inputs / "parts" / "_delta_log").mkdir()
    (inputs / "parts" / "_delta_log" / "0.json").write_text("{}")
    upload(inputs, s3)
    edges = [Edges(below(s3, "parts/edges"))]
    assert_refused(lambda: import_data(edges, tmp_path / "g.fdb"), fdb.InvalidInputError, "layout of Delta")


def test_an_object_that_changes(inputs, s3, tmp_path, monkeypatch):
    np.save(inputs / "x.npy", np.ones((5, 3)))
    monkeypatch.setattr(prepare, "finish", lambda *_: upload(inputs, s3))
    assert_refused(lambda: import_data(below(s3, "x.npy"), tmp_path / "g.fdb"), fdb.InvalidInputError, "was changed")
    assert not (tmp_path / "g.fdb").exists()
