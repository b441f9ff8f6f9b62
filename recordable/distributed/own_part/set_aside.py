"""Stored values that belong to one stage or rank, and that are left alone if no rank is that one any more."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from recordable.distributed.own_part.claims import Standing
from recordable.engine.codec import ABSENT
from recordable.engine.match import TreeMatcher
from recordable.format.holders import Attribute
from recordable.format.nodes import is_plain, view_of
from recordable.format.records import Node, Record, Tagged, gap_in
from recordable.format.scan import scan
from recordable.paths import TreePath


class _Slot(NamedTuple):
    """An attribute, among those of the live object and of its node."""

    live: Mapping[str, Any]
    stored: Any
    name: str


class SetAside:
    def __init__(self, matcher: TreeMatcher, rank: int | None) -> None:
        """`rank` is None in a job of another size than the one that saved."""
        self._matcher, self._rank = matcher, rank
        self._record = Record(matcher.context.checkpoint.records, matcher.context.checkpoint.root_path)
        self._differing: list[tuple[_Slot, Attribute, TreePath]] = []
        self._parts: list[_Slot] = []
        self._state_dicts: list[Node] = []

    def gap(self, live: object) -> Tagged:
        """Return a node that stands for the live value, also inside something that is built anew."""
        self._matcher.stand_in(live, gap := gap_in(self._record, "it is another rank's"))
        return gap

    def leave(self, live: Mapping[str, Any], stored: Any, name: str) -> None:
        """Have an attribute stay as the live object has it, or lacks it."""
        if name in live:
            stored[name] = self.gap(live[name])
        else:
            stored.pop(name, None)

    def note_state_dict(self, node: Node) -> None:
        self._state_dicts.append(node)

    def note_attributes(
        self, live: Mapping[str, Any], stored: Node, differing: Sequence[Attribute], path: TreePath
    ) -> None:
        """Until the ranks know better, each is taken for the one of its number."""
        for attribute in differing:
            self._differing.append(
                (slot := _Slot(live, stored, attribute.name), attribute, (*path, slot.name))
            )
            self._put(slot, attribute, frozenset([] if self._rank is None else [self._rank]))

    def note_parts(self, live: Mapping[str, Any], stored: Node, name: str) -> None:
        """Beside a `state_dict`, the target has a list of another length, as when a rank runs more stages now."""
        self._parts.append(_Slot(live, stored, name))

    def choose_attributes(self, standing: Standing) -> None:
        for slot in self._parts:
            arrays = scan([slot.stored[slot.name]]).arrays
            if arrays and self._restated.issuperset(map(_elements, arrays)):
                self.leave(*slot)
        for slot, attribute, path in self._differing:
            if not self._put(slot, attribute, standing.former if standing.is_certain else frozenset()):
                self.report([value for _, value in attribute.values], path)

    def _put(self, slot: _Slot, attribute: Attribute, former: frozenset[int]) -> bool:
        """Give it the value that these ranks had, if they had just one. Return whether they had."""
        first, *others = [value for ranks, value in attribute.values if ranks & former] or [ABSENT]
        if first is ABSENT or not all(is_plain(each) and each == first for each in others):
            self.leave(*slot)
            return False
        slot.stored[slot.name] = first
        return True

    def report(self, nodes: Sequence[Node], path: TreePath) -> None:
        """Name what is left alone, unless a restore leaves it anyway, or a `state_dict` has its tensors too."""
        scope, arrays = self._matcher.scope, scan(nodes).arrays
        is_lost = any(_elements(each) not in self._restated for each in arrays)
        if (is_lost or scope.attributes) and scope.selection.may_include(path):
            self._matcher.different(path)

    @functools.cached_property
    def _restated(self) -> set[Hashable]:
        return set(map(_elements, scan(self._state_dicts).arrays))


def _elements(array: Tagged) -> Hashable:
    return view_of(array) or id(array)
