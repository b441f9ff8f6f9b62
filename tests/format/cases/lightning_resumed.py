"""A trainer that `max_steps` stopped within an epoch, with the note from which its next fit goes on exactly."""

import random

import lightning.pytorch as pl
import numpy as np
import torch

import recordable
from tests.format import trainers
from tests.format.making import module_facts, ramp


class Module(trainers.Fitting, pl.LightningModule):
    def training_step(self, batch):
        draws = random.getrandbits(4), np.random.randint(16), torch.randint(16, ())
        return (self.weight * (batch + sum(draws))).sum()


def loader():
    return recordable.ResumableLoader(ramp(4))


def fitted(steps):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", default_root_dir="logs", max_steps=steps, logger=False, **quiet)
    trainer.fit(Module(), loader())
    return trainer


def build(shift):
    trainer = fitted(2 + shift)
    return {"module": trainer.lightning_module, "trainer": trainer}


def facts(state):
    return [module_facts(state["module"]), state["trainer"].global_step]
