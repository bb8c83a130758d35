"""A push: the missing pieces, then a manifest, then an index that lists it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import schema
from ..erasure import predates_erasure
from ..errors import CorruptionError, DivergedError, InvalidInputError, StorageError
from ..storage import history, times
from ..storage.ancestry import ErasureMark
from ..storage.records import new_id
from ..storage.state import State
from ..storage.store import Store, check_name
from . import log, transfers, versions
from .bucket import Bucket
from .records import OBJECTS, IndexRecord, ObjectName, VersionRecord, pieces_of, sealed
from .uploads import Outgoing
from .versions import RemoteVersion

_MOST_STARTS = 5


@dataclass(frozen=True)
class Pushed:
    """What `push` did."""

    version: RemoteVersion
    sent_bytes: int
    holding_erased: list[RemoteVersion]
    """The remote's versions that may hold nodes which were erased since."""
    needs_prune: bool
    """Whether those, or what an unfinished push left, keep erased nodes on the remote."""


class _ExaminedVersion(NamedTuple):
    listed: VersionRecord
    holds_erased: bool
    object_ids: set[int]


def _has_erased_bytes(state: State) -> bool:
    has_table = any(table.holds_erased and not table.is_compact for table in state.tables.values())
    return has_table or any(graph.holds_erased for graph in state.graphs.values())


def _implies(known: ErasureMark, mark: ErasureMark) -> bool:
    assert known.commit and mark.commit
    is_alike = (known.node_type, known.numbering) == (mark.node_type, mark.numbering)
    return is_alike and known.lowest <= mark.lowest and known.commit.version >= mark.commit.version


class _Push:
    """Of one commit, which it keeps from gc."""

    def __init__(self, store: Store, state: State, tag: str | None, bucket: Bucket, threads: int) -> None:
        self._store = store
        self._bucket = bucket
        self._tag = tag
        self._threads = threads
        self.newest = history.rooted(state)
        self._sent = history.as_of(state, tag)
        if self._sent.descent.commit is None:
            raise InvalidInputError(f"{store.root} is empty, so there is nothing to push")
        self._commit = self._sent.descent.commit
        self._outgoing = Outgoing(store.data, self._sent, "" if tag is None else state.tags[tag].created)
        self._manifest_id = new_id()
        self._objects: dict[ObjectName, int] = {}
        self._lacks_erasure = tag is not None and self._has_fewer_erased()
        self.sent_bytes = 0

    def close(self) -> None:
        self._outgoing.close()

    def _has_fewer_erased(self) -> bool:
        """Earlier releases left no mark of an erasure, but the schema lists the nodes."""
        for name, tagged in self._sent.node_types.items():
            known = self.newest.node_types.get(name)
            if known and known.numbering == tagged.numbering and known.erased_count > tagged.erased_count:
                erased = schema.erased_nodes(self._store.data, known)
                if np.count_nonzero(erased < tagged.count) > tagged.erased_count:
                    return True
        return False

    def _new_erasures(self, index: IndexRecord) -> list[ErasureMark]:
        marks = self.newest.descent.erasures
        return [mark for mark in marks if not any(_implies(known, mark) for known in index.erasures)]

    def _refuse_divergence(self, index: IndexRecord) -> None:
        url = self._bucket.url
        root = self._store.root
        if index.origin and index.origin != self._sent.descent.origin:
            raise DivergedError(f"nothing was pushed, since {url} holds another store than {root}; push to a new URL")
        cure = "pull it, into a new folder if this store has commits of its own, and make the changes there"
        is_current = index.newest_commit is None or history.descends_from(self.newest, index.newest_commit)
        if not is_current and (self._tag is None or self._new_erasures(index)):
            raise DivergedError(f"nothing was pushed, since {url} has a commit that {root} lacks; {cure}")
        if self._tag is None and predates_erasure(self._sent, index.erasures):
            raise DivergedError(
                f"nothing was pushed, since {root} still has nodes that were erased in another copy, which has "
                f"pushed a tag to {url}; push that copy's newest commit, and pull it"
            )
        tagged = index.find(self._tag) if self._tag else None
        if tagged and not history.descends_from(self._sent, tagged.commit):
            raise DivergedError(
                f"nothing was pushed, since the tag {self._tag!r} of {url} names a commit that this one does not "
                "descend from; use another name, or drop that tag with prune"
            )

    def _listed_version(self, index: IndexRecord) -> VersionRecord | None:
        listed = index.find(self._tag)
        return listed if listed and listed.commit == self._commit else None

    def _is_sound(self, index: IndexRecord, listed: VersionRecord) -> bool:
        try:
            versions.read_manifest(self._bucket, index, listed)
        except CorruptionError:
            return False
        return True

    def upload(self, index: IndexRecord, progress: bool | None) -> None:
        """Also what is missing or cut short of a version that was pushed before."""
        self._refuse_divergence(index)
        self._objects = versions.list_objects(self._bucket)
        sizes = {name.path: nbytes for name, nbytes in self._objects.items()}
        pieces = (piece for blob in self._outgoing.blobs for piece in pieces_of(blob))
        missing = [piece for piece in pieces if sizes.get(index.name_of(piece.blob.id, piece.number)) != piece.nbytes]
        self._outgoing.send(self._bucket, index, missing, self._threads, progress)
        self.sent_bytes += sum(piece.nbytes for piece in missing)
        listed = self._listed_version(index)
        if listed:
            self._manifest_id = listed.manifest
        if not (listed and self._is_sound(index, listed)):
            manifest = sealed(self._outgoing.manifest, self._manifest_id)
            self._bucket.write(index.name_of(self._manifest_id, "manifest"), manifest)
            self.sent_bytes += len(manifest)

    def _with_erasures(self, index: IndexRecord) -> IndexRecord:
        """Marks the versions that predate an erasure which the remote hears of only now."""
        marks = self._new_erasures(index)
        if not marks:
            return index

        def examined(listed: VersionRecord) -> _ExaminedVersion:
            try:
                manifest = versions.read_manifest(self._bucket, index, listed)
            except CorruptionError:  # nothing clears it, and nobody can pull it
                return _ExaminedVersion(listed, True, set())
            return _ExaminedVersion(listed, predates_erasure(manifest.state, marks), versions.ids_in(manifest, listed))

        holders = set()
        needed = {self._manifest_id, *(blob.id for blob in self._outgoing.blobs)}
        for version in transfers.in_threads(examined, index.versions, self._threads):
            needed |= version.object_ids
            if version.holds_erased:
                holders.add(version.listed)
        has_leftovers = any(name.object_id not in needed for name in self._objects)
        marked = (
            dataclasses.replace(listed, holds_erased=True) if listed in holders else listed for listed in index.versions
        )
        kept_marks = (known for known in index.erasures if not any(_implies(mark, known) for mark in marks))
        return dataclasses.replace(
            index,
            versions=tuple(marked),
            erasures=(*kept_marks, *marks),
            has_erased_leftovers=index.has_erased_leftovers or has_leftovers,
        )

    def listed_in(self, index: IndexRecord) -> IndexRecord:
        """The index that is to follow `index`."""
        self._refuse_divergence(index)
        index = self._with_erasures(index)
        if self._listed_version(index):
            return index
        holds_erased = self._lacks_erasure or predates_erasure(self._sent, index.erasures)
        now = times.now_as_text()
        listed = VersionRecord(self._manifest_id, self._commit, self._sent.version, now, self._tag or "", holds_erased)
        others = (dataclasses.replace(other, tag="") if other.tag == self._tag else other for other in index.versions)
        index = dataclasses.replace(index, origin=self._sent.descent.origin, versions=(*others, listed))
        if self._tag is None:
            index = dataclasses.replace(index, newest=listed.manifest, newest_commit=self._commit)
        return index

    def finished(self, index: IndexRecord) -> Pushed:
        """It also deletes what a prune that was cut short has left, if it may."""
        condemned = [name for name in self._objects if index.condemns(name)]
        is_swept = False
        with contextlib.suppress(StorageError):
            versions.delete_objects(self._bucket, condemned, self._threads)
            is_swept = True
        holders = [versions.told(index, listed) for listed in index.versions if listed.holds_erased]
        needs_prune = bool(holders or index.has_erased_leftovers or (index.erasures and not is_swept))
        listed = versions.require_version(self._bucket, index, self._tag)
        return Pushed(versions.told(index, listed), self.sent_bytes, holders, needs_prune)


def _refuse_foreign(bucket: Bucket) -> None:
    others = sorted(bucket.sizes("").keys() - {log.LOG, OBJECTS, "lost+found"})
    if others:
        raise InvalidInputError(f"{bucket.url} holds other things, such as {others[0]!r}; push to a folder of its own")


def _published(store: Store, bucket: Bucket, attempt: _Push, generation: int) -> IndexRecord | None:
    """None if the push must start again: its version has nodes that were erased meanwhile, or a prune may have
    deleted what it sent."""
    while True:
        earlier = log.read(bucket)
        is_outdated = store.catalog.read().descent.erasures != attempt.newest.descent.erasures
        if is_outdated or earlier.record.generation != generation:
            return None
        index = attempt.listed_in(earlier.record)
        if index == earlier.record or log.replace(bucket, earlier, index):
            return index


def push(
    store: Store,
    url: str | os.PathLike[str],
    tag: str | None,
    compact_erased: Callable[[], None],
    threads: int,
    progress: bool | None,
) -> Pushed:
    tag = None if tag is None else check_name(tag)
    threads = transfers.check_threads(threads)
    bucket = Bucket(url, "push to", threads)
    sent_bytes = 0
    for _ in range(_MOST_STARTS):
        earlier = log.read(bucket)
        if not earlier.number:
            _refuse_foreign(bucket)
        if tag is None and _has_erased_bytes(store.catalog.read()):
            compact_erased()
        with contextlib.closing(store.open_current(lambda state: _Push(store, state, tag, bucket, threads))) as attempt:
            if tag is None and _has_erased_bytes(attempt.newest):
                continue
            attempt.sent_bytes = sent_bytes
            attempt.upload(earlier.record, progress)
            index = _published(store, bucket, attempt, earlier.record.generation)
            if index:
                return attempt.finished(index)
            sent_bytes = attempt.sent_bytes
    raise StorageError(
        errno.EBUSY, f"nothing was pushed to {bucket.url}: prunes or erasures overtook the push {_MOST_STARTS} times"
    )
