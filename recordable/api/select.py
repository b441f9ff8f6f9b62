"""Apply `at` and `only` to nodes, so that what is not asked for is never read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.engine.live import children_of
from recordable.errors import NotFoundError
from recordable.format.nodes import children, container_base, entries, has_field, has_kind
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.logs import listed
from recordable.paths import Below, Selector, split


def meanings(selector: Selector, node: Node, context: LoadContext) -> list[Selector]:
    """Spell out a selector with dots or stars. One that matches nothing stays, for its reader to complain of."""

    def below(node: Node) -> dict[Any, Node] | None:
        node = follow(node)
        if not (found := children(node)) and has_kind(
            node, Kind.CUSTOM_SAVE, Kind.OPAQUE, Kind.MODULE, Kind.OBJECT
        ):
            return None
        keys = TreeDecoder(context).load([key for key, _ in found])
        return {key: child for key, (_, child) in zip(keys, found, strict=True)}

    return _spelled_out(selector, node, below)


def _spelled_out(selector: Selector, root: Any, below: Below[Any]) -> list[Selector]:
    paths = selector.find(root, below) if selector.pattern else []
    return [Selector(path, exact=False) for path in paths] or [selector]


def sole_meaning(at: Selector, context: LoadContext) -> Selector:
    refuse_several(at, found := meanings(at, context.checkpoint.root, context))
    return found[0] if len(split(found[0].parts)) == len(split(at.parts)) else at


def refuse_several(at: Selector, found: Sequence[Selector]) -> None:
    if len(found) > 1:
        raise NotFoundError(
            f"at='{at}' matches {listed(list(map(str, found)))}.", path=str(at), remedy="Name one of them."
        )


def narrowed(
    node: Node,
    only: Sequence[Selector],
    context: LoadContext,
    depth: int = 0,
    view: Callable[[Node], Node] = follow,
) -> Node:
    """Return a copy of a mapping's node with just the selected entries. Each node is seen through `view`."""
    if any(len(selector.parts) == depth for selector in only):
        return node
    node = view(node)
    if has_field(node, "is_mapping"):  # A `ModuleDict`.
        return node.with_fields(modules=narrowed(node.get("modules", {}), only, context, depth))
    if container_base(node) != "dict":
        raise _not_a_mapping(only)
    stored = entries(node)
    by_key = dict(zip(TreeDecoder(context).load([key for key, _ in stored]), stored, strict=True))
    groups = _grouped(only, by_key, depth)
    pairs: list[Any] = [
        [key, narrowed(value, groups[real], context, depth + 1, view)]
        for real, (key, value) in by_key.items()
        if real in groups
    ]
    if not isinstance(node, Tagged):
        return dict(pairs)
    items = Tagged("dict", {"pairs": pairs}, node.record)
    return items if node.tag == "dict" else node.with_fields(items=items)


def narrow_loaded(obj: Any, only: Sequence[Selector]) -> Any:
    """The same for a mapping that had to be loaded whole."""
    return _narrow(obj, [each for selector in only for each in _spelled_out(selector, obj, children_of)])


def _narrow(obj: Any, only: Sequence[Selector], depth: int = 0) -> Any:
    if any(len(selector.parts) == depth for selector in only):
        return obj
    if not isinstance(obj, dict):
        raise _not_a_mapping(only)
    groups = _grouped(only, obj, depth)
    for key, value in list(obj.items()):
        if key in groups:
            _narrow(value, groups[key], depth + 1)
        else:
            del obj[key]
    return obj


def _grouped(only: Sequence[Selector], keys: Mapping[Any, Any], depth: int) -> dict[Hashable, list[Selector]]:
    groups: dict[Hashable, list[Selector]] = {}
    for selector in only:
        groups.setdefault(selector.pick(depth, keys), []).append(selector)
    return groups


def _not_a_mapping(only: Sequence[Selector]) -> NotFoundError:
    named = ", ".join(f"'{selector}'" for selector in only)
    return NotFoundError(
        f"only=[{named}] picks entries of mappings, and this is none.", remedy="Use `at` for a part of it."
    )
