"""What an object holds beside its `state_dict`: an optimizer inside a wrapper, a generator inside a module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from recordable.codecs.python.entries import is_keyed_by_ids
from recordable.codecs.python.state import attributes_of, set_attributes
from recordable.engine.codec import ABSENT, Matcher
from recordable.engine.live import children_of, is_array, is_state, is_trained
from recordable.engine.plan import Replace, Stage, Update, Value
from recordable.engine.registry import codec_for
from recordable.format.nodes import PLAIN, children, has_field, has_kind, has_tag, is_plain
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.paths import TreePath


def has_own_state(value: Any) -> bool:
    """Whether it is a module, an optimizer, a generator, a parameter or the like, rather than data."""
    codec = codec_for(type(value))
    is_its_own = codec.is_generator or codec.is_training_state or codec.declared.kind is Kind.CUSTOM_SAVE
    return is_its_own or is_state(value, counts_arrays=False) or is_trained(value)


def _set_attribute(owner: object, name: str, value: object) -> None:
    set_attributes(owner, {name: value})


@dataclass
class Held:
    """Fills what lies in the attributes of one holder and its parts. None of it has to fit."""

    holder: Tagged
    matcher: Matcher
    is_wanted: Callable[[Any], bool] = has_own_state
    obeys_selectors: bool = False
    spared: Set[int] = frozenset()
    """The nodes that `load_state_dict` gets. They must not stand for the live data that it will overwrite."""
    _visited: set[tuple[int, int]] = field(default_factory=set)

    def search(self, live: Any, node: Node, path: TreePath) -> None:
        """Fill what is wanted, in containers and plain objects too. All else stays as it is."""
        if not (type(live) in PLAIN or is_plain(node)):
            self.matcher.defer(self._search, live, node, path, stage=Stage.HELD)

    def restore(
        self,
        owner: object,
        live: Any,
        node: Node,
        path: TreePath,
        put: Callable[[Any, str, Any], object] = _set_attribute,
    ) -> None:
        """Give the attribute that `path` ends in its stored value, whatever that is. `live` may be `ABSENT`."""
        # In an attempt of its own, so that an optimizer is filled even if its neighbours aren't.
        self.search(live, node, path)
        is_local = has_tag(node := follow(node), "torch.device") or has_kind(node, Kind.GAP, Kind.PICKLE)
        is_same = is_plain(node) and type(live) is type(node) and live == node
        if not (is_local or is_same or has_own_state(live)):
            self.matcher.defer(self._attempt, self._match_attribute, owner, live, node, path, put)

    def _attempt(self, match: Callable[..., object], *arguments: Any) -> None:
        self.matcher.attempt(match, *arguments, obeys_selectors=self.obeys_selectors)

    def _search(self, live: Any, node: Node, path: TreePath) -> None:
        matcher, stack = self.matcher, [(live, node, path)]
        while stack:
            live, node, path = stack.pop()
            if id(node := follow(node)) in self.spared or (id(live), id(node)) in self._visited:
                continue
            self._visited.add((id(live), id(node)))
            if self.obeys_selectors and not matcher.selects(path):
                matcher.leave_alone(live)
            elif self.is_wanted(live):
                self._fill(live, node, path)
            elif _is_open(node) and not (has_own_state(live) or matcher.is_paired(live)):
                current = children_of(live)
                below = [(key, each) for key, each in children(node) if is_plain(key) and not is_plain(each)]
                stack += [(current[key], each, (*path, key)) for key, each in below[::-1] if key in current]

    def _fill(self, live: Any, node: Node, path: TreePath) -> None:
        matcher = self.matcher
        if matcher.is_left_to(self.holder, live, node):
            self._attempt(lambda: matcher.match(live, node, path, in_place=True))
        elif not matcher.is_paired(live) and matcher.counterpart(node) is None:
            matcher.refer(live, node, path)

    def _match_attribute(
        self, owner: object, live: Any, node: Node, path: TreePath, put: Callable[..., object]
    ) -> None:
        matcher = self.matcher
        if is_keyed_by_ids(node) or not matcher.needs(node).nodes.isdisjoint(self.spared):
            return
        value: Value
        if live is ABSENT:
            value = Replace(node, path)
        elif is_array(live) and has_field(node, "shape") and list(live.shape) != node["shape"]:
            value = matcher.replace(live, node, path)  # A cache, say, that has grown.
        else:
            value = matcher.match(live, node, path)
        if isinstance(value, Replace) and matcher.holds_state(node):
            matcher.unexpected(path)  # A module or an optimizer is never made up.
        matcher.add(Update(path, owner, put, (path[-1], value)))


def _is_open(node: Node) -> bool:
    return not isinstance(node, Tagged) or node.kind is Kind.CONTAINER or node.tag == "object"


def settable(owner: object, names: Iterable[str]) -> dict[str, Any]:
    """Return the live value, or `ABSENT`, of each stored attribute that can be set directly.

    That leaves out what a `__getstate__` makes up or converts, and names that mean something else by now.
    """
    own, shown = attributes_of(owner), codec_for(type(owner)).live_part(owner, "attributes") or {}
    if not isinstance(shown, Mapping):
        return {}
    return {
        name: own.get(name, ABSENT)
        for name in names
        if own.get(name, ABSENT) is shown.get(name, ABSENT) and (name in own or _is_free(owner, name))
    }


def _is_free(owner: object, name: str) -> bool:
    return type(getattr(type(owner), name, ABSENT)) in PLAIN or not hasattr(owner, name)
