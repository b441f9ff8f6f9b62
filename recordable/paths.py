"""Places in an object tree, and the selectors that pick them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from recordable.errors import NotFoundError

TreePath: TypeAlias = tuple[Hashable, ...]
PathSpec: TypeAlias = str | TreePath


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

    def agrees_with(self, path: TreePath) -> bool:
        """Whether one of the two is the start of the other."""
        return all(
            part == key or (not self.exact and part == str(key))
            for part, key in zip(self.parts, path, strict=False)
        )

    def covers(self, path: TreePath) -> bool:
        return len(path) >= len(self.parts) and self.agrees_with(path)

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


class Selection:
    """The `only` and `exclude` of one call, which must each match something."""

    def __init__(self, only: Iterable[PathSpec] | None, exclude: Iterable[PathSpec] | None) -> None:
        self._only = None if only is None else Selector.parse_all(only)
        self._exclude = Selector.parse_all(exclude or ())
        self._all = [*(self._only or ()), *self._exclude]
        self._matched: set[Selector] = set()

    @property
    def is_everything(self) -> bool:
        return self._only is None and not self._exclude

    def includes(self, path: TreePath) -> bool:
        """Whether any part of the value at `path` is wanted."""
        if self.is_everything:
            return True
        self._matched.update(selector for selector in self._all if selector.covers(path))
        if any(selector.covers(path) for selector in self._exclude):
            return False
        return self._only is None or any(selector.agrees_with(path) for selector in self._only)

    def check_all_matched(self) -> None:
        idle = [
            selector
            for selector in self._all
            if selector not in self._matched
            and not any(other in self._matched and other.covers(selector.parts) for other in self._exclude)
        ]
        if idle:
            listed = ", ".join(repr(str(selector)) for selector in idle)
            raise NotFoundError(
                f"{listed} matches nothing that can be restored by itself.",
                path=str(idle[0]),
                remedy="Paths start below `at` and join keys with slashes, as in 'encoder/layers/0'.",
            )
