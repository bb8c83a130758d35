"""What an export says of itself beside its arrays, so that an import brings the store's schema back."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from ...storage import encoding
from ...storage.meanings import GraphMeaning, Meaning
from ...storage.records import NodeTypeRecord
from .faults import blaming

MANIFEST_FILE = "_schema.json"
UNFINISHED_FILE = "_unfinished.json"  # lists the names whose export has begun, and not ended
EXPORT_KEY = b"featuredb"  # in a Parquet file's metadata
ENDS = ("src", "dst")  # its columns for the ids of an edge's ends
END_ROWS = ("src_row", "dst_row")
_PART_BYTES = 251  # of a file's name, which leaves room for ".npy"


@dataclass(frozen=True)
class Storage:
    """How a table was stored, which its exported values do not show."""

    dtype: str = ""
    codec: str = ""
    parameters: str = ""  # the grid that the codec was fitted to, in hexadecimal
    max_error: float = 0.0
    rms_error: float = 0.0


@dataclass(frozen=True)
class Roster:
    """What the rows of a Parquet file leave out of a type's nodes."""

    mapped: int  # the rows of its id map
    erased: tuple[int, ...]
    lists: tuple[str, ...]  # the subsets of a split whose lists became masks


@dataclass(frozen=True)
class Manifest:
    node_types: dict[str, NodeTypeRecord] = field(default_factory=dict)
    tables: dict[str, Meaning] = field(default_factory=dict)
    graphs: dict[str, GraphMeaning] = field(default_factory=dict)
    lineages: dict[str, int] = field(default_factory=dict)  # by which a derived table knows its sources
    storage: dict[str, Storage] = field(default_factory=dict)
    indexes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each graph's times and weights, or ""
    # Only in a Parquet file:
    columns: dict[str, str] = field(default_factory=dict)  # the table in each
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of its classes or relations, by their table
    lagging: dict[str, str] = field(default_factory=dict)  # as `columns`, for tables whose last rows are null
    rosters: dict[str, Roster] = field(default_factory=dict)

    def dumped(self) -> bytes:
        return json.dumps(encoding.encode(self), indent=1).encode()

    @classmethod
    def parsed(cls, data: bytes, origin: str) -> Manifest:
        with blaming(f"{origin} is a damaged schema; delete it, or export again"):
            return encoding.decode(cls, json.loads(data))


def _in_pieces(part: str) -> str:
    """No file is hidden. What is too long for a file's name goes on in a folder, after a lone percent sign."""
    part = "%2E" + part[1:] if part.startswith(".") else part
    if len(part.encode()) <= _PART_BYTES:
        return part
    head = re.sub("%.?$", "", part.encode()[:_PART_BYTES].decode(errors="ignore"))  # no escape is cut
    return f"{head}%/{_in_pieces(part[len(head) :])}"


def file_of_name(name: str) -> str:
    """Slashes make folders. Whatever could leave the export's folder is percent-encoded."""
    parts = name.replace("%", "%25").split("/")
    return "/".join(map(_in_pieces, ["%2F".join(parts)] if "" in parts else parts)) + ".npy"


def name_of_file(stem: str) -> str:
    return unquote(stem.replace("%/", ""))
