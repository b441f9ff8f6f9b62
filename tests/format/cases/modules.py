"""Modules with hooks, parametrizations, gaps and their own `save`, and what else torch trains with."""

import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import recordable
from tests.format import parts
from tests.format.making import adam, filled, module_facts, optimizer_facts, ramp

MODULES = ("hooked", "parametrized", "with_gap", "sealed", "self_saving")


def load_options():
    provided = {"with_gap/act": abs, "sealed": parts.SealedLinear(2, 2), "counter": parts.SealedCounter()}
    return {"provide": provided}


def build(shift):
    hooked, with_gap = filled(nn.Linear(2, 2), shift), filled(nn.Linear(2, 2), shift)
    hooked.bias.requires_grad = False
    with_gap.act = lambda value: abs(value)
    self_saving = filled(parts.SelfSavingGate(), shift)
    generator = torch.Generator().manual_seed(7 + shift)
    return {
        "hooked": hooked,
        "handle": hooked.register_forward_hook(parts.add_one),
        "parametrized": register_parametrization(filled(nn.Linear(2, 2), shift), "weight", parts.Doubled()),
        "with_gap": with_gap,
        "sealed": filled(parts.SealedLinear(2, 2), shift),
        "counter": parts.SealedCounter(5 + shift),
        "self_saving": self_saving,
        "optimizer": adam(self_saving.parameters(), shift),
        "mapping": recordable.RecordableTorchModuleMapping({"gate": filled(parts.Gate(), shift)}),
        "average": get_ema_avg_fn(0.75),
        "loader": DataLoader(TensorDataset(ramp(6)), 2, shuffle=True, generator=generator),
    }


def facts(state):
    found = {name: module_facts(state[name], ramp(2)) for name in MODULES}
    state["handle"].remove()
    return found | {
        "unhooked": state["hooked"](ramp(2)).tolist(),
        "act": state["with_gap"].act(-1),
        "counter": state["counter"].count,
        "optimizer": optimizer_facts(state["optimizer"], state["self_saving"].parameters()),
        "mapping": module_facts(state["mapping"]),
        "average": state["average"](ramp(2), ramp(2, start=4), 1),
        "loader": list(state["loader"]),
    }
