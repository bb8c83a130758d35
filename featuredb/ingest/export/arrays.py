"""Tables and graphs as .npy files, in a folder that `import_data` reads back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

import featuredb

from ...errors import InvalidInputError
from ...storage.meanings import EDGE
from ...storage.names import ERASED, table_name
from ...storage.scratch import Spool
from ...storage.state import State
from ..base.lazy import CHUNK_BYTES, INT64
from ..base.manifest import MANIFEST_FILE, Manifest, file_of_name
from ..base.work import Work
from .output import edges_in_order, exported_dtype, finished, manifest_of

_EDGES_AT_ONCE = CHUNK_BYTES // 16


@contextmanager
def _npy(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[IO[bytes]]:
    """A file positioned after its header."""
    with finished(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        yield file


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


def _write_graph(work: Work, snapshot: featuredb.Snapshot, name: str, paths: list[Path]) -> Spool | None:
    """Returns the edges' ids, if some were removed."""
    graph = snapshot._state.graphs[name]
    count = graph.num_edges
    ids = work.spool() if count < graph.num_edge_ids else None
    with _npy(paths[0], (2, count), INT64) as file, work.bar(name, 16 * count) as bar:
        offset = file.tell()
        for e_id, pairs in edges_in_order(work, snapshot, name):
            if ids:
                ids.append(e_id)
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


def _paths(state: State, lists: Iterable[str], folder: Path, replace: bool) -> dict[str, list[Path]]:
    leaves = {name: [name] for name in [*sorted(state.tables), *lists]}
    for name, graph in sorted(state.graphs.items()):
        leaves[name] = [f"{name}/edge_index", f"{name}/num_nodes"]
        leaves[name] += [f"{name}/e_id"] if graph.removed_ids and f"{name}/e_id" not in state.tables else []
    files, seen = {name: [folder / file_of_name(leaf) for leaf in own] for name, own in leaves.items()}, set()
    for path in (path for group in files.values() for path in group):
        if path in seen:
            raise InvalidInputError(f"a table and a graph would both write {path}; export them to different folders")
        if path.exists() and not replace:
            raise InvalidInputError(f"{path} exists; pass `replace=True` to overwrite")
        seen.add(path)
    return files


def _write_manifest(path: Path, manifest: Manifest) -> None:
    """It goes on describing the files of an earlier export to the same folder."""
    if path.exists():
        earlier = vars(Manifest.parsed(path.read_bytes(), str(path)))
        manifest = Manifest(**{field: earlier[field] | entries for field, entries in vars(manifest).items()})
    with finished(path) as file:
        file.write(manifest.dumped())


def write_folder(work: Work, snapshot: featuredb.Snapshot, folder: Path, names: list[str], whole: State) -> list[Path]:
    """`whole` is the commit of which the snapshot has only `names`."""
    state, manifest = snapshot._state, manifest_of(whole, names)
    erased = {table_name(own, ERASED): own for own in manifest.node_types if whole.node_types[own].erased_count}
    files = _paths(state, erased, folder, work.replace)
    sizes = [*(table.nbytes for table in state.tables.values()), *(16 * g.num_edges for g in state.graphs.values())]
    replaced = sum(path.stat().st_size for group in files.values() for path in group if path.exists())
    work.need_disk(max(sum(sizes) - replaced, *sizes, 0), "the export")
    live = {name: _write_graph(work, snapshot, name, files[name]) for name in state.graphs}
    for name, table in state.tables.items():
        e_id = live.get(table.meaning.owner) if table.meaning.per == EDGE else None
        _write_table(work, name, snapshot.table(name, io="pread"), files[name][0], e_id)
    for name, node_type in erased.items():
        ids = snapshot.schema.erased(node_type)
        with _npy(files[name][0], ids.shape, INT64) as file:
            file.write(ids.data)
    _write_manifest(folder / MANIFEST_FILE, manifest)
    return [path for name in dict.fromkeys([*names, *erased]) for path in files[name]]
