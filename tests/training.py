"""What the tests of trainable embeddings share."""

import numpy as np
import torch

from featuredb.embedding import budgets

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


def allow_tiny_budgets(patch):
    """Small tables would otherwise be held, whatever `memory` says."""
    patch.setattr(budgets, "LEAST_MEMORY_BYTES", 0)


def loss_of(rows, number):
    """Its gradient depends on the rows, so a stale one would show; and it is exact in any order of evaluation."""
    target = np.random.default_rng(number).standard_normal(rows.shape, np.float32)
    return (rows - torch.from_numpy(target)).square().sum()


def train(emb, batches, after=lambda number: None):
    """From the step that it has reached."""
    for batch in emb.stream(batches[emb.steps :]):
        loss_of(batch.features, emb.steps).backward()
        emb.step()
        after(emb.steps)


def current(emb):
    with torch.no_grad():
        return torch.cat([b.features for b in emb.stream(np.array_split(np.arange(emb.shape[0]), 7))]).numpy()


def state_of(db, name):
    record = db._state.tables[name].optimizer.state
    if record is None:
        return np.empty((len(db[name]), 0), np.float32)
    return type(db[name])(db._store, name, record, "auto", None, None)[:]


def stored(db, name):
    return db[name][:].tobytes(), state_of(db, name).tobytes(), db.info()["tables"][name]["optimizer"]["steps"]
