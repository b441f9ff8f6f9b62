"""Match a module by the names in its `state_dict`."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from recordable.codecs.python.state import attributes_of
from recordable.codecs.python.stateful import compare_state
from recordable.codecs.torch import private
from recordable.codecs.torch.adapter import hold_the_same, is_wrapper_like, meta_misfit
from recordable.codecs.torch.memory import is_ordinary, start_together
from recordable.codecs.torch.metadata import match_attributes
from recordable.codecs.torch.module_attributes import is_on_meta, match_structure
from recordable.codecs.torch.saved_weights import SavedWeights, saved_weights
from recordable.codecs.torch.translation import tie_key, translated
from recordable.codecs.torch.values import constant_name
from recordable.codecs.torch.wrappers import Weights, longest_prefix, prefixes_of, refuse_older_fsdp, unwrap
from recordable.engine.codec import MISSING, UNEXPECTED, Matcher
from recordable.engine.plan import (
    AsStored,
    Build,
    Entries,
    Keep,
    LoadState,
    Replace,
    TakeOver,
    Turn,
    Update,
    Value,
)
from recordable.engine.registry import codec_for
from recordable.errors import raise_if_out_of_memory
from recordable.format.nodes import has_field, has_kind, has_tag, is_tensor
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.paths import TreePath


def match_module(live: nn.Module, node: Node, path: TreePath, matcher: Matcher) -> Value:
    refuse_older_fsdp(live)
    module = unwrap(live)
    saved = saved_weights(node, matcher)
    if saved is None:
        return matcher.wrong_kind(live, node, path)
    weights = Weights(module)
    saved = translated(saved, node, weights, path, matcher)
    match_structure(module, weights, _inside_stored_wrapper(node, matcher), path, matcher)
    _WeightMatch(module, weights, saved, path, matcher).run()
    return Keep(live)


def _inside_stored_wrapper(node: Node, matcher: Matcher) -> Node:
    """Release 1.0 stored Fabric's wrapper too."""
    if has_field(node, "modules") and node.class_name in private.FABRIC_WRAPPERS:
        matcher.redirect(node, node := follow(node["modules"][private.FABRIC_CHILD]))
    return node


class _WeightMatch:
    """Plain weights are filled in place. A module that loads in its own way gets `load_state_dict`."""

    def __init__(
        self, module: nn.Module, weights: Weights, saved: SavedWeights, path: TreePath, matcher: Matcher
    ) -> None:
        self._module, self._weights, self._saved = module, weights, saved
        self._path, self._matcher = path, matcher
        self._custom = _custom_prefixes(module, weights, saved)
        self._handed: dict[str, Node] = {}
        """What `load_state_dict` gets as new values."""
        self._withheld: set[str] = set()

    def run(self) -> None:
        matcher, weights = self._matcher, self._weights
        names = list(filter(self._is_selected, {**weights.values, **self._saved.nodes}))
        self._settle([doubt for name in names for doubt in self._match(name)])
        if self._handed or self._withheld:
            values = Entries({name: _handed_value(name, node) for name, node in self._handed.items()})
            arguments = weights, values, self._withheld, self._saved.versions
            matcher.add(LoadState(self._path, self._module, _load_values, arguments))
        if any(map(is_on_meta, weights.values.values())):
            self._finish_materializing()
        for prefix, name, loaded in self._saved.attributes:
            if prefix in weights.modules and matcher.selects(place := self._at(prefix + name)):
                matcher.expect(weights.modules[prefix], loaded, place)

    def _at(self, name: str) -> TreePath:
        return (*self._path, *name.split("."))

    def _is_selected(self, name: str) -> bool:
        """An optimizer still knows a weight that is left out by its name."""
        if self._matcher.selects(place := self._at(name)):
            return True
        self._matcher.leave_alone(live := self._weights.values.get(name))
        if isinstance(live, nn.Parameter) and is_tensor(node := follow(self._saved.nodes.get(name))):
            self._matcher.refer(live, node, place)
        return False

    def _is_custom(self, name: str) -> bool:
        return name.startswith(self._custom) or private.is_extra_state(name)

    def _match(self, name: str) -> Iterator[tuple[str, str]]:
        """Match one entry, and yield what seems wrong with it."""
        matcher, is_custom, place = self._matcher, self._is_custom(name), self._at(name)
        if name not in self._saved.nodes:
            if name not in self._saved.optional:
                self._withheld.add(name)
                yield name, MISSING
            return
        node, live = follow(self._saved.nodes[name]), self._weights.values.get(name)
        if isinstance(live, nn.Parameter) and is_tensor(node) and self._match_parameter(name, live, node):
            return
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

    def _match_parameter(self, name: str, live: nn.Parameter, node: Tagged) -> bool:
        """Match `requires_grad` and weight tying. Return whether the weight that it was tied to replaces it."""
        matcher, place = self._matcher, self._at(name)
        matcher.weights_by_name.setdefault(id(self._module), {})[name] = node
        if "parameter" in node and live.requires_grad != (was_trained := "requires_grad" in node):
            if matcher.scope.attributes and (live.is_floating_point() or live.is_complex()):
                matcher.add(Update(place, live, torch.Tensor.requires_grad_, (was_trained,)))
            else:
                matcher.different((*place, "requires_grad"))
        if (first := matcher.first_target(node, live)) is live:
            return False
        if live.is_meta and self._weights.owns(name) and not self._is_custom(name):
            prefix = longest_prefix(name, self._weights.modules)
            tied = TakeOver(first, place, live)
            matcher.add(Update(place, self._weights.modules[prefix], setattr, (name[len(prefix) :], tied)))
            return True
        if not start_together(live, first):
            matcher.different(place)
        return False

    def _finish_materializing(self) -> None:
        """Its meta tensors are materialized on the CPU, and then moved to the device of its other weights."""
        tensors = [each for each in self._weights.values.values() if isinstance(each, torch.Tensor)]
        if device := next((each.device for each in tensors if not (each.is_meta or each.is_cpu)), None):
            new = list(filter(is_on_meta, (*self._module.parameters(), *self._module.buffers())))
            self._matcher.add(Update(self._path, new, _move, (device,)))
        for module in self._module.modules():
            if isinstance(module, nn.RNNBase) and any(map(is_on_meta, module.parameters())):
                self._matcher.add(
                    Update(self._path, module, type(module).flatten_parameters, (), Turn.COMPLETE)
                )
        self._matcher.defer(self._report_buffers_on_meta)

    def _report_buffers_on_meta(self) -> None:
        """A bare `state_dict` has no values for the non-persistent ones."""
        for prefix, module in self._weights.modules.items():
            for name, buffer in private.non_persistent_buffers(module).items():
                if is_on_meta(buffer) and not self._matcher.is_spoken_for(buffer):
                    self._matcher.different(self._at(prefix + name))

    def _match_handed(self, live: Any, node: Node, path: TreePath) -> Iterator[str]:
        """Report what `load_state_dict` would silently get wrong, such as a scale that `copy_` leaves out."""
        matcher = self._matcher
        if is_wrapper_like(live, node, matcher) or is_on_meta(live):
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
            # Its module's code may choose among the stored values of tied weights, so that is no mismatch.
            first = matcher.first_source(tie_key(live), node)
            if node["dtype"] != constant_name(live.dtype) or not hold_the_same(first, node, matcher):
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
        tensors = (*owner.parameters(), *owner.buffers(), *self._weights.values.values())
        devices = (each.device for each in tensors if isinstance(each, torch.Tensor) and not each.is_meta)
        arguments = short, Replace(node, self._at(name)), next(devices, None)
        # Not first, since `load_state_dict` is given the names that the module had when it was matched.
        self._matcher.add(Update(self._at(name), owner, _set_buffer, arguments, Turn.COMPLETE))
        return True

    def _settle(self, doubts: list[tuple[str, str]]) -> None:
        """Report the problems, except those that a trial load into a copy shows the module's own code to handle."""
        is_settled = any(self._is_custom(name) for name, _ in doubts) and self._rehearse(doubts)
        for name, problem in doubts:
            if problem in (MISSING, UNEXPECTED):
                self._note_orphan(
                    self._weights.values[name] if problem == MISSING else self._saved.nodes[name]
                )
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

    def _note_orphan(self, weight: Any) -> None:
        if id(weight) not in self._matcher.former_names:
            self._matcher.orphans.add(id(follow(weight)))

    def _rehearse(self, doubts: list[tuple[str, str]]) -> bool:
        self._withheld &= {name for name, _ in doubts if self._is_custom(name)}
        if any(is_on_meta(self._weights.values[name]) for name in self._withheld):
            return False  # Copying into it would do nothing.
        values = dict(zip(self._handed, self._matcher.load(*self._handed.values()), strict=True))
        try:
            state = _state_dict(self._weights, values, self._withheld, self._saved.versions)
            stand_in, state = copy.deepcopy((self._module, state))
            given = {name: state[self._weights.live_name(name)] for name in values}
            with _CopiesNoted() as copies:
                stand_in.load_state_dict(state)
        except Exception as error:
            raise_if_out_of_memory(error)
            return False
        self._follow_renames(given, Weights(stand_in).values, copies.sources)
        return True

    def _follow_renames(self, given: dict[str, Any], filled: dict[str, Any], sources: dict[int, Any]) -> None:
        """Pair each weight with the stored one that its module's code copied into it, for an optimizer's sake."""
        names = {id(value): name for name, value in given.items()}
        for name in self._withheld:
            if (former := names.get(id(sources.get(id(filled.get(name)))))) is not None:
                live = self._weights.values[name]
                self._matcher.pair(live, follow(self._handed[former]), self._at(name))
                self._matcher.former_names[id(live)] = former


class _CopiesNoted(TorchFunctionMode):
    def __init__(self) -> None:
        self.sources: dict[int, Any] = {}
        """What was copied into each tensor, by that one's id."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.copy_ and len(args) > 1:
            self.sources[id(args[0])] = args[1]
        return function(*args, **(kwargs or {}))


def _custom_prefixes(module: nn.Module, weights: Weights, saved: SavedWeights) -> tuple[str, ...]:
    """Return the submodules that get their weights from `load_state_dict`."""
    if private.overrides_load_state_dict(module):
        return ("",)
    unlike = {prefix for name in weights.values.keys() ^ saved.nodes.keys() for prefix in prefixes_of(name)}
    prefixes = [
        prefix
        for prefix, each in weights.modules.items()
        if private.loads_in_its_own_way(each) or (prefix in unlike and private.may_accept_other_names(each))
    ]
    # torch also takes a vector of one element for a scalar.
    scalars = (
        name for name, value in weights.values.items() if isinstance(value, torch.Tensor) and not value.ndim
    )
    vectors = (
        name
        for name in scalars
        if is_tensor(node := follow(saved.nodes.get(name))) and node.get("shape") == [1]
    )
    return (*prefixes, *vectors)


def _move(tensors: list[torch.Tensor], device: torch.device) -> None:
    for tensor in (each for each in tensors if not each.is_meta):
        tensor.data = tensor.data.to(device)


def _state_dict(
    weights: Weights, values: dict[str, Any], withheld: set[str], versions: dict[str, Any]
) -> OrderedDict[str, Any]:
    """Return the live entries, which loading leaves as they are, overlaid with the new values."""
    kept = {name: value for name, value in weights.values.items() if name not in withheld}
    # A submodule that gets nothing new is handed its own entries, which have its own version.
    renewed = {prefix for name in values for prefix in prefixes_of(name)}
    own = {prefix: each for prefix, each in weights.versions.items() if prefix not in renewed}
    stored = {prefix: each for prefix, each in versions.items() if prefix in renewed}
    return weights.as_state_dict(kept | values, own | stored)


def _load_values(module: nn.Module, *arguments: Any) -> None:
    """The values are on the CPU. A module's own code may keep one of them, as when it resizes a buffer."""
    devices = {name: each.device for name, each in _tensors(module) if not each.is_meta}
    module.load_state_dict(_state_dict(*arguments))
    if home := next((each for each in devices.values() if each.type != "cpu"), None):
        for name, tensor in _tensors(module):
            if tensor.is_cpu and (device := devices.get(name, home)) != tensor.device:
                _move([tensor], device)


def _tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def _handed_value(name: str, node: Node) -> Value:
    """Extra state is often kept as it is given, so its tensors have to arrive on their devices."""
    is_placed = private.is_extra_state(name) and not has_kind(node, Kind.MEMBER)
    return Build(node) if is_placed else AsStored(node)


def _set_buffer(module: nn.Module, name: str, tensor: torch.Tensor, device: torch.device | None) -> None:
    setattr(module, name, tensor.to(device or tensor.device))
