"""What a stream keeps from one run of batches to the next: its tables, its choice, its hot rows and its scratch."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import xxhash

from ..delivery.hot import HotRows
from ..delivery.prefetch import Step
from ..io.backend import choose_backend
from ..io.buffers import aligned_bytes
from ..io.heap import trim_heap
from ..io.stats import Counters
from ..storage.scratch import Scratch
from ..storage.state import State
from .choosing import Chooser, Decision
from .lanes import Lanes
from .options import Options
from .parcels import Intake, Parcel
from .sweep import Sweep


class Supply:
    """It serves one run of batches at a time. `batches` and `epoch` are as in `costs.Load`."""

    def __init__(self, folder: Path, state: State, options: Options, counters: Counters) -> None:
        self._state = state
        self._options = options
        self._counters = counters
        self.batches: int | None = None
        self.epoch: int | None = None
        self.is_kept = False
        """Whether another run of batches may follow this one."""
        self.lanes = Lanes(folder, state, options)
        self.decision: Decision | None = None
        self._chooser = Chooser(folder, state, options, self.lanes, counters)
        self._files: list[Scratch] = []
        self._spill: Scratch | None = None
        self._is_ready = False
        self._batches_seen = 0

    def open(self, intake: Intake) -> None:
        """Opens the tables that have been named, unless the choice is made."""
        if self.decision is None:
            self.lanes.open(list(intake.tables))

    def close(self) -> None:
        """Once nothing reads. The traceback of an error may still refer to the scratch, which must go regardless."""
        self._let_go()
        self.lanes.clear()
        self.decision = self._chooser.learner = None

    def _let_go(self) -> None:
        """Of the hot rows and the scratch."""
        self._is_ready = False
        while self._files:
            self._files.pop().data.close()
        for lane in self.lanes.values():
            lane.reset()

    def _scratch(self, nbytes: int) -> Scratch:
        assert self._options.scratch is not None
        scratch = Scratch(self._options.scratch, nbytes)
        self._files.append(scratch)
        choose_backend(self._options.io, [scratch], may_map=False)
        return scratch

    def decide(self, intake: Intake) -> Decision:
        """From the first batches, once."""
        if self.decision is None:
            probe = intake.probe()
            self.open(intake)
            is_all = intake.has_ended and not self.is_kept
            batches = max(self.batches, intake.count) if self.batches else None
            if is_all:
                batches = max(intake.count, 1)
            self.decision = self._chooser.first(probe, batches, self.epoch, is_all)
        return self.decision

    def _prepare(self, decision: Decision) -> None:
        choice = decision.choice
        hot = HotRows(self._counters)
        learner = self._chooser.learner
        self._let_go()  # of what an attempt that failed has left
        trim_heap()  # or the temporaries of choosing would stay resident beside the whole budget
        for name, index in decision.indexes.items():
            shared_name = xxhash.xxh3_128(repr(self._state.tables[name]).encode())
            shared_name.update(index.memory.data if self._options.share else b"")
            requests = learner.requests.get(name) if learner else None
            if index.count or requests is not None:
                self.lanes[name].load_hot(index, shared_name.hexdigest(), hot, requests)
        sweep = choice.sweep
        if sweep:
            allocate = self._scratch if choice.method == "packing" else aligned_bytes
            for name, blocks in zip(decision.names, sweep.blocks, strict=True):
                if blocks:
                    self.lanes[name].add_blocks(allocate(blocks.total * blocks.nbytes), blocks, sweep.ranges)
            self._spill = self._scratch(sweep.spill_bytes) if sweep.spill_bytes else None
        peak_bytes = self._counters.read().get("scratch_bytes", 0)
        self._counters.add(scratch_bytes=max(int(choice.scratch_bytes) - peak_bytes, 0))
        self._is_ready = True

    def _is_too_short(self, intake: Intake) -> bool:
        """Whether a loader's run of batches is best read directly. Setting up reads at least as much as memory holds,
        so runs of a few batches go without until they have read that much themselves."""
        if self.decision is not None or not self.is_kept:
            return False
        intake.look_ahead()
        memory = self._options.budget(sum(table.nbytes for table in intake.tables.values())).memory
        return intake.has_ended and self._counters.read().get("bytes_read", 0) < memory

    def _is_renewal_due(self, parcel: Parcel) -> bool:
        """Batches that have no known end are expected to go on for several epochs, or else for as long again."""
        decision = self.decision
        learner = self._chooser.learner
        assert decision and learner
        self._batches_seen += 1
        if self.batches:
            left = self.batches - parcel.index
        else:
            left = max(decision.load.expected_batches if self.epoch else 0, self._batches_seen)
        return learner.see(parcel, lambda asked: self._chooser.is_renewal_worth_it(decision, left, asked))

    def _run(self, decision: Decision, intake: Intake) -> Iterator[Step]:
        """Until the batches end, or pause for other hot rows."""
        if not self._is_ready:
            self._prepare(decision)
        intake.should_pause = self._is_renewal_due if self._chooser.learner else None
        shape = decision.choice.sweep
        if shape:
            yield from Sweep(self.lanes, decision.names, shape, self._spill, self._options).steps(intake)
        yield from self._direct_steps(intake)

    def _direct_steps(self, intake: Intake) -> Iterator[Step]:
        while intake.peek():
            yield self.lanes.direct_step(intake.pop())

    def steps(self, intake: Intake) -> Iterator[Step | None]:
        """The first batch is read as it is, so that it need not wait for the rest to be set up."""
        if intake.peek():
            yield self.lanes.direct_step(intake.pop())
            yield None
        if self._is_too_short(intake):
            yield from self._direct_steps(intake)
        else:
            self.decide(intake)
        while self.decision and intake.peek():
            yield from self._run(self.decision, intake)
            if intake.resume():
                yield None  # the batches so far are handed out first, and nothing then uses what is replaced
                self._let_go()
                self.decision = self._chooser.renewed(self.decision, intake.probe())
                self._counters.add(renewals=1)
        intake.finish()
