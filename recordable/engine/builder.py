"""Records while they are being encoded: their JSON, their arrays, and the folders that they get."""

from __future__ import annotations

import dataclasses
import math
import posixpath
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from recordable.checkpoint.plan import File, Part
from recordable.format import layout, strict_json
from recordable.format.arrays import Box, reach
from recordable.format.manifest import FORMAT
from recordable.format.packing import PACKED, WORTH_SHARING, Packer
from recordable.format.tags import declaration
from recordable.paths import TreePath

Fields: TypeAlias = dict[str, Any]
"""A tagged node as it is written: a JSON object with its tag under "$"."""

_DEEPEST_FOLDER = 8  # Keys below this are left out of the folders, so that paths stay short.
_LARGEST_INT = 1 << 63


def is_json(value: Any) -> bool:
    """Whether JSON holds it exactly, so that it is its own node."""
    kind = type(value)
    if kind is str:
        return bool(value.isascii()) or strict_json.is_text(value)
    if kind is int:
        return bool(-_LARGEST_INT <= value < _LARGEST_INT)
    return math.isfinite(value) if kind is float else value is None or kind is bool


def is_mapping(node: Any) -> bool:
    return isinstance(node, dict) and (node.get("$", "dict") == "dict" or node.get("base") == "dict")


def replace_node(node: Fields, other: Fields) -> None:
    """Change a node in place, since other records may refer to it."""
    node.clear()
    node.update(other)


def places_in(node: Any) -> list[Any]:
    """The keys or positions under which a compound node holds other nodes, rather than facts about itself."""
    if isinstance(node, list):
        return list(range(len(node)))
    if "$" not in node:
        return list(node)
    declared = declaration(node["$"])
    if declared.is_open:
        return [name for name in node if name in declared.content or name not in ("$", *declared.fields)]
    return [name for name in node if name in declared.content]


def nodes_in(root: Any) -> Iterator[Any]:
    """Yield the compound nodes at or below one, without following links."""
    stack = [root] if isinstance(root, dict | list) else []
    while stack:
        yield (node := stack.pop())
        held = node if isinstance(node, list) else map(node.get, places_in(node))
        stack += [each for each in held if isinstance(each, (dict, list))]


class Attached(str):
    """In a node, the name of a file of its record. If the node moves to another record, the file goes with it."""


class Mark:
    """The sizes of tables that grow at their end."""

    def __init__(self, *tables: dict[Any, Any] | list[Any]) -> None:
        self._tables, self._sizes = tables, list(map(len, tables))

    def roll_back(self) -> None:
        for table, size in zip(self._tables, self._sizes, strict=True):
            while len(table) > size:
                table.popitem() if isinstance(table, dict) else table.pop()


@dataclass(eq=False)
class RecordBuilder:
    folder: str
    file: str
    """The path of the description."""
    place: TreePath
    """Where the record's object is in the tree."""
    root: Any = None
    codecs: dict[str, int] = field(default_factory=dict)
    script: str | None = None
    files: list[File] = field(default_factory=list)
    empty_folders: list[str] = field(default_factory=list)
    field_files: dict[str, str] = field(default_factory=dict)
    """Fields of the root node that go in a JSON file of their own."""
    tensor_stem: str = "tensors"
    tensor_files: dict[str, int] = field(default_factory=dict)
    is_entered: bool = False
    """Whether another record mentions a node inside this one."""
    text_bytes: int = 0
    """About how much its strings take, counting each mention."""
    has_many_numbers: bool = False
    _ids: dict[int, int] = field(default_factory=dict)
    _shared: list[Any] = field(default_factory=list)
    _relative: dict[str, str] = field(default_factory=dict)

    def path_of(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def relative(self, path: str) -> str:
        """Records point to each other by relative paths, so that any group of them can be moved."""
        if path not in self._relative:
            self._relative[path] = posixpath.relpath(f"/{path}", f"/{posixpath.dirname(self.file)}")
        return self._relative[path]

    def take(self, value: Any) -> bool:
        """Count a value that is its own node among this record's. Return whether it is one."""
        if type(value) is not str:
            return is_json(value)
        self.text_bytes += strict_json.size_of_text(value)
        return strict_json.is_text(value)

    def take_all(self, values: Collection[Any]) -> bool:
        """The same, quickly, for many values of one type. If it returns False, `take` each by itself."""
        kinds = set(map(type, values))
        self.has_many_numbers |= not kinds.isdisjoint((int, float))
        if kinds == {float}:
            return math.isfinite(sum(values))
        if kinds == {int}:
            return is_json(min(values)) and is_json(max(values))
        if is_ascii := kinds == {str} and all(map(str.isascii, values)):
            self.text_bytes += sum(map(len, values))
        return is_ascii

    def resolve(self, relative: str) -> str:
        return layout.resolve(self.file, relative)

    @property
    def linked(self) -> Set[str]:
        """The files that it points to."""
        return self._relative.keys()

    def mentioned(self, number: int) -> Any:
        return self._shared[number]

    def portable(self) -> RecordBuilder:
        """Return its nodes in a form that can be pickled, for another rank to read."""
        place = tuple(key if type(key) in (str, int) else layout.folder_name(key) for key in self.place)
        return dataclasses.replace(self, place=place, files=[], _ids={}, _relative={})

    def moved_to(self, folder: str) -> RecordBuilder:
        """Return a record with the same root. Its links have to be made again, and its files added."""
        file = folder + self.file.removeprefix(self.folder)
        fresh: dict[str, Any] = {"files": [], "empty_folders": [], "_ids": {}, "_shared": [], "_relative": {}}
        return dataclasses.replace(self, folder=folder, file=file, **fresh)

    def tensor_file(self, path: str) -> int:
        return self.tensor_files.setdefault(path, len(self.tensor_files))

    def reference(self, owner: RecordBuilder, node: Any) -> Fields:
        """A node for this record that stands for a node in `owner`."""
        reference: Fields = {"$": "ref"}
        if owner is not self:
            reference["record"] = self.relative(owner.file)
        if node is not owner.root:
            owner.is_entered |= owner is not self
            if id(node) not in owner._ids:
                owner._ids[id(node)] = len(owner._ids)
                owner._shared.append(node)
            reference["id"] = owner._ids[id(node)]
        return reference

    def description(self, names: FolderNames) -> list[File]:
        for node in self._shared:
            if isinstance(node, dict):
                node["$id"] = self._ids[id(node)]
        root = self.root
        if any(isinstance(node, list) for node in self._shared):
            root = self._with_tagged_lists(root)
        document: dict[str, object] = {"recordable": FORMAT, "codecs": self.codecs}
        if self.script:
            document["script"] = self.script
        if self.tensor_files:
            document["tensor_files"] = [self.relative(path) for path in self.tensor_files]
        fields = {name: file for name, file in self.field_files.items() if name in root}
        contents = {self.path_of(file): root.pop(name) for name, file in fields.items()}
        if fields:
            document["fields"] = fields
        document["value"] = root
        bulk = self._pack(document, names)
        contents[self.file] = document
        return [*bulk, *(File.of(path, strict_json.dumps(each, path)) for path, each in contents.items())]

    def _pack(self, document: dict[str, object], names: FolderNames) -> list[File]:
        """Also refuse a record with too much text, before any of that is copied."""
        # Looking for bulk would slow down a record of many small objects.
        has_bulk = self.has_many_numbers or self.text_bytes >= WORTH_SHARING
        if not has_bulk or self.file != self.path_of(layout.RECORD):  # Such a folder is the object's alone.
            strict_json.check_size(self.text_bytes, self.file)
            return []
        packer = Packer(self.relative(path := names.fresh(self.folder, "record.bin")))
        packer.pack(document)
        strict_json.check_size(self.text_bytes - packer.text_bytes, self.file)
        if packer.is_used:
            document["codecs"] = self.codecs | {PACKED: declaration(PACKED).version}
        return [File(path, packer.parts, packer.size)] if packer.parts else []

    def _with_tagged_lists(self, node: Any) -> Any:
        """A JSON array has no room for an id, so a shared list needs a tagged node around it."""
        if isinstance(node, dict):
            return {key: self._with_tagged_lists(value) for key, value in node.items()}
        if not isinstance(node, list):
            return node
        is_flat = {dict, list}.isdisjoint(map(type, node))
        items = node if is_flat else [self._with_tagged_lists(item) for item in node]
        return {"$": "list", "$id": self._ids[id(node)], "items": items} if id(node) in self._ids else items


@dataclass(slots=True)
class Seen:
    """An object that has been encoded, and where."""

    obj: object  # Held, so that no other object gets its id.
    builder: RecordBuilder
    node: Any


class Shard(NamedTuple):
    """One rank's part of a tensor."""

    box: Box
    mesh: int
    """The same number on all the ranks whose shards add up to the tensor."""
    memory: Hashable
    """Equal for two tensors over the same shards."""


@dataclass(slots=True, eq=False)
class Array:
    """A tensor, a NumPy array or any other typed run of bytes that a node needs stored."""

    node: Fields
    builder: RecordBuilder
    """The record that holds the node."""
    name: str
    shape: Sequence[int]
    itemsize: int
    data: Part
    """The elements in row-major order."""
    address: int = 0
    """Of the first element, if other arrays could overlap this one."""
    strides: Sequence[int] | None = None
    """In bytes; None for row-major order."""
    device: str = "cpu"
    memory: Callable[[int, int], Part] | None = None
    """Off the CPU: the bytes at an address."""
    is_frozen: bool | None = None
    """For a parameter, whether training leaves it alone."""
    home: RecordBuilder | None = None
    """The record whose module has this array in its `state_dict`, under `name`."""
    shard: Shard | None = None

    def bounds(self) -> tuple[int, int]:
        if self.strides is None:
            return self.address, self.address + self.data.nbytes
        low, high = reach(self.shape, self.strides, self.itemsize)
        return self.address + low, self.address + high


class FolderNames:
    """Gives each key a folder that no other has, even where case is ignored."""

    def __init__(self) -> None:
        self._of_key: dict[tuple[str, type, Hashable], str] = {}
        self._taken: set[str] = set()

    def below(self, folder: str, keys: TreePath) -> str:
        keys = keys if len(keys) <= _DEEPEST_FOLDER else (*keys[: _DEEPEST_FOLDER - 1], keys[-1])
        for key in keys[:-1]:
            if (folder, type(key), key) not in self._of_key:
                self._of_key[folder, type(key), key] = self.fresh(folder, layout.folder_name(key))
            folder = self._of_key[folder, type(key), key]
        return self.fresh(folder, layout.folder_name(keys[-1] if keys else "value"))

    def fresh(self, folder: str, name: str) -> str:
        path = wanted = posixpath.join(folder, name)
        count = 1
        while path.casefold() in self._taken:
            count += 1
            path = f"{wanted}~{count}"
        self._taken.add(path.casefold())
        return path
