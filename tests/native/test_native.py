"""Builds and runs each C program here: with sanitizers, or by FEATUREDB_CROSS_CC under FEATUREDB_EMULATOR."""

import errno
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import xxhash
from cases import skip_or_fail
from scenarios import CAMPAIGN

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
EMULATOR = shlex.split(os.environ.get("FEATUREDB_EMULATOR", ""))
COMPILER = shlex.split(
    os.environ.get("FEATUREDB_CROSS_CC", "cc -fsanitize=address,undefined -fno-sanitize-recover=all")
)
COMPILER += ["-std=gnu11", "-O1", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra", "-Werror", "-I", CSRC]
ROUNDS = 5000 if CAMPAIGN else 300


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    if subprocess.run([*COMPILER, "-xc", "-"], input=b"int main(void) { return 0; }", cwd=folder).returncode:
        skip_or_fail("the C compiler has no sanitizer runtime")
    for source in CSRC.rglob("*.c"):
        subprocess.run([*COMPILER, "-c", source, "-o", f"{source.stem}.o"], cwd=folder, check=True)

    def run(name, rounds, given=b"", without_ring=False):
        objects = [path for path in folder.glob("*.o") if not (without_ring and path.stem == "queue_uring")]
        others = ["-DFDB_NO_IO_URING", CSRC / "io/queue_uring.c"] * without_ring
        subprocess.run([*COMPILER, HERE / f"{name}.c", *objects, *others, "-lm", "-o", folder / name], check=True)
        done = subprocess.run([*EMULATOR, folder / name, str(rounds)], input=given, capture_output=True, cwd=folder)
        assert (done.returncode, done.stderr) == (0, b"")
        return [[int(word) for word in line.split()] for line in done.stdout.splitlines()]

    return run


def test_the_c_programs(run, rng, ring):
    """One test, so that the sources are compiled once however the tests are spread."""
    assert run("faulty_reads", ROUNDS) == run("faulty_writes", ROUNDS) == []
    assert run("real_queues", 20) == [[errno.ENOSYS if EMULATOR else 0, 0, 0]]
    assert run("real_queues", 2, without_ring=True) == [[errno.ENOSYS, 0, 0]]
    [[highest]] = run("vector_decoding", 20_000)
    assert highest >= bool(EMULATOR)
    pages = [rng.bytes(4096) for _ in range(20)]
    sums = [xxhash.xxh3_64_intdigest(page, 2**40 + number) for number, page in enumerate(pages)]
    assert run("page_hashes", len(pages), b"".join(pages)) == [[level, *sums] for level in range(highest + 1)]


def test_headers_without_io_uring_stop_the_build(tmp_path):
    (tmp_path / "linux").mkdir()
    (tmp_path / "linux" / "io_uring.h").write_text("")
    done = subprocess.run(
        ["cc", "-I", tmp_path, "-I", CSRC, "-fsyntax-only", CSRC / "io/queue_uring.c"], capture_output=True, text=True
    )
    assert done.returncode and "CFLAGS=-DFDB_NO_IO_URING" in done.stderr


def test_a_part_includes_only_those_before_it():
    parts = re.findall(r'#include "(\w+)/api.h"', (CSRC / "fdb.h").read_text())
    assert sorted(parts) == sorted(path.name for path in CSRC.iterdir() if path.is_dir())
    for path in CSRC.glob("*/*.[ch]"):
        allowed = parts[: parts.index(path.parent.name) + 1]
        included = re.findall(r'#include "([^/"]+)', path.read_text())
        assert set(included) <= set(allowed), path
