"""After a restore has failed to match: is the target one entry of the checkpoint, or the other way round?"""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from recordable.engine.decoder import TreeDecoder
from recordable.engine.live import entries_of, is_array, is_module
from recordable.engine.match import TreeMatcher
from recordable.engine.plan import RestorePlan
from recordable.engine.registry import codec_for
from recordable.format.nodes import children, has_kind, is_plain, is_tensor
from recordable.format.records import Node, follow
from recordable.format.scan import leads_to_state, scan
from recordable.format.tags import Kind
from recordable.paths import TreePath
from recordable.selection import Selection

T = TypeVar("T")

_MOST_TRIALS, _MOST_NAMED, _MOST_ENTRIES = 30, 3, 100


class Guess(NamedTuple):
    paths: list[TreePath]
    is_exact: bool
    is_in_target: bool


class _Fit(NamedTuple):
    is_exact: bool
    tensors: int


_NO_FIT = _Fit(False, 0)


def guess_level(failed: TreeMatcher) -> Guess | None:
    """Match the entries of either side with the whole other side. Nothing live changes."""
    plan = failed.plan
    has_unused = plan.unexpected or any(not path for path, _ in plan.problems)
    if not has_unused or _fitting_tensors(plan):
        return None
    target, root = plan.roots[0].live, plan.roots[0].node
    stored = _nearest(root, lambda node: _stored_candidates(node, target, failed))
    if guess := _best({path: _try(target, node, failed) for path, node in stored}, is_in_target=False):
        return guess
    live = _nearest(target, lambda value: _live_candidates(value, failed))
    guess = _best({path: _try(each, root, failed) for path, each in live}, is_in_target=True)
    return guess if guess and guess.is_exact else None


def named_entries(node: Node) -> dict[Any, Node]:
    return {key: follow(each) for key, each in children(node) if isinstance(key, str | int)}


def has_weights(node: Node) -> bool:
    return not is_plain(node) and (leads_to_state({})(node) or bool(scan([node]).arrays))


def _try(live: object, node: Node, failed: TreeMatcher) -> _Fit:
    # To look into such a node is to load it, which may take long and runs its class's code.
    if has_kind(node := follow(node), Kind.CUSTOM_SAVE, Kind.OPAQUE):
        cls = type(codec_for(type(live)).unwrap(live))
        is_alike = failed.means(node.class_name, cls) if node.class_name else node.tag == codec_for(cls).tag
        if not is_alike:
            return _NO_FIT
    scope = dataclasses.replace(failed.scope, selection=Selection(), is_whole=False)
    trial = TreeMatcher(failed.context, scope, TreeDecoder(failed.context, device="cpu"))
    try:
        plan = trial.match_all([(live, node)])
    except Exception:  # This is a guess, whose failure must not take the place of the user's error.
        return _NO_FIT
    tensors, unfilled = _fitting_tensors(plan), len(plan.problems) + len(plan.missing)
    return _Fit(not (unfilled or plan.unexpected), tensors) if tensors >= unfilled else _NO_FIT


def _fitting_tensors(plan: RestorePlan) -> int:
    refused = {path for path, _ in plan.problems}
    return sum(is_array(each.live) and each.path not in refused for each in plan.matches.values())


def _best(fits: Mapping[TreePath, _Fit], *, is_in_target: bool) -> Guess | None:
    """Of those that fit best, the nearest to the root: an optimizer is also inside its scheduler."""
    if (best := max(fits.values(), default=_NO_FIT)) == _NO_FIT:
        return None
    paths = [path for path, fit in fits.items() if fit == best]
    nearest = [path for path in paths if len(path) == len(paths[0])]
    return Guess(nearest[:_MOST_NAMED], best.is_exact, is_in_target)


def _nearest(root: T, entries: Callable[[T], Mapping[Any, T]]) -> Iterator[tuple[TreePath, T]]:
    def breadth_first() -> Iterator[tuple[TreePath, T]]:
        queue = deque[tuple[TreePath, T]]([((), root)])
        while queue:
            path, value = queue.popleft()
            queue += (found := [((*path, key), each) for key, each in entries(value).items()])
            yield from found

    return itertools.islice(breadth_first(), _MOST_TRIALS)


def _stored_candidates(node: Node, target: object, failed: TreeMatcher) -> dict[Any, Node]:
    def could_fit(each: Node) -> bool:
        if is_plain(each) or has_kind(each, Kind.GAP) or (is_tensor(each) and not is_array(target)):
            return False
        return has_kind(each, Kind.CUSTOM_SAVE, Kind.OPAQUE) or not wants_weights or has_weights(each)

    wants_weights = failed.holds.state(target)
    return _among(named_entries(node), could_fit)


def _live_candidates(value: Any, failed: TreeMatcher) -> dict[Any, Any]:
    value = codec_for(type(value)).unwrap(value)
    entries = dict(value.named_children()) if is_module(value) else entries_of(value) or {}
    return _among(entries, failed.holds.weights)


def _among(entries: Mapping[Any, T], accepts: Callable[[T], bool]) -> dict[Any, T]:
    is_data = len(entries) > _MOST_ENTRIES
    return {} if is_data else {key: each for key, each in entries.items() if accepts(each)}
