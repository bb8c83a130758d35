"""`Nodes`, `Edges`, `History` and `Task`: what a table's columns mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ...errors import InvalidInputError
from ..base.options import DANGLING
from ..base.words import SUBSETS

Column = str | int
Columns = Column | Sequence[Column]


@dataclass(frozen=True, eq=False)
class Nodes:
    """A table with a row for each node, for `import_data`.

    `source` is a CSV or Parquet file or a folder of such parts, by path or URL; a DataFrame; an Arrow table or
    dataset; or an array of features. A column is given by its heading or as "column 1", and a run of them as
    "f0..f127". What is not given is inferred, but once `features` or `tables` is given, no other column joins those.
    Every column that ends up unused is named in a note.

    Example:
        Nodes(users, type="user", id="user_id", features=["age", "vector"], label="churned")
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    type: str | None = None
    """The tables' prefix, as in `user/x`. None is the untyped graph."""
    id: Column | bool | None = None
    """False if the rows are in the nodes' order."""
    features: Columns | None = None
    """Numbers or vectors, side by side in `x`."""
    categorical: Columns | None = None
    """Side by side in `categories`, as int64 codes with -1 for a missing one."""
    text: Mapping[Column, Callable[[list[str]], Any]] | None = None
    """Columns of prose, each with a function from a list of strings to rows. Each table keeps its heading."""
    links: Mapping[Column, str] | None = None
    """Foreign keys, each with the node type whose ids it holds. Each gives an edge type and its reverse."""
    dangling: str | None = None
    """"skip" gives no edge for a key that names no row. Otherwise that is an error."""
    label: Columns | None = None
    """Becomes `y`. Several columns are multi-label rows."""
    time: Columns | None = None
    """One column, or a date and its time of day."""
    split: Column | Mapping[str, Column] | None = None
    """A column of the words train, val and test, or a mask for each, as in {"train": "train_mask"}."""
    tables: Mapping[str, Columns] | Columns | None = None
    """Further tables, by name; or columns that keep their headings."""
    skip: Columns | None = None
    layout: str | None = None
    """"dense", or "coo" if `features` is a column of feature numbers and, optionally, one of values."""
    keep_precision: bool = False
    """Leave float16 and float64 columns so, rather than making them float32."""

    def __post_init__(self) -> None:
        _check(self, ("dense", "coo"))
        if self.type is not None:
            _check_names([self.type], f"a node type is text without a slash, not {self.type!r}")
        if self.links is not None:
            targets = list(self.links.values()) if isinstance(self.links, Mapping) else [None]
            _check_names(targets, f"links maps columns to node types, as in {{'user_id': 'user'}}; not {self.links!r}")
            _check_names([self.type], "a table with links needs a type of its own")
        if self.dangling not in (None, *DANGLING):
            raise InvalidInputError(f"dangling is {' or '.join(map(repr, DANGLING))}, not {self.dangling!r}")
        if self.text is not None and not (isinstance(self.text, Mapping) and all(map(callable, self.text.values()))):
            raise InvalidInputError(
                "text maps columns to functions, as in {'bio': encode}; a schema file runs no code, so give this "
                "table as Nodes, from Python"
            )


@dataclass(frozen=True, eq=False)
class Edges:
    """A table with a row for each edge, for `import_data`. Sources and columns are given as for `Nodes`.

    Example:
        Edges("clicks/", type=("user", "clicks", "item"), src="user_id", dst="item_id", time="ts", weight="count")
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    type: Sequence[str] | None = None
    """(source type, relation, destination type). None is the untyped graph, whose two ends share their ids."""
    src: Column | None = None
    dst: Column | None = None
    time: Columns | None = None
    """Becomes `time`: int64, with dates in microseconds since 1970, or float64 if it has fractions."""
    weight: Column | None = None
    relation: Column | None = None
    """Becomes `edge_type`. Names are numbered, and kept in `relation_name`."""
    features: Columns | None = None
    """Side by side in `edge_attr`."""
    split: Column | Mapping[str, Column] | None = None
    """Becomes `train_mask`, `val_mask` and `test_mask`."""
    tables: Mapping[str, Columns] | Columns | None = None
    skip: Columns | None = None
    undirected: bool | Column | None = None
    """Add the missing reverses: of all edges, or of those that say Undirected in a column. None follows the file.
    Between two node types, True adds the edge type (destination, "rev_" + relation, source)."""
    layout: str | None = None
    """"list", "matrix" for an adjacency matrix, or "lines" for a line of sources above one of destinations."""
    keep_precision: bool = False

    def __post_init__(self) -> None:
        _check(self, ("list", "matrix", "lines"))
        if self.type is not None:
            is_triple = isinstance(self.type, list | tuple) and len(self.type) == 3
            _check_names(
                self.type if is_triple else [None],
                f"an edge type is (source, relation, destination), each without a slash, not {self.type!r}",
            )


@dataclass(frozen=True, eq=False)
class _OfNodes:
    """A table in which a node may have many rows. It adds no node."""

    source: Any = field(repr=False)
    _: KW_ONLY
    name: str
    type: str | None = None
    id: Column
    skip: Columns | None = None

    def __post_init__(self) -> None:
        names = [self.name] if self.type is None else [self.name, self.type]
        _check_names(names, f"a name and a node type are text without a slash, not {names}")
        if self.id is None or isinstance(self.id, bool):
            raise InvalidInputError(f"{self.name!r} needs id, the column that says which node each row is for")

    def _as_nodes(self, **fields: Any) -> Nodes:
        """Whose columns are found and read in the same way."""
        return Nodes(**{role: value for role, value in vars(self).items() if role != "name"} | fields)


@dataclass(frozen=True, eq=False, kw_only=True)
class History(_OfNodes):
    """Values that change, with a row for each time that they do. A loader gives each sampled node its latest row at or
    before its seed's time, as `batch[type].<name>`. `id`, `skip` and the other fields are as for `Nodes`.

    Example:
        History(balances, name="balance", type="user", id="user_id", time="valid_from")
    """

    time: Columns
    """From when the row holds."""
    features: Columns | None = None
    """By default all other numbers."""
    categorical: Columns | None = None
    """Their codes are in `<name>_categories`."""
    keep_precision: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time is None:
            raise InvalidInputError(f"the history {self.name!r} needs time, the column that says from when a row holds")


@dataclass(frozen=True, eq=False, kw_only=True)
class Task(_OfNodes):
    """Seeds to predict for, which a loader takes as task=(name, split). `id`, `time`, `label`, `split` and `skip` are
    as for `Nodes`, and all but `id` are inferred from headings.

    Example:
        Task(labels, name="churn", type="user", id="user_id", time="date", label="label", split="split")
    """

    time: Columns | None = None
    label: Columns | None = None
    split: Column | Mapping[str, Column] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_split(self.split)


Spec = Nodes | Edges | History | Task


def _check_split(split: Any) -> None:
    if isinstance(split, Mapping) and not split.keys() <= SUBSETS.keys():
        raise InvalidInputError(f"a split's masks are for train, val and test, not {list(split)}")


def _check_names(names: Sequence[Any], message: str) -> None:
    if not all(isinstance(name, str) and name and "/" not in name for name in names):
        raise InvalidInputError(message)


def _check(spec: Nodes | Edges, layouts: tuple[str, ...]) -> None:
    if spec.layout not in (None, *layouts):
        raise InvalidInputError(f"layout is one of {', '.join(layouts)}, not {spec.layout!r}")
    _check_split(spec.split)
    if isinstance(spec.tables, Mapping):
        _check_names(list(spec.tables), f"a table's name is text without a slash, not one of {list(spec.tables)}")


def column_fields(spec: Spec) -> dict[str, Any]:
    """Those that name columns, where they do."""
    others = ("source", "name", "type", "layout", "keep_precision", "dangling")
    given = {role: value for role, value in vars(spec).items() if role not in others}
    given |= {role: list(given[role]) for role in ("links", "text") if given.get(role) is not None}
    return {role: value for role, value in given.items() if value is not None and not isinstance(value, bool)}
