"""Optional parts of a restore: they are carried out if they fit, and otherwise left for the accounting to report.

An object's `state_dict` says what has to fit. What lies beside it, such as an optimizer inside a wrapper, is
filled as well, but is never a reason to refuse a checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from recordable.engine.plan import Operation
from recordable.errors import MismatchError, RebuildError, UnsupportedError, UntrustedError
from recordable.format.records import Node

Operations: TypeAlias = list["Operation | Operations"]
"""A nested list keeps a place in the plan for operations that are worked out later, or may yet be dropped."""


def flattened(operations: Operations) -> Iterator[Operation]:
    for each in operations:
        yield from flattened(each) if isinstance(each, list) else (each,)


@dataclass(eq=False)
class Attempt:
    outer: Attempt | None
    obeys_selectors: bool
    operations: Operations = field(default_factory=list)
    paired: list[Node] = field(default_factory=list)
    has_failed: bool = False

    @property
    def is_dropped(self) -> bool:
        return self.has_failed or (self.outer is not None and self.outer.is_dropped)

    @contextmanager
    def failing_quietly(self) -> Iterator[None]:
        try:
            yield
        except (MismatchError, RebuildError, UnsupportedError, UntrustedError):
            self.has_failed = True
