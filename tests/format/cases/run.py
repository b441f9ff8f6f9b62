"""A run that saved steps 1 to 3, went back to step 1, and saved step 2 again and step 4."""

import random

import numpy as np
import torch

import recordable
from tests.format.making import ramp

LOSSES = {1: 0.75, 2: 0.5, 3: 0.125, 4: float("nan")}


def build(step):
    loader = recordable.ResumableLoader(list(range(12)), batch_size=2, shuffle=True, seed=5)
    batches = iter(loader)
    for _ in range(step):
        next(batches)
    return {"weight": ramp(2, start=step), "loader": loader}


def write(folder):
    with recordable.Run(folder, metric="loss", mode="min") as run:
        for step in (1, 2, 3):
            _save(run, step)
        run.resume(build(0), step=1)
        for step in (2, 4):
            _save(run, step)


def _save(run, step):
    state = build(step)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(step)
    run.save(step, state, metrics={"loss": LOSSES[step]})
