"""What a remote holds: an index of its versions, a manifest for each, and the pieces of their blobs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import xxhash

from ..errors import CorruptionError, StorageError
from ..io.native import PAGE_BYTES, page_ceil
from ..storage.ancestry import AncestorRecord, Commit, Descent, ErasureMark
from ..storage.blobs import SUM_BYTES
from ..storage.encoding import decode, encode, require
from ..storage.records import Blob, GraphRecord, NodeTypeRecord, TableRecord
from ..storage.state import FORMAT, State
from ..storage.store import check_name

T = TypeVar("T")

OBJECTS = "objects"
_OBJECT_NAME = re.compile(r"([0-9]{1,19})-([0-9a-f]{16})-(manifest|[0-9]+)(\.[0-9a-f]+\.draft)?")
PIECE_BYTES = 8 << 20  # part of the format. pyarrow sends up to 10 MiB in one request, which a kill cannot cut in two


class ObjectName(NamedTuple):
    path: str
    """From the remote's folder."""
    generation: int
    object_id: int
    is_draft: bool

    @staticmethod
    def parse(name: str) -> ObjectName | None:
        """Of something in OBJECTS. None if no push gives such a name."""
        match = _OBJECT_NAME.fullmatch(name)
        if not match:
            return None
        generation, object_id, _, draft = match.groups()
        return ObjectName(f"{OBJECTS}/{name}", int(generation), int(object_id, 16), bool(draft))


class BlobPiece(NamedTuple):
    """One object: some pages of a blob, and then their checksums."""

    blob: Blob
    number: int

    @property
    def offset(self) -> int:
        return self.number * PIECE_BYTES

    @property
    def data_bytes(self) -> int:
        return min(PIECE_BYTES, page_ceil(self.blob.nbytes) - self.offset)

    @property
    def first_page(self) -> int:
        return self.offset // PAGE_BYTES

    @property
    def nbytes(self) -> int:
        return self.data_bytes + self.data_bytes // PAGE_BYTES * SUM_BYTES


def pieces_of(blob: Blob) -> Iterator[BlobPiece]:
    return (BlobPiece(blob, number) for number in range(-(-blob.nbytes // PIECE_BYTES)))


def blobs_of(state: State) -> list[Blob]:
    """Those of its data, each once."""
    return list(dict.fromkeys(state.data_blobs()))


@dataclass(frozen=True)
class VersionRecord:
    manifest: int
    commit: Commit
    version: int
    pushed: str
    tag: str = ""
    holds_erased: bool = False


@dataclass(frozen=True)
class IndexRecord:
    origin: int = 0
    versions: tuple[VersionRecord, ...] = ()
    newest: int = 0
    """The manifest of the last push without a tag."""
    newest_commit: Commit | None = None
    """Its commit, which the next such push must descend from even if a prune has removed it."""
    erasures: tuple[ErasureMark, ...] = ()
    has_erased_leftovers: bool = False
    """An unfinished push from before an erasure has left objects."""
    generation: int = 0
    """Counts the prunes. A new object's name begins with it, so that no name that a prune may delete is used again."""
    survivors: dict[str, int] = field(default_factory=dict, hash=False)
    """The generation of each blob and manifest that the last prune kept, by id."""

    def generation_of(self, object_id: int) -> int:
        return self.survivors.get(f"{object_id:016x}", self.generation)

    def name_of(self, object_id: int, part: int | str) -> str:
        return f"{OBJECTS}/{self.generation_of(object_id)}-{object_id:016x}-{part}"

    def condemns(self, name: ObjectName) -> bool:
        """Whether neither this index nor any later one can need the object."""
        is_survivor = not name.is_draft and name.generation == self.survivors.get(f"{name.object_id:016x}")
        return name.generation < self.generation and not is_survivor

    def find(self, tag: str | None) -> VersionRecord | None:
        if tag is None:
            return next((listed for listed in self.versions if listed.manifest == self.newest), None)
        return next((listed for listed in self.versions if listed.tag == tag), None)


@dataclass(frozen=True)
class ManifestRecord:
    """A version's part of the catalog. It names files by their ids alone."""

    version: int
    tables: dict[str, TableRecord]
    graphs: dict[str, GraphRecord]
    node_types: dict[str, NodeTypeRecord]
    descent: Descent
    ancestors: dict[str, AncestorRecord]
    created: str = ""
    """When its tag was made."""

    def __post_init__(self) -> None:
        require(self.descent.commit, "it has no commit")
        require(all(re.fullmatch("[0-9]{12}", name) for name in self.ancestors), "its ancestors are misnamed")
        for name in (*self.tables, *self.graphs, *filter(None, self.node_types)):
            check_name(name)
        blobs = blobs_of(self.state)
        for blob in blobs:
            path = blob.relative_path if blob.path is None else blob.path
            require(path is None, f"it names the path {path!r:.200}, outside the store")
        require(len({blob.id for blob in blobs}) == len(blobs), "it gives one file two sizes")

    @property
    def state(self) -> State:
        return State(
            self.version, self.tables, self.graphs, self.node_types, ancestors=self.ancestors, descent=self.descent
        )


def sealed(record: IndexRecord | ManifestRecord, record_id: int) -> bytes:
    """A line with the checksum, then a line of JSON."""
    body = json.dumps({"format": FORMAT, **encode(record)}, separators=(",", ":")).encode() + b"\n"
    return xxhash.xxh3_64_hexdigest(body, seed=record_id).encode() + b"\n" + body


def unsealed(kind: type[T], data: bytes, record_id: int, where: str) -> T:
    checksum, _, body = data.partition(b"\n")
    try:
        require(xxhash.xxh3_64_hexdigest(body, seed=record_id).encode() == checksum, "it does not match its checksum")
        fields = json.loads(body)
        number = decode(int, fields["format"])
        if number > FORMAT:
            limit = f"this featuredb reads up to version {FORMAT}"
            raise StorageError(f"{where} has format version {number}, and {limit}; upgrade featuredb")
        return decode(kind, fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptionError(f"{where} is damaged: {error}", where) from None
