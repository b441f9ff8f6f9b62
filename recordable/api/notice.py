"""The one warning of a restore: what it leaves in a way that could change results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from recordable.engine.codec import ABSENT
from recordable.engine.live import (
    entries_of,
    holds_state,
    holds_weights,
    is_array,
    is_immutable,
    is_unchanged,
)
from recordable.engine.registry import codec_for
from recordable.engine.report import Outcome, Replacement
from recordable.logs import listed
from recordable.paths import TreePath, show

FLAGS = {"training"}
"""Attributes that are reported but never warned of. Every loop sets the mode itself. Plugins add theirs."""


def notice(outcome: Outcome, target: object, *, attributes: bool, is_resume: bool = False) -> str:
    """Return the warning, which is empty if there is no need for one."""
    sentences = []
    if kept := _by_weight(outcome.different, target):
        remedy = "" if attributes else " If they are attributes that training changes, pass attributes=True."
        sentences.append(f"These are not as they were saved: {_listed(kept)}.{remedy}")
    if replaced := [each.path for each in outcome.replaced if _may_go_stale(each)]:
        sentences.append(
            f"These were replaced by new objects: {_listed(replaced)}. A variable that points at the old one is "
            "out of date, so read them from the state again."
        )
    if outcome.overwritten:
        sentences.append(
            f"This job sets these otherwise than the last, but got the saved values back: "
            f"{_listed(outcome.overwritten)}. To keep a new value, set it after `resume`, or pass it in `exclude`."
        )
    if is_resume and (copies := _copied_states(target)):
        sentences.append(
            f"These are copies from `state_dict()`, so filling them changed nothing else: {_listed(copies)}. Put "
            "the objects themselves in the state, or hand the copies to `load_state_dict`."
        )
    return " ".join(sentences)


def _listed(paths: Sequence[TreePath]) -> str:
    return listed(list(dict.fromkeys(map(show, paths))))


def _by_weight(paths: Sequence[TreePath], target: object) -> list[TreePath]:
    """Tensors and optimizers come first, and bookkeeping not at all."""
    values = {path: _at(target, path) for path in paths if not (path and path[-1] in FLAGS)}
    weighty = {path: value for path, value in values.items() if codec_for(type(value)).tag != "torch.device"}
    return sorted(weighty, key=lambda path: (path[-1:] == ("requires_grad",), not holds_state(weighty[path])))


def _at(value: Any, path: TreePath) -> Any:
    """Return the live value at a path, or the last tensor or optimizer on the way if the path ends inside one."""
    for key in path:
        codec = codec_for(type(value := codec_for(type(value)).unwrap(value)))
        if is_array(value) or codec.tag == "torch.optimizer":
            break
        own = getattr(value, "__dict__", {})
        tables = (entries_of(value) or {}, own, *(each for each in own.values() if type(each) is dict))
        value = next((table[key] for table in tables if key in table), ABSENT)
    return value


def _may_go_stale(replacement: Replacement) -> bool:
    """Data that is deep in the state is reached through its holder, and an equal object is as good as new."""
    path, old, new = replacement
    if holds_weights(old):
        return True
    if is_array(old):
        return len(path) == 1 and old.ndim > 0 and 0 not in old.shape
    is_deep_data = len(path) > 1 and type(old) in (dict, list, set)
    return not (is_deep_data or is_immutable(old) or is_unchanged(old, new))


def _copied_states(value: object, path: TreePath = ()) -> list[TreePath]:
    """A module's `state_dict` shares its memory. An optimizer's, a scheduler's and a scaler's do not."""
    if not isinstance(value, dict) or len(path) > 3:
        return []
    if any(value.keys() >= keys for keys in _STATE_DICT_KEYS):
        return [path]
    return [found for key, each in dict.items(value) for found in _copied_states(each, (*path, key))]


_STATE_DICT_KEYS = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"scale", "growth_factor"})
