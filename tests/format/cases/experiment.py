"""What a training job saves. This one is kept as a folder, to browse."""

import torch
from pyhocon import ConfigFactory

from tests.format import parts
from tests.format.making import adam, filled, module_facts, optimizer_facts

SAVE_OPTIONS = {"metadata": {"note": "golden", "loss": float("inf")}}


def build(shift):
    model = filled(parts.Tagger(), shift).eval()
    optimizer = adam(model.parameters(), shift)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2 + shift):
        optimizer.step()  # With no gradients, it changes nothing.
        scheduler.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "config": ConfigFactory.parse_string(f"model {{ width = {3 + shift} }}, width = ${{model.width}}"),
        "vocabulary": parts.Vocabulary(["to", "be", str(shift)], {"to": 2 + shift}),
        "epoch": 2 + shift,
    }


def facts(state):
    model, optimizer, scheduler = state["model"], state["optimizer"], state["scheduler"]
    optimizer.step()
    scheduler.step()
    return state | {
        "model": [*module_facts(model, torch.tensor([0, 3])), model.head.weight is model.embedding.weight],
        "optimizer": optimizer_facts(optimizer, model.parameters()),
        "scheduler": [scheduler.last_epoch, scheduler.optimizer is optimizer],
        "config": state["config"].as_plain_ordered_dict(),
    }
