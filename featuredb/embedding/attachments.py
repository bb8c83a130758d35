"""Embeddings in a loader. They look further ahead than its stream, so the samples in between wait in scratch."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..delivery.batch import Batch
from ..delivery.words import unpacked
from ..errors import InvalidInputError
from ..storage.meanings import NODE
from ..stream.parcels import NO_SPAN, Parcel
from .backlog import Backlog
from .horizon import Asked
from .trainer import Loan, RowTrainer

Row = TypeVar("Row", bound=Any)
Sampled = tuple[Parcel, Any]
"""A sample, and the loader's note on it."""
_NO_IDS = np.empty(0, np.int64)


class _Fork:
    """One epoch's samples for a loader's stream, and their nodes for some embeddings, each at a pace of its own."""

    def __init__(self, source: Iterator[Sampled], folders: Mapping[Any, Path]) -> None:
        self._source = source
        self._samples = Backlog(next(iter(folders.values())))
        self._ids = {node_type: Backlog(folder) for node_type, folder in folders.items()}
        self._failure: Exception | None = None

    def _draw(self) -> Sampled | None:
        """An error is raised to each, after the samples before it."""
        if self._failure:
            raise self._failure
        try:
            sampled = next(self._source, None)
        except Exception as error:
            self._failure = error
            raise
        if sampled is not None:
            parcel, _ = sampled
            spans = {node_type: parcel.payload_spans.get((node_type, "n_id"), NO_SPAN) for node_type in self._ids}
            for node_type, ids in unpacked(parcel.words, spans).items():
                self._ids[node_type].push(ids)
        return sampled

    @property
    def _nbytes(self) -> int:
        return self._samples.nbytes + sum(waiting.nbytes for waiting in self._ids.values())

    def samples(self) -> Iterator[Sampled]:
        while True:
            sampled = self._samples.pop() if self._samples else self._draw()
            if sampled is None:
                return
            yield sampled

    def asked(self, node_type: Any) -> Iterator[Asked]:
        """Each embedding's `disk` pays for the samples that were drawn early for it."""
        waiting = self._ids[node_type]
        while True:
            before = self._nbytes
            if not waiting:
                sampled = self._draw()
                if sampled is None:
                    return
                self._samples.push(sampled)
            ids = waiting.pop()
            yield Asked(ids, {}, max(self._nbytes - before, 0))


class Lendings:
    """The embeddings' rows for each batch of one epoch, in order."""

    def __init__(
        self,
        trainers: Mapping[Any, RowTrainer],
        sources: Mapping[Any, Iterator[Asked]],
        is_training: Callable[[], bool],
    ) -> None:
        """A type without a source has its rows fetched batch by batch."""
        self._trainers = trainers
        self._is_training = is_training
        self._streams = {key: trainers[key].lend(source, is_training) for key, source in sources.items()}

    def next_for(self, payload: Mapping[Any, np.ndarray]) -> Iterator[tuple[Any, Batch, Loan]]:
        """By node type, for the sample that has this payload."""
        for node_type, trainer in self._trainers.items():
            ids = payload.get((node_type, "n_id"), _NO_IDS)
            stream = self._streams.get(node_type) or trainer.lend(iter([Asked(ids.copy(), {})]), self._is_training)
            batch, loan = next(stream, (None, None))
            if batch is None or loan is None or not np.array_equal(batch.ids, ids):
                raise InvalidInputError("this pass was interrupted, and its embeddings are out of step; begin another")
            yield node_type, batch, loan

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()


class Attachments:
    """A loader's embeddings, by node type. None is the one type of a homogeneous graph."""

    def __init__(self, trainers: Mapping[Any, RowTrainer], is_training: Callable[[], bool], world_size: Any) -> None:
        if world_size not in (None, 1):
            raise InvalidInputError(f"an Embedding is trained by one process, so it cannot serve {world_size=}")
        if len(set(trainers.values())) < len(trainers):
            raise InvalidInputError("embeddings gives two node types one Embedding, whose rows their ids would share")
        self._trainers = dict(trainers)
        self._is_training = is_training
        self._open: weakref.WeakSet[Lendings] = weakref.WeakSet()
        self.attributes = {
            key: trainer.name.removeprefix(f"{key}/").replace("/", "_") for key, trainer in trainers.items()
        }
        """What a batch calls each."""

    def check(self, counts: Mapping[Any, int], stored_type: Callable[[Any], str]) -> None:
        """`counts` has the number of nodes of each of the loader's types."""
        for node_type, trainer in self._trainers.items():
            if node_type not in counts:
                raise InvalidInputError(
                    f"embeddings has the node type {node_type!r}, but the loader's are {list(counts)}; give a dict by "
                    "type, or for a homogeneous graph one Embedding"
                )
            trainer.catch_up()
            meaning = trainer.residence.checkpoint.record.meaning
            if meaning.per == NODE and meaning.owner != stored_type(node_type):
                raise InvalidInputError(
                    f"table {trainer.name!r} does not belong to the nodes of the type {node_type!r}"
                )
            if trainer.shape[0] < counts[node_type]:
                raise InvalidInputError(
                    f"embedding {trainer.name!r} has {trainer.shape[0]:,} rows, for {counts[node_type]:,} nodes; "
                    "commit it, and the new nodes of its own type then get rows"
                )

    def without_stored(self, rows: Sequence[Row]) -> list[Row]:
        """A loader's tables, less those whose place the current rows take."""
        kept = []
        for row in rows:
            trainer = self._trainers.get(row.owner) if row.by == "n_id" else None
            if trainer and row.table != trainer.name and row.attr == self.attributes[row.owner]:
                raise InvalidInputError(
                    f"{row.table!r} and embedding {trainer.name!r} would both be batch.{row.attr}; leave the "
                    "former out with attrs="
                )
            if not (trainer and row.table == trainer.name):
                kept.append(row)
        return kept

    def on_demand(self) -> Lendings:
        return Lendings(self._trainers, {}, self._is_training)

    def along(self, source: Generator[Sampled, None, None]) -> Generator[Sampled, None, None]:
        """The same samples, with the epoch's `lendings` in their notes."""
        folders = {
            key: trainer.means.scratch
            for key, trainer in self._trainers.items()
            if not trainer.is_held and trainer.means.scratch
        }
        fork = _Fork(source, folders) if folders else None
        lendings = Lendings(self._trainers, {key: fork.asked(key) for key in folders if fork}, self._is_training)
        self._open.add(lendings)
        with contextlib.closing(source):
            for parcel, note in fork.samples() if fork else source:
                yield parcel, note._replace(lendings=lendings)

    def close(self) -> None:
        """Frees the scratch of the batches that wait."""
        for lendings in list(self._open):
            lendings.close()
