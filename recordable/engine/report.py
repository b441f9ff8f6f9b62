"""What a restore has to say afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordable.paths import TreePath, show


@dataclass(frozen=True)
class RestoreReport:
    """What `restore` returns and `Run.report` holds: the paths that you may have to look at.

    Args:
        missing: Live, but not stored: left as they were.
        unexpected: Stored, but with no live counterpart: not read.
        different: Whatever else is not as it was saved: values that were kept or cast, objects of another class,
            and weights that are no longer tied.
        replaced: New objects stand here, so a variable that points at the old one is out of date. Numbers,
            strings and tuples are always replaced, and are not listed.
        overwritten: Settings that the script now builds differently, and that `Run.resume` set back.

    Example:
        >>> recordable.save({"weight": torch.ones(2), "step": 100}, "exp")
        >>> recordable.restore({"weight": torch.zeros(2)}, "exp", strict=False).unexpected
        ['step']
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    overwritten: list[str] = field(default_factory=list)


class Replacement(NamedTuple):
    path: TreePath
    old: Any
    new: Any


@dataclass
class Findings:
    different: list[TreePath] = field(default_factory=list)
    replaced: list[Replacement] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    """The same, before its paths are turned into text."""

    missing: Sequence[TreePath]
    unexpected: Sequence[TreePath]
    different: Sequence[TreePath]
    replaced: Sequence[Replacement]
    changed_defaults: Sequence[TreePath]
    """Settings that an object, such as an optimizer, was constructed with another value of when it was saved."""
    note: Mapping[str, str]
    """The step's note of settings, if a `Run` saved it."""
    changed_code: str
    """For a resume, a sentence about the classes whose source has changed, if there are any."""
    unused_weights: Sequence[TreePath]
    """As in `RestorePlan`."""
    overwritten: Sequence[TreePath] = ()

    def report(self) -> RestoreReport:
        replaced = [each.path for each in self.replaced]
        return RestoreReport(
            *map(_shown, (self.missing, self.unexpected, self.different, replaced, self.overwritten))
        )


def _shown(paths: Iterable[TreePath]) -> list[str]:
    return list(dict.fromkeys(map(show, paths)))
