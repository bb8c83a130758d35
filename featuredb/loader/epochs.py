"""Pass after pass, and the place in them: over one stream, or over a plan."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, NamedTuple, TypeVar

from .. import Batch, Database, Epoch, InvalidInputError, Plan, Request, Snapshot, Stream
from .. import open as open_store
from .._arrays import whole_number
from ..snapshot import reopened
from .order import Place, RankShare

Self = TypeVar("Self", bound="Epochs")
StoreLike = Database | Snapshot | str | os.PathLike[str]

_END = object()
_LONG_EPOCH_BATCHES = 256  # reading on into the next epoch then wastes little, should there be none
_LOOK_AHEAD_GROWTH = 4  # short epochs are read ahead by up to so many times as many as have been begun


class Epochs:
    """Each pass is the next epoch."""

    def __init__(self, length: int | None, share: RankShare | None = None) -> None:
        self._length, self._share = length, share
        self._place = Place(0, 0)
        self._restored: Place | None = None
        """From `load_state_dict`, until a pass begins."""
        self._pass: object | None = None
        """Stands for a pass that has begun, and not ended."""

    def _rest(self, place: Place) -> Generator[tuple[Batch, Any], None, None]:
        """The epoch's batches from that place on, each with its note."""
        raise NotImplementedError

    def _finish(self, batch: Batch, note: Any, place: Place) -> Any:
        """The batch in the framework's form."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """All that a position depends on."""
        return {"batches": self._length}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at epoch {self.epoch}, batch {self._place.position}>"

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the batches that were given have no length")
        return self._length

    def _upcoming(self) -> Place:
        return Place(self._place.epoch + 1, 0) if self._pass else self._place

    def __iter__(self) -> Iterator[Any]:
        """A pass begins with its first batch, since trainers make iterators that they never use."""
        if self._share:
            self._share.check_world()
        self._place, self._restored = self._upcoming(), None
        self._pass = this_pass = object()
        with contextlib.closing(self._rest(self._place)) as rest:
            for batch, note in rest:
                place = self._place
                self._place = Place(place.epoch, place.position + 1)
                yield self._finish(batch, note, place)
                if self._pass is not this_pass:
                    raise InvalidInputError(
                        "this pass is over, since another was begun or the epoch was set; "
                        "two passes at once need two loaders"
                    )
        self._place, self._pass = Place(self._place.epoch + 1, 0), None

    @property
    def epoch(self) -> int:
        """The number of the running epoch, or else of the next."""
        return self._place.epoch

    def _move_to(self, place: Place) -> None:
        self._place, self._pass = place, None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A position restored for this same epoch is kept."""
        if whole_number(epoch, "the epoch's number") >= 2**62:
            raise InvalidInputError(f"the epoch's number must be below 2^62, not {epoch!r}")
        if self._restored and self._restored.epoch != epoch:
            self._restored = None
        self._move_to(self._restored or Place(int(epoch), 0))

    def _state_at(self, place: Place) -> dict[str, Any]:
        longest = self._share.longest if self._share else self._length
        is_finished = longest is not None and 0 < longest <= place.position
        return {**place._asdict(), "is_finished": is_finished, "settings": self._settings()}

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its batches have been yielded, in types that JSON takes."""
        return self._state_at(self._place)

    def _saved_place(self, state: Any, but: str = "") -> Place:
        """A setting that the state lacks, as an earlier release's may, is not compared."""
        if not isinstance(state, dict) or not {*Place._fields, "settings"} <= state.keys():
            raise InvalidInputError(f"{state!r:.60} did not come from state_dict")
        place = Place(*(whole_number(state[key], f"the saved {key}") for key in Place._fields))
        if state.get("is_finished"):
            return Place(place.epoch, place.position if self._length is None else self._length)
        for key, value in self._settings().items() if place.position else ():
            saved = state["settings"].get(key, value)
            if key != but and saved != value:
                raise InvalidInputError(
                    f"the position was saved with {key}={saved!r}, but now {key}={value!r}; "
                    f"to go on from the next epoch, call set_epoch({place.epoch + 1}) instead"
                )
        return place

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken. One rank's state serves every rank."""
        self._restored = self._saved_place(state)
        self._move_to(Place(self._restored.epoch + 1, 0) if state.get("is_finished") else self._restored)

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PlanEpochs(Epochs):
    def __init__(
        self,
        plan: Plan,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: str | None = None,
        prefetch: int = 4,
        device: Any = None,
        device_memory: int | str = 0,
    ) -> None:
        if not isinstance(plan, Plan):
            raise InvalidInputError(f"expected a plan from db.plan(name), not {plan!r:.60}")
        share = RankShare(len(plan), rank, world_size, uneven, bool(shuffle))
        super().__init__(share.length, share)
        self._plan, self._device = plan, device
        self._order = {"shuffle": bool(shuffle), "seed": whole_number(seed, "seed", None)}
        self._options = {"rank": share.rank, "world_size": share.world_size, "uneven": share.uneven, **self._order}
        self._options |= {"prefetch": prefetch, "device": device, "device_memory": device_memory}
        self._replay: Epoch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_replay": None}

    def _rest(self, place: Place, **changes: Any) -> Generator[tuple[Batch, None], None, None]:
        options: dict[str, Any] = self._options | {"start": min(place.position, len(self))} | changes
        with self._plan.epoch(place.epoch, **options) as self._replay:
            yield from ((batch, None) for batch in self._replay)

    def _settings(self) -> dict[str, Any]:
        assert self._share
        window = self._plan.window if self._order["shuffle"] else None
        rows = [table.count for table in self._plan._record.trace.tables]  # other samples will hardly have as many
        plan = {"batches": len(self._plan), "window": window, "rows": rows}
        return plan | self._share.settings() | self._order

    @property
    def stats(self) -> Any:
        """The plan's, in this process."""
        return self._plan.stats

    def explain(self) -> dict[str, Any]:
        """The plan's layout, and what an epoch reads."""
        return self._plan.explain()

    def close(self) -> None:
        """Ends the running pass, and its threads."""
        if self._replay is not None:
            self._replay.close()
        self._replay = None
        self._move_to(self._upcoming())


class Drawing(NamedTuple):
    request: Any
    """What a stream takes."""
    note: Any
    """Something small, which comes back with the batch."""


class Feed:
    """Where a stream's batches come from. It must not refer to the loader, whose scratch goes when it is dropped."""

    length: int | None = None
    share: RankShare | None = None
    looks_across = True
    """Whether an epoch's batches may be made before the epoch before it has ended."""
    repeats = True
    """Whether an epoch can be begun again."""

    def open(self, snapshot: Snapshot, options: dict[str, Any]) -> dict[str, Any]:
        """Returns the stream's options, less what it takes of the budgets itself."""
        return options

    def close(self) -> None:
        """Lets go of all that came from the snapshot."""

    def drawings(self, place: Place) -> Generator[Drawing, None, None]:
        """The rest of that epoch."""
        raise NotImplementedError


class GivenFeed(Feed):
    """The caller's batches: an iterable, or a function from an epoch's number to one."""

    def __init__(self, batches: Any, split: Callable[[Any], Drawing] | None = None) -> None:
        if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or callable(batches)):
            raise InvalidInputError(
                f"batches must be an iterable, or a function that gives one for each epoch, not {batches!r:.60}"
            )
        self._batches, self._split, self._was_begun = batches, split, False
        self.looks_across = not isinstance(batches, Iterable)
        self.repeats = not isinstance(batches, Iterator)
        with contextlib.suppress(TypeError, NotImplementedError):  # a DataLoader over something with no length
            self.length = len(batches) if isinstance(batches, Sized) else None

    def drawings(self, place: Place) -> Generator[Drawing, None, None]:
        if self._was_begun and not self.repeats:
            raise InvalidInputError(
                "batches is an iterator, which serves one pass; give a function that makes one for each epoch"
            )
        self._was_begun = True
        for position, batch in enumerate(self._batches(place.epoch) if self.looks_across else self._batches):
            if position >= place.position:
                yield self._split(batch) if self._split else Drawing(batch, None)


def _requests(feed: Feed, place: Place, last_epoch: int, notes: collections.deque, nothing: Request) -> Iterator[Any]:
    """An empty request lies between two epochs. Short ones end with `last_epoch`."""
    while True:
        count = place.position
        with contextlib.closing(feed.drawings(place)) as drawings:
            for request, note in drawings:
                notes.append(note)
                count += 1
                yield request
        if not feed.looks_across or (count < _LONG_EPOCH_BATCHES and place.epoch >= last_epoch):
            return
        notes.append(_END)
        yield nothing
        place = Place(place.epoch + 1, 0)


class StreamEpochs(Epochs):
    """One stream serves all passes, and keeps its hot rows and scratch until `close`."""

    def __init__(self, db: StoreLike, feed: Feed, table: str | None, options: dict[str, Any]) -> None:
        if isinstance(db, str | os.PathLike):
            db = open_store(db)
        if not isinstance(db, Database | Snapshot):
            raise InvalidInputError(
                f"expected a store from featuredb.open(path), its snapshot or its path, not a {type(db).__name__}; "
                "`featuredb import` makes a store of your data"
            )
        snapshot = db.snapshot() if isinstance(db, Database) else db
        self._commit = snapshot._store, snapshot._state
        self._feed, self._table, self._options = feed, table, options
        self._stream: Stream | None = None
        self._stream_place: Place | None = None
        self._notes: collections.deque = collections.deque()
        self._last_stats: Any = None
        self._passes_begun, self._owner = 0, os.getpid()
        self._open()
        super().__init__(feed.length, feed.share)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None, "_stream_place": None, "_notes": collections.deque()}

    def _open(self) -> Stream:
        if self._stream is None or self._owner != os.getpid():
            snapshot = reopened(*self._commit)
            stream = snapshot.stream((), self._table, **self._feed.open(snapshot, self._options))
            self._stream, self._stream_place, self._owner = stream, None, os.getpid()
        return self._stream

    def _seek(self, place: Place) -> Stream:
        """The stream, about to give the batch at that place."""
        stream = self._open()
        at, self._stream_place = self._stream_place, None
        if at and place == (at.epoch + 1, 0) and self._notes and self._notes[0] is _END:
            next(stream)
            self._notes.popleft()
        elif at != place:
            self._notes, nothing = collections.deque(), Request({} if self._table is None else [])
            last_epoch = place.epoch + _LOOK_AHEAD_GROWTH * max(self._passes_begun - 1, 0)
            stream._restart(_requests(self._feed, place, last_epoch, self._notes, nothing), self._length)
        self._stream_place = place
        return stream

    def _rest(self, place: Place) -> Generator[tuple[Batch, Any], None, None]:
        self._passes_begun += 1
        while True:
            stream = self._seek(place)
            self._stream_place = None  # should the stream fail, or end
            if (batch := next(stream, None)) is None:
                return
            if (note := self._notes.popleft()) is _END:
                self._stream_place = Place(place.epoch + 1, 0)
                return
            place = self._stream_place = Place(place.epoch, place.position + 1)
            yield batch, note

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream_place = None

    @property
    def stats(self) -> Any:
        """Of all passes so far, with what has been read ahead for the next."""
        return self._last_stats if self._stream is None and self._last_stats else self._open().stats

    def explain(self) -> Any:
        """How it reads, what an epoch costs, and what other budgets would give. Print it, or use it as a dict."""
        if self._open()._has_chosen or self._pass:
            return self._open().explain()
        told = self._seek(self._place).explain()
        if self._feed.repeats and not self._feed.looks_across:
            self._stream_place = None  # the caller may yet change the order
        return told

    def close(self) -> None:
        """Frees its memory, scratch and threads, and lets `gc` have its commit. Another pass would take them again."""
        if self._stream is not None:
            self._stream.close()
            self._last_stats = self._stream.stats
        self._stream = self._stream_place = None
        self._feed.close()
