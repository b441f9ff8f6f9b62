"""Subclasses of tensors and arrays, each of which keeps its state in another way.

A golden checkpoint names these classes, so they can never move or be renamed.
"""

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import recordable


class Slotted(torch.Tensor):
    __slots__ = ("scale",)


class Versioned(torch.Tensor):
    def __getstate__(self):
        return {"gain": self.gain}

    def __setstate__(self, state):
        self.gain, self.inverse = state["gain"], 1 / state["gain"]


class Scaled(torch.Tensor):
    """Keeps its elements in another tensor, and tells nobody how."""

    @staticmethod
    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __repr__(self):
        return f"{type(self).__name__}({self.inner}, {self.scale})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        """Its `copy_` forgets the scale, as those of real libraries do."""
        scale = next(each.scale for each in args if isinstance(each, cls))
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, lambda each: cls(each, scale), func(*args, **kwargs))


class Registered(Scaled):
    pass


recordable.register(Registered, lambda each: [each.inner, each.scale], lambda data, _: Registered(*data))


class Flattened(Scaled):
    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, context, outer_size, outer_stride):
        return Flattened(tensors["inner"], context)


class Quantity(np.ndarray):
    """As in NumPy's guide to subclassing."""

    def __new__(cls, values, unit):
        array = np.asarray(values).view(cls)
        array.unit = unit
        return array

    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


def slotted(value):
    tensor = torch.full([2], value).as_subclass(Slotted)
    tensor.scale = torch.tensor(value)
    return tensor


def versioned(value):
    tensor = torch.full([2], value).as_subclass(Versioned)
    tensor.__setstate__({"gain": value})
    return tensor


KINDS = {
    "slots": (slotted, lambda each: [each.tolist(), each.scale.item()]),
    "getstate": (versioned, lambda each: [each.tolist(), each.gain, each.inverse]),
    "register": (
        lambda value: Registered(torch.full([2], value), value),
        lambda each: [each.inner.tolist(), each.scale],
    ),
    "flatten": (
        lambda value: Flattened(torch.full([2], value), value),
        lambda each: [each.inner.tolist(), each.scale],
    ),
}
"""How to make one of each kind from a number, and how to read all of its state."""


def job(kind, value):
    """One as a parameter, one as a buffer, one in an optimizer's state and one by itself."""
    make = KINDS[kind][0]
    model, weight = nn.Module(), make(value).requires_grad_()
    weight._is_param = True  # As `nn.Parameter` does, which would also drop the attributes of some.
    model.weight = weight
    model.register_buffer("table", make(value + 1))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    optimizer.state[weight]["momentum_buffer"] = make(value + 2)
    return {"model": model, "optimizer": optimizer, "entry": make(value + 3)}


def tensors_of(state):
    model = state["model"]
    momentum = state["optimizer"].state[model.weight]["momentum_buffer"]
    return [model.weight, model.table, momentum, state["entry"]]


def facts(kind, state):
    read, weight = KINDS[kind][1], state["model"].weight
    return {
        "tensors": [[type(each).__name__, *read(each)] for each in tensors_of(state)],
        "is_trained": isinstance(weight, nn.Parameter) and weight.requires_grad,
        "is_bound": state["optimizer"].param_groups[0]["params"][0] is weight,
    }


def do_nothing(*arguments):
    pass
