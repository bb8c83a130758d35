"""What a store holds as of one commit."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import LISTED_CHOICES, NotFoundError
from .ancestry import AncestorRecord, Descent
from .records import Blob, GraphRecord, NodeTypeRecord, PlanRecord, Record, TableRecord, TagRecord, blobs_in

FORMAT = 3
KINDS: dict[str, Any] = {
    "table": TableRecord,
    "graph": GraphRecord,
    "node_type": NodeTypeRecord,
    "plan": PlanRecord,
    "tag": TagRecord,
    "ancestor": AncestorRecord,
}


def some_of(names: list[str]) -> str:
    """The first few, for a message."""
    listed = ", ".join(map(repr, names[:LISTED_CHOICES]))
    return f"{listed}, ..." if len(names) > LISTED_CHOICES else listed


class NamedRecord(NamedTuple):
    kind: str
    name: str
    record: Record | None
    """None for one that was removed."""


@dataclass(frozen=True)
class State:
    version: int = 0
    tables: Mapping[str, TableRecord] = field(default_factory=dict)
    graphs: Mapping[str, GraphRecord] = field(default_factory=dict)
    node_types: Mapping[str, NodeTypeRecord] = field(default_factory=dict)
    plans: Mapping[str, PlanRecord] = field(default_factory=dict)
    tags: Mapping[str, TagRecord] = field(default_factory=dict)
    ancestors: Mapping[str, AncestorRecord] = field(default_factory=dict)
    descent: Descent = field(default_factory=Descent)
    format: int = FORMAT
    """That of the catalog that it was read from."""

    def records(self) -> Iterator[NamedRecord]:
        for kind in KINDS:
            for name, record in sorted(getattr(self, f"{kind}s").items()):
                yield NamedRecord(kind, name, record)

    def blob_ids(self) -> set[int]:
        return {blob.id for named in self.records() for blob in blobs_in(named.record)}

    def data_blobs(self) -> Iterator[Blob]:
        """Those of its tables, graphs and node types."""
        return blobs_in((*self.tables.values(), *self.graphs.values(), *self.node_types.values()))

    def find(self, kind: str, name: str) -> Any:
        known = getattr(self, f"{kind}s")
        if isinstance(name, str) and name in known:
            return known[name]
        other_kinds = [named.kind.replace("_", " ") for named in self.records() if named.name == name]
        if other_kinds:
            hint = f"that is a {other_kinds[0]}"
        elif known:
            hint = f"its {kind}s are {some_of(sorted(known))}"
        else:
            hint = f"it has no {kind}s"
        raise NotFoundError(f"the store has no {kind} {name!r}; {hint}")

    def data(self) -> State:
        """Without its plans, tags and ancestry."""
        return State(self.version, self.tables, self.graphs, self.node_types)

    def only(self, names: Container[Any]) -> State:
        """Those of its tables and graphs, with all node types."""
        tables = {name: table for name, table in self.tables.items() if name in names}
        graphs = {name: graph for name, graph in self.graphs.items() if name in names}
        return State(self.version, tables, graphs, self.node_types)

    def tagged(self, name: str) -> State:
        tag = self.find("tag", name)
        return State(tag.version, tag.tables, tag.graphs, tag.node_types)

    def lineage_of(self, name: str) -> int | None:
        record = self.tables.get(name) or self.graphs.get(name)
        return record.lineage if record else None

    def changed(self, kind: str, name: str, record: Record | None) -> State:
        """With that record set, or removed if it is None."""
        records = dict(getattr(self, f"{kind}s"))
        if record is not None:
            records[name] = record
        elif name in records:
            del records[name]
        changes: Any = {f"{kind}s": records}
        return dataclasses.replace(self, **changes)

    def described(self, kind: str, name: str, **changes: Any) -> State:
        """With those changes to the meaning of a table or a graph."""
        record = self.find(kind, name)
        meaning = dataclasses.replace(record.meaning, **changes)
        if meaning == record.meaning:
            return self
        return self.changed(kind, name, dataclasses.replace(record, meaning=meaning))

    def since(self, earlier: State) -> Iterator[NamedRecord]:
        """The records that were set or removed."""
        for kind in KINDS:
            old = getattr(earlier, f"{kind}s")
            new = getattr(self, f"{kind}s")
            if old is not new:
                yield from [
                    NamedRecord(kind, name, record) for name, record in new.items() if old.get(name) is not record
                ]
                yield from [NamedRecord(kind, name, None) for name in old if name not in new]
