"""A small training job around each optimizer, scheduler and averaging tool in torch."""

import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils


def _subclasses(base, *modules):
    return {
        name: cls
        for module in modules
        for name, cls in vars(module).items()
        if isinstance(cls, type) and issubclass(cls, base) and cls is not base and name[0] != "_"
    }


OPTIMIZERS = _subclasses(optim.Optimizer, optim)
SCHEDULERS = _subclasses(lr_scheduler.LRScheduler, lr_scheduler, swa_utils)
AVERAGERS = ["default", *(name for name in swa_utils.__all__ if name.endswith("avg_fn"))]


def decay(epoch):
    return 0.9**epoch


def _phases(optimizer):
    return [
        lr_scheduler.LinearLR(optimizer, total_iters=6),
        lr_scheduler.CosineAnnealingLR(optimizer, T_max=7),
    ]


_SCHEDULER_ARGUMENTS = {
    "LambdaLR": lambda _: [decay],
    "MultiplicativeLR": lambda _: [decay],
    "StepLR": lambda _: [3],
    "MultiStepLR": lambda _: [[2, 6, 6]],
    "ExponentialLR": lambda _: [0.9],
    "SequentialLR": lambda optimizer: [_phases(optimizer), [6]],
    "CosineAnnealingLR": lambda _: [7],
    "CosineAnnealingWarmRestarts": lambda _: [3, 2],
    "CyclicLR": lambda _: [0.01, 0.1, 3, None, "exp_range", 0.9],
    "OneCycleLR": lambda _: [0.1, 20],
    "ReduceLROnPlateau": lambda _: ["max", 0.5, 2],
    "SWALR": lambda _: [0.01, 6],
}


def _model():
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))


def with_optimizer(name):
    model = nn.Embedding(6, 4, sparse=True) if name == "SparseAdam" else _model()
    keywords = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2, "lr": 0.1}}.get(name, {})
    return {"optimizer": OPTIMIZERS[name](model.parameters(), **keywords), "model": model}


def with_scheduler(name):
    state = with_optimizer("SGD")
    optimizer = state["optimizer"]
    if name == "ChainedScheduler":
        return {"scheduler": SCHEDULERS[name](_phases(optimizer)), **state}
    arguments = _SCHEDULER_ARGUMENTS.get(name, lambda _: [])(optimizer)
    return {"scheduler": SCHEDULERS[name](optimizer, *arguments), **state}


def with_averager(name):
    state, keywords = with_optimizer("AdamW"), {}
    if name != "default":
        function = getattr(swa_utils, name)(*([0.75] if "ema" in name else []))
        keywords = {"multi_avg_fn" if "multi" in name else "avg_fn": function}
    return {**state, "averaged": swa_utils.AveragedModel(state["model"], **keywords)}


def with_scaler(name):
    return {**with_optimizer("AdamW"), "scaler": torch.amp.GradScaler("cpu", growth_interval=3)}


def train(state, steps):
    """Return the learning rate and the loss scale of each step."""
    model, optimizer, seen = state["model"], state["optimizer"], []
    scaler = state.get("scaler")
    for _ in range(steps):
        inputs = torch.randint(6, (3,)) if isinstance(model, nn.Embedding) else torch.randn(3, 4)

        def closure(inputs=inputs):
            optimizer.zero_grad()
            loss = (model(inputs) - 1).square().mean()
            (scaler.scale(loss) if scaler else loss).backward()
            return loss

        seen.append([float(optimizer.param_groups[0]["lr"]), scaler and scaler.get_scale()])
        if scaler:
            closure()
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step(closure)
        if scheduler := state.get("scheduler"):
            scheduler.step(*([1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []))
        if "averaged" in state:
            state["averaged"].update_parameters(model)
    return seen
