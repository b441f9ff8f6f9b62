"""Whether a stored model's structure still fits the installed code, judged beside its twin."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from recordable.codecs.torch.saved_weights import BUILT_IN
from recordable.engine.codec import Decoder
from recordable.engine.live import reachable
from recordable.engine.upgrades import Upgrade, amended
from recordable.integrations.transformers import private
from recordable.integrations.transformers.upgrade.classes import (
    class_of,
    is_librarys,
    is_lost,
    is_of_an_architecture,
    lost_names,
    names_in,
)
from recordable.integrations.transformers.upgrade.layers import Layer, members_of
from recordable.trust.importer import Importer


def lost(layers: Sequence[Layer], importer: Importer) -> Iterator[str]:
    """Yield a sentence for each class or function that the layers name, and that transformers no longer has."""
    for layer in layers:
        if is_lost(layer.class_name, importer):
            yield f"{layer.class_name} is gone"
        for name, each in layer.attributes.items():
            if name != private.CONVERSIONS:
                yield from (f"{gone} is gone" for gone in lost_names(each, importer))


def misfits(layers: Sequence[Layer], modules: Mapping[str, nn.Module], importer: Importer) -> Iterator[str]:
    """Yield why they cannot be loaded as they are. What differs in any other way is taken for the user's edit."""
    yield from lost(layers, importer)
    for layer in layers:
        if (module := modules.get(layer.prefix)) is None:
            continue
        cls: Any = type(module)
        if _is_instance(layer, module, importer):
            needed = _lacking(layer, module).keys() & _names_used_by(cls)
            yield from (f"{cls.__name__} now needs {each}" for each in sorted(needed))
        elif _has_taken_over(module, layer.unwrapped, importer):
            yield f"{layer.prefix[:-1]} is now a {cls.__name__}"


def completions(
    layers: Sequence[Layer], modules: Mapping[str, nn.Module], decoder: Decoder
) -> dict[int, Upgrade]:
    """Give the layers of a model that fits the settings that only other code reads, such as `is_causal`."""
    found = {}
    for layer in layers:
        module = modules.get(layer.prefix)
        if module is not None and _is_instance(layer, module, decoder.importer):
            added = {name: each for name, each in _lacking(layer, module).items() if _is_setting(each)}
            kept = {name: each for name, each in layer.attributes.items() if name != private.CONVERSIONS}
            if added or len(kept) < len(layer.attributes):
                complete = functools.partial(_complete, added=added)
                found[id(layer.node)] = amended(layer.node, decoder, complete, attributes=kept)
    return found


def keep_true_ties(model: nn.Module) -> None:
    """A model lists the weights that its config ties, and a stored one may have them apart."""
    if ties := vars(model).get("all_tied_weights_keys"):
        weights = model.state_dict(keep_vars=True)
        true = {one: other for one, other in ties.items() if weights.get(one, ties) is weights.get(other)}
        vars(model)["all_tied_weights_keys"] = true


def _complete(module: nn.Module, added: dict[str, Any]) -> None:
    vars(module).update(added)
    keep_true_ties(module)


def _is_instance(layer: Layer, module: nn.Module, importer: Importer) -> bool:
    return (
        is_librarys(type(module))
        and "state" not in layer.node
        and class_of(layer.node, importer, type(module))
    )


def _lacking(layer: Layer, module: nn.Module) -> dict[str, Any]:
    """A layer that could do without a config may have None for it."""
    stored = layer.members
    return {
        name: each
        for name, each in members_of(module).items()
        if name not in stored or (stored[name] is None and isinstance(each, PretrainedConfig))
        if not (name in BUILT_IN or private.is_transient(name))
    }


def _is_setting(value: object) -> bool:
    return not any(
        isinstance(each, nn.Module | torch.Tensor) or inspect.ismethod(each) for each in reachable(value)
    )


def _has_taken_over(module: nn.Module, layer: Layer, importer: Importer) -> bool:
    """Whether the library has specialized a stock layer. Gemma's embedding now does what its model did before."""
    stored = class_of(layer.node, importer)
    is_special = is_librarys(type(module)) and stored is not None and isinstance(module, stored)
    return is_special and bool(layer.tensors(persistent=True))


def _names_used_by(cls: type) -> set[str]:
    """By the methods that an architecture defines for it, other than the constructor."""
    own = filter(is_of_an_architecture, cls.__mro__)
    return {name for base in own for name in names_in(base, but="__init__")}
