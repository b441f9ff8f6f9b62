"""What to tell a user whose checkpoint does not fit the target."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from recordable.api.notice import Places
from recordable.engine.codec import MISSING, UNEXPECTED
from recordable.engine.decoder import TreeDecoder
from recordable.engine.live import entries_of, is_array, is_module
from recordable.engine.match import TreeMatcher
from recordable.engine.plan import RestorePlan
from recordable.errors import MismatchError
from recordable.format.nodes import children, has_kind, is_plain, is_tensor
from recordable.format.records import Node, follow
from recordable.format.tags import Kind
from recordable.logs import listed, warn
from recordable.paths import Selector, TreePath, show
from recordable.selection import Selection

T = TypeVar("T")

_FEW_LINES = 4
_MOST_TRIALS = 30


def check_fit(matcher: TreeMatcher, at: Selector | None) -> None:
    """Raise for all mismatches at once."""
    plan = matcher.plan
    problems = list(plan.problems)
    if matcher.scope.is_strict:
        problems += [(path, MISSING) for path in plan.missing]
        problems += [(path, UNEXPECTED) for path in plan.unexpected]
    if not problems:
        _warn_if_no_weight_fits(matcher)
        return
    lines = list(dict.fromkeys(f"  {show(path)}: {problem}\n" for path, problem in problems))
    advice = None if _count_tensors(plan) else _advise_another_level(matcher, at.parts if at else ())
    if advice and len(lines) > _FEW_LINES:
        lines[_FEW_LINES - 1 :] = [f"  and {len(lines) - _FEW_LINES + 1} more\n"]
    raise MismatchError(
        "The checkpoint does not fit the target, which is unchanged:\n" + "".join(lines),
        path=show(problems[0][0]),
        remedy=advice or _remedy(plan),
    )


def _remedy(plan: RestorePlan) -> str:
    if any(not path for path, _ in plan.problems):
        return "Pass the kind of object that was saved, or name a part of the checkpoint with `at`."
    if plan.problems:
        return "Build the target as it was saved, or leave these parts out with `exclude`."
    renaming = "Map changed names with `rename`. " if plan.missing and plan.unexpected else ""
    return f"{renaming}Choose parts with `only` or `exclude`; strict=False allows missing and extra names."


def _warn_if_no_weight_fits(matcher: TreeMatcher) -> None:
    """`strict=False` is for a few names that differ, and must not hide that all do."""
    plan = matcher.plan
    if plan.missing and plan.unexpected and not _count_tensors(plan):
        places = Places(plan.roots[0].live)
        missing = (places.along(path)[-1] for path in plan.missing)
        if any(is_array(each) or matcher.holds.weights(each) for each in missing):
            warn(
                f"No weights were restored, because the target has none of the stored names: "
                f"{listed(list(map(show, plan.unexpected)))}. If it is one of these entries, name that with `at`. "
                "If the names have changed, map them with `rename`."
            )


def _advise_another_level(matcher: TreeMatcher, start: TreePath) -> str | None:
    """The target may be one entry of the checkpoint, or the checkpoint one entry of the target."""
    root = matcher.plan.roots[0]
    stored = _below(root.node, lambda node: _stored_entries(node, root.live))
    if paths := _best({(*start, *path): _try(root.live, node, matcher) for path, node in stored}):
        fix = "give `resume` the whole state, or call `restore` with" if matcher.scope.is_resume else "pass"
        return f"The target corresponds to one entry of the checkpoint, so {fix} {_either(paths, 'at=')}."
    live = _below(root.live, lambda value: _live_entries(value, matcher))
    if paths := _best({path: _try(each, root.node, matcher) for path, each in live}):
        return f"The checkpoint corresponds to the target's entry {_either(paths)}, so pass that by itself."
    return None


def _either(paths: list[TreePath], prefix: str = "") -> str:
    return " or ".join(f"{prefix}{show(path)!r}" for path in paths[:3])


class _Fit(NamedTuple):
    is_exact: bool
    tensors: int


_NO_FIT = _Fit(False, 0)


def _try(live: object, node: Node, failed: TreeMatcher) -> _Fit:
    scope = dataclasses.replace(failed.scope, selection=Selection(), is_whole=False)
    trial = TreeMatcher(failed.context, scope, TreeDecoder(failed.context, device="cpu"))
    try:
        plan = trial.match_all([(live, node)])
    except Exception:  # This is a guess, whose failure must not take the place of the user's error.
        return _NO_FIT
    return _Fit(not (plan.problems or plan.missing or plan.unexpected), _count_tensors(plan))


def _best(fits: Mapping[TreePath, _Fit]) -> list[TreePath]:
    """Of those that fit best, the nearest to the root: an optimizer is also inside its scheduler."""
    best = max(fits.values(), default=_NO_FIT)
    paths = [path for path, fit in fits.items() if fit == best != _NO_FIT]
    return [path for path in paths if len(path) == len(paths[0])]


def _count_tensors(plan: RestorePlan) -> int:
    return sum(is_array(each.live) for each in (*plan.matches.values(), *plan.referred.values()))


def _below(root: T, entries: Callable[[T], Mapping[Any, T]]) -> Iterator[tuple[TreePath, T]]:
    """Yield the entries that are nearest to the root."""

    def breadth_first() -> Iterator[tuple[TreePath, T]]:
        queue = deque[tuple[TreePath, T]]([((), root)])
        while queue:
            path, value = queue.popleft()
            queue += (found := [((*path, key), each) for key, each in entries(value).items()])
            yield from found

    return itertools.islice(breadth_first(), _MOST_TRIALS)


def _stored_entries(node: Node, target: object) -> dict[Any, Node]:
    named = {key: follow(each) for key, each in children(node) if isinstance(key, str | int)}
    return {
        key: each
        for key, each in named.items()
        if not (is_plain(each) or has_kind(each, Kind.GAP)) and (is_array(target) or not is_tensor(each))
    }


def _live_entries(value: Any, matcher: TreeMatcher) -> dict[Any, Any]:
    found = dict(value.named_children()) if is_module(value) else entries_of(value) or {}
    return {key: each for key, each in found.items() if matcher.holds.state(each)}
