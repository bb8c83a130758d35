"""Embedding: trainable rows as leaf tensors. featuredb/embedding/ does the work."""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import torch

from .. import Batch, Database, InvalidInputError, StreamStats
from .._arrays import as_array
from .._sizes import Size
from ..delivery.device import DeviceTier
from ..embedding.attachments import Attachments
from ..embedding.creation import Blueprint
from ..embedding.trainer import Loan, RowTrainer, commit
from ._rows import tensor_of


def _taken_gradient(leaf: torch.Tensor) -> Any:
    gradient = leaf.grad
    leaf.grad = None
    return None if gradient is None else as_array(gradient.to_dense(), "a gradient")


def _take_back(trainer: RowTrainer, loan: Loan, leaf: torch.Tensor) -> None:
    trainer.take_back(loan, functools.partial(_taken_gradient, leaf))


class Embedding:
    """The table `name` of `db`, trained as `nn.Embedding(sparse=True)` is, within `memory` and `disk`. The result does
    not depend on either. See docs/embeddings.md.

    A table that does not exist takes `dim`, and `rows` or `of`, a node type. Its rows are normal, with `init` as their
    standard deviation, and follow `seed`; or `init` is a function from ids to rows.

    `optimizer` is "adagrad", "rowwise_adagrad", "sgd" or "adam". `lr`, and `settings` such as `eps` and `betas`, are
    torch's. What is not given is as the table was last trained, unless `reset_optimizer` is set. `memory` and `disk`
    are sizes, or shares of the rows and their state; `scratch`, `io` and `threads` are as for `db.stream`. Batches are
    on `device`. A `with` block commits on exit, unless it raises.

    Example:
        with Embedding(db, "id_emb", dim=16, of="nodes", init=0.1, optimizer="adagrad", lr=0.1, memory="10%") as emb:
            for batch in emb.stream(batches):
                batch.features.square().sum().backward()
                emb.step()
    """

    def __init__(
        self,
        db: Database,
        name: str,
        *,
        optimizer: str | None = None,
        dim: int | None = None,
        rows: int | None = None,
        of: str | None = None,
        init: Any = None,
        seed: int | None = None,
        reset_optimizer: bool = False,
        memory: Size | None = None,
        disk: Size | None = None,
        scratch: Any = None,
        device: Any = None,
        io: str = "auto",
        threads: int | None = None,
        **settings: Any,
    ) -> None:
        self.device = None if device is None else torch.device(DeviceTier(device).name)
        means: dict[str, Any] = {"memory": memory, "disk": disk, "scratch": scratch, "io": io, "threads": threads}
        blueprint = Blueprint(name, dim, rows, of, init, seed)
        self._trainer = RowTrainer(db, blueprint, optimizer, settings, reset_optimizer=reset_optimizer, **means)

    def __repr__(self) -> str:
        return f"<featuredb Embedding {self.name!r} {self.shape} after {self.steps:,} steps>"

    @property
    def name(self) -> str:
        return self._trainer.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._trainer.shape

    @property
    def steps(self) -> int:
        """How many the table has had, committed or not."""
        return self._trainer.steps

    @property
    def stats(self) -> StreamStats:
        return self._trainer.stats

    @property
    def lr(self) -> float:
        """Set it to change the next steps."""
        return self._trainer.optimizer.settings["lr"]

    @lr.setter
    def lr(self, lr: float) -> None:
        self._trainer.set_rate(lr)

    def explain(self) -> dict[str, Any]:
        """Whether it is "held" or "packed", and how the budgets are spent, in types that JSON takes."""
        return self._trainer.explain()

    def _leaf(self, batch: Batch, loan: Loan, device: Any) -> torch.Tensor:
        leaf = torch.from_numpy(batch.features).to(device)
        if torch.is_grad_enabled():
            leaf.requires_grad_().register_post_accumulate_grad_hook(functools.partial(_take_back, self._trainer, loan))
        return leaf

    def _as_tensors(self, batch: Batch, loan: Loan) -> Batch:
        ids = torch.from_numpy(batch.ids).to(self.device)
        payload = {key: tensor_of(array).to(self.device) for key, array in batch.payload.items()}
        return Batch(batch.index, ids, self._leaf(batch, loan, self.device), payload, False)

    def stream(self, batches: Iterable[Any]) -> Generator[Batch, None, None]:
        """Yield a `Batch` of tensors for each id array or `Request` in `batches`, which is pulled far ahead and may be
        endless. `features` is a leaf that holds the rows as they are at that moment.

        Example:
            batch = next(Embedding(db, "x").stream([[3, 1, 3]]))
        """
        return (self._as_tensors(*lent) for lent in self._trainer.stream(batches, torch.is_grad_enabled))

    def step(self) -> None:
        """Apply, and clear, the gradients of the batches that were fetched since the last step. If there are none, or
        one is not finite, it raises InvalidInputError, and no row changes."""
        self._trainer.step()

    def zero_grad(self) -> None:
        """Drop those gradients, to skip a step."""
        self._trainer.drop_gradients()

    def commit(self, *others: Embedding, tables: Mapping[str, Any] | None = None, overwrite: bool = False) -> None:
        """Store the rows, the optimiser's state and the step, in one commit with those of the `others`, and with any
        arrays in `tables`, by name. If another writer has changed rows meanwhile, it raises DivergedError, unless
        `overwrite` is set.

        Example:
            Embedding(db, "x").commit(tables={"checkpoint/epoch": [3]})
        """
        if not all(isinstance(other, Embedding) for other in others):
            raise InvalidInputError(f"commit takes other Embeddings, not {others!r:.60}")
        commit([embedding._trainer for embedding in (self, *others)], tables, overwrite)

    def close(self, *, discard: bool = False) -> None:
        """Free its memory and scratch. With steps that are not committed it raises, unless `discard` is set.

        Example:
            Embedding(db, "x").close(discard=True)
        """
        self._trainer.close(discard)

    def __enter__(self) -> Embedding:
        return self

    def __exit__(self, error_type: type | None, *error: object) -> None:
        self._trainer.leave(has_failed=error_type is not None)


def attached(given: Any, device: DeviceTier | None, world_size: Any) -> tuple[Attachments | None, dict[Any, Any]]:
    """A loader's `embeddings`, and for each node type what makes its leaves."""
    if given is None:
        return None, {}
    by_type = given if isinstance(given, Mapping) else {None: given}
    if not all(isinstance(embedding, Embedding) for embedding in by_type.values()):
        raise InvalidInputError(f"embeddings must be an Embedding, or a dict of them by node type, not {given!r:.60}")
    wanted = device.name if device else None
    leaves = {}
    trainers = {}
    for node_type, embedding in by_type.items():
        if wanted and embedding.device and str(embedding.device) != wanted:
            raise InvalidInputError(f"the loader has device={wanted!r}, and one of its embeddings has another")
        leaves[node_type] = functools.partial(embedding._leaf, device=wanted or embedding.device)
        trainers[node_type] = embedding._trainer
    return Attachments(trainers, torch.is_grad_enabled, world_size) if trainers else None, leaves
