"""A model whose shards are uneven or empty, in each of the ways that ranks can share it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.distributed.old_torch import HAS_FSDP_ON_CPU


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 8)
        self.block = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))
        self.drop = nn.Dropout(0.2)
        self.gate = nn.Linear(8, 1)
        self.head = nn.Linear(8, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(()))

    def forward(self, tokens):
        hidden = self.drop(self.block(self.embed(tokens)))
        return self.head(hidden) * self.gate(hidden) * self.scale


def _fully_sharded(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.block, mesh=mesh, reshard_after_forward=HAS_FSDP_ON_CPU)
    return fully_shard(model, mesh=mesh)


def _grid():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("outer", "inner"))


def _tensor_parallel(model):
    mesh = _grid()
    parallelize_module(model.block, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return _fully_sharded(model, mesh["outer"])


def _recomputing(model):
    model.block = checkpoint_wrapper(model.block)
    return _fully_sharded(model)


LAYOUTS = {
    "plain": lambda model: model,
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": _fully_sharded,
    "recomputing": _recomputing,
    "hybrid": lambda model: _fully_sharded(model, _grid()),
    "fsdp+tp": _tensor_parallel,
}


def build(layout, seed):
    torch.manual_seed(seed)
    model = LAYOUTS[layout](Net())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
    }


def train(state, tokens=None):
    state["model"](torch.arange(7) if tokens is None else tokens).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def contents(state):
    """Every value, whole, in a form that `==` compares bit for bit."""

    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().numpy().tobytes()

    optimizer = state["optimizer"]
    parameters = optimizer.param_groups[0]["params"]
    return {
        "weights": [whole(each) for each in state["model"].state_dict().values()],
        "moments": [
            {key: whole(value) for key, value in optimizer.state[each].items()} for each in parameters
        ],
        "rate": (optimizer.param_groups[0]["lr"], state["scheduler"].last_epoch),
    }
