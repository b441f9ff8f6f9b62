"""Places in an object tree, and the selectors that pick them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from recordable.errors import NotFoundError

T = TypeVar("T")
TreePath: TypeAlias = tuple[Hashable, ...]
PathSpec: TypeAlias = str | TreePath
Below: TypeAlias = Callable[[T], Mapping[Any, T] | None]
"""Gives the children of a value in a tree. None means that they cannot be seen, so a path is taken on trust."""


def show(path: Iterable[Hashable]) -> str:
    return "/".join(map(str, path)) or "the root"


@dataclass(frozen=True)
class Selector:
    """A path as a user wrote it. In a string, `0` also means the index; a tuple means just its keys."""

    parts: TreePath
    exact: bool

    @classmethod
    def parse(cls, spec: PathSpec) -> Selector:
        if isinstance(spec, str):
            return cls(tuple(part for part in spec.split("/") if part), exact=False)
        if isinstance(spec, tuple):
            return cls(spec, exact=True)
        raise TypeError(f"A path is a string such as 'model/encoder' or a tuple of keys, not {spec!r}.")

    @classmethod
    def parse_all(cls, specs: Iterable[PathSpec]) -> list[Selector]:
        return [cls.parse(spec) for spec in ([specs] if isinstance(specs, str) else specs)]

    def __str__(self) -> str:
        return show(self.parts)

    @functools.cached_property
    def pattern(self) -> Pattern | None:
        """What it means if nothing matches it as it stands."""
        parts = split(self.parts)
        return Pattern(parts) if not self.exact and (parts != self.parts or "*" in parts) else None

    def agrees_with(self, path: TreePath) -> bool:
        """Whether one of the two is the start of the other."""
        return all(
            part == key or (not self.exact and part == str(key))
            for part, key in zip(self.parts, path, strict=False)
        )

    def covers(self, path: TreePath) -> bool:
        return len(path) >= len(self.parts) and self.agrees_with(path)

    def find(self, root: T, below: Below[T]) -> list[TreePath]:
        """Return the paths in a tree that it stands for: the one that it spells out, else those of its pattern."""
        path: TreePath = ()
        value = root
        with suppress(NotFoundError):
            while len(path) < len(self.parts) and (children := below(value)) is not None:
                path = (*path, self.pick(len(path), children))
                value = children[path[-1]]
            return [(*path, *self.parts[len(path) :])]
        return self.pattern.find(root, below) if self.pattern else []

    def pick(self, depth: int, keys: Iterable[Hashable]) -> Hashable:
        """The key among `keys` that the part at `depth` means."""
        part, keys = self.parts[depth], list(keys)
        if part in keys:
            return part
        for key in keys:
            if not self.exact and part == str(key):
                return key
        offered = ", ".join(map(repr, keys[:20])) + (", ..." if len(keys) > 20 else "")
        raise NotFoundError(
            f"'{self}' matches nothing: {show(self.parts[:depth])} has no {part!r}.",
            path=str(self),
            remedy=f"It has {offered}." if keys else None,
        )


@dataclass(frozen=True)
class Pattern:
    """The second reading of a string: dots separate like slashes, in keys too, and `*` stands for one step."""

    parts: tuple[str, ...]

    def agrees_with(self, path: TreePath) -> bool:
        return all(part in (step, "*") for part, step in zip(self.parts, split(path), strict=False))

    def covers(self, path: TreePath) -> bool:
        return self.start_of(path) is not None

    def start_of(self, path: TreePath) -> TreePath | None:
        """Return the shortest start of a path that takes in the whole pattern, if there is one."""
        depths = (n for n in range(len(path) + 1) if len(split(path[:n])) >= len(self.parts))
        depth = next(depths, None) if self.agrees_with(path) else None
        return None if depth is None else path[:depth]

    def find(self, root: T, below: Below[T], path: TreePath = ()) -> list[TreePath]:
        """Return the paths in a tree that it covers."""
        if self.covers(path):
            return [path]
        if (children := below(root)) is None:
            return [] if "*" in self.parts else [(*path, *self.parts[len(split(path)) :])]
        places = [
            (place, child) for key, child in children.items() if self.agrees_with(place := (*path, key))
        ]
        return [each for place, child in places for each in self.find(child, below, place)]


@dataclass(frozen=True)
class Rule:
    """One entry of `rename`."""

    source: Selector
    target: Selector

    @classmethod
    def parse_all(cls, rename: Mapping[Any, Any] | None) -> list[Rule]:
        if not isinstance(rename, Mapping | None):
            raise TypeError(f"`rename` is a dict from stored paths to live ones, not {rename!r}.")
        rules = [cls(Selector.parse(old), Selector.parse(new)) for old, new in (rename or {}).items()]
        for rule in rules:
            if len(_stars(rule.target)) > len(_stars(rule.source)):
                raise ValueError(f"rename={{{rule}}} has more stars in the live path than in the stored one.")
        return rules

    def __str__(self) -> str:
        return ": ".join(repr("/".join(map(str, each.parts))) for each in (self.source, self.target))

    def apply(self, path: TreePath) -> TreePath:
        """Return the live path for a stored one that the source stands for. Each star keeps its step."""
        steps = list(self.target.pattern.parts if self.target.pattern else self.target.parts)
        for stored, live in zip(_stars(self.source), _stars(self.target), strict=False):
            steps[live] = split(path)[stored]
        return tuple(steps)


def _stars(selector: Selector) -> list[int]:
    return [
        index for index, part in enumerate(selector.pattern.parts if selector.pattern else ()) if part == "*"
    ]


def split(path: TreePath) -> tuple[str, ...]:
    """The steps of a path as text, with each dotted key taken apart."""
    return tuple(step for key in path for step in (key.split(".") if isinstance(key, str) else [str(key)]))
