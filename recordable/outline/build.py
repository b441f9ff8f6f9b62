"""Turn records into items. Every field and every file has a place, whether or not its tag is known."""

from __future__ import annotations

import posixpath
import re
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard

from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.format import layout, safetensors, strict_json
from recordable.format.arrays import ARRAY_FIELDS, PLACEMENT_FIELDS, Span, place
from recordable.format.nodes import (
    PLAIN,
    are_plain,
    bare_container,
    container_base,
    entries,
    has_kind,
    has_tag,
    is_plain,
)
from recordable.format.records import Link, Node, Record, Records, Tagged, follow
from recordable.format.tags import SHARDED, UNKNOWN, Kind, Role
from recordable.outline.items import TEXT_ROOM, Item, Label, Sort
from recordable.outline.literals import is_literal, literal
from recordable.paths import TreePath, show

_CONTENT = ("data", "state", "state_dict")
"""Fields that are worth an item even when they hold a plain value."""
_ARRAY_KINDS = (Kind.TENSOR, Kind.ARRAY, Kind.MEMBER)
_TENSOR_FIELDS = {"dtype", "shape", "parameter", "requires_grad", *ARRAY_FIELDS}
_NO_FACTS = PLACEMENT_FIELDS | {"dtype", "shape"}
_LARGEST_JSON = 1 << 20
_RECORD_START = re.compile(rb'\{\s*"recordable"\s*:')


def outline(checkpoint: Checkpoint, *, path: TreePath = (), opens_json: bool = False) -> Item:
    """The item of its root. If it `opens_json`, the JSON files that a class wrote have children too."""
    return _Builder(checkpoint.files, opens_json).build(checkpoint.root_path, path)


def outline_of_plain(files: Files, value: object, path: TreePath) -> Item:
    """The item of a value from the manifest."""
    data = strict_json.dumps(strict_json.from_plain(value, show(path)), show(path))
    node = strict_json.loads(data, Record(Records(files), "").adopt)
    return _Builder(files, opens_json=False).fill(Item(path), node)


def facts(item: Item) -> dict[str, str]:
    """The fields of an item's node that have no item of their own, less an array's dtype, shape and place."""
    node = item.node
    if item.sort is Sort.VALUE or not isinstance(node, Tagged) or node.tag in ("dict", "list"):
        return {}
    if _is_config(node):
        return _config_facts(node)
    if _is_dataset(node):
        return {}
    if item.sort is Sort.TENSOR:
        found, unwanted = {}, _NO_FACTS
    else:
        found, unwanted = {"$": repr(node.tag)}, frozenset()
    if item.entries:
        unwanted |= {child.slot for child in item.branches()}
    for name, value in node.fields.items():
        if name not in unwanted and node.role(name) not in (Role.ENTRIES, Role.NAMED):
            found[name] = _text(value)
    if (stored := node.array) and stored.view:
        found["shares memory"] = "True"
    if node.version != 1:
        found["codec version"] = str(node.version)
    return found


def _is_config(node: Tagged) -> bool:
    """A later version of the tag is shown field by field, as any unknown one is."""
    return node.tag == "omegaconf.config" and "values" in node.fields and node.declared is not UNKNOWN


def _is_dataset(node: Tagged) -> bool:
    return node.tag == "pyarrow.dataset" and "parts" in node.fields and node.declared is not UNKNOWN


def _config_facts(node: Tagged) -> dict[str, str]:
    """Each flag and type of an OmegaConf config."""
    found = {}
    for keys, name, value in (*node["state"]["flags"], *node["state"]["types"]):
        place = "/".join(key if isinstance(key, str) else _text(key) for key in keys)
        found[f"{name} of {place}" if keys else name] = _text(value)
    return found


def _text(node: Node) -> str:
    return literal(node) if is_literal(node) else repr(node)


def _is_array(node: Node) -> TypeGuard[Tagged]:
    """A nested tensor is none: its shape lists those of its items."""
    return has_kind(node, *_ARRAY_KINDS) and node.get("shape") is not None and node.tag != "torch.nested"


class _Builder:
    def __init__(self, files: Files, opens_json: bool) -> None:
        self._files, self._records, self._opens_json = files, Records(files, accepts_newer=True), opens_json
        self._items: dict[int, Item] = {}
        """By the id of their node."""
        self._owners: dict[str, Item] = {}
        """The item of each record, by its class folder."""
        self._used: set[str] = set()
        self._spans: set[Span] = set()
        self._links: deque[Item] = deque()
        self._keyed_by_links: deque[tuple[Item, list[tuple[Node, Node]]]] = deque()

    def build(self, root: str, path: TreePath) -> Item:
        folder = posixpath.dirname(root) if root.endswith(layout.RECORD_SUFFIX) else layout.class_folder(root)
        item = self._record(root, Item(path))
        self._settle()
        self._place_files(folder and f"{folder}/")
        return item

    def _settle(self) -> None:
        """Mentions wait until all that is stored in place has its item. What lies outside comes in here."""
        while self._keyed_by_links or self._links:
            if self._keyed_by_links:
                self._add_pairs(*self._keyed_by_links.popleft())
            else:
                item = self._links.popleft()
                self.fill(item, follow(item.node))

    def _record(self, file: str, item: Item) -> Item:
        record = self._records[file]
        if file in self._used:
            return self.fill(item, record.root)
        item.file = file
        self._owners.setdefault(layout.class_folder(file), item)
        self._used.update([file, *record.tensor_files, *record.packed_files])
        self.fill(item, record.root)
        if isinstance(root := record.root, Tagged):
            if item.sort is Sort.GROUP and item.text == root.tag != "dict":
                item.text = layout.class_name(file)
            if root.tag == "protocol.dict":
                self._used.add(record.resolve("state_dict.json"))
            elif isinstance(name := root.get("config"), str):
                self._add_json(item, record.resolve(name))
        return item

    def _add(self, parent: Item, key: Hashable, node: Node, slot: str = "") -> Item:
        wanted, count = key, 1
        while key in parent.entries:
            key = Label(f"{wanted}~{(count := count + 1)}")
        child = parent.entries[key] = Item((*parent.path, key), slot, node=node)
        if isinstance(node, Link) and node.tag == "record":
            return self._record(node.path, child)
        if isinstance(node, Link):
            self._links.append(child)
            return child
        return self.fill(child, node)

    def fill(self, item: Item, node: Node) -> Item:
        item.node = node
        if not is_plain(node) and (first := self._items.setdefault(id(node), item)) is not item:
            item.target = first
        elif _is_array(node):
            self._fill_tensor(item, node)
        elif is_literal(value := item.value):
            item.sort, item.text = Sort.VALUE, literal(value, TEXT_ROOM)
        elif not isinstance(node, Tagged):
            item.sort, item.text = Sort.GROUP, type(node).__name__
            self._add_entries(item, node)
        elif node.tag == "attachment":
            item.sort, item.text = Sort.GROUP, node.tag
            self._used.add(path := node.record.resolve(node["file"]))
            self._add_file(item, node["name"], path)
        elif _is_config(node):
            self._fill_config(item, node)
        elif _is_dataset(node):
            self._fill_dataset(item, node)
        else:
            item.sort, item.text = Sort.GROUP, node.class_name or node.tag
            self._add_fields(item, node, node.fields)
        return item

    def _fill_tensor(self, item: Item, node: Tagged) -> None:
        # How a tensor was shared out among ranks is no part of its value.
        item.sort, item.text = Sort.TENSOR, "torch.tensor" if node.tag in SHARDED else node.tag
        if stored := node.array:
            self._used.update(chunk.file for chunk in stored.chunks)
            if stored.view is None:
                item.size = stored.nbytes
            elif stored.view not in self._spans:
                self._spans.add(stored.view)
                item.size = stored.view.nbytes
        if not node.fields.keys() <= _TENSOR_FIELDS:
            self._add_fields(item, node, [name for name in node.fields if name not in _TENSOR_FIELDS])

    def _fill_config(self, item: Item, node: Tagged) -> None:
        """Its keys come right below it. The YAML file only says them again."""
        item.sort, item.text = Sort.GROUP, node.class_name or node.tag
        if container_base(node["values"]):
            self._add_entries(item, node["values"])
        else:
            self._add(item, Label("(value)"), node["values"], "values")
        for parent in node.get("parents", ()):
            self._add(item, Label("(parent)"), parent, "parents")
        self._add_entries(item, node.get("attributes", {}), "attributes")
        if "yaml" in node:
            self._used.add(node.record.resolve(node["yaml"]))

    def _fill_dataset(self, item: Item, node: Tagged) -> None:
        """Its parts go by their numbers, so that those of two saves pair up. Each says the schema again."""
        item.sort, item.text = Sort.GROUP, node.class_name or node.tag
        self._add(item, "rows", node["rows"], "rows")
        self._add(item, "columns", dict(node["columns"]), "columns")
        for number, name in enumerate(node["parts"]):
            self._used.add(path := node.record.resolve(name))
            self._add_file(item, f"part {number}", path)

    def _add_fields(self, item: Item, node: Tagged, names: Iterable[str]) -> None:
        for name in names:
            if (role := node.role(name)) is Role.ENTRIES:
                self._add_entries(item, node)
            elif role is Role.NAMED:
                self._add_entries(item, node[name], name)
            elif name in _CONTENT or not is_literal(node[name]):
                self._add(item, name, node[name], name)

    def _add_entries(self, item: Item, container: Node, slot: str = "") -> None:
        bare = None if slot or item.entries else bare_container(container)
        if type(bare) is dict and are_plain(bare.values()):  # Such as a vocabulary.
            item.entries.update(bare.items())
            return
        pairs = entries(container)
        self._records.fetch(each.path for _, each in pairs if isinstance(each, Link) and each.tag == "record")
        if any(has_tag(key, "ref") for key, _ in pairs):
            self._keyed_by_links.append((item, pairs))
        else:
            self._add_pairs(item, pairs, slot)

    def _add_pairs(self, item: Item, pairs: list[tuple[Node, Node]], slot: str = "") -> None:
        """An optimizer's state is keyed by parameters, which read best by their own paths."""
        for index, (key, value) in enumerate(pairs):
            if type(key) is str or type(key) is int:
                self._add_entry(item, key, value, slot)
            elif is_literal(key):
                self._add_entry(item, Label(literal(key)), value, "")
            elif has_tag(key, "ref") and (known := self._items.get(id(follow(key)))):
                self._add(item, Label(".".join(map(str, known.path))), value)
            else:
                self._add(item, Label(f"key {index}"), key)
                self._add(item, Label(f"value {index}"), value)

    def _add_entry(self, parent: Item, key: Hashable, node: Node, slot: str) -> None:
        if type(node) in PLAIN and not slot and key not in parent.entries:
            parent.entries[key] = node
        else:
            self._add(parent, key, node, slot)

    # Files that no node describes: what a class's own `save` wrote, and attachments.

    def _place_files(self, prefix: str) -> None:
        every = (*self._files.listing, *self._files.empty_folders)
        paths = [path for path in every if path.startswith(prefix)]
        for path in sorted(filter(layout.is_record, paths), key=lambda path: (path.count("/"), path)):
            if path not in self._used and (place := self._place_of(path)) and self._is_record(path):
                owner, name = place
                key = posixpath.dirname(layout.class_folder(name)) or layout.class_folder(name)
                self._add(owner, key, Link("record", {"record": path}, Record(self._records, "")), "files")
                self._settle()
        for path in paths:
            if path not in self._used and (place := self._place_of(path)):
                self._add_file(*place, path)

    def _place_of(self, path: str) -> tuple[Item, str] | None:
        """The innermost record around a file, and the file's name there."""
        folder = posixpath.dirname(path)
        while folder and folder not in self._owners:
            folder = posixpath.dirname(folder)
        return (self._owners[folder], path[len(folder) + 1 :]) if folder else None

    def _is_record(self, path: str) -> bool:
        return path in self._files.listing and bool(_RECORD_START.match(self._start_of(path, 64)))

    def _start_of(self, path: str, size: int) -> bytearray:
        return StoredBytes(self._files, path, 0, min(size, self._files.size(path))).read()

    def _add_file(self, owner: Item, name: str, path: str) -> None:
        is_folder = path not in self._files.listing
        key = Label(name + "/" * is_folder)
        item = owner.entries[key] = Item((*owner.path, key), "files", Sort.FILE, "file", file=path)
        item.size = 0 if is_folder else self._files.size(path)
        if not is_folder and path.endswith(".safetensors"):
            self._add_tensors(item, path)
        elif not is_folder and path.endswith(".json") and self._opens_json and item.size <= _LARGEST_JSON:
            self._add_json(item, path)

    def _add_tensors(self, item: Item, path: str) -> None:
        try:
            header = safetensors.read_header(lambda size: self._start_of(path, size), item.size)
        except ValueError:  # A class may give any file this name.
            return
        record = Record(self._records, path, tensor_files=[path])
        for tensor, offset in header.tensors:
            typed = safetensors.to_stored(tensor)
            fields = {"dtype": typed[0], "shape": typed[1]} if typed else {"shape": [tensor.nbytes]}
            place(fields, 0, offset)
            node = Tagged("torch.tensor" if typed else "bytes", fields, record)
            item.size -= self._add(item, tensor.name, node).size

    def _add_json(self, item: Item, path: str) -> None:
        """Give an item the keys of a JSON file. If that holds no object, it is left as any other file."""
        record = Record(self._records, path)

        def adopt(fields: dict[str, Any]) -> Node:
            """Only a config's scalars are tagged here; to another file, `$` is a key like the rest."""
            if "$" not in fields:
                return fields
            if item.sort is not Sort.FILE and fields.keys() == {"$", "value"} and type(fields["$"]) is str:
                return Tagged(fields["$"], {"value": fields["value"]}, record, declared=UNKNOWN)
            return Tagged("dict", {"pairs": list(map(list, fields.items()))}, record)

        try:
            document = strict_json.loads(self._start_of(path, strict_json.MAX_BYTES), adopt)
        except ValueError:
            return
        if container_base(document) == "dict":
            self._used.add(path)
            self._add_entries(item, document)
