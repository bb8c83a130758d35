"""NeighborLoader and LinkNeighborLoader: PyG's arguments and batches, with fresh samples read through a stream."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import recursive_apply

from ... import Batch, Explanation, InvalidInputError
from ..._arrays import whole_number
from ...delivery.batch import SentBatch
from ...delivery.device import DeviceTier
from ...io.threads import Threads
from ...loader.epochs import StoreLike, StreamEpochs
from ...loader.feed import NeighborFeed, Note, Stages
from ...loader.neighborhoods import UNSAID, NeighborRules
from ...loader.order import Batching, Place
from ...loader.seeds import LinkSeeds, NodeSeeds
from ...loader.summaries import refusal
from ...loader.tasks import TaskSeeds
from ...loader.view import ends
from .._embedding import attached
from .._rows import tensor_of
from .objects import StoredData, assembled, outline
from .sampler import negative_rule, random_seed, reshaped, rules_of

_WORTH_SUMMARISING = 0.8  # of the rows
_NO_PROCESSES = "there are no worker processes: num_workers counts sampling threads"
# Each with the value that asks for nothing, and why others are refused.
_REFUSED: dict[str, tuple[Any, str]] = {
    "neighbor_sampler": (None, "this loader has its own; give another to PyG's loader, over a FeatureStore"),
    "custom_cls": (None, "make another class of each batch in transform"),
    "collate_fn": (None, "change each batch in transform"),
    "pin_memory_device": ("", "pass device, which moves batches through pinned memory"),
    "worker_init_fn": (None, _NO_PROCESSES),
    "multiprocessing_context": (None, _NO_PROCESSES),
    "timeout": (0, _NO_PROCESSES),
}
# Either value gives these same batches, in order, and nothing is set up again for an epoch.
_ALWAYS_MET = ("is_sorted", "persistent_workers", "in_order", "filter_per_worker")
_READING = ("memory", "disk", "hot", "scratch", "io", "prefetch", "device", "device_memory", "share")
_OF_TARGETS = ("edge_label", "edge_label_time", "edge_label_index")


def _taken(options: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _check_rest(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _REFUSED:
            allowed, reason = _REFUSED[name]
            if not (isinstance(value, str | int | float | None) and value == allowed):
                raise InvalidInputError(f"{name} is not supported: {reason}")
        elif name not in _ALWAYS_MET:
            raise InvalidInputError(f"{name} is not an argument of this loader")


def _arguments(named: dict[str, Any]) -> dict[str, Any]:
    """All that a loader was given, from its `locals()`."""
    declared = {name: value for name, value in named.items() if name not in ("self", "options", "__class__")}
    return declared | named["options"]


def _on_device(value: Any, device: Any) -> Any:
    return recursive_apply(value, lambda tensor: tensor.to(device))


def _batching(options: dict[str, Any]) -> Batching:
    seed = options.pop("seed", None)
    generator = options.pop("generator", None)
    is_shared = options.get("world_size") not in (None, 1)
    if seed is not None and generator is not None:
        raise InvalidInputError("seed and generator both set the seed; give one of them")
    if is_shared and generator is not None:
        raise InvalidInputError("all ranks must shuffle alike, so give seed in place of generator")
    if seed is None:
        seed = 0 if is_shared else random_seed(generator)
    return Batching(seed=seed, **_taken(options, inspect.signature(Batching).parameters))


def _feed_of(make_seeds: Callable[..., Any], options: dict[str, Any]) -> NeighborFeed:
    """Takes what it uses out of `options`."""
    if not options.pop("directed"):
        options["subgraph_type"] = "induced"
    rules = rules_of(**_taken(options, NeighborRules._fields))
    attrs = options.pop("attrs", None)
    if attrs is not None and not isinstance(attrs, str):
        attrs = list(attrs)
    batching = _batching(options)
    threads = Threads(options.pop("threads", None))
    factor = options.pop("prefetch_factor", None)
    workers = whole_number(options.pop("num_workers", 0), "num_workers") or threads.count
    depth = workers + 1 if factor is None else workers * whole_number(factor, "prefetch_factor", 1)
    return NeighborFeed(options.pop("graph", "graph"), rules, make_seeds, attrs, batching, threads, workers, depth)


class SamplingLoader(StreamEpochs):
    """What the two loaders share. It takes PyG's arguments apart, and puts PyG's batches together."""

    def __init__(self, make_seeds: Callable[..., Any], options: dict[str, Any], task: Any = None) -> None:
        data = options.pop("data")
        reading = _taken(options, _READING)
        self._sampler = options.get("sampler")
        self._batch_sampler = options.get("batch_sampler")
        self._is_seed_given = options.get("seed") is not None
        self._transform = options.pop("transform")
        self._device = reading.get("device")
        pin_memory = options.pop("pin_memory", False)
        self._pins = bool(pin_memory) and self._device is None and torch.cuda.is_available()
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory is set, but there is no GPU to pin memory for", stacklevel=3)
        if self._device is not None:
            reading["device"] = DeviceTier(self._device, sends_all=True)
        embeddings = options.pop("embeddings", None)
        attachments, self._leaves = attached(embeddings, reading.get("device"), options.get("world_size"))
        feed = _feed_of(make_seeds, options)
        feed.task = task
        feed.attachments = attachments
        if attachments and feed.rules.last_hop is not None:
            raise refusal("with embeddings, of which a stand-in has no summary")
        transform = options.pop("transform_sampler_output")
        if transform is not None and feed.rules.last_hop is not None:
            raise refusal("with transform_sampler_output, which could move the stand-ins")
        if transform is not None or feed.rules.subgraph_type == "bidirectional":
            feed.reshape = functools.partial(reshaped, transform)
        _check_rest(options)
        self._neighbor_feed = feed
        self._stored = None
        if isinstance(data, Data | HeteroData):
            self._stored = StoredData(data, reading.get("scratch"))
            vars(self)["data"] = data
            feed.is_temporary = True
            data = self._stored.path
        super().__init__(data, feed, None, reading)
        self.dataset = range(feed.stages.seeds.count)
        self.batch_size = feed.batching.batch_size

    @cached_property
    def _constants(self) -> dict[Any, dict[str, Any]]:
        """What every batch of a `Data` has, on the device."""
        stored = self._stored.constants if self._stored else {}
        return stored if self._device is None else _on_device(stored, self._device)

    def __repr__(self) -> str:
        return f"<featuredb {type(self).__name__} of {len(self.dataset):,} seeds>"

    def _stages(self) -> Stages:
        self._open()
        return self._neighbor_feed.stages

    @property
    def sampler(self) -> Any:
        """The one given, or else what has this loader's `set_epoch`: trainers look for that here."""
        return SimpleNamespace(set_epoch=self.set_epoch) if self._sampler is None else self._sampler

    @property
    def batch_sampler(self) -> Any:
        """The one given, or else what leads a trainer to `set_epoch` beside a `sampler` that was."""
        stand_in = SimpleNamespace(sampler=SimpleNamespace(set_epoch=self.set_epoch))
        return stand_in if self._batch_sampler is None else self._batch_sampler

    @cached_property
    def data(self) -> Data | HeteroData:
        """The object that was given. Of a store, one with its counts, types and shapes, whose tensors hold nothing."""
        stages = self._stages()
        return outline(stages.neighborhoods.view, stages.attributes)

    def __call__(self, positions: Any, time: Any = None) -> Any:
        """One batch now, of the seeds at those positions. `time` takes the place of their times."""
        stream = self._open()
        parcel, note = self._neighbor_feed.drawing_of(positions, time)
        return self._finish(stream._read_now(parcel), note, self._place)

    def _mark(self, stores: dict[Any, dict[str, Any]], owner: Any, marks: dict[str, Any]) -> None:
        raise NotImplementedError

    def _finish(self, batch: Batch, note: Note, place: Place) -> Any:
        """It is one function, since it runs for every batch and calls are dear."""
        stages = self._neighbor_feed.stages
        walk = stages.neighborhoods.walk
        owners = (None, *walk.node_counts, *walk.routes, stages.seeds.owner)
        stores: dict[Any, dict[str, Any]] = {key: {} for key in owners}
        for key, constants in self._constants.items():
            stores[key] |= constants

        # The tables' rows, and the sample's own arrays.
        for row in stages.attributes.rows:
            if (row.owner, row.by) in batch.payload:
                stores[row.owner][row.attr] = tensor_of(batch.features[row.table])
        sent = batch.sent_payload if isinstance(batch, SentBatch) else None
        arrays: dict[Any, np.ndarray] = batch.payload
        for (key, attr), array in arrays.items():
            if attr not in stores[key]:  # as in PyG, the graph's own n_id or e_id stays
                stores[key][attr] = torch.from_numpy(array) if sent is None else sent[key, attr]
            if attr == "n_id":
                stores[key]["num_nodes"] = array.size

        # What only some loaders have: histories, embeddings and stand-ins.
        for row in stages.attributes.histories:
            values = tensor_of(batch.features[row.table])
            stores[row.owner][row.attr] = values
            is_missing = stores[row.owner][row.by] < 0
            values.masked_fill_(is_missing[:, None], torch.nan if values.is_floating_point() else -1)
        attachments = self._neighbor_feed.attachments
        if attachments:
            lendings = note.lendings or attachments.on_demand()
            for key, lent, loan in lendings.next_for(batch.payload):
                stores[key][attachments.attributes[key]] = self._leaves[key](lent, loan)
        if stages.stand_ins:
            counts = stages.stand_ins.counts(note.edge_counts)
            for key in walk.node_counts:
                count = stores[key]["num_nodes"]
                stores[key]["is_summary"] = torch.arange(count, device=self._device) >= count - counts.get(key, 0)

        # What PyG says of the sample and of its seeds.
        if not walk.induced:
            for attr, by_type in (("num_sampled_nodes", note.node_counts), ("num_sampled_edges", note.edge_counts)):
                for key in by_type:
                    stores[key][attr] = by_type[key]
        is_typed = not stages.neighborhoods.view.is_homogeneous
        if not is_typed and "edge_index" not in stores[None]:
            stores[None]["edge_index"] = torch.empty((2, 0), dtype=torch.int64, device=self._device)
        marks = {
            attr: tensor_of(mark) if type(mark) is np.ndarray else mark
            for attr, mark in note.marks.items()
            if mark is not None
        }
        if sent is not None:  # only what transform_sampler_output has made is not there yet
            marks = {
                attr: sent[attr] if attr in sent else _on_device(mark, self._device) for attr, mark in marks.items()
            }
        self._mark(stores, stages.seeds.owner, marks)
        if self._share and self._share.world_size > 1:
            stores[None]["is_padding"] = note.is_padding

        data = assembled(stores, is_typed)
        if self._transform is not None:
            data = self._transform(data)
        return data.pin_memory() if self._pins else data

    def _settings(self) -> dict[str, Any]:
        return self._neighbor_feed.batching.settings() | self._neighbor_feed.settings

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken. One rank's state serves every rank, and another
        number of ranks shares what is left. Unless this loader was given a seed, it takes the saved one."""
        if not self._is_seed_given:
            self._saved_place(state, ignored="seed")
            self._neighbor_feed.batching.seed = whole_number(state["settings"].get("seed"), "the saved seed", None)
        super().load_state_dict(state)

    def explain(self) -> Explanation:
        """How it reads, what an epoch costs, and what other budgets would give. Print it, or use it as a dict."""
        explanation = super().explain()
        explanation["edge_bytes_read"] = self._neighbor_feed.edge_bytes() * explanation["batches"]
        for figures in (explanation, *explanation["alternatives"]):
            figures["bytes_read"] += explanation["edge_bytes_read"]
        explanation["notes"] += self._neighbor_feed.notes()
        share = self._neighbor_feed.summarised_share()
        explanation["summarised_share"] = share
        if share is not None and share < _WORTH_SUMMARISING:
            explanation["notes"].append(
                f"last_hop= would leave about {share:.0%} of these rows, for a model whose first layer averages or "
                "sums its neighbours' features; db.propagate makes its table"
            )
        return explanation


class NeighborLoader(SamplingLoader):
    """PyG's `NeighborLoader` over a store: fresh samples each epoch, with their rows read from disk.

    `data` is a database, a snapshot or a path, whose present commit the loader reads; or a `Data` or `HeteroData`,
    which goes into a temporary store. `input_nodes` is a table's name, ids, a mask, or None for all; with node types it
    is `(type, seeds)`, a type, or a name such as "paper/train_idx". PyG's other arguments, and torch's `batch_size`,
    `shuffle` and the rest, mean what they do there. One that cannot be honoured raises an error.

    `memory`, `disk`, `scratch`, `io`, `hot`, `prefetch`, `device`, `device_memory`, `share` and `threads` are those of
    `db.stream`. A graph that is too large to map, or any with io="io_uring" or "pread", is read from disk within the
    same `memory`. `input_time` takes dates, and `time_window`, which limits how far back a seed sees, a timedelta.
    Seeds that have times need `time_attr`, if only None. Where the edges have a split, the training edges carry the
    messages, unless `message_edges` says otherwise. `attrs` names the tables that batches hold, and `graph` the
    homogeneous graph. The batches depend only on `seed` and the epoch. Several ranks need `world_size`, and may give
    `rank` and `uneven`. `last_hop` names a table from `db.propagate`, whose rows stand in for the last hop's.
    `task=(name, split)` takes the seeds, their times and their `target` from a stored task, and `until` hides every
    row after a time. `embeddings` is an `Embedding`, or a dict of them by node type, whose current rows each batch then
    has, to train. See docs/pyg.md and docs/relational.md.

    Example:
        loader = NeighborLoader("g.fdb", [10, 10], input_nodes="train_idx", batch_size=256, shuffle=True, memory="8GiB")
        for batch in loader:
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
    """

    def __init__(
        self,
        data: StoreLike | Data | HeteroData,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = UNSAID,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        **options: Any,
    ) -> None:
        options = _arguments(locals())
        if "exclude_targets" in options:
            raise InvalidInputError("exclude_targets is for LinkNeighborLoader")
        seeds: dict[str, Any] = {"input_id": None} | _taken(options, ("input_nodes", "input_time", "input_id"))
        task = options.pop("task", None)
        given = [name for name, value in seeds.items() if value is not None]
        if task is None:
            super().__init__(functools.partial(NodeSeeds, **seeds), options)
        elif given:
            raise InvalidInputError(f"task gives the seeds, their times and their ids, so leave out {given[0]}")
        else:
            super().__init__(functools.partial(TaskSeeds, task=task), options, task)

    def _mark(self, stores: dict[Any, dict[str, Any]], owner: Any, marks: dict[str, Any]) -> None:
        stores[owner] |= marks
        stores[owner]["batch_size"] = marks["input_id"].shape[0]


class LinkNeighborLoader(SamplingLoader):
    """PyG's `LinkNeighborLoader` over a store. All that is not about links is as in this package's `NeighborLoader`.

    `edge_label_index` is (2, E) ends, the name of a table of pairs or of a mask of the edges, a part of their split
    such as "val", or None for every edge that carries messages; with edge types it is `(type, edges)`, or a type.
    `edge_label` and `edge_label_time` may be tables' names too. A batch's own edges and their reverses are not among
    its messages, unless `exclude_targets=False`.

    Example:
        loader = LinkNeighborLoader("g.fdb", [10, 10], batch_size=256, neg_sampling="binary", time_attr=None)
    """

    def __init__(
        self,
        data: StoreLike | Data | HeteroData,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = UNSAID,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        **options: Any,
    ) -> None:
        options = _arguments(locals())
        if options.get("last_hop") is not None:
            raise refusal("for links: a summary holds the very edges that are to be predicted")
        del options["neg_sampling"], options["neg_sampling_ratio"]
        if neg_sampling is not None and neg_sampling_ratio:
            raise InvalidInputError("neg_sampling_ratio would replace neg_sampling; give one of them")
        rule = negative_rule(("binary", neg_sampling_ratio) if neg_sampling_ratio else neg_sampling)
        seeds: dict[str, Any] = {"input_id": None} | _taken(options, (*_OF_TARGETS, "input_id"))
        super().__init__(functools.partial(LinkSeeds, rule=rule, **seeds), options)

    def _mark(self, stores: dict[Any, dict[str, Any]], owner: Any, marks: dict[str, Any]) -> None:
        for attr in _OF_TARGETS:  # stored ones would be those of the messages
            stores[owner].pop(attr, None)
        src, dst = ends(owner)
        owners = {"src_index": [src], "dst_pos_index": [dst], "dst_neg_index": [dst], "seed_time": [src, dst]}
        for attr, mark in marks.items():
            for key in owners.get(attr, [owner]):
                stores[key][attr] = mark
