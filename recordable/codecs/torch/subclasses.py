"""Tensor subclasses that keep their elements in other tensors: by `__tensor_flatten__`, or by `register`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from recordable.codecs.python.registered import REGISTERED_AS, RegisteredCodec
from recordable.codecs.python.state import attributes_of, set_attributes
from recordable.codecs.torch import private
from recordable.codecs.torch.adapter import TensorAdapter, add_adapter
from recordable.codecs.torch.memory import copy_elements, is_ordinary, unseen_by_autograd
from recordable.codecs.torch.metadata import NAMES, apply_flags, describe, without_flags
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Decoder, Encoder, Folder, Matcher, Unstorable
from recordable.engine.live import are_equal
from recordable.engine.plan import Build, Entries, Replace, Update, Value
from recordable.format.records import Node, Tagged, has_tag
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
        arguments = Entries(inner), Build(node["context"]), Entries(others)
        return matcher.add(Update(path, live, _refresh, arguments))

    def copy_into(self, live: Any, loaded: Any) -> None:
        _take_over(live, loaded)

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
        return TensorAdapter.match(self, live, node, path, matcher)

    def copy_into(self, live: Any, loaded: Any) -> None:
        _take_over(live, loaded)


def _unflatten(
    cls: Any, parts: dict[str, Any], context: Any, shape: Sequence[int], stride: Sequence[int]
) -> Any:
    return cls.__tensor_unflatten__(dict(parts), context, torch.Size(shape), tuple(stride))


def _refresh(live: Any, parts: dict[str, Any], context: Any, others: dict[str, Any]) -> None:
    """Give a wrapper whose inner tensors are filled the stored context, and what its class derives from both."""
    _take_over(live, _unflatten(type(live), parts, context, live.shape, live.stride()))
    set_attributes(live, others)


def _take_over(live: Any, loaded: Any) -> None:
    """A subclass's own `copy_` may leave out a scale or a table, so between two of one class it is not asked."""
    if is_ordinary(live):
        copy_elements(loaded, live)
    elif (
        type(loaded) is not type(live)
        or not private.has_own_dispatch(type(live))
        or loaded.dtype != live.dtype
    ):
        with unseen_by_autograd(live):
            live.copy_(loaded)
        return
    current = attributes_of(live)
    for name, value in without_flags(attributes_of(loaded)).items():
        old = current.get(name)
        if not isinstance(value, torch.Tensor):
            set_attributes(live, {name: value})
        elif not (isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype)):
            set_attributes(live, {name: value.to(live.device)})
        elif old is not value:
            _take_over(old, value)


add_adapter(WrapperAdapter())
REGISTERED_AS[torch.Tensor] = RegisteredTensorCodec
