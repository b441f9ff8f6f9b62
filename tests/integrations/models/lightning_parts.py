"""A small Lightning job. `LIGHTNING_PACKAGE` chooses which of the two packages it is written with."""

import importlib
import os

import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.integrations.models.replay import FORMS, Case

PACKAGE = os.environ.get("LIGHTNING_PACKAGE", "lightning")
pl = importlib.import_module("lightning.pytorch" if PACKAGE == "lightning" else PACKAGE)
CheckpointIO = importlib.import_module(f"recordable.integrations.{PACKAGE}").CheckpointIO

INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS.sum(1) > 0).long()


class Classifier(pl.LightningModule):
    def __init__(self, width=8, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.accuracy(self(batch[0]), batch[1])
        self.log_dict(
            {"accuracy": self.accuracy, "val_loss": nn.functional.cross_entropy(self(batch[0]), batch[1])}
        )

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Counter(pl.Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, *arguments):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def batches():
    return DataLoader(TensorDataset(INPUTS, LABELS), batch_size=4)


def new_trainer(root, epochs, *callbacks, **arguments):
    defaults = {
        "logger": pl.loggers.CSVLogger(root),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    callbacks = [Counter(), pl.callbacks.EarlyStopping("val_loss", patience=9), *callbacks]
    return pl.Trainer(
        default_root_dir=root,
        max_epochs=epochs,
        accelerator="cpu",
        log_every_n_steps=1,
        gradient_clip_val=0.5,
        callbacks=callbacks,
        **defaults | arguments,
    )


def new_module(seed=0):
    torch.manual_seed(seed)
    return Classifier()


def fit(trainer, module, **keywords):
    trainer.fit(module, batches(), batches(), **keywords)
    return trainer


def progress(trainer):
    """All that two trainers must agree on."""
    counter, stopping = trainer.callbacks[:2]
    return {
        "position": (trainer.current_epoch, trainer.global_step),
        "weights": trainer.lightning_module.state_dict(),
        "optimizer": trainer.optimizers[0].state_dict(),
        "callbacks": (counter.batches, stopping.best_score, stopping.wait_count),
    }


def _fit_briefly(module):
    fit(pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True), module)


def _use_module(module):
    _fit_briefly(module)
    return dict(module.hparams), module.eval()(INPUTS), str(module.device)


def _metrics():
    kinds = {"f1": torchmetrics.F1Score("binary"), "auroc": torchmetrics.AUROC("binary")}
    metrics = torchmetrics.MetricCollection(kinds)
    # Otherwise their sums are not in the `state_dict`, which is what `restore` fills.
    metrics.persistent(True)
    return metrics


def _use_metrics(metrics):
    metrics.update(INPUTS[:, 1].sigmoid(), LABELS)
    return metrics.compute()


CASES = {
    "module": Case(Classifier, _use_module, _fit_briefly, FORMS),
    "metrics": Case(_metrics, _use_metrics, lambda metrics: metrics.update(INPUTS[:, 0].sigmoid(), LABELS)),
}
