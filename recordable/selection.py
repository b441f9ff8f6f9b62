"""The `only` and `exclude` of a restore, which must each match something."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol, Self

from recordable.errors import NotFoundError
from recordable.paths import PathSpec, Selector, TreePath


class _Picker(Protocol):
    def agrees_with(self, path: TreePath) -> bool: ...
    def covers(self, path: TreePath) -> bool: ...


class _Paths:
    """What a pattern stands for. There may be thousands, so they are looked up rather than gone through."""

    def __init__(self, paths: Iterable[TreePath]) -> None:
        self._paths = set(paths)
        self._above = {path[:depth] for path in self._paths for depth in range(len(path))}

    def agrees_with(self, path: TreePath) -> bool:
        return path in self._above or self.covers(path)

    def covers(self, path: TreePath) -> bool:
        return any(path[: depth + 1] in self._paths for depth in range(len(path)))


class Selection:
    def __init__(self, only: Sequence[_Picker] | None = None, exclude: Sequence[_Picker] = ()) -> None:
        self.only, self.exclude = only, exclude
        self.selectors = [each for each in (*(only or ()), *exclude) if isinstance(each, Selector)]
        self.is_everything = only is None and not exclude
        self.matched: set[Selector] = set()
        self.is_shared = False
        """Whether other ranks restore too, for any of which a selector may be meant."""

    @classmethod
    def parse(cls, only: Iterable[PathSpec] | None, exclude: Iterable[PathSpec] | None) -> Self:
        return cls(None if only is None else Selector.parse_all(only), Selector.parse_all(exclude or ()))

    def includes(self, path: TreePath) -> bool:
        """Whether any part of the value at `path` is wanted."""
        if self.is_everything:
            return True
        if self.excludes(path):
            return False
        return self.only is None or any(each.agrees_with(path) for each in self.only)

    def is_settled_at(self, path: TreePath) -> bool:
        """Whether all that lies below the path is wanted, and no selector points in there."""
        pickers = (*(self.only or ()), *self.exclude)
        points_below = any(each.agrees_with(path) and not each.covers(path) for each in pickers)
        return not points_below and self.includes(path)

    def may_include(self, path: TreePath) -> bool:
        """The same before patterns are resolved, and without counting the path as a match."""
        patterns = [each.pattern for each in self.only or () if isinstance(each, Selector) and each.pattern]
        is_wanted = self.only is None or any(each.agrees_with(path) for each in (*self.only, *patterns))
        return is_wanted and not any(each.covers(path) for each in self.exclude)

    def excludes(self, path: TreePath) -> bool:
        self.matched.update(selector for selector in self.selectors if selector.covers(path))
        return any(each.covers(path) for each in self.exclude)

    def idle(self) -> list[Selector]:
        excluding = [each for each in self.exclude if each in self.matched or isinstance(each, _Paths)]
        return [
            selector
            for selector in self.selectors
            if selector not in self.matched
            and not any(other.covers((selector.pattern or selector).parts) for other in excluding)
        ]

    def check_all_matched(self) -> None:
        if not self.is_shared:
            refuse_idle(list(map(str, self.idle())))


def refuse_idle(selectors: Sequence[str]) -> None:
    if selectors:
        raise NotFoundError(
            f"{', '.join(map(repr, selectors))} matches nothing that can be restored by itself.",
            path=selectors[0],
            remedy="Paths start below `at` and join keys with slashes, as in 'encoder/layers/0'.",
        )


class Survey(Selection):
    """For a trial match that finds out what selectors with dots or stars mean. It follows both readings."""

    def __init__(self, given: Selection) -> None:
        self._given = given
        self._hits = {each.pattern: set[TreePath]() for each in given.selectors if each.pattern}
        super().__init__(given.only and self._both(given.only), self._both(given.exclude))

    def _both(self, pickers: Sequence[_Picker]) -> list[_Picker]:
        return [*pickers, *(each.pattern for each in pickers if isinstance(each, Selector) and each.pattern)]

    def excludes(self, path: TreePath) -> bool:
        for pattern, hits in self._hits.items():
            if (start := pattern.start_of(path)) is not None:
                hits.add(start)
        return super().excludes(path)

    def check_all_matched(self) -> None:
        """That is for the real match to say."""

    def result(self) -> Selection:
        def meaning(picker: _Picker) -> _Picker:
            is_literal = not isinstance(picker, Selector) or picker in self.matched
            hits = None if is_literal else self._hits.get(picker.pattern)  # type: ignore[attr-defined]
            return _Paths(hits) if hits else picker

        only, exclude = self._given.only, self._given.exclude
        result = Selection(only and list(map(meaning, only)), list(map(meaning, exclude)))
        result.is_shared = self._given.is_shared
        return result
