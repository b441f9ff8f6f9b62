"""Find the live arrays that lack their stored values after a restore, because another shares their memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from recordable.engine.elements import Elements, runs
from recordable.engine.fill import wanted_by
from recordable.engine.live import are_equal_arrays, elements_of
from recordable.engine.match import TreeMatcher
from recordable.engine.plan import CopyInto, Overwrite, Update
from recordable.engine.unpack import unpack
from recordable.paths import TreePath


class _FromMemory(NamedTuple):
    """An `Overwrite`, with the array that it copied."""

    path: TreePath
    live: Any
    source: Any


def overwritten(
    copies: Iterable[CopyInto], calls: Iterable[tuple[Update, list[Any]]], matcher: TreeMatcher
) -> list[TreePath]:
    """Return their paths. Only the arrays that are at risk are compared, and read again for that."""
    writes: list[tuple[Elements, CopyInto | _FromMemory]] = [
        (copy.elements, copy) for copy in copies if copy.elements and copy.node.array
    ]
    writes += [
        (update.elements, _FromMemory(update.path, *arguments))
        for update, arguments in calls
        if isinstance(update, Overwrite) and update.elements
    ]
    reported = set(matcher.plan.different)  # Such as those that were cast, which cannot be compared.
    doubtful = [each for each in _at_risk(writes) if each.path not in reported]
    found = [
        e.path for e in doubtful if isinstance(e, _FromMemory) and not are_equal_arrays(e.live, e.source)
    ]
    wanted = [wanted_by(each) for each in doubtful if isinstance(each, CopyInto)]
    stored = unpack(wanted, matcher.context.checkpoint, transient=True)
    return found + [copy.path for copy, array in stored if not are_equal_arrays(copy.live, array)]


def _at_risk(writes: Iterable[tuple[Elements, CopyInto | _FromMemory]]) -> Iterator[CopyInto | _FromMemory]:
    """Views that overlap, as `w` and `w.T` do, are safe only if their sources overlap in the same way."""
    for group in runs((*each[0].bounds(), each[0].layout.device, each) for each in writes):
        if len(group) > 1 or group[0][0].layout.may_repeat:
            keys = {_likeness(*each) for each in group}
            if len(keys) > 1 or None in keys:
                yield from (write for _, write in group)


def _likeness(ours: Elements, write: CopyInto | _FromMemory) -> Hashable:
    if isinstance(write, CopyInto):
        return ours.likeness_to_stored(wanted_by(write).stored)
    return (theirs := elements_of(write.source)) and ours.likeness_to(theirs)
