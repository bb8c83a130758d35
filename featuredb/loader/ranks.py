"""Which of an epoch's batches are this rank's, though other numbers of ranks may have begun the epoch."""

from __future__ import annotations

import bisect
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .. import InvalidInputError
from .._arrays import whole_number
from ..plan.order import RankShare, part


class Leg(NamedTuple):
    """A stretch of an epoch that was run under one division among ranks. The next divides what it left."""

    world_size: int
    uneven: str
    workers: int
    """How many a rank's share was split over."""
    steps: tuple[int, ...]
    """How many batches each rank took. One number stands for them all."""

    @classmethod
    def checked(cls, world_size: Any, uneven: str, workers: Any, steps: Any) -> Leg:
        """From a saved state, where `steps` may be a bare number."""
        steps = steps if isinstance(steps, list | tuple) else [steps]
        if len(steps) not in (1, whole_number(world_size, "the saved world_size", 1)):
            raise InvalidInputError(f"the saved position has {len(steps)} numbers, for world_size={world_size}")
        steps = tuple(whole_number(count, "the saved position") for count in steps)
        return cls(world_size, uneven, whole_number(workers, "the saved workers", 1), steps)

    def steps_of(self, rank: int) -> int:
        return self.steps[rank % len(self.steps)]

    def left(self, count: int) -> list[range]:
        """The runs of its `count` batches that no rank took, in order. The last is what `uneven` dropped."""
        runs = []
        for rank in range(self.world_size):
            share = RankShare(count, rank, self.world_size, self.uneven)
            for worker in range(self.workers):
                taken = len(range(worker, self.steps_of(rank), self.workers))
                rest = part(share.length, worker, self.workers)[taken:]
                runs.append(share.own[rest.start : rest.stop])
        return [*runs, range(share.own.stop, count)]


class _Untaken(NamedTuple):
    """What one leg left."""

    runs: list[range]
    firsts: list[int]
    """How many batches come before each run."""


class ShareOfRest(RankShare):
    """The same rank's part of what some legs left of an order. It lists runs, and never batches."""

    def __init__(self, whole: RankShare, legs: Sequence[Leg]) -> None:
        count = whole.count
        self._left: list[_Untaken] = []
        for leg in legs:
            runs = leg.left(count)
            firsts = [0, *itertools.accumulate(map(len, runs))]
            self._left.append(_Untaken(runs, firsts))
            count = firsts[-1]
        super().__init__(count, whole.rank, whole.world_size, whole.uneven)

    def numbers(self, start: int) -> Iterator[tuple[int, bool]]:
        for number, is_padding in super().numbers(start):
            for left in reversed(self._left):
                run = bisect.bisect_right(left.firsts, number) - 1
                number = left.runs[run][number - left.firsts[run]]
            yield number, is_padding


def _launched() -> tuple[int | None, int]:
    """The rank and world size of torch.distributed, or else of torchrun's variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank = os.environ.get("RANK", "")
    size = os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() else None, int(size) if size.isdecimal() else 1


class LaunchedShare(RankShare):
    """By a loader's rules: the rank is the launcher's unless it is given, and only a shuffled pass pads by default."""

    def __init__(self, count: int, rank: Any, world_size: Any, uneven: str | None, is_shuffled: bool) -> None:
        self._is_given = world_size is not None
        self.check_world()
        world_size = whole_number(1 if world_size is None else world_size, "world_size", 1)
        if rank is None and world_size > 1:
            rank, launched_size = _launched()
            if rank is None or launched_size != world_size:
                raise InvalidInputError(f"world_size={world_size} needs a rank, as no launcher has started so many")
        default = "pad" if is_shuffled else "keep"
        super().__init__(count, rank or 0, world_size, default if uneven is None else uneven)

    def check_world(self) -> None:
        if self._is_given:
            return
        _, size = _launched()
        if size > 1:
            raise InvalidInputError(
                f"this is one of {size} ranks, so world_size must be given: world_size={size} if every rank has the "
                "same seeds or plan and takes a share, or world_size=1 if these are this rank's own"
            )

    def after(self, legs: Sequence[Leg]) -> RankShare:
        return ShareOfRest(self, legs) if legs else self

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"all_batches": self.count, "world_size": self.world_size}
        if self.world_size > 1:
            settings["uneven"] = self.uneven
        return settings
