"""What every stage of one import shares: the options, scratch space and notes for the user."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from tqdm import tqdm

from ... import schema
from ...errors import InvalidInputError
from ...io import fs
from ...storage.meanings import FEATURES, ID_MAP, NODE
from ...storage.scratch import Spool
from ...storage.state import State
from .lazy import LazyArray, Spill, from_table
from .options import ImportOptions
from .urlpath import UrlPath

if TYPE_CHECKING:
    from ...database import Database

T = TypeVar("T")
_LABEL_CHARS = 40  # of a progress bar


@dataclass
class Work(ImportOptions):
    db: Database
    scratch_folder: Path
    described: list[Any] = field(default_factory=list)  # the schema's entries that no table has matched yet
    headings: set[str] = field(default_factory=set)  # plain names of the columns that were asked for
    used: set[str] = field(default_factory=set)  # options that something has honoured
    notes: list[str] = field(default_factory=list)
    rows_read: dict[object, int] = field(default_factory=dict)  # by sheet
    rows_left_out: int = 0
    url_files: dict[str, UrlPath] = field(default_factory=dict)  # by origin
    url_folders: dict[str, UrlPath] = field(default_factory=dict)
    last_checks: list[Callable[[], None]] = field(default_factory=list)  # which may raise before the commit
    resources: ExitStack = field(default_factory=ExitStack)  # the archives that were opened

    @property
    def state(self) -> State:
        """The store's newest commit."""
        return self.db._state

    def stored(self, name: str) -> LazyArray:
        return from_table(self.db.table(name, io="pread"), name)

    def stored_counts(self, node_type: str) -> dict[str, int]:
        """What says which nodes of a type exist, each with its count of them: x and the graphs, or failing those any
        of its tables. Under `replace=True`, an id map alone does not."""
        state = self.state
        tables = schema.tables_per(state, NODE, node_type)
        counts = {name: table.rows for name, table in tables.items() if table.meaning.role == FEATURES}
        for name, graph in state.graphs.items():
            for end, count in zip(graph.meaning.ends, (graph.num_src, graph.num_dst), strict=False):
                if end == node_type:
                    counts[name] = max(count, counts.get(name, 0))
        if counts or node_type not in state.node_types:
            return counts
        others = [name for name, table in tables.items() if not (self.replace and table.meaning.role == ID_MAP)]
        return dict.fromkeys(others, state.node_types[node_type].count)

    def has_text_ids(self, node_type: str) -> bool:
        """Whether the stored nodes of that type have, and stay."""
        known = self.state.node_types.get(node_type)
        return known is not None and known.id_kind == "text" and not self.replace

    def is_folder(self, origin: str) -> bool:
        """On disk or in object storage, rather than in an archive."""
        return origin in self.url_folders or os.path.isdir(origin)

    def address_of(self, origin: str) -> str | None:
        """How a schema names that file or folder, if it can."""
        place = self.url_files.get(origin) or self.url_folders.get(origin)
        if place is not None:
            return place.public()
        return os.path.abspath(origin) if os.path.exists(origin) else None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def use(self, option: str) -> Any:
        self.used.add(option)
        return getattr(self, option)

    def claim(self, *names: str) -> None:
        """Refuse to overwrite unless asked to. Readers call this early, before any long parse."""
        taken = [] if self.replace or self.append else [name for name in names if name in self.db]
        if taken:
            raise InvalidInputError(
                f"{self.db.path} already has {', '.join(taken)}; pass `replace=True`, or `append=True` to add"
            )

    def choose_split(self, names: list[str]) -> str:
        """The published split that was asked for, or else the first."""
        name = self.use("split") if isinstance(self.split, str) else None
        if name is not None and name not in names:
            raise InvalidInputError(f"this dataset has no split {name!r}; it has {', '.join(names)}")
        return name or names[0]

    def spool(self) -> Spool:
        return Spool(self.scratch_folder)

    def spill(self) -> Spill:
        return Spill(self.scratch_folder)

    def spilled(self, chunks: Iterable[np.ndarray], origin: str, dtype: np.dtype, *row_shape: int) -> LazyArray:
        """Rows whose count is not known before, or that would be slow to make twice."""
        spill = self.spill()
        for chunk in chunks:
            spill.append(chunk)
        return spill.rows(origin, dtype, row_shape)

    def need_disk(self, byte_count: int, what: str) -> None:
        fs.require_room(self.scratch_folder, byte_count, what)

    @contextmanager
    def bar(self, label: str, total_bytes: int | None) -> Iterator[tqdm]:
        hidden = None if self.progress is None else not self.progress
        label = "".join(c if c.isprintable() else "?" for c in label[-_LABEL_CHARS:])
        with tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
            yield bar

    def tracked(self, items: Iterable[T], label: str, total: int | None, size: Callable[[T], int]) -> Iterator[T]:
        """The items, under a bar that counts their bytes."""
        with self.bar(label, total) as bar:
            for item in items:
                yield item
                bar.update(size(item))
