"""What an export says of itself beside its arrays, so that an import brings the store's schema back."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from urllib.parse import unquote

from ...errors import InvalidInputError
from ...storage import encoding
from ...storage.meanings import GraphMeaning, Meaning
from ...storage.records import NodeTypeRecord

MANIFEST_FILE = "_schema.json"
EXPORT_KEY = b"featuredb"  # in a Parquet file's metadata
_PART_BYTES = 251  # of a file's name, which leaves room for ".npy"


@dataclass(frozen=True)
class Manifest:
    node_types: dict[str, NodeTypeRecord]
    tables: dict[str, Meaning]
    graphs: dict[str, GraphMeaning]
    lineages: dict[str, int]
    """Of the tables and graphs, by which a derived table knows its sources."""

    def dumped(self) -> bytes:
        return json.dumps(encoding.encode(self), indent=1).encode()

    @classmethod
    def parsed(cls, data: bytes, origin: str) -> Manifest:
        try:
            return encoding.decode(cls, json.loads(data))
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"{origin} is a damaged schema ({error}); delete it, or export again") from None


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
