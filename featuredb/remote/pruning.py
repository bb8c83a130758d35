"""Pruning: one new index without the old versions, and then deleting what it does not need."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import InvalidInputError
from ..storage.store import check_name
from . import log, transfers, versions
from .bucket import Bucket, MissingObjectError
from .records import IndexRecord
from .versions import RemoteVersion


@dataclass(frozen=True)
class Pruned:
    """What `prune` did, or would do."""

    removed: list[RemoteVersion]
    kept: list[RemoteVersion]
    freed_bytes: int


def _pruned(bucket: Bucket, index: IndexRecord, dropped_tags: list[str]) -> IndexRecord:
    dropped = [versions.require_version(bucket, index, tag) for tag in dropped_tags]
    wanted = (listed for listed in index.versions if listed.tag or listed.manifest == index.newest)
    kept = tuple(listed for listed in wanted if not listed.holds_erased and listed not in dropped)
    survivors: dict[str, int] = {}
    for listed in kept:
        ids = versions.ids_in(versions.read_manifest(bucket, index, listed), listed)
        survivors |= {f"{object_id:016x}": index.generation_of(object_id) for object_id in ids}
    return dataclasses.replace(
        index, versions=kept, has_erased_leftovers=False, generation=index.generation + 1, survivors=survivors
    )


def prune(
    url: str | os.PathLike[str], drop_tags: Iterable[str] = (), *, dry_run: bool = False, threads: int = 8
) -> Pruned:
    """Remove from the remote at `url` every version but the newest commit and the tags, with what unfinished pushes
    left. Also remove the tags in `drop_tags`, and any version, tagged or not, that holds erased nodes.

    It is safe while others push and pull, but a push that is running sends its files again. With `dry_run` it only
    says what it would do. `threads` delete at once.

    Raises:
        NotFoundError: the remote lacks one of `drop_tags`.
        StorageError: nothing was pushed there, or the server refused.

    Example:
        db.push("backup")
        print(featuredb.prune("backup").removed)
    """
    if isinstance(drop_tags, str) or not isinstance(drop_tags, Iterable):
        raise InvalidInputError(f"drop_tags must be a list of names, not {drop_tags!r:.60}")
    dropped_tags = [check_name(tag) for tag in drop_tags]
    threads = transfers.check_threads(threads)
    bucket = Bucket(url, "prune", threads)
    while True:
        earlier = versions.existing_index(bucket)
        try:
            index = _pruned(bucket, earlier.record, dropped_tags)
        except MissingObjectError:
            if log.read(bucket).number == earlier.number:
                raise
            continue
        if dry_run or log.replace(bucket, earlier, index):
            break
    condemned = {name: nbytes for name, nbytes in versions.list_objects(bucket).items() if index.condemns(name)}
    if not dry_run:
        versions.delete_objects(bucket, condemned, threads)
    removed = [versions.told(index, listed) for listed in earlier.record.versions if listed not in index.versions]
    return Pruned(removed, [versions.told(index, listed) for listed in index.versions], sum(condemned.values()))
