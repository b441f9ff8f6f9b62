"""Which stored parameter each of an optimizer's parameters is. Its state follows it, wherever it stands now."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from recordable.codecs.torch.wrappers import WRAPPED_CHILDREN
from recordable.engine.codec import Matcher
from recordable.engine.upgrades import upgraded_among
from recordable.paths import TreePath

_BY_POSITION = (
    "The optimizer's state has no names, so it is restored by position, and the model's weights were renamed. "
    "That is right only if the version of the model's library that saved it had them in the same order."
)
_WITHOUT_ITS_MODEL = (
    "The optimizer's state is restored by position, but it was saved with an earlier version of {}, which may have "
    "had the weights in another order. Restore the model in the same call, so that the state follows each weight."
)


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter's place in an optimizer, live or stored."""

    group: int
    position: int
    parameter: Any
    """The live one, or the node. A bare `state_dict` has no nodes."""
    name: str | None
    key: Hashable = None
    """What the stored state has it under."""

    def path(self, optimizer: TreePath) -> TreePath:
        return (*optimizer, "param_groups", self.group, "params", self.position)


def pair_slots(live: list[Slot], stored: list[Slot], matcher: Matcher) -> dict[Slot, Slot]:
    """Go by the names in the model where that is restored too, then by `param_names`, and only then by position."""
    by_identity = {id(each.parameter): each for each in live}
    known = {each: other for each in stored if (other := matcher.counterpart(each.parameter)) is not None}
    pairs: dict[Slot, Slot] = {}
    for slot, parameter in known.items():
        if id(parameter) in by_identity:
            pairs.setdefault(by_identity[id(parameter)], slot)

    by_name = _by_unique_name((each.name, each) for each in stored if each not in known)
    names = [(matcher.former_names.get(id(each.parameter), each.name), each) for each in live]
    for spell in (str, _unwrapped):  # Either optimizer may have been built before its model was wrapped.
        if len(pairs) == len(live):
            break
        paired = set(pairs.values())
        free = _by_unique_name((spell(name), each) for name, each in by_name.items() if each not in paired)
        for name, slot in _by_unique_name((name and spell(name), each) for name, each in names).items():
            if slot not in pairs and name in free:
                pairs[slot] = free[name]
    # Names that have nothing in common, as with another wrapper's prefix, say nothing.
    names_count = not {each.name for each in live}.isdisjoint(by_name)

    def is_anonymous(slot: Slot) -> bool:
        return id(slot.parameter) not in matcher.orphans and not (names_count and slot.name in unique)

    unique = {*by_name, *_by_unique_name((each.name, each) for each in live)}
    taken = {*pairs, *pairs.values(), *known}
    for group in {each.group for each in live}:
        ours, theirs = (
            [each for each in slots if each.group == group and each not in taken and is_anonymous(each)]
            for slots in (live, stored)
        )
        if len(ours) == len(theirs):
            pairs.update(zip(ours, theirs, strict=True))
            _warn_of_another_order(ours, theirs, matcher)
    return pairs


def _unwrapped(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in WRAPPED_CHILDREN)


def _warn_of_another_order(ours: list[Slot], theirs: list[Slot], matcher: Matcher) -> None:
    """Shapes do not show that two weights have changed places, if they are alike."""
    context = matcher.context
    if any(id(each.parameter) in matcher.moved for each in ours):
        context.warn_once("order", _BY_POSITION)
    elif any(each.parameter is not None for each in theirs):
        imported = (name for name in context.packages if name in sys.modules)  # As a live model's library is.
        if upgraded := upgraded_among(imported, context):
            context.warn_once("order", _WITHOUT_ITS_MODEL.format(" and ".join(upgraded)))


def _by_unique_name(named: Iterable[tuple[str | None, Slot]]) -> dict[str, Slot]:
    """Two models in one optimizer may each have a `weight`."""
    found: dict[str | None, Slot | None] = {}
    for name, slot in named:
        found[name] = None if name in found else slot
    return {name: slot for name, slot in found.items() if name and slot}
