"""Records as JSON: a tree of nodes, which can be walked without importing what they describe.

A node is a JSON value. An object with a `"$"` key is *tagged*: the tag names the codec that reads it.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from recordable.checkpoint import layout, strict_json
from recordable.checkpoint.files import Files
from recordable.checkpoint.manifest import check_format, damaged
from recordable.errors import CorruptError, UnsupportedError

Node: TypeAlias = Any
Tagged: TypeAlias = dict[str, Any]

LINKS = ("record", "ref")
"""The tags of nodes that stand for another: the owner of a record, and any further mention."""

NAMED_CHILDREN = ("parameters", "buffers", "modules", "attributes")
"""The fields of a tagged node whose keys are steps of a path."""


@dataclass(eq=False)
class Record:
    """A parsed description. Each of its tagged nodes points back to it under `"$in"`."""

    path: str
    root: Node = None
    codecs: dict[str, int] = field(default_factory=dict)
    script: str | None = None
    """The module name under which classes of the saving script are stored."""
    tensor_files: list[str] = field(default_factory=list)
    shared: dict[int, Node] = field(default_factory=dict)

    def resolve(self, relative: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(self.path), relative))


class Records:
    """The records of one checkpoint, each parsed when it is first needed."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.check: Callable[[Record], None] = lambda record: None
        """Whoever gives the nodes a meaning can refuse a record before any of them is used."""
        self._parsed: dict[str, Record] = {}

    def __getitem__(self, path: str) -> Record:
        if path not in self._parsed:
            self.fetch([path])
        return self._parsed[path]

    def fetch(self, paths: Iterable[str]) -> None:
        """Read several records at once."""
        for path, data in self._read({path for path in paths if path not in self._parsed}).items():
            try:
                self._parsed[path] = self._parse(Record(path), data)
            except strict_json.MALFORMED as error:
                raise self.malformed(path, error) from None

    def malformed(self, path: str, error: object) -> CorruptError:
        return damaged(self.files.describe(path), f"is malformed ({error!r})")

    def _read(self, paths: Iterable[str]) -> dict[str, bytearray]:
        for path in (paths := sorted(paths)):
            if self.files.size(path) > strict_json.MAX_BYTES:
                raise damaged(self.files.describe(path), "is too large to be a record")
        return self.files.read_whole(paths)

    def _parse(self, record: Record, data: bytearray) -> Record:
        def adopt(node: Tagged) -> Tagged:
            if "$" in node:
                node["$in"] = record
            if "$id" in node:
                record.shared[node.pop("$id")] = node
            return node

        document = strict_json.loads(data, adopt)
        check_format(document["recordable"], self.files.describe(record.path))
        record.root = document["value"]
        record.codecs = {tag: int(version) for tag, version in document["codecs"].items()}
        self.check(record)
        record.script = document.get("script")
        record.tensor_files = [record.resolve(name) for name in document.get("tensor_files", ())]
        for name, file in document.get("fields", {}).items():
            (content,) = self._read([record.resolve(file)]).values()
            record.root[name] = strict_json.loads(content, adopt)
        return record

    def follow(self, node: Node) -> Node:
        """The node itself, or the one that it stands for."""
        for _ in range(strict_json.MAX_DEPTH):
            if tag_of(node) not in LINKS:
                return node
            here: Record = node["$in"]
            try:
                there = self[here.resolve(node["record"])] if "record" in node else here
                node = there.shared[node["id"]] if "id" in node else there.root
            except (LookupError, TypeError) as error:
                raise self.malformed(here.path, error) from None
        raise self.malformed(here.path, "its references form a loop")

    def children(self, node: Node) -> list[tuple[Node, Node]]:
        """The keys, attributes or indices below a node, each with its node. Keys are nodes too."""
        node = self.follow(node)
        if isinstance(node, list):
            return list(enumerate(node))
        if not isinstance(node, dict):
            return []
        if "$" not in node:
            return list(node.items())
        items = node.get("items", [])
        if "pairs" in node or (isinstance(items, dict) and "pairs" in items and "$" in items):
            found = [(key, value) for key, value in node.get("pairs") or items["pairs"]]
        else:
            found = list(items.items() if isinstance(items, dict) else enumerate(items))
        if "fields" in node:
            found = list(zip(node["fields"], items, strict=True))
        return found + [item for name in NAMED_CHILDREN for item in node.get(name, {}).items()]


def too_new(record: Record, tag: str) -> UnsupportedError:
    return UnsupportedError(
        f"{record.path} holds a {tag!r} in a form that this release does not know. Upgrade recordable."
    )


def tag_of(node: Node) -> Hashable:
    tag = node.get("$") if type(node) is dict else None
    return tag if tag is None or type(tag) is str else "?"


def walk(node: Node) -> Iterator[Tagged]:
    """Every tagged node at or below this one, within its record."""
    stack = [node]
    while stack:
        node = stack.pop()
        if isinstance(node, dict | list):
            stack += reversed(node.values() if isinstance(node, dict) else node)
        if tag_of(node) is not None:
            yield node


def class_folder(record_path: str) -> str:
    if record_path.endswith(layout.RECORD_SUFFIX):
        return record_path.removesuffix(layout.RECORD_SUFFIX)
    return posixpath.dirname(record_path)
