"""`import_data`: from a source to a committed store."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from ..errors import Error, InvalidInputError
from .assemble import prepare
from .assemble.undirected import add_reverse_edges
from .assemble.write import write
from .base.lazy import is_storable
from .base.work import Work


@dataclass(frozen=True)
class Imported:
    """The names that an import wrote, and what it decided or skipped on the way."""

    tables: list[str]
    graphs: list[str]
    notes: list[str]


def _dtype(given: Any) -> np.dtype:
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if not is_storable(dtype) or not dtype.isnative:
        raise InvalidInputError(f"{given!r} is not a table's dtype; use float32, float16, bfloat16, int8 or the like")
    return dtype


def _fractions(split: str | Sequence[float]) -> list[float]:
    try:
        fractions = [float(part) for part in (split.split(",") if isinstance(split, str) else split)]
    except (TypeError, ValueError):
        fractions = []
    if len(fractions) != 3 or not (all(part >= 0 for part in fractions) and 0 < sum(fractions) <= 1 + 1e-9):
        raise InvalidInputError(f"the split {split!r} is not three fractions that sum to at most 1, like 0.6,0.2,0.2")
    return fractions


@contextmanager
def _opened(db: featuredb.Database | str | os.PathLike[str]) -> Iterator[featuredb.Database]:
    """A store that had to be created is removed again if the import fails."""
    if isinstance(db, featuredb.Database):
        yield db
        return
    is_new = not os.path.lexists(os.path.expanduser(db))
    with featuredb.open(db, mode="a") as store:
        version = store.version
        try:
            yield store
        except BaseException:
            if is_new:
                with suppress(Error), store.write(timeout=0):  # unless another writer has taken it up
                    if store.version == version:
                        shutil.rmtree(store.path, ignore_errors=True)
            raise


def import_data(
    source: Any,
    db: featuredb.Database | str | os.PathLike[str],
    *,
    replace: bool = False,
    attach: bool = False,
    name: str | None = None,
    keys: Mapping[str, str] | None = None,
    dtype: Any = None,
    dim: int | None = None,
    undirected: bool = False,
    split: str | Sequence[float] | None = None,
    seed: int = 0,
    num_nodes: int | None = None,
    features_format: str | None = None,
    header: bool | None = None,
    id_column: bool | None = None,
    text_ids: bool = False,
    progress: bool | None = None,
) -> Imported:
    """Import `source` into `db`, a path or a store open for writing: all of it, or on any error none of it.

    `source` is a file, a folder, an archive, the name of a public dataset, an array, a PyG `Data` or `HeteroData`,
    or a dict from "edges", "features", "labels" and "edge_features" to files or arrays. The options are the flags of
    `featuredb import`, which docs/import.md explains. `progress=None` shows bars only on a terminal.
    """
    from .detect import read_source  # loads pyarrow and SciPy, which lookups and exports do without

    for option, value, least in [("dim", dim, 1), ("num_nodes", num_nodes, 0), ("seed", seed, 0)]:
        if value is not None and (not isinstance(value, int | np.integer) or value < least):
            raise InvalidInputError(f"{option} must be a whole number of at least {least}, not {value!r}")
    if features_format not in (None, "dense", "coo"):
        raise InvalidInputError(f"features_format is 'dense' or 'coo', not {features_format!r}")
    split_name = split if isinstance(split, str) and split[:1].isalpha() else None
    fractions = None if split is None or split_name else _fractions(split)
    dtype = None if dtype is None else _dtype(dtype)
    is_path = isinstance(source, str | os.PathLike)

    with (
        _opened(db) as store,
        Work(
            store,
            Path(store.path),
            replace=replace,
            name=name,
            keys=dict(keys or {}),
            dtype=dtype,
            dim=dim,
            features_format=features_format,
            num_nodes=num_nodes,
            header=header,
            id_column=id_column,
            text_ids=text_ids,
            split_name=split_name,
            progress=progress,
        ) as work,
    ):
        if is_path and os.path.exists(source) and os.path.samefile(source, store.path):
            raise InvalidInputError(f"{source} is both the source and the store; give the store another name")
        dataset = read_source(work, source)
        if work.split_name is not None:
            raise InvalidInputError(f"this source has no split named {split!r}; give fractions, like 0.6,0.2,0.2")
        work.claim(*dataset.graphs, *dataset.all_tables())
        prepare.check(work, dataset)
        prepare.convert_features(work, dataset)
        if fractions is not None:
            prepare.draw_splits(dataset, fractions, seed)
        for graph, edges in dataset.graphs.items() if undirected else ():
            if edges.src_type == edges.dst_type:
                add_reverse_edges(work, edges)
            else:
                work.note(f"{graph} stays directed: it joins two node types")
        write(work, dataset, attach)
    return Imported(sorted(dataset.all_tables()), sorted(dataset.graphs), work.notes)
