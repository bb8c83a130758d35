"""PyTorch Geometric: a remote back end, a sampler that needs no extension, and planned epochs. See docs/pyg.md."""

from ._pyg_features import FeatureStore
from ._pyg_graphs import GraphStore
from ._pyg_plans import PlanLoader, record_plan
from ._pyg_sampler import NeighborSampler

__all__ = ["FeatureStore", "GraphStore", "NeighborSampler", "PlanLoader", "record_plan"]
