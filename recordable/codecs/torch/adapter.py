"""`TensorAdapter`: how any kind of tensor is taken apart, put together, and copied into.

A new kind of tensor is one subclass, given to `add_adapter`, with a tag that ends in `_tensor`.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn

from recordable.codecs.python.entries import match_other_kind
from recordable.codecs.python.state import attributes_of
from recordable.codecs.torch import private
from recordable.codecs.torch.devices import device_for_tensor
from recordable.codecs.torch.memory import PLAIN_TYPES, unseen_by_autograd
from recordable.codecs.torch.metadata import (
    NAMES,
    apply_metadata,
    describe,
    encode_attributes,
    match_attributes,
    state_of,
)
from recordable.codecs.torch.optimizer_counts import place_counts
from recordable.codecs.torch.values import constant, constant_name
from recordable.engine.builder import Fields
from recordable.engine.codec import TIED_BUT_DIFFERENT, ArrayCodec, Decoder, Encoder, Matcher
from recordable.engine.live import are_equal
from recordable.engine.plan import CopyInto, Keep, Value
from recordable.engine.registry import add_variant
from recordable.errors import raise_if_out_of_memory
from recordable.format.nodes import has_tag, is_tensor, view_of
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath

TENSOR = "torch.tensor"

_TO_EMPTY = "the target is on the meta device: call `to_empty` first"


class TensorAdapter(ArrayCodec):
    checks_ties = True

    # What a kind of tensor defines.

    def accepts(self, tensor: torch.Tensor) -> bool:
        raise NotImplementedError

    def flatten(self, tensor: Any, node: Fields) -> dict[str, Any]:
        """Return the ordinary tensors and values that it consists of. Plain facts go straight into the node."""
        raise NotImplementedError

    def unflatten(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        raise NotImplementedError

    def copy_into(self, live: Any, loaded: Any) -> None:
        with unseen_by_autograd(live):
            live.copy_(loaded)

    def shape_of(self, tensor: Any) -> list[Any]:
        return list(tensor.shape)

    def misfit(self, live: torch.Tensor, node: Tagged) -> str | None:
        """Return why the stored tensor cannot be copied into the live one, if it cannot."""
        if node.tag == "torch.lazy":
            return "stored before it was initialised, but the target has been"
        if (shape := self.shape_of(live)) != node["shape"]:
            return f"stored with shape {node['shape']}, but the target has {shape}"
        if (layout := node.get("layout", "strided")) != constant_name(live.layout):
            return f"stored as {layout}, but the target is {constant_name(live.layout)}"
        if node["dtype"] != NAMES[live.dtype] and not _can_cast(constant(node["dtype"]), live.dtype):
            return f"stored as {constant(node['dtype'])}, but the target has {live.dtype}"
        return meta_misfit(live, node)

    # The same for every kind.

    def encode(self, obj: torch.Tensor, node: Fields, encoder: Encoder) -> None:
        describe(obj, node, encoder)
        encode_attributes(obj, node, encoder)
        node["parts"] = encoder.encode_fields(self.flatten(obj, node))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        tensor = self.unflatten(decoder.decode_fields(node["parts"]), node, self.device(node, decoder))
        return apply_metadata(tensor, node, decoder)

    def device(self, node: Tagged, decoder: Decoder) -> str:
        if "device" not in node and decoder.device is None and not decoder.context.placement:
            return "cpu"
        return device_for_tensor(node, decoder)

    def device_of(self, live: Any) -> str | None:
        return None if live.is_meta else str(live.device)

    def move(self, holders: Sequence[Any], destinations: Sequence[tuple[Any, str]]) -> None:
        for tensor, device in destinations:
            tensor.data = tensor.data.to(device)
        for optimizer in (each for each in holders if isinstance(each, torch.optim.Optimizer)):
            place_counts(optimizer)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not (is_tensor(node) or has_tag(node, "registered")):
            return match_other_kind(live, node, path, matcher)
        matcher.pair(live, node, path)
        is_opaque = private.has_own_dispatch(type(live)) and not live.is_nested
        if is_opaque or node.tag in ("registered", "torch.wrapper"):
            return self._match_by_trial(live, node, path, matcher)
        if problem := self.misfit(live, node):
            return matcher.mismatch(live, path, problem)
        if node["dtype"] != NAMES[live.dtype]:
            matcher.different(path)
        match_attributes(live, node, path, matcher)
        return Keep(live) if node.get("device") == "meta" else self.add_copy(live, node, path, matcher)

    def add_copy(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> Value:
        """Two live tensors over the same memory, as a weight and its `state_dict` entry, take the same values."""
        elements = self.elements_of(live)
        if (other := matcher.first_source(elements or id(live), node)) is node:
            return matcher.add(CopyInto(path, live, node, elements=elements))
        return (
            Keep(live)
            if hold_the_same(other, node, matcher)
            else matcher.mismatch(live, path, TIED_BUT_DIFFERENT)
        )

    def _match_by_trial(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> Value:
        """Only a subclass knows which tensors it converts from and to, so a copy of the live one is asked."""
        matcher.supply(attributes_of(live), deeply=True)
        (loaded,) = matcher.load(node)
        if not isinstance(loaded, torch.Tensor):
            return matcher.wrong_kind(live, node, path)
        if loaded.shape != live.shape:
            problem = f"stored with shape {[*loaded.shape]}, but the target has {[*live.shape]}"
            return matcher.mismatch(live, path, problem)
        if live.is_meta and not loaded.is_meta:
            return matcher.mismatch(live, path, _TO_EMPTY)
        classes = {type(loaded), type(live)}
        is_alike = loaded.dtype == live.dtype and (len(classes) == 1 or classes <= {*PLAIN_TYPES})
        if not is_alike:
            try:
                self.copy_into(copy.deepcopy(live.detach()), loaded)
            except Exception as error:
                raise_if_out_of_memory(error)
                problem = f"stored as {_kind(loaded)}, but the target has {_kind(live)}"
                return matcher.mismatch(live, path, problem)
            matcher.different(path)
        return self.add_copy(live, node, path, matcher)

    def live_part(self, live: Any, name: str) -> Any:
        return state_of(live) if name == "state" else super().live_part(live, name)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        is_of_buffer = name == "persistent" and isinstance(live, nn.Buffer)
        return is_of_buffer or bool(private.TENSOR_FLAGS.fullmatch(str(name)))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        if not (isinstance(loaded, torch.Tensor) and self.accepts(loaded)):
            return False
        ours: Fields = {}
        theirs: Fields = {}
        return are_equal([self.flatten(live, ours), ours], [self.flatten(loaded, theirs), theirs])


def add_adapter(adapter: TensorAdapter) -> None:
    add_variant(TENSOR, adapter, adapter.accepts)


def is_wrapper_like(live: object, node: Node, matcher: Matcher) -> bool:
    """Whether a node is of a live tensor's own class, and that class has told how to take it apart."""
    if not (isinstance(live, torch.Tensor) and has_tag(node, "registered", "torch.wrapper")):
        return False
    return matcher.means(str(node.class_name), type(live)) and node.get("shape") in (None, list(live.shape))


def meta_misfit(live: torch.Tensor, node: Tagged) -> str | None:
    if live.is_meta == (node.get("device") == "meta"):
        return None
    if not live.is_meta:
        return "the stored tensor is on the meta device, and has no values"
    return None if live.layout is torch.strided and not private.has_own_dispatch(type(live)) else _TO_EMPTY


def _kind(tensor: torch.Tensor) -> str:
    return f"a {type(tensor).__name__} of {tensor.dtype}"


def _can_cast(stored: torch.dtype, live: torch.dtype) -> bool:
    """Floating-point values may be rounded, but no number may become another."""
    if any(NAMES[each][0] == "q" for each in (stored, live)) or not torch.can_cast(stored, live):
        return False
    if live.is_floating_point or live.is_complex or stored is torch.bool:
        return True
    needed, available = torch.iinfo(stored), torch.iinfo(live)
    return available.min <= needed.min and needed.max <= available.max


def hold_the_same(one: Tagged, other: Tagged, matcher: Matcher) -> bool:
    """Whether two stored tensors have the same values."""
    is_one = one is other or (view_of(one) is not None and view_of(one) == view_of(other))
    return is_one or are_equal(*matcher.load(one, other))
