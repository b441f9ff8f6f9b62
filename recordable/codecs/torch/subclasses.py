"""Tensor subclasses that keep their elements in other tensors: by `__tensor_flatten__`, or by `register`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from recordable.codecs.python.entries import match_unsaved
from recordable.codecs.python.registered import REGISTERED_AS, RegisteredCodec
from recordable.codecs.python.state import attributes_of, set_attributes
from recordable.codecs.torch.adapter import TensorAdapter, add_adapter
from recordable.codecs.torch.memory import copy_elements, is_ordinary
from recordable.codecs.torch.metadata import NAMES, apply_flags, describe, without_flags
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Decoder, Encoder, Folder, Matcher, Unstorable
from recordable.engine.live import are_equal
from recordable.engine.plan import Build, Entries, Replace, Update, Value
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath


class WrapperAdapter(TensorAdapter):
    """Such as torchao's quantized weights, and the state of its low-bit optimizers."""

    tag = "torch.wrapper"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return hasattr(type(tensor), "__tensor_unflatten__") and not tensor.is_nested

    def flatten(self, tensor: Any, node: Fields) -> dict[str, Any]:
        names, context = tensor.__tensor_flatten__()
        node.update(shape=list(tensor.shape), stride=list(tensor.stride()), context=context)
        return {name: getattr(tensor, name) for name in names}

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        describe(obj, node, encoder)
        if isinstance(obj, nn.Parameter):
            node["parameter"] = True
        parts = self.flatten(obj, node)
        twin = _unflatten(type(obj), parts, node["context"], obj.shape, obj.stride())
        if (twin.dtype, twin.shape) != (obj.dtype, obj.shape):
            raise Unstorable(
                f"{type(obj).__name__}.__tensor_unflatten__ gives another dtype or shape", is_essential=True
            )
        try:
            with encoder.scope(allows_gaps=False, splits_records=False), encoder.ingredients_of(obj):
                node["parts"] = encoder.encode_fields(parts)
                node["context"] = encoder.encode_here(node["context"])
        except Unstorable as failure:
            failure.is_essential = True
            raise
        rebuilt = attributes_of(twin)
        others = {
            name: value
            for name, value in without_flags(attributes_of(obj)).items()
            if name not in parts and not (name in rebuilt and are_equal(value, rebuilt[name]))
        }
        if others:  # What has been set on it since, and the protocol knows nothing of.
            node["attributes"] = encoder.encode_fields(others)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], torch.Tensor)
        parts, context = decoder.decode_fields(node["parts"]), decoder.decode(node["context"])
        tensor = _unflatten(cls, parts, context, node["shape"], node["stride"])
        tensor = decoder.remember(node, apply_flags(tensor, node))
        set_attributes(tensor, decoder.decode_fields(node.get("attributes", {})))
        return tensor

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """Its inner tensors are filled in place, so that a quantized model is never in memory twice."""
        if not (has_tag(node, self.tag) and matcher.means(node["class"], type(live))):
            return super().match(live, node, path, matcher)
        matcher.pair(live, node, path)
        matcher.supply(attributes_of(live), deeply=True)
        parts = self.flatten(live, facts := dict[str, Any]())
        matcher.supply(facts["context"], deeply=True)
        if problem := self.misfit(live, node):
            return matcher.mismatch(live, path, problem)
        if (node["dtype"], node["parts"].keys()) != (NAMES[live.dtype], parts.keys()):
            stored = f"{node['dtype']} with {', '.join(node['parts'])}"
            problem = f"stored as {stored}, but the target is {NAMES[live.dtype]} with {', '.join(parts)}"
            return matcher.mismatch(live, path, problem)
        inner = {
            name: matcher.match(parts[name], each, (*path, name), always=True)
            for name, each in node["parts"].items()
        }
        others = {name: Replace(each, (*path, name)) for name, each in node.get("attributes", {}).items()}
        unknown = without_flags(attributes_of(live)).keys() - others.keys() - _rebuilt(live).keys()
        match_unsaved(live, sorted(unknown), path, matcher)
        arguments = Entries(inner), Build(node["context"]), Entries(others)
        return matcher.add(Update(path, live, _refresh, arguments))

    def live_part(self, live: Any, name: str) -> Any:
        parts = self.flatten(live, facts := dict[str, Any]())
        fields = {"parts": parts, "context": facts["context"], "attributes": attributes_of(live)}
        return fields.get(name, ABSENT)


class RegisteredTensorCodec(RegisteredCodec, TensorAdapter):
    """The user's functions know nothing of parameters, nor of the references that an optimizer holds to one."""

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        flags = {"parameter": isinstance(obj, nn.Parameter), "requires_grad": obj.requires_grad}
        node.update({"dtype": NAMES[obj.dtype]} | {name: True for name, holds in flags.items() if holds})
        super().encode_structure(obj, node, encoder)

    def build(self, data: Any, node: Tagged) -> Any:
        built = super().build(data, node)
        return apply_flags(built, node) if "dtype" in node and isinstance(built, torch.Tensor) else built

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """One that is like the stored one stays, and takes over its content. Any other is replaced if it can be."""
        matcher.supply(attributes_of(live), deeply=True)
        if (
            has_tag(node, self.tag)
            and matcher.first_source(id(live), node) is node
            and _is_alike(live, loaded := matcher.preview(node))
        ):
            surplus = without_flags(attributes_of(live)).keys() - attributes_of(loaded).keys()
            if matcher.in_place or not surplus:
                matcher.pair(live, node, path)
                match_unsaved(live, sorted(surplus), path, matcher)
                return matcher.add(Update(path, live, self.refill, (Build(node.with_fields()),)))
        if matcher.in_place:
            return TensorAdapter.match(self, live, node, path, matcher)
        return matcher.replace(live, node, path)

    def refill(self, live: Any, loaded: Any) -> None:
        if is_ordinary(live):
            copy_elements(loaded, live)
        _take_attributes(live, loaded)
        if not self.are_equal(live, loaded):  # Some of its content is in no attribute.
            TensorAdapter.copy_into(self, live, loaded)

    def copy_into(self, live: Any, loaded: Any) -> None:
        if type(loaded) is type(live) and loaded.dtype == live.dtype:
            self.refill(live, loaded)
        else:
            TensorAdapter.copy_into(self, live, loaded)


def _is_alike(live: torch.Tensor, loaded: Any) -> bool:
    if type(loaded) is not type(live) or (is_ordinary(live) and 0 in live.stride()):
        return False
    return bool((loaded.shape, loaded.dtype, loaded.is_meta) == (live.shape, live.dtype, live.is_meta))


def _unflatten(
    cls: Any, parts: dict[str, Any], context: Any, shape: Sequence[int], stride: Sequence[int]
) -> Any:
    return cls.__tensor_unflatten__(dict(parts), context, torch.Size(shape), tuple(stride))


def _rebuilt(wrapper: Any) -> dict[str, Any]:
    """Return the attributes that its class gives one, as opposed to those that were set on it later."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    return attributes_of(_unflatten(type(wrapper), parts, context, wrapper.shape, wrapper.stride()))


def _refresh(live: Any, parts: dict[str, Any], context: Any, others: dict[str, Any]) -> None:
    """Give a wrapper whose inner tensors are filled the stored context, and what its class derives from both."""
    _take_attributes(live, _unflatten(type(live), parts, context, live.shape, live.stride()))
    set_attributes(live, others)


def _take_attributes(live: Any, loaded: Any) -> None:
    """A subclass's own `copy_` may leave out a scale or a table, so between two of one class it is not asked.

    Nothing is copied into the live inner tensors, which may be shared or expanded. They only say where to go.
    """
    current, attributes = attributes_of(live), without_flags(attributes_of(loaded))
    for name, value in attributes.items():
        if isinstance(value, torch.Tensor):
            old = current.get(name)
            device = old.device if isinstance(old, torch.Tensor) else live.device
            if value.device != device:  # The `to` of an inner wrapper may make a new one in any case.
                attributes[name] = value.to(device)
    set_attributes(live, attributes)


add_adapter(WrapperAdapter())
REGISTERED_AS[torch.Tensor] = RegisteredTensorCodec
