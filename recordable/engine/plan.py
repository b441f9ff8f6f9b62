"""A restore as data: the operations that change live objects, and the values that go into them.

Only an operation changes anything. A value that no operation holds is never put anywhere, and so the
accounting finds its node unconsumed.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from recordable.engine.elements import Elements
from recordable.format.arrays import Box
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath


class Value:
    """What belongs in a place after the restore. All of them are worked out before anything changes."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class Keep(Value):
    live: Any


@dataclass(slots=True, eq=False)
class Build(Value):
    """A new object. Where the saved one referred to something that the target has, it refers to the live one."""

    node: Node


@dataclass(slots=True, eq=False)
class Replace(Build):
    """The same, to take the place of whatever is at `path`."""

    path: TreePath
    old: Any = None


@dataclass(slots=True, eq=False)
class TakeOver(Value):
    """An object that exists already, as one from a user's `load` does, to take the place of what is at `path`."""

    new: Any
    path: TreePath
    old: Any


@dataclass(slots=True, eq=False)
class AsStored(Value):
    """A new object, just as it was saved, on the CPU."""

    node: Node


@dataclass(slots=True, eq=False)
class Entries(Value):
    """A dict of other values."""

    values: Mapping[Any, Value]


@dataclass(slots=True, eq=False)
class Assemble(Value):
    """The result of a function that changes nothing, such as a new tuple."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(slots=True, eq=False)
class Pending(Value):
    """The value of a match that was still under way when a cycle came back to it."""

    value: Value


@dataclass(slots=True, eq=False)
class CopyInto:
    """Overwrite the elements of a live tensor or array with those of a node, or of a box of it."""

    path: TreePath
    live: Any
    node: Tagged
    box: Box | None = None
    elements: Elements | None = None
    """Where the live elements lie, if other arrays could overlap them."""


class Turn(enum.IntEnum):
    """When an update is applied. Within a turn, updates keep the order of the plan."""

    FILL = enum.auto()
    COMPLETE = enum.auto()
    """It completes a container or a module, and an update of the first turn could undo it or trip over it."""
    LOAD = enum.auto()
    """An object's own loading code, which may look at anything else that is restored."""
    CORRECT = enum.auto()
    """It sets values that such code gets wrong, or leaves out."""
    MEND = enum.auto()
    """It moves the final values back into containers that such code has replaced."""
    SEED = enum.auto()
    """It sets the global random generators, from which any other update may draw."""


class Stage(enum.IntEnum):
    """When deferred matching goes on. Each stage needs what the earlier ones have paired."""

    KEYS = enum.auto()
    """Dicts whose keys may be anything in the target."""
    HELD = enum.auto()
    """What objects hold beside their `state_dict`, unless the target has it in a place of its own."""
    OPTIMIZERS = enum.auto()
    TENSOR_KEYS = enum.auto()
    """Dicts whose keys may be parameters that only an optimizer holds."""
    REST = enum.auto()


@dataclass(slots=True, eq=False)
class Update:
    """Call `action(live, *arguments)`. Each `Value` among those is replaced by what it stands for.

    The action may return `Findings`, of what only running it could show.
    """

    path: TreePath
    live: Any
    action: Callable[..., object]
    arguments: tuple[Any, ...] = ()
    turn: Turn = Turn.FILL
    is_optional: bool = False
    """Whether its failure goes in the report, rather than ending the restore."""


@dataclass(slots=True, eq=False)
class LoadState(Update):
    """An update by the live object's own loading code, which alone knows where the values end up."""


@dataclass(slots=True, eq=False)
class Refill(Update):
    """An update that gives a container all the items of a node, and leaves it no others."""

    node: Node = None


@dataclass(slots=True, eq=False)
class Overwrite(Update):
    """An update that copies its one argument, an array in memory, into the elements of a live one."""

    elements: Elements | None = None
    """As for `CopyInto`."""


Operation: TypeAlias = CopyInto | Update


@dataclass(slots=True, eq=False)
class Match:
    """A live object and the node that was found for it."""

    path: TreePath
    live: Any
    node: Node
    value: Value | None = None


@dataclass
class RestorePlan:
    roots: list[Match] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    matches: dict[tuple[int, int], Match] = field(default_factory=dict)
    """By the ids of the node and the live object."""
    referred: dict[int, Match] = field(default_factory=dict)
    """By the id of the node: objects that the target merely refers to, as an optimizer does to parameters."""
    redirected: dict[int, Node] = field(default_factory=dict)
    """By the id of a node: the one that has its content, such as what the base wrote for a class's `save`."""
    excused: dict[int, Any] = field(default_factory=dict)
    """Live tensors that no report names for having no node, by their ids."""
    expected: list[tuple[TreePath, Any, Any]] = field(default_factory=list)
    """Live objects, each with the value that its attribute at the end of the path should have afterwards."""
    problems: list[tuple[TreePath, str]] = field(default_factory=list)
    missing: list[TreePath] = field(default_factory=list)
    unexpected: list[TreePath] = field(default_factory=list)
    different: list[TreePath] = field(default_factory=list)
    changed_defaults: list[TreePath] = field(default_factory=list)
    unused_weights: list[TreePath] = field(default_factory=list)
    """The unexpected paths that may hold weights. Empty unless every parameter of the target is missing."""


def values_in(operations: Iterable[Operation]) -> Iterator[Value]:
    """Yield every value that the operations hold."""
    updates = (each for each in operations if isinstance(each, Update))
    stack = [each for update in updates for each in (update.live, *update.arguments)]
    seen: set[Value] = set()
    while stack:
        if not isinstance(value := stack.pop(), Value) or value in seen:
            continue
        yield value
        if isinstance(value, Entries):
            stack += value.values.values()
        elif isinstance(value, Assemble | Pending):
            seen.add(value)
            stack += value.arguments if isinstance(value, Assemble) else [value.value]


def load_state_dict(live: Any, state: Any) -> None:
    live.load_state_dict(state)


def discard(live: Any, *values: Any) -> None:
    """The action for stored values that are used up in another way, so that the accounting finds them consumed."""
