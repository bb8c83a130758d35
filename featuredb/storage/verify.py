"""Checking every byte that a commit refers to."""

from __future__ import annotations

import errno
from pathlib import Path

from .._progress import tracked
from ..errors import CorruptionError, StorageError
from ..io import fs
from ..io.backend import choose_backend
from .blobs import MissingFileError, open_blob
from .records import Blob, GraphRecord, PlanRecord, TagRecord, blobs_in
from .rows import check_whole
from .state import NamedRecord
from .store import Store


def _cure(holder: NamedRecord, blob: Blob) -> str:
    name = holder.name
    record = holder.record
    if isinstance(record, PlanRecord):
        if blob in blobs_in(record.tables):
            return f"refresh_plan({name!r}) rebuilds it from the stored batches"
        return "the stored batches cannot be rebuilt; create the plan again"
    if isinstance(record, TagRecord):
        return f"restore the file, or give that version up with drop_tag({name!r})"
    if isinstance(record, GraphRecord) and blob in blobs_in(record.index):
        return f"index_graph({name!r}) drops the index, which can then be built again"
    if blob.path:
        return "restore the file, or attach it again to accept what it holds now"
    return "it cannot be rebuilt from the store; put it again from its source"


def _check(folder: Path, blob: Blob) -> None:
    file = open_blob(folder, blob)
    check_whole(file, choose_backend("auto", [file], may_map=False))


def _is_damage(error: StorageError) -> bool:
    """Raises one that says nothing of the store."""
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOLCK):
        raise error
    return isinstance(error, CorruptionError) or error.errno == errno.EIO


def verify(store: Store) -> list[str]:
    try:
        state = store.check()
    except StorageError as error:
        return [f"{error}; restore that file, or build the store again" if _is_damage(error) else str(error)]
    problems = []
    with fs.errors(f"list {store.root}"):
        if not store.catalog.stamps():
            lack = "has no commit-N file, so a rolled-back catalog would go unseen"
            problems.append(f"{store.root} {lack}; gc rebuilds it")
    holders: dict[Blob, NamedRecord] = {}
    for holder in state.records():
        for blob in blobs_in(holder.record):
            holders.setdefault(blob, holder)
    for blob, holder in tracked(holders.items(), "verifying"):
        try:
            _check(store.data, blob)
        except StorageError as error:
            cure = f"; {_cure(holder, blob)}" if _is_damage(error) else ""
            if not isinstance(error, MissingFileError) or blob.id in store.catalog.read().blob_ids():
                problems.append(f"{holder.kind} {holder.name!r}: {error}{cure}")
    return problems
