import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import numpy as np
import pyarrow.parquet as pq
import pytest
from featuredb_tools import doctor, gpu
from featuredb_tools.cli import main

import featuredb as fdb

COMMANDS = [
    "import",
    "export",
    "info",
    "head",
    "verify",
    "compact",
    "convert",
    "propagate",
    "gc",
    "tag",
    "doctor",
    "report",
    "explain",
    "bench",
]
X = np.arange(24, dtype=np.float32).reshape(6, 4) / 2


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in the test's folder, check its exit status, and return (stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, status=0):
        try:
            result = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            result = stop.code
        out, err = capsys.readouterr()
        assert result == status, err
        return out, err

    return cli


@pytest.fixture
def db(tmp_path):
    with fdb.open(tmp_path / "g.fdb", mode="a") as db:
        with db.write() as tx:
            tx.put("x", X)
            tx.put_graph("graph", np.array([[1, 2, 3], [0, 0, 5]]), num_nodes=6)
        yield db


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(cli, command):
    assert re.search(rf"examples?:\n  featuredb {command} ", cli(command, "--help")[0])
    assert command in cli("--help")[0]


def test_import_from_parts_with_flags_anywhere(cli, tmp_path):
    (tmp_path / "e.csv").write_text("0,1\n1,2\n")
    np.save("x.npy", X)
    np.save("y.npy", [0, 1, 1, 0, np.nan, 1])
    parts = ["--edges", "e.csv", "--features", "x.npy", "--labels", "y.npy"]
    out, err = cli("import", *parts, "new.fdb", "--undirected", "--split", "0.6,0.2,0.2", "--dtype", "float16")
    assert re.search(r"x +6 x 4 +float16 +48 B", out) and re.search(r"graph +6 +4 ", out) and err == ""
    assert len(fdb.open("new.fdb")["train_idx"]) == 3
    np.savez("more.npz", a=X)
    cli("import", "more.npz", "--key", "x=a", "--replace", "new.fdb")
    assert fdb.open("new.fdb")["x"].dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("import absent.csv new.fdb", 1, "absent.csv: no such file"),
        ("import new.fdb", 1, "either SOURCE DB"),
        ("import a b --edges c", 1, "either SOURCE DB"),
        ("import g.fdb g.fdb", 1, "both the source and the store"),
        ("import a new.fdb --key x", 2, "'x' is not NAME=KEY"),
        ("import a new.fdb --dim 0", 1, "at least 1, not 0"),
        ("head g.fdb nope", 1, "nope"),
        ("head g.fdb x -n -1", 2, "'-1' is not a whole number"),
        ("head g.fdb x --start 6", 1, "past the end of x"),
        ("export g.fdb /dev/null/out", 1, "/dev/null/out: Not a directory"),
        ("doctor absent", 1, "absent: no such folder"),
        ("frobnicate", 2, "invalid choice"),
        *((f"{command} new.fdb", 1, "new.fdb") for command in ("info", "head", "verify", "compact", "gc")),
    ],
)
def test_an_error_is_one_line_and_creates_nothing(cli, db, arguments, status, message):
    out, err = cli(*arguments.split(), status=status)
    assert out == "" and err.count("\n") == 1 and message in err
    assert os.listdir() == ["g.fdb"]


def test_a_dry_run_a_schema_and_the_next_day(cli, tmp_path):
    (tmp_path / "mon.csv").write_text("payee,payer,sum\nbo,ana,5\n")
    (tmp_path / "tue.csv").write_text("sum,payer,payee\n7,zoë,ana\n")
    schema, _ = cli("import", "mon.csv", "--dry-run", "--column", "weight=sum")
    assert sorted(os.listdir(tmp_path)) == ["mon.csv", "tue.csv"] and "src: payer" in schema
    (tmp_path / "schema.yaml").write_text(schema)
    cli("import", "--schema", "schema.yaml", "g.fdb")
    assert "added 1 new nodes" in cli("import", "tue.csv", "g.fdb", "--schema", "schema.yaml", "--append")[1]
    cli("export", "g.fdb", "out.parquet", "graph")
    assert pq.read_table("out.parquet").to_pydict() == {"src": ["ana", "zoë"], "dst": ["bo", "ana"], "weight": [5, 7]}

    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "featuredb_tools", "head", "g.fdb", "original_id"]
    assert rb"zo\xeb" in subprocess.run(command, env=ascii_only, capture_output=True, check=True).stdout


def test_info(cli, db):
    out, _ = cli("info", db.path)
    assert re.search(r"x +6 x 4 +float32 +96 B", out) and re.search(r"graph +6 +3 +0.5 +2 ", out)
    assert json.loads(cli("info", db.path, "--json")[0]) == db.info()


def test_info_loads_nothing_heavy(db):
    script = "import sys; from featuredb_tools.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", script, "info", db.path], check=True, capture_output=True, text=True)
    assert not {"torch", "scipy", "pyarrow", "matplotlib", "datasketch", "featuredb.ingest"} & set(out.stdout.split())


def test_head(cli, db):
    out, _ = cli("head", db.path, "x", "-n", 2, "--start", 1, "--width", 3)
    assert out.splitlines()[1:] == ["  1: 2.0 2.5 3.0 ... (4 in all)", "  2: 4.0 4.5 5.0 ... (4 in all)"]
    assert cli("head", db.path, "graph", "-n", 2)[0].splitlines()[1:] == ["  0 <- 1 2", "  1 <-"]


def test_text_from_files_cannot_steer_the_terminal(cli, tmp_path):
    (tmp_path / "e.csv").write_text("\x1b[2JTitle\nsource,target\n\x1b[31mred,blue\n")
    _, err = cli("import", "e.csv", "new.fdb")
    out, _ = cli("head", "new.fdb", "original_id")
    assert "\x1b" not in out + err and r"0: \x1b[31mred" in out and "1: blue" in out


def test_verify_reports_a_damaged_page(cli, db):
    assert cli("verify", db.path)[0].endswith(": ok\n")
    path = next(path for path in db.path.rglob("*") if path.is_file() and X.tobytes() in path.read_bytes())
    path.chmod(0o600)
    path.write_bytes(path.read_bytes().replace(X.tobytes(), (X + 1).tobytes()))
    assert path.name in cli("verify", db.path, status=1)[0]
    report = json.loads(cli("verify", db.path, "--json", status=1)[0])
    assert report["ok"] is False and path.name in report["problems"][0]


def test_compact_then_gc(cli, db):
    with db.write() as tx:
        tx.append("x", X)
        tx.update("x", [0], X[:1] + 1)
    assert "2 segments, 1 update" in cli("info", db.path)[0]
    assert cli("compact", db.path)[0] == "merged 3 segments and updates into 1\n"
    assert cli("gc", db.path)[0] != "freed 0 Bytes\n"
    assert cli("gc", db.path)[0] == "freed 0 Bytes\n"
    assert np.array_equal(db["x"].view(), [X[0] + 1, *X[1:], *X])


def test_an_import_counts_its_rows_and_asks_in_flags(cli, tmp_path):
    (tmp_path / "tags.csv").write_text("src,dst\nana,bo\n\n#tag,ana\n")
    assert main(["import", "tags.csv", "tags.fdb"]) == 1
    out, err = cli("import", "tags.csv", "tags.fdb", "--no-comments")
    assert "pass --comments or --no-comments" in err and out.endswith("2 rows read, 2 stored\n")


def test_export(cli, db):
    assert cli("export", db.path, "out", "x")[0] == "out/x.npy\n"
    assert np.array_equal(np.load("out/x.npy"), X)


def test_doctor_measures_and_cleans_up(cli):
    out, _ = cli("doctor")
    assert re.search(r"(?s)io_uring .*O_DIRECT .*memory .*bandwidth +[\d,.]+ .iB/s.*IOPS +[\d,]+ requests/s", out)
    assert os.listdir() == []


def test_doctor_advises_only_where_something_is_wrong():
    good = {"io_uring": None, "o_direct": None, "memory_limit": 64 << 30, "bandwidth": 3e9, "iops": 4e5}
    bad = {"io_uring": "EPERM", "o_direct": "EINVAL", "memory_limit": 2 << 30, "bandwidth": 1e8, "iops": 200}
    for word in ("seccomp", "ext4", "raise the limit", "NVMe", "Scattered reads are slow"):
        assert word in str(doctor.findings(bad, 64 << 30)) and word not in str(doctor.findings(good, 64 << 30))


def test_doctor_names_a_limit_on_the_address_space(tmp_path):
    command = f"ulimit -v {3 << 20}; exec {sys.executable} -m featuredb_tools doctor"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    out = subprocess.run(["sh", "-c", command], cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "3.0 GiB, the address space that `ulimit -v` allows" in out


def test_tags_are_made_listed_read_and_dropped(cli, db):
    assert cli("tag", db.path)[0] == "no tags\n"
    assert cli("tag", db.path, "week51")[0] == "week51 names commit 1\n"
    assert "exists" in cli("tag", db.path, "week51", status=1)[1]
    with db.write() as tx:
        tx.put("x", -X)
        tx.add_edges("graph", [[4], [0]])
        tx.remove_edges("graph", [0])
    assert re.search(
        r"3 levels, 1 removed\n\nnode type .*\nnodes +\d+  rows\n\ntag .*\nweek51 +1  20\S+Z  4.0 KiB  4.0 KiB",
        cli("info", db.path)[0],
    )
    assert cli("compact", db.path)[0] == "merged 3 levels of edges into 1\n"
    cli("gc", db.path)
    assert "0 <- 1 2\n" in cli("head", db.path, "graph", "--tag", "week51")[0]
    assert "0 <- 2 4\n" in cli("head", db.path, "graph")[0]
    cli("export", db.path, "out", "x", "--tag", "week51")
    assert np.array_equal(np.load("out/x.npy"), X)
    assert "week51" in cli("tag", db.path)[0]
    assert "need the tag's name" in cli("tag", db.path, "--drop", status=1)[1]
    cli("tag", db.path, "week51", "--drop")
    assert "no tag 'week51'" in cli("tag", db.path, "week51", "--drop", status=1)[1]


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(tmp_path):
    np.save(tmp_path / "x.npy", X)
    command = [sys.executable, "-m", "featuredb_tools", "import", tmp_path / "x.npy", tmp_path / "g.fdb", "--replace"]
    assert subprocess.run(command, check=True, capture_output=True).stderr == b""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=terminal)
    os.write(terminal, b"end")
    assert b"x:   0%" in os.read(screen, 4096)


def test_a_closed_pipe_ends_quietly(db):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "featuredb_tools", "head", db.path]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_doctor_checks_a_device_against_the_cpu(tmp_path, capsys, monkeypatch):
    assert main(["doctor", str(tmp_path), "--gpu", "--device", "cpu", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert len(results) == 13 and set(results.values()) == {"ok"} and not list(tmp_path.iterdir())
    monkeypatch.setattr("featuredb.codecs.scaled.Int4._decoded", lambda _, codes, dtype, __: codes.to(dtype))
    monkeypatch.setattr("featuredb_tools.gpu._CHECKS", gpu._CHECKS[:8])
    assert main(["doctor", str(tmp_path), "--gpu", "--device", "cpu"]) == 1
    assert [line.split("  ")[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line] == [
        "stream of int4"
    ]
    assert main(["doctor", "--gpu", "--device", "cuda:99"]) == 1 and "cuda:99" in capsys.readouterr().err
