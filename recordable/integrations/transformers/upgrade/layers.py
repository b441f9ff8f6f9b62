"""A stored model as its layers, each beside the one that the installed version has in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from recordable.codecs.torch import private as torch_private
from recordable.format.nodes import entries, has_kind, is_tensor
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.names import package_of


@dataclass(frozen=True)
class Layer:
    prefix: str
    """Of the names of its weights."""
    node: Tagged

    @property
    def class_name(self) -> str:
        return self.node.class_name or ""

    @property
    def package(self) -> str:
        return package_of(self.class_name)

    @property
    def is_stock(self) -> bool:
        return self.package in ("transformers", "torch")

    @property
    def attributes(self) -> dict[str, Node]:
        return dict(self.node.get("attributes", {}))

    @property
    def members(self) -> dict[str, Node]:
        """Its attributes, parameters, buffers and submodules."""
        fields = ("attributes", *torch_private.MODULE_CHILDREN.values())
        return {name: follow(each) for field in fields for name, each in self.node.get(field, {}).items()}

    @property
    def unwrapped(self) -> Layer:
        """The layer inside an adapter's wrappers."""
        children = self.children() if self.package == "peft" else {}
        inner = children.get("base_layer") or children.get("original_module")
        return inner.unwrapped if inner else self

    def is_of(self, module: nn.Module) -> bool:
        return self.class_name.endswith(f".{torch_private.stored_class(module).__name__}")

    def children(self) -> dict[str, Layer]:
        nodes = {name: follow(each) for name, each in self.node.get("modules", {}).items()}
        return {
            name: Layer(f"{self.prefix}{name}.", each)
            for name, each in nodes.items()
            if has_kind(each, Kind.MODULE, Kind.CUSTOM_SAVE)
        }

    def walk(
        self, skips: Callable[[Layer], bool] = lambda _: False, above: tuple[Tagged, ...] = ()
    ) -> Iterator[Layer]:
        """Yield it and the layers below it, parents first. What it `skips` is left out with all that it holds."""
        yield self
        for child in self.children().values():
            if child.node not in above and not skips(child):
                yield from child.walk(skips, (*above, self.node))

    def tensors(self, *, persistent: bool) -> dict[str, Tagged]:
        """Its own weights, or else the buffers that a `state_dict` leaves out."""
        transient = {name for _, name in entries(self.attributes.get(torch_private.NON_PERSISTENT))}
        own = self.node.get("parameters", {}) | self.node.get("buffers", {})
        nodes = {name: follow(each) for name, each in own.items() if (name not in transient) == persistent}
        return {name: each for name, each in nodes.items() if isinstance(each, Tagged)}

    def weights(self) -> dict[str, Tagged]:
        """Those of all the layers below it too, by their names in the model."""
        return {
            layer.prefix + name: each
            for layer in self.walk()
            for name, each in layer.tensors(persistent=True).items()
        }


def submodules(model: nn.Module) -> dict[str, nn.Module]:
    """By their prefixes."""
    return {name and f"{name}.": each for name, each in model.named_modules(remove_duplicate=False)}


def members_of(module: nn.Module) -> dict[str, Any]:
    tables = (torch_private.parameters, torch_private.buffers, torch_private.children)
    return vars(module) | {name: each for table in tables for name, each in table(module).items()}


def places(root: Layer, modules: Mapping[str, nn.Module], place_of: Callable[[str], str]) -> dict[str, str]:
    """Return the prefix that each stored layer has now, for those that still have one."""
    claims: dict[str, Layer] = {"": root}
    for layer in list(root.walk())[1:]:
        if (place := place_of(layer.prefix)) in modules and place:
            rival = claims.setdefault(place, layer)
            if not rival.is_of(modules[place]) and (layer.is_of(modules[place]) or _holds_tensors(layer)):
                claims[place] = layer
    return {layer.prefix: place for place, layer in claims.items()}


def _holds_tensors(layer: Layer) -> bool:
    return any(map(is_tensor, layer.tensors(persistent=True).values()))
