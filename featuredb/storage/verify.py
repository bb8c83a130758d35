"""Checking every byte that a commit refers to."""

from __future__ import annotations

from .._progress import tracked
from ..errors import StorageError
from ..io.backend import choose_backend
from .blobs import MissingFileError, open_blob
from .records import Blob, PlanRecord, Record, blobs_in
from .rows import check_whole
from .store import Store


def _cure(name: str, record: Record, blob: Blob) -> str:
    if isinstance(record, PlanRecord):
        if blob in blobs_in(record.tables):
            return f"refresh_plan({name!r}) rebuilds it from the stored batches"
        return "the stored batches cannot be rebuilt; create the plan again"
    if blob.path:
        return "restore the file, or attach it again to accept what it holds now"
    return "it cannot be rebuilt from the store; put it again from its source"


def verify(store: Store) -> list[str]:
    try:
        state = store.check()
    except StorageError as error:
        return [f"{error}; restore that file, or build the store again"]
    problems = []
    if not store.catalog.stamps():
        problems.append(f"{store.root} has no commit-N file, so a rolled-back catalog would go unseen; gc rebuilds it")
    work = [(kind, name, record, blob) for kind, name, record in state.records() for blob in blobs_in(record)]
    for kind, name, record, blob in tracked(work, "verifying"):
        try:
            file = open_blob(store.data, blob)
            check_whole(file, choose_backend("auto", [file], may_map=False))
        except StorageError as error:
            if not isinstance(error, MissingFileError) or blob.id in store.catalog.read().blob_ids():
                problems.append(f"{kind} {name!r}: {error}; {_cure(name, record, blob)}")
    return problems
