"""Write moved parts back into their nodes, and make nodes for the levels that only the target has."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from recordable.api.rename.parts import MODULE_FIELDS, Opener, Part, key_among
from recordable.codecs.torch import private
from recordable.codecs.torch.wrappers import unwrap
from recordable.engine.codec import ABSENT, Matcher
from recordable.engine.live import children_of, entries_of
from recordable.errors import MismatchError
from recordable.format.nodes import container_base, has_kind, has_tag
from recordable.format.records import Node, Record, Tagged, follow
from recordable.format.tags import Kind
from recordable.names import full_classname
from recordable.paths import TreePath, show

_WEIGHTS_ALONE = "torch.shell"


@dataclass
class Closer:
    record: Record
    opener: Opener
    matcher: Matcher

    def close(self, part: Part, live: Any, path: TreePath, *, is_in_module: bool) -> Node:
        """Return the node for a part, in the form that the live value in its place takes."""
        live = unwrap(live)
        if is_in_module and part.field == "items":  # A module, or its weights, that was an entry of its own.
            self.opener.open(part)
        if part.children is None:
            return part.weight if part.node is ABSENT else part.node
        is_module = isinstance(live, nn.Module) or has_kind(follow(part.node), Kind.MODULE)
        if is_module or (is_in_module and part.field != "attributes"):
            return self._close_module(part, live, path, is_outermost=not is_in_module)
        return self._close_holder(part, live, path)

    def _close_module(self, part: Part, live: Any, path: TreePath, *, is_outermost: bool) -> Node:
        fields, node = self._module_fields(part, live, path), follow(part.node)
        if not has_kind(node, Kind.MODULE):
            node = Tagged(_WEIGHTS_ALONE, {}, self.record, is_checked=True)
        elif node.tag != _WEIGHTS_ALONE:
            node.fields.update(fields)
        # A level with no class of its own still has to lead to the attributes of the modules below it.
        if "class" not in node and any(map(_has_structure, fields["modules"].values())):
            content = node.fields | {"modules": fields["modules"]}
            node.replace_with(Tagged("torch.module", content, self.record, is_checked=True))
        if is_outermost or "state_dict" in node:
            node.fields.update(_listing(part))
        return node

    def _module_fields(self, part: Part, live: Any, path: TreePath) -> dict[str, dict[str, Node]]:
        members, fields = _members_of(live), {field: dict[str, Node]() for field in MODULE_FIELDS}
        part.children = dict(_remaining(part, members))
        for name, child in part.children.items():
            member, place = members.get(name, ABSENT), (*path, name)
            closed = self.close(child, member, place, is_in_module=True)
            if child.field == "items" and child.children is None and child.node is not ABSENT:
                child.weight = child.node
            elif child.children is not None and child.field != "attributes":
                fields["modules"][name] = closed
            elif child.node is not ABSENT:
                fields[child.field][name] = closed
            if child.loaded is not ABSENT and live is not ABSENT:
                self.matcher.expect(live, child.loaded, place)
            if child.name and isinstance(member, nn.Parameter):
                self.matcher.former_names[id(member)] = child.name
        return fields

    def _close_holder(self, part: Part, live: Any, path: TreePath) -> Node:
        current, items = children_of(live), dict[Any, Node]()
        dotted = {key[: dot.start()] for key in map(str, current) for dot in re.finditer(r"\.", key)}
        for key, child in _remaining(part, current):
            if key not in current and (child.is_new or key in dotted):
                items |= self._flattened(child, str(key), dotted)
            else:
                items[key] = self.close(child, current.get(key, ABSENT), (*path, key), is_in_module=False)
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

    def _flattened(self, part: Part, name: str, dotted: Container[str]) -> Iterator[tuple[str, Node]]:
        """Yield its weights and items as a `state_dict` has them. `dotted` are the prefixes of the live keys."""
        if name in dotted:
            self.opener.open(part)
        if part.weight is not ABSENT:
            yield name, part.weight
        elif part.children is None and part.field == "items":
            yield name, part.node
        for key, child in (part.children or {}).items():
            yield from self._flattened(child, f"{name}.{key}", dotted)


def _remaining(part: Part, live: Mapping[Any, Any]) -> Iterator[tuple[Any, Part]]:
    """Yield its children under their live keys, less the husks that the target has no use for."""
    for step, child in (part.children or {}).items():
        if (key := key_among(live, step)) in live or not child.is_husk:
            yield key, child


def _members_of(live: Any) -> dict[str, Any]:
    if not isinstance(live, nn.Module):
        return {}
    return {**vars(live), **private.parameters(live), **private.buffers(live), **private.children(live)}


def _has_structure(node: Node) -> bool:
    return has_kind(node := follow(node), Kind.MODULE) and node.tag != _WEIGHTS_ALONE


def _listing(module: Part) -> dict[str, dict[str, Any]]:
    """Return the fields in which a module's node lists all the weights below it."""
    below = list(module.below())
    versions = {"": module.version} | {f"{name}.": each.version for name, each in below}
    return {
        "state_dict": {name: each.weight for name, each in below if each.weight is not ABSENT},
        "versions": {prefix: each for prefix, each in versions.items() if each is not None},
    }


def _refilled(container: Any, items: dict[Any, Node], path: TreePath) -> Node:
    content: Any = items if container_base(container) == "dict" else _in_order(items, path)
    if has_tag(container, "dict"):
        container.fields["pairs"] = [list(pair) for pair in items.items()]
    elif isinstance(container, Tagged):
        container.fields["items"] = content
    else:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(content)
    return cast(Node, container)


def _in_order(items: dict[Any, Node], path: TreePath) -> list[Node]:
    by_text = {str(key): node for key, node in items.items()}
    if holes := [index for index in range(len(items)) if str(index) not in by_text]:
        place = show((*path, holes[0]))
        raise MismatchError(f"`rename` leaves nothing at {place}, in the middle of a list.", path=place)
    return [by_text[str(index)] for index in range(len(items))]
