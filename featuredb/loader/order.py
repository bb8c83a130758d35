"""A loader's epochs: which seeds make each batch, and sampling them ahead on other threads."""

from __future__ import annotations

import collections
import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch_geometric.loader import LinkLoader, NodeLoader

from ... import InvalidInputError, Request
from ..._arrays import as_flat_ids, as_tensor, check_range, whole_number
from ...io.backend import cpu_count
from ...plan import order
from .._epochs import Feed, Place, ranks
from .attributes import Attributes
from .manifest import as_request
from .negatives import Negatives
from .sampler import NeighborSampler, _Pending, random_seed

_MAX_THREADS = 4
_LISTED_BATCHES = 4096


class Batching:
    """torch's DataLoader's arguments. Ranks take shares of the batches that one process would have had."""

    def __init__(
        self,
        count: int,
        *,
        batch_size: int = 1,
        shuffle: bool | None = None,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        generator: torch.Generator | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: str = "pad",
    ) -> None:
        self.count, self.batch_size = count, whole_number(batch_size, "batch_size", 1)
        self.shuffle, self.drop_last, self.sampler, self.uneven = bool(shuffle), bool(drop_last), sampler, uneven
        if sampler is not None and (shuffle or batch_sampler is not None):
            raise InvalidInputError("sampler sets the order, so it cannot go with shuffle or batch_sampler")
        if batch_sampler is not None and (shuffle or drop_last or batch_size != 1):
            raise InvalidInputError("batch_sampler makes the batches, so leave out batch_size, shuffle and drop_last")
        if seed is not None and generator is not None:
            raise InvalidInputError("seed and generator both set the seed; give one of them")
        self.given = (
            batch_sampler
            if sampler is None
            else torch.utils.data.BatchSampler(sampler, self.batch_size, self.drop_last)
        )
        if self.given is not None and world_size not in (None, 1):
            raise InvalidInputError("sampler and batch_sampler give this rank's seeds, so leave out world_size")
        self.rank, self.world_size = ranks(rank, world_size)
        if self.given is None:
            self.length: int | None = len(self._share(0)[0])
        else:
            own = sampler if batch_sampler is None else batch_sampler
            self.length = len(self.given) if isinstance(own, Sized) else None
        is_shared = self.given is None and self.world_size > 1
        if is_shared and world_size is None:
            warnings.warn(
                f"following torch.distributed, each of {self.world_size} ranks takes a share of the seeds; say "
                f"world_size=1 if they are this rank's own, or world_size={self.world_size} to confirm",
                stacklevel=6,
            )
        self.is_seed_given = seed is not None
        if seed is None:  # ranks that share the seeds must shuffle alike, and their generators may differ
            seed = 0 if is_shared else random_seed(generator)
        if is_shared and generator is not None:
            raise InvalidInputError("all ranks must shuffle alike, so give seed in place of generator")
        self.seed = whole_number(seed, "seed", None)

    def _share(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        whole, rest = divmod(self.count, self.batch_size)
        numbers = np.arange(whole + bool(rest and not self.drop_last))
        return order.share(numbers, self.rank, self.world_size, self.uneven, start)

    def _entropy(self, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed % 2**64, spawn_key=key)

    def batches(self, place: Place) -> Iterator[tuple[np.ndarray, np.random.SeedSequence, bool]]:
        """For each batch: positions among the seeds, its randomness, and whether it is padding."""
        if self.given is not None:
            for number, given in itertools.islice(enumerate(self.given), place.position, None):
                positions = as_flat_ids(given, "the sampler's positions")
                check_range(positions, self.count, "the loader's seeds, in the sampler's positions")
                yield positions, self._entropy(place.epoch, number, self.rank), False
            return
        every = np.arange(self.count)
        if self.shuffle:
            np.random.default_rng(self._entropy(place.epoch)).shuffle(every)
        for number, is_padding in zip(*(part.tolist() for part in self._share(place.position)), strict=True):
            yield every[number * self.batch_size :][: self.batch_size], self._entropy(place.epoch, number), is_padding


class Sampling(Feed):
    """`template` is PyG's own loader over a store with no features. It holds the seeds, and shapes the batches.
    With `window_bytes`, the graph is on disk, and one thread samples as many batches together as those hold."""

    def __init__(
        self,
        template: NodeLoader | LinkLoader,
        sampler: NeighborSampler,
        attributes: Attributes,
        batching: Batching,
        transform: Callable[[Any], Any] | None,
        num_workers: int,
        prefetch_factor: int | None,
        window_bytes: int | None,
    ) -> None:
        self._template, self._sampler, self._attributes, self._batching = template, sampler, attributes, batching
        self._transform, self.length, self.looks_across = transform, batching.length, batching.given is None
        self._threads = whole_number(num_workers, "num_workers") or max(1, min(cpu_count() // 2, _MAX_THREADS))
        self._window_bytes, self._threads = window_bytes, self._threads if window_bytes is None else 1
        self._ahead = self._threads * whole_number(
            2 if prefetch_factor is None else prefetch_factor, "prefetch_factor", 1
        )
        self._negatives = None
        if getattr(template, "neg_sampling", None) is not None:
            self._negatives = Negatives(template.neg_sampling, sampler._view, template.input_data.input_type)

    def _pending(self, positions: np.ndarray, entropy: np.random.SeedSequence) -> _Pending:
        generator = torch.Generator().manual_seed(int(entropy.generate_state(1, np.uint64)[0]))
        seeds = self._template.input_data[as_tensor(positions)]
        if isinstance(self._template, NodeLoader):
            return self._sampler._pending_nodes(seeds, generator)
        if negatives := copy.copy(self._negatives):
            negatives.generator = generator
        return self._sampler._pending_edges(seeds, generator, negatives)

    def _sample(self, positions: np.ndarray, entropy: np.random.SeedSequence) -> Any:
        return self._sampler._drawn(self._pending(positions, entropy))

    def _sample_together(self, batches: list[tuple], window_bytes: int) -> Iterator[Any]:
        blanks: collections.deque = collections.deque()

        def start(batch: tuple) -> Any:
            blanks.append((pending := self._pending(*batch[:2])).blank)
            return pending.start

        for subgraph in self._sampler._walk.many(map(start, batches), window_bytes):
            yield self._sampler._output(blanks.popleft(), subgraph)

    def _samples(self, pool: ThreadPoolExecutor, place: Place) -> Iterator[tuple[Future, bool]]:
        """The caller's own sampler is pulled on this thread."""
        batches = self._batching.batches(place)
        if self._window_bytes is None:
            for positions, entropy, is_padding in batches:
                yield pool.submit(self._sample, positions, entropy), is_padding
            return
        while listed := list(itertools.islice(batches, _LISTED_BATCHES)):
            samples = self._sample_together(listed, self._window_bytes)
            for _, _, is_padding in listed:
                yield pool.submit(next, samples), is_padding

    def _request(self, sample: Future, is_padding: bool) -> tuple[Request, bool]:
        """PyG shapes the batch, but for its edges: torch would stack them on threads that then spin for a while, on the
        cores that should be reading."""
        out = sample.result() if self._transform is None else self._transform(sample.result())
        is_typed = isinstance(out.row, dict)
        rows, cols = (out.row, out.col) if is_typed else ({None: out.row}, {None: out.col})
        none = {key: row[:0] for key, row in rows.items()}
        out.row = out.col = none if is_typed else none[None]
        batch = self._template.filter_fn(out)
        for key, row in rows.items():
            (batch[key] if is_typed else batch).edge_index = as_tensor(np.stack([row.numpy(), cols[key].numpy()]))
        return as_request(batch, self._attributes.tables, "a batch"), is_padding

    def requests(self, place: Place) -> Iterator[tuple[Request, bool]]:
        pool, pending = ThreadPoolExecutor(self._threads, "featuredb-sample"), collections.deque[Any]()
        try:
            for sample in self._samples(pool, place):
                pending.append(sample)
                if len(pending) > self._ahead:
                    yield self._request(*pending.popleft())
            while pending:
                yield self._request(*pending.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
