"""Apply `rename` to the stored tree, so that the match and the accounting see only the live paths.

The tree is opened along the paths that the rules name, parts are moved, and it is closed again in the shape
of the target. The nodes stay the same objects, so whatever refers to a moved weight follows it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from recordable.codecs.torch import private
from recordable.codecs.torch.saved_weights import SavedWeights, saved_weights
from recordable.codecs.torch.wrappers import unwrap
from recordable.engine.codec import ABSENT, Matcher
from recordable.engine.live import children_of, entries_of
from recordable.errors import MismatchError, NotFoundError
from recordable.format.records import (
    Node,
    Record,
    Tagged,
    container_base,
    entries,
    follow,
    has_kind,
    has_tag,
    is_plain,
    is_tensor,
)
from recordable.format.tags import Kind
from recordable.names import full_classname
from recordable.paths import Rule, TreePath, show

_MODULE_FIELDS = ("parameters", "buffers", "modules", "attributes")


@dataclass(eq=False)
class _Part:
    """What is stored under one path."""

    node: Node = ABSENT
    slot: str = "items"
    """The field of its holder that it came from."""
    weight: Node = ABSENT
    """What a `state_dict` has under this path, with the `name` that it has there."""
    name: str = ""
    version: Any = None
    loaded: Any = ABSENT
    """An attribute of a module that saved itself."""
    children: dict[Any, _Part] | None = None
    """None until it is opened."""
    is_source_above: bool = False

    def weights(self, prefix: str = "") -> Iterator[tuple[str, _Part]]:
        for key, child in (self.children or {}).items():
            yield f"{prefix}{key}", child
            yield from child.weights(f"{prefix}{key}.")

    @property
    def has_weights(self) -> bool:
        return any(each.weight is not ABSENT for _, each in self.weights())


def renamed(root: Node, record: Record, target: object, rules: list[Rule], matcher: Matcher) -> Node:
    matcher.supply(target, deeply=True)
    opener, top = _Opener(matcher), _Part(root)
    moves: dict[TreePath, TreePath] = {}
    for rule in sorted(rules, key=lambda each: each.source.parts.count("*")):
        if not (found := rule.source.find(top, opener.open)):
            raise NotFoundError(
                f"rename={{{rule}}} matches nothing in the checkpoint.",
                path=str(rule.source),
                remedy="Its keys are stored paths, counted from `at`. `recordable show` prints them.",
            )
        moves = {path: rule.apply(path) for path in found} | moves
    # The longest rule wins, and all apply at once, so that two names can be swapped.
    holder = _Part(children={"": top})
    moved = [(moves[path], _detach(holder, ("", *path))) for path in sorted(moves, key=len, reverse=True)]
    for path, part in sorted(moved, key=lambda each: len(each[0])):
        opener.attach(holder, ("", *path), part)
    return _Closer(record, opener, matcher).close(opener.open(holder)[""], target, (), is_in_module=False)


def _detach(part: _Part, path: TreePath) -> _Part:
    children = part.children or {}
    part.is_source_above = True
    return _detach(children[path[0]], path[1:]) if path[1:] else children.pop(path[0])


@dataclass
class _Opener:
    matcher: Matcher

    def open(self, part: _Part) -> dict[Any, _Part]:
        """Return its children. What is restored whole, such as an optimizer, has none."""
        if part.children is not None:
            return part.children
        node = follow(part.node)
        if has_kind(node, Kind.MODULE) or has_tag(node, "torch.own") or _is_state_dict(node):
            self._open_submodules(part, ())
            self._spread(saved_weights(node, self.matcher) or SavedWeights({}, {}), part)
        elif has_tag(node, "object") and "state_dict" not in node:
            part.children = _parts(node.get("attributes", {}), "attributes")
        elif container_base(node) in ("dict", "list", "tuple") and not _is_closed(node):
            part.children = _parts(node, "items")
        return part.children if part.children is not None else {}

    def _open_submodules(self, part: _Part, above: tuple[Node, ...]) -> None:
        node, part.children = follow(part.node), {}
        if has_kind(node, Kind.MODULE):
            for slot in _MODULE_FIELDS:
                part.children |= _parts(node.get(slot, {}), slot)
        for child in part.children.values():
            if child.slot == "modules" and child.node is not None and follow(child.node) not in above:
                self._open_submodules(child, (*above, node))

    def _spread(self, saved: SavedWeights, part: _Part) -> None:
        """Hang each entry of a `state_dict` where its name leads."""
        for name, node in saved.nodes.items():
            weight = _made(part, name.split("."))
            weight.weight, weight.name = node, name
        for prefix, version in saved.versions.items():
            _made(part, prefix.split(".")[:-1]).version = version
        for prefix, name, value in saved.attributes:
            _made(part, (prefix + name).split(".")).loaded = value

    def attach(self, holder: _Part, path: TreePath, part: _Part, depth: int = 0) -> None:
        children = self.open(holder)
        if holder.children is None and (holder.node is not ABSENT or holder.weight is not ABSENT):
            raise _collision(path[1:depth])
        holder.children, key = children, _key_among(children, path[depth])
        if depth + 1 < len(path):
            self.attach(children.setdefault(key, _Part()), path, part, depth + 1)
        elif (other := children.get(key)) is None or self._is_husk(other):
            children[key] = part
        elif self.open(other) and self.open(part):  # Two holders become one, unless what they hold collides.
            children[key] = part
            for name, child in self.open(other).items():
                if not (child.slot == "attributes" and is_plain(child.node) and name in self.open(part)):
                    self.attach(part, (*path, name), child, depth + 1)
        else:
            raise _collision(path[1:])

    def _is_husk(self, part: _Part) -> bool:
        """Whether it is a wrapper whose content has moved out."""
        is_module = part.node is ABSENT or has_kind(follow(part.node), Kind.MODULE, Kind.CUSTOM_SAVE)
        return part.is_source_above and (not part.has_weights if is_module else not part.children)


def _parts(node: Node, slot: str) -> dict[Any, _Part]:
    return {key: _Part(child, slot) for key, child in entries(node)}


def _made(part: _Part, steps: list[str]) -> _Part:
    for step in steps:
        part.children = part.children or {}
        part = part.children.setdefault(step, _Part())
    return part


def _is_state_dict(node: Node) -> bool:
    if container_base(node) != "dict" or _is_closed(node):
        return False
    named = [(key, is_tensor(follow(each))) for key, each in entries(node)]
    if not (named and all(type(key) is str for key, _ in named)):
        return False
    return all(holds for _, holds in named) or any(holds and "." in key for key, holds in named)


def _is_closed(container: Node) -> bool:
    has_form = isinstance(container, Tagged) and ("state_dict" in container or "fields" in container)
    return has_form or not all(is_plain(key) for key, _ in entries(container))


def _key_among(keys: Mapping[Any, Any], step: Hashable) -> Hashable:
    """In a string, `0` also means the index."""
    return step if step in keys else next((key for key in keys if str(key) == step), step)


def _collision(path: TreePath) -> MismatchError:
    return MismatchError(
        f"`rename` puts two stored values at {show(path)}.",
        path=show(path),
        remedy="Give the other one a rule too, which may lead to a name that the target lacks.",
    )


@dataclass
class _Closer:
    """Writes the parts back into their nodes, and makes nodes for the levels that only the target has."""

    record: Record
    opener: _Opener
    matcher: Matcher

    def close(self, part: _Part, live: Any, path: TreePath, *, is_in_module: bool) -> Node:
        node, live = follow(part.node), unwrap(live)
        is_module = isinstance(live, nn.Module) or has_kind(node, Kind.MODULE)
        if is_in_module and part.slot == "items":  # A module, or its weights, that was an entry of its own.
            self.opener.open(part)
        if part.children is None:
            return part.weight if part.node is ABSENT else part.node
        if is_module or (is_in_module and part.slot != "attributes"):
            return self._close_module(part, live, path, is_outermost=not is_in_module)
        return self._close_holder(part, live, path)

    def _remaining(self, part: _Part, live: Mapping[Any, Any]) -> Iterator[tuple[Any, _Part]]:
        for step, child in (part.children or {}).items():
            if (key := _key_among(live, step)) in live or not self.opener._is_husk(child):
                yield key, child

    def _close_module(self, part: _Part, live: Any, path: TreePath, *, is_outermost: bool) -> Node:
        tables = _tables_of(live)
        members = {name: value for table in tables.values() for name, value in table.items()}
        fields: dict[str, dict[str, Node]] = {slot: {} for slot in _MODULE_FIELDS}
        part.children = dict(self._remaining(part, members))
        for name, child in part.children.items():
            member, place = members.get(name, ABSENT), (*path, name)
            closed = self.close(child, member, place, is_in_module=True)
            if child.slot == "items" and child.children is None and child.node is not ABSENT:
                child.weight = child.node
            elif child.children is not None and child.slot != "attributes":
                fields["modules"][name] = closed
            elif child.node is not ABSENT:
                fields[child.slot][name] = closed
            if child.loaded is not ABSENT and live is not ABSENT:
                self.matcher.expect(live, child.loaded, place)
            if child.name and isinstance(member, nn.Parameter):
                self.matcher.former_names[id(member)] = child.name
        node = follow(part.node)
        if not has_kind(node, Kind.MODULE):
            node = Tagged("torch.shell", {}, self.record, is_checked=True)
        elif node.tag != "torch.shell":
            node.fields.update(fields)
        if "class" not in node and any(map(_has_structure, fields["modules"].values())):
            node.replace_with(
                Tagged(
                    "torch.module", node.fields | {"modules": fields["modules"]}, self.record, is_checked=True
                )
            )
        if is_outermost or "state_dict" in node:
            below = list(part.weights())
            versions = {"": part.version} | {f"{name}.": each.version for name, each in below}
            node.fields["state_dict"] = {
                name: each.weight for name, each in below if each.weight is not ABSENT
            }
            node.fields["versions"] = {prefix: each for prefix, each in versions.items() if each is not None}
        return node

    def _close_holder(self, part: _Part, live: Any, path: TreePath) -> Node:
        current, items = ({} if live is ABSENT else children_of(live)), dict[Any, Node]()
        for key, child in self._remaining(part, current):
            if key in current or child.node is not ABSENT or child.children is None:
                items[key] = self.close(child, current.get(key, ABSENT), (*path, key), is_in_module=False)
                continue
            for name, each in child.weights(f"{key}."):  # The target has them under dotted keys, if at all.
                if each.weight is not ABSENT or (each.node is not ABSENT and each.slot == "items"):
                    items[name] = each.node if each.weight is ABSENT else each.weight
        items = {key: node for key, node in items.items() if node is not ABSENT}
        node = follow(part.node)
        if has_tag(node, "object"):
            node.fields["attributes"] = items
            return node
        if container_base(node) is not None:
            return _refilled(node, items, path)
        if live is not ABSENT and entries_of(live) is None:
            return Tagged("object", {"class": full_classname(type(live)), "attributes": items}, self.record)
        return _refilled([] if isinstance(live, list | tuple) else {}, items, path)


def _tables_of(live: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(live, nn.Module):
        return {}
    return {
        "attributes": vars(live),
        "parameters": private.parameters(live),
        "buffers": private.buffers(live),
        "modules": private.children(live),
    }


def _has_structure(node: Node) -> bool:
    return has_kind(node := follow(node), Kind.MODULE) and node.tag != "torch.shell"


def _refilled(container: Any, items: dict[Any, Node], path: TreePath) -> Node:
    content: Any = items
    if container_base(container) != "dict":
        by_text = {str(key): node for key, node in items.items()}
        if holes := [index for index in range(len(items)) if str(index) not in by_text]:
            raise MismatchError(
                f"`rename` leaves nothing at {show((*path, holes[0]))}, in the middle of a list."
            )
        content = [by_text[str(index)] for index in range(len(items))]
    if has_tag(container, "dict"):
        container.fields["pairs"] = [list(pair) for pair in items.items()]
    elif isinstance(container, Tagged):
        container.fields["items"] = content
    else:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(content)
    return container  # type: ignore[no-any-return]
