"""Restore and compare the settings that an earlier version saved, without reporting what the library changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from recordable.codecs.torch import private as torch_private
from recordable.codecs.torch.translation import Translation
from recordable.codecs.torch.wrappers import unwrap
from recordable.engine.codec import Matcher
from recordable.engine.plan import Keep, Update, Value
from recordable.engine.registry import codec_for
from recordable.errors import RebuildError, UntrustedError
from recordable.format.nodes import has_field, is_plain
from recordable.format.records import Node, Tagged, follow
from recordable.integrations.transformers import private
from recordable.integrations.transformers.upgrade.classes import is_librarys, names_in
from recordable.integrations.transformers.upgrade.edits import added, is_former_buffer, lost_settings
from recordable.integrations.transformers.upgrade.keys import Keys
from recordable.integrations.transformers.upgrade.layers import Layer, members_of, places, submodules
from recordable.names import full_classname, module_name, package_of
from recordable.paths import TreePath

_SPEED_ONLY = (*private.IMPLEMENTATIONS, "use_cache")
"""Fields that change no result. The `Trainer` of release 5 turns the cache off, and that of release 4 does not."""


def match_upgraded(live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> Value:
    """Fill a config or a tokenizer with what loading gives. If it cannot be loaded, the live one is reported."""
    loaded = _loaded(live, node, matcher)
    if loaded is not None and not _can_fill(live, loaded):
        return matcher.wrong_kind(live, node, path)
    matcher.pair(live, node, path)
    matcher.redirect(node, emptied := Tagged("object", {"class": full_classname(type(live))}, node.record))
    matcher.pair(live, emptied, path)
    if loaded is None:
        matcher.different(path)
        return Keep(live)
    kept = {name for name in vars(live) | vars(loaded) if not matcher.selects((*path, name))}
    return matcher.add(Update(path, live, _refill, (loaded, kept)))


def show_as_now(root: Layer, part: Translation, keys: Keys, matcher: Matcher) -> None:
    """Redirect each stored layer to a node of the live one's form. The weights are matched by their names."""
    placed = places(root, modules := submodules(part.module), keys.place_of)
    for name in lost_settings(root, placed, modules):
        if matcher.selects(path := (*part.path, *name.split("."))):
            matcher.different(path)
    layers = {placed[each.prefix]: each for each in root.walk() if each.prefix in placed}
    compared: set[int] = set()

    def show(module: nn.Module, place: str, mode: Node) -> Node:
        layer, name = layers.get(place), full_classname(torch_private.stored_class(module))
        if layer is None and package_of(name) not in ("torch", "transformers"):
            return None
        mode = layer.attributes.get("training", mode) if layer else mode
        new = {"class": name, "attributes": {"training": mode}}
        fields = _fields_now(layer, module, matcher) if layer else new
        for key, config in _configs_of(layer, module, compared):
            _compare(vars(module)[key], config, (*part.path, *place.split(".")[:-1], key), matcher)
        # A tensor that is no weight follows from the config, which is compared.
        for each in members_of(module).values() if is_librarys(name) else ():
            if isinstance(each, torch.Tensor):
                matcher.excuse(each)
        below = {key: show(unwrap(each), f"{place}{key}.", mode) for key, each in module.named_children()}
        fields["modules"] = _users_layers(layer, placed) | {key: each for key, each in below.items() if each}
        if layer is None:
            return Tagged("torch.module", fields, root.node.record)
        matcher.redirect(layer.node, layer.node.with_fields(**fields))
        return layer.node

    show(part.module, "", True)


def _users_layers(layer: Layer | None, placed: dict[str, str]) -> dict[str, Node]:
    """The user's layers that the live model lacks. They stay in the tree, so that they are reported."""
    children = layer.children() if layer else {}
    return {
        name: each.node for name, each in children.items() if not (each.is_stock or each.prefix in placed)
    }


def _fields_now(layer: Layer, module: nn.Module, matcher: Matcher) -> dict[str, Any]:
    if not (is_librarys(layer.class_name) or any(map(is_librarys, type(module).__mro__))):
        return {}
    buffers = layer.tensors(persistent=False)
    fields: dict[str, Any] = {
        "attributes": {
            name: node for name, node in layer.attributes.items() if _counts(name, node, module, layer)
        },
        "parameters": {},
        "buffers": {
            name: each for name, each in buffers.items() if not is_former_buffer(name, layer, module)
        },
    }
    if matcher.scope.attributes:
        fields["attributes"] |= added(layer, module, matcher.context.importer)
    if layer.is_stock and is_librarys(type(module)):
        fields["class"] = full_classname(torch_private.stored_class(module))
    return fields


def _counts(name: str, node: Node, module: nn.Module, layer: Layer) -> bool:
    """The user's own attributes. Of the library's, only the public settings that it still has in the same form."""
    live = vars(module).get(name)
    if isinstance(live, PretrainedConfig | GenerationConfig) or name in private.STALE:
        return False
    if _is_users(name, module):
        return True
    if name.startswith("_") and live is not None:
        return False
    if not layer.is_stock:
        return live is not None or not is_plain(node)
    if isinstance(live, torch.Tensor):
        return has_field(follow(node), "shape")
    return is_plain(node) and live is not None and type(node) is type(live)


def _is_users(name: str, module: nn.Module) -> bool:
    """Whether no code of the library knows it, but the live layer has it or the user's class uses it."""
    knowing = [cls for cls in (*type(module).__mro__, PreTrainedModel) if name in names_in(cls)]
    is_stock = any(package_of(module_name(cls)) in ("torch", "transformers") for cls in knowing)
    return not is_stock and bool(knowing or name in vars(module))


def _configs_of(layer: Layer | None, module: nn.Module, compared: set[int]) -> Iterator[tuple[str, Tagged]]:
    """Yield the stored configs of a layer, each one only for the first layer that has it."""
    for name, each in (layer.attributes if layer else {}).items():
        is_config = isinstance(vars(module).get(name), PretrainedConfig | GenerationConfig)
        if is_config and isinstance(node := follow(each), Tagged) and id(node) not in compared:
            compared.add(id(node))
            yield name, node


def _compare(live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
    """A config that is also an entry of the target is filled there, which is known only later."""

    def report() -> None:
        if not matcher.is_paired(node):
            for place in filter(matcher.selects, _differences(live, _loaded(live, node, matcher), path)):
                matcher.different(place)

    matcher.defer(report)


def _differences(live: Any, loaded: Any, path: TreePath) -> Iterator[TreePath]:
    if type(live) is not type(loaded):
        yield path
        return
    codec = codec_for(type(live))
    for name, value in vars(loaded).items():
        own = vars(live).get(name)
        if isinstance(value, PretrainedConfig):
            yield from _differences(own, value, (*path, name))
        elif name in vars(live):
            is_exempt = codec.is_bookkeeping(live, name) or codec.comes_to(live, name, value)
            if not (
                is_exempt or name in _SPEED_ONLY or _meaning(live, name, own) == _meaning(live, name, value)
            ):
                yield (*path, name)
        elif value and name not in private.FORMER_FIELDS and not name.startswith("_"):
            yield (*path, name)


def _meaning(config: Any, name: str, value: object) -> object:
    """Versions differ in whether they use a list, a tuple or one token, and in how they mark an unset field."""
    if name == "eos_token_id" and isinstance(value, int):
        return [value]
    if value is None and isinstance(config, GenerationConfig):
        return private.generation_defaults(config).get(name) or False
    return list(value) if isinstance(value, tuple) else value


def _loaded(live: Any, node: Tagged, matcher: Matcher) -> Any:
    matcher.supply(live, deeply=True)
    try:
        return matcher.load(node)[0]
    except (RebuildError, UntrustedError):
        return None


def _can_fill(live: Any, loaded: Any) -> bool:
    """`AutoTokenizer` may now give a base class, such as BERT's for DistilBERT."""
    is_backed = isinstance(live, PreTrainedTokenizerFast) and is_librarys(type(loaded))
    return isinstance(loaded, type(live)) if is_backed else type(loaded) is type(live)


def _refill(live: Any, loaded: Any, kept: set[str]) -> None:
    """The configs of a model's parts stay the objects that its layers hold."""
    own = dict(vars(live))
    vars(live).clear()
    vars(live).update({name: each for name, each in vars(loaded).items() if name not in kept})
    for name, each in own.items():
        if name in kept or name in private.IMPLEMENTATIONS:
            vars(live)[name] = each
        elif isinstance(each, PretrainedConfig) and type(each) is type(vars(live).get(name)):
            _refill(each, vars(live)[name], set())
            vars(live)[name] = each
