"""Find the `state_dict` that a node has for a module, wherever the checkpoint lists it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from recordable.codecs.torch import private
from recordable.codecs.torch.values import constant_name
from recordable.codecs.torch.wrappers import Weights, below
from recordable.engine.codec import Matcher
from recordable.format.nodes import entries, has_kind, walk
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind

BUILT_IN = frozenset(vars(nn.Module()))
"""The attributes that every module has."""


@dataclass(frozen=True)
class SavedWeights:
    nodes: dict[str, Node]
    versions: dict[str, Any]
    attributes: Sequence[tuple[str, str, Any]] = ()
    """Of a module that saved itself: the prefix, name and value of what its `load` set besides the weights."""
    optional: Container[str] = ()
    """The live names that it need not have."""


def saved_weights(node: Node, matcher: Matcher) -> SavedWeights | None:
    if not isinstance(node, Tagged):  # A plain `state_dict`.
        return SavedWeights(matcher.entries(node), {}) if isinstance(node, dict) else None
    if node.kind is Kind.CUSTOM_SAVE:
        return _loaded(node, matcher)
    if "state_dict" in node:
        return _listed(node, "", matcher)
    if node.get("base") == "dict":
        if not all(type(name) is str for name, _ in entries(node)):
            return None
        (versions,) = matcher.load(node.get("attributes", {}).get(private.STATE_DICT_VERSIONS, {}))
        by_prefix = {name and f"{name}.": each for name, each in versions.items()}
        return SavedWeights(matcher.entries(node), by_prefix)
    # A submodule's weights are listed by the outermost module around it.
    for outer in walk(node.record.root):
        if "state_dict" in outer and (prefix := _prefix_of(node, outer, set())):
            return _listed(outer, prefix, matcher)
    return None


def _listed(node: Tagged, prefix: str, matcher: Matcher) -> SavedWeights:
    (versions,) = matcher.load(node.get("versions", {}))
    return SavedWeights(below(matcher.entries(node["state_dict"]), prefix), below(versions, prefix))


def _prefix_of(wanted: Tagged, node: Node, visited: set[int]) -> str | None:
    node = follow(node)
    if node is wanted:
        return ""
    if has_kind(node, Kind.MODULE) and id(node) not in visited:
        visited.add(id(node))
        for name, child in node.get("modules", {}).items():
            if (rest := _prefix_of(wanted, child, visited)) is not None:
                return f"{name}.{rest}"
    return None


def _loaded(node: Tagged, matcher: Matcher) -> SavedWeights | None:
    """Only its own `load` can read a module that saved itself, so load one and take its weights."""
    (loaded,) = matcher.load(node)
    if not isinstance(loaded, nn.Module):
        return None
    weights, nodes = Weights(loaded), dict[str, Node]()
    tied: dict[int, Tagged] = {}
    for name, value in weights.values.items():
        listed = tied.get(id(value)) or node.get("members", {}).get(name)
        nodes[name] = member = listed or Tagged("torch.member", {"of": node}, node.record, is_checked=True)
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            tied[id(value)] = member
            member.fields.update(dtype=constant_name(value.dtype), shape=list(value.shape))
        matcher.stand_in(value, member, is_live=False)
    attributes = [
        (prefix, name, value)
        for prefix, module in weights.modules.items()
        for name, value in (
            private.without_disposables(vars(module)) | private.non_persistent_buffers(module)
        ).items()
        if name not in BUILT_IN and not is_derived(module, name)
    ]
    return SavedWeights(nodes, weights.versions, attributes)


def is_derived(module: nn.Module, name: str) -> bool:
    """Whether pruning, `spectral_norm` or `weight_norm` computes this attribute from a parameter at each call."""
    return any(name + suffix in private.parameters(module) for suffix in ("_orig", "_v"))
