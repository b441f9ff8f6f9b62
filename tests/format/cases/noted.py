"""A step with a note of settings, a gap in a plain object, and an agent whose `save` wants a file's name."""

import torch

import recordable
from tests.format.making import ramp


class Environment:
    def __init__(self, steps):
        self.factory, self.steps = lambda: 1, steps


class Agent:
    def __init__(self, weight):
        self.weight = weight

    def save(self, path):
        torch.save(self.weight, path)

    @classmethod
    def load(cls, path):
        return cls(torch.load(path))


def build(shift):
    return {"limit": 100, "env": Environment(7 - 7 * shift), "agent": Agent(ramp(2, start=shift))}


def facts(state):
    return [state["limit"], state["env"].steps, state["env"].factory(), state["agent"].weight.tolist()]


def load_options():
    return {"provide": {"env/factory": lambda: 1}}


def write(folder):
    with recordable.Run(folder) as run:
        run.resume(build(1))
        run.save(7, build(0))
