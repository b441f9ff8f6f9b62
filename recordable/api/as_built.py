"""The state as the script built it, before a resume filled it.

A resume sets everything back to the saved values, also a rate or a limit that the user has just changed. To
tell such a setting from a counter that training has moved, each step stores a note of how its job built them.
"""

from __future__ import annotations

import argparse
import hashlib
import re
import weakref
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from recordable.engine.codec import has_state_dict
from recordable.engine.live import PLAIN, entries_of, is_array, reachable
from recordable.engine.registry import codec_for
from recordable.engine.report import Outcome
from recordable.format.tags import Kind
from recordable.names import full_classname, importable_name
from recordable.paths import TreePath, show

MOST_SETTINGS = 1000
_MOST_ITEMS = 200
"""A longer container is data."""
_MOST_VISITS = 100_000
_CONFIG_CLASS = re.compile(r"Config|Arguments$|Args$|Settings$|Options$|Hyperparameters$")
_CONFIG_KEYS = ("config", "cfg", "conf", "args", "hparams", "hyperparameters", "settings", "options", "flags")


@dataclass(frozen=True)
class Setting:
    digest: str
    is_in_config: bool


def settings_of(
    state: object, *, attributes: bool, among: Container[TreePath] | None = None
) -> dict[TreePath, Setting]:
    """Return the numbers, strings and flags that a resume can overwrite, the shallowest first.

    With `among`, return whatever is at these paths, which include all the paths above them.
    """
    found: dict[TreePath, Setting] = {}
    queue, seen = deque[tuple[TreePath, object, bool]]([((), state, False)]), dict[int, object]()
    while queue and (among is not None or len(found) < MOST_SETTINGS) and len(seen) < _MOST_VISITS:
        path, value, is_in_config = queue.popleft()
        if (text := _text(value)) is not None:
            found[path] = Setting(_digest(f"{show(path)}={text}"), is_in_config)
            continue
        if among is not None:  # What was `None` may be an array by now.
            found[path] = Setting("", is_in_config)
        if not (is_array(value) or id(value) in seen):
            seen[id(value)] = value
            is_in_config = (is_in_config or _is_config(path, value)) and not has_state_dict(value)
            below = (((*path, key), each) for key, each in _parts(value, attributes) if type(key) in PLAIN)
            queue += [(place, each, is_in_config) for place, each in below if among is None or place in among]
    return found


def _parts(value: Any, attributes: bool) -> Iterator[tuple[Any, Any]]:
    value = codec_for(type(value)).unwrap(value)
    codec = codec_for(type(value))
    if len(items := codec.settings(value)) <= _MOST_ITEMS or codec.declared.kind is Kind.MODULE:
        is_kept = codec.declared.kind is Kind.MODULE and not attributes
        yield from ((key, each) for key, each in items.items() if not (is_kept and _text(each) is not None))


def _text(value: Any) -> str | None:
    """A short list of numbers, such as `betas` or the milestones of a schedule, is one setting."""
    if type(value) in PLAIN or codec_for(type(value)).declared.kind is Kind.VALUE:
        return hex(value) if type(value) is int else repr(value)
    if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        items = entries_of(value) or {}
        has_names = any(isinstance(key, str) for key in items) or (isinstance(value, dict) and not items)
        if not has_names and all(type(each) in PLAIN for each in (*items, *items.values())):
            return repr([(key, _text(each)) for key, each in items.items()])
    return None


def _is_config(path: TreePath, value: object) -> bool:
    is_named_so = bool(_CONFIG_CLASS.search(type(value).__name__))
    return is_named_so or isinstance(value, argparse.Namespace) or (bool(path) and path[-1] in _CONFIG_KEYS)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=6).hexdigest()


def _objects_in(state: object) -> list[object]:
    return [each for each in (state, *(entries_of(state) or {}).values()) if type(each).__weakrefoffset__]


class AsBuilt:
    """What `Run.resume` notes before it changes the state."""

    def __init__(self, state: object, *, attributes: bool) -> None:
        self._attributes, self._entries = attributes, list(map(weakref.ref, _objects_in(state)))
        self._settings = settings_of(state, attributes=attributes)
        self._paths = {path[:depth] for path in self._settings for depth in range(len(path) + 1)}
        self._ignored: dict[TreePath, tuple[Setting | None, str]] = {}
        """Overwritten settings, each with the value that it got, and the digest that the last job noted."""
        self.names = {
            name
            for each in reachable(state, enters_state=True)
            for name in (full_classname(type(each)), callable(each) and importable_name(each))
            if name
        }
        """The classes and functions that it holds, which a resume needs no trust for."""

    def is_of(self, state: object) -> bool:
        """Whether the state holds the same objects, which a job that goes back to a step has trained since."""
        now = list(map(id, _objects_in(state)))
        return bool(now) and now == [id(each()) for each in self._entries]

    def overwritten(self, state: object, outcome: Outcome) -> list[TreePath]:
        """Return the settings that this job built otherwise than the last, and that have other values now."""
        found, now, changed_defaults = [], self._in(state), set(outcome.changed_defaults)
        for path, built in self._settings.items():
            if now.get(path) == built:
                continue
            earlier = outcome.note.get(_digest(show(path)))
            if earlier != built.digest if earlier else built.is_in_config or path in changed_defaults:
                found.append(path)
                self._ignored[path] = now.get(path), earlier or getattr(now.get(path), "digest", "")
        return found

    def note(self, state: object) -> dict[TreePath, tuple[str, str]]:
        """Return digests of the path and of the built value, for each setting that the state still has.

        While the script goes on with an overwritten value, the last job's note stands, so the next is warned too.
        """
        note = {}
        for path, now in self._in(state).items():
            got, earlier = self._ignored.get(path, (None, ""))
            if built := self._settings.get(path):
                note[path] = _digest(show(path)), earlier if now == got else built.digest
        return note

    def _in(self, state: object) -> dict[TreePath, Setting]:
        return settings_of(state, attributes=self._attributes, among=self._paths)
