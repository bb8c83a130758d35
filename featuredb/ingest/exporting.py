"""`export_data`: tables and graphs as .npy files, in a folder that `import_data` reads back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

import featuredb

from ..errors import InvalidInputError, NotFoundError
from .job import Job
from .regroup import Records, place
from .rows import CHUNK_BYTES, INT64, in_memory

_EDGES_AT_ONCE = CHUNK_BYTES // 16


def _relative_path(name: str) -> Path:
    """Slashes make folders. Whatever could leave the export folder or hide a file is percent-encoded."""
    parts = name.replace("%", "%25").split("/")
    if "" in parts:
        parts = ["%2F".join(parts)]
    return Path("/".join("%2E" + part[1:] if part.startswith(".") else part for part in parts) + ".npy")


@contextmanager
def _npy(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[IO[bytes]]:
    """A file positioned after its header, which gets its name only when complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}")
    try:
        with partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_table(job: Job, name: str, table: featuredb.Table, path: Path) -> None:
    step = max(1, CHUNK_BYTES * len(table) // max(1, table.nbytes))
    with _npy(path, tuple(table.shape), table.dtype) as file, job.bar(name, table.nbytes) as bar:
        for start in range(0, len(table), step):
            bar.update(file.write(table[start : start + step].reshape(-1).view(np.uint8).data))


def _edges(graph: featuredb.Graph) -> Iterable[Records]:
    """(e_id, pairs) for runs of nodes with a bounded number of edges."""
    for start in range(0, graph.num_dst, _EDGES_AT_ONCE):
        nodes = np.arange(start, min(start + _EDGES_AT_ONCE, graph.num_dst))
        runs = np.cumsum(graph.degree(nodes)) // _EDGES_AT_ONCE
        for run in np.split(nodes, np.flatnonzero(np.diff(runs)) + 1):
            indptr, src, e_id = graph.neighbors(run)
            yield e_id, np.stack([src, np.repeat(run, np.diff(indptr))], axis=1)


def _write_graph(job: Job, name: str, graph: featuredb.Graph, path: Path) -> None:
    count = graph.num_edges
    with _npy(path, (2, count), INT64) as file, job.bar(name, 16 * count) as bar:
        offset = file.tell()
        for pairs in place(job, _edges(graph), count, in_memory(np.empty((0, 2), INT64), name)):
            for side in (0, 1):
                file.seek(offset + 8 * side * count)
                bar.update(file.write(np.ascontiguousarray(pairs[:, side]).data))
            offset += 8 * len(pairs)


def export_data(
    db: featuredb.Database | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    names: Sequence[str] | None = None,
    *,
    replace: bool = False,
    progress: bool | None = None,
) -> list[Path]:
    """Write the named tables and graphs, or all, as of one commit, and return the files' paths.

    A table becomes NAME.npy. A graph becomes NAME/edge_index.npy, of shape (2, E) and in `e_id` order, and
    NAME/num_nodes.npy, with the counts of sources and destinations. Only `replace` overwrites a file.
    """
    store = db if isinstance(db, featuredb.Database) else featuredb.open(db)
    snapshot = store.snapshot()
    graphs = set(snapshot.graphs())
    names = [names] if isinstance(names, str) else names
    files: dict[str, list[Path]] = {}
    for name in [*snapshot.tables(), *sorted(graphs)] if names is None else names:
        if name not in snapshot:
            raise NotFoundError(f"{store.path} has no table or graph named {name!r}")
        leaves = [f"{name}/edge_index", f"{name}/num_nodes"] if name in graphs else [name]
        files[name] = [Path(folder) / _relative_path(leaf) for leaf in leaves]
    paths = [path for group in files.values() for path in group]
    for index, path in enumerate(paths):
        if path in paths[:index]:
            raise InvalidInputError(f"a table and a graph would both write {path}; export them to different folders")
        if path.exists() and not replace:
            raise InvalidInputError(f"{path} exists; pass --replace to overwrite")

    Path(folder).mkdir(parents=True, exist_ok=True)
    with Job(store, Path(folder), progress=progress) as job:
        for name, (path, *others) in files.items():
            if name not in graphs:
                _write_table(job, name, snapshot.table(name, io="pread"), path)
                continue
            graph = snapshot.graph(name)
            _write_graph(job, name, graph, path)
            with _npy(others[0], (2,), INT64) as file:
                file.write(np.array([graph.num_src, graph.num_dst], INT64).data)
    return paths
