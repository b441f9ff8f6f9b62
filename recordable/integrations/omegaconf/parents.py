"""What a part of a config, such as `cfg.model`, needs of the configs above it for its interpolations.

Only that is stored with it. The rest may be large, secret or unstorable: Hydra's `instantiate` leaves all the
arguments of a call there.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from omegaconf import ListConfig

from recordable.integrations.omegaconf import private
from recordable.integrations.omegaconf.tree import holders, node_at, plain, walk
from recordable.paths import TreePath

_REFERENCE = re.compile(r"\$\{\s*(?P<dots>\.*)(?P<name>[^${}:]*)(?=(?P<end>[$}:]))")
"""The start of an interpolation: a key up to `}`, a resolver up to `:`, or either up to one nested in it."""


class Parent(NamedTuple):
    """One tree above a part. There are several if a copy was made on the way, which its parent does not hold."""

    config: Any
    needed: set[int]
    keys: TreePath
    """The place in it of the part, or of the parent before it."""
    holds: bool
    """False if what is below is a copy, which knows this parent but is not among its entries."""

    def values(self) -> Any:
        return plain(self.config, self.needed)


def parents_of(part: Any) -> list[Parent]:
    """Innermost first. There are none if no interpolation reaches out of the part."""
    if private.parent_of(part) is None or not (needed := _needed_by(part)):
        return []
    found, lower = [], part
    while (parent := private.parent_of(lower)) is not None:
        *_, (top, keys) = holders(lower)
        if not (holds := top is not lower):
            *_, (top, keys) = holders(parent)
            keys = (*keys, private.key_of(lower))
        found.append(Parent(top, needed, keys, holds))
        lower = top
    return found


def attach(lower: Any, parent: Any, keys: list[Any], holds: bool) -> None:
    """Make a loaded config what a `Parent` was to the one below it."""
    holder = node_at(parent, keys[:-1])
    if holds:
        private.put(holder, keys[-1], lower)
    else:
        private.set_parent(lower, holder, keys[-1])


def _needed_by(part: Any) -> set[int]:
    """Return the ids of the nodes outside it that its interpolations may read, and of those on the way there."""
    own = {id(node): node for _, node in walk(part)}
    read, waiting, needed = set(own), list(own.values()), set[int]()
    while waiting:
        for start, target in _references(waiting.pop()):
            if id(start) not in own:
                needed.update(map(id, _ancestry(part)))
            for _, node in () if target is None else walk(target):
                if id(node) not in read:
                    read.add(id(node))
                    waiting.append(node)
                    needed.update(map(id, _ancestry(node)))
    return needed - own.keys()


def _ancestry(node: Any) -> list[Any]:
    """The node, and its parents up to the root."""
    return [] if node is None else [node, *_ancestry(private.parent_of(node))]


def _references(node: Any) -> Iterator[tuple[Any, Any]]:
    """For each key that a node may look up, yield the config where the search starts, and what it ends in."""
    if not isinstance(text := private.raw(node), str):
        return
    for dots, name, end in _REFERENCE.findall(text):
        above = _ancestry(node)
        if end == ":":
            if private.is_given_the_config(name.strip()):
                yield above[-1], above[-1]
        elif len(dots) < len(above):
            start, steps = above[len(dots) or -1], re.split(r"[.\[\]]", name.strip())
            yield start, _follow(start, steps[:-1] if end == "$" else steps)


def _follow(node: Any, steps: list[str]) -> Any:
    """Return the node that a key names, or None. It stops early at a value, which may be another interpolation."""
    for step in filter(None, steps):
        if private.raw(node) is not node:
            break
        named = {str(getattr(key, "name", key)): child for key, child in private.children(node).items()}
        if step not in named:
            return node if isinstance(node, ListConfig) else None  # An index has several spellings.
        node = named[step]
    return node
