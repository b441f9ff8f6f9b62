"""Restore a module by the names in its `state_dict`."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from recordable.checkpoint.records import Node, Records, Tagged, tag_of, walk
from recordable.codecs.python.comparing import is_same
from recordable.codecs.python.own import is_own, supply_parts
from recordable.codecs.python.stateful import compare_state
from recordable.codecs.torch import private
from recordable.codecs.torch.tensors import is_tensor_node, meta_misfit
from recordable.codecs.torch.values import constant_name
from recordable.codecs.torch.wrappers import Weights, longest_prefix, refuse_older_fsdp, unwrap
from recordable.engine.codec import Apply
from recordable.engine.restorer import Restorer
from recordable.paths import TreePath

_INFERRED_SIZES = ("in_features", "in_channels", "num_features")
"""What a lazy module leaves at 0 until it creates its weights, which a restore does in its stead."""

_SOURCE_SUFFIXES = ("_orig", "_v")
"""Pruning, `spectral_norm` and `weight_norm` compute an attribute from such a parameter at each call."""


@dataclass(frozen=True)
class _Saved:
    nodes: dict[str, Node]
    versions: dict[str, Any]


def restore_module(live: nn.Module, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    refuse_older_fsdp(live)
    module = unwrap(live)
    saved = _saved_weights(node, restorer)
    if saved is None:
        return restorer.wrong_kind(live, node, path)
    _compare_structure(module, node, path, restorer)
    return restorer.in_place(live, _ModulePlan(module, saved, path, restorer).finish)


class _ModulePlan:
    """Plain weights are filled in place. A module that loads in its own way gets `load_state_dict`."""

    def __init__(self, module: nn.Module, saved: _Saved, path: TreePath, restorer: Restorer) -> None:
        self._module, self._saved, self._path, self._restorer = module, saved, path, restorer
        self._weights = weights = Weights(module)
        overrides = type(module).load_state_dict is not nn.Module.load_state_dict
        custom = [prefix for prefix, each in weights.modules.items() if private.loads_in_its_own_way(each)]
        self._custom = ("",) if overrides else tuple(custom)
        self._handed: dict[str, Node] = {}
        """What `load_state_dict` gets as new values."""
        self._withheld: set[str] = set()
        self._new_buffers: dict[str, Apply] = {}

        names = [
            name for name in {**weights.values, **saved.nodes} if restorer.selection.includes(self._at(name))
        ]
        doubts = [doubt for name in names for doubt in self._plan(name)]
        self._values = dict(zip(self._handed, restorer.stored.load(list(self._handed.values())), strict=True))
        self._settle(doubts)

    def _at(self, name: str) -> TreePath:
        return (*self._path, *name.split("."))

    def _is_custom(self, name: str) -> bool:
        return name.startswith(self._custom) or private.is_extra_state(name)

    def _plan(self, name: str) -> Iterator[tuple[str, str]]:
        """Plan one entry, and yield what seems wrong with it."""
        restorer, is_custom = self._restorer, self._is_custom(name)
        if name not in self._saved.nodes:
            self._withheld.add(name)
            yield name, "missing"
            return
        node = restorer.records.follow(self._saved.nodes[name])
        if _is_trained_otherwise(self._weights.values.get(name), node):
            restorer.different((*self._at(name), "requires_grad"))
        if name not in self._weights.values:
            if is_tensor_node(node) and self._is_unset_buffer(name):
                self._new_buffers[name] = restorer.later(node)
                return
            if is_custom:
                self._handed[name] = node
            yield name, "unexpected"
        elif self._weights.owns(name) and not is_custom:
            restorer.plan(self._weights.values[name], node, self._at(name))
        else:
            live = self._weights.values[name]
            self._handed[name] = node
            if self._weights.owns(name):
                restorer.pair(live, node)
                self._check_handed(live, node, self._at(name))
            if not (isinstance(live, torch.Tensor) and nn.parameter.is_lazy(live)):
                differences = compare_state(live, node, (), restorer, keeps_gaps_in=restorer.stored)
                yield from ((name, problem) for place, problem in differences if not place)

    def _check_handed(self, live: torch.Tensor, node: Node, path: TreePath) -> None:
        """What `load_state_dict` would pass over in silence."""
        if not is_tensor_node(node):
            self._restorer.wrong_kind(live, node, path)
        elif problem := meta_misfit(live, node):
            self._restorer.mismatch(live, path, problem)
        elif node["dtype"] != constant_name(live.dtype):
            self._restorer.different(path)

    def _is_unset_buffer(self, name: str) -> bool:
        """In torch's own layers a buffer that is None is switched off, rather than not created yet."""
        prefix = longest_prefix(name, self._weights.modules)
        owner = self._weights.modules[prefix]
        is_unset = private.buffers(owner).get(name[len(prefix) :], False) is None
        return is_unset and not type(owner).__module__.startswith("torch.")

    def _settle(self, doubts: list[tuple[str, str]]) -> None:
        """A module with its own loading may rename or resize, so a copy of it is asked."""
        is_settled = any(self._is_custom(name) for name, _ in doubts) and self._rehearse(doubts)
        for name, problem in doubts:
            if is_settled and self._is_custom(name):
                continue
            self._withheld.discard(name)
            if problem == "missing":
                self._restorer.missing(self._at(name))
            elif problem == "unexpected":
                self._values.pop(name, None)
                self._restorer.unexpected(self._at(name))
            else:
                self._restorer.mismatch(self._module, self._at(name), problem)

    def _rehearse(self, doubts: list[tuple[str, str]]) -> bool:
        self._withheld &= {name for name, _ in doubts if self._is_custom(name)}
        try:
            stand_in, state = copy.deepcopy((self._module, self._state_dict()))
            stand_in.load_state_dict(state)
        except Exception:
            return False
        return True

    def _state_dict(self) -> OrderedDict[str, Any]:
        """The live entries, which loading leaves as they are, overlaid with the new values."""
        weights = self._weights
        entries = {name: value for name, value in weights.values.items() if name not in self._withheld}
        # A submodule that gets nothing new is handed its own entries, which have its own version.
        renewed = {prefix for name in self._values for prefix in _prefixes(name)}
        versions = {prefix: each for prefix, each in weights.versions.items() if prefix not in renewed}
        stored = {prefix: each for prefix, each in self._saved.versions.items() if prefix in renewed}
        return weights.as_state_dict(entries | self._values, versions | stored)

    def finish(self) -> None:
        if self._values or self._withheld:
            self._module.load_state_dict(self._state_dict())
        for name, value in self._new_buffers.items():
            prefix = longest_prefix(name, self._weights.modules)
            devices = (
                each.device for each in self._weights.values.values() if isinstance(each, torch.Tensor)
            )
            tensor = value()
            setattr(
                self._weights.modules[prefix], name[len(prefix) :], tensor.to(next(devices, tensor.device))
            )


def _is_trained_otherwise(live: object, node: Node) -> bool:
    if not (isinstance(live, nn.Parameter) and tag_of(node) and "parameter" in node):
        return False
    return live.requires_grad != ("requires_grad" in node)


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]


def _saved_weights(node: Node, restorer: Restorer) -> _Saved | None:
    if tag_of(node) is None:  # A plain `state_dict`.
        return _Saved(node, {}) if isinstance(node, dict) else None
    if "members" in node or node["$"] == "own":
        return _loaded_weights(node, restorer)
    if "state_dict" in node:
        return _listed_weights(node, "", restorer)
    if node.get("base") == "dict":
        (versions,) = restorer.stored.load([node.get("attributes", {}).get("_metadata", {})])
        entries = restorer.records.children(node["items"])
        if not all(type(name) is str for name, _ in entries):
            return None
        nodes = dict(entries)
        return _Saved(nodes, {name and f"{name}.": version for name, version in versions.items()})
    # A submodule's weights are listed by the outermost module around it.
    for outer in walk(node["$in"].root):
        if "state_dict" in outer and (prefix := _prefix_of(node, outer, restorer.records, set())):
            return _listed_weights(outer, prefix, restorer)
    return None


def _listed_weights(node: Tagged, prefix: str, restorer: Restorer) -> _Saved:
    def below(entries: Any) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in entries if name.startswith(prefix)}

    (versions,) = restorer.stored.load([node.get("versions", {})])
    return _Saved(below(restorer.records.children(node["state_dict"])), below(versions.items()))


def _prefix_of(wanted: Tagged, node: Node, records: Records, visited: set[int]) -> str | None:
    node = records.follow(node)
    if node is wanted:
        return ""
    if tag_of(node) is not None and id(node) not in visited:
        visited.add(id(node))
        for name, child in node.get("modules", {}).items():
            if (rest := _prefix_of(wanted, child, records, visited)) is not None:
                return f"{name}.{rest}"
    return None


def _loaded_weights(node: Tagged, restorer: Restorer) -> _Saved | None:
    """Only its own `load` can read a module that saved itself, so load one and take its weights."""
    (loaded,) = restorer.stored.load([node])
    if not isinstance(loaded, nn.Module):
        return None
    weights, nodes = Weights(loaded), {}
    for name, value in weights.values.items():
        nodes[name] = stand_in = node.get("members", {}).get(name) or {
            "$": "torch.member",
            "$in": node["$in"],
        }
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            stand_in.update(dtype=constant_name(value.dtype), shape=list(value.shape))
        restorer.stored.remember(stand_in, value)
    return _Saved(nodes, weights.versions)


def _is_of_class(module: nn.Module, name: str, restorer: Restorer) -> bool:
    """A lazy module counts as what it will become, too."""
    classes = private.class_before_sharding(type(module)), getattr(type(module), "cls_to_become", None)
    return any(cls and restorer.source.importer.means(name, cls) for cls in classes)


def _compare_structure(module: nn.Module, node: Node, path: TreePath, restorer: Restorer) -> None:
    """Pair the submodules, and report the attributes that keep another value than the stored one."""
    if tag_of(node) is None or node.get("base") or id(node) in restorer.bound.built:
        return
    restorer.pair(module, node)
    restorer.supply(module)
    if is_own(node):
        supply_parts(module, restorer)
    is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    if "class" in node and "parametrized" not in node and not _is_of_class(module, node["class"], restorer):
        restorer.different(path)
    unlisted = private.non_persistent_buffers(module)
    live = vars(module) | unlisted
    saved = node.get("attributes", {}) | {
        name: each for name, each in node.get("buffers", {}).items() if name in unlisted
    }

    def compare() -> None:
        for name, child in saved.items():
            if private.is_hook_table(name) or not restorer.selection.includes((*path, name)):
                continue
            if any(name + suffix in private.parameters(module) for suffix in _SOURCE_SUFFIXES):
                continue
            if is_lazy and name in _INFERRED_SIZES and live.get(name) == 0 and type(child) is int:
                restorer.in_place(module, functools.partial(setattr, module, name, child))
            elif not (name in live and is_same(live[name], child, restorer)):
                restorer.different((*path, name))

    restorer.after_pairing(compare)  # An attribute may be restored as another entry.
    for name, child in node.get("modules", {}).items():
        if private.children(module).get(name) is not None and restorer.selection.includes((*path, name)):
            child = restorer.records.follow(child)
            _compare_structure(unwrap(private.children(module)[name]), child, (*path, name), restorer)
