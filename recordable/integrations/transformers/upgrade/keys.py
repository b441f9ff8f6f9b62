"""Stored names of weights, converted for one model as `from_pretrained` would."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from recordable.codecs.torch.values import constant
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.format.nodes import has_field
from recordable.format.records import Node, Tagged, follow
from recordable.integrations.transformers import private
from recordable.settings import Device

_ADAPTER = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter|(lora|ia3)_\w+)(\..*)?$")
"""What peft puts between the name of a layer and those of its weights."""


@dataclass(frozen=True)
class Fusion:
    """Stored weights that only together, or in another layout, make some of the model's."""

    rules: private.KeyRules
    target: str
    sources: Sequence[tuple[str, str, Tagged]]
    """Each one's name, the pattern that it matched, and its node."""

    @property
    def nodes(self) -> list[Tagged]:
        return [node for _, _, node in self.sources]

    @property
    def is_partly_frozen(self) -> bool:
        return len({"requires_grad" in each for each in self.nodes}) > 1

    def of(self, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        named = [
            (name, pattern, each) for (name, pattern, _), each in zip(self.sources, tensors, strict=True)
        ]
        return self.rules.convert(self.target, named)

    def load(self, context: LoadContext, device: Device | None) -> dict[str, torch.Tensor]:
        """A decoder keeps what it has read, so the sources get one that is dropped with them."""
        return self.of(each.detach() for each in TreeDecoder(context, device=device).load(self.nodes))


@dataclass
class Conversion:
    renamed: dict[str, str] = field(default_factory=dict)
    """The model's name for each stored weight that stays as it is."""
    fusions: list[Fusion] = field(default_factory=list)
    shapes: dict[str, Any] = field(default_factory=dict)
    """Of all the weights that it gives, by the model's names."""
    left_over: list[str] = field(default_factory=list)


class Keys:
    def __init__(self, model: Any, live: Mapping[str, Any]) -> None:
        self._model, self._rules = model, private.KeyRules(model)
        self._live = {_without_adapter(name)[0] for name in live}
        self._shapes = {
            name: list(each.shape) for name, each in live.items() if isinstance(each, torch.Tensor)
        }
        self._layers = {f"{name}.weight" for name, _ in model.named_modules(remove_duplicate=False)}

    def convert(self, stored: Mapping[str, Node]) -> Conversion:
        """Names that fit as well without the rules are left alone: not every rule can be applied twice."""
        nodes = {name: follow(node) for name, node in stored.items()}
        unchanged = Conversion()
        for name, node in nodes.items():
            _place(unchanged, name, name if _without_adapter(name)[0] in self._live else None, node)
        converted = self._by_the_rules(nodes)
        return max(unchanged, converted, key=self._fitting)

    def place_of(self, prefix: str) -> str:
        """Return the prefix that a stored layer's weights have now."""
        return self._renamed(f"{prefix}weight", self._layers)[0].removesuffix("weight")

    def name_among(self, name: str, known: set[str]) -> str | None:
        renamed, _ = self._renamed(name, known)
        return renamed if renamed in known else None

    def _fitting(self, conversion: Conversion) -> int:
        return sum(self._shapes.get(name, shape) == shape for name, shape in conversion.shapes.items())

    def _by_the_rules(self, nodes: Mapping[str, Node]) -> Conversion:
        conversion, groups = Conversion(), defaultdict[str, list[Any]](list)
        for name in self._rules.in_order(nodes):
            plain, adapter = _without_adapter(name)
            target, pattern = self._renamed(plain, self._live)
            if target not in self._live or (pattern and (adapter or not has_field(nodes[name], "shape"))):
                conversion.left_over.append(name)
            elif pattern:
                groups[target].append((name, pattern, nodes[name]))
            else:
                _place(
                    conversion,
                    name,
                    target.removesuffix(".weight") + adapter if adapter else target,
                    nodes[name],
                )
        for target, sources in groups.items():
            _try_out(Fusion(self._rules, target, sources), conversion)
        return conversion

    def _renamed(self, name: str, known: set[str]) -> tuple[str, str | None]:
        """A base model's weights fit a model with a head, and the other way round."""
        prefix = f"{self._model.base_model_prefix}."
        for renamed, pattern in (self._rules.rename(name), (name, None)):
            for each in (renamed, renamed.removeprefix(prefix), prefix + renamed):
                if each in known:
                    return each, pattern
        return name, None


def _without_adapter(name: str) -> tuple[str, str]:
    """Return the name of a weight of the layer that an adapter wraps, and the rest of the adapter's name."""
    found = _ADAPTER.search(name)
    return (f"{name[: found.start()]}.weight", found.group()) if found else (name, "")


def _place(conversion: Conversion, name: str, target: str | None, node: Node) -> None:
    if target is None or target in conversion.shapes:
        conversion.left_over.append(name)
    else:
        conversion.renamed[name] = target
        conversion.shapes[target] = node["shape"] if has_field(node, "shape") else None


def _try_out(fusion: Fusion, conversion: Conversion) -> None:
    """Find out on the meta device what it makes, so that nothing is read yet."""
    blanks = [
        torch.empty(each["shape"], dtype=constant(each["dtype"]), device="meta") for each in fusion.nodes
    ]
    try:
        made = fusion.of(blanks)
    except (RuntimeError, ValueError):  # An expert is missing, say.
        made = {}
    (name, _, node), *others = fusion.sources
    if not others and len(made) == 1 and made.get(fusion.target) is blanks[0]:
        _place(conversion, name, fusion.target, node)
    elif made and conversion.shapes.keys().isdisjoint(made):
        conversion.fusions.append(fusion)
        conversion.shapes |= {name: list(each.shape) for name, each in made.items()}
    else:
        conversion.left_over += [name for name, _, _ in fusion.sources]
