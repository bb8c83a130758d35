"""Changing a remote's index safely, though pyarrow.fs has no compare-and-swap.

The indexes are numbered, and none is ever overwritten. Those who propose the next one agree on it as in Disk Paxos
(Gafni and Lamport), through empty objects whose names say everything. Each writes its own and then lists the others',
so of two rivals at least one sees the other. Nobody holds a lock and no clock is trusted, so a process may die or stall
at any step.

    N-ID.index             a proposal
    N-ID.ballot-R          its proposer has begun round R
    N-ID.vote-R-OTHER      and in that round backs the proposal OTHER
    N-ID.chosen            ID is index N
"""

from __future__ import annotations

import contextlib
import errno
import re
import secrets
import time
from typing import NamedTuple

from ..errors import StorageError
from ..storage.records import new_id
from .bucket import Bucket, MissingObjectError
from .records import IndexRecord, sealed, unsealed

LOG = "log"
_NAME = re.compile(
    r"([0-9]{12})-([0-9a-f]{16})\.(index|ballot|vote|chosen)(?:-([0-9]{1,9}))?(?:-([0-9a-f]{16}))?(\..*)?"
)
_KEPT_INDEXES = 8  # a listing is not instant, and must not miss both the old ones and the new
_MOST_ROUNDS = 40
_PAUSE_SECONDS = 0.05


class Numbered(NamedTuple):
    """An index, as it was read. Number 0 is that of a remote which nothing was pushed to."""

    number: int
    record: IndexRecord


class _Notice(NamedTuple):
    name: str
    number: int
    proposer: int
    kind: str
    round: int
    backed: int

    @property
    def ballot(self) -> tuple[int, int]:
        return self.round, self.proposer


def _name(number: int, proposer: int, kind: str) -> str:
    return f"{LOG}/{number:012d}-{proposer:016x}.{kind}"


def _notices(bucket: Bucket) -> list[_Notice]:
    names = filter(None, map(_NAME.fullmatch, bucket.sizes(LOG)))
    return [
        _Notice(name[0], int(name[1]), int(name[2], 16), name[3], int(name[4] or 0), int(name[5] or "0", 16))
        for name in names
    ]


def _chosen(notices: list[_Notice]) -> dict[int, int]:
    return {notice.number: notice.proposer for notice in notices if notice.kind == "chosen"}


def read(bucket: Bucket) -> Numbered:
    tried = None
    while True:
        chosen = _chosen(_notices(bucket))
        if not chosen:
            bucket.require_bucket()
            return Numbered(0, IndexRecord())
        number = max(chosen)
        name = _name(number, chosen[number], "index")
        try:
            data = bucket.read_record(name)
        except MissingObjectError:
            if number == tried:
                raise
            tried = number  # later ones may have pushed it out
            continue
        return Numbered(number, unsealed(IndexRecord, data, chosen[number], f"{bucket.url}/{name}"))


def _tidy(bucket: Bucket, notices: list[_Notice], number: int) -> None:
    with contextlib.suppress(StorageError):  # whoever may push need not be allowed to delete
        for notice in notices:
            if notice.number <= number - _KEPT_INDEXES:
                bucket.delete(f"{LOG}/{notice.name}")


def replace(bucket: Bucket, earlier: Numbered, record: IndexRecord) -> bool:
    """Makes `record` the index after `earlier`. False if another's came first: read that, and decide again."""
    number = earlier.number + 1
    own = new_id()
    bucket.write(_name(number, own, "index"), sealed(record, own))
    own_round = 1
    for attempt in range(_MOST_ROUNDS):
        backed = None
        for step in ("ballot", "vote"):
            kind = f"ballot-{own_round}" if step == "ballot" else f"vote-{own_round}-{backed:016x}"
            bucket.write(_name(number, own, kind), b"")
            notices = _notices(bucket)
            chosen = _chosen(notices)
            if max(chosen, default=0) >= number:
                return chosen.get(number) == own
            rivals = [notice for notice in notices if notice.number == number]
            highest = max((notice.ballot for notice in rivals), default=(0, 0))
            if highest > (own_round, own):
                own_round = highest[0] + 1
                break
            if step == "ballot":  # an earlier vote may have won already, so it is finished first
                votes = sorted((notice.ballot, notice.backed) for notice in rivals if notice.kind == "vote")
                backed = votes[-1][1] if votes else own
        else:
            assert backed is not None
            bucket.write(_name(number, backed, "chosen"), b"")
            _tidy(bucket, notices, number)
            return backed == own
        time.sleep(_PAUSE_SECONDS * (attempt + 1) * secrets.randbelow(100) / 100)
    raise StorageError(errno.EBUSY, f"too many others are changing {bucket.url}; try again")
