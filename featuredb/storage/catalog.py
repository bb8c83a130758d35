"""The catalog: one LMDB file that says what the store holds. One LMDB transaction is the commit point.

LMDB has no checksums, may crash on a damaged file, and silently shows the previous commit if its newest meta
page is damaged. So the file is verified before LMDB sees it, each record is hashed, the head record hashes
the set of records, and an empty file `commit-N` says how far the store has come.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import lmdb.verify
import xxhash

from ..errors import CorruptionError, StorageError
from ..io import fs
from . import locks
from .ancestry import Descent
from .encoding import decode, encode
from .migration import migrated
from .state import FORMAT, KINDS, State

CATALOG_FILE = "catalog.mdb"
STAMP = re.compile(r"commit-([0-9]{1,19})")
_HEAD_KEY = b"head"
_SEAL_BYTES = 8  # a record's checksum, which comes before its JSON
# LMDB's map must have room for a commit beforehand. Room that stays unused costs nothing, so these are generous.
_ROOM_PER_BYTE = 4
_RECORD_ROOM_BYTES = 64 << 10
_COMMIT_ROOM_BYTES = 1 << 20


def refuse_newer(root: Path, version: int) -> None:
    if version > FORMAT:
        raise StorageError(
            f"{root} has format version {version}, and this featuredb reads up to version {FORMAT}; upgrade featuredb"
        )


def _seal(key: bytes, value: Any) -> bytes:
    body = json.dumps(value, separators=(",", ":")).encode()
    return xxhash.xxh3_64_digest(key + body) + body


def _unseal(key: bytes, sealed: bytes) -> Any:
    if xxhash.xxh3_64_digest(key + sealed[_SEAL_BYTES:]) != sealed[:_SEAL_BYTES]:
        raise ValueError(f"the record {key!r} does not match its checksum")
    return json.loads(sealed[_SEAL_BYTES:])


class _Entry(NamedTuple):
    sealed: bytes
    record: Any
    """None for a kind that this release does not know, which is kept as it is."""


class _CatalogContents(NamedTuple):
    file_hash: bytes
    state: State
    entries: dict[bytes, _Entry]


def _digest(entries: Mapping[bytes, _Entry]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join([entries[key].sealed[:_SEAL_BYTES] for key in sorted(entries)]))


def _decoded(root: Path, items: dict[bytes, bytes], known: Mapping[bytes, _Entry]) -> tuple[State, dict[bytes, _Entry]]:
    """Raises ValueError, KeyError or TypeError on anything malformed."""
    head = _unseal(_HEAD_KEY, items.pop(_HEAD_KEY))
    version = decode(int, head["format"])
    refuse_newer(root, version)
    entries = {}
    records: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
    for key, sealed in items.items():
        kind, _, name = key.decode().partition("/")
        entry = known.get(key)
        if entry is None or entry.sealed != sealed:
            value = _unseal(key, sealed)
            entry = _Entry(sealed, decode(KINDS[kind], value) if kind in KINDS else None)
        entries[key] = entry
        if kind in records:
            records[kind][name] = entry.record
    if head["digest"] != _digest(entries):
        raise ValueError("a record is missing or out of date")
    by_kind: Any = {f"{kind}s": found for kind, found in records.items()}
    descent = decode(Descent, head.get("descent", {}))
    state = State(decode(int, head["version"]), descent=descent, format=version, **by_kind)
    if version < FORMAT:
        state = migrated(state)
    return state, entries


class Catalog:
    """py-lmdb allows one open environment for a path in a process, and none across fork, so each operation
    opens and closes its own. Our flock stands in for LMDB's lock file."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root / CATALOG_FILE
        self._cached = _CatalogContents(b"", State(), {})

    @contextlib.contextmanager
    def _environment(self, **options: Any) -> Iterator[Any]:
        path = str(self._path)
        with locks.fork_guard, lmdb.open(path, subdir=False, lock=False, lib_version=0, mode=0o600, **options) as env:
            yield env

    def _damage(self, cause: object) -> CorruptionError:
        return CorruptionError(f"the catalog {self._path} is damaged: {cause}", str(self._path))

    def stamps(self) -> list[int]:
        return sorted(int(match[1]) for match in map(STAMP.fullmatch, os.listdir(self._root)) if match)

    def read(self) -> State:
        with locks.locked(self._path, exclusive=False), fs.errors(f"read {self._path}"):
            file_hash = self._file_hash()
            known = self._cached
            state = known.state
            if file_hash != known.file_hash:
                state, entries = self._load(known.entries)
                self._cached = _CatalogContents(file_hash, state, entries)
            reached = max(self.stamps(), default=0)
        if state.version < reached:
            raise self._damage(f"it shows commit {state.version}, but the store has reached commit {reached}")
        return state

    @property
    def last_read(self) -> State:
        return self._cached.state

    def _file_hash(self) -> bytes:
        try:
            return xxhash.xxh3_128_digest(self._path.read_bytes())
        except FileNotFoundError:
            raise self._damage("the file is missing") from None

    def _load(self, known: Mapping[bytes, _Entry]) -> tuple[State, dict[bytes, _Entry]]:
        try:
            problems = lmdb.verify.verify(str(self._path), subdir=False)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # damage can make the verifier itself fail, in many ways
            raise self._damage(error) from error
        if problems:
            raise self._damage(problems[0])
        try:
            with self._environment(readonly=True, map_size=self._path.stat().st_size) as env, env.begin() as reading:
                items = dict(reading.cursor())
            return _decoded(self._root, items, known)
        except lmdb.MemoryError as error:
            raise OSError(errno.ENOMEM, str(error)) from error
        except (lmdb.Error, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._damage(f"{type(error).__name__}: {error}") from error

    def write(self, state: State) -> State:
        """The commit point, which writes only what differs; after an earlier format, that is every record. The caller
        holds the writer's lock, and has read the catalog under it, unless there is none yet."""
        known = self._cached
        earlier = known.state
        differing = {(kind, name): record for kind, name, record in state.since(earlier)}
        if earlier.format < FORMAT:
            differing |= {(kind, name): record for kind, name, record in state.records()}
        entries = dict(known.entries)
        changes: dict[bytes, bytes | None] = {}
        for (kind, name), record in differing.items():
            key = f"{kind}/{name}".encode()
            if record is not None:
                entries[key] = _Entry(_seal(key, encode(record)), record)
                changes[key] = entries[key].sealed
            elif key in entries:  # or else it is a node type that only the migration knew
                del entries[key]
                changes[key] = None
        state = dataclasses.replace(state, format=FORMAT)
        head = {"format": FORMAT, "version": state.version, "digest": _digest(entries)}
        changes[_HEAD_KEY] = _seal(_HEAD_KEY, head | {"descent": encode(state.descent)})
        with locks.locked(self._path, exclusive=True), fs.errors(f"commit to {self._path}"):
            self._apply(changes)
            self._stamp(state.version)
            self._cached = _CatalogContents(self._file_hash(), state, entries)
        return state

    def _apply(self, changes: Mapping[bytes, bytes | None]) -> None:
        used_bytes = self._path.stat().st_size if self._path.exists() else 0
        new_bytes = sum(_ROOM_PER_BYTE * len(value or b"") + _RECORD_ROOM_BYTES for value in changes.values())
        room_bytes = used_bytes + new_bytes + _COMMIT_ROOM_BYTES
        try:
            with self._environment(map_size=room_bytes) as env:
                if not used_bytes:
                    fs.take_mode(self._path, self._root)
                writing = env.begin(write=True)
                for key, value in changes.items():
                    if value is None:
                        writing.delete(key)
                    else:
                        writing.put(key, value)
                fs.commit(self._path, writing)
        except lmdb.Error as error:
            raise OSError(errno.ENOSPC if isinstance(error, lmdb.DiskError) else errno.EIO, str(error)) from error

    def settle(self, state: State) -> None:
        """Finishes a commit whose writer died part-way. Call before deleting what earlier commits needed."""
        with locks.locked(self._path, exclusive=True), fs.errors(f"sync {self._path}"):
            if self.stamps() != [state.version]:
                fs.sync_path(self._path)
                self._stamp(state.version)

    def _stamp(self, version: int) -> None:
        new = self._root / f"commit-{version}"
        old = [self._root / f"commit-{stamp}" for stamp in self.stamps()]
        for extra in old[:-1]:
            fs.remove(extra)
        if old:
            fs.rename(old[-1], new)
        else:
            os.close(fs.create(new, self._root))
        fs.sync_path(self._root)
