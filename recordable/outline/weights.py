"""A module's `state_dict`, found in an outline."""

from __future__ import annotations

from recordable.errors import MismatchError, UnsupportedError
from recordable.format.nodes import has_field, has_kind, has_tag
from recordable.format.tags import Kind
from recordable.outline.items import Item, Sort, parameters_of
from recordable.paths import Selector, show


def weights_at(root: Item, at: Selector) -> dict[str, Item] | None:
    """Each name of the `state_dict` with its item, tied ones under all their names.

    None if only loading can tell, as for a module that saved itself.
    """
    item = root.resolved
    holder, prefix = item, ""
    for depth in range(len(at.parts)):
        if _saved_itself(item):
            return None
        if item.is_module and has_field(item.node, "shell"):  # Its submodules are known by name alone.
            return _entries(item, "".join(f"{part}." for part in at.parts[depth:])) or None
        child = item.children[at.pick(depth, item.children)]
        item = child.resolved
        is_submodule = child.slot == "modules" and _state_dict(item) is None
        holder, prefix = (holder, f"{prefix}{child.path[-1]}.") if is_submodule else (item, "")
    if _saved_itself(item):
        return None
    if not item.is_module:
        return _plain_weights(item, root)
    if _state_dict(holder) is None:
        return None
    weights = _entries(holder, prefix)
    # An outer module's `state_dict` may rename or leave out what a submodule's own would have.
    is_complete = holder is item or {*parameters_of(item)} <= {*weights.values()}
    return weights if is_complete and not any(map(_is_member, weights.values())) else None


def _saved_itself(item: Item) -> bool:
    return has_kind(item.node, Kind.CUSTOM_SAVE)


def _is_member(item: Item) -> bool:
    return has_tag(item.node, "torch.member")


def _state_dict(item: Item) -> Item | None:
    return next((child.resolved for child in item.children.values() if child.slot == "state_dict"), None)


def _entries(module: Item, prefix: str) -> dict[str, Item]:
    state = _state_dict(module)
    named = {str(name): child.resolved for name, child in state.children.items()} if state else {}
    return {name.removeprefix(prefix): child for name, child in named.items() if name.startswith(prefix)}


def _plain_weights(item: Item, root: Item) -> dict[str, Item] | None:
    """A mapping of names to tensors is a `state_dict` already."""
    entries = {key: child.resolved for key, child in item.children.items() if not child.slot}
    if entries and all(type(key) is str and each.sort is Sort.TENSOR for key, each in entries.items()):
        return None if any(map(_is_member, entries.values())) else {str(k): v for k, v in entries.items()}
    problem = f"There is no module, and no mapping of names to tensors, at {show(item.path)}."
    if modules := [show(each.path) for each in root.walk(with_values=False) if each.is_module and each.file]:
        raise MismatchError(
            problem, path=show(item.path), remedy=f"Choose a module with `at`: {', '.join(modules[:10])}."
        )
    raise UnsupportedError(
        problem, path=show(item.path), remedy="Choose one with `at`; `recordable show` prints the paths."
    )
