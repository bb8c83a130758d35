"""Push and pull against `pyarrow.fs.copy_files`, and the bytes that a small change moves."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import featuredb

from .measure import Meter, Row, add_ratio, summary
from .sampling import edges_of
from .workload import Workload

_SHARE = 0.001
_CHUNK_ROWS = 1 << 16
_IO_THREADS = 32  # more than there are files: copy_files shares them with its own background writes
_CHUNKS = {f"copy_files, {count} MiB": count << 20 for count in (8, 64)}
"""Each ratio is to the faster of these."""


def _source(workload: Workload, path: Path) -> featuredb.Database:
    table = featuredb.open(workload.store)[workload.table]
    db = featuredb.open(path, "a")
    with db.write() as tx:
        tx.put("x", (table[at : at + _CHUNK_ROWS] for at in range(0, len(table), _CHUNK_ROWS)))
        if "graph" in featuredb.open(workload.graph_store):
            tx.put_graph("graph", edges_of(workload), featuredb.open(workload.graph_store).graph().num_dst)
    return db


def _grow(db: featuredb.Database) -> None:
    rows = db["x"][: max(1, int(_SHARE * len(db["x"])))]
    with db.write() as tx:
        tx.append("x", rows)
        if "graph" in db:
            nodes = db.graph().num_dst + len(rows)
            edges = np.random.default_rng(0).integers(nodes, size=(2, max(1, int(_SHARE * db.graph().num_edges))))
            tx.add_edges("graph", edges, num_nodes=nodes)


def _measured(work: Callable[..., Any], *arguments: Any, **options: Any) -> dict[str, float]:
    meter = Meter()
    with meter.running():
        work(*arguments, **options)
    result = meter.result()
    del result["peak_rss_bytes"]  # the contenders share a process
    return result


def _compared(case: str, runs: dict[str, list[dict[str, float]]]) -> list[Row]:
    best = min(_CHUNKS, key=lambda name: median(run["seconds"] for run in runs[name]))
    rows = []
    for name, rounds in runs.items():
        baselines = {best: runs[best]} if name == "featuredb" else {}
        rows.append({"case": case, "contender": name, **summary(rounds, baselines)})
    return rows


def _data_files(store: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in (store / "data").iterdir()}


def transfers(workload: Workload, url: str | None, folder: Path, repeats: int) -> list[Row]:
    """It works in a new folder under `url`, or else under `folder`, and removes that."""
    import pyarrow.fs

    pyarrow.set_io_thread_count(_IO_THREADS)
    db = _source(workload, folder / "source.fdb")
    copy = folder / "copy.fdb"
    base, mark, query = (url or (folder / "remote").as_uri()).partition("?")
    base = f"{base.rstrip('/')}/featuredb-bench-{secrets.token_hex(4)}"
    our_url = f"{base}/ours{mark}{query}"
    try:
        files, root = pyarrow.fs.FileSystem.from_uri(f"{base}{mark}{query}")
    except pyarrow.ArrowException:  # whose message would quote the URL's secrets
        raise featuredb.InvalidInputError("--url must be one that pyarrow.fs takes, such as s3://bucket/tmp") from None
    pushes: dict[str, list[dict[str, float]]] = {name: [] for name in ("featuredb", *_CHUNKS)}
    pulls: dict[str, list[dict[str, float]]] = {name: [] for name in pushes}
    files.create_dir(root)
    try:
        for number in range(repeats):
            for name in list(pushes)[:: -1 if number % 2 else 1]:
                if name == "featuredb":
                    pushes[name].append(_measured(db.push, our_url, progress=False))
                    pulls[name].append(_measured(featuredb.pull, our_url, copy, progress=False))
                else:
                    there = f"{root}/theirs"
                    files.create_dir(there)
                    copy.mkdir()
                    copy_files = pyarrow.fs.copy_files
                    chunk = _CHUNKS[name]
                    pushes[name].append(_measured(copy_files, str(db.path), there, None, files, chunk_size=chunk))
                    pulls[name].append(_measured(copy_files, there, str(copy), files, chunk_size=chunk))
                shutil.rmtree(copy)
                files.delete_dir_contents(root)
        first = db.push(our_url, progress=False).sent_bytes
        featuredb.pull(our_url, copy, progress=False)
        had = _data_files(copy)
        _grow(db)
        listed = pyarrow.fs.FileSelector(root, recursive=True)
        before = sum(info.size or 0 for info in files.get_file_info(listed))
        pushed = _measured(db.push, our_url, progress=False)
        sent = sum(info.size or 0 for info in files.get_file_info(listed)) - before
        pulled = _measured(featuredb.pull, our_url, copy, progress=False)
        fetched = sum(nbytes for name, nbytes in _data_files(copy).items() if name not in had)
    finally:
        files.delete_dir(root)
    rows = [*_compared("first push", pushes), *_compared("first pull", pulls)]
    for verb, result, nbytes in (("push", pushed, sent), ("pull", pulled, fetched)):
        case = f"{verb} after {_SHARE:.1%} more"
        row = summary([result], {})
        add_ratio(row, "the first one's bytes", nbytes / first)
        rows.append(row | {"case": case, "contender": "featuredb", "moved_bytes": nbytes})
    return rows
