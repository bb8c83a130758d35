"""A pull: the missing blobs, into a folder of its own, then one commit."""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

from .._arrays import one_of
from ..database import Database
from ..errors import CorruptionError, Error, LockedError, StorageError
from ..io import fs
from ..storage import blobs, locks, temporary
from ..storage.records import Blob
from ..storage.state import State
from ..storage.store import Store, check_name
from . import adopting, downloads, log, transfers, versions
from .adopting import Wish
from .bucket import Bucket
from .records import IndexRecord, ManifestRecord, VersionRecord, blobs_of


@dataclass(frozen=True)
class _Target:
    index: IndexRecord
    listed: VersionRecord
    manifest: ManifestRecord


class _Pull:
    def __init__(self, bucket: Bucket, store: Store, wish: Wish, threads: int, progress: bool | None) -> None:
        self._bucket = bucket
        self._store = store
        self._wish = wish
        self._threads = threads
        self._progress = progress
        self._pins: list[object] = []
        self.warnings: list[str] = []

    def _local(self) -> State:
        with fs.errors(f"open the store {self._store.root}"):
            return State() if self._store.is_absent() else self._store.check()

    def _is_pruned(self, listed: VersionRecord) -> bool:
        return all(other.manifest != listed.manifest for other in log.read(self._bucket).record.versions)

    def _resolve(self) -> _Target:
        while True:
            index = versions.existing_index(self._bucket).record
            listed = versions.require_version(self._bucket, index, self._wish.tag)
            if listed.holds_erased:
                adopting.refuse_erased(self._wish)
            try:
                return _Target(index, listed, versions.read_manifest(self._bucket, index, listed))
            except StorageError:
                if not self._is_pruned(listed):
                    raise

    def _missing(self, state: State, target: _Target) -> list[Blob]:
        """Of the version's blobs, those that `state` needs and the store lacks. The others are pinned."""
        needed = set(blobs_of(state))
        if self._wish.tag:
            needed.update(blobs_of(state.tagged(self._wish.tag)))
        missing = []
        for blob in filter(needed.__contains__, blobs_of(target.manifest.state)):
            try:
                self._pins.append(blobs.pin(self._store.data, blob))
                is_there = downloads.is_in(self._store.data, blob)
            except blobs.MissingFileError:
                is_there = False
            if not is_there:
                missing.append(blob)
        return missing

    def _download(self, target: _Target, folder: Path, missing: list[Blob]) -> bool:
        """False if a prune has removed the version meanwhile."""
        try:
            downloads.download(self._bucket, target.index, folder, missing, self._threads, self._progress)
        except StorageError as error:
            with contextlib.suppress(StorageError):
                if self._is_pruned(target.listed):
                    return False
            if isinstance(error, CorruptionError):
                cure = "delete that object if it is there, and push the version again"
                raise CorruptionError(f"nothing was pulled: {error}; {cure}", error.path, error.page) from None
            raise
        return True

    def _commit(self, target: _Target, folder: Path, fetched: list[Blob]) -> bool:
        """False if the store has changed so that it needs other blobs."""
        store = self._store
        store.create_if_absent()
        with store.writing() as local:
            state, self.warnings = adopting.adopted(local, target.manifest, self._wish)
            if not set(self._missing(state, target)) <= set(fetched):
                return False
            downloads.hand_over(folder, store.data, fetched)
            if state is not local:
                state = store.catalog.write(state)
            store.collect(state)
        return True

    def _collect(self, state: State) -> None:
        """What a reader or a kill kept the last pull from finishing. It waits for no writer."""
        with fs.errors(f"list {self._store.data}"):
            has_garbage = blobs.ids_on_disk(self._store.data) - state.blob_ids()
            is_settled = self._store.catalog.stamps() == [state.version]
        if has_garbage or not is_settled:
            with contextlib.suppress(LockedError), self._store.writing(timeout=0) as newest:
                self._store.collect(newest)

    def _adopt(self, target: _Target, folder: Path) -> None:
        while True:
            local = self._local()
            state, self.warnings = adopting.adopted(local, target.manifest, self._wish)
            missing = self._missing(state, target)
            if state is local and not missing:
                self._collect(state)
                return
            if not self._download(target, folder, missing):
                self._pins.clear()
                target = self._resolve()
            elif self._commit(target, folder, missing):
                return

    def _adopt_in_turn(self, target: _Target, seen: State, folder: Path) -> None:
        """A failure keeps what has arrived only where trying again may help."""
        was_begun = folder.exists()
        try:
            if self._local().descent.commit not in (seen.descent.commit, target.listed.commit):
                target = self._resolve()  # the pull that this one waited for may have got a later version
            self._adopt(target, folder)
        except Error as error:
            may_pass = isinstance(error, StorageError) and not isinstance(error, CorruptionError)
            if not was_begun and not (may_pass and downloads.has_arrivals(folder)):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            self._pins.clear()
        with fs.errors(f"remove {folder}"):
            if folder.exists():
                shutil.rmtree(folder)

    def run(self) -> None:
        store = self._store
        seen = self._local()
        if store.data.exists():
            locks.refuse_nested_writer(store.data)
        target = self._resolve()
        new_folders = [folder for folder in (store.root, *store.root.parents) if not folder.exists()]
        try:
            with temporary.incoming(store.root, store.make_folders) as folder:
                self._adopt_in_turn(target, seen, folder)
        except BaseException:
            with contextlib.suppress(OSError):  # they are not empty
                for folder in new_folders:
                    folder.rmdir()
            raise
        temporary.remove_abandoned(store.root)


def pull(
    url: str | os.PathLike[str],
    path: str | os.PathLike[str],
    tag: str | None = None,
    *,
    copies: str | None = None,
    threads: int = 8,
    progress: bool | None = None,
) -> Database:
    """Bring the store at `path` to the newest commit that was pushed to `url`, or to its `tag`, and return it open
    with mode="a". It creates the store if need be, fetches only what that lacks, and then frees what it replaced.

    Every page is checked before the version shows. After a kill, call it again. Every rank of a host may call it: one
    fetches, and the rest wait. `threads` fetch at once, and `progress` shows a bar: always, never, or by default on a
    terminal.

    Where your own tags hold nodes that the version has erased, `copies` must say whether to "drop" or "keep" them. A
    version whose nodes were erased later is pulled only with "keep".

    Raises:
        DivergedError: the store has commits of its own that would be lost.
        NotFoundError: the remote has no such tag.
        CorruptionError: an object is missing or damaged.
        StorageError: nothing was pushed there, the server refused, or the disk has no room.

    Example:
        db.push("backup")  # or an s3:// or gs:// URL
        copy = featuredb.pull("backup", "copy.fdb")
    """
    tag = None if tag is None else check_name(tag)
    copies = None if copies is None else one_of(copies, ("drop", "keep"), "copies")
    threads = transfers.check_threads(threads)
    store = Store.at(path)
    bucket = Bucket(url, "pull from", threads)
    pulling = _Pull(bucket, store, Wish(bucket.url, store.root, tag, copies), threads, progress)
    pulling.run()
    for warning in pulling.warnings:
        warnings.warn(f"pull: {warning}", stacklevel=2)
    return Database(store.root, "a")
