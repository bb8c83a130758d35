"""Pass after pass, and the place in them: over a plan, over one stream, or gathered one by one."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, TypeVar

from .. import Batch, Database, Epoch, InvalidInputError, Plan, Request, Snapshot, Stream, Table
from .. import open as open_store
from .._arrays import as_flat_ids, whole_number
from ..io.threads import Threads
from ..plan.order import part
from ..snapshot import reopened
from .order import Place
from .ranks import LaunchedShare, Leg

Self = TypeVar("Self", bound="Epochs")
StoreLike = Database | Snapshot | str | os.PathLike[str]

_END = object()
_OF_DIVISION = ("world_size", "uneven", "batches")  # the settings that change with the number of ranks
_LONG_EPOCH_BATCHES = 256  # reading on into the next epoch then wastes little, should there be none
_LOOK_AHEAD_GROWTH = 4  # short epochs are read ahead by up to so many times as many as have been begun


class Epochs:
    """Each pass is the next epoch."""

    def __init__(self, length: int | None, share: LaunchedShare | None = None) -> None:
        self._length = length
        self._share = share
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

    def _now(self) -> Place:
        """The place, after catching up with any other process that moves it."""
        return self._place

    def _upcoming(self) -> Place:
        place = self._now()
        return Place(place.epoch + 1, 0) if self._pass else place

    def __iter__(self) -> Iterator[Any]:
        """A pass begins with its first batch, since trainers make iterators that they never use."""
        if self._share:
            self._share.check_world()
        self._place = self._upcoming()
        self._restored = None
        this_pass = object()
        self._pass = this_pass
        with contextlib.closing(self._rest(self._place)) as rest:
            for batch, note in rest:
                place = self._place
                self._place = Place(place.epoch, place.position + 1, place.legs)
                yield self._finish(batch, note, place)
                if self._pass is not this_pass:
                    raise InvalidInputError(
                        "this pass is over, since another was begun or the epoch was set; "
                        "two passes at once need two loaders"
                    )
        self._place = Place(self._place.epoch + 1, 0)
        self._pass = None

    @property
    def epoch(self) -> int:
        """The number of the running epoch, or else of the next."""
        return self._now().epoch

    @property
    def remaining(self) -> int:
        """How many batches this rank has yet to get in that epoch. `len` is always that of a whole one."""
        place = self._now()
        length = self._share.after(place.legs).length if self._share else len(self)
        return max(length - place.position, 0)

    def _move_to(self, place: Place) -> None:
        self._place = place
        self._pass = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A position restored for this same epoch is kept."""
        if whole_number(epoch, "the epoch's number") >= 2**62:
            raise InvalidInputError(f"the epoch's number must be below 2^62, not {epoch!r}")
        if self._now().legs and self._pass and self.remaining:
            warnings.warn(
                f"epoch {self.epoch}, which other ranks began, is left with {self.remaining} of its batches unread; "
                "count its steps by `remaining`, and not by `len`",
                stacklevel=2,
            )
        if self._restored and self._restored.epoch != epoch:
            self._restored = None
        self._move_to(self._restored or Place(int(epoch), 0))

    def _state_at(self, place: Place) -> dict[str, Any]:
        longest = self._share.after(place.legs).longest if self._share else self._length
        is_finished = longest is not None and 0 < longest <= place.position
        legs = [[leg.world_size, leg.uneven, leg.workers, list(leg.steps)] for leg in place.legs]
        return place._asdict() | {"legs": legs, "is_finished": is_finished, "settings": self._settings()}

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its batches have been yielded, in types that JSON takes."""
        return self._state_at(self._place)

    def _is_redivided(self, state: dict[str, Any]) -> bool:
        """Whether it was saved under another division among ranks. False for a state that does not count all the
        ranks' batches, as an earlier release's does not."""
        share = self._share
        saved = state["settings"]
        if share is None or "all_batches" not in saved:
            return False
        return saved.get("world_size") != share.world_size or saved.get("uneven", share.uneven) != share.uneven

    def _saved_place(self, state: Any, ignored: str = "") -> Place:
        """The setting `ignored` is not compared, nor one that the state lacks, as an earlier release's may."""
        saved = state.get("settings") if isinstance(state, dict) else None
        if not isinstance(saved, dict) or not {"epoch", "position"} <= state.keys():
            raise InvalidInputError(f"{state!r:.60} did not come from state_dict")
        epoch = whole_number(state["epoch"], "the saved epoch")
        legs = tuple(Leg.checked(*leg) for leg in state.get("legs", ()))
        division = saved.get("world_size", 1), saved.get("uneven", "keep"), state.get("workers", 1)
        last = Leg.checked(*division, state["position"])
        if state.get("is_finished"):
            if self._share:
                return Place(epoch, self._share.longest)
            return Place(epoch, self._length or last.steps_of(0))
        if not legs and not any(last.steps):
            return Place(epoch, 0)
        is_redivided = self._is_redivided(state)
        for key, value in self._settings().items():
            if saved.get(key, value) != value and key != ignored and not (is_redivided and key in _OF_DIVISION):
                raise InvalidInputError(
                    f"the position was saved with {key}={saved[key]!r}, but now {key}={value!r}; "
                    f"to go on from the next epoch, call set_epoch({epoch + 1}) instead"
                )
        if is_redivided:
            return Place(epoch, 0, (*legs, last) if any(last.steps) else legs)
        return Place(epoch, last.steps_of(self._share.rank if self._share else 0), legs)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken. Another number of ranks shares what is left.

        One rank's state serves every rank. If they did not step together, put a list of all theirs in its "position".
        """
        self._restored = self._saved_place(state)
        self._move_to(Place(self._restored.epoch + 1, 0) if state.get("is_finished") else self._restored)

    def close(self) -> None:
        """Ends the running pass."""
        self._move_to(self._upcoming())

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PlanEpochs(Epochs):
    _share: LaunchedShare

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
        threads: int | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise InvalidInputError(f"expected a plan from db.plan(name), not {plan!r:.60}")
        share = LaunchedShare(len(plan), rank, world_size, uneven, bool(shuffle))
        super().__init__(share.length, share)
        self._plan = plan
        self._device = device
        self._order: dict[str, Any] = {"shuffle": bool(shuffle), "seed": whole_number(seed, "seed", None)}
        self._reading: dict[str, Any] = {"prefetch": prefetch, "device": device, "device_memory": device_memory}
        self._reading["threads"] = Threads(threads)
        self._replay: Epoch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_replay": None}

    def _rest(self, place: Place, workers: int = 1) -> Generator[tuple[Batch, None], None, None]:
        """Workers are asked in turn, so position p is batch `p // workers` of the share's part `p % workers`."""
        done, worker = divmod(place.position, workers)
        share = self._share.after(place.legs)
        rest = part(share.length, worker, workers)[done:]
        chosen = itertools.islice(share.numbers(rest.start), len(rest))
        is_shared = share.world_size * workers > 1
        with self._plan._replay(place.epoch, chosen, is_shared, **self._order, **self._reading) as self._replay:
            yield from zip(self._replay, itertools.repeat(None))

    def _settings(self) -> dict[str, Any]:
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
        super().close()


Drawing = tuple[Any, Any]
"""What a stream takes, and a note: something small, which comes back with the batch."""


class Feed:
    """Where a stream's batches come from. It must not refer to the loader, whose scratch goes when it is dropped."""

    length: int | None = None
    share: LaunchedShare | None = None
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
        self._batches = batches
        self._split = split
        self._was_begun = False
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
                yield self._split(batch) if self._split else (batch, None)


class GatherEpochs(Epochs):
    """Draws each batch only when it is asked for, and gathers its rows through the table's own cache."""

    def __init__(self, table: Table, batches: Any) -> None:
        if not isinstance(table, Table):
            raise InvalidInputError(f'expected a table such as db["x"], not {table!r:.60}')
        self._table = table
        self._feed = GivenFeed(batches)
        super().__init__(self._feed.length)

    def _rest(self, place: Place) -> Generator[tuple[Batch, Any], None, None]:
        with contextlib.closing(self._feed.drawings(place)) as drawings:
            for position, (given, note) in enumerate(drawings, place.position):
                request = given if isinstance(given, Request) else Request(given)
                ids = as_flat_ids(request.ids, f"the ids of batch {position}")
                yield Batch(position, ids, self._table.gather(ids), dict(request.payload or {}), False), note

    @property
    def stats(self) -> Any:
        """The table's."""
        return self._table.stats

    def explain(self) -> dict[str, Any]:
        return {"method": "gather", "table": self._table.name, "io": self.stats.io, "batches": self._length}


def _requests(feed: Feed, place: Place, last_epoch: int, notes: collections.deque, separator: Request) -> Generator:
    """The `separator`, an empty request, lies between two epochs. Short ones end with `last_epoch`."""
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
        yield separator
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
        self._store = snapshot._store
        self._state = snapshot._state
        self._feed = feed
        self._table = table
        self._options = options
        self._stream: Stream | None = None
        self._stream_place: Place | None = None
        """That of the batch which the stream gives next, or None if it must start again."""
        self._source: Generator | None = None
        self._notes: collections.deque = collections.deque()
        self._last_stats: Any = None
        self._passes_begun = 0
        self._pid = os.getpid()
        self._open()
        super().__init__(feed.length, feed.share)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None, "_stream_place": None, "_source": None, "_notes": collections.deque()}

    def _open(self) -> Stream:
        if self._stream is None or self._pid != os.getpid():
            snapshot = reopened(self._store, self._state)
            stream = snapshot.stream((), self._table, **self._feed.open(snapshot, self._options))
            self._stream_place = None
            self._stream = stream
            self._pid = os.getpid()
        return self._stream

    def _end_source(self) -> None:
        """Were it only dropped, Python would ignore a Ctrl-C that comes while its threads end."""
        if self._source is not None:
            self._source.close()
        self._source = None

    def _seek(self, place: Place) -> Stream:
        """The stream, about to give the batch at that place."""
        stream = self._open()
        reached = self._stream_place
        self._stream_place = None
        if reached and place == Place(reached.epoch + 1, 0) and self._notes and self._notes[0] is _END:
            next(stream)
            self._notes.popleft()
        elif reached != place:
            self._notes = collections.deque()
            separator = Request({} if self._table is None else [])
            last_epoch = place.epoch + _LOOK_AHEAD_GROWTH * max(self._passes_begun - 1, 0)
            self._end_source()
            self._source = _requests(self._feed, place, last_epoch, self._notes, separator)
            stream._restart(self._source, self._length)
        self._stream_place = place
        return stream

    def _rest(self, place: Place) -> Generator[tuple[Batch, Any], None, None]:
        self._passes_begun += 1
        while True:
            stream = self._seek(place)
            self._stream_place = None  # should the stream fail, or end
            batch = next(stream, None)
            if batch is None:
                return
            note = self._notes.popleft()
            if note is _END:
                self._stream_place = Place(place.epoch + 1, 0)
                return
            place = Place(place.epoch, place.position + 1, place.legs)
            self._stream_place = place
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
        explanation = self._seek(self._place).explain()
        if self._feed.repeats and not self._feed.looks_across:
            self._stream_place = None  # the caller may yet change the order
        return explanation

    def close(self) -> None:
        """Frees its memory, scratch and threads, and lets `gc` have its commit. Another pass would take them again."""
        if self._stream is not None:
            self._stream.close()
            self._last_stats = self._stream.stats
        self._stream = self._stream_place = None
        self._end_source()
        self._feed.close()
