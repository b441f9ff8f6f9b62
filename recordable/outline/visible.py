"""Which children of an item a person wants to see. The others are its bookkeeping."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from recordable.format.nodes import has_field
from recordable.outline.items import Item, Sort


def visible(item: Item, *, with_layers: bool) -> tuple[Item, Collection[Hashable]]:
    """Return the item whose children stand below this one, and their keys.

    A module shows its files and what leads to a record, or else, `with_layers`, its submodules and parameters.
    """
    if item.sort is not Sort.GROUP:
        return item, ()
    branches = item.branches()
    if item.is_module and with_layers:
        return item, [each.path[-1] for each in branches if each.slot in ("modules", "parameters", "files")]
    if item.is_module:
        return item, [each.path[-1] for each in branches if each.sort is Sort.FILE or leads_to_record(each)]
    keys = _without(item.entries.keys(), list(filter(_is_private, branches)))
    if not _is_stateful(item):
        return item, keys
    keys = _without(keys, [each for each in branches if each.is_restating])
    only = item.child(*keys) if len(keys) == 1 else None
    return (only, only.entries.keys()) if only and only.slot and only.text == "dict" else (item, keys)


def opens(parent: Item, child: Item) -> bool:
    """Whether the children of a child are of interest too."""
    return child.sort is Sort.GROUP and (not _is_stateful(parent) or leads_to_record(child))


def leads_to_record(item: Item) -> bool:
    return any(each.file and each.sort is Sort.GROUP for each in item.walk(with_values=False))


def _is_stateful(item: Item) -> bool:
    """Whether it is an object with a `state_dict`, or with data in its codec's own form."""
    return has_field(item.node, "state_dict") or has_field(item.node, "data")


def _is_private(item: Item) -> bool:
    return item.slot == "attributes" and str(item.path[-1])[:1] == "_" and not leads_to_record(item)


def _without(keys: Collection[Hashable], unwanted: list[Item]) -> Collection[Hashable]:
    """Unless nothing would be left."""
    if not unwanted:
        return keys
    hidden = {each.path[-1] for each in unwanted}
    return [key for key in keys if key not in hidden] or keys
