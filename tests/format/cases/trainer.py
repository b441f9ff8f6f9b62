"""The run of a trainer with the mixin, stopped within its second epoch. Its first saved step is the best."""

from contextlib import suppress

import torch
import transformers

from recordable.integrations.transformers import CheckpointMixin
from tests.format.making import ramp


class Stop(Exception):
    pass


class Trainer(CheckpointMixin, transformers.Trainer):
    stop = None

    def compute_loss(self, model, inputs, **_):
        if self.state.global_step == self.stop:
            raise Stop
        # Noise, since dropout differs between versions of torch.
        return model(inputs["input"] + torch.rand(2)).square().mean()

    def evaluate(self, *_, **__):
        return {"eval_step": self.state.global_step}


def build(folder, **checkpoint):
    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        max_steps=9,
        save_steps=3,
        eval_strategy="steps",
        eval_steps=3,
        learning_rate=0.1,
        per_device_train_batch_size=2,
        metric_for_best_model="step",
        greater_is_better=False,
    )
    model = torch.nn.Linear(2, 1)
    rows = [{"input": row} for row in ramp(16).reshape(8, 2)]
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, checkpoint=checkpoint)


def write(folder):
    """A step holds the path of the best, so the run is kept as the mirror of one with no local path."""
    trainer = build("output", where="memory://golden/trainer", mirror=folder)
    trainer.stop = 7
    with suppress(Stop):
        trainer.train()
