"""Match a module by the names in its `state_dict`."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from recordable.codecs.python.state import attributes_of
from recordable.codecs.python.stateful import compare_state
from recordable.codecs.torch import private
from recordable.codecs.torch.adapter import is_wrapper_like, meta_misfit
from recordable.codecs.torch.memory import is_ordinary
from recordable.codecs.torch.metadata import match_attributes
from recordable.codecs.torch.saved_weights import SavedWeights, is_derived, saved_weights
from recordable.codecs.torch.values import constant_name
from recordable.codecs.torch.wrappers import Weights, longest_prefix, refuse_older_fsdp, unwrap
from recordable.engine.codec import MISSING, UNEXPECTED, Matcher
from recordable.engine.plan import AsStored, Entries, Keep, LoadState, Replace, Turn, Update, Value
from recordable.engine.registry import codec_for
from recordable.format.records import Node, Tagged, follow, has_field, has_tag, is_tensor
from recordable.format.tags import Kind
from recordable.paths import TreePath

_INFERRED_SIZES = ("in_features", "in_channels", "num_features")
"""What a lazy module leaves at 0 until it creates its weights, which a restore does in its stead."""


def match_module(live: nn.Module, node: Node, path: TreePath, matcher: Matcher) -> Value:
    refuse_older_fsdp(live)
    module = unwrap(live)
    saved = saved_weights(node, matcher)
    if saved is None:
        return matcher.wrong_kind(live, node, path)
    _pair_submodules(module, node, path, matcher)
    _WeightMatch(module, saved, path, matcher).run()
    return Keep(live)


class _WeightMatch:
    """Plain weights are filled in place. A module that loads in its own way gets `load_state_dict`."""

    def __init__(self, module: nn.Module, saved: SavedWeights, path: TreePath, matcher: Matcher) -> None:
        self._module, self._saved, self._path, self._matcher = module, saved, path, matcher
        self._weights = weights = Weights(module)
        overrides = type(module).load_state_dict is not nn.Module.load_state_dict
        custom = [prefix for prefix, each in weights.modules.items() if private.loads_in_its_own_way(each)]
        self._custom = ("",) if overrides else tuple(custom)
        self._handed: dict[str, Node] = {}
        """What `load_state_dict` gets as new values."""
        self._withheld: set[str] = set()

    def run(self) -> None:
        matcher, weights = self._matcher, self._weights
        names = [name for name in {**weights.values, **self._saved.nodes} if matcher.selects(self._at(name))]
        self._settle([doubt for name in names for doubt in self._match(name)])
        if self._handed or self._withheld:
            values = Entries({name: AsStored(node) for name, node in self._handed.items()})
            arguments = weights, values, self._withheld, self._saved.versions
            matcher.add(LoadState(self._path, self._module, _load_values, arguments))
        for prefix, name, loaded in self._saved.attributes:
            if prefix in weights.modules and matcher.selects(place := self._at(prefix + name)):
                matcher.expect(weights.modules[prefix], loaded, place)

    def _at(self, name: str) -> TreePath:
        return (*self._path, *name.split("."))

    def _is_custom(self, name: str) -> bool:
        return name.startswith(self._custom) or private.is_extra_state(name)

    def _match(self, name: str) -> Iterator[tuple[str, str]]:
        """Match one entry, and yield what seems wrong with it."""
        matcher, is_custom, place = self._matcher, self._is_custom(name), self._at(name)
        if name not in self._saved.nodes:
            self._withheld.add(name)
            yield name, MISSING
            return
        node, live = follow(self._saved.nodes[name]), self._weights.values.get(name)
        was_parameter, was_trained = has_field(node, "parameter"), has_field(node, "requires_grad")
        if was_parameter and isinstance(live, nn.Parameter) and live.requires_grad != was_trained:
            matcher.different((*place, "requires_grad"))
        if name not in self._weights.values:
            if is_tensor(node) and self._add_new_buffer(name, node):
                return
            if is_custom:
                self._handed[name] = node
            yield name, UNEXPECTED
        elif self._weights.owns(name) and not is_custom:
            matcher.match(live, node, place, in_place=True)
        else:
            self._handed[name] = node
            if self._weights.owns(name):
                yield from ((name, problem) for problem in self._match_handed(live, node, place))
            if not (isinstance(live, torch.Tensor) and nn.parameter.is_lazy(live)):
                problems = compare_state(live, node, place, matcher)
                yield from ((name, problem) for at, problem in problems if at is place)

    def _match_handed(self, live: Any, node: Node, path: TreePath) -> Iterator[str]:
        """See to what `load_state_dict` would pass over in silence, such as a scale that `copy_` forgets."""
        matcher = self._matcher
        if is_wrapper_like(live, node, matcher):
            matcher.match(live, node, path, in_place=True)
            return
        matcher.pair(live, node, path)
        if is_wrapper := private.has_own_dispatch(type(live)) and not codec_for(type(live)).is_sharded:
            matcher.supply(attributes_of(live), deeply=True)
        is_other_class = has_field(node, "class") and not matcher.means(node["class"], type(live))
        if not (is_tensor(node) or has_tag(node, "registered")):
            matcher.wrong_kind(live, node, path)
        elif is_wrapper or is_other_class or node.tag in ("registered", "torch.wrapper"):
            matcher.different(path)
            yield f"stored as {node.class_name or 'a plain tensor'}, but the target has {type(live).__name__}"
        elif problem := meta_misfit(live, node):
            matcher.mismatch(live, path, problem)
        else:
            if node["dtype"] != constant_name(live.dtype):
                matcher.different(path)
            if node.array and is_ordinary(live):
                match_attributes(live, node, path, matcher)

    def _add_new_buffer(self, name: str, node: Tagged) -> bool:
        """In torch's own layers a buffer that is None is switched off, rather than not created yet."""
        prefix = longest_prefix(name, self._weights.modules)
        owner, short = self._weights.modules[prefix], name[len(prefix) :]
        is_torchs_own = type(owner).__module__.startswith("torch.")
        if is_torchs_own or private.buffers(owner).get(short, False) is not None:
            return False
        devices = (each.device for each in self._weights.values.values() if isinstance(each, torch.Tensor))
        arguments = short, Replace(node, self._at(name)), next(devices, None)
        # Not first, since `load_state_dict` is given the names that the module had when it was matched.
        self._matcher.add(Update(self._at(name), owner, _set_buffer, arguments, Turn.SECOND))
        return True

    def _settle(self, doubts: list[tuple[str, str]]) -> None:
        """A module with its own loading may rename or resize, so a copy of it is asked."""
        is_settled = any(self._is_custom(name) for name, _ in doubts) and self._rehearse(doubts)
        for name, problem in doubts:
            if is_settled and self._is_custom(name):
                continue
            self._withheld.discard(name)
            if problem == MISSING:
                self._matcher.missing(self._at(name))
            elif problem == UNEXPECTED:
                self._handed.pop(name, None)
                self._matcher.unexpected(self._at(name))
            else:
                self._matcher.mismatch(self._module, self._at(name), problem)

    def _rehearse(self, doubts: list[tuple[str, str]]) -> bool:
        self._withheld &= {name for name, _ in doubts if self._is_custom(name)}
        values = dict(zip(self._handed, self._matcher.load(*self._handed.values()), strict=True))
        try:
            state = _state_dict(self._weights, values, self._withheld, self._saved.versions)
            stand_in, state = copy.deepcopy((self._module, state))
            stand_in.load_state_dict(state)
        except Exception:
            return False
        return True


def _state_dict(
    weights: Weights, values: dict[str, Any], withheld: set[str], versions: dict[str, Any]
) -> OrderedDict[str, Any]:
    """Return the live entries, which loading leaves as they are, overlaid with the new values."""
    kept = {name: value for name, value in weights.values.items() if name not in withheld}
    # A submodule that gets nothing new is handed its own entries, which have its own version.
    renewed = {prefix for name in values for prefix in _prefixes(name)}
    own = {prefix: each for prefix, each in weights.versions.items() if prefix not in renewed}
    stored = {prefix: each for prefix, each in versions.items() if prefix in renewed}
    return weights.as_state_dict(kept | values, own | stored)


def _load_values(module: nn.Module, *arguments: Any) -> None:
    module.load_state_dict(_state_dict(*arguments))


def _set_buffer(module: nn.Module, name: str, tensor: torch.Tensor, device: torch.device | None) -> None:
    setattr(module, name, tensor.to(device or tensor.device))


def _set_derived(module: nn.Module, name: str, stored: torch.Tensor) -> None:
    setattr(module, name, stored.detach().to(getattr(module, name)))


def _has_shape_of(live: object, node: Node) -> bool:
    return isinstance(live, torch.Tensor) and is_tensor(node) and node.get("shape") == list(live.shape)


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]


def _is_of_class(module: nn.Module, name: str, matcher: Matcher) -> bool:
    """A lazy module counts as what it will become, too."""
    classes = private.class_before_sharding(type(module)), getattr(type(module), "cls_to_become", None)
    return any(cls and matcher.means(name, cls) for cls in classes)


def _pair_submodules(module: nn.Module, node: Node, path: TreePath, matcher: Matcher) -> None:
    """Their plain attributes keep their live values, but for those that follow from the weights."""
    if not isinstance(node, Tagged) or node.kind is Kind.CONTAINER:
        return
    is_done = matcher.counterpart(node) is not None
    matcher.pair(module, node, path)
    if is_done:
        return
    matcher.supply(module, deeply=node.kind is Kind.CUSTOM_SAVE)
    if "class" in node and "parametrized" not in node and not _is_of_class(module, node["class"], matcher):
        matcher.different(path)
    is_lazy, live = isinstance(module, nn.modules.lazy.LazyModuleMixin), vars(module)
    for name, child in (node.get("buffers", {}) | node.get("attributes", {})).items():
        if not matcher.selects(place := (*path, name)):  # Asked of each, so that a selector may name any.
            continue
        if is_lazy and name in _INFERRED_SIZES and live.get(name) == 0 and type(child) is int:
            matcher.add(Update(place, module, setattr, (name, Replace(child, place))))
        elif is_derived(module, name) and _has_shape_of(live.get(name), child := follow(child)):
            matcher.add(Update(place, module, _set_derived, (name, Replace(child, place))))
    for name, child in node.get("modules", {}).items():
        if private.children(module).get(name) is not None and matcher.selects((*path, name)):
            _pair_submodules(unwrap(private.children(module)[name]), follow(child), (*path, name), matcher)
