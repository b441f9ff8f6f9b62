"""Turn records into items. Every field and every file has a place, whether or not its tag is known."""

from __future__ import annotations

import math
import posixpath
import re
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from recordable.checkpoint import layout, safetensors, strict_json
from recordable.checkpoint.files import Files
from recordable.checkpoint.manifest import damaged
from recordable.checkpoint.records import (
    LINKS,
    NAMED_CHILDREN,
    Node,
    Record,
    Records,
    Tagged,
    class_folder,
    tag_of,
)
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.outline.items import Item, Label, Role, itemsize
from recordable.outline.literals import literal
from recordable.paths import TreePath

_CONTENT = ("data", "state", "state_dict")
"""Fields that are worth an item even when they hold a plain value."""
_TENSOR_FIELDS = {
    "$",
    "$in",
    "dtype",
    "shape",
    "at",
    "span",
    "strides",
    "chunks",
    "parameter",
    "requires_grad",
}
_LARGEST_JSON = 1 << 20
_RECORD_START = re.compile(rb'\{\s*"recordable"\s*:')


def outline(files: Files, root: str, *, path: TreePath = (), opens_json: bool = False) -> Item:
    """The item of a record. If it `opens_json`, the JSON files that a class wrote have children too."""
    with well_formed(files, root):
        return _Builder(files, opens_json).build(root, path)


def outline_of_plain(files: Files, node: Node, path: TreePath) -> Item:
    """The item of a value from the manifest."""
    return _Builder(files, opens_json=False).fill(Item(path), node)


@contextmanager
def well_formed(files: Files, root: str) -> Iterator[None]:
    """Nodes are used without checking their form first, so a malformed one surfaces as any error."""
    try:
        yield
    except strict_json.MALFORMED as error:
        raise damaged(files.describe(root), f"or a record below it is malformed ({error!r})") from None


def facts(item: Item) -> dict[str, str]:
    """The fields of an item's node that have no item of their own, less those that say where bytes lie."""
    if item.role is Role.VALUE or tag_of(item.node) in (None, "dict", "list"):
        return {}
    node, slots = item.node, {child.slot for child in item.children.values()}
    found = {
        name: literal(value) or repr(value) for name, value in node.items() if _is_fact(name, node, slots)
    }
    if "span" in node and "at" in node:
        found["shares memory"] = "True"
    if (version := node["$in"].codecs.get(node["$"], 1)) != 1:
        found["codec version"] = str(version)
    return found


def _is_fact(name: str, node: Tagged, slots: set[str]) -> bool:
    if name in slots or name in ("$in", "items", "pairs", *NAMED_CHILDREN):
        return False
    return not (name in ("$", "at", "span", "chunks") and _is_array(node))


def _is_array(node: Node) -> bool:
    """A nested tensor is none: its shape lists those of its items."""
    if tag_of(node) is None or type(node.get("shape")) is not list or node.keys().isdisjoint(("dtype", "at")):
        return False
    return tag_of(node) != "torch.nested"


class _Builder:
    def __init__(self, files: Files, opens_json: bool) -> None:
        self._files, self._records, self._opens_json = files, Records(files), opens_json
        self._items: dict[int, Item] = {}
        """By the id of their node."""
        self._owners: dict[str, Item] = {}
        """The item of each record, by its class folder."""
        self._used: set[str] = set()
        self._spans: set[tuple[str, int]] = set()
        self._links: deque[Item] = deque()
        self._keyed_by_links: deque[tuple[Item, list[Node]]] = deque()

    def build(self, root: str, path: TreePath) -> Item:
        folder = posixpath.dirname(root) if root.endswith(layout.RECORD_SUFFIX) else class_folder(root)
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
                self.fill(item, self._records.follow(item.node))

    def _record(self, file: str, item: Item) -> Item:
        record = self._records[file]
        if file in self._used:
            return self.fill(item, record.root)
        item.file = file
        self._owners.setdefault(class_folder(file), item)
        self._used.update([file, *record.tensor_files])
        self.fill(item, record.root)
        if item.role is Role.GROUP and item.text == tag_of(record.root) != "dict":
            item.text = posixpath.basename(class_folder(file))
        if tag_of(record.root) == "protocol.dict":
            self._used.add(record.resolve("state_dict.json"))
        elif tag_of(record.root) and isinstance(name := record.root.get("config"), str):
            self._add_json(item, record.resolve(name))
        return item

    def _add(self, parent: Item, key: Hashable, node: Node, slot: str = "") -> Item:
        wanted, count = key, 1
        while key in parent.children:
            key = Label(f"{wanted}~{(count := count + 1)}")
        child = parent.children[key] = Item((*parent.path, key), slot, node=node)
        tag = tag_of(node)
        if tag == "record":
            return self._record(node["$in"].resolve(node["record"]), child)
        if tag in LINKS:
            self._links.append(child)
            return child
        return self.fill(child, node)

    def fill(self, item: Item, node: Node) -> Item:
        item.node = node
        if type(node) in (dict, list) and (first := self._items.setdefault(id(node), item)) is not item:
            item.target = first
            return item
        tag = tag_of(node)
        if _is_array(node):
            self._fill_tensor(item, node)
        elif (text := literal(node["items"] if tag == "list" else node)) is not None:
            item.role, item.text = Role.VALUE, text
        elif tag == "attachment":
            item.role, item.text = Role.GROUP, tag
            self._used.add(path := node["$in"].resolve(node["file"]))
            self._add_file(item, str(node["name"]), path)
        elif tag is None:
            item.role, item.text = Role.GROUP, type(node).__name__
            self._add_entries(item, node, "")
        else:
            item.role, item.text = Role.GROUP, str(node.get("class") or node.get("type") or tag)
            self._add_fields(item, node)
        return item

    def _fill_tensor(self, item: Item, node: Tagged) -> None:
        # How a tensor was shared out among ranks is no part of its value.
        item.role, item.text = Role.TENSOR, "torch.tensor" if "chunks" in node else str(node["$"])
        if not all(type(size) is int and size >= 0 for size in node["shape"]):
            raise ValueError("a size is not a natural number")
        if "chunks" in node:
            item.size = math.prod(node["shape"]) * itemsize(node)
        elif "at" in node:
            file = node["$in"].tensor_files[node["at"][0]]
            self._used.add(file)
            if "span" not in node:
                item.size = math.prod(node["shape"]) * itemsize(node)
            elif (span := (file, node["span"][0])) not in self._spans:
                self._spans.add(span)
                item.size = int(node["span"][1])
        if not node.keys() <= _TENSOR_FIELDS:
            self._add_fields(item, {name: each for name, each in node.items() if name not in _TENSOR_FIELDS})

    def _add_fields(self, item: Item, node: Tagged) -> None:
        for name, value in node.items():
            if name == "pairs":
                self._add_entries(item, {"$": "dict", "pairs": value}, "")
            elif (name == "items" or name in NAMED_CHILDREN) and _holds_entries(value):
                self._add_entries(item, value, "" if name == "items" else name)
            elif name != "$in" and (name in (*_CONTENT, "items", *NAMED_CHILDREN) or literal(value) is None):
                self._add(item, name, value, name)

    def _add_entries(self, item: Item, node: Node, slot: str) -> None:
        if tag_of(node) is None:
            entries = list(node.items() if isinstance(node, dict) else enumerate(node))
            if isinstance(node, list) and tag_of(item.node) and "fields" in item.node:
                entries = list(zip(map(str, item.node["fields"]), node, strict=True))
            self._records.fetch(
                each["$in"].resolve(each["record"]) for _, each in entries if tag_of(each) == "record"
            )
            for key, value in entries:
                self._add(item, key, value, slot)
        elif any(tag_of(key) == "ref" for key, _ in node["pairs"]):
            self._keyed_by_links.append((item, node["pairs"]))
        else:
            self._add_pairs(item, node["pairs"])

    def _add_pairs(self, item: Item, pairs: list[Node]) -> None:
        """An optimizer's state is keyed by parameters, which read best by their own paths."""
        for index, (key, value) in enumerate(pairs):
            if type(key) in (str, int):
                self._add(item, key, value)
            elif (text := literal(key)) is not None:
                self._add(item, Label(text), value)
            elif tag_of(key) == "ref" and (known := self._items.get(id(self._records.follow(key)))):
                self._add(item, Label(".".join(map(str, known.path))), value)
            else:
                self._add(item, Label(f"key {index}"), key)
                self._add(item, Label(f"value {index}"), value)

    # Files that no node describes: what a class's own `save` wrote, and attachments.

    def _place_files(self, prefix: str) -> None:
        paths = [
            path for path in (*self._files.listing, *self._files.empty_folders) if path.startswith(prefix)
        ]
        for path in sorted(filter(layout.is_record, paths), key=lambda path: (path.count("/"), path)):
            if path not in self._used and (place := self._place_of(path)) and self._is_record(path):
                owner, name = place
                key = posixpath.dirname(class_folder(name)) or class_folder(name)
                self._add(owner, key, {"$": "record", "record": path, "$in": Record("")}, "files")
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
        item = owner.children[key] = Item((*owner.path, key), "files", Role.FILE, "file", file=path)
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
        record = Record(path, tensor_files=[path])
        for tensor, offset in header.tensors:
            dtype = safetensors.DTYPES.get(tensor.dtype)
            node = {"dtype": dtype, "shape": tensor.shape} if dtype else {"shape": [tensor.nbytes]}
            item.size -= self._add(
                item, tensor.name, node | {"$": "tensor", "at": [0, offset], "$in": record}
            ).size

    def _add_json(self, item: Item, path: str) -> None:
        """Give an item the keys of a JSON file. If that holds no object, it is left as any other file."""
        record = Record(path)

        def adopt(node: Tagged) -> Tagged:
            """Only a config's scalars are tagged here; to another file, `$` is a key like the rest."""
            if "$" not in node:
                return node
            if item.role is not Role.FILE and node.keys() == {"$", "value"} and node["$"] not in LINKS:
                return node | {"$in": record}
            return {"$": "dict", "pairs": list(node.items()), "$in": record}

        try:
            document = strict_json.loads(self._start_of(path, strict_json.MAX_BYTES), adopt)
        except ValueError:
            return
        if isinstance(document, dict) and _holds_entries(document):
            self._used.add(path)
            self._add_entries(item, document, "")


def _holds_entries(node: Node) -> bool:
    return type(node) in (dict, list) and tag_of(node) in (None, "dict")
