"""Looking through live objects, without calling any of their code."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from recordable.engine.codec import codec_for, has_state_dict

_SIMPLE = (str, int, float, bool, type(None))


def children_of(value: Any) -> dict[Any, Any]:
    """The keys, attributes or indices below a value, as `Records.children` gives them for its node."""
    attributes = {} if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        return {**attributes, **dict(dict.items(value) if isinstance(value, dict) else value.items())}
    if isinstance(value, list | tuple | deque | set | frozenset):
        return {**attributes, **dict(zip(positions(value), value, strict=True))}
    return dict(attributes)


def positions(sequence: Any) -> Any:
    """What the items are called in a path."""
    fields = getattr(type(sequence), "_fields", None) if isinstance(sequence, tuple) else None
    return fields or range(len(sequence))


def reachable(value: object) -> Iterator[Any]:
    """The value and all that it holds in containers and plain objects, but for numbers and strings."""
    stack = [value]
    seen: dict[int, object] = {}
    while stack:
        if type(value := stack.pop()) in _SIMPLE or id(value) in seen:
            continue
        yield seen.setdefault(id(value), value)
        is_open = isinstance(value, dict | list | tuple) or codec_for(type(value)).tag in (
            "object",
            "collection",
        )
        if is_open and not has_state_dict(value):
            children = children_of(value)
            stack += [*children, *children.values()]


def holds_state(value: object, *, counts_arrays: bool = True) -> bool:
    """Whether dropping a live value would drop weights."""
    return any(
        has_state_dict(each) or codec_for(type(each)).is_stateful or (counts_arrays and _is_array(each))
        for each in reachable(value)
    )


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "ndim") and hasattr(type(value), "dtype") and value.ndim > 0
