"""An embedded feature database that feeds graph neural network training from disk."""

from .database import Database, open
from .delivery.batch import Batch, Request
from .erasure import Erasure
from .errors import (
    CorruptionError,
    DivergedError,
    Error,
    InvalidInputError,
    LockedError,
    NotFoundError,
    OutOfRangeError,
    StalePlanError,
    StorageError,
)
from .graph import Graph, Sample
from .io.backend import probe
from .io.stats import PlanStats, Stats, StreamStats
from .passes.statistics import ColumnStatistics
from .passes.top import TopK
from .plan.handle import Plan
from .plan.replay import Epoch
from .remote.pruning import Pruned, prune
from .remote.pulling import pull
from .remote.pushing import Pushed
from .remote.versions import RemoteVersion
from .schema import GraphSchema, Schema, TableSchema
from .snapshot import Snapshot
from .storage.encoder import Loss
from .stream.explain import Explanation
from .stream.handle import Stream
from .table import Table
from .transaction import Transaction

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ColumnStatistics",
    "CorruptionError",
    "Database",
    "DivergedError",
    "Epoch",
    "Erasure",
    "Error",
    "Explanation",
    "Graph",
    "GraphSchema",
    "InvalidInputError",
    "LockedError",
    "Loss",
    "NotFoundError",
    "OutOfRangeError",
    "Plan",
    "PlanStats",
    "Pruned",
    "Pushed",
    "RemoteVersion",
    "Request",
    "Sample",
    "Schema",
    "Snapshot",
    "StalePlanError",
    "Stats",
    "StorageError",
    "Stream",
    "StreamStats",
    "Table",
    "TableSchema",
    "TopK",
    "Transaction",
    "open",
    "probe",
    "prune",
    "pull",
]
