"""Tables and graphs as .npy files, in a folder that `import_data` reads back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

import featuredb

from ...errors import InvalidInputError
from ...storage.meanings import EDGE
from ...storage.names import ERASED, table_name
from ...storage.state import State
from ..base.faults import blaming
from ..base.lazy import INT64, LazyArray, in_memory
from ..base.manifest import MANIFEST_FILE, UNFINISHED_FILE, Manifest, file_of_name
from ..base.urlpath import UrlPath
from ..base.work import Work
from .output import edges_in_order, exported_rows, finished, manifest_of

Place = Path | UrlPath
_PAIR_BYTES = 2 * INT64.itemsize


@contextmanager
def _npy(path: Place, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[IO[bytes]]:
    """A file positioned after its header."""
    with finished(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        yield file


def _write(work: Work, path: Place, rows: LazyArray) -> None:
    with _npy(path, rows.shape, rows.dtype) as file, work.bar(rows.origin, len(rows) * rows.row_bytes) as bar:
        for chunk in rows.read():
            bar.update(file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data))


def _write_graph(work: Work, snapshot: featuredb.Snapshot, name: str, paths: list[Place]) -> LazyArray | None:
    """Returns the edges' ids, if some were removed."""
    edges_path, counts_path, *id_paths = paths
    graph = snapshot._state.graphs[name]
    spill = work.spill()
    count = graph.num_edges
    destinations = work.spill()  # they follow all sources, and an upload cannot seek
    with _npy(edges_path, (2, count), INT64) as file, work.bar(name, _PAIR_BYTES * count) as bar:
        for e_id, pairs in edges_in_order(work, snapshot, name):
            if graph.removed_ids:
                spill.append(e_id)
            bar.update(file.write(np.ascontiguousarray(pairs[:, 0]).data))
            destinations.append(np.ascontiguousarray(pairs[:, 1]))
        for chunk in destinations.rows(name, INT64).read():
            bar.update(file.write(chunk.data))
    _write(work, counts_path, in_memory(np.array([graph.num_src, graph.num_dst], INT64), name))
    for path in id_paths:
        _write(work, path, spill.rows(name, INT64))
    return spill.rows(name, INT64) if graph.removed_ids else None


def _paths(state: State, lists: Iterable[str], folder: Place, replace: bool) -> dict[str, list[Place]]:
    leaves = {name: [name] for name in [*sorted(state.tables), *lists]}
    for name, graph in sorted(state.graphs.items()):
        leaves[name] = [f"{name}/edge_index", f"{name}/num_nodes"]
        if graph.removed_ids and f"{name}/e_id" not in state.tables:
            leaves[name].append(f"{name}/e_id")
    files = {name: [folder / file_of_name(leaf) for leaf in leaves[name]] for name in leaves}
    seen = set()
    for path in (path for group in files.values() for path in group):
        if str(path) in seen:
            raise InvalidInputError(f"a table and a graph would both write {path}; export them to different folders")
        if not replace and path.exists():
            raise InvalidInputError(f"{path} exists; pass `replace=True` to overwrite")
        seen.add(str(path))
    return files


def _write_manifest(path: Place, manifest: Manifest) -> None:
    """It goes on describing the files of an earlier export to the same folder."""
    if path.exists():
        earlier = vars(Manifest.parsed(path.read_bytes(), str(path)))
        manifest = Manifest(**{field: earlier[field] | entries for field, entries in vars(manifest).items()})
    with finished(path) as file:
        file.write(manifest.dumped())


@contextmanager
def _marked_unfinished(mark: Place, names: list[str]) -> Iterator[None]:
    """An import refuses the folder until each name whose export began has been exported to the end."""

    def write(listed: set[str]) -> None:
        with finished(mark) as file:
            file.write(json.dumps(sorted(listed)).encode())

    with blaming(f"{mark} is damaged; delete it"):
        others = set(json.loads(mark.read_bytes())).difference(names) if mark.exists() else set()
    write(others.union(names))
    yield
    if others:
        write(others)
    else:
        mark.unlink()


def write_folder(
    work: Work, snapshot: featuredb.Snapshot, folder: Place, names: list[str], whole: State
) -> list[Place]:
    """`whole` is the commit of which the snapshot has only `names`."""
    state = snapshot._state
    manifest = manifest_of(work, whole, names)
    erased = {table_name(name, ERASED): name for name in manifest.node_types if whole.node_types[name].erased_count}
    files = _paths(state, erased, folder, work.replace)
    if isinstance(folder, Path):
        sizes = [table.nbytes for table in state.tables.values()]
        sizes += [_PAIR_BYTES * graph.num_edges for graph in state.graphs.values()]
        old = [path for group in files.values() for path in group if isinstance(path, Path) and path.exists()]
        work.need_disk(max(sum(sizes) - sum(path.stat().st_size for path in old), *sizes, 0), "the export")
    with _marked_unfinished(folder / UNFINISHED_FILE, names):
        live = {name: _write_graph(work, snapshot, name, files[name]) for name in state.graphs}
        for name, table in state.tables.items():
            e_id = live.get(table.meaning.owner) if table.meaning.per == EDGE else None
            e_id = None if e_id is None else e_id.keeping(partial(np.greater, table.rows))  # the table may lag
            _write(work, files[name][0], exported_rows(snapshot, name, e_id))
        for name, node_type in erased.items():
            _write(work, files[name][0], in_memory(snapshot.schema.erased(node_type), name))
        _write_manifest(folder / MANIFEST_FILE, manifest)
    return [path for name in dict.fromkeys([*names, *erased]) for path in files[name]]
