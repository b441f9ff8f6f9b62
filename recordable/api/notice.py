"""The one warning of a restore: what it leaves in a way that could change results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from recordable.codecs.python.sharing import is_optimizer_like
from recordable.engine.codec import ABSENT
from recordable.engine.holdings import Holdings, holders_of
from recordable.engine.live import (
    entries_of,
    is_array,
    is_immutable,
    is_module,
    is_trained,
    is_unchanged,
)
from recordable.engine.registry import codec_for
from recordable.engine.report import Outcome, Replacement
from recordable.format.tags import Kind
from recordable.logs import listed
from recordable.paths import TreePath, show

_FLAGS = {"training", "_metadata", "_is_hf_initialized", "_no_reinit", "_weight_conversions", "name_or_path"}
"""Attributes that are reported but never warned of: the mode, which every loop sets, and libraries' bookkeeping."""


def notice(outcome: Outcome, target: object, *, attributes: bool, is_resume: bool = False) -> str:
    """Return the warning, which is empty if there is no need for one."""
    sentences, places, holds = [], Places(target), Holdings()
    if outcome.unused_weights:
        sentences.append(
            "No parameter was restored, because the target has none of these stored names: "
            f"{_listed(outcome.unused_weights)}. If the target is one of them, name it with `at`. If names have "
            "changed, map them with `rename`."
        )
    if kept := _by_weight(outcome.different, places):
        sentences.append(f"These are not as they were saved: {_listed(kept)}.")
        if not attributes and any(_is_attribute_of_a_module(places, path) for path in kept):
            sentences.append("A module keeps its own attributes, unless you pass attributes=True.")
    if replaced := [each.path for each in outcome.replaced if _may_go_stale(each, holds)]:
        sentences.append(
            f"These were replaced by new objects: {_listed(replaced)}. A variable that points at the old one is "
            "out of date, so read them from the state again."
        )
    if outcome.overwritten:
        sentences.append(
            f"The script has changed these settings, but the saved values were restored: "
            f"{_listed(outcome.overwritten)}. To keep a new value, set it after `resume`."
        )
    if outcome.changed_code:
        sentences.append(outcome.changed_code)
    if is_resume and (copies := _copied_states(target)):
        sentences.append(
            f"These are copies from `state_dict()`, so filling them changed nothing else: {_listed(copies)}. Put "
            "the objects themselves in the state, or hand the copies to `load_state_dict`."
        )
    return " ".join(sentences)


def _listed(paths: Sequence[TreePath]) -> str:
    return listed(list(dict.fromkeys(map(show, paths))))


def _by_weight(paths: Sequence[TreePath], places: Places) -> list[TreePath]:
    """Tensors and optimizers come first, and bookkeeping not at all."""
    values = {path: places.along(path)[-1] for path in paths if not (path and path[-1] in _FLAGS)}
    weighty = {path: value for path, value in values.items() if codec_for(type(value)).tag != "torch.device"}
    has_tensors = holders_of(lambda each: is_array(each) or is_optimizer_like(each), enters_state=True)
    return sorted(weighty, key=lambda path: (path[-1:] == ("requires_grad",), not has_tensors(weighty[path])))


def _is_attribute_of_a_module(places: Places, path: TreePath) -> bool:
    *holders, value = places.along(path)
    return any(map(_keeps_attributes, holders)) and (path[-1] == "requires_grad" or not is_trained(value))


def _keeps_attributes(holder: object) -> bool:
    """A Keras model is a module on the torch back end, but it is restored whole."""
    return is_module(holder) and codec_for(type(holder)).declared.kind is not Kind.OPAQUE


class Places:
    """Looks up paths in the target. A great many may pass through one long container."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._tables: dict[TreePath, list[Mapping[Any, Any]]] = {}

    def along(self, path: TreePath) -> list[Any]:
        """Return the live values on the way to a path, up to the tensor or optimizer that it ends inside."""
        values = [self._target]
        for depth, key in enumerate(path):
            codec = codec_for(type(value := codec_for(type(values[-1])).unwrap(values[-1])))
            if is_array(value) or codec.tag == "torch.optimizer":
                break
            if (place := path[:depth]) not in self._tables:
                own = getattr(value, "__dict__", {})
                inner = (each for each in own.values() if type(each) is dict)
                self._tables[place] = [entries_of(value) or {}, own, *inner]
            values.append(next((table[key] for table in self._tables[place] if key in table), ABSENT))
        return values


def _may_go_stale(replacement: Replacement, holds: Holdings) -> bool:
    """Data that is deep in the state is reached through its holder, and an equal object is as good as new."""
    path, old, new = replacement
    if holds.weights(old):  # A weight on the meta device gives way to the one that it was tied to.
        return getattr(old, "is_meta", None) is not True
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
