"""The folder of an object that saved itself, or that an older program wrote."""

from __future__ import annotations

import json
import posixpath

from recordable.errors import damaged
from recordable.format import layout
from recordable.format.records import Node, Record, Tagged
from recordable.plain import configs


def content_of(node: Tagged) -> Node:
    """Return its files by name. An older program's dicts, configs and mappings are known by their files."""
    names = _names(node)
    if node["given"] == "parent" and node.record.path not in node.record.records:
        if names == ["state_dict.json"]:
            return _older_json(node, _path(node, names[0]))
        if names == ["config.conf"] and not node["class"].endswith(".ConfigFileRecordable"):
            return configs.older_tree(node.record, _path(node, names[0]))
        if (records := _older_mapping(node, names)) is not None:
            return records
    return files(node)


def files(node: Tagged) -> dict[str, Node]:
    return {name: file_of(node, _path(node, name)) for name in _names(node)}


def file_of(node: Tagged, path: str) -> Tagged:
    """Return a node for a file that `node` names, so that it is read only if it is asked for."""
    return Tagged("attachment", {"name": path, "file": path}, node.record)


def records_inside(node: Tagged) -> dict[str, Node]:
    """Return the roots of the records that its `save` wrote straight into the folder, by their classes."""
    folder, records = layout.class_folder(node.record.path), node.record.records
    paths = [f"{folder}/{layout.RECORD}", *layout.records_in(folder, records.files.listing)]
    return {layout.class_name(path): records[path].root for path in paths if path in records}


def subfolders(node: Tagged) -> dict[str, Node]:
    """Return each as the record in it, if it holds just that, and otherwise as a folder like this one."""
    found: dict[str, Node] = {}
    for name in {name.partition("/")[0]: None for name in _names(node) if "/" in name}:
        folder = _folder(node, name, "folder")
        inside = list(records_inside(folder).values())
        tops = {each.partition("/")[0].removesuffix(layout.RECORD_SUFFIX) for each in _names(folder)}
        found[name] = inside[0] if len(inside) == len(tops) == 1 else folder
    return found


def _names(node: Tagged) -> list[str]:
    start = f"{layout.class_folder(node.record.path)}/"
    return sorted(
        path.removeprefix(start) for path in node.record.records.files.listing if path.startswith(start)
    )


def _path(node: Tagged, name: str) -> str:
    """From the record, which lies beside the folder."""
    return f"{layout.class_name(node.record.path)}/{name}"


def _folder(node: Tagged, name: str, given: str) -> Tagged:
    record = Record(node.record.records, node.record.resolve(_path(node, name)) + layout.RECORD_SUFFIX)
    return Tagged("own", {"class": posixpath.basename(name), "given": given}, record)


def _older_json(node: Tagged, path: str) -> Node:
    """It may hold `Infinity` and `NaN`."""
    try:
        value: Node = json.loads(node.record.read(path))
    except ValueError as error:
        file = node.record.records.files.describe(node.record.resolve(path))
        raise damaged(file, f"cannot be read ({error})") from error
    return value


def _older_mapping(node: Tagged, names: list[str]) -> dict[str, Node] | None:
    """A mapping wrote nothing but a folder for each key, with one class folder in it."""
    places = {tuple(name.split("/")[:-1][:2]): None for name in names}
    if not all(len(place) == 2 and layout.is_class_folder(place[1]) for place in places):
        return None
    records: dict[str, Node] = {place[0]: _folder(node, "/".join(place), "parent") for place in places}
    return records if len(records) == len(places) else None
