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


def refuse_newer(root: Path, version: int) -> None:
    if version > FORMAT:
        raise StorageError(
            f"{root} has format version {version}, and this featuredb reads up to version {FORMAT}; upgrade featuredb"
        )


def _seal(key: bytes, value: Any) -> bytes:
    body = json.dumps(value, separators=(",", ":")).encode()
    return xxhash.xxh3_64_digest(key + body) + body


def _unseal(key: bytes, sealed: bytes) -> Any:
    if xxhash.xxh3_64_digest(key + sealed[8:]) != sealed[:8]:
        raise ValueError(f"the record {key!r} does not match its checksum")
    return json.loads(sealed[8:])


class _Entry(NamedTuple):
    sealed: bytes
    record: Any
    """None for a kind that this release does not know, which is kept as it is."""


def _digest(entries: Mapping[bytes, _Entry]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join([entries[key].sealed[:8] for key in sorted(entries)]))


def _decoded(root: Path, items: dict[bytes, bytes], known: Mapping[bytes, _Entry]) -> tuple[State, dict[bytes, _Entry]]:
    """Raises ValueError, KeyError or TypeError on anything malformed."""
    head = _unseal(_HEAD_KEY, items.pop(_HEAD_KEY))
    refuse_newer(root, version := decode(int, head["format"]))
    entries, records = {}, {kind: dict[str, Any]() for kind in KINDS}
    for key, sealed in items.items():
        kind, _, name = key.decode().partition("/")
        if (entry := known.get(key)) is None or entry.sealed != sealed:
            value = _unseal(key, sealed)
            entry = _Entry(sealed, decode(KINDS[kind], value) if kind in KINDS else None)
        entries[key] = entry
        records.get(kind, {})[name] = entry.record
    if head["digest"] != _digest(entries):
        raise ValueError("a record is missing or out of date")
    by_kind: Any = {f"{kind}s": found for kind, found in records.items()}
    descent = decode(Descent, head.get("descent", {}))
    state = State(decode(int, head["version"]), descent=descent, format=version, **by_kind)
    return migrated(state) if version < FORMAT else state, entries


class Catalog:
    """py-lmdb allows one open environment for a path in a process, and none across fork, so each operation
    opens and closes its own. Our flock stands in for LMDB's lock file."""

    def __init__(self, root: Path) -> None:
        self._root, self._path = root, root / CATALOG_FILE
        self._cached: tuple[bytes, State, dict[bytes, _Entry]] = (b"", State(), {})
        """The file's hash, and what it held."""

    @contextlib.contextmanager
    def _environment(self, **options: Any) -> Iterator[Any]:
        path = str(self._path)
        with locks.fork_guard, lmdb.open(path, subdir=False, lock=False, lib_version=0, mode=0o600, **options) as env:
            yield env

    def _damage(self, cause: object) -> CorruptionError:
        return CorruptionError(f"the catalog {self._path} is damaged: {cause}", str(self._path))

    def stamps(self) -> list[int]:
        return sorted(int(match[1]) for name in os.listdir(self._root) if (match := STAMP.fullmatch(name)))

    def read(self) -> State:
        with locks.locked(self._path, exclusive=False), fs.errors(f"read {self._path}"):
            digest, (known, state, entries) = self._file_hash(), self._cached
            if digest != known:
                state, entries = self._load(entries)
                self._cached = digest, state, entries
            reached = max(self.stamps(), default=0)
        if state.version < reached:
            raise self._damage(f"it shows commit {state.version}, but the store has reached commit {reached}")
        return state

    @property
    def last_read(self) -> State:
        return self._cached[1]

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
        _, earlier, entries = self._cached
        differing = {(kind, name): record for kind, name, record in state.since(earlier)}
        if earlier.format < FORMAT:
            differing |= {(kind, name): record for kind, name, record in state.records()}
        entries, changes = dict(entries), dict[bytes, bytes | None]()
        for (kind, name), record in differing.items():
            key = f"{kind}/{name}".encode()
            if record is None:
                if entries.pop(key, None) is None:  # a node type that only the migration knew
                    continue
            else:
                entries[key] = _Entry(_seal(key, encode(record)), record)
            changes[key] = entries[key].sealed if record else None
        state = dataclasses.replace(state, format=FORMAT)
        head = {"format": FORMAT, "version": state.version, "digest": _digest(entries)}
        changes[_HEAD_KEY] = _seal(_HEAD_KEY, head | {"descent": encode(state.descent)})
        with locks.locked(self._path, exclusive=True), fs.errors(f"commit to {self._path}"):
            self._apply(changes)
            self._stamp(state.version)
            self._cached = self._file_hash(), state, entries
        return state

    def _apply(self, changes: Mapping[bytes, bytes | None]) -> None:
        used_bytes = self._path.stat().st_size if self._path.exists() else 0
        room_bytes = used_bytes + sum(4 * len(value or b"") + (64 << 10) for value in changes.values()) + (1 << 20)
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
        new, old = self._root / f"commit-{version}", [self._root / f"commit-{stamp}" for stamp in self.stamps()]
        for extra in old[:-1]:
            fs.remove(extra)
        if old:
            fs.rename(old[-1], new)
        else:
            os.close(fs.create(new, self._root))
        fs.sync_path(self._root)
