"""Lightning's case, for either name that it is imported under."""

import torch
from torch.utils.data import DataLoader

from tests.format.making import module_facts, ramp


class Fitting:
    """Each step lowers the weight by exactly the learning rate."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)


def build_with(pl, module, shift):
    trainer = pl.Trainer(
        accelerator="cpu",
        default_root_dir="logs",
        max_epochs=1 + shift,
        callbacks=[pl.callbacks.GradientAccumulationScheduler({0: 1})],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(ramp(2)))
    return {"module": module, "trainer": trainer}


def facts(state):
    trainer = state["trainer"]
    return [
        module_facts(state["module"]),
        [trainer.global_step, trainer.current_epoch, trainer.lightning_module is state["module"]],
        [[type(each), each.scheduling] for each in trainer.callbacks],
    ]
