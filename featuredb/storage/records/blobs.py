"""How a record refers to a file."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...io.native import page_ceil
from ..encoding import require
from ..meanings import GraphMeaning, Meaning, Provenance

ID_BITS = 62


def new_id() -> int:
    """Random, so that a page from another file or store never passes for this one's."""
    return secrets.randbelow((1 << ID_BITS) - 1) + 1


@dataclass(frozen=True)
class Blob:
    """An immutable, checksummed file: the store's own, or an attached one at `path`."""

    id: int
    nbytes: int
    path: str | None = None
    relative_path: str | None = None
    """From the store's folder, for when the two were moved together."""
    modified_ns: int | None = None

    def __post_init__(self) -> None:
        require("\0" not in f"{self.path}{self.relative_path}", "a path holds a NUL")

    @property
    def file_bytes(self) -> int:
        """The store pads its own files to whole pages."""
        return self.nbytes if self.path else page_ceil(self.nbytes)


def blobs_in(value: Any) -> Iterator[Blob]:
    """Every blob that a record, or a tuple of records, refers to."""
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from blobs_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Meaning | GraphMeaning | Provenance):
        yield from blobs_in(vars(value))
