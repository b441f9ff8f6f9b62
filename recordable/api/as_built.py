"""The state as the script built it, before a resume filled it.

A resume sets everything back to the saved values, also a rate or a limit that the user has just changed. To
tell such a setting from a counter that training has moved, each step stores a note of how its job built them.
"""

from __future__ import annotations

import argparse
import hashlib
import re
import time
import weakref
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from recordable.engine.codec import has_state_dict
from recordable.engine.live import entries_of, is_array, is_module, reachable
from recordable.engine.registry import codec_by_type, codec_for
from recordable.engine.report import Outcome
from recordable.format.nodes import PLAIN
from recordable.format.tags import Kind
from recordable.names import full_classname, importable_name
from recordable.paths import TreePath, show

MOST_SETTINGS = 1000
_MOST_ITEMS = 200
"""A longer container is data."""
_MOST_VISITS = 100_000
_RECENT_SECONDS = 3600
_CONFIG_CLASS = re.compile(r"Config|Arguments$|Args$|Settings$|Options$|Hyperparameters$")
_CONFIG_KEYS = ("config", "cfg", "conf", "args", "hparams", "hyperparameters", "settings", "options", "flags")


@dataclass(frozen=True)
class Setting:
    digest: str = ""
    is_in_config: bool = False
    is_stored: bool = True
    """Inside an object that saves itself, that is not known."""


def settings_of(
    state: object, *, attributes: bool, among: Container[TreePath] | None = None
) -> dict[TreePath, Setting]:
    """Return the numbers, strings and flags that a resume can overwrite, the shallowest first.

    With `among`, return whatever is at these paths, which include all the paths above them.
    """
    found: dict[TreePath, Setting] = {}
    queue, seen = deque[tuple[TreePath, object, Setting]]([((), state, Setting())]), dict[int, object]()
    while queue and (among is not None or len(found) < MOST_SETTINGS) and len(seen) < _MOST_VISITS:
        path, value, blank = queue.popleft()
        if (text := _text(value)) is not None:
            if among is not None or not _is_clock_reading(value):
                found[path] = replace(blank, digest=_digest(f"{show(path)}={text}"))
            continue
        if among is not None:  # What was `None` may be an array by now.
            found[path] = blank
        if not (is_array(value) or id(value) in seen):
            seen[id(value)] = value
            saves_itself = _saves_itself(value)
            is_config = _is_config(path, value) or (blank.is_in_config and not saves_itself)
            inner = Setting(
                is_in_config=is_config and not has_state_dict(value),
                is_stored=blank.is_stored and not saves_itself,
            )
            below = (((*path, key), each) for key, each in _parts(value, attributes) if type(key) in PLAIN)
            queue += [(place, each, inner) for place, each in below if among is None or place in among]
    return found


def _parts(value: Any, attributes: bool) -> Iterator[tuple[Any, Any]]:
    value = codec_for(type(value)).unwrap(value)
    codec = (codec_by_type if _saves_itself(value) else codec_for)(type(value))
    if len(items := codec.settings(value)) <= _MOST_ITEMS or is_module(value):
        is_kept = is_module(value) and not attributes
        yield from ((key, each) for key, each in items.items() if not (is_kept and _text(each) is not None))


def _saves_itself(value: object) -> bool:
    return codec_for(type(codec_for(type(value)).unwrap(value))).declared.kind is Kind.CUSTOM_SAVE


def _is_clock_reading(value: object) -> bool:
    """A start time is another in every job, and is meant to get its saved value back."""
    if isinstance(value, datetime):
        return value.microsecond != 0
    if type(value) is not float or value < 1 or value == round(value, 2):
        return False
    return any(0 <= clock() - value < _RECENT_SECONDS for clock in (time.time, time.perf_counter))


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
        self._ignored: dict[TreePath, tuple[Setting, str]] = {}
        """Overwritten settings, each with the value that it got, and the digest that the last job noted."""
        self.names = {
            name
            for each in reachable(state, enters_state=True)
            for name in (full_classname(type(each)), callable(each) and importable_name(each))
            if name
        }
        """The classes and functions that it holds, which a resume needs no trust for."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a `Run` has none, since this is about the objects that the original resumed."""
        return type(None), ()

    def is_of(self, state: object) -> bool:
        """Whether the state holds the same objects, which a job that goes back to a step has trained since."""
        now = list(map(id, _objects_in(state)))
        return bool(now) and now == [id(each()) for each in self._entries]

    def note_overwritten(self, state: object, outcome: Outcome) -> list[TreePath]:
        """Remember and return the settings that this job built otherwise than the last, and that the resume set."""
        now, changed_defaults = self._in(state), set(outcome.changed_defaults)
        for path, built in self._settings.items():
            got, earlier = now.get(path, Setting()), outcome.note.get(_digest(show(path)))
            is_suspect = built.is_in_config or path in changed_defaults
            is_changed = earlier != built.digest if earlier else is_suspect
            if is_changed and got.digest != built.digest:
                self._ignored[path] = got, earlier or got.digest
        return list(self._ignored)

    def note(self, state: object) -> dict[TreePath, tuple[str, str]]:
        """Return digests of the path and of the built value, for each setting that the state still has.

        While the script goes on with an overwritten value, the last job's note stands, so the next is warned too.
        """
        note = {}
        for path, now in self._in(state).items():
            got, earlier = self._ignored.get(path, (None, ""))
            if (built := self._settings.get(path)) and built.is_stored and now.is_stored:
                note[path] = _digest(show(path)), earlier if now == got else built.digest
        return note

    def _in(self, state: object) -> dict[TreePath, Setting]:
        return settings_of(state, attributes=self._attributes, among=self._paths)
