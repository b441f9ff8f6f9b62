"""Whether the twin that an object's own `load` builds is all from the checkpoint.

A `load` may leave a module as its constructor made it. The live object may have the real one there, such as a
teacher that the script gave it, and those weights must not be overwritten with random ones.
"""

from __future__ import annotations

from typing import Any

from recordable.engine.codec import Matcher
from recordable.engine.global_rng import other_draws
from recordable.engine.live import is_module, reachable
from recordable.errors import raise_if_out_of_memory
from recordable.format.records import Node


def whole_twin(live: object, node: Node, matcher: Matcher) -> tuple[Any, bool]:
    """Return the twin, and whether a second `load` has the same weights. A lone module is taken to be stored."""
    trial = _trial_sums(node, matcher) if len(_outermost_modules(live)) > 1 else None
    (twin,) = matcher.load(node)
    return twin, trial is None or trial == _sums(twin)


def _trial_sums(node: Node, matcher: Matcher) -> list[str] | None:
    """Only the sums are kept, so that there are never two twins in memory."""
    try:
        with other_draws():
            return _sums(matcher.preview(node))
    except Exception as error:  # If it is the `load` that fails, the real one will say so.
        raise_if_out_of_memory(error)
        return None


def _sums(value: object) -> list[str]:
    """Taken on the CPU, since the two twins may be on different devices, which round differently."""
    weights = (each for module in _outermost_modules(value) for each in module.parameters())
    return [repr(each.detach().cpu().sum().item()) for each in weights]


def _outermost_modules(value: object) -> list[Any]:
    modules = list(filter(is_module, reachable(value, enters_state=True)))
    inner = {id(child) for module in modules for child in module.children()}
    return [each for each in modules if id(each) not in inner]
