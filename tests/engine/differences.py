"""Compares live object graphs. It knows torch and NumPy, and nothing of how a checkpoint is restored."""

import inspect
import numbers
import random
from collections import deque

import numpy as np
import torch
from torch import nn

IGNORED = {"defaults", "_opt_called", "_warned_capturable_if_run_uncaptured"}
"""What torch keeps on an optimizer and no step depends on."""


class View(dict):
    """Entries that were gathered for one look, so that their container has no identity."""


def entries(value):
    """What `value` holds, under the names that paths use."""
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, torch.Tensor):
        return {"requires_grad": value.requires_grad}
    if not has_identity(value) or isinstance(value, random.Random):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            found |= found.pop(table)
    if "param_groups" in found:
        held = [parameter for group in value.param_groups for parameter in group["params"]]
        state = View({position: View(value.state.get(key, {})) for position, key in enumerate(held)})
        state["strays"] = len(value.state.keys() - held)
        found = {name: item for name, item in found.items() if name not in IGNORED} | {"state": state}
    return found


def has_identity(value):
    """Whether a program could tell `value` from an equal copy. A 0-d array counts as a number."""
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim > 0
    return not (isinstance(value, numbers.Number | str | tuple | View | None) or inspect.isroutine(value))


def contents(value):
    """All that there is to compare in `value` besides its entries."""
    match value:
        case torch.Tensor():
            return type(value), value.dtype, value.shape, value.detach().flatten().view(torch.uint8).tolist()
        case np.ndarray() | np.generic():
            return value.dtype, value.shape, value.tobytes()
        case torch.Generator():
            return contents(value.get_state())
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return [contents(part) for part in value.get_state()]
        case random.Random():
            return value.getstate()
        case deque():
            return deque, value.maxlen
        case set():
            return value
    if inspect.isroutine(value):
        return value.__qualname__
    if isinstance(value, dict | list | tuple) or hasattr(value, "__dict__"):
        return type(value)
    return type(value), repr(value)


def differences(left, right):
    """Yield each path, as a tuple, at which the graphs differ: in a value, or in what is one object."""
    rights, lefts = {}, {}
    queue = deque([((), left, right)])
    while queue:
        path, a, b = queue.popleft()
        if has_identity(a) and has_identity(b):
            if rights.get(id(a)) is b:
                continue
            if id(a) in rights or id(b) in lefts:
                yield path
                continue
            rights[id(a)], lefts[id(b)] = b, a
        if contents(a) != contents(b):
            yield path
        if type(a) is type(b):
            in_a, in_b = entries(a), entries(b)
            yield from ((*path, name) for name in sorted(in_a.keys() ^ in_b.keys()))
            queue += [((*path, name), in_a[name], in_b[name]) for name in in_a if name in in_b]


def walk(root, avoiding=()):
    """Yield the path and the value of every entry below `root`. A shared object is entered once."""
    seen = {id(root)} if has_identity(root) else set()
    queue = deque([((), root)])
    while queue:
        path, holder = queue.popleft()
        for name, value in entries(holder).items():
            if any(value is each for each in avoiding):
                continue
            yield (*path, name), value
            if id(value) not in seen:
                queue.append(((*path, name), value))
            if has_identity(value):
                seen.add(id(value))


def trail(root, path):
    """The values from `root` down to `path`, ending in `None` from where the path leads nowhere."""
    values = [root]
    for name in path:
        values.append(entries(values[-1]).get(name))
    return values


def anchored(root, path):
    """Name a place alike whichever path leads to it: by the last object on the way, and the rest of the path."""
    values = trail(root, path)
    depth = max(depth for depth, value in enumerate(values) if has_identity(value))
    return id(values[depth]), path[depth:]


def unreported(root, paths, reported):
    """Those of `paths` that lie at or below none of the slash-joined `reported`, by any path without a loop."""
    covered = set()
    for text in reported:
        path = tuple(text.split("/")) if text else ()
        *above, value = trail(root, path)
        covered.add(anchored(root, path))
        below = [value, *(each for _, each in walk(value, avoiding=above))]
        covered |= {(id(each), ()) for each in below if has_identity(each)}

    def is_covered(path):
        holder, rest = anchored(root, path)
        return any((holder, rest[:depth]) in covered for depth in range(len(rest) + 1))

    return [path for path in paths if not is_covered(path)]
