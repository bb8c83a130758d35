"""Every setting of a training run. The command's flags are generated from `Config`."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import featuredb as fdb


class Recipe(NamedTuple):
    sampler: str
    aggregator: str


# The paper's eight models, each a sampler and an aggregator; and a control that does not use the graph.
MODELS = {
    "gcn": Recipe("full", "gcn"),
    "gat": Recipe("full", "attention"),
    "graphsage": Recipe("node-wise", "mean"),
    "fastgcn": Recipe("fastgcn", "gcn"),
    "as-gcn": Recipe("adaptive", "gcn"),
    "bls-gan": Recipe("bi-diffusion", "attention"),
    "bls-gcn": Recipe("bi-diffusion", "gcn"),
    "as-gan": Recipe("adaptive", "attention"),
    "mlp": Recipe("none", "none"),
}
LAYER_WISE = ("bi-diffusion", "fastgcn", "adaptive", "uniform")
SAMPLERS = (*LAYER_WISE, "full", "node-wise", "none")
AGGREGATORS = ("attention", "gcn", "mean", "none")
BUDGETS = ("memory", "disk", "device_memory")
"""They change how rows are read, and never a result."""
PLAN_ONLY = ("presample_epochs", "window", "keep_plan", "plan_per_host")

PRESETS: dict[str, dict[str, Any]] = {
    # Nothing that the paper does not mention.
    "paper": {
        "attention": "paper",
        "root": False,
        "batching": "random",
        "skip": False,
        "norm": False,
        "dropout": 0.0,
        "average": 0.0,
    },
    "ppi-sampled": {
        "attention": "neighbors",
        "batching": "grown",
        "clusters": 1,
        "batch_size": 340,
        "samples": 220,
        "layers": 3,
        "hidden": 384,
        "dropout": 0.0,
        "lr": 0.004,
        "schedule": "linear",
        "average": 0.0,
        "epochs": 64,
        "patience": 64,
        "eval_batch_size": 8192,
    },
    "ppi": {
        "attention": "neighbors",
        "root": False,
        "batching": "components",
        "batch_size": 3500,
        "samples": 3000,
        "hidden": 512,
        "layers": 5,
        "dropout": 0.1,
        "lr": 0.004,
        "average": 0.98,
        "patience": 20,
        "eval_batch_size": 8192,
        "sampling": "online",
    },
}


def _setting(default: Any, text: str, **rules: Any) -> Any:
    """It has the default's type, or is text if that is None. `rules` are `choices`, `least` and `below`."""
    return field(default=default, metadata={"kind": str if default is None else type(default), "help": text, **rules})


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of `train`. Where the paper gives a size or a rate, that is the default."""

    task: str = _setting("node", "classify nodes or predict links", choices=("node", "link"))
    model: str = _setting("bls-gan", "a sampler and an aggregator", choices=tuple(MODELS))
    sampler: str | None = _setting(None, "replaces the model's sampler", choices=SAMPLERS)
    aggregator: str | None = _setting(None, "replaces the model's aggregator", choices=AGGREGATORS)
    attention: str = _setting(
        "biased", "whom a node attends to after a layer-wise sampler", choices=("biased", "neighbors", "paper")
    )
    root: bool = _setting(True, "attention adds a map of a node's own state, as the mean aggregator does")
    hops: int = _setting(0, "add this many hops of mean neighbours' features, and the degree, to the input", least=0)
    layers: int = _setting(2, "depth", least=1)
    hidden: int = _setting(256, "width of every layer", least=1)
    heads: int = _setting(4, "attention heads, which share the width", least=1)
    skip: bool = _setting(True, "give a node's own state a separate path through each layer")
    norm: bool = _setting(True, "layer normalisation")
    dropout: float = _setting(0.3, "share of hidden units dropped", least=0, below=1)

    samples: int = _setting(100, "nodes that a layer-wise sampler adds to each layer", least=1)
    fanout: int = _setting(10, "neighbours that the node-wise sampler draws for each node", least=1)
    last_hop: bool = _setting(False, "graphsage trains with each node's stored mean in place of the last hop")
    negatives: int = _setting(1, "negative pairs for each edge, in link prediction", least=1)
    batch_size: int = _setting(256, "nodes or edges in a batch, on each rank", least=1)
    batching: str = _setting(
        "grown",
        "grown makes clusters of neighbours; components keeps connected components together",
        choices=("random", "grown", "components"),
    )
    clusters: int = _setting(4, "how many separate clusters make a grown batch", least=1)
    eval_batch_size: int = _setting(1024, "nodes or edges in an evaluation batch", least=1)
    eval_samples: int = _setting(20000, "the most nodes that evaluation adds to each layer", least=1)

    lr: float = _setting(0.005, "Adam's learning rate", least=0)
    schedule: str = _setting(
        "constant", "linear warms the rate up, then lowers it to 0 by the last epoch", choices=("constant", "linear")
    )
    weight_decay: float = _setting(0.0, "decoupled weight decay", least=0)
    average: float = _setting(0.99, "decay of the running average of weights; 0 for none", least=0, below=1)
    epochs: int = _setting(200, "the most epochs", least=1)
    patience: int = _setting(10, "stop after this many epochs without a better validation score", least=1)
    checkpoint_steps: int = _setting(0, "also save the checkpoint every so many steps; 0 for never", least=0)
    seed: int = _setting(0, "fixes weights, batches and dropout", least=0, below=2**63)
    device: str = _setting("cpu", "cpu, cuda or cuda:N")
    precision: str = _setting("float32", "of activations; weights stay float32", choices=("float32", "bfloat16"))

    sampling: str | None = _setting(
        None,
        "online samples every epoch anew; offline replays a plan (default: online, unless a plan's setting is given)",
        choices=("offline", "online"),
    )
    memory: str | None = _setting(None, "for rows in RAM (default: a safe share; 10% for a plan)")
    disk: str | None = _setting(None, "for row copies on disk (default: up to 1x; 3x for a plan)")
    device_memory: str | None = _setting(None, "for the hottest rows, on the device (default: none)")
    presample_epochs: int = _setting(1, "epochs that a plan samples ahead, then repeats", least=1)
    # Left to itself the planner picks a window from the disk's speed, and the order of batches would vary with it.
    window: int = _setting(1, "batches that the plan reads, and shuffles, together", least=1)
    keep_plan: bool = _setting(True, "share the plan with other runs of the same batches, and leave it")
    plan_per_host: bool = _setting(False, "under torchrun, each host plans only its own share of the batches")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            rules = setting.metadata
            if value is None and setting.default is None:
                continue
            kind = rules["kind"]
            if not isinstance(value, (kind, int) if kind is float or setting.name in BUDGETS else kind):
                raise fdb.InvalidInputError(f"{setting.name} must be of type {kind.__name__}, not {value!r}")
            if "choices" in rules and value not in rules["choices"]:
                choices = ", ".join(rules["choices"])
                raise fdb.InvalidInputError(f"{setting.name} must be one of {choices}, not {value!r}")
            if "least" in rules and not rules["least"] <= value < rules.get("below", math.inf):
                limit = f" and below {rules['below']}" if "below" in rules else ""
                raise fdb.InvalidInputError(f"{setting.name} must be at least {rules['least']}{limit}, not {value!r}")
        for name in ("hops", "last_hop"):
            if getattr(self, name) and self.task == "link":
                raise fdb.InvalidInputError(f"{name} would show the model the very edges that it is asked about")
        if self.last_hop and (self.hops or (self.sampler_name, self.aggregator_name) != MODELS["graphsage"]):
            raise fdb.InvalidInputError("last_hop is for the model 'graphsage', with no hops")

    def settled(self, named: Container[str], is_learned: bool = False) -> Config:
        """With `sampling` decided. It is offline if a setting that only a plan uses is among those `named`."""
        if self.sampling == "offline" and is_learned:
            raise fdb.InvalidInputError("a learned sampler depends on the weights, so it needs sampling 'online'")
        wants_plan = any(name in named for name in PLAN_ONLY) and not is_learned
        return replace(self, sampling=self.sampling or ("offline" if wants_plan else "online"))

    @property
    def sampler_name(self) -> str:
        return self.sampler or MODELS[self.model].sampler

    @property
    def aggregator_name(self) -> str:
        return self.aggregator or MODELS[self.model].aggregator

    @property
    def attention_mode(self) -> str:
        # Only a layer-wise sample is shared by all parents, so only there can a parent attend to the whole of it.
        if self.sampler_name in ("full", "node-wise"):
            return "neighbors"
        return self.attention


def named_settings(preset: str | None = None, **settings: Any) -> dict[str, Any]:
    """Those that a caller names: a preset's, overlaid by `settings`."""
    if preset is not None and preset not in PRESETS:
        raise fdb.InvalidInputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    unknown = settings.keys() - {setting.name for setting in fields(Config)}
    if unknown:
        raise fdb.InvalidInputError(f"unknown setting {min(unknown)!r}")
    return PRESETS.get(preset or "", {}) | settings
