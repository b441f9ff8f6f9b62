"""Classes and functions of the sort that users write."""

import collections
import dataclasses
import enum
import typing

import torch
from torch import nn

Point = collections.namedtuple("Point", "x y")


class Batch(typing.NamedTuple):
    inputs: object
    size: int = 1


class Colour(enum.Enum):
    RED = "red"
    BLUE = (0, 0, 1)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Table(dict):
    def __init__(self, title):
        super().__init__()
        self.title = title


class History(list):
    pass


class Name(str):
    pass


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def describe(self):
        return sorted(vars(self))

    @classmethod
    def empty(cls):
        return cls()

    class Inner:
        pass


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self, first=None, second=None):
        self.first, self.second = first, second


@dataclasses.dataclass
class Settings:
    rate: float = 0.1
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Counter:
    """Has a `state_dict` without being a module."""

    def __init__(self, on_change=None):
        self.count, self.on_change = 0, on_change

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Net(nn.Module):
    def __init__(self, classes=3, act=torch.tanh):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.head = nn.Linear(4, classes)
        self.act = act

    def forward(self, inputs):
        return self.head(self.act(self.encoder(inputs)))


class Tied(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def double(value):
    return 2 * value


def double_output(module, inputs, output):
    return 2 * output


def stepped(model, kind=torch.optim.Adam, steps=2, **keywords):
    optimizer = kind(model.parameters(), **keywords)
    for _ in range(steps):
        take_step(optimizer)
    return optimizer


def take_step(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach().sin() + 0.5
    optimizer.step()
