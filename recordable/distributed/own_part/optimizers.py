"""Cut a stored optimizer down to this rank's parameters, in the groups that its live optimizer has them in."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordable.distributed.own_part.claims import Claims, Entry, Lack, Place, Standing
from recordable.distributed.own_part.saved import SavedParts
from recordable.distributed.own_part.schedulers import Rates
from recordable.distributed.own_part.set_aside import SetAside
from recordable.distributed.own_part.weights import LiveWeights
from recordable.engine.match import TreeMatcher
from recordable.engine.registry import codec_for
from recordable.format.nodes import has_field
from recordable.format.optimizers import StoredOptimizer, StoredSlot
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath

_SLOT = Entry(holders=None, is_structure=True)
_UNNAMED = (
    "its parameters were on several ranks, and only their names say which is which; restore their model in the "
    "same call, or give the optimizer `named_parameters()`"
)


class _LiveSlot(NamedTuple):
    group: int
    position: int


@dataclass
class _Pair:
    live: Any
    """An optimizer, or its `state_dict`."""
    stored: StoredOptimizer
    path: TreePath
    place: Place
    is_held: bool
    """Whether it is beside another object's `state_dict`, where nothing has to fit."""
    found: dict[StoredSlot, _LiveSlot] = field(default_factory=dict)
    dropped: set[StoredSlot] = field(default_factory=set)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return _part(self.live, "param_groups") or []


def _part(optimizer: Any, name: str) -> Any:
    return optimizer.get(name) if type(optimizer) is dict else getattr(optimizer, name, None)


class OptimizerParts:
    def __init__(self, claims: Claims, saved: SavedParts, aside: SetAside, matcher: TreeMatcher) -> None:
        self._claims, self._saved, self._aside, self._matcher = claims, saved, aside, matcher
        self.rates = Rates()
        self._pairs: list[_Pair] = []

    def add(self, live: Any, node: Node, path: TreePath, place: Place, *, is_held: bool) -> bool:
        """Take in an optimizer, or the `state_dict` of one. Return False for anything else."""
        groups = _part(live, "param_groups") if has_field(node, "params") or type(node) is dict else None
        if not (isinstance(groups, list) and all(type(each) is dict and "params" in each for each in groups)):
            return False
        if stored := StoredOptimizer.of(node):
            self._pairs.append(_Pair(live, stored, path, place, is_held))
        return stored is not None

    def claim(self, weights: LiveWeights) -> None:
        for pair in self._pairs:
            known: dict[Hashable, _LiveSlot] = {}
            for number, group in enumerate(pair.groups):
                for position, parameter in enumerate(group["params"]):
                    name = group["param_names"][position] if group.get("param_names") else None
                    known |= dict.fromkeys(weights.keys_of_live(parameter, name), _LiveSlot(number, position))
            taken = set()
            for index, slot in enumerate(pair.stored.slots):
                place = (*pair.place, "params", index)
                if (live := known.get(weights.key_of_stored(slot.parameter, slot.name))) is None:
                    self._claims.lacking[place] = Lack(_SLOT, functools.partial(pair.dropped.add, slot))
                    continue
                self._claims.held[place] = _SLOT
                if live in taken and self._saved.is_pooled(pair.stored.node):
                    pair.dropped.add(slot)  # Each stage had a copy of a tied weight.
                else:
                    pair.found[slot] = live
                taken.add(live)

    def cut(self, standing: Standing) -> None:
        for pair in self._pairs:
            stored, is_pooled = pair.stored, self._saved.is_pooled(pair.stored.node)
            is_complete = len(pair.found) >= sum(len(group["params"]) for group in pair.groups)
            if (
                (is_pooled or pair.dropped)
                and not is_complete
                and (pair.is_held or not stored.is_in_torchs_form)
            ):
                self._set_aside(pair)
            elif is_pooled and not (pair.found or is_complete):
                if self._matcher.scope.selection.may_include(pair.path):
                    self._matcher.mismatch(pair.live, pair.path, _UNNAMED)
            else:
                stored.drop_state([*pair.dropped, *self._kept_by_others(pair, standing)])
                if is_pooled or pair.dropped:
                    stored.regroup(groups := _regrouped(pair))
                    self.rates.follow(stored.node, len(stored.sizes), [number for number, _ in groups])
        self.rates.cut()

    def _set_aside(self, pair: _Pair) -> None:
        """With no telling which parameter is which, only a `state_dict` that goes by names is of use."""
        if not isinstance(node := pair.stored.node, Tagged):
            return
        self._aside.report([node.get("attributes")], pair.path)
        if pair.stored.is_in_torchs_form:
            node.replace_with(self._aside.gap(pair.live))
            self._matcher.stand_in(pair.live, node)
            return
        node.fields["params"] = []
        for name in list(node.get("attributes", ())):
            self._aside.leave(vars(pair.live), node["attributes"], name)

    def _kept_by_others(self, pair: _Pair, standing: Standing) -> list[StoredSlot]:
        """State that only some holders of a parameter had goes back to just those, if the job is as it was."""
        if not standing.is_same_job or codec_for(type(pair.live)).is_shared_out:
            return []
        holders = ((slot, self._saved.holders(pair.stored.state, slot.key)) for slot in pair.found)
        return [slot for slot, ranks in holders if ranks and not standing.is_own(ranks)]


def _regrouped(pair: _Pair) -> list[tuple[int, list[StoredSlot]]]:
    """Return, for each live group, a stored group for its settings and the stored slots of its parameters.

    Stored as [a, c], [b, d] and live as [d], [c], that is (1, [d]), (0, [c]) if `a` and `b` are other ranks'.
    A slot that fits no live group comes in a further one, for the match to report.
    """
    stored, last = pair.stored, len(pair.stored.sizes) - 1
    members: list[list[StoredSlot]] = [[] for _ in pair.groups]
    strays = [slot for slot in stored.slots if slot not in pair.found and slot not in pair.dropped]
    for slot, live in sorted(pair.found.items(), key=lambda each: each[1]):
        others = members[live.group]
        fits = not others or stored.have_same_settings(others[0].group, slot.group)
        (others if fits else strays).append(slot)
    sources = [slots[0].group if slots else min(number, last) for number, slots in enumerate(members)]
    for slot in strays:
        if slot.group not in sources:
            sources.append(slot.group)
            members.append([])
        members[sources.index(slot.group)].append(slot)
    return list(zip(sources, members, strict=True))
