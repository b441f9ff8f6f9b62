"""A scheduler's lists have an item for each group of its optimizer, and so follow when that is regrouped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from recordable.format.nodes import bare_container, entries, has_tag
from recordable.format.optimizers import BASE_RATES, PER_GROUP
from recordable.format.records import Node, Tagged, follow


class Rates:
    def __init__(self) -> None:
        self._schedulers: list[Tagged] = []
        self._state_dicts: list[dict[str, Node]] = []
        self._sources: dict[int, tuple[int, Sequence[int]]] = {}
        """By the id of an optimizer, or of base rates: how many groups it had, and which of them it has now."""

    def note(self, node: Node) -> bool:
        """Take in a scheduler, or the `state_dict` of one. Return False for anything else."""
        if has_tag(node, "torch.scheduler"):
            self._schedulers.append(node)
        elif isinstance(node, dict) and BASE_RATES in node:
            self._state_dicts.append(node)
        else:
            return False
        return True

    def follow(self, optimizer: Node, count: int, numbers: Sequence[int]) -> None:
        self._sources[id(optimizer)] = count, numbers

    def cut(self) -> None:
        for scheduler in self._schedulers:
            self._cut(scheduler, follow(scheduler.get("attributes", {}).get("optimizer")))
        for state in self._state_dicts:  # It shares that list with its scheduler.
            self._cut(state, bare_container(state[BASE_RATES]))

    def _cut(self, node: Node, leader: Node) -> None:
        if not (sources := self._sources.get(id(leader))):
            return
        count, numbers = sources
        for rates in _lists_in(node):
            if len(rates) == count and id(rates) not in self._sources:
                self._sources[id(rates)] = sources
                rates[:] = [rates[number] for number in numbers]


def _lists_in(scheduler: Node) -> Iterator[list[Node]]:
    """Those of the schedulers that it is made of, too."""
    waiting, seen = [scheduler], set()
    while waiting:
        if id(node := follow(waiting.pop())) in seen:
            continue
        seen.add(id(node))
        if has_tag(node, "torch.scheduler"):
            waiting += [node.get("attributes"), node.get("state_dict")]
        for key, child in entries(node):
            if key in PER_GROUP and isinstance(items := bare_container(child), list):
                yield items
            else:
                waiting.append(child)
