"""Reading a remote's versions, and what users are told of them."""

from __future__ import annotations

import errno
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import CorruptionError, NotFoundError, StorageError
from ..storage.state import some_of
from . import log, transfers
from .bucket import Bucket
from .records import OBJECTS, IndexRecord, ManifestRecord, ObjectName, VersionRecord, blobs_of, unsealed


@dataclass(frozen=True)
class RemoteVersion:
    """A version that a remote holds."""

    version: int
    """Its commit's number in the store that pushed it."""
    tag: str | None
    pushed: str
    """In UTC, as ISO 8601."""
    is_newest: bool
    """Whether a pull without a tag gets it."""
    holds_erased: bool
    """Whether it may hold nodes that were erased since."""

    def __str__(self) -> str:
        return f"tag {self.tag!r}" if self.tag else f"commit {self.version}"


def told(index: IndexRecord, listed: VersionRecord) -> RemoteVersion:
    is_newest = listed.manifest == index.newest
    return RemoteVersion(listed.version, listed.tag or None, listed.pushed, is_newest, listed.holds_erased)


def existing_index(bucket: Bucket) -> log.Numbered:
    found = log.read(bucket)
    if not found.number:
        raise StorageError(errno.ENOENT, f"no store was pushed to {bucket.url}")
    return found


def require_version(bucket: Bucket, index: IndexRecord, tag: str | None) -> VersionRecord:
    found = index.find(tag)
    if found:
        return found
    tags = sorted(listed.tag for listed in index.versions if listed.tag)
    lack = "no newest commit, which a push without a tag makes" if tag is None else f"no tag {tag!r}"
    hint = f"its tags are {some_of(tags)}" if tags else "it has no tags"
    raise NotFoundError(f"{bucket.url} has {lack}; {hint}")


def read_manifest(bucket: Bucket, index: IndexRecord, listed: VersionRecord) -> ManifestRecord:
    name = index.name_of(listed.manifest, "manifest")
    where = f"{bucket.url}/{name}"
    manifest = unsealed(ManifestRecord, bucket.read_record(name), listed.manifest, where)
    if (manifest.descent.origin, manifest.descent.commit) != (index.origin, listed.commit):
        raise CorruptionError(f"{where} is damaged: it is not of the commit that the index lists", where)
    return manifest


def ids_in(manifest: ManifestRecord, listed: VersionRecord) -> set[int]:
    """Of the objects that a version needs."""
    return {listed.manifest, *(blob.id for blob in blobs_of(manifest.state))}


def list_objects(bucket: Bucket) -> dict[ObjectName, int]:
    """With their sizes. Names that are not ours are left out, so nothing ever deletes those."""
    named = ((ObjectName.parse(name), nbytes) for name, nbytes in bucket.sizes(OBJECTS).items())
    return {name: nbytes for name, nbytes in named if name}


def delete_objects(bucket: Bucket, names: Iterable[ObjectName], threads: int) -> None:
    for _ in transfers.in_threads(bucket.delete, (name.path for name in names), threads):
        pass
