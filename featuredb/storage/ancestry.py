"""The records that say what a store's data descends from. `history.py` keeps and reads them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .encoding import require


@dataclass(frozen=True)
class Commit:
    """A commit that changed tables, graphs or node types. Numbers alone would not tell two copies of a store apart."""

    writer: int
    """Random, and shared by the commits that one handle made with nobody else's between them."""
    version: int

    def includes(self, other: Commit) -> bool:
        return self.writer == other.writer and self.version >= other.version


@dataclass(frozen=True)
class AncestorRecord:
    """The last commits of some earlier writers, oldest first. It is text, so that opening a store parses none."""

    text: str

    def __post_init__(self) -> None:
        require(re.fullmatch(r"([0-9a-f]{16}:[0-9]{1,19} )*", self.text), "a bad list of ancestors")

    @staticmethod
    def of(commits: list[Commit]) -> AncestorRecord:
        return AncestorRecord("".join(f"{commit.writer:016x}:{commit.version} " for commit in commits))

    def commits(self) -> list[Commit]:
        pairs = (word.split(":") for word in self.text.split())
        return [Commit(int(writer, 16), int(version)) for writer, version in pairs]

    def includes(self, commit: Commit) -> bool:
        found = re.search(f"{commit.writer:016x}:([0-9]+)", self.text)
        return found is not None and int(found[1]) >= commit.version


@dataclass(frozen=True)
class ErasureMark:
    """Nodes were erased. An earlier version held some of them if it had more than `lowest` of that type."""

    node_type: str
    numbering: int
    lowest: int
    commit: Commit | None = None
    """None until its transaction commits."""


@dataclass(frozen=True)
class Descent:
    """The head record's part."""

    origin: int = 0
    """Names the store, with all its copies and all that was pulled from them."""
    commit: Commit | None = None
    """The newest. None in a new store, and in one that only earlier releases have written."""
    pulled: Commit | None = None
    """The last that a pull brought."""
    erasures: tuple[ErasureMark, ...] = ()
