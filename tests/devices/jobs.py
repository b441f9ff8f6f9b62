"""Programs that the device tests start: `python -m tests.devices.jobs NAME FOLDER [ARGUMENT...]`."""

import hashlib
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

import recordable
from tests.codecs.likeness import bits
from tests.devices.gpu import allocating_only_on, draw, noise, same, step


def digest(tensors):
    return hashlib.sha256(b"".join(map(bits, tensors))).hexdigest()


def train(folder, steps):
    """With dropout, AMP, cuDNN and a fused optimizer. It goes on while each step is written."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layers = nn.Conv1d(8, 64, 3), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(64 * 30, 2048), nn.Dropout(0.3), nn.Linear(2048, 1)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=256, growth_interval=3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    generator = torch.Generator("cuda").manual_seed(1)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "scheduler": scheduler}
    state |= {"generator": generator, "losses": []}
    with recordable.Run(folder, background=True, keep_last=1) as run:
        for number in range(first := run.resume(state), int(steps)):
            batch = torch.randn(16, 8, 32, device="cuda", generator=generator)
            with torch.autocast("cuda"):
                loss = (model(batch) - torch.rand(16, 1, device="cuda")).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            state["losses"].append(loss.detach())
            if number % 5 == 4:
                run.save(number + 1, state)
    assert torch.stack(state["losses"]).isfinite().all()
    print(first, digest([*model.state_dict().values(), *state["losses"]]), scaler.get_scale())


def _join(folder, backend, rank, size):
    dist.init_process_group(backend, init_method=f"file://{folder}/rendezvous", rank=rank, world_size=size)


def fsdp(folder):
    from torch.distributed.fsdp import fully_shard

    def job():
        model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.3), nn.Linear(256, 1)).cuda()
        for module in (model[0], model):
            fully_shard(module)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    def advanced(state):
        state["model"](torch.rand(8, 64, device="cuda")).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return digest(each.full_tensor() for each in state["model"].parameters())

    _join(folder, "nccl", 0, 1)
    with recordable.Run(f"{folder}/run", distributed=True, background=True) as run:
        at_the_save = advanced(saved := job())
        run.save(1, saved)
        expected = advanced(saved)
        run.resume(live := job())
    assert advanced(live) == expected
    assert digest(recordable.load(f"{folder}/run", at="model").parameters()) == at_the_save
    dist.destroy_process_group()
    print("exact")


def rank(folder, number):
    """One of two. Each has a device of its own if there are enough."""
    number = int(number)
    torch.cuda.set_device(device := f"cuda:{number % torch.cuda.device_count()}")
    _join(folder, "gloo", number, 2)

    def job(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device)
        torch.cuda.manual_seed(number)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        return {"model": model, "optimizer": optimizer, "means": [], "device": torch.device(device)}

    def tensors(state):
        moments = [each["exp_avg"] for each in state["optimizer"].state.values()]
        return [*state["model"].parameters(), *moments, *state["means"]]

    with (
        allocating_only_on(device),
        recordable.Run(f"{folder}/run", distributed=True, background=True) as run,
    ):
        step((saved := job(0))["optimizer"])
        saved["means"].append(noise(4, device=device))
        draw()
        run.save(1, saved)
        expected = draw()
        run.resume(live := job(1))
    assert draw() == expected
    assert all(map(same, tensors(live), tensors(saved))) and len(live["means"]) == 1
    assert {each.device for each in tensors(live)} == {live["device"]} == {torch.device(device)}
    dist.destroy_process_group()
    print("exact")


if __name__ == "__main__":
    warnings.filterwarnings("error", module="__main__", category=UserWarning)
    {"train": train, "fsdp": fsdp, "rank": rank}[sys.argv[1]](*sys.argv[2:])
