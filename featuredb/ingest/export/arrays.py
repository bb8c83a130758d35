"""`export_data`: tables and graphs as .npy files, in a folder that `import_data` reads back."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

import featuredb

from ... import schema
from ...errors import InvalidInputError, NotFoundError
from ...io import fs
from ...storage.meanings import EDGE
from ...storage.names import ERASED, table_name
from ...storage.scratch import Spool
from ...storage.state import State
from ..base.lazy import CHUNK_BYTES, INT64, in_memory
from ..base.regroup import Records, place
from ..base.work import Work

_EDGES_AT_ONCE = CHUNK_BYTES // 16
_PART_BYTES = 251  # which leaves room for ".npy"


def _in_pieces(part: str) -> str:
    """What is too long for a file's name goes on in a folder, after a lone percent sign."""
    if len(part.encode()) <= _PART_BYTES:
        return part
    head = re.sub("%.?$", "", part.encode()[:_PART_BYTES].decode(errors="ignore"))  # no escape is cut
    return f"{head}%/{_in_pieces(_visible(part[len(head) :]))}"


def _visible(part: str) -> str:
    return "%2E" + part[1:] if part.startswith(".") else part


def _relative_path(name: str) -> Path:
    """Slashes make folders. Whatever could leave the export folder or hide a file is percent-encoded."""
    parts = name.replace("%", "%25").split("/")
    if "" in parts:
        parts = ["%2F".join(parts)]
    return Path("/".join(_in_pieces(_visible(part)) for part in parts) + ".npy")


@contextmanager
def finished(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only when complete."""
    with fs.errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".partial-{os.getpid()}")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _npy(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[IO[bytes]]:
    """A file positioned after its header."""
    with finished(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        yield file


def exported_dtype(table: featuredb.Table) -> np.dtype:
    """Dates go out as they came in. They have the bytes of the stored int64."""
    meaning = table._record.meaning
    return np.dtype(f"M8[{meaning.unit}]") if meaning.from_dates else table.dtype


def _write_table(work: Work, name: str, table: featuredb.Table, path: Path, ids: Spool | None = None) -> None:
    """All of its rows, or those of the ascending `ids` that it has."""
    step = max(1, CHUNK_BYTES // max(8, table.nbytes // max(1, len(table))))
    count, chunks = len(table), (table[start : start + step] for start in range(0, len(table), step))
    if ids is not None:
        count = sum(int((part < len(table)).sum()) for part in _read_back(ids, _EDGES_AT_ONCE))
        chunks = (table[part[part < len(table)]] for part in _read_back(ids, step))
    with _npy(path, (count, *table.shape[1:]), exported_dtype(table)) as file, work.bar(name, table.nbytes) as bar:
        for rows in chunks:
            bar.update(file.write(rows.reshape(-1).view(np.uint8).data))


def _read_back(ids: Spool, step: int) -> Iterator[np.ndarray]:
    for offset in range(0, ids.nbytes, 8 * step):
        yield ids.read_into(np.empty(min(step, (ids.nbytes - offset) // 8), INT64), offset)


def edges_by_id(graph: featuredb.Graph) -> Iterable[Records]:
    """(e_id, pairs) for runs of nodes with a bounded number of edges."""
    for start in range(0, graph.num_dst, _EDGES_AT_ONCE):
        nodes = np.arange(start, min(start + _EDGES_AT_ONCE, graph.num_dst))
        runs = np.cumsum(graph.degree(nodes)) // _EDGES_AT_ONCE
        for run in np.split(nodes, np.flatnonzero(np.diff(runs)) + 1):
            indptr, src, e_id = graph.neighbors(run)
            yield e_id, np.stack([src, np.repeat(run, np.diff(indptr))], axis=1)


def _write_graph(work: Work, name: str, graph: featuredb.Graph, paths: list[Path]) -> Spool | None:
    """Returns the edges' ids, if some were removed."""
    count, first = graph.num_edges, 0
    ids = Spool(work.scratch_folder) if count < graph.num_edge_ids else None
    with _npy(paths[0], (2, count), INT64) as file, work.bar(name, 16 * count) as bar:
        offset, like = file.tell(), in_memory(np.empty((0, 2), INT64), name)
        for pairs in place(work, edges_by_id(graph), graph.num_edge_ids, like, -1 if ids else None):
            if ids:
                ids.append(first + (live := np.flatnonzero(pairs[:, 0] >= 0)))
                pairs, first = pairs[live], first + len(pairs)
            for side in (0, 1):
                file.seek(offset + 8 * side * count)
                bar.update(file.write(np.ascontiguousarray(pairs[:, side]).data))
            offset += 8 * len(pairs)
    with _npy(paths[1], (2,), INT64) as file:
        file.write(np.array([graph.num_src, graph.num_dst], INT64).data)
    if ids and paths[2:]:
        with _npy(paths[2], (count,), INT64) as file:
            file.writelines(part.data for part in _read_back(ids, _EDGES_AT_ONCE))
    return ids


def _erased_lists(whole: State, names: Iterable[str]) -> dict[str, str]:
    """For each node type that has erased nodes and is exported, the name of the list of those."""
    types = {node_type for name in names for node_type in schema.node_types_in(whole, name)}
    return {table_name(own, ERASED): own for own in sorted(types) if whole.node_types[own].erased_count}


def _paths(state: State, lists: Iterable[str], folder: Path, replace: bool) -> dict[str, list[Path]]:
    leaves = {name: [name] for name in [*sorted(state.tables), *lists]}
    for name, graph in sorted(state.graphs.items()):
        leaves[name] = [f"{name}/edge_index", f"{name}/num_nodes"]
        leaves[name] += [f"{name}/e_id"] if graph.removed_ids and f"{name}/e_id" not in state.tables else []
    files, seen = {name: [folder / _relative_path(leaf) for leaf in own] for name, own in leaves.items()}, set()
    for path in (path for group in files.values() for path in group):
        if path in seen:
            raise InvalidInputError(f"a table and a graph would both write {path}; export them to different folders")
        if path.exists() and not replace:
            raise InvalidInputError(f"{path} exists; pass --replace to overwrite")
        seen.add(path)
    return files


def export_data(
    db: featuredb.Database | featuredb.Snapshot | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    names: Sequence[str] | None = None,
    *,
    replace: bool = False,
    progress: bool | None = None,
) -> list[Path]:
    """Write the named tables and graphs, or all, as of one commit, and return the files' paths.

    A table becomes NAME.npy. A graph becomes NAME/edge_index.npy, of shape (2, E) and in `e_id` order, and
    NAME/num_nodes.npy, with the counts of sources and destinations. If edges were removed, NAME/e_id.npy has the ids
    of the others, and the graph's tables that are exported with it have only their rows. Erased nodes keep
    their places, blank, and erased_idx.npy lists them. Only `replace` overwrites a file.

    If `folder` ends in .parquet, it is one file: of a node type's tables, with the original ids in `id`, or of a
    graph's edges, with those of their ends in `src` and `dst`.

    `db` is a store or its path, and `names` its tables and graphs. `progress=None` shows bars only on a terminal.

    Raises:
        InvalidInputError: a file exists.
        NotFoundError: the store lacks one of the names.

    Example:
        export_data("g.fdb", "out.parquet", ["y", "emb"])
    """
    source = db if isinstance(db, featuredb.Database | featuredb.Snapshot) else featuredb.open(db)
    names = [names] if isinstance(names, str) else names
    if (path := Path(folder)).suffix.lower() == ".parquet" and not path.is_dir():
        from .parquet import write_parquet  # loads pyarrow

        if path.exists() and not replace:
            raise InvalidInputError(f"{path} exists; pass --replace to overwrite")
        path.parent.mkdir(parents=True, exist_ok=True)
        with Work(featuredb.open(source._store.root), path.parent, progress=progress) as work:
            whole = source.snapshot() if isinstance(source, featuredb.Database) else source
            write_parquet(work, whole, path, None if names is None else list(names))
        return [path]
    if names is None:
        source = source.snapshot() if isinstance(source, featuredb.Database) else source  # one commit's names
        names = [*source.tables(), *source.graphs()]
    root, wanted = source._store.root, set(names)
    commit, snapshot = source._with_state(lambda state: (state, featuredb.Snapshot(source._store, state.only(wanted))))
    for name in names:
        if name not in snapshot:
            raise NotFoundError(f"{root} has no table or graph named {name!r}")
    state, erased = snapshot._state, _erased_lists(commit, wanted)
    files = _paths(state, erased, Path(folder), replace)
    sizes = [table.nbytes for table in state.tables.values()] + [
        16 * graph.num_edges for graph in state.graphs.values()
    ]
    replaced = sum(path.stat().st_size for group in files.values() for path in group if path.exists())

    Path(folder).mkdir(parents=True, exist_ok=True)
    with Work(featuredb.open(root), Path(folder), progress=progress) as work:
        work.need_disk(max(sum(sizes) - replaced, *sizes, 0), "the export")
        live = {name: _write_graph(work, name, snapshot.graph(name), files[name]) for name in state.graphs}
        for name, table in state.tables.items():
            e_id = live.get(table.meaning.owner) if table.meaning.per == EDGE else None
            _write_table(work, name, snapshot.table(name, io="pread"), files[name][0], e_id)
        for name, node_type in erased.items():
            ids = snapshot.schema.erased(node_type)
            with _npy(files[name][0], ids.shape, INT64) as file:
                file.write(ids.data)
    return [path for name in dict.fromkeys([*names, *erased]) for path in files[name]]
