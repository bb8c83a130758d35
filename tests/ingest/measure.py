"""Measures `featuredb import` on a large generated file. Usage: measure.py KIND FOLDER [SIZE [OTHER]]

npz and edges print the command's peak resident memory, and npy its time over the faster of two synced copies; their
SIZE is in GB. names, urls and uneven are edge lists with text ids, whose SIZE is in millions of edges. Each OTHER is
the `featuredb` command of another version, which then takes turns with this one on an edge list.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import featuredb as fdb

BLOCK = np.random.default_rng(0).integers(0, 4, (4096, 256)).astype(np.float32)


def write_npy(file, byte_count):
    blocks = -(-byte_count // BLOCK.nbytes)
    header = {"descr": "<f4", "fortran_order": False, "shape": (blocks * len(BLOCK), BLOCK.shape[1])}
    np.lib.format.write_array_header_1_0(file, header)
    for _ in range(blocks):
        file.write(BLOCK.data)


def write_edges(file, byte_count):
    """60 million possible ids with gaps, about Friendster's count, and skewed in-degrees."""
    rng = np.random.default_rng(0)
    count = 0
    while file.tell() < byte_count:
        src = rng.integers(0, 60_000_000, 500_000) * 3
        dst = (rng.random(500_000) ** 3 * 60_000_000).astype(int) * 3
        pyarrow.csv.write_csv(
            pa.table([src, dst], ["src", "dst"]), file, pyarrow.csv.WriteOptions(include_header=False)
        )
        count += len(src)
    return count


def write_names(file, count, kind):
    """A node for every five edges. Ids have about 12 bytes, or 100 as urls; among the uneven, a few have 1,000."""
    rng = np.random.default_rng(0)
    nodes = count // 5

    def named(ids):
        texts = pa.array(ids * 2654435761 % 2**32).cast(pa.string())
        prefix = "https://example.org/" + "people/" * 10 if kind == "urls" else "u_"
        prefixes = pc.if_else(pa.array((ids % 1_000_000 == 999) & (kind == "uneven")), "x" * 990, prefix)
        return pc.binary_join_element_wise(prefixes, texts, "")

    file.write(b"src,dst\n")
    for _ in range(count // 100_000):
        src = rng.integers(0, nodes, 100_000)
        dst = (rng.random(100_000) ** 3 * nodes).astype(int)
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(pa.table([named(src), named(dst)], ["src", "dst"]), file, options)


def edge_list(kind, folder, size, others):
    source = folder / "edges.csv"
    db = folder / "g.fdb"
    count = int(size * 1e6)
    with source.open("wb") as file:
        if kind == "edges":
            count = write_edges(file, size * 1e9)
        else:
            write_names(file, count, kind)
    print(f"{count:,} edges")
    commands = [[other] for other in others] + [[sys.executable, "-m", "featuredb_tools"]]
    for command in commands * (3 if others else 1):
        seconds, cpu_seconds, peak = run(*command, "import", source, db)
        graph = fdb.open(db).graph("graph")
        assert graph.num_edges == count
        print(f"{command[0]}: {graph.num_nodes:,} nodes, {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak:.0f} MiB")
        shutil.rmtree(db)


def run(*command):
    """Seconds, CPU seconds and peak MiB."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def synced_copy(source, *flags):
    seconds = run("dd", f"if={source}", f"of={source}.copy", "bs=8M", "conv=fsync", "status=none", *flags)[0]
    os.unlink(f"{source}.copy")
    return seconds


def main(kind, folder, byte_count):
    source = folder / f"source.{kind}"
    db = folder / "g.fdb"
    command = [sys.executable, "-m", "featuredb_tools", "import", source, db]
    with source.open("wb") as file:
        if kind == "npz":
            with (
                zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
                archive.open("x.npy", "w", force_zip64=True) as member,
            ):
                write_npy(member, byte_count)
        else:
            write_npy(file, byte_count)
        file.flush()
        os.fsync(file.fileno())

    if kind == "npy":
        ratios = []
        for _ in range(3):
            buffered = synced_copy(source)
            direct = synced_copy(source, "oflag=direct")
            seconds = run(*command)[0]
            shutil.rmtree(db)
            ratios.append(seconds / min(buffered, direct))
            print(f"import {seconds:.2f} s; synced copy {buffered:.2f} s, or with O_DIRECT {direct:.2f} s")
        print(f"median ratio {statistics.median(ratios):.2f}")
        return
    _, cpu_seconds, peak = run(*command)
    assert np.array_equal(fdb.open(db)["x"][-len(BLOCK) :], BLOCK)
    print(f"peak RSS {peak:.0f} MiB, {cpu_seconds:.0f} s of CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as scratch:
        kind = sys.argv[1]
        usual_size = 4 if kind in ("edges", "npy", "npz") else 10
        size = float(sys.argv[3]) if sys.argv[3:] else usual_size
        if kind in ("npy", "npz"):
            main(kind, Path(scratch), int(size * 1e9))
        else:
            edge_list(kind, Path(scratch), size, sys.argv[4:])
