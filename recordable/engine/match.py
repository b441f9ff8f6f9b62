"""The match phase of a restore: pair live objects with nodes, and collect the plan. Nothing live changes."""

from __future__ import annotations

import functools
import gc
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from recordable.checkpoint.parallel import on_a_new_stack
from recordable.engine.attempts import Attempt, Operations, flattened
from recordable.engine.codec import Codec, Scope, has_state_dict
from recordable.engine.context import LoadContext
from recordable.engine.decoder import LEVELS_PER_STACK, TreeDecoder
from recordable.engine.exclusions import SharedExclusions
from recordable.engine.holdings import Holdings, holders_of
from recordable.engine.live import is_module, is_trained, reachable
from recordable.engine.placement import Placement
from recordable.engine.plan import (
    AsStored,
    Build,
    Keep,
    Match,
    Operation,
    Pending,
    Replace,
    RestorePlan,
    Stage,
    Update,
    Value,
    values_in,
)
from recordable.engine.registry import codec_for, reader_of
from recordable.errors import RebuildError
from recordable.format.nodes import PLAIN, entries, has_field, has_kind, has_tag, is_plain, stored_in, view_of
from recordable.format.records import Node, Tagged, follow
from recordable.format.scan import Requirements, leads_to_state, scan
from recordable.format.strict_json import MAX_DEPTH
from recordable.format.tags import Kind
from recordable.names import full_classname, importable_name
from recordable.paths import TreePath


class _Deferred(NamedTuple):
    match: Callable[..., object]
    arguments: tuple[Any, ...]
    adding_to: Operations
    attempt: Attempt | None


def _needs_a_new_stack(depth: int) -> bool:
    """The caller's thread, with its locks and modes, serves for all that merely nests."""
    return depth > MAX_DEPTH and (depth - MAX_DEPTH) % LEVELS_PER_STACK == 1


class TreeMatcher:
    def __init__(self, context: LoadContext, scope: Scope, stored: TreeDecoder) -> None:
        self.context, self.scope = context, scope
        self.plan = RestorePlan()
        self.stored = stored
        """Builds values just as they were saved, on the CPU."""
        self.bound = TreeDecoder(context)
        """Builds values that refer to the live objects wherever the saved ones referred to theirs."""
        self.placement = Placement(None, context)
        """Chooses the devices of the tensors among those."""
        self.in_place = False
        """Whether the value that is being matched has no container that a new one could be put in."""
        self.replaces_custom_save = False
        """Whether an object that saved itself will be replaced, with whatever parameters it holds."""
        self.orphans: set[int] = set()
        """The ids of a module's live weights, and of its stored ones, whose names the other side lacks."""
        self.moved: set[int] = set()
        """The ids of live weights that their library has renamed, and so may have put in another order."""
        self.former_names: dict[int, str] = {}
        """The stored names of live weights that have others now, by their ids."""
        self.weights_by_name: dict[int, dict[str, Node]] = {}
        """By the id of each module that was matched: the stored weights for its parameters, by their live names."""
        self.adopted: dict[Hashable, Any] = {}
        """For each live part of an object that saved itself, the loaded part whose state it takes on."""
        self.resizable: set[int] = set()
        """The ids of live arrays and tensors that give way to stored ones of another shape."""
        self.holds = Holdings()
        """What the live objects hold, as long as none has changed."""
        self._leads_to_state, self._built_by_then = leads_to_state(self.bound.built), 0
        self._supplied_deeply: dict[bool, dict[int, object]] = {False: {}, True: {}}
        self._targets: list[object] = []
        self._depth = 0
        self._supplied: set[type] = set()
        self._first_nodes: dict[int, Node] = {}
        self._first_sources: dict[Hashable, Tagged] = {}
        self._first_targets: dict[Hashable, object] = {}
        self._paired: set[int] = set()
        # A cycle through `self` would leave the whole plan to the collector.
        paired, adopted = self._paired, self.adopted
        self._may_change = holders_of(lambda each: id(each) in paired or id(each) in adopted)
        self._left_out: list[object] = []
        self._left_alone: dict[int, object] = {}
        self._exclusions = SharedExclusions(scope.selection)
        self._homes: dict[int, set[int]] = {}
        self._operations: Operations = []
        self._adding_to = self._operations
        self._attempts: list[Attempt] = []
        self._attempt: Attempt | None = None
        self._deferred = {stage: deque[_Deferred]() for stage in Stage}

    def match_all(self, targets: Sequence[tuple[object, Node]]) -> RestorePlan:
        self.placement = self.context.placement = Placement(
            targets[0][0], self.context, self.plan.operations, self.bound.built
        )
        self._leads_to_state.doubt()  # What is another rank's has been cut from the nodes since.
        # Selectors with a `*` are resolved by a trial match, which has replaced the selection since `__init__`.
        self._exclusions = SharedExclusions(self.scope.selection, targets[0][0])
        for index, (live, node) in enumerate(targets):  # Selectors are for the first alone.
            self._targets.append(live)
            value = self.match(live, node, (), in_place=True, always=index > 0)
            self.plan.roots.append(Match((), live, node, value))
        while queue := next(filter(None, self._deferred.values()), None):
            self._run(queue.popleft())
        for attempt in reversed(self._attempts):
            self._settle(attempt)
        self.plan.operations += flattened(self._operations)
        self.scope.selection.check_all_matched()
        return self.plan

    def _run(self, work: _Deferred) -> None:
        outer = self._adding_to, self._attempt
        self._adding_to, self._attempt = work.adding_to, work.attempt
        with work.attempt.failing_quietly() if work.attempt else nullcontext():
            work.match(*work.arguments)
        self._adding_to, self._attempt = outer

    def _settle(self, attempt: Attempt) -> None:
        """Drop an attempt that did not fit, or whose new values this program could not build."""
        values = () if attempt.is_dropped else list(values_in(flattened(attempt.operations)))
        for kind, decoder in ((Build, self.bound), (AsStored, self.stored)):
            if nodes := [each.node for each in values if isinstance(each, kind) and not is_plain(each.node)]:
                with attempt.failing_quietly():
                    decoder.check(nodes)
        if attempt.is_dropped:
            attempt.operations.clear()
            for key in attempt.matches:
                self.plan.matches.pop(key, None)
            # No other value may take unfilled data for the stored. A module is still best referred to.
            for node in attempt.paired:
                if not (has_field(node, "state_dict") or has_kind(node, Kind.MODULE)):
                    self.bound.built.pop(id(node), None)

    # What codecs call.

    def match(
        self, live: Any, node: Node, path: TreePath, *, in_place: bool = False, always: bool = False
    ) -> Value:
        """Have the live value's codec match it with a node, and return what belongs in its place.

        Args:
            in_place: The caller could not put another object in its place.
            always: Selectors cannot leave it out.
        """
        self._exclusions.note(live, path)
        if not (always or self.selects(path)):
            self.leave_alone(live)
            return Keep(live)
        if type(live) in PLAIN and type(node) in PLAIN and not in_place:  # Lists of numbers can be long.
            return Replace(node, path)
        if len(path) > 2 * MAX_DEPTH and has_tag(node, "ref"):
            # In full, the paths of a chain's links would take quadratic room.
            path = (*path[:MAX_DEPTH], f"(link {len(self.plan.matches)})")
        node = follow(node)
        if has_kind(node, Kind.GAP):
            self.stand_in(live, node)
            return Keep(live)
        referred = self.plan.referred.get(id(node)) if self._attempt and not in_place else None
        if referred and referred.live is live:  # A list of parameters, say, beside an optimizer's groups.
            return Keep(live)
        codec = codec_for(type(live))
        if isinstance(node, Tagged) and node.tag != codec.tag:
            with suppress(RebuildError):  # A later release's tag is an obstacle; a missing package is not.
                reader_of(node, self.context.packages)
        self.supply(live)
        outer, self.in_place = self.in_place, in_place
        self._depth += 1
        try:
            if is_plain(node) or not codec.has_identity:
                return codec.match(live, node, path, self)
            if not _needs_a_new_stack(self._depth):
                return self._match_once(live, node, path, codec)
            return on_a_new_stack(functools.partial(self._match_once, live, node, path, codec))
        finally:
            self.in_place = outer
            self._depth -= 1

    def _match_once(self, live: Any, node: Node, path: TreePath, codec: Codec) -> Value:
        key = id(node), (live_id := id(live))  # One int for all tables, which have an entry for each tensor.
        if (match := self.plan.matches.get(key)) and match.value:  # Shared, or a cycle.
            return match.value
        is_exempt = codec.checks_ties or isinstance(live, tuple)
        if not is_exempt and self._first_nodes.setdefault(live_id, node) is not node:
            if self.holds.stateful(live):
                return self.mismatch(live, path, "one object in the target, but stored as two")
            return self.replace(live, node, path)
        if live_id in self.resizable and has_field(node, "shape") and node["shape"] != list(live.shape):
            return self.replace(live, node, path)
        pending = Pending(Keep(live))
        self._paired.add(live_id)
        match = self._note(key, Match(path, live, node, pending))
        pending.value = match.value = codec.match(live, node, path, self)
        return match.value

    def _note(self, key: tuple[int, int], match: Match) -> Match:
        self.plan.matches[key] = match
        if self._attempt:
            self._attempt.matches.append(key)
        return match

    def replace(self, live: Any, node: Node, path: TreePath) -> Value:
        """Put a new object in the place of one that cannot be filled, if that drops no state."""
        if self.in_place:
            problem = f"a {type(live).__name__} cannot be changed in place; use `load`, or put it in a dict"
            return self.mismatch(live, path, problem)
        if live is not None and (has_field(node, "state_dict") or has_state_dict(live)):
            return self.wrong_kind(live, node, path)
        self.replaces_custom_save |= live is not None and has_kind(node, Kind.CUSTOM_SAVE)
        if not isinstance(live, str | int | float | None):
            self.supply(live, deeply=True)
            self.placement.note(live, node, path)
        return Replace(node, path, live)

    def add(self, operation: Operation) -> Value:
        """Add an operation to the plan. Its live object stays where it is."""
        if isinstance(operation, Update):
            operation.is_optional = self._attempt is not None
        self._adding_to.append(operation)
        return Keep(operation.live)

    def defer(self, match: Callable[..., object], *arguments: Any, stage: Stage = Stage.REST) -> None:
        """Go on matching once the rest of the target is paired.

        The operations of a dict keep their place in the plan: the `__setstate__` of its owner must find it filled.
        """
        adding_to = self._attempt.operations if self._attempt else self._operations
        if stage in (Stage.KEYS, Stage.TENSOR_KEYS):
            self._adding_to.append(adding_to := Operations())
        self._deferred[stage].append(_Deferred(match, arguments, adding_to, self._attempt))

    def attempt(self, match: Callable[..., object], *arguments: Any, obeys_selectors: bool = False) -> None:
        """Match something that need not fit. If any of it does not, all of it is left as it is."""
        outer = self._attempt
        attempt = Attempt(outer, obeys_selectors and (outer is None or outer.obeys_selectors))
        self._attempts.append(attempt)
        self._adding_to.append(attempt.operations)
        self._run(_Deferred(match, arguments, attempt.operations, attempt))

    def selects(self, path: TreePath) -> bool:
        is_all_or_nothing = self._attempt is not None and not self._attempt.obeys_selectors
        is_selected = is_all_or_nothing or self.scope.selection.includes(path)
        return is_selected and not self._exclusions.covers(path)

    def leave_alone(self, live: object) -> None:
        """Note that the selectors leave a value out, so that nothing which merely refers to it fills it."""
        self._left_out.append(live)

    def is_paired(self, live_or_node: object) -> bool:
        return id(live_or_node) in self._paired

    def is_left_to(self, holder: Tagged, live: object, node: Node) -> bool:
        """Whether an object that the holder refers to is restored through it, or else not at all.

        In a partial restore it must be stored inside the holder: an optimizer does not bring the model with it.
        """
        if id(node) in self._paired or self.is_spoken_for(live):
            return False
        if is_trained(live) and id(live) in self._weights_of_other_models:
            return False
        if self.scope.is_whole and not self.plan.unexpected:
            return True
        if id(holder) not in self._homes:
            self._homes[id(holder)] = {id(each) for each in stored_in(holder) if not view_of(each)}
        return id(node) in self._homes[id(holder)]

    @functools.cached_property
    def _weights_of_other_models(self) -> set[int]:
        """An optimizer that is restored by itself must not change a model that was restored from elsewhere."""
        wants_everything = self.scope.is_resume or self.scope.attributes
        if wants_everything or any(map(is_module, reachable(self._targets, enters_state=True))):
            return set()
        tables = (vars(each).get("_parameters", {}) for each in gc.get_objects() if is_module(each))
        return {id(weight) for table in tables for weight in table.values()}

    def is_spoken_for(self, live: object) -> bool:
        """Whether it is paired, or left out: by itself or inside a module, but not through an optimizer."""
        while self._left_out:
            for each in reachable(self._left_out.pop()):
                parts = reachable(each, enters_state=True) if is_module(each) else [each]
                self._left_alone.update((id(part), part) for part in parts)
        return id(live) in self._paired or id(live) in self._left_alone

    def entries(self, node: Node) -> dict[Any, Node]:
        """Return the entries of a container's node, under the keys that they have in the target."""
        pairs = entries(node)
        keys = self.bound.load([key for key, _ in pairs])
        return {key: value for key, (_, value) in zip(keys, pairs, strict=True)}

    def pair(self, live: object, node: Node, path: TreePath) -> None:
        """Note that the live object stays, and is what the node stands for from now on."""
        key = (node_id := id(node)), id(live)
        if self._attempt and node_id not in self.bound.built:
            self._attempt.paired.append(node)
        self.bound.built.setdefault(node_id, live)
        self._paired.update(key)
        self.placement.note(live, node, path)
        if key not in self.plan.matches:
            self._note(key, Match(path, live, node))

    def refer(self, live: object, node: Node, path: TreePath) -> None:
        """The same for an object that is someone else's to restore, unless the node is stored right here."""
        self.bound.built.setdefault(id(node), live)
        self.plan.referred.setdefault(id(node), Match(path, live, node))
        self.placement.note(live, node, path)

    def pass_over(self, live: object, node: Node, path: TreePath) -> Value:
        """Leave a live object unpaired and report it, since its node has none of its state."""
        self.stand_in(live, node)
        self._paired.discard(id(live))
        self.different(path)
        return Keep(live)

    def excuse(self, live: object) -> None:
        """Note that a live tensor is not meant to be stored, as a base model's is not in an adapter's file."""
        self.plan.excused[id(live)] = live

    def redirect(self, node: Node, inner: Node) -> None:
        """Note that all of a node's content is in another, which is matched and accounted for in its stead."""
        self.plan.redirected[id(node)] = inner

    def redirected(self, node: Node) -> Node:
        return self.plan.redirected.get(id(node), node)

    def counterpart(self, node: Node) -> Any:
        """Return the live object that a node was paired with, or None."""
        node = follow(node)
        is_unbuilt = id(node) not in self.bound.built
        if is_unbuilt and has_kind(node, Kind.MEMBER) and self.counterpart(node["of"]) is not None:
            return self.bound.load([node])[0]
        return self.bound.built.get(id(node))

    def stand_in(self, value: object, node: Node, *, is_live: bool = True) -> None:
        """Let `value` be what loading the node gives: a live one for a gap, or one that is loaded already."""
        self.stored.remember(node, value)
        if is_live:
            self.bound.remember(node, value)

    def first_source(self, key: Hashable, node: Tagged) -> Tagged:
        """Return the first node that was meant for the live memory that `key` names."""
        return self._first_sources.setdefault(key, node)

    def first_target(self, node: Tagged, live: object) -> Any:
        """Return the first live weight that the stored elements were meant for."""
        return self._first_targets.setdefault(view_of(node) or id(node), live)

    def holds_state(self, node: Node) -> bool:
        """Whether building the node would make a module, an optimizer or the like that the target lacks."""
        if is_plain(node) or has_tag(node, "ref"):  # What is stored elsewhere can be referred to again.
            return False
        if self._built_by_then != len(self.bound.built):
            self._built_by_then = len(self.bound.built)
            self._leads_to_state.doubt()
        return self._leads_to_state(node)

    def holds_by_now(self, live: object) -> Holdings:
        """Return what to ask about a value in place of `holds`, while the plan is carried out."""
        return Holdings() if self._may_change(live) else self.holds

    def selects_all_below(self, path: TreePath) -> bool:
        """Whether no selector needs to be asked about the parts of a value."""
        return self.scope.selection.is_settled_at(path) and not self._exclusions.are_in_use

    def needs(self, node: Node) -> Requirements:
        """Return what building the node would take, besides what the target has."""
        return scan([node], self.bound.built)

    def load(self, *nodes: Node) -> list[Any]:
        """Return the values that `AsStored` will give, to check them."""
        return self.stored.load(nodes)

    def preview(self, node: Node) -> Any:
        """Return a value like the one that `Build` will give, to try something out on."""
        trial = TreeDecoder(self.context)
        trial.built.update(self.bound.built)
        return trial.load([node])[0]

    def means(self, name: str, cls: type) -> bool:
        """Whether a stored name is that of a live class."""
        return self.context.importer.means(name, cls)

    def supply(self, live: object, *, deeply: bool = False) -> None:
        """Let the classes and functions that the target holds be loaded without trust."""
        importer = self.context.importer
        enters_state = deeply and codec_for(type(live)).declared.kind is Kind.CUSTOM_SAVE
        seen = self._supplied_deeply[enters_state]
        for each in reachable(live, enters_state=enters_state, seen=seen) if deeply else (live,):
            if type(each) not in self._supplied:
                self._supplied.add(type(each))
                importer.supply(full_classname(type(each)), type(each))
            if callable(each) and not has_state_dict(each) and (name := importable_name(each)):
                importer.supply(name, each)

    def expect(self, owner: object, loaded: object, path: TreePath) -> None:
        """Have the attribute that `path` ends in compared, at the end, with a value that has no node."""
        self.plan.expected.append((path, owner, loaded))

    def missing(self, path: TreePath) -> None:
        self._misfit(self.plan.missing, path)

    def unexpected(self, path: TreePath) -> None:
        self._misfit(self.plan.unexpected, path)

    def different(self, path: TreePath) -> None:
        self.plan.different.append(path)

    def changed_default(self, path: TreePath) -> None:
        self.plan.changed_defaults.append(path)

    def mismatch(self, live: object, path: TreePath, problem: str) -> Value:
        self._misfit(self.plan.problems, (path, problem))
        return Keep(live)

    def _misfit(self, found: list[Any], finding: object) -> None:
        if self._attempt:
            self._attempt.has_failed = True
        else:
            found.append(finding)

    def wrong_kind(self, live: object, node: Node, path: TreePath) -> Value:
        kind = node.get("class", node.tag) if isinstance(node, Tagged) else type(node).__name__
        return self.mismatch(live, path, f"stored as {kind}, but the target has {type(live).__name__}")
