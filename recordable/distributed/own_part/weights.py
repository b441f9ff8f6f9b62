"""Tell which stored parameter a live one is, before the match has paired them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from recordable.format.nodes import is_tensor, view_of
from recordable.format.records import Node, Tagged


class LiveWeights:
    """A parameter is known by its memory, which it shares with the entries of a `state_dict`. Or else by a name."""

    def __init__(self) -> None:
        self._by_node: dict[int, Any] = {}
        self._by_view: dict[Hashable, Any] = {}
        self._names = defaultdict[int, list[str]](list)

    def note(self, live: object, node: Tagged) -> None:
        self._by_node[id(node)] = live
        if view := view_of(node):
            self._by_view.setdefault(view, live)

    def note_names(self, weights: Mapping[str, Any]) -> None:
        for name, weight in weights.items():
            self._names[id(weight)].append(name)

    def counterpart(self, node: Node) -> Any:
        """Return the very tensor that stands where the node does, or None."""
        return self._by_node.get(id(node))

    def key_of_stored(self, node: Node, name: str | None) -> Hashable:
        live = self._by_node.get(id(node), self._by_view.get(view_of(node))) if is_tensor(node) else None
        return name if live is None else self._memory_of(live)

    def keys_of_live(self, parameter: Any, name: str | None) -> list[Hashable]:
        """In a `state_dict` the parameter is a name or a number."""
        if isinstance(parameter, str | int):
            return [name or parameter]
        return [self._memory_of(parameter), *([name] if name else self._names.get(id(parameter), ()))]

    @functools.cached_property
    def _memory_of(self) -> Any:
        from recordable.codecs.torch.weights import memory_of  # With an optimizer there is torch.

        return memory_of
