"""Each gives a clear error, changes nothing locally, and shows no secret."""

import errno
import json
import socket
import traceback
from pathlib import Path

import numpy as np
import pyarrow.fs
import pytest
import xxhash
from cases import files_of
from featuredb_tools.cli import main
from remotes import change, holds

import featuredb as fdb
from featuredb import _urls
from featuredb.io import fs


def assert_refused(url, copy, kind, match, **options):
    """Into `copy`, which may be a store, and into a new folder. Returns the error."""
    before = files_of(copy.parent)
    absent = copy.parent / "absent" / "g.fdb"
    for path in (copy, absent):
        with pytest.raises(kind, match=match) as caught:
            fdb.pull(url, path, **options)
        assert_no_secret(caught.value)
    assert files_of(copy.parent) == before and not absent.parent.exists() and not list(copy.glob("tmp-*"))
    return caught.value


def assert_no_secret(error):
    told = "".join(traceback.format_exception(error.with_traceback(None))) + repr(error) + repr(vars(error))
    assert "secret" not in told and "AKID" not in told


def assert_all_refused(source, url, copy, kind, match):
    for call in (source.push, fdb.prune):
        with pytest.raises(kind, match=match) as caught:
            call(url)
        assert_no_secret(caught.value)
    return assert_refused(url, copy, kind, match)


def test_a_missing_bucket(source, server, copy):
    error = assert_all_refused(source, server.url("nowhere/g"), copy, fdb.StorageError, "the bucket does not exist")
    assert error.errno == errno.ENOENT and "cannot pull from s3://nowhere/g: " in str(error)


def test_refused_credentials(source, server, s3, copy):
    source.push(s3)
    server.request("POST", "moto-api/reset-auth", b"0")
    try:
        assert assert_all_refused(source, s3, copy, fdb.StorageError, "credentials were refused").errno == errno.EACCES
    finally:
        server.request("POST", "moto-api/reset-auth", b"inf")


def test_a_server_that_does_not_answer(server, copy, monkeypatch):
    monkeypatch.setenv("AWS_RETRY_MODE", "standard")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = server.url("bucket/g").replace(server.endpoint, f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(fdb.StorageError, match="does not answer") as caught:
            fdb.pull(url, copy)
    assert_no_secret(caught.value)
    assert not copy.parent.exists()


def test_no_store_and_no_tag(source, s3, copy):
    assert_refused(s3, copy, fdb.StorageError, "no store was pushed to s3://bucket/store-")
    source.tag("week1")
    source.push(s3, "week1")
    assert_refused(s3, copy, fdb.NotFoundError, "no tag 'week2'; its tags are 'week1'", tag="week2")
    with pytest.raises(fdb.NotFoundError, match="no tag 'week2'"):
        fdb.prune(s3, ["week1", "week2"])
    with pytest.raises(fdb.NotFoundError, match="no tag 'week2'"):
        source.push(s3, "week2")
    assert fdb.pull(s3, copy, "week1").tags() == ["week1"]


def test_no_secret_is_stored(source, s3, copy):
    source.push(s3)
    fdb.pull(s3, copy)
    files, root = pyarrow.fs.FileSystem.from_uri(s3)
    listed = files.get_file_info(pyarrow.fs.FileSelector(root, recursive=True))
    objects = b"".join(files.open_input_file(info.path).read() for info in listed if info.is_file)
    for needle in (b"secret", b"AKID", b"127.0.0.1"):
        assert len(objects) > 200_000 and needle not in objects
        assert not holds(copy, needle) and not holds(source.path, needle)


DAMAGES = {
    "flipped": (lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], "does not match its checksum"),
    "flipped at the end": (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
    "zeroed": (lambda data: bytes(len(data)), "does not match its checksum"),
    "truncated": (lambda data: data[:-9], "bytes, not|does not match its checksum"),
    "longer": (lambda data: data + bytes(8), "bytes, not|does not match its checksum"),
    "missing": (None, "is missing"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_damaged_object(source, remote, copy, damage, small_pieces):
    source.push(remote)
    fdb.pull(remote, copy)
    before = files_of(remote)
    with source.write() as tx:
        tx.put("z", np.arange(10_000))
    source.push(remote)
    objects = {name: data for name, data in files_of(remote).items() if data and name not in before}
    assert len(objects) == 4  # two pieces, the manifest and the index
    alter, symptom = DAMAGES[damage]
    for name, data in objects.items():
        (remote / name).write_bytes(alter(data)) if alter else (remote / name).unlink()
        assert assert_refused(remote, copy, fdb.CorruptionError, symptom).path == str(remote / name)
        (remote / name).write_bytes(data)


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_a_damaged_object_in_s3(source, s3, copy, damage):
    source.push(s3)
    files, root = pyarrow.fs.FileSystem.from_uri(s3)
    path = max(files.get_file_info(pyarrow.fs.FileSelector(f"{root}/objects")), key=lambda info: info.size).path
    data = files.open_input_file(path).read()
    alter, symptom = DAMAGES[damage]
    files.delete_file(path)
    if alter:
        with files.open_output_stream(path) as file:
            file.write(alter(data))
    assert assert_refused(s3, copy, fdb.CorruptionError, symptom).path == f"s3://{path}"


def test_pieces_that_changed_places(source, remote, copy, small_pieces):
    source.push(remote)
    (second,) = remote.glob("objects/*-1")
    second.write_bytes(second.with_name(second.name[:-1] + "2").read_bytes())
    assert_refused(remote, copy, fdb.CorruptionError, "page 0 of .*-1 does not match")


def rewrite_manifest(remote, alter):
    """Edits it as JSON and seals it again, by docs/format.md alone."""
    (path,) = remote.glob("objects/*-manifest")
    fields = json.loads(path.read_bytes().partition(b"\n")[2])
    alter(fields)
    body = json.dumps(fields).encode()
    path.write_bytes(xxhash.xxh3_64_hexdigest(body, seed=int(path.name.split("-")[1], 16)).encode() + b"\n" + body)


@pytest.mark.parametrize(
    ("fields", "kind", "match"),
    [
        ({"path": "/outside/x.npy"}, fdb.CorruptionError, "names the path '/outside/x.npy', outside the store"),
        ({"relative_path": "../x.npy"}, fdb.CorruptionError, "names the path '../x.npy', outside the store"),
        ({"id": "../../x"}, fdb.CorruptionError, "expected int"),
        ({"id": -1}, fdb.CorruptionError, "out of range"),
        ({"nbytes": 1 << 60}, fdb.StorageError, "the pull needs 1.0 EiB"),
    ],
)
def test_a_manifest_that_names_what_it_may_not(source, remote, copy, fields, kind, match):
    source.push(remote)
    rewrite_manifest(remote, lambda manifest: manifest["tables"]["x"]["segments"][0]["blob"].update(fields))
    assert_refused(remote, copy, kind, match)


def test_a_newer_format(source, remote, copy):
    source.push(remote)
    rewrite_manifest(remote, lambda manifest: manifest.update(format=7))
    assert_refused(remote, copy, fdb.StorageError, "format version 7.*upgrade")


def test_a_full_disk(source, remote, copy, monkeypatch):
    source.push(remote)
    monkeypatch.setattr(fs, "free_bytes", lambda _: 1000)
    assert_refused(remote, copy, fdb.StorageError, "the pull needs .* has only")


def test_local_damage_is_not_pushed(source, remote):
    with open(source.info()["tables"]["x"]["file"], "r+b") as file:
        file.write(b"damage")
    with pytest.raises(fdb.CorruptionError, match="page 0 of"):
        source.push(remote)
    assert not list(remote.glob("log/*"))


def test_folders_of_other_things_are_left_alone(source, remote, db):
    source.push(remote)
    (remote / "objects" / "notes.txt").write_text("mine")
    change(source)
    source.push(remote)
    fdb.prune(remote)
    assert (remote / "objects" / "notes.txt").exists()
    before = files_of(remote.parent)
    for call, match in [
        (lambda: source.push(source.path), "holds other things"),
        (lambda: fdb.pull(remote, remote), "not a featuredb store"),
        (lambda: db.push(remote), "nothing to push"),
        (lambda: source.push(remote, threads=0), "threads"),
        (lambda: source.push(None), "a URL must be text"),
        (lambda: fdb.pull(remote, db.path, copies=True), "copies"),
        (lambda: fdb.pull(remote, db.path, ""), "a name must be"),
        (lambda: fdb.prune(remote, "tag"), "a list of names"),
    ]:
        with pytest.raises(fdb.InvalidInputError, match=match):
            call()
    with db.write(), pytest.raises(fdb.LockedError, match="already writing"):
        fdb.pull(remote, db.path)
    assert files_of(remote.parent) == before


@pytest.mark.parametrize(
    ("user", "ending", "match"),
    [
        ("AKID:very/secret@", "", "write those as %2F"),
        ("AKID:very?secret@", "", "write those as %2F"),
        ("AKID:very#secret@", "", "write those as %2F"),
        ("AKID:very secret@", "", "Cannot parse URI"),
        ("AKID:verysecret@", "&token=secret-too", "Unexpected query parameter"),
    ],
)
def test_a_mistyped_url(source, server, copy, user, ending, match):
    assert_all_refused(source, server.url("bucket/g", user) + ending, copy, fdb.InvalidInputError, match)


def test_other_mistakes_with_a_url(source, s3, copy, capsys):
    assert_all_refused(source, Path(s3), copy, fdb.InvalidInputError, "one slash")
    assert_all_refused(source, s3.replace("s3:", "s4:"), copy, fdb.InvalidInputError, "Unrecognized filesystem")
    assert main(["push", s3, str(source.path)]) == main(["pull", str(source.path), s3]) == 1
    with pytest.raises(SystemExit):
        main(["pull", "--tag", "a", "b", str(copy), s3])
    told = capsys.readouterr().err
    assert told.count("s3://") == 3 and "secret" not in told and "AKID" not in told


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:secr@et@bucket/g?region=x", "s3://bucket/g"),
        ("s3://key:se/cr@et@bucket/g?region=x", "s3://..."),
        ("s3://bucket/me@work", "s3://bucket/me@work"),
        ("abfs://account/box/g?sig=secret#more", "abfs://account/box/g"),
        ("gs://bucket/g?token=a@secret", "gs://..."),
        ("file:///data/me@work/g", "file:///data/me@work/g"),
        ("data/me@work?", "data/me@work?"),
    ],
)
def test_redacting(url, shown):
    assert _urls.redacted(url) == shown
