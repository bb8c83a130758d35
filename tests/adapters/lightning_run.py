"""Three epochs under Lightning, and again from three of their checkpoints. Writes the seeds that this rank saw."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

from featuredb.adapters.pyg import NeighborLoader

store = sys.argv[1]
ranks = int(sys.argv[2])


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(12, 1)
        self.seen = {"train": [], "val": []}

    def train_dataloader(self):
        return NeighborLoader(
            store, [2], range(60), batch_size=10, shuffle=True, seed=1, world_size=self.trainer.world_size
        )

    def val_dataloader(self):
        return NeighborLoader(store, [2], range(60, 90), batch_size=10, world_size=self.trainer.world_size)

    def training_step(self, batch, number):
        self.seen["train"].append(batch.n_id[: batch.batch_size].tolist())
        return self.linear(batch.x).mean()

    def validation_step(self, batch, number):
        self.seen["val"] += [] if self.trainer.sanity_checking else [batch.n_id[: batch.batch_size].tolist()]
        self.log("loss", self.linear(batch.x).mean(), batch_size=batch.batch_size, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(checkpoint=None, callbacks=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = {"callbacks": callbacks, "enable_checkpointing": bool(callbacks)}
    trainer = pl.Trainer(max_epochs=3, accelerator="cpu", devices=ranks, **quiet, **saving)
    model = Model()
    trainer.fit(model, ckpt_path=checkpoint)
    return model.seen, trainer.global_rank


by_epoch = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
by_step = pl.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1)
whole, rank = fit(callbacks=[by_epoch, by_step])
runs = {"whole": whole, "epoch": fit("epoch=1.ckpt")[0]}
runs |= {steps: fit(f"step={steps}.ckpt")[0] for steps in (6 // ranks, 2 + 6 // ranks)}
Path(f"{rank}.json").write_text(json.dumps(runs))
