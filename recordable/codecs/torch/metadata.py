"""What every kind of tensor has besides its elements: its class, its flags, and a subclass's own state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from recordable.codecs.python.entries import match_subclass_attributes
from recordable.codecs.python.state import attributes_of, set_attributes
from recordable.codecs.torch import private
from recordable.codecs.torch.memory import PLAIN_TYPES, is_ordinary
from recordable.codecs.torch.values import constant_name
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Matcher
from recordable.engine.plan import Update
from recordable.format.records import Tagged
from recordable.logs import warn
from recordable.paths import TreePath

NAMES: dict[torch.dtype, str] = {
    each: constant_name(each) for each in vars(torch).values() if type(each) is torch.dtype
}


def describe(tensor: torch.Tensor, node: Fields, encoder: Encoder) -> None:
    node["dtype"] = NAMES[tensor.dtype]
    if type(tensor) is nn.Parameter:
        node["parameter"] = True
    elif type(tensor) is not torch.Tensor and not nn.parameter.is_lazy(tensor):
        node["class"] = encoder.name(type(tensor))
    if tensor.requires_grad:
        node["requires_grad"] = True
        if private.has_gradient_hooks(tensor):
            warn("Hooks on tensors are not stored: after `load`, register them again. `restore` keeps them.")
    if not tensor.is_cpu:
        node["device"] = str(tensor.device)


def encode_attributes(tensor: torch.Tensor, node: Fields, encoder: Encoder) -> None:
    """`attributes` is its `__dict__` as it is. `state` is for a class that has slots, or says what its state is."""
    if type(tensor) not in PLAIN_TYPES and defines_state(type(tensor)):
        if isinstance(tensor, nn.Parameter):
            node["parameter"] = True
        if (state := state_of(tensor)) is not None:
            node["state"] = encoder.encode_here(state)
    elif attributes := vars(tensor):
        node["attributes"] = encoder.encode_fields(attributes)


def apply_metadata(tensor: torch.Tensor, node: Tagged, decoder: Decoder) -> torch.Tensor:
    """Make a plain tensor what `describe` and `encode_attributes` saw."""
    fields = node.fields
    requires_grad = fields.get("requires_grad", False)
    if "class" in fields:
        cls = decoder.importer.resolve_class(fields["class"], torch.Tensor)
        if private.has_own_dispatch(cls):
            raise TypeError("it no longer keeps its elements in its own storage")
        tensor = private.as_subclass(cls, tensor, requires_grad)
    elif "parameter" in fields:
        tensor = nn.Parameter(tensor, requires_grad)
    elif requires_grad:
        tensor.requires_grad_()
    if "attributes" in fields:
        set_attributes(decoder.remember(node, tensor), decoder.decode_fields(fields["attributes"]))
    elif "state" in fields:
        _set_state(decoder.remember(node, tensor), decoder.decode(fields["state"]))
    if "class" in fields and "parameter" in fields:
        private.mark_as_parameter(tensor)
    return tensor


def apply_flags(tensor: torch.Tensor, node: Tagged) -> torch.Tensor:
    """The same for a tensor that its class has built."""
    if tensor.requires_grad != ("requires_grad" in node) and tensor.is_leaf:
        tensor.requires_grad_("requires_grad" in node)
    if "parameter" in node:
        if type(tensor) is torch.Tensor:
            return nn.Parameter(tensor, tensor.requires_grad)
        private.mark_as_parameter(tensor)
    return tensor


def match_attributes(live: torch.Tensor, node: Tagged, path: TreePath, matcher: Matcher) -> None:
    """A subclass's attributes are part of its value. A plain tensor's are kept, like those of a module."""
    if "class" not in node:
        if type(live) not in PLAIN_TYPES and is_ordinary(live):
            for name in without_flags(attributes_of(live)):
                matcher.different((*path, name))
    elif not matcher.means(node["class"], type(live)):
        matcher.different(path)
    elif "state" in node and _sets_its_state(type(live)):
        state = matcher.match(state_of(live), node["state"], path, always=True)
        matcher.add(Update(path, live, _set_state, (state,)))
    elif "state" in node:
        match_subclass_attributes(live, state_of(live) or {}, matcher.entries(node["state"]), path, matcher)
    else:
        current, saved = without_flags(attributes_of(live)), without_flags(node.get("attributes", {}))
        match_subclass_attributes(live, current, saved, path, matcher)


def defines_state(cls: Any) -> bool:
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return has_slots or cls.__getstate__ is not torch.Tensor.__getstate__ or _sets_its_state(cls)


def state_of(tensor: Any) -> Any:
    state = tensor.__getstate__()
    if _sets_its_state(type(tensor)):
        return state
    return without_flags({**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}) or None


def without_flags(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not private.TENSOR_FLAGS.fullmatch(name)}


def _sets_its_state(cls: Any) -> bool:
    """`Tensor.__setstate__` is only for the pickles of very old releases."""
    return cls.__setstate__ is not torch.Tensor.__setstate__


def _set_state(tensor: Any, state: Any) -> None:
    if _sets_its_state(type(tensor)):
        tensor.__setstate__(state)
    else:
        set_attributes(tensor, state)
