"""Stored values that belong to one stage or rank, and that are left alone if no rank is that one any more."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from recordable.distributed.own_part.claims import Standing
from recordable.engine.match import TreeMatcher
from recordable.format.holders import Attribute
from recordable.format.records import Node, Record, Tagged, gap_in, is_plain, view_of
from recordable.format.scan import scan
from recordable.paths import TreePath


class SetAside:
    def __init__(self, matcher: TreeMatcher, rank: int | None) -> None:
        """`rank` is None in a job of another size than the one that saved."""
        self._matcher, self._rank = matcher, rank
        self._record = Record(matcher.context.checkpoint.records, matcher.context.checkpoint.root_path)
        self._attributes: list[tuple[Any, Attribute, TreePath]] = []
        self._parts: list[tuple[Any, str]] = []
        self._state_dicts: list[Node] = []

    def gap(self) -> Tagged:
        return gap_in(self._record, "it is another rank's")

    def note_state_dict(self, node: Node) -> None:
        self._state_dicts.append(node)

    def note_attributes(self, table: Node, differing: Sequence[Attribute], path: TreePath) -> None:
        """Until the ranks know better, each is taken for the one of its number."""
        for attribute in differing:
            self._attributes.append((table, attribute, (*path, attribute.name)))
            self._put(table, attribute, frozenset([] if self._rank is None else [self._rank]))

    def note_parts(self, table: Any, name: str) -> None:
        """Beside a `state_dict`, the target has a list of another length, as when a rank runs more stages now."""
        self._parts.append((table, name))

    def choose_attributes(self, standing: Standing) -> None:
        for table, name in self._parts:
            arrays = scan([table[name]]).arrays
            if arrays and self._restated.issuperset(map(_elements, arrays)):
                table[name] = self.gap()
        for table, attribute, path in self._attributes:
            if not self._put(table, attribute, standing.former if standing.is_certain else frozenset()):
                self.report([value for _, value in attribute.values], path)

    def _put(self, table: Any, attribute: Attribute, former: frozenset[int]) -> bool:
        """Give it the value that these ranks had, if they had just one. Return whether they had."""
        values = [value for ranks, value in attribute.values if ranks & former]
        is_one = bool(values) and all(
            each is values[0] or (is_plain(each) and each == values[0]) for each in values
        )
        table[attribute.name] = values[0] if is_one else self.gap()
        return is_one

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
