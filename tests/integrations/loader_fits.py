"""Lightning fits that note which batches they were given."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from recordable import ResumableLoader
from tests.data.loader_parts import Noisy, SizedStream, StatefulStream, Stream


def loader(dataset, **arguments):
    return ResumableLoader(dataset, batch_size=2, collate_fn=repr, **arguments)


LOADERS = {
    "shuffled": lambda: loader(Noisy(8), shuffle=True),
    "sized stream": lambda: loader(SizedStream(8)),
    "stream": lambda: loader(Stream(8)),
    "stateful stream": lambda: loader(StatefulStream(7)),
}
"""Each has four batches in an epoch."""


class Watcher(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch)
        return self.weight * 1

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1].append(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trained"] = list(self.trained)

    def on_load_checkpoint(self, checkpoint):
        self.trained = checkpoint["trained"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def new_trainer(*callbacks, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **quiet | arguments,
    )


def fit(training, validation=None, *, callbacks=(), start=None, **arguments):
    module = Watcher()
    if validation is None:
        arguments["limit_val_batches"] = 0
    new_trainer(*callbacks, **arguments).fit(module, training, validation, ckpt_path=start)
    return module


def keeping_all(folder, **when):
    return ModelCheckpoint(folder, save_top_k=-1, **when)
