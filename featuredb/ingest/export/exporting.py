"""`export_data`: from a store to a folder or a Parquet file."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import featuredb

from ...errors import InvalidInputError, NotFoundError
from ...io import fs
from ..base.urlpath import place_of
from ..base.work import Work
from .arrays import write_folder

_OTHER_FORMAT = r"(?i)\.([ct]sv|txt|jsonl?|np[yz]|pth?|h5|hdf5|feather|arrow|safetensors|xlsx?|zip|tar|t?gz|bz2|xz)"


def export_data(
    db: featuredb.Database | featuredb.Snapshot | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    names: Sequence[str] | None = None,
    *,
    replace: bool = False,
    progress: bool | None = None,
) -> list[Path | str]:
    """Write the named tables and graphs, or all, as of one commit, and return the files' paths.

    A table becomes NAME.npy. A graph becomes NAME/edge_index.npy, of shape (2, E) and in `e_id` order, and
    NAME/num_nodes.npy, with the counts of sources and destinations. If edges were removed, NAME/e_id.npy has the ids
    of the others, and the graph's tables that are exported with it have only their rows. Erased nodes keep
    their places, blank, and erased_idx.npy lists them. _schema.json has the schema, and is not among the
    paths. Only `replace` overwrites a file.

    If `folder` ends in .parquet, it is one file: of a node type's tables, with the original ids in `id`, or of a
    graph's edges, with those of their ends in `src` and `dst`.

    `folder` may be a URL such as s3://bucket/out. The result then has URLs, without their credentials and options.

    `db` is a store or its path, and `names` its tables and graphs. `progress=None` shows bars only on a terminal.

    Raises:
        InvalidInputError: a file exists, or `folder` is named like a file of another format.
        NotFoundError: the store lacks one of the names.
        StorageError: the bucket is missing, or the credentials were refused.

    Example:
        export_data("g.fdb", "out.parquet", ["y", "emb"])
    """
    path = place_of(folder, "export to")
    if re.fullmatch(_OTHER_FORMAT, path.suffix) and not path.is_dir():
        raise InvalidInputError(f"cannot export to a {path.suffix} file; name a folder, or a .parquet file")
    is_parquet = path.suffix.lower() in (".parquet", ".pq") and not path.is_dir()
    if is_parquet and path.exists() and not replace:
        raise InvalidInputError(f"{path} exists; pass `replace=True` to overwrite")
    source = db if isinstance(db, featuredb.Database | featuredb.Snapshot) else featuredb.open(fs.local_path(db))
    if isinstance(source, featuredb.Database) and (is_parquet or names is None):
        source = source.snapshot()
    if isinstance(names, str):
        names = [names]
    wanted = [*source.tables(), *source.graphs()] if names is None else list(names)
    store = source._store
    whole, part = source._with_state(lambda state: (state, featuredb.Snapshot(store, state.only(wanted))))
    missing = [name for name in wanted if name not in part]
    if missing:
        raise NotFoundError(f"{store.root} has no table or graph named {missing[0]!r}")

    if isinstance(path, Path):
        scratch_folder = path.parent if is_parquet else path
        scratch_folder.mkdir(parents=True, exist_ok=True)
    else:
        scratch_folder = Path(store.root if os.access(store.root, os.W_OK) else tempfile.gettempdir())
    work = Work(featuredb.open(store.root), scratch_folder, replace=replace, progress=progress)
    if is_parquet:
        from .parquet import write_parquet  # loads pyarrow

        assert isinstance(source, featuredb.Snapshot)
        write_parquet(work, source, path, None if names is None else wanted)
    written = [path] if is_parquet else write_folder(work, part, path, wanted, whole)
    return [file if isinstance(file, Path) else str(file) for file in written]
