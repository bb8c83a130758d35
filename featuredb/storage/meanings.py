"""The schema's part of a table's or a graph's record. Nodes without a type have the type ""."""

from __future__ import annotations

from dataclasses import dataclass, field

from .encoding import require

# What a table has a row for.
NODE = "node"
EDGE = "edge"
ITEM = "item"  # of another table, which lists nodes
NOTHING = "nothing"
UNKNOWN = "unknown"

# What a table is to its owner. The names of SUBSETS are roles too, of a split's masks and lists.
FEATURES = "features"
LABELS = "labels"
TIME = "time"
WEIGHT = "weight"
ID_MAP = "id map"
ID_ORDER = "id order"
LONG_ID_MAP = "long ids"
NAMES = "names"  # of classes or relations
CATEGORIES = "categories"  # a code for each heading
VOCABULARY = "vocabulary"  # the names of one heading's codes
ENCODED_TEXT = "encoded text"
TASK = "task"  # the seeds of one split, whose `attribute` is "task/split"
SUBSETS = ("train", "val", "test")
WHOLE_TASK = "all"  # the one split of a task that was given none

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
"""In each unit that a column of dates may have."""


@dataclass(frozen=True)
class Ingredient:
    """A table or a graph, as it was when a table was derived from it."""

    name: str
    lineage: int
    rows: int


@dataclass(frozen=True)
class Propagation:
    """How `db.propagate` made a table. The names are those of its arguments."""

    table: str
    graph: str
    norm: str
    hops: int = 1
    self_loops: bool = False
    weight: str | None = None

    def __str__(self) -> str:
        words = [
            f"{self.hops} hops" if self.hops > 1 else "",
            "self-loops" if self.self_loops else "",
            f"weights {self.weight}" if self.weight else "",
        ]
        details = " and ".join(filter(None, words))
        plain = f"the {self.norm} of {self.table} over {self.graph}"
        return f"{plain} with {details}" if details else plain


@dataclass(frozen=True)
class Derivation:
    sources: tuple[Ingredient, ...]
    reach: dict[str, int] = field(hash=False)
    """For each node type whose data went into it, however indirectly: how many nodes there were."""
    propagation: Propagation | None = None
    """For as long as the table holds just what that gave, in whatever codec."""


@dataclass(frozen=True)
class Meaning:
    per: str = UNKNOWN
    owner: str = ""
    """A node type, a graph or a table, as `per` says. With NOTHING, the node type that its role serves."""
    axis: int = 0
    """The dimension along which its nodes or items lie: 1 in pairs of shape (2, n)."""
    ids_of: tuple[str, ...] = ()
    """The type of the nodes that its values name: one for all, or one for each end of a pair."""
    role: str = ""
    unit: str = ""
    """Its values count these since 1970, in UTC."""
    from_dates: bool = False
    """It was given dates, so plain numbers may not join them."""
    is_no_time: bool = False
    """It was declared so, whatever it is called."""
    attribute: str = ""
    """Its name in a batch, where the source fixed that."""
    headings: tuple[str, ...] = field(default=(), repr=False)
    """Those of the columns that it was imported from, in order."""
    is_imported: bool = False
    is_declared: bool = False
    """Its owner was said outright, so it outlasts a `put` and no naming rule applies."""
    derivation: Derivation | None = None

    def __post_init__(self) -> None:
        require(self.per in (NODE, EDGE, ITEM, NOTHING, UNKNOWN), "a table belongs to an unknown kind of thing")
        require(self.axis in (0, 1) and len(self.ids_of) <= 2, "a table's ids are laid out in an unknown way")
        require(self.unit in ("", *NANOSECONDS), "an unknown unit of time")

    def is_per(self, per: str, owner: str) -> bool:
        return self.per == per and self.owner == owner


@dataclass(frozen=True)
class Provenance:
    """How the tables of a node type or a graph were read, which `--append` repeats."""

    keys: tuple[str, ...] = ()
    """The headings of the nodes' ids, or of an edge's source and destination."""
    skipped: tuple[str, ...] = ()
    skipped_times: tuple[str, ...] = ()
    """Those of `skipped` that look like times, and that nobody asked to skip."""
    options: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class GraphMeaning:
    ends: tuple[str, ...] = ()
    """The types of its sources and destinations; empty while they are unknown."""
    rank: int = 0
    """Graphs are listed in this order, which is the one in which they were given."""
    is_undirected: bool | None = None
    """None where nobody has said."""
    reverse: str = ""
    """The graph that has each of its edges the other way round."""
    is_declared: bool = False
    provenance: Provenance = Provenance()
    digests: tuple[str, ...] = field(default=(), repr=False)
    """Of each table of edges that was imported into it."""
    history: str = ""
    """The name of the history that it holds, if any. Its edges are then loops, one for each version of a node's row."""

    def __post_init__(self) -> None:
        require(len(self.ends) in (0, 2), "a graph has other than two ends")

    @property
    def source_type(self) -> str:
        """While its ends are unknown, that of the untyped nodes."""
        return self.ends[0] if self.ends else ""
