"""Cut a stored optimizer down to this rank's parameters, in the groups that its live optimizer has them in."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from recordable.distributed.own_part.claims import Claim, Claims, Lack, Place
from recordable.distributed.own_part.saved import SavedParts
from recordable.format.optimizers import PER_GROUP, StoredOptimizer, StoredSlot
from recordable.format.records import Node, Tagged, entries, follow, has_field, has_tag


@dataclass
class _Pair:
    groups: list[dict[str, Any]]
    """The live ones."""
    state: Mapping[Any, Any]
    stored: StoredOptimizer
    place: Place
    live_groups: dict[int, int] = field(default_factory=dict)
    """For the index of each stored slot that the live optimizer has, the group that it is in there."""
    foreign: set[int] = field(default_factory=set)
    stateless: set[int] = field(default_factory=set)
    """Slots that this rank has, but whose state only other ranks keep."""


class OptimizerParts:
    def __init__(self, claims: Claims, saved: SavedParts) -> None:
        self._claims, self._saved = claims, saved
        self._names: dict[int, list[str]] = {}
        """What the modules call each live weight, by its id."""
        self._pairs: list[_Pair] = []
        self._schedulers: list[Tagged] = []

    def note_names(self, weights: Mapping[str, Any]) -> None:
        for name, weight in weights.items():
            self._names.setdefault(id(weight), []).append(name)

    def add(self, live: Any, node: Node, place: Place) -> bool:
        """Take in an optimizer, or the `state_dict` of one. Return False for anything else."""
        part: Any = live.get if type(live) is dict else functools.partial(getattr, live)
        groups: Any = part("param_groups", None) if has_field(node, "params") or type(node) is dict else None
        is_usual = isinstance(groups, list) and all(
            type(each) is dict and "params" in each for each in groups
        )
        if stored := StoredOptimizer.of(node) if is_usual else None:
            self._pairs.append(_Pair(groups, part("state", {}), stored, place))
        return stored is not None

    def add_scheduler(self, node: Tagged) -> None:
        self._schedulers.append(node)

    def claim(self, weights: Mapping[int, Any]) -> None:
        """`weights` has the target's tensor for each node that it has one for, by the node's id."""
        for pair in self._pairs:
            known = {
                name: (number, parameter)
                for number, group in enumerate(pair.groups)
                for position, parameter in enumerate(group["params"])
                for name in self._names_of(parameter, group.get("param_names"), position)
            }
            for index, slot in enumerate(pair.stored.slots):
                weight, place = weights.get(id(slot.parameter)), (*pair.place, "params", index)
                if found := known.get(slot.name if weight is None else id(weight)):
                    pair.live_groups[index] = found[0]
                    self._claims.live.add(place)
                    self._claim_state(pair, index, found[1], (*place, "state"))
                else:
                    self._claims.lacking[place] = Lack(Claim.NONE, functools.partial(pair.foreign.add, index))

    def _names_of(self, parameter: Any, names: list[str] | None, position: int) -> list[Hashable]:
        if isinstance(parameter, str | int):
            return [names[position] if names else parameter]
        return [id(parameter), *([names[position]] if names else self._names.get(id(parameter), ()))]

    def _claim_state(self, pair: _Pair, index: int, parameter: Any, place: Place) -> None:
        """State that all holders of a parameter had goes to all of them again."""
        if (claim := self._saved.claim(*pair.stored.state_of(pair.stored.slots[index]))) is None:
            return
        if pair.state.get(parameter) or claim is Claim.SAVED:
            self._claims.live.add(place)
        else:
            self._claims.lacking[place] = Lack(claim, functools.partial(pair.stateless.add, index))

    def cut(self) -> None:
        sources: dict[int, tuple[int, list[int]]] = {}
        for pair in self._pairs:
            stored = pair.stored
            stored.drop_state([stored.slots[index] for index in pair.foreign | pair.stateless])
            if pair.foreign or (self._saved.is_union and pair.live_groups):
                stored.regroup(groups := _regrouped(pair))
                sources[id(stored.node)] = len(stored.sizes), [number for number, _ in groups]
        done: set[int] = set()
        for scheduler in self._schedulers:
            count, numbers = sources.get(
                id(follow(scheduler.get("attributes", {}).get("optimizer"))), (None, [])
            )
            for rates in _lists_of_rates(scheduler):
                if len(rates) == count and id(rates) not in done:
                    done.add(id(rates))
                    rates[:] = [rates[number] for number in numbers]


def _regrouped(pair: _Pair) -> list[tuple[int, list[StoredSlot]]]:
    """Return a stored group for each live one. What fits none gets further groups, for the match to report."""
    slots, last = pair.stored.slots, len(pair.stored.sizes) - 1
    sources: dict[int, int] = {}
    for index, number in pair.live_groups.items():
        sources.setdefault(number, slots[index].group)
    groups = [
        (sources.get(number, min(number, last)), list[StoredSlot]()) for number in range(len(pair.groups))
    ]
    further: dict[int, list[StoredSlot]] = {}
    for index, slot in enumerate(slots):
        if index not in pair.foreign:
            choices = [groups[pair.live_groups[index]]] if index in pair.live_groups else groups
            fitting = (members for source, members in choices if source == slot.group)
            if (members := next(fitting, None)) is None:
                members = further.setdefault(slot.group, [])
            members.append(slot)
    return [*groups, *further.items()]


def _lists_of_rates(scheduler: Node) -> Iterator[list[Node]]:
    """Those of the schedulers that it is made of, too."""
    waiting, seen = [scheduler], set()
    while waiting:
        if id(node := follow(waiting.pop())) in seen:
            continue
        seen.add(id(node))
        if has_tag(node, "torch.scheduler"):
            waiting += [node.get("attributes"), node.get("state_dict")]
        for key, child in entries(node):
            items = child["items"] if has_field(child := follow(child), "items") else child
            if key in PER_GROUP and isinstance(items, list):
                yield items
            else:
                waiting.append(child)
