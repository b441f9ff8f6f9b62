"""Train with FSDP, and survive the death of a rank.

    torchrun --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
        --local-addr 127.0.0.1 train.py runs/fsdp --die-at 25
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import recordable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("where")
parser.add_argument("--die-at", type=int, help="kill the last rank at this step, the first time only")
arguments = parser.parse_args()

# torchrun keeps one store across restarts, and a new group must not find the dead one's addresses there.
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(restarts, store), rank=rank, world_size=size)

torch.manual_seed(0)
points = torch.randn(512, 16)
loader = recordable.ResumableLoader(points, batch_size=16, shuffle=True, seed=0)
model = nn.Sequential(nn.Linear(16, 65), nn.GELU(), nn.Dropout(0.1), nn.Linear(65, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(rank)  # Each rank drops other units.

state = {"model": model, "optimizer": optimizer, "loader": loader}
with recordable.Run(arguments.where, distributed=True, background=True, keep_last=2) as run:
    step = run.resume(state)
    if rank == 0:
        print(f"starting at step {step}", flush=True)
    while loader.epoch < 3:
        for batch in loader:
            loss = nn.functional.mse_loss(model(batch), batch.norm(dim=1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 8 == 0:
                run.save(step, state, metrics={"loss": loss})
            if (step, rank, restarts) == (arguments.die_at, size - 1, "0"):
                os.kill(os.getpid(), signal.SIGKILL)
if rank == 0:
    print(f"finished at step {step}")
dist.destroy_process_group()
