"""Fill live objects from records: pair them up and check everything, and only then change anything."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from recordable.checkpoint.records import Node, tag_of
from recordable.engine.codec import Apply, codec_for, has_state_dict
from recordable.engine.decoder import Decoder, Source
from recordable.engine.fills import Fills
from recordable.engine.live import holds_state, reachable
from recordable.engine.memory import uncollected
from recordable.engine.survey import codec_of
from recordable.errors import CorruptError, MismatchError, RebuildError, RecordableError
from recordable.names import full_classname, importable_name
from recordable.paths import Selection, TreePath, show

PARTLY_FILLED = "The target is partly filled: restore it again before use."


@dataclass(frozen=True)
class RestoreReport:
    """Paths at which the live objects and the checkpoint disagreed."""

    missing: list[str] = field(default_factory=list)
    """Live, but not stored: left as they were."""
    unexpected: list[str] = field(default_factory=list)
    """Stored, but with no live counterpart: not read."""
    different: list[str] = field(default_factory=list)
    """Attributes that kept a live value other than the stored one, and tensors cast to their live dtype."""


class Restorer:
    def __init__(self, source: Source, selection: Selection, *, strict: bool) -> None:
        self.source, self.selection, self._strict = source, selection, strict
        self.records = source.records
        self.report = RestoreReport()
        self.stored = Decoder(source, device="cpu")
        """Builds values just as they were saved."""
        self.bound = Decoder(source)
        """Builds values that refer to the live objects wherever the saved ones referred to theirs."""
        self.fills = Fills(self.stored)
        self.fixed: set[TreePath] = {()}
        """Places with no container that a new value could be put in."""
        self.replaced_records: list[TreePath] = []
        self._supplied: set[type] = set()
        self._problems: list[str] = []
        self._planned: dict[tuple[int, int], tuple[object, Node, list[Apply]]] = {}
        self._first_nodes: dict[int, Node] = {}
        self._postponed: deque[Callable[[], None]] = deque()
        self._after_pairing: deque[Callable[[], None]] = deque()
        self._before_changes: list[Callable[[], None]] = []
        self._later: list[Node] = []
        self._changes: list[Callable[[], object]] = []
        self._handovers: list[Callable[[], object]] = []

    def check(self, targets: Iterable[tuple[object, Node, TreePath]]) -> list[Apply]:
        """Plan the restore, and build the new values that it needs. No live object changes."""
        with uncollected():
            steps = [self.plan(*target) for target in targets]
            while queue := self._postponed or self._after_pairing:
                queue.popleft()()
        self.selection.check_all_matched()
        self._raise_for_differences()
        self.bound.load(self._later)
        for build in self._before_changes:
            build()
        with uncollected():
            self.fills.prepare()
        return steps

    def apply(self, steps: Iterable[Apply], then: Callable[[], None]) -> RestoreReport:
        """Fill the arrays, call `then` for any last reading, and set everything else."""
        try:
            self.fills.run()
            then()
            for step in (*self._changes, *steps, *self._handovers):
                step()
        except CorruptError as error:
            raise CorruptError(f"{error} {PARTLY_FILLED}") from error
        except (RecordableError, OSError) as error:
            error.add_note(PARTLY_FILLED)
            raise
        except Exception as error:
            raise MismatchError(
                f"A live object refused its stored state: {error!r}. The target is partly filled."
            ) from error
        return self.report

    def _raise_for_differences(self) -> None:
        lines = list(dict.fromkeys(self._problems))
        if self._strict:
            lines += [f"{place}: missing from the checkpoint" for place in self.report.missing]
            lines += [f"{place}: stored, but not in the target" for place in self.report.unexpected]
        if lines:
            raise MismatchError(
                "The checkpoint does not fit the target, which is unchanged:\n  "
                + "\n  ".join(lines)
                + "\nChoose parts with `only` or `exclude`; strict=False allows missing and extra names."
            )

    # What codecs call.

    def plan(self, live: Any, node: Node, path: TreePath) -> Apply:
        """Check a live value against a node, and return the step that will restore it."""
        if not self.selection.includes(path):
            return keep(live)
        return self.plan_whole(live, node, path)

    def plan_whole(self, live: Any, node: Node, path: TreePath) -> Apply:
        """The same for a value that selectors cannot leave out."""
        node = self.records.follow(node)
        if tag_of(node) == "gap":
            self.bound.remember(node, live)
            return keep(live)
        self.supply(live)
        codec = codec_for(type(live))
        if tag_of(node) not in (None, codec.tag):
            with suppress(RebuildError):  # A later release's tag is an obstacle; a missing package is not.
                codec_of(node, self.source.packages)
        if type(node) not in (dict, list) or not codec.has_identity:
            return codec.restore(live, node, path, self)
        if (id(live), id(node)) in self._planned:  # Shared, or a cycle. It is restored once.
            return _once(self._planned[id(live), id(node)][2], live)
        is_taken = self._first_nodes.setdefault(id(live), node) is not node
        if is_taken and not (codec.checks_ties or isinstance(live, tuple)):
            if holds_state(live, counts_arrays=False):
                return self.mismatch(live, path, "one object in the target, but stored as two")
            return self.by_convention(live, node, path)
        steps: list[Apply] = []
        self._planned[id(live), id(node)] = live, node, steps
        steps.append(codec.restore(live, node, path, self))
        return _once(steps, live)

    def by_convention(self, live: Any, node: Node, path: TreePath) -> Apply:
        """What no codec fills in place is replaced in its container."""
        if path in self.fixed:
            return self.mismatch(
                live,
                path,
                f"a {type(live).__name__} cannot be changed in place; use `load`, or put it in a dict",
            )
        is_stateful = isinstance(node, dict) and "$" in node and "state_dict" in node
        if live is not None and (is_stateful or has_state_dict(live)):
            return self.wrong_kind(live, node, path)
        self.supply_all(live)
        return self.later(node)

    def in_place(self, live: object, change: Callable[[], object]) -> Apply:
        """Change a live object once the arrays are filled."""
        self._changes.append(change)
        return keep(live)

    def hand_over(self, live: Any, state: Apply) -> Apply:
        """Call `load_state_dict` last of all, since the state may refer to anything else that is restored."""
        self._handovers.append(lambda: live.load_state_dict(state()))
        return keep(live)

    def later(self, node: Node) -> Apply:
        """A new value, built once everything is paired and checked."""
        self._later.append(node)
        return lambda: self.bound.decode(node)

    def postpone(self, plan: Callable[[], None]) -> None:
        """Plan something once the rest of the target has been paired."""
        self._postponed.append(plan)

    def after_pairing(self, check: Callable[[], None]) -> None:
        self._after_pairing.append(check)

    def before_changes(self, build: Callable[[], None]) -> None:
        """Do something that may still fail, once the values from `later` are there."""
        self._before_changes.append(build)

    def pair(self, live: object, node: Node) -> None:
        """From now on, whatever refers to the node gets the live object."""
        self.bound.built.setdefault(id(node), live)

    def supply(self, live: object) -> None:
        """Classes and functions that the target holds need no trust."""
        if type(live) not in self._supplied:
            self._supplied.add(type(live))
            self.source.importer.supply(full_classname(type(live)), type(live))
        if callable(live) and not has_state_dict(live) and (name := importable_name(live)):
            self.source.importer.supply(name, live)

    def supply_all(self, live: object) -> None:
        for each in reachable(live):
            self.supply(each)

    def missing(self, path: TreePath) -> None:
        self.report.missing.append(show(path))

    def unexpected(self, path: TreePath) -> None:
        self.report.unexpected.append(show(path))

    def different(self, path: TreePath) -> None:
        self.report.different.append(show(path))

    def mismatch(self, live: object, path: TreePath, problem: str) -> Apply:
        self._problems.append(f"{show(path)}: {problem}")
        return keep(live)

    def wrong_kind(self, live: object, node: Node, path: TreePath) -> Apply:
        kind = node.get("class", node.get("$", "dict")) if isinstance(node, dict) else type(node).__name__
        return self.mismatch(live, path, f"stored as {kind}, but the target has {type(live).__name__}")

    def wrong_shape(self, live: Any, node: Node, path: TreePath) -> Apply:
        return self.mismatch(live, path, shape_difference(live, node))


def shape_difference(live: Any, node: Node) -> str:
    return f"stored with shape {node['shape']}, but the target has {list(live.shape)}"


def keep(live: object) -> Apply:
    return lambda: live


def _once(steps: list[Apply], live: object) -> Apply:
    """Run the step in `steps` the first time, and give its result ever after."""

    def apply() -> Any:
        step, steps[0] = steps[0], keep(live)
        steps[0] = keep(step())
        return steps[0]()

    return apply
