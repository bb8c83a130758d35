"""A store's folder: creating it, committing to it and collecting its garbage."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from ..errors import CorruptionError, InvalidInputError, StorageError
from ..io import fs
from . import blobs, history, locks, temporary
from .ancestry import Commit
from .catalog import CATALOG_FILE, Catalog, refuse_newer
from .records import blobs_in
from .state import State
from .writing import Staging

T = TypeVar("T")

_DATA = "data"
_MARKER = "FORMAT"
_MARKER_DRAFT = "FORMAT.new"
_MAX_MARKER_BYTES = 64
_MARKER_LINE = "featuredb format 1"  # the folder's layout; the catalog's head has the format of its records
_MAX_NAME_BYTES = 255


class NoStoreError(StorageError, FileNotFoundError):
    """Nothing is at the path."""


class NotAStoreError(StorageError, InvalidInputError):
    """Something else is at the path."""


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
        raise InvalidInputError(f"a name must be printable text of 1 to {_MAX_NAME_BYTES} bytes, not {name!r:.300}")
    return name


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.data = root / _DATA
        self.catalog = Catalog(root)
        self._last_made: dict[int, Commit | None] = {}
        """The last commit to the data that this handle made, by process."""

    @staticmethod
    def at(path: str | os.PathLike[str]) -> Store:
        """From a path as a user gives it."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise InvalidInputError(f"a store's path must name a folder, and {path!r} does not")
        return Store(Path(os.path.realpath(os.path.expanduser(fs.local_path(path)))))

    def __reduce__(self) -> tuple:
        return Store, (self.root,)

    def _is_unborn(self) -> bool:
        """Whether the folder is empty, or holds only what a creation that was cut short, or a first pull, leaves."""
        names = set(os.listdir(self.root)) - temporary.INCOMING_NAMES
        if not names:
            return True
        is_leftover = names <= {_DATA, CATALOG_FILE, _MARKER_DRAFT, "commit-0"}
        return is_leftover and self.data.is_dir() and not os.listdir(self.data)

    def is_absent(self) -> bool:
        """Whether a store may be created here."""
        return not self.root.exists() or (self.root.is_dir() and self._is_unborn())

    def make_folders(self) -> None:
        for folder in reversed([self.root, *(parent for parent in self.root.parents if not parent.exists())]):
            fs.make_folder(folder)
            fs.sync_path(folder.parent)

    def create_if_absent(self) -> None:
        with fs.errors(f"create a store at {self.root}"):
            if not self.is_absent():
                return
            self.make_folders()
            fs.make_folder(self.data)
            fs.take_mode(self.data, self.root, is_folder=True)
            fs.sync_path(self.root)  # an empty data folder is what marks the files below as ours to replace
            draft = self.root / _MARKER_DRAFT
            with locks.writer(self.data, draft, create=True) as fd:
                if not self._is_unborn():  # another process was first
                    fs.remove(draft)
                    return
                fs.remove(self.root / CATALOG_FILE)
                self.catalog.write(State())
                fs.take_mode(fd, self.root)
                os.ftruncate(fd, 0)
                fs.write(fd, f"{_MARKER_LINE}\n".encode(), 0)
                fs.sync(fd)
                fs.rename(draft, self.root / _MARKER)  # so its lock is the writer's
                fs.sync_path(self.root)

    def check(self) -> State:
        """Raises unless the folder is a sound store of a format that we read."""
        marker = self.root / _MARKER
        with fs.errors(f"open the store {self.root}"):
            if not self.root.exists():
                raise NoStoreError(errno.ENOENT, f'there is no store at {self.root}; mode="a" creates one')
            text = b""
            if marker.is_file():
                with marker.open("rb") as file:
                    text = file.read(_MAX_MARKER_BYTES)
            match = re.fullmatch(rb"featuredb format ([1-9][0-9]*)\n", text)
            if match:
                refuse_newer(self.root, int(match[1]))
            elif (self.root / CATALOG_FILE).exists() and not self._is_unborn():
                cure = f'it should hold the line "{_MARKER_LINE}"'
                raise CorruptionError(f"{marker} is damaged or missing; {cure}", str(marker))
            else:
                raise NotAStoreError(f"{self.root} is not a featuredb store: it has no {_MARKER} file of ours")
        return self.catalog.read()

    def open_current(self, opener: Callable[[State], T]) -> T:
        """Calls `opener` on the newest commit, and again if a later one let gc take its files meanwhile."""
        state = self.catalog.read()
        while True:
            try:
                return opener(state)
            except blobs.MissingFileError:
                tried_version = state.version
                state = self.catalog.read()
                if state.version == tried_version:
                    raise

    @contextlib.contextmanager
    def reopening(self, what: str) -> Iterator[None]:
        """Around opening the files of a pickled handle, or those that a handle opens late."""
        try:
            yield
        except blobs.MissingFileError as error:
            raise StorageError(
                errno.ENOENT,
                f"the files of {what} are gone ({error}): since the handle was made, the store was moved or "
                "deleted, or gc removed that version",
            ) from error

    @contextlib.contextmanager
    def writing(self, timeout: float | None = None) -> Iterator[State]:
        """Holds the writer's lock, and gives the newest commit."""
        with locks.writer(self.data, self.root / _MARKER, timeout):
            yield self.catalog.read()

    def commit(self, state: State, staging: Staging | None = None) -> State:
        """Makes `state` the next commit, durably. The caller is inside `writing`."""
        earlier = self.catalog.last_read
        process = os.getpid()
        state = dataclasses.replace(state, version=state.version + 1)
        state = history.advanced(earlier, state, self._last_made.get(process))
        if staging:
            with fs.errors(f"sync {self.data}"):
                fs.sync_path(self.data)
            changed = tuple(named.record for named in state.since(earlier))
            staging.kept = {blob.id for blob in blobs_in(changed)}  # even a failure may now leave the commit in place
        state = self.catalog.write(state)
        if state.descent.commit and state.descent.commit.version == state.version:
            self._last_made[process] = state.descent.commit
        return state

    def collect(self, state: State, candidates: Iterable[int] | None = None) -> int:
        """Deletes the blobs, of `candidates` or of all, that neither `state` nor any handle needs."""
        self.catalog.settle(state)
        with fs.errors(f"delete from {self.data}"):
            found = blobs.ids_on_disk(self.data) if candidates is None else set(candidates)
            return blobs.delete_unpinned(self.data, found - state.blob_ids())
