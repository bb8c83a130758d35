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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lmdb
import lmdb.verify
import xxhash

from ..errors import CorruptionError, NotFoundError, StorageError
from ..io import fs
from . import locks
from .records import FORMAT, GraphRecord, PlanRecord, Record, TableRecord, blobs_in, decode

CATALOG_FILE = "catalog.mdb"
STAMP = re.compile(r"commit-([0-9]{1,19})")
_HEAD_KEY = b"head"
_KINDS: dict[str, Any] = {"table": TableRecord, "graph": GraphRecord, "plan": PlanRecord}


@dataclass(frozen=True)
class State:
    """The store as of one commit."""

    version: int = 0
    tables: Mapping[str, TableRecord] = field(default_factory=dict)
    graphs: Mapping[str, GraphRecord] = field(default_factory=dict)
    plans: Mapping[str, PlanRecord] = field(default_factory=dict)

    def records(self) -> Iterator[tuple[str, str, Record]]:
        for kind in _KINDS:
            for name, record in sorted(getattr(self, f"{kind}s").items()):
                yield kind, name, record

    def blob_ids(self) -> set[int]:
        return {blob.id for _, _, record in self.records() for blob in blobs_in(record)}

    def find(self, kind: str, name: str) -> Any:
        known = getattr(self, f"{kind}s")
        if isinstance(name, str) and name in known:
            return known[name]
        others = [other for other, found, _ in self.records() if found == name]
        listed = ", ".join(map(repr, sorted(known)[:20])) + (", ..." if len(known) > 20 else "")
        hint = f"that is a {others[0]}" if others else f"its {kind}s are {listed}" if known else f"it has no {kind}s"
        raise NotFoundError(f"the store has no {kind} {name!r}; {hint}")

    def changed(self, kind: str, name: str, record: Record | None) -> State:
        """With that record set, or removed if it is None."""
        records = {**getattr(self, f"{kind}s"), name: record}
        changes: Any = {f"{kind}s": {key: value for key, value in records.items() if value is not None}}
        return dataclasses.replace(self, **changes)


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


def _digest(items: Mapping[bytes, bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(items[key][:8] for key in sorted(items)))


def encode_state(state: State) -> dict[bytes, bytes]:
    items = {}
    for kind, name, record in state.records():
        key = f"{kind}/{name}".encode()
        items[key] = _seal(key, dataclasses.asdict(record))
    return items | {_HEAD_KEY: _seal(_HEAD_KEY, {"format": FORMAT, "version": state.version, "digest": _digest(items)})}


def decode_state(root: Path, items: Mapping[bytes, bytes]) -> State:
    """Raises ValueError, KeyError or TypeError on anything malformed."""
    head = _unseal(_HEAD_KEY, items[_HEAD_KEY])
    refuse_newer(root, decode(int, head["format"]))
    items = {key: value for key, value in items.items() if key != _HEAD_KEY}
    records: dict[str, dict[str, Any]] = {kind: {} for kind in _KINDS}
    for key, sealed in items.items():
        kind, _, name = key.decode().partition("/")
        records[kind][name] = decode(_KINDS[kind], _unseal(key, sealed))
    if head["digest"] != _digest(items):
        raise ValueError("a record is missing or out of date")
    return State(decode(int, head["version"]), records["table"], records["graph"], records["plan"])


class Catalog:
    """py-lmdb allows one open environment for a path in a process, and none across fork, so each operation
    opens and closes its own. Our flock on the store's folder stands in for LMDB's lock file."""

    def __init__(self, root: Path) -> None:
        self._root, self._path = root, root / CATALOG_FILE
        self._cached: tuple[bytes, State] = (b"", State())

    @contextlib.contextmanager
    def _environment(self, **options: Any) -> Iterator[Any]:
        path = str(self._path)
        with locks.fork_guard, lmdb.open(path, subdir=False, lock=False, lib_version=0, mode=0o666, **options) as env:
            yield env

    def _damage(self, cause: object) -> CorruptionError:
        return CorruptionError(f"the catalog {self._path} is damaged: {cause}", str(self._path))

    def stamps(self) -> list[int]:
        return sorted(int(match[1]) for name in os.listdir(self._root) if (match := STAMP.fullmatch(name)))

    def read(self) -> State:
        with locks.locked(self._root, exclusive=False), fs.errors(f"read {self._path}"):
            try:
                digest = xxhash.xxh3_128_digest(self._path.read_bytes())
            except FileNotFoundError:
                raise self._damage("the file is missing") from None
            known, state = self._cached
            if digest != known:
                state = self._load()
                self._cached = digest, state
            reached = max(self.stamps(), default=0)
        if state.version < reached:
            raise self._damage(f"it shows commit {state.version}, but the store has reached commit {reached}")
        return state

    def _load(self) -> State:
        try:
            problems = lmdb.verify.verify(str(self._path), subdir=False)
        except PermissionError:
            raise
        except Exception as error:  # damage can make the verifier itself fail, in many ways
            raise self._damage(error) from error
        if problems:
            raise self._damage(problems[0])
        try:
            with self._environment(readonly=True, map_size=self._path.stat().st_size) as env, env.begin() as reading:
                items = dict(reading.cursor())
            return decode_state(self._root, items)
        except (lmdb.Error, ValueError, KeyError, TypeError, RecursionError) as error:
            raise self._damage(f"{type(error).__name__}: {error}") from error

    def write(self, state: State) -> None:
        """The commit point. The caller holds the writer's lock, and has read the catalog under it."""
        items = encode_state(state)
        with locks.locked(self._root, exclusive=True), fs.errors(f"commit to {self._path}"):
            used_bytes = self._path.stat().st_size if self._path.exists() else 0
            room_bytes = used_bytes + sum(4 * len(value) + (64 << 10) for value in items.values()) + (1 << 20)
            try:
                with self._environment(map_size=room_bytes) as env:
                    writing = env.begin(write=True)
                    old = dict(writing.cursor())
                    for key in old.keys() - items.keys():
                        writing.delete(key)
                    for key, value in items.items() - old.items():
                        writing.put(key, value)
                    fs.commit(self._path, writing)
            except lmdb.Error as error:
                raise OSError(errno.ENOSPC if isinstance(error, lmdb.DiskError) else errno.EIO, str(error)) from error
            self._stamp(state.version)

    def settle(self, state: State) -> None:
        """Finishes a commit whose writer died part-way. Call before deleting what earlier commits needed."""
        with locks.locked(self._root, exclusive=True), fs.errors(f"sync {self._path}"):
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
            os.close(fs.create(new))
        fs.sync_path(self._root)
