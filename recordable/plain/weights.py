"""A module's `state_dict`, found without the module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from recordable.codecs.torch.private import NON_PERSISTENT, STATE_DICT_VERSIONS
from recordable.codecs.torch.wrappers import PLAIN_VERSION, below, prefixes_of
from recordable.format import layout
from recordable.format.nodes import entries, has_field, has_kind, has_tag, is_tensor, walk
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind


def state_dict_of(module: Tagged) -> Tagged | None:
    """Return the node of what `load_state_dict` takes. None if nothing says which weights a submodule has."""
    listing = module if "state_dict" in module else _listed_by_outer(module)
    if listing is None:
        return None
    weights = dict(entries(listing["state_dict"]))
    prefixes = {"", *(prefix for name in weights for prefix in prefixes_of(name))}
    versions: dict[str, Any] = dict.fromkeys(sorted(prefixes), PLAIN_VERSION)
    versions.update(entries(listing.get("versions", {})))
    attributes = {
        STATE_DICT_VERSIONS: {prefix[:-1]: dict(entries(each)) for prefix, each in versions.items()}
    }
    fields = {"class": "collections.OrderedDict", "base": "dict", "items": weights, "attributes": attributes}
    return Tagged("collection", fields, module.record)


def listed_submodules(module: Tagged) -> dict[str, Tagged]:
    """Return the submodules that its `state_dict` names, for a module of which nothing else is stored."""
    names = (name.partition(".") for name, _ in entries(module.get("state_dict", {})))
    return {child: _below(module, f"{child}.") for child in {first: None for first, dot, _ in names if dot}}


def saved_by_super(module: Tagged) -> Tagged | None:
    """Return the record that `super().save` wrote for a module with its own `save`, if it has all the weights."""
    members = module.get("members", {}).values()
    return _inner_record(module) if all(member_of(follow(each)) for each in members) else None


def member_of(member: Node) -> Tagged | None:
    """Return the tensor that a member stands for. None if only the `load` of its module could read it."""
    if not (has_tag(member, "torch.member") and (inner := _inner_record(follow(member["of"])))):
        return None
    listed = follow(inner["state_dict"])
    tensor = follow(listed.get(member["name"])) if isinstance(listed, dict) else None
    facts = ("dtype", "shape")
    return tensor if is_tensor(tensor) and all(tensor.get(each) == member[each] for each in facts) else None


def _inner_record(module: Node) -> Tagged | None:
    if not has_tag(module, "torch.own"):
        return None
    folder, records = layout.class_folder(module.record.path), module.record.records
    if module["given"] == "folder":  # It wrote more, beside the class folder that `super().save` made.
        folder += f"/{layout.folder_for_class(module['class'])}"
    inner = records[path].root if (path := f"{folder}/{layout.RECORD}") in records else None
    return inner if has_field(inner, "state_dict") and inner.class_name == module.class_name else None


def _listed_by_outer(module: Tagged) -> Tagged | None:
    """Only the outermost module has a `state_dict`, which may rename or leave out what a submodule holds."""
    places = (
        _below(outer, prefix)
        for outer in walk(module.record.root)
        if outer.kind is Kind.MODULE and "state_dict" in outer
        for prefix, each in _submodules(outer)
        if each is module
    )
    listing = next(places, None) or _shell(module, {}, {})
    listed = {name: follow(each) for name, each in listing["state_dict"].items()}
    present = set(map(id, listed.values()))
    lacking = {name: each for name, each in _held(module) if name not in listed and id(each) not in present}
    if "state" in module and not listed:  # Its own `__getstate__` hides what it holds.
        return None
    return listing.with_fields(state_dict=listed | lacking)


def _below(outer: Tagged, prefix: str) -> Tagged:
    weights, versions = (dict(entries(outer.get(field, {}))) for field in ("state_dict", "versions"))
    return _shell(outer, below(weights, prefix), below(versions, prefix))


def _shell(near: Tagged, weights: Mapping[str, Any], versions: Mapping[str, Any]) -> Tagged:
    return Tagged("torch.shell", {"shell": None, "state_dict": weights, "versions": versions}, near.record)


def _submodules(
    module: Tagged, prefix: str = "", above: tuple[Tagged, ...] = ()
) -> Iterator[tuple[str, Tagged]]:
    """Yield it and each module inside, with the prefix of its names."""
    yield prefix, module
    for name, child in module.get("modules", {}).items():
        if isinstance(child := follow(child), Tagged) and child not in (inside := (*above, module)):
            yield from _submodules(child, f"{prefix}{name}.", inside)


def _held(module: Tagged) -> Iterator[tuple[str, Node]]:
    """Yield what torch's own `state_dict` would find in it."""
    for prefix, each in _submodules(module):
        if has_kind(each, Kind.CUSTOM_SAVE):
            named = each.get("members", {}) | each.get("tied", {})
        elif "shell" in each:
            named = dict(entries(each["state_dict"]))
        else:
            unsaved = {name for _, name in entries(each.get("attributes", {}).get(NON_PERSISTENT))}
            buffers = {name: held for name, held in each.get("buffers", {}).items() if name not in unsaved}
            named = each.get("parameters", {}) | buffers
        yield from ((prefix + name, follow(held)) for name, held in named.items() if held is not None)
