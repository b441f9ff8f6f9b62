"""Keep an optimizer's `param_groups` and `state` the very objects that they were.

`load_state_dict` makes new ones. A wrapper that shared the old would go on with them, and so would a script.
"""

from __future__ import annotations

from typing import Any

from recordable.codecs.python.state import attributes_of, set_attributes
from recordable.engine.codec import Matcher
from recordable.engine.plan import Turn, Update
from recordable.paths import TreePath


def is_optimizer_like(value: object) -> bool:
    """Many wrappers do not inherit from `Optimizer`."""
    return hasattr(type(value), "step") and isinstance(getattr(value, "param_groups", None), list)


def inner_optimizers(owner: object) -> list[Any]:
    return [each for each in attributes_of(owner).values() if each is not owner and is_optimizer_like(each)]


def shared_names(owner: object) -> set[str]:
    """Return the attributes that are the groups, the state or the defaults of an optimizer inside it."""
    inner = [attributes_of(each) for each in inner_optimizers(owner)]
    theirs = {id(own[name]) for own in inner for name in ("param_groups", "state", "defaults") if name in own}
    return {name for name, value in attributes_of(owner).items() if id(value) in theirs}


def keep_containers(live: object, path: TreePath, matcher: Matcher) -> None:
    for owner in (live, *inner_optimizers(live)):
        own = attributes_of(owner)
        names = shared_names(owner) | ({"param_groups", "state"} if is_optimizer_like(owner) else set())
        for name in sorted(names & own.keys()):
            if isinstance(old := own[name], list | dict):
                matcher.add(Update(path, owner, _put_back, (name, old, list(old)), Turn.MEND))


def _put_back(owner: object, name: str, old: Any, old_items: list[Any]) -> None:
    """Move the content of the new container into the old. The old groups are refilled in the same way."""
    new = attributes_of(owner).get(name)
    if isinstance(old, dict) and isinstance(new, dict):
        _refilled(old, new)
    elif isinstance(old, list) and isinstance(new, list) and len(new) == len(old_items):
        old[:] = list(map(_refilled, old_items, new))
    else:
        return
    set_attributes(owner, {key: old for key, value in attributes_of(owner).items() if value is new})


def _refilled(old: Any, new: Any) -> Any:
    if old is not new:
        old.clear()
        old.update(new)
    return old
