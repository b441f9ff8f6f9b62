"""One of two ranks, which save `whole_state` sharded: python sharded_job.py RANK FOLDER"""

import sys

import torch
from torch import distributed, nn

import recordable


def whole_state():
    torch.manual_seed(0)
    return {"model": nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))}


def main(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    distributed.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=2, rank=rank)
    mesh, state = init_device_mesh("cpu", (2,)), whole_state()
    for axis, layer in enumerate(state["model"]):
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(axis)]))
    recordable.save(state, f"{folder}/sharded", distributed=True)
    for seed in (1, 2):
        own = {"generator": torch.Generator().manual_seed(seed * rank)}
        recordable.save(own, f"{folder}/seed-{seed}", distributed=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
