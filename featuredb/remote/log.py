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


class _Ballot(NamedTuple):
    """A higher one wins."""

    round: int
    proposer: int


class _Notice(NamedTuple):
    name: str
    number: int
    proposer: int
    kind: str
    round: int
    backed: int

    @property
    def ballot(self) -> _Ballot:
        return _Ballot(self.round, self.proposer)


def _name(number: int, proposer: int, kind: str) -> str:
    return f"{LOG}/{number:012d}-{proposer:016x}.{kind}"


def _notice(match: re.Match[str]) -> _Notice:
    number, proposer, kind, in_round, backed, _ = match.groups("0")
    return _Notice(match[0], int(number), int(proposer, 16), kind, int(in_round), int(backed, 16))


def _notices(bucket: Bucket) -> list[_Notice]:
    return [_notice(match) for match in map(_NAME.fullmatch, bucket.sizes(LOG)) if match]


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


def _announce(bucket: Bucket, number: int, proposer: int, kind: str) -> list[_Notice]:
    """Writes a notice, and only then lists them all."""
    bucket.write(_name(number, proposer, kind), b"")
    return _notices(bucket)


def _is_decided(notices: list[_Notice], number: int) -> bool:
    return max(_chosen(notices), default=0) >= number


def _highest_ballot(notices: list[_Notice], number: int) -> _Ballot:
    return max((notice.ballot for notice in notices if notice.number == number), default=_Ballot(0, 0))


def _is_leading(notices: list[_Notice], number: int, ballot: _Ballot) -> bool:
    return not _is_decided(notices, number) and _highest_ballot(notices, number) <= ballot


def _to_back(notices: list[_Notice], number: int, proposer: int) -> int:
    """An earlier vote may have won already, so it is finished first."""
    votes = [notice for notice in notices if notice.number == number and notice.kind == "vote"]
    return max(votes, key=lambda vote: (vote.ballot, vote.backed)).backed if votes else proposer


def replace(bucket: Bucket, earlier: Numbered, record: IndexRecord) -> bool:
    """Makes `record` the index after `earlier`. False if another's came first: read that, and decide again."""
    number = earlier.number + 1
    proposer = new_id()
    bucket.write(_name(number, proposer, "index"), sealed(record, proposer))
    ballot = _Ballot(1, proposer)
    for attempt in range(_MOST_ROUNDS):
        notices = _announce(bucket, number, proposer, f"ballot-{ballot.round}")
        if _is_leading(notices, number, ballot):
            backed = _to_back(notices, number, proposer)
            notices = _announce(bucket, number, proposer, f"vote-{ballot.round}-{backed:016x}")
            if _is_leading(notices, number, ballot):
                bucket.write(_name(number, backed, "chosen"), b"")
                _tidy(bucket, notices, number)
                return backed == proposer
        if _is_decided(notices, number):
            return _chosen(notices).get(number) == proposer
        ballot = _Ballot(_highest_ballot(notices, number).round + 1, proposer)
        time.sleep(_PAUSE_SECONDS * (attempt + 1) * secrets.randbelow(100) / 100)
    raise StorageError(errno.EBUSY, f"too many others are changing {bucket.url}; try again")
