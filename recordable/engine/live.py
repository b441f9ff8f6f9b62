"""Looking through live objects, and comparing them."""

from __future__ import annotations

import inspect
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from recordable.engine.codec import ArrayCodec, has_state_dict
from recordable.engine.elements import Elements
from recordable.engine.registry import codec_for
from recordable.format.nodes import PLAIN, are_plain
from recordable.format.tags import Kind
from recordable.paths import Selector, split

_COMPARED_BYTES = 1 << 20


def children_of(value: Any) -> dict[Any, Any]:
    """The keys, attributes or indices below a value, as `children` gives them for its node."""
    attributes = {} if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", {})
    return {**attributes, **(entries_of(value) or {})}


def positions(sequence: Any) -> Any:
    """What the items are called in a path."""
    fields = getattr(type(sequence), "_fields", None) if isinstance(sequence, tuple) else None
    return fields or range(len(sequence))


def entries_of(value: Any) -> Mapping[Any, Any] | None:
    """The keys or positions of a container's items; None for anything else."""
    if (held := codec_for(type(value)).entries(value)) is not None:
        return held
    if isinstance(value, Mapping):
        return dict(dict.items(value) if isinstance(value, dict) else value.items())
    if isinstance(value, list | tuple | deque | set | frozenset):
        return dict(zip(positions(value), value, strict=True))
    return None


def descend(value: Any, selector: Selector, depth: int = 0) -> Any:
    """Follow the rest of a path through live objects."""
    for index in range(depth, len(selector.parts)):
        if (held := codec_for(type(value)).entries(value)) is not None:
            value = held[selector.pick(index, held)]
        elif isinstance(value, Mapping):
            value = dict(value.items())[selector.pick(index, value)]
        elif isinstance(value, list | tuple):
            items = dict(enumerate(value)) | dict(zip(positions(value), value, strict=True))
            value = items[selector.pick(index, items)]
        else:
            part = str(selector.parts[index])
            if "." in part and not (selector.exact or hasattr(value, part)):
                value = descend(value, Selector(split((part,)), exact=False))
                continue
            names = [part] if hasattr(value, part) else getattr(value, "__dict__", ())
            value = getattr(value, str(selector.pick(index, names)))
    return value


def reachable(
    value: object, *, enters_state: bool = False, seen: dict[int, object] | None = None
) -> Iterator[Any]:
    """Yield the value and all that it holds, but for numbers, strings, and what an earlier call has `seen`."""
    stack, seen = [value], {} if seen is None else seen
    while stack:
        if type(value := stack.pop()) not in PLAIN and id(value) not in seen:
            yield seen.setdefault(id(value), value)
            stack += held_by(value, enters_state=enters_state)


def held_by(value: Any, *, enters_state: bool = False) -> list[Any]:
    """Return the keys, items and attributes of a value that are no numbers or strings.

    It looks into containers and plain objects. With `enters_state`, also into modules and what saves itself.
    """
    if type(value) in (list, tuple, deque, dict):
        parts = [*value, *value.values()] if type(value) is dict else value
        return [] if are_plain(parts) else [each for each in parts if type(each) not in PLAIN]
    codec = codec_for(type(value))
    if has_state_dict(value) or codec.declared.kind is Kind.CUSTOM_SAVE:
        is_open = enters_state or (not has_state_dict(value) and isinstance(value, dict | list | tuple))
    else:
        is_open = isinstance(value, dict | list | tuple) or codec.tag in ("object", "collection")
    return held_by(children_of(value)) if is_open or codec.entries(value) is not None else []


def is_state(value: Any, *, counts_arrays: bool = True) -> bool:
    """Whether it is a tensor or an array, or a module, an optimizer or the like."""
    if has_state_dict(value) or codec_for(type(value)).declared.holds_state:
        return True
    return counts_arrays and is_array(value) and value.ndim > 0


def has_own_recipe(cls: Any) -> bool:
    return cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__


def chooses_state(cls: Any) -> bool:
    """Whether its objects say what a copy takes of them, which need not be all that they hold."""
    return has_own_recipe(cls) or cls.__getstate__ is not object.__getstate__


def is_module(value: object) -> bool:
    """This runs none of the value's code, and imports no plugin for it."""
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].nn.Module)


def is_array(value: object) -> bool:
    return hasattr(type(value), "ndim") and hasattr(type(value), "dtype")


def elements_of(value: object) -> Elements | None:
    """Where the elements of a tensor or an array lie; None for anything else."""
    return codec.elements_of(value) if isinstance(codec := codec_for(type(value)), ArrayCodec) else None


def is_trained(value: Any) -> bool:
    return hasattr(type(value), "is_leaf") and value.is_leaf is True and value.requires_grad


def is_immutable(value: object) -> bool:
    kind = codec_for(type(value)).declared.kind
    return kind in (Kind.VALUE, Kind.CODE) or isinstance(value, bytes | frozenset) or inspect.isroutine(value)


def is_unchanged(old: object, new: object) -> bool:
    """`are_equal` for any two objects. Those that cannot be looked into count as changed."""
    try:
        return are_equal(old, new)
    except Exception:
        return False


def are_equal(live: Any, loaded: Any) -> bool:
    """Whether two objects have the same value, by their codecs or else by what `copy` would take of them."""
    stack = [(live, loaded)]
    seen: dict[tuple[int, int], object] = {}
    while stack:
        ours, theirs = pair = stack.pop()
        if ours is theirs or seen.setdefault((id(ours), id(theirs)), pair) is not pair:
            continue
        codec = codec_for(type(ours))
        if not (isinstance(codec, ArrayCodec) or codec is codec_for(type(theirs))):
            return False
        if (verdict := codec.are_equal(ours, theirs)) is None:
            if type(ours) is not type(theirs):
                return False
            if isinstance(ours, set | frozenset | bytes | bytearray) or type(ours) in PLAIN:
                verdict = ours == theirs or repr(ours) == repr(theirs)
            else:
                parts, others = _parts(ours), _parts(theirs)
                verdict = parts is not None and others is not None and len(parts) == len(others)
                stack += zip(parts or (), others or (), strict=False)
        if not verdict:
            return False
    return True


def are_equal_arrays(live: Any, loaded: Any) -> bool:
    """A piece at a time, since a comparison takes room even for repeated elements."""
    if live.shape != loaded.shape or live.nbytes <= max(_COMPARED_BYTES, live.itemsize):
        return are_equal(live, loaded)
    axis = live.shape.index(longest := max(live.shape))
    halves = ((slice(None),) * axis + (half,) for half in (slice(longest // 2), slice(longest // 2, None)))
    return all(are_equal_arrays(live[half], loaded[half]) for half in halves)


def _parts(value: Any) -> list[Any] | None:
    """None for what is equal only to itself."""
    if type(value) is dict:
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if type(value) in (list, tuple):
        return list(value)
    if inspect.isfunction(value):
        function = inspect.unwrap(value)
        return [function.__code__.co_code, function.__qualname__, inspect.getclosurevars(function).nonlocals]
    if isinstance(value, type | types.ModuleType):
        return None
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:  # A lock or a file, which has no state to compare.
        return []
    if isinstance(recipe, str):
        return [recipe]
    return [list(each) if isinstance(each, Iterator) else each for each in recipe]
