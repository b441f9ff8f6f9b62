"""What two pipeline stages saved together, with a shard that is reached twice and an entry of each rank's own."""

import torch
from torch import nn

import recordable
from tests.format.making import ramp


def layer(number, shift):
    linear = nn.Linear(2, 2, bias=False)
    linear.weight.data = ramp(2, 2, start=10 * number + shift)
    return linear


def build(shift, numbers=(0, 1)):
    model = nn.ModuleDict({str(number): layer(number, shift) for number in numbers})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 1
    optimizer.step()
    table = ramp(3, 2, start=shift)
    return {
        "model": model,
        "optimizer": optimizer,
        "tables": [table, table.detach()],
        "counts": {f"rank{number}": number + shift for number in numbers},
        "tokens": recordable.PerRank(100 * numbers[0] + shift),
    }


def facts(state):
    weights = dict(state["model"].named_parameters())
    return {
        "weights": {name: each.tolist() for name, each in weights.items()},
        "momentum": [state["optimizer"].state[each]["momentum_buffer"].tolist() for each in weights.values()],
        "counts": state["counts"],
        "tables": state["tables"],
        "tokens": state["tokens"].value,
    }


def on_this_rank(shift):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    state = build(shift, [mesh.get_rank()])
    state["model"].first_layer = mesh.get_rank()
    table = distribute_tensor(state["tables"][0], mesh, [Shard(0)])
    return state | {"tables": [table, table.detach()]}


def save_together(folder):
    recordable.save(on_this_rank(0), folder, distributed=True)


def restore_together(folder):
    state = on_this_rank(1) | {"counts": {}}
    state["model"].first_layer = None
    recordable.restore(state, folder, attributes=True, distributed=True)
    return facts(state) | {
        "tables": state["tables"][1].to_local().tolist(),
        "first": state["model"].first_layer,
    }


def write(folder):
    from tests.distributed.launch import on_ranks

    on_ranks(2, save_together, folder)
