"""Find the live objects that hold training state, starting from the variables of the running script."""

from __future__ import annotations

import gc
import inspect
import itertools
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch

from recordable.check.events import Holder
from recordable.check.fingerprints import fingerprints
from recordable.data.loader import ResumableLoader
from recordable.names import package_of
from recordable.trust.origins import is_own_code

# A dataset can be a list of millions. The search is breadth first, so what it gives up on lies deepest.
_MOST_ITEMS, _MOST_OBJECTS = 1000, 200_000
_EPOCH_NAMES = ("epoch", "ep", "epoch_idx", "epoch_index")
_LEAVES = (str, bytes, int, float, type, BuiltinFunctionType, torch.Tensor, np.ndarray, np.generic)


def census(state: object) -> dict[str, Holder]:
    """Each is named by the shortest expression that leads to it, which is the same in every run of the script."""
    in_state = {id(obj) for _, obj in _reachable([("state", state)])}
    holders, submodules = {}, set[int]()
    for name, obj in _reachable(_variables()):
        if id(obj) in submodules:
            continue
        if issubclass(type(obj), torch.nn.Module):
            with suppress(AttributeError):  # Its constructor may not have run.
                submodules.update(map(id, obj.modules()))
        for kind, fingerprint in fingerprints(obj):
            label = f"{name}'s gradients" if kind == "gradients" else name
            holders[label] = Holder(kind, type(obj).__name__, id(obj) in in_state, fingerprint)
    return holders


def epoch_counters() -> dict[str, int]:
    scopes = [frame.f_locals for frame in _frames() if is_own_code(frame.f_globals.get("__name__", ""))]
    return {name: scope[name] for scope in scopes for name in _EPOCH_NAMES if type(scope.get(name)) is int}


def _frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _variables() -> Iterator[tuple[str, object]]:
    """Those of every call under way, outermost first, and the globals of the user's own modules among them."""
    for frame in reversed(_frames()):
        module = frame.f_globals.get("__name__", "")
        if is_own_code(module):
            yield from _public(frame.f_globals)
        if package_of(module) != "recordable":
            yield from _public(frame.f_locals)


def _public(variables: Any) -> list[tuple[str, object]]:
    return [(name, value) for name, value in dict(variables).items() if not str(name).startswith("__")]


def _reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
    waiting, seen = deque([iter(roots)]), dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS:
        for name, obj in waiting.popleft():
            if id(obj) not in seen and not issubclass(type(obj), _LEAVES):
                seen[id(obj)] = obj
                yield name, obj
                waiting.append(_parts(name, obj))


def _parts(name: str, obj: Any) -> Iterator[tuple[str, object]]:
    """This runs none of the object's own code, such as a property or `__iter__`."""
    cls = type(obj)
    with suppress(AttributeError, RuntimeError):  # It has no attributes, or another thread is changing it.
        if issubclass(cls, ResumableLoader):
            yield f"{name}.dataset", obj.dataset
            return
        if issubclass(cls, dict):
            items = list(itertools.islice(dict.items(obj), _MOST_ITEMS))
            yield from ((f"{name}[{key!r}]", value) for key, value in items if type(key) in (str, int))
        elif cls in (list, tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(obj[:_MOST_ITEMS]))
        for key, value in _attributes(obj):
            yield f"{name}.{key}", value


def _attributes(obj: Any) -> list[tuple[str, object]]:
    cls = type(obj)
    if cls is GeneratorType:
        return _public(inspect.getgeneratorlocals(obj))
    if cls is FunctionType:
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        return [(name, value) for name, cell in cells for value in gc.get_referents(cell)]
    attributes = object.__getattribute__(obj, "__dict__")
    if issubclass(cls, ModuleType) and not is_own_code(attributes.get("__name__", "")):
        return []
    return _public(attributes)
