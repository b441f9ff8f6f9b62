"""Lightning fits in which everything draws random numbers. `LIGHTNING_PACKAGE` chooses the package."""

import random

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, IterableDataset

import recordable
from recordable import ResumableLoader
from tests.integrations.models.lightning_parts import INPUTS, CheckpointIO, pl
from tests.integrations.models.replay import digest


def noise():
    return random.random() + np.random.normal() + torch.rand(()).item()


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return INPUTS[index] + noise() / 10


class AugmentedStream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in range(8))


LOADERS = {
    "plain": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "own generator": lambda: DataLoader(
        Augmented(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)
    ),
    "workers": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(INPUTS[:8], 2, num_workers=1, persistent_workers=True),
    "plain stream": lambda: DataLoader(AugmentedStream(), 2),
    "resumable": lambda: ResumableLoader(Augmented(), 2, shuffle=True),
    "resumable stream": lambda: ResumableLoader(AugmentedStream(), 2),
}
"""Each has four batches in an epoch."""


class Dropping(pl.LightningModule):
    def __init__(self, monitor="val_loss", interval="epoch"):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.register_buffer("drawn", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch):
        loss = (self.layers(batch) - noise()).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=2, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.layers(batch).square().mean() + noise(), batch_size=2, sync_dist=True)

    def on_train_start(self):
        noise()

    def on_train_epoch_start(self):
        self.drawn += noise() + self.current_epoch

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        steady = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)
        watching = {"scheduler": plateau, "strict": False, **self.hparams}
        return [optimizer], [steady, watching]


class Averaging(Dropping):
    """It logs `mean` from what the epoch's steps have collected. The mean of nothing would be the best."""

    def on_fit_start(self):
        self.losses = []

    def training_step(self, batch):
        self.losses.append(loss := super().training_step(batch))
        return loss

    def on_train_epoch_end(self):
        self.log("mean", sum(self.losses) / max(len(self.losses), 1), sync_dist=True)
        self.losses.clear()


class Saving(pl.Callback):
    """In one hook, it saves the trainer with the plugin, or as an entry."""

    def __init__(self, hook, step, as_entry=False):
        self.hook, self.step, self.as_entry = hook, step, as_entry

    def save(self, hook, trainer):
        if (hook, trainer.global_step) == (self.hook, self.step):
            self.hook = None
            recordable.save(trainer, "saved") if self.as_entry else trainer.save_checkpoint("saved")

    def on_train_batch_start(self, trainer, *_):
        self.save("batch start", trainer)

    def on_train_batch_end(self, trainer, *_):
        self.save("batch", trainer)

    def on_validation_end(self, trainer, *_):
        self.save("validation", trainer)

    def on_train_epoch_end(self, trainer, *_):
        self.save("epoch", trainer)


def new_trainer(*callbacks, **arguments):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks),
        "plugins": [CheckpointIO()],
    }
    return pl.Trainer(callbacks=list(callbacks), **defaults | arguments)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def fit(trainer, loader="resumable", *, start=None, module=Dropping, validation="plain", **keywords):
    """A fit that resumes begins with other weights and generators, as in a new process."""
    seed(trainer.global_rank + (0 if start is None else 100))
    trainer.fit(module(), LOADERS[loader](), LOADERS[validation](), ckpt_path=start, **keywords)
    return trainer


def local_digest(state):
    return digest(tree_map_only(DTensor, DTensor.to_local, state))


def outcome(trainer):
    """Call it straight after the fit, since it also draws from the generators."""
    return {
        "position": (trainer.current_epoch, trainer.global_step),
        "logged steps": trainer.fit_loop.epoch_loop._batches_that_stepped,
        "weights": local_digest(trainer.lightning_module.state_dict()),
        "optimizer": local_digest(trainer.optimizers[0].state_dict()),
        "schedulers": digest([each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]),
        "next draw": noise(),
    }


def keeping_all(folder, **when):
    return pl.callbacks.ModelCheckpoint(folder, "{step:02}", save_top_k=-1, **when)
