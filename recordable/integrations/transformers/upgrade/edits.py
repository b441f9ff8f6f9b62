"""What a stored model has besides its config and weights. A rebuild carries it over, or warns of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from recordable.codecs.torch import private as torch_private
from recordable.codecs.torch.saved_weights import BUILT_IN
from recordable.codecs.torch.values import constant
from recordable.engine.codec import Decoder
from recordable.format.nodes import children, entries, has_tag, is_tensor
from recordable.format.records import Node, follow
from recordable.integrations.transformers import private
from recordable.integrations.transformers.offline import configs_in
from recordable.integrations.transformers.upgrade.classes import (
    class_of,
    is_librarys,
    is_of_an_architecture,
    lost_names,
)
from recordable.integrations.transformers.upgrade.layers import Layer, members_of
from recordable.names import importable_name
from recordable.trust.importer import Importer

_ALWAYS_CARRIED = ("generation_config", "name_or_path", "loss_type", "gradient_checkpointing")
"""What the constructor sets, and the user or `from_pretrained` may have set otherwise."""


def stands_in_for(layer: Layer, module: nn.Module, importer: Importer) -> bool:
    """Whether it is an adapter around the new layer, or something that the user has put in that one's place."""
    if layer.package == "peft":
        return layer.unwrapped.is_of(module)
    if layer.is_of(module) or not (cls := class_of(layer.node, importer)):
        return not layer.is_stock and not layer.is_of(module)
    has_same_weights = {name.removeprefix(layer.prefix) for name in layer.weights()} == set(
        module.state_dict()
    )
    if not layer.is_stock:
        return has_same_weights and (issubclass(cls, type(module)) or not is_of_an_architecture(type(module)))
    return has_same_weights and not any(map(is_of_an_architecture, (cls, type(module))))


def has_hooks(layer: Layer) -> bool:
    return any(torch_private.is_hook_table(name) and entries(each) for name, each in layer.attributes.items())


def parts(layer: Layer, module: nn.Module, importer: Importer) -> list[Node]:
    """The nodes that `carry_over` decodes."""
    return [*_carried(layer, module, importer).values(), *_tensors(layer, module).values()]


def added(layer: Layer, module: nn.Module, importer: Importer) -> dict[str, Node]:
    """The stored attributes that the new layer lacks. The user's cannot be told from the library's former ones."""
    return {
        name: each for name, each in _carried(layer, module, importer).items() if not hasattr(module, name)
    }


def is_former_buffer(name: str, layer: Layer, module: nn.Module) -> bool:
    is_gone = name not in members_of(module)
    return is_gone and layer.package == "transformers" and name in private.FORMER_BUFFERS


def carry_over(paired: Sequence[tuple[Layer, nn.Module]], twin: Any, decoder: Decoder) -> list[str]:
    """Give the new layers the mode, hooks and further attributes of the stored ones. Return what still differs."""
    carried = [decoder.decode_fields(_carried(layer, module, decoder.importer)) for layer, module in paired]
    for (_, module), attributes in zip(paired, carried, strict=True):  # Parents come first.
        module.train(attributes.get("training", True))
    if checkpointed := next((each for each in carried if each.get("gradient_checkpointing")), None):
        private.enable_checkpointing(twin, checkpointed[private.CHECKPOINTING])
    changed = []
    for (layer, module), attributes in zip(paired, carried, strict=True):
        vars(module).update(attributes)
        torch_private.reserve_hook_ids(attributes)
        differing = [*_other_settings(layer, module), *_other_tensors(layer, module, decoder)]
        changed += [layer.prefix + name for name in differing]
        if _is_replaced(layer, module, decoder.importer):
            changed.append(layer.prefix[:-1])
    return changed


def dropped(
    layers: Sequence[Layer], places: Mapping[str, str], kept: Mapping[str, Layer], config: Any
) -> list[str]:
    """Name the layers without weights that are gone, if they look like the user's, and the adapters that moved."""
    rates = [
        0,
        *(value for each in configs_in(config) for value in vars(each).values() if type(value) is float),
    ]
    gone = [
        child
        for layer in layers
        for child in layer.children().values()
        if child.prefix not in places and child.package == "torch" and not child.weights()
        if child.attributes.get("p", 0) not in rates
        or (layer.class_name.endswith(".Sequential") and layer.prefix in places)
    ]
    has_moved = any(each.package == "peft" and _last(new) != _last(each.prefix) for new, each in kept.items())
    return [each.prefix[:-1] for each in gone] + ["the names in peft's target_modules"] * has_moved


def lost_settings(root: Layer, places: Mapping[str, str], modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """Yield the settings that affected a stored layer's results, and that the new layer no longer has."""
    for layer in (each for each in root.walk() if each.package == "transformers"):
        prefix = layer.prefix
        while prefix not in places:  # It was merged into a layer above.
            prefix = prefix.removesuffix(f"{_last(prefix)}.")
        module = modules[places[prefix]]
        for name, stored in layer.attributes.items():
            if not hasattr(module, name) and _had_an_effect(name, stored, module):
                yield layer.prefix + name


def frequencies(layers: Sequence[Layer]) -> list[Node]:
    """RoPE's frequencies, which versions keep under different names and in different layers."""
    return [
        each
        for layer in layers
        for name, each in layer.members.items()
        if name.endswith("inv_freq") and is_tensor(each)
    ]


def other_frequencies(twin: nn.Module, stored: Sequence[torch.Tensor]) -> list[str]:
    """Name the RoPE frequencies that differ, a sign that the installed version reads the config differently."""
    return [
        name
        for name, new in twin.named_buffers()
        if name.endswith("inv_freq") and stored and not any(_agree(new, each) for each in stored)
    ]


def other_attention(root: Layer, config: Any) -> list[str]:
    stored = dict(children(root.attributes["config"])).get(private.ATTENTION)
    return (
        []
        if stored in (None, vars(config).get(private.ATTENTION))
        else [f"the attention implementation {stored}"]
    )


def move_computed(
    twin: nn.Module, layers: Sequence[Layer], device: torch.device, weights: Mapping[str, Any]
) -> None:
    """Move the tensors that the constructor made to the weights' device, and cast them as the stored ones were."""
    stored = {each.get("dtype") for layer in layers for each in layer.tensors(persistent=False).values()}
    floating = [dtype for dtype in map(constant, filter(None, stored)) if dtype.is_floating_point]
    loaded = set(map(id, weights.values()))
    for module in twin.modules():
        for table in (torch_private.buffers(module), vars(module)):
            for name, each in table.items():
                if type(each) is torch.Tensor and each.is_cpu and id(each) not in loaded:
                    is_cast = len(floating) == 1 and each.is_floating_point() and table is not vars(module)
                    table[name] = each.to(device, floating[0] if is_cast else each.dtype)


def _had_an_effect(name: str, stored: Node, module: nn.Module) -> bool:
    if name == private.POSITIONS:
        return stored != "absolute"
    rates = (each for layer in module.modules() for each in vars(layer).values() if type(each) is float)
    return "dropout" in name and type(stored) is float and stored not in itertools.chain([0], rates)


def _last(prefix: str) -> str:
    return prefix.split(".")[-2]


def _carried(layer: Layer, module: nn.Module, importer: Importer) -> dict[str, Node]:
    """A layer of torch takes all its stored settings. One of transformers has new ones, and takes only the rest."""
    members, is_same = members_of(module), layer.is_of(module)

    def is_carried(name: str, node: Node) -> bool:
        if name in BUILT_IN:
            return name != torch_private.NON_PERSISTENT and "state_dict" not in name
        if name in members:
            is_torchs = is_same and layer.package == "torch"
            return name in vars(module) and (is_torchs or (name in _ALWAYS_CARRIED and node is not None))
        is_method = callable(getattr(type(module), name, None))
        is_stale = name == private.CONVERSIONS or private.is_transient(name)
        return not is_stale and (is_method or not hasattr(type(module), name))

    return {
        name: node
        for name, node in layer.attributes.items()
        if is_carried(name, node) and not any(lost_names(node, importer))
    }


def _tensors(layer: Layer, module: nn.Module) -> dict[str, Node]:
    """The stored buffers that the constructor computes again, and those that the user has added."""
    buffers = torch_private.non_persistent_buffers(module)
    return {
        name: each
        for name, each in layer.tensors(persistent=False).items()
        if buffers.get(name) is not None
        or not (hasattr(module, name) or is_former_buffer(name, layer, module))
    }


def _other_tensors(layer: Layer, module: nn.Module, decoder: Decoder) -> Iterator[str]:
    """A stored buffer takes the place of the computed one if they agree, since it has the saved precision."""
    for name, stored in decoder.decode_fields(_tensors(layer, module)).items():
        if _agree(getattr(module, name, stored), stored):
            module.register_buffer(name, stored, persistent=False)
        else:
            yield name


def _agree(new: torch.Tensor, stored: torch.Tensor) -> bool:
    if new.shape != stored.shape or new.is_meta or stored.is_meta:
        return new.shape == stored.shape
    new, stored = new.cpu(), stored.cpu()
    if not (new.is_floating_point() and stored.is_floating_point()):
        return torch.equal(new, stored.to(new.dtype))
    precision = max(torch.finfo(each.dtype).eps for each in (new, stored))
    return torch.allclose(new.double(), stored.double(), rtol=max(precision, 1e-4), atol=1e-6)


def _other_settings(layer: Layer, module: nn.Module) -> Iterator[str]:
    members = members_of(module)
    for name, node in layer.attributes.items():
        is_setting = name in members and not (name.startswith("_") or name in private.STALE)
        if is_setting and _differs(follow(node), members[name]):
            yield name


def _differs(stored: Node, new: object) -> bool:
    """A setting that has another form now says nothing: the library has changed it."""
    if has_tag(stored, "global"):
        return not is_librarys(stored["class"]) and importable_name(new) != stored["class"]
    if isinstance(stored, int | float) and isinstance(new, int | float):
        return not math.isclose(stored, new, rel_tol=1e-6)
    if stored is None or new is None:
        return any(type(each) in (int, float) for each in (stored, new))
    return isinstance(stored, str) and isinstance(new, str) and stored != new


def _is_replaced(layer: Layer, module: nn.Module, importer: Importer) -> bool:
    """Whether a layer gave way to one that need not compute the same. A router was a `Linear`."""
    if not layer.is_stock or layer.is_of(module) or not (cls := class_of(layer.node, importer)):
        return False
    return not (isinstance(module, cls) or issubclass(cls, nn.Linear | nn.ModuleList))
