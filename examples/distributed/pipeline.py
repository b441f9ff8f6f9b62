"""Train a pipeline whose stages are sharded with FSDP, and survive the death of a rank.

    torchrun --nproc-per-node 4 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
        --local-addr 127.0.0.1 pipeline.py runs/pipeline --stages 2 --die-at 13

Run it again with more --epochs, and with other numbers of ranks and stages: it goes on from the same checkpoint.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import recordable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("where")
parser.add_argument("--stages", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--die-at", type=int, help="kill the last rank at this step, the first time only")
arguments = parser.parse_args()

# torchrun keeps one store across restarts, and a new group must not find the dead one's addresses there.
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(restarts, store), rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (arguments.stages, size // arguments.stages), mesh_dim_names=("pp", "dp"))
stage, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()

torch.manual_seed(0)
points = torch.randn(256, 16)
whole = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1)) for _ in range(6)))
# A slice keeps the names that its layers have in the whole model. The checkpoint goes by those.
model = whole[stage * len(whole) // stages : (stage + 1) * len(whole) // stages]
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
pipeline = PipelineStage(model, stage, stages, torch.device("cpu"), group=mesh["pp"].get_group())
schedule = ScheduleGPipe(pipeline, n_microbatches=4, loss_fn=nn.functional.mse_loss)

# The stages of one pipeline read the same batches.
split = mesh["dp"].get_local_rank(), mesh["dp"].size()
loader = recordable.ResumableLoader(points, batch_size=16, shuffle=True, seed=0, split=split)


def forward_and_backward(batch: torch.Tensor) -> None:
    schedule.step(*([batch] if stage == 0 else []), target=batch.roll(1, dims=1))


# The first step finds out the shapes with an extra pass, which draws random numbers. So it comes before `resume`.
forward_and_backward(points[:16])
torch.manual_seed(rank)  # Each rank drops other units.

state = {"model": model, "optimizer": optimizer, "loader": loader}
with recordable.Run(arguments.where, distributed=True, background=True, keep_last=2) as run:
    step = run.resume(state)
    if rank == 0:
        print(f"starting at step {step}", flush=True)
    while loader.epoch < arguments.epochs:
        for batch in loader:
            optimizer.zero_grad()
            forward_and_backward(batch)
            optimizer.step()
            step += 1
            if step % 4 == 0:
                run.save(step, state)
            if (step, rank, restarts) == (arguments.die_at, size - 1, "0"):
                os.kill(os.getpid(), signal.SIGKILL)
if rank == 0:
    print(f"finished at step {step}")
dist.destroy_process_group()
