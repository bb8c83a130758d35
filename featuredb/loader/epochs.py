"""What the loaders of every framework share: pass after pass over one stream, and the place in it."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, TypeVar

import torch.distributed

from .. import Batch, Database, Explanation, InvalidInputError, Request, Snapshot, Stream, StreamStats
from .. import open as open_store
from .._arrays import whole_number

Self = TypeVar("Self", bound="Epochs")
Source = Database | Snapshot | str | os.PathLike[str]

_END = object()


def snapshot_of(db: Source) -> Snapshot:
    if isinstance(db, str | os.PathLike):
        db = open_store(db)
    if not isinstance(db, Database | Snapshot):
        raise InvalidInputError(
            f"expected a store from featuredb.open(path), its snapshot or its path, not a {type(db).__name__}; "
            "`featuredb import` makes a store of your data"
        )
    return db.snapshot() if isinstance(db, Database) else Snapshot(db._store, db._state)


def ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """torch.distributed's, where they are not given."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if is_distributed else 1
    if rank is None:
        if not is_distributed and world_size != 1:
            raise InvalidInputError(f"world_size={world_size!r} needs a rank, as torch.distributed is not set up")
        rank = torch.distributed.get_rank() if world_size != 1 else 0
    return rank, world_size


class Place(NamedTuple):
    epoch: int
    position: int


class Feed:
    """Where a loader's batches come from. It must not refer to the loader, whose scratch goes when it is dropped."""

    length: int | None = None
    looks_across = True
    """Whether an epoch's batches may be made before the epoch before it has ended."""
    repeats = True
    """Whether an epoch can be begun again."""

    def requests(self, place: Place) -> Iterable[tuple[Any, Any]]:
        """The rest of that epoch, as pairs of what a stream takes and a small note that comes back with it."""
        raise NotImplementedError


class GivenFeed(Feed):
    """The caller's batches: an iterable, or a function from an epoch's number to one."""

    def __init__(self, batches: Any, split: Callable[[Any], tuple[Any, Any]]) -> None:
        if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or callable(batches)):
            raise InvalidInputError(
                f"batches must be an iterable, or a function that gives one for each epoch, not {batches!r:.60}"
            )
        self._batches, self._split, self._was_begun = batches, split, False
        self.looks_across, self.repeats = not isinstance(batches, Iterable), not isinstance(batches, Iterator)
        try:
            self.length = len(batches) if isinstance(batches, Sized) else None
        except (TypeError, NotImplementedError):  # a DataLoader or a data pipe over something with no length
            self.length = None

    def requests(self, place: Place) -> Iterator[tuple[Any, Any]]:
        if self._was_begun and not self.repeats:
            raise InvalidInputError(
                "batches is an iterator, which serves one pass; give a function that makes one for each epoch"
            )
        self._was_begun = True
        for position, batch in enumerate(self._batches(place.epoch) if self.looks_across else self._batches):
            if position >= place.position:
                yield self._split(batch)


def _requests(feed: Feed, place: Place, notes: collections.deque, nothing: Request) -> Iterator[Any]:
    """An empty request ends each epoch."""
    while True:
        for request, note in feed.requests(place):
            notes.append(note)
            yield request
        notes.append(_END)
        yield nothing
        if not feed.looks_across:
            return
        place = Place(place.epoch + 1, 0)


class Epochs:
    """Each pass is the next epoch. One stream serves them all, and keeps its hot rows and scratch until `close`."""

    def __init__(self, snapshot: Snapshot, feed: Feed, table: str | None, options: dict[str, Any]) -> None:
        self._snapshot, self._feed, self._table, self._options = snapshot, feed, table, options
        self._place, self._is_restored = Place(0, 0), False
        self._pass: object | None = None
        """Stands for a pass that has begun, and not ended."""
        self._stream: Stream | None = None
        self._stream_place: Place | None = None
        self._notes: collections.deque = collections.deque()
        self._owner = os.getpid()
        self._open()

    def _finish(self, batch: Batch, note: Any, place: Place) -> Any:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """All that a position depends on."""
        return {"batches": self._feed.length}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at epoch {self.epoch}, batch {self._place.position}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None, "_stream_place": None, "_notes": collections.deque()}

    def __len__(self) -> int:
        if self._feed.length is None:
            raise TypeError("the batches that were given have no length")
        return self._feed.length

    def _open(self) -> Stream:
        if self._stream is None or self._owner != os.getpid():
            self._stream = self._snapshot.stream((), self._table, **self._options)
            self._stream_place, self._owner = None, os.getpid()
        return self._stream

    def _seek(self) -> Stream:
        """The stream, about to give the batch at this loader's place."""
        stream, (epoch, position) = self._open(), self._place
        at, self._stream_place = self._stream_place, None
        is_at_end = bool(self._notes) and self._notes[0] is _END
        if at and self._feed.looks_across and is_at_end and (at.epoch + 1, 0) == (epoch, position):
            next(stream)
            self._notes.popleft()
        elif at != self._place:
            self._notes, nothing = collections.deque(), Request({} if self._table is None else [])
            stream._restart(_requests(self._feed, self._place, self._notes, nothing), self._feed.length)
        self._stream_place = self._place
        return stream

    def __iter__(self) -> Iterator[Any]:
        if self._pass:
            self.set_epoch(self.epoch + 1)
        self._pass, self._is_restored = object(), False
        return self._batches(self._pass)

    def _batches(self, this_pass: object) -> Iterator[Any]:
        while self._pass is this_pass:
            stream, place = self._seek(), self._place
            self._stream_place = None  # should the stream fail
            batch, note = next(stream), self._notes.popleft()
            if note is _END:
                self._place, self._pass = Place(place.epoch + 1, 0), None
                self._stream_place = self._place if self._feed.looks_across else None
                return
            self._place = self._stream_place = Place(place.epoch, place.position + 1)
            yield self._finish(batch, note, place)
        raise InvalidInputError(
            "this pass is over, since another was begun or the epoch was set; two passes at once need two loaders"
        )

    @property
    def epoch(self) -> int:
        """The number of the running epoch, or else of the next."""
        return self._place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A position restored for this same epoch is kept."""
        epoch = whole_number(epoch, "the epoch's number")
        if not (self._is_restored and epoch == self.epoch):
            self._place, self._is_restored = Place(epoch, 0), False
        self._pass = None

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its batches have been yielded, in types that JSON takes."""
        return {**self._place._asdict(), "settings": self._settings()}

    def _checked_state(self, state: Any, but: str = "") -> Place:
        if not isinstance(state, dict) or not {*Place._fields, "settings"} <= state.keys():
            raise InvalidInputError(f"{state!r:.60} did not come from state_dict")
        place = Place(*(whole_number(state[key], f"the saved {key}") for key in Place._fields))
        for key, value in self._settings().items() if place.position else ():
            if key != but and (saved := state["settings"].get(key)) != value:
                raise InvalidInputError(f"the position was saved with {key}={saved!r}, but now {key}={value!r}")
        return place

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken."""
        self._place, self._is_restored = self._checked_state(state), True
        self._pass = self._stream_place = None

    @property
    def stats(self) -> StreamStats:
        """Of all passes so far, with what has been read ahead for the next."""
        return self._open().stats

    def explain(self) -> Explanation:
        """How it reads, what an epoch costs, and what other budgets would give. Print it, or use it as a dict."""
        if self._pass or self._open()._has_chosen:
            return self._open().explain()
        told = self._seek().explain()
        if self._feed.repeats and not self._feed.looks_across:
            self._stream_place = None  # the caller may yet change the order
        return told

    def close(self) -> None:
        """Frees its memory, scratch and threads. Another pass would take them again."""
        if self._stream is not None:
            self._stream.close()
        self._stream = self._stream_place = None

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
