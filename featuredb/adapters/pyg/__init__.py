"""PyTorch Geometric: loaders that read from disk, a remote back end, a sampler and planned epochs. See docs/pyg.md."""

from .features import FeatureStore
from .graphs import GraphStore
from .inference import infer
from .loaders import LinkNeighborLoader, NeighborLoader
from .plans import PlanLoader, record_plan
from .sampler import NeighborSampler

__all__ = [
    "FeatureStore",
    "GraphStore",
    "LinkNeighborLoader",
    "NeighborLoader",
    "NeighborSampler",
    "PlanLoader",
    "infer",
    "record_plan",
]
