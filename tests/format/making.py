"""Values with no random number and no rounding in them, so that any version of any library makes the same."""

import math

import torch


def ramp(*shape, start=0, dtype=torch.float32):
    return (torch.arange(math.prod(shape)) + start).reshape(shape).to(dtype)


def filled(module, shift):
    """Give each entry of the `state_dict` values of its own. They go by its name, since the order may change."""
    for name, tensor in sorted(module.state_dict().items()):
        values = (ramp(*tensor.shape, start=shift + sum(name.encode())) % 16 + 1) / 8
        tensor.copy_(values if tensor.is_floating_point() else 8 * values)
    return module


def adam(parameters, shift):
    optimizer = torch.optim.AdamW(parameters, lr=0.5 + shift, betas=(0.75, 0.875))
    for index, each in enumerate(optimizer.param_groups[0]["params"]):
        average = ramp(*each.shape, start=shift + index) / 4
        optimizer.state[each] = {
            "step": torch.tensor(3.0 + shift),
            "exp_avg": average,
            "exp_avg_sq": average**2,
        }
    return optimizer


def weights(module):
    return {name: each.clone() for name, each in sorted(module.state_dict().items())}


def module_facts(module, *inputs):
    before = weights(module)
    kinds = {name: (type(each), each.training) for name, each in module.named_modules()}
    frozen = [name for name, each in module.named_parameters() if not each.requires_grad]
    return [kinds, frozen, before, module(*inputs).detach() if inputs else None]


def optimizer_facts(optimizer, parameters):
    """Its settings and state, and whether it trains these very parameters."""
    (group,) = optimizer.param_groups
    states = [dict(optimizer.state[each]) for each in group["params"]]
    is_bound = list(map(id, group["params"])) == list(map(id, parameters))
    return [type(optimizer), group["lr"], group.get("betas"), states, is_bound]
