"""Graph neural networks trained from a featuredb store: BLS-GAN, and the baselines of its paper."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("gnn needs PyTorch: in featuredb's source folder, pip install '.[gnn]'", name="torch")

from .aggregators import AttentionAggregator, GCNAggregator, MeanAggregator
from .checkpoints import load
from .config import Config
from .graphs import GraphView
from .model import Model
from .prediction import predict
from .results import Result
from .samplers import (
    AdaptiveSampler,
    BiDiffusionSampler,
    Block,
    FastGCNSampler,
    FullSampler,
    LayerWiseSampler,
    NodeWiseSampler,
    Sample,
    Sampler,
    UniformSampler,
)
from .studies import compare, reproduce
from .training import train

__all__ = [
    "AdaptiveSampler",
    "AttentionAggregator",
    "BiDiffusionSampler",
    "Block",
    "Config",
    "FastGCNSampler",
    "FullSampler",
    "GCNAggregator",
    "GraphView",
    "LayerWiseSampler",
    "MeanAggregator",
    "Model",
    "NodeWiseSampler",
    "Result",
    "Sample",
    "Sampler",
    "UniformSampler",
    "compare",
    "load",
    "predict",
    "reproduce",
    "train",
]
