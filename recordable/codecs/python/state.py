"""An instance's own state, as `__getstate__` and `__setstate__` define it."""

from __future__ import annotations

import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Unstorable
from recordable.errors import raise_if_out_of_memory
from recordable.format.records import Tagged
from recordable.format.strict_json import is_plain_key


def get_state(obj: object) -> Any:
    """Slots are merged into the attributes, unless the class has a `__setstate__` to read them."""
    try:
        state = type(obj).__getstate__(obj)
    except (TypeError, NotImplementedError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise Unstorable(f"{type(obj).__name__} refuses to give its state ({error})") from error
    return merged_slots(obj, state)


def merged_slots(obj: object, state: Any) -> Any:
    if type(state) is tuple and len(state) == 2 and not hasattr(type(obj), "__setstate__"):
        state = {**(state[0] or {}), **(state[1] or {})}
    if type(state) is dict and "__orig_class__" in state:  # `typing` leaves this note on a `Box[int]()`.
        return {name: value for name, value in state.items() if name != "__orig_class__"}
    return state


def is_attributes(state: object) -> bool:
    return type(state) is dict and all(map(is_plain_key, state))


def encode_state(state: Any, node: Fields, encoder: Encoder) -> None:
    if is_attributes(state):
        node["attributes"] = encoder.encode_fields(state)
    elif state is not None:
        node["state"] = encoder.encode_here(state)


def decode_state(obj: object, node: Tagged, decoder: Decoder) -> None:
    if "attributes" in (fields := node.fields):
        set_state(obj, decoder.decode_fields(fields["attributes"]))
    elif "state" in fields:
        set_state(obj, decoder.decode(fields["state"]))


def native_base(cls: type) -> Any:
    """Return the nearest class that is written in C, whose `__new__` makes the instances."""
    return next(
        base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def blank(cls: Any, arguments: Sequence[Any] = ()) -> Any:
    """Return an instance with no state. A `__new__` that wants other arguments is skipped, as `__init__` is."""
    if arguments and not inspect.isfunction(cls.__getnewargs__):  # They are the value of an `int` or a `str`.
        return native_base(cls).__new__(cls, *arguments)
    try:
        return cls.__new__(cls, *arguments)
    except TypeError:
        return native_base(cls).__new__(cls, *arguments)


def _is_slot(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), types.MemberDescriptorType)


def can_hold(obj: object, name: str) -> bool:
    """Whether `set_state` has a place for an attribute."""
    return hasattr(obj, "__dict__") or hasattr(type(obj), "__setstate__") or _is_slot(type(obj), name)


def set_state(obj: object, state: Any) -> None:
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)  # type: ignore[attr-defined]
    else:
        set_attributes(obj, state)


def attributes_of(obj: object) -> dict[str, Any]:
    """Return what is in an object's `__dict__` and its slots, whatever `__getstate__` it has."""
    state: Any = object.__getstate__(obj)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state or {})


def set_attributes(obj: object, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if _is_slot(type(obj), name):
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value
