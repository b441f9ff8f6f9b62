"""A language model that can be cut into pipeline stages, in each of the ways that people do that."""

import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.distributed.old_torch import HAS_FSDP_ON_CPU

LAYERS = 12
TOKENS = torch.arange(8).view(4, 2) % 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(5, 5), nn.LayerNorm(5)

    def forward(self, hidden):
        return hidden + self.norm(self.linear(hidden)).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.layers = nn.ModuleDict({str(number): Block() for number in range(LAYERS)})
        self.head = nn.Linear(5, 7)

    def forward(self, tokens):
        hidden = tokens if self.embed is None else self.embed(tokens)
        for layer in self.layers.values():
            hidden = layer(hidden)
        return hidden if self.head is None else self.head(hidden)


def cut(model, stage, stages, placeholder=lambda: None):
    for number in range(LAYERS):
        if number * stages // LAYERS != stage:
            del model.layers[str(number)]
    model.embed = model.embed if stage == 0 else placeholder()
    model.head = model.head if stage == stages - 1 else placeholder()
    return model


def groups_of(model):
    """Weights decay, and biases do not."""
    weights, biases = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    return [{"params": weights}, {"params": biases, "weight_decay": 0.0, "lr": 0.02}]


def build(stages, seed, *, groups=groups_of, placeholder=lambda: None):
    """This rank's stage, sharded if it has several ranks. With no process group, the whole model."""
    torch.manual_seed(seed)
    model, mesh = Model(), None
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (stages, dist.get_world_size() // stages), mesh_dim_names=("pp", "dp"))
        cut(model, mesh["pp"].get_local_rank(), stages, placeholder)
        for part in (*model.layers.values(), model) if mesh["dp"].size() > 1 else ():
            fully_shard(part, mesh=mesh["dp"], reshard_after_forward=HAS_FSDP_ON_CPU)
    optimizer = torch.optim.AdamW(groups(model), lr=0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def decay(step):
    return 0.9**step


def train(state):
    """Each weight is its own gradient, so the result does not depend on how the model is cut."""
    for _ in range(2):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach() + 1
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().numpy().tobytes()


def contents(state, optimizer=None):
    """For each parameter by its name: its bytes, those of its state, and the settings of its group."""
    optimizer = optimizer or state["optimizer"]
    group_of = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    return {
        name: (
            whole(parameter),
            {key: whole(value) for key, value in optimizer.state.get(parameter, {}).items()},
            [group_of[id(parameter)].get(key) for key in ("lr", "initial_lr", "weight_decay")],
        )
        for name, parameter in state["model"].named_parameters()
        if id(parameter) in group_of
    }


def pooled(results):
    """The union of the ranks' dicts, which must agree where they overlap."""
    union = {key: value for result in results for key, value in result.items()}
    assert all(union[key] == value for result in results for key, value in result.items())
    return union


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@contextmanager
def heard():
    """Yield a list that gets the text of each warning."""
    said = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: said.append(str(message))
        yield said
