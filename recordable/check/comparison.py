"""How the second step of a resumed trial differs from that of the unbroken one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from recordable.check.interruption import Pair
from recordable.check.trials import Save
from recordable.checkpoint.handle import Checkpoint
from recordable.format.records import has_field
from recordable.outline.diff import GENERATORS, METADATA, METRICS, STEP, Difference, compare, whole_outline
from recordable.outline.items import Sort
from recordable.paths import TreePath


@dataclass(frozen=True)
class Finding:
    run: str
    difference: Difference
    is_plain: bool
    """Whether it is in a number, a string or the like, and not in a tensor, a file or a generator."""
    varies: bool = False
    """Whether two resumes from the same step differ in it too."""

    @property
    def matters(self) -> bool:
        """A plain value that never repeats is a clock or the like."""
        return not (self.is_plain and self.varies)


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
        varying = {each.path for each in compare(self.resumed.open(), control.open())} if control else ()
        findings = [replace(each, varies=each.difference.path in varying) for each in self.findings]
        return replace(self, findings=findings)


def state_differences(first: Save, second: Save) -> list[Difference]:
    """Those in what the script gave to `save` as its state."""
    differences = compare(first.open(), second.open())
    return [each for each in differences if each.path[:1] not in (GENERATORS, METADATA, METRICS, STEP)]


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
