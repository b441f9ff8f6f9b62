"""A training script with no seed, whose habits and mistakes are chosen by words: python job.py WHERE [WORD...]"""

import contextlib
import json
import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import recordable


def main(where, *words):
    has = words.__contains__
    is_launched = "RANK" in os.environ
    if is_launched:
        dist.init_process_group("gloo")

    points = torch.linspace(-1, 1, 256).reshape(64, 4)
    make_loader = DataLoader if has("DataLoader") else recordable.ResumableLoader
    loader = make_loader(points, batch_size=4, shuffle=True, num_workers=2 * has("workers"))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    trained = nn.parallel.DistributedDataParallel(model) if is_launched else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = None if has("unscheduled") else torch.optim.lr_scheduler.StepLR(optimizer, 3)
    generator = torch.Generator().manual_seed(1)
    noise = np.random.default_rng()
    offset = torch.randn(1) if has("random-data") else 0

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    state |= {"generator": generator, "noise": noise, "nan": [float("nan"), torch.tensor(float("nan"))]}
    state = {name: value for name, value in state.items() if not has(f"no-{name}")}
    if has("clock"):
        state["time"] = time.time()
    if has("gap"):
        model.report = lambda: None

    run = recordable.Run(
        where,
        keep_last=1,
        background=has("background"),
        distributed=is_launched and not has("rank-0"),
        storage_options=json.loads(os.environ.get("STORAGE_OPTIONS", "{}")),
    )
    if has("stubborn"):
        run.watch_signals()
    step = run.resume(state)
    if step and has("crash"):
        raise RuntimeError("the script's own bug")
    if step and has("off-by-one"):
        step -= 1
    if has("reseed"):
        random.seed(0)
        random.random()

    def save():
        if has("clock"):
            state["time"] = time.time()
        with contextlib.suppress(BaseException) if has("stubborn") else contextlib.nullcontext():
            if not (has("rank-0") and dist.get_rank()):
                times = {"time": time.time()} if has("clock") else {}
                run.save(step, state, metrics=times, metadata=times)

    if has("eager"):
        save()
    while True:
        for batch in loader:
            target = torch.randn(1, generator=generator) + noise.normal() + offset
            (trained(batch) - target).square().mean().backward()
            step += 1
            if has("reseed"):
                random.random()
            if step % (3 if has("accumulate") else 1) == 0:
                optimizer.step()
                optimizer.zero_grad()
                if scheduler:
                    scheduler.step()
            if step % 4 == 0:
                save()
                if has("eager"):
                    save()
            assert step < 100, "The check should have stopped this long ago."


if __name__ == "__main__":
    main(*sys.argv[1:])
