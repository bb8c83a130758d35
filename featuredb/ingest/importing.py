"""`import_data`: from a source to a committed store."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import featuredb

from .._arrays import dtype_named
from ..codecs import CODECS
from ..errors import Error, InvalidInputError
from .base.lazy import is_storable
from .base.work import Work
from .schema.spec import column_fields

# The options that a schema can hold, with their defaults.
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("name", "keys", "dtype", "dim", "undirected", "split", "num_nodes", "header", "id_column")),
    **dict.fromkeys(("features_format", "edges_format", "encoding", "date_format", "node_types", "codec")),
    **dict.fromkeys(("attach", "text_ids", "one_based"), False),
    "seed": 0,
}
_CHOICES = {"features_format": ("dense", "coo"), "edges_format": ("list", "matrix", "lines"), "codec": tuple(CODECS)}
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("attach", "text_ids", "one_based", "undirected", "header", "id_column"), int | np.bool_),
    **dict.fromkeys(("name", "date_format"), str),
    "keys": Mapping,
}
_HONOURED_BY = {
    "columns": "tables whose columns are not fixed by a layout or a schema",
    "node_types": "edges, features and labels whose types are not fixed by their names or a schema",
    "edges_format": "edges",
    "encoding": "text files",
    "date_format": "columns of dates",
    "one_based": "a first import whose ids count rows",
}


@dataclass(frozen=True)
class Imported:
    """The names that an import wrote, and what it decided or skipped on the way."""

    tables: list[str]
    graphs: list[str]
    notes: list[str]
    schema: str = field(default="", repr=False)
    """What was inferred, as YAML that can be edited and given back as `schema=`."""


def _dtype(given: Any) -> np.dtype:
    try:
        dtype = dtype_named(given) if isinstance(given, str) else np.dtype(given)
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


def _node_types(given: str | Sequence[str]) -> tuple[str, ...]:
    types: Any = given.split(",") if isinstance(given, str) else given if isinstance(given, list | tuple) else [None]
    if len(types) > 3 or not all(isinstance(own, str) and own.strip() and "/" not in own for own in types):
        raise InvalidInputError(f"node_types is user, or user,item, or user,buys,item, or none; not {given!r}")
    return () if list(types) == ["none"] else tuple(own.strip() for own in types)


def _apply(work: Work, options: dict[str, Any]) -> None:
    """Check the options, and give `work` those that readers use."""
    from .schema.flags import ROLES, headings_in

    for option, kind in _KINDS.items():
        if not isinstance(options[option], kind | None):
            raise InvalidInputError(f"{option} cannot be {options[option]!r}")
    for option, least in [("dim", 1), ("num_nodes", 0), ("seed", 0)]:
        if (value := options[option]) is not None and (not isinstance(value, int | np.integer) or value < least):
            raise InvalidInputError(f"{option} must be a whole number of at least {least}, not {value!r}")
    for option, choices in _CHOICES.items():
        if options[option] not in (None, *choices):
            raise InvalidInputError(f"{option} is {' or '.join(map(repr, choices))}, not {options[option]!r}")
    if unknown := sorted(map(str, work.columns.keys() - set(ROLES))):
        raise InvalidInputError(f"a column's role is one of {', '.join(ROLES)}, not {unknown[0]}")
    try:
        io.TextIOWrapper(io.BytesIO(), options["encoding"] or "utf-8")
    except (LookupError, TypeError):
        raise InvalidInputError(f"{options['encoding']!r} is no encoding; try utf-8, cp1252 or cp1251") from None
    for option in options.keys() - {"attach", "split", "seed"}:
        setattr(work, option, options[option])
    work.headings = headings_in([work.columns, *map(column_fields, work.described)])
    work.keys = dict(options["keys"] or {})
    work.dtype = None if work.dtype is None else _dtype(work.dtype)
    work.node_types = None if work.node_types is None else _node_types(work.node_types)
    work.split_name = split if isinstance(split := options["split"], str) and split[:1].isalpha() else None
    work.unused = {option for option in _HONOURED_BY if getattr(work, option)}


@contextmanager
def _opened(db: featuredb.Database | str | os.PathLike[str], dry_run: bool) -> Iterator[featuredb.Database]:
    """A store that had to be created is removed again if the import fails."""
    if isinstance(db, featuredb.Database):
        yield db
        return
    path = Path(db).expanduser().absolute()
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
    if isinstance(source, str | os.PathLike):
        return os.path.abspath(source) if os.path.exists(source) else str(source)
    return None


def import_data(
    source: Any,
    db: featuredb.Database | str | os.PathLike[str],
    *,
    replace: bool = False,
    append: bool = False,
    dry_run: bool = False,
    schema: str | os.PathLike[str] | None = None,
    columns: Mapping[str, Any] | None = None,
    node_types: str | Sequence[str] | None = None,
    attach: bool = False,
    name: str | None = None,
    keys: Mapping[str, str] | None = None,
    dtype: Any = None,
    codec: str | None = None,
    dim: int | None = None,
    undirected: bool | None = None,
    split: str | Sequence[float] | None = None,
    seed: int = 0,
    num_nodes: int | None = None,
    features_format: str | None = None,
    edges_format: str | None = None,
    header: bool | None = None,
    id_column: bool | None = None,
    text_ids: bool = False,
    one_based: bool = False,
    encoding: str | None = None,
    date_format: str | None = None,
    progress: bool | None = None,
) -> Imported:
    """Import `source` into `db`, a path or a store open for writing: all of it, or on any error none of it. Read the
    result's notes.

    `source` is a list of `Nodes` and `Edges`; a file, a folder, an archive or the name of a public dataset; an
    array, a DataFrame, an Arrow table, or a PyG `Data` or `HeteroData`; or a dict from "edges", "features", "labels"
    and "edge_features" to files, arrays or tables. It may be None if `schema`, a YAML file, names the files.

    What is stored: `replace` overwrites names that exist, `append` adds to them by original id, and `dry_run` writes
    nothing. `attach` uses the features' file in place; `dtype` converts them, and `codec` encodes them. `undirected`
    adds reverse edges. `split` is three fractions, drawn with `seed`, or a published split's name. `name` names a
    lone array, and `keys` maps names to the source's arrays.

    Where the source does not say: `columns` maps roles to headings, and `node_types` types the edges' ends. `dim` is
    a feature row's width, and `num_nodes` the count of nodes. `features_format` is "dense" or "coo", and
    `edges_format` "list", "matrix" or "lines". `header` and `id_column` say whether there is one. With `text_ids`
    ids are names, and with `one_based` they count from 1. `encoding` and `date_format` are for text. docs/import.md
    has more on each. `progress=None` shows bars only on a terminal.

    Raises:
        InvalidInputError: the input is bad or ambiguous. It names the option that settles it.

    Example:
        users = Nodes("users.csv", type="user", id="user_id")
        import_data([users, Edges("follows.csv", type=("user", "follows", "user"))], "new.fdb")
    """
    options = {option: value for option, value in locals().items() if option in _OPTIONS}
    # These load pyarrow and SciPy, which lookups and exports do without.
    from .assemble import prepare
    from .assemble.write import write
    from .reading import read_source
    from .schema import document

    if append and (replace or attach or split is not None or num_nodes is not None):
        raise InvalidInputError("--append does not go with --replace, --attach, --split or --num-nodes")
    with _opened(db, dry_run) as store, Work(store, Path(store.path), replace, append, progress=progress) as work:
        version, work.columns = store.version, dict(columns or {})
        if schema is not None:
            given = document.load(work, schema, set(_OPTIONS))
            unsaid = [option for option in given.options if options[option] is _OPTIONS[option]]
            options |= {
                o: given.options[o] for o in unsaid if not (append and o in ("split", "num_nodes", "one_based"))
            }
            source = given.source if source is None else source
            source, work.described = (given.entries, []) if source is None else (source, given.entries)
        if source is None or (isinstance(source, list) and not source):
            raise InvalidInputError("nothing was given to import")
        _apply(work, options)
        if work.codec and options["attach"]:
            raise InvalidInputError("--attach uses a file as it is, so it does not go with --codec")
        fractions = None if options["split"] is None or work.split_name else _fractions(options["split"])
        if isinstance(source, str | os.PathLike) and os.path.exists(source) and os.path.samefile(source, store.path):
            raise InvalidInputError(f"{source} is both the source and the store; give the store another name")

        dataset = read_source(work, source)
        if work.split_name is not None:
            raise InvalidInputError(f"this source has no split named {split!r}; give fractions, like 0.6,0.2,0.2")
        if work.described:
            raise InvalidInputError(f"{schema} describes tables, but the source has none whose columns are open")
        for option in sorted(work.unused):
            flag = "--" + option.replace("_", "-").replace("columns", "column")
            raise InvalidInputError(f"{flag} is for {_HONOURED_BY[option]}, and this import has none")
        prepare.finish(work, dataset, fractions, options["seed"])
        write(work, dataset, options["attach"], version, dry_run)

    said = {option: value for option, value in options.items() if value is not _OPTIONS[option] and value != {}}
    said |= {"dtype": work.dtype.name} if work.dtype is not None else {}
    if not dataset.needs_source:  # the entries say it all
        said = {option: value for option, value in said.items() if option not in ("keys", "node_types")}
    text = document.dump(
        document.Document(_written_source(source) if dataset.needs_source else None, said, dataset.schema)
    )
    return Imported(sorted({*dataset.all_tables(), *dataset.tails}), sorted(dataset.graphs), work.notes, text)
