"""How the second step of a resumed trial differs from that of the unbroken one."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from recordable.check.interruption import Pair
from recordable.check.trials import Save
from recordable.checkpoint.handle import Checkpoint
from recordable.format.nodes import has_field
from recordable.outline.diff import GENERATORS, METADATA, METRICS, STEP, Difference, compare, whole_outline
from recordable.outline.items import Sort
from recordable.paths import TreePath

_TIME_WORD = re.compile("(run|wall)?time|timestamp|elapsed|duration|seconds|secs|minutes")
_TRAINERS_LOG = ("trainer_state", "log_history")
"""Of `transformers.Trainer`. It has speeds, and means that a resume begins again."""


@dataclass(frozen=True)
class Finding:
    run: str
    difference: Difference
    is_plain: bool
    """Whether it is in a number, a string or the like, and not in a tensor, a file or a generator."""
    varies: bool = False
    """Whether two resumes from the same step differ in it too."""
    may_be_drawn: bool = False
    """Whether it could vary because of a random generator that is neither seeded nor restored."""

    @property
    def matters(self) -> bool:
        """A clock does not. It never repeats, unless it is rounded, and then only its name tells."""
        never_repeats, path = self.varies and not self.may_be_drawn, self.difference.path
        return not (
            self.is_plain and (never_repeats or _is_named_like_a_time(path) or path[:2] == _TRAINERS_LOG)
        )


@dataclass(frozen=True)
class Comparison:
    pair: Pair
    resumed: Save
    findings: list[Finding]

    @classmethod
    def of(cls, pair: Pair, resumed: Save) -> Comparison:
        both = pair.second.open(), resumed.open()
        differences = compare(*both, measure=True)
        opaque = {path for each in both for path in _opaque_paths(each)} if differences else set()
        findings = [
            Finding(resumed.event.name, each, each.path not in opaque and each.path[:1] != GENERATORS)
            for each in differences
        ]
        return cls(pair, resumed, findings)

    def with_control(self, control: Save | None) -> Comparison:
        """If the control never got as far, it excuses nothing."""
        if control is None:
            return self
        varying = {each.path for each in compare(self.resumed.open(), control.open())}
        may_be_drawn = _has_stray_generator([self.pair.first, self.pair.second, self.resumed, control])
        findings = [
            replace(each, varies=each.difference.path in varying, may_be_drawn=may_be_drawn)
            for each in self.findings
        ]
        return replace(self, findings=findings)


def state_differences(first: Save, second: Save) -> list[Difference]:
    """Those in what the script gave to `save` as its state."""
    differences = compare(first.open(), second.open())
    return [each for each in differences if each.path[:1] not in (GENERATORS, METADATA, METRICS, STEP)]


def _is_named_like_a_time(path: TreePath) -> bool:
    """`train_time` is, and `time_step` is a count."""
    name = next((key for key in reversed(path) if isinstance(key, str)), "")
    words = set(re.findall("[a-z]+", name.lower()))
    return any(map(_TIME_WORD.fullmatch, words)) and not words & {"step", "steps"}


def _has_stray_generator(saves: list[Save]) -> bool:
    """Whether the script has a generator that is in another state at each of these."""
    states = defaultdict[str, set[str | None]](set)
    for save in saves:
        for name, holder in save.event.holders.items():
            if holder.kind == "generator":
                states[name].add(holder.fingerprint)
    return any(len(each) == len(saves) for each in states.values())


def _opaque_paths(checkpoint: Checkpoint) -> set[TreePath]:
    """Of the tensors, files and generators, and of all that holds one. A generator's state may be plain numbers."""
    paths: set[TreePath] = set()
    for item in whole_outline(checkpoint).walk():
        is_generator = has_field(item.node, "algorithm")
        if is_generator or item.resolved.sort in (Sort.TENSOR, Sort.FILE):
            paths.update(item.path[:depth] for depth in range(len(item.path) + 1))
        if is_generator:
            paths.update(each.path for each in item.walk())
    return paths
