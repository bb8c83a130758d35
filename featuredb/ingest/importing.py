"""`import_data`: from a source to a committed store."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import featuredb

from .. import _urls
from ..errors import Error, InvalidInputError
from ..io import fs
from .base.options import OPTIONS
from .base.work import Work
from .schema.spec import column_fields

_NOT_FOR_APPENDING = ("split", "seed", "num_nodes", "one_based")  # of a schema's options


@dataclass(frozen=True)
class Imported:
    """The names that an import wrote, and what it decided or skipped on the way."""

    tables: list[str]
    graphs: list[str]
    notes: list[str]
    schema: str = field(default="", repr=False)
    """What was inferred, as YAML that can be edited and given back as `schema=`."""
    rows_read: int = 0
    """Of all tables. Arrays do not count, nor do headers, blank lines and comments."""
    rows_stored: int = 0
    """Fewer only by edges that the store had been given before, and by the rows of erased nodes."""


@contextmanager
def _opened(db: featuredb.Database | str | os.PathLike[str], dry_run: bool) -> Iterator[featuredb.Database]:
    """A store that had to be created is removed again if the import fails."""
    if isinstance(db, featuredb.Database):
        yield db
        return
    path = fs.local_path(db).expanduser().absolute()
    is_new = not os.path.lexists(path)
    if dry_run and is_new:  # its scratch belongs on the disk that the store would be on
        with (
            tempfile.TemporaryDirectory(dir=next(filter(Path.is_dir, path.parents)), prefix=".dry-run-") as folder,
            featuredb.open(Path(folder, path.name), mode="a") as store,
        ):
            yield store
        return
    with featuredb.open(db, mode="r" if dry_run else "a") as store:
        version = store.version
        try:
            yield store
        except BaseException:
            if is_new:
                with suppress(Error), store.write(timeout=0):  # unless another writer has taken it up
                    if store.version == version:
                        shutil.rmtree(store.path, ignore_errors=True)
            raise


def _written_source(source: Any) -> Any:
    """The source as a schema can name it, or None."""
    if isinstance(source, Mapping):
        paths = {key: _written_source(value) for key, value in source.items() if value is not None}
        return paths if all(paths.values()) else None
    if isinstance(source, str | os.PathLike) and _urls.is_url(source):
        return _urls.public(os.fspath(source))
    if isinstance(source, str | os.PathLike):
        return os.path.abspath(source) if os.path.exists(source) else str(source)
    return None


def _refuse_unused(work: Work) -> None:
    if isinstance(work.split, str) and "split" not in work.used:
        raise InvalidInputError(f"this source has no split named {work.split!r}; give fractions, like 0.6,0.2,0.2")
    if work.described:
        raise InvalidInputError("the schema describes tables, but the source has none whose columns are open")
    for name, option in OPTIONS.items():
        if option.metadata["serves"] and name not in work.used and getattr(work, name) not in (option.default, {}):
            raise InvalidInputError(f"`{name}=` is for {option.metadata['serves']}, and this import has none")


def import_data(
    source: Any,
    db: featuredb.Database | str | os.PathLike[str],
    *,
    schema: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Imported:
    """Import `source` into `db`, a path or a store open for writing: all of it, or on any error none of it. Read the
    result's notes.

    `source` is a list of `Nodes`, `Edges`, `History` and `Task`; the path or URL of a file, a folder or an archive; the
    name of a public dataset; an array, a DataFrame, an Arrow table or dataset, or a PyG `Data` or `HeteroData`; or a
    dict from "edges", "features", "labels" and "edge_features" to files, arrays or tables. It may be None if `schema`,
    a YAML file, names the files.

    The `options` are keywords. `replace` overwrites names, `append` adds to them by original id, and `dry_run` writes
    nothing. `attach` uses the features' file in place; `dtype` converts them, and `codec` encodes them. `undirected`
    adds reverse edges. `split` is three fractions, drawn with `seed`, or a published split's name. `name` names a
    lone array, and `keys` maps names to the source's arrays.

    Where the source does not say: `columns` maps roles to headings, and `node_types` types the edges' ends. `dim` is
    a feature row's width, and `num_nodes` the count of nodes. `features_format` is "dense" or "coo", and
    `edges_format` "list", "matrix" or "lines". `header` and `id_column` say whether there is one. With `text_ids`
    ids are names, and with `one_based` they count from 1. `encoding` and `date_format` are for text. docs/import.md
    has more on each, and on `comments`, `null_words`, `negative_labels`, `dangling`, `allow_leaks` and `change_past`,
    which answer questions that an import may ask. `progress=None` shows bars only on a terminal.

    Raises:
        InvalidInputError: the input is bad or ambiguous. It names the option that settles it.

    Example:
        users = Nodes("users.csv", type="user", id="user_id")
        import_data([users, Edges("follows.csv", type=("user", "follows", "user"))], "new.fdb")
    """
    # These load pyarrow and SciPy, which lookups and exports do without.
    from .assemble import prepare
    from .assemble.write import write
    from .reading import read_source
    from .schema import document, flags

    unknown = sorted(options.keys() - OPTIONS.keys())
    if unknown:
        raise TypeError(f"import_data() got an unexpected keyword argument {unknown[0]!r}")
    options = {name: value for name, value in options.items() if value is not None}
    written = document.Document() if schema is None else document.load(schema)
    ignored = _NOT_FOR_APPENDING if options.get("append") else ()
    # A schema's options need not all serve the files that are given in place of its own.
    used = set() if source is None else written.options.keys() - options.keys() - {"split"}
    options = {name: value for name, value in written.options.items() if name not in ignored} | options
    source = written.source if source is None else source
    if source is None:
        source = written.entries
        written.entries = []
    if isinstance(source, list) and not source:
        raise InvalidInputError("nothing was given to import")

    with _opened(db, options.get("dry_run", False)) as store, ExitStack() as resources:
        work = Work(store, Path(store.path), written.entries, used=used, resources=resources, **options)
        if isinstance(source, str | os.PathLike) and os.path.exists(source) and os.path.samefile(source, store.path):
            raise InvalidInputError(f"{source} is both the source and the store; give the store another name")
        version = store.version
        work.headings = flags.headings_in([work.columns, *map(column_fields, work.described)])
        dataset = read_source(work, source)
        prepare.finish(work, dataset)
        _refuse_unused(work)
        write(work, dataset, version)

    said = {name: value for name, value in options.items() if OPTIONS[name].metadata["in_schema"] and value != {}}
    if work.dtype is not None:
        said["dtype"] = work.dtype.name
    if not dataset.needs_source:  # the entries say it all
        said = {name: value for name, value in said.items() if name not in ("keys", "node_types")}
    inferred = document.Document(_written_source(source) if dataset.needs_source else None, said, dataset.schema)
    tables = sorted({*dataset.all_tables(), *dataset.tails})
    rows_read = sum(work.rows_read.values())
    return Imported(
        tables, sorted(dataset.graphs), work.notes, document.dump(inferred), rows_read, rows_read - work.rows_left_out
    )
