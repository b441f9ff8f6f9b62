"""Every case of the sweep. As a script, it loads and restores them all, and prints what they then do."""

import hashlib
import json
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import recordable
from tests.codecs import layers, trainers
from tests.codecs.likeness import bits

_JOBS = {
    "optimizer": (trainers.OPTIMIZERS, trainers.with_optimizer),
    "scheduler": (trainers.SCHEDULERS, trainers.with_scheduler),
    "averager": (trainers.AVERAGERS, trainers.with_averager),
    "scaler": (["GradScaler"], trainers.with_scaler),
}
CASES = [
    *(f"layer-{name}" for name in layers.ALL),
    *(f"unused-{name}" for name in layers.ALL if name.startswith("Lazy")),
    *(f"{kind}-{name}" for kind, (names, _) in _JOBS.items() for name in names),
]


def build(case, seed):
    torch.manual_seed(seed)
    kind, name = case.split("-")
    return _JOBS[kind][1](name) if kind in _JOBS else layers.build(name)


def use(case, subject):
    """Take it away from its initial state."""
    kind, name = case.split("-")
    if kind in _JOBS:
        trainers.train(subject, 4)
    elif kind == "layer":
        layers.call(name, subject)
        for parameter in subject.parameters():
            parameter.data.add_(torch.rand_like(parameter))


def behaviour(case, subject):
    torch.manual_seed(99)
    kind, name = case.split("-")
    if kind in _JOBS:
        seen = trainers.train(subject, 6)
        return _digest(
            [seen, [each.state_dict() for each in subject.values() if isinstance(each, nn.Module)]]
        )
    return _digest([layers.call(name, subject), layers.call(name, subject.eval()), _weights(subject)])


def _weights(module):
    """`load` returns what a `DataParallel` wraps."""
    return (module.module if isinstance(module, nn.DataParallel) else module).state_dict()


def _digest(value):
    if isinstance(value, torch.Tensor):
        value = value.dtype, value.shape, bits(value)
    elif isinstance(value, dict | list | tuple):
        value = [_digest(each) for each in (value.items() if isinstance(value, dict) else value)]
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _by_restoring(case, folder):
    subject = build(case, seed=2)
    report = recordable.restore(subject, folder)
    assert not report.missing and not report.unexpected, report
    return subject


def _outcome(case, bring_back, folder):
    try:
        return behaviour(case, bring_back(case, folder))
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ways = {"load": lambda case, folder: recordable.load(folder), "restore": _by_restoring}
    outcomes = {
        way: {case: _outcome(case, bring_back, Path(sys.argv[1], case)) for case in CASES}
        for way, bring_back in ways.items()
    }
    print(json.dumps(outcomes))
