"""Records as trees of typed nodes, which can be walked without importing what they describe.

A record is parsed when it is first needed, and a node is held against its tag's declaration when it is first
looked into. What fails here is damage. What passes and fails later is not, whoever is at fault.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from recordable.errors import CorruptError, UnsupportedError, damaged
from recordable.format import layout, strict_json
from recordable.format.arrays import Readable, StoredArray, has_elements
from recordable.format.manifest import check_format
from recordable.format.packing import PACKED, Unpacker
from recordable.format.strict_json import Form, conforms
from recordable.format.tags import TAGS, UNKNOWN, Kind, Role, Tag, declaration

Node: TypeAlias = "bool | int | float | str | list[Node] | dict[str, Node] | Tagged | None"

_RECORD: Form = {"codecs": {str: int}, "value": object}
_OPTIONAL: dict[str, Form] = {"script": str, "tensor_files": [str], "fields": {str: str}}


class Tagged:
    """A node whose tag says what its fields mean."""

    __slots__ = ("_array", "_fields", "_is_checked", "declared", "record", "tag")

    def __init__(
        self,
        tag: str,
        fields: dict[str, Any],
        record: Record,
        *,
        is_checked: bool = False,
        declared: Tag | None = None,
    ) -> None:
        self.tag, self._fields, self.record, self._is_checked = tag, fields, record, is_checked
        self.declared: Tag = declared or TAGS.get(tag) or declaration(tag)
        self._array: StoredArray | None = None

    def __repr__(self) -> str:
        return f"<{self.tag} in {self.record.path}>"

    @property
    def fields(self) -> dict[str, Any]:
        if not self._is_checked:
            self._check()
        return self._fields

    def __getitem__(self, name: str) -> Any:
        return (self._fields if self._is_checked else self.fields)[name]

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def get(self, name: str, default: Any = None) -> Any:
        return self.fields.get(name, default)

    @property
    def kind(self) -> Kind:
        return self.declared.kind

    @property
    def version(self) -> int:
        return self.record.versions.get(self.tag, 1)

    @property
    def class_name(self) -> str | None:
        """The class of its object, whether or not loading imports that."""
        name: str | None = self.get("class") or self.get("type")
        return name

    @property
    def array(self) -> StoredArray | None:
        """Its elements, if they lie in tensor files."""
        if self._array is None and self.declared.may_have_elements and has_elements(self._fields):
            record = self.record
            try:
                self._array = StoredArray.parse(self.fields, record.tensor_files, record.records.files)
            except ValueError as error:
                raise record.malformed(str(error)) from None
        return self._array

    def role(self, name: str) -> Role:
        """A field that a later release has added is plain JSON."""
        declared = self.declared.fields.get(name)
        return declared.role if declared else Role.FACT

    def content(self) -> list[tuple[str, Role, Node]]:
        """The fields that hold nodes."""
        fields, roles = self.fields, self.declared.content
        return [(name, roles[name], value) for name, value in fields.items() if name in roles]

    def with_fields(self, **changes: Node) -> Tagged:
        """Return a new node, which is another object than this one when both are loaded."""
        return Tagged(self.tag, self.fields | changes, self.record, is_checked=True)

    def replace_with(self, other: Tagged) -> None:
        """Put another node in this one's place, for everything that refers to it."""
        for slot in Tagged.__slots__:
            setattr(self, slot, getattr(other, slot))

    def _check(self) -> None:
        fields, declared = self._fields, self.declared
        if self.record.is_newer and self.version > declared.version:  # Only `show` and `diff` get here.
            declared = self.declared = UNKNOWN
        if not fields.keys() >= declared.required:
            raise self.record.malformed(f"a {self.tag!r} has no {min(declared.required - fields.keys())!r}")
        forms, types = declared.forms, declared.types
        for name, value in fields.items():
            if name in forms and type(value) not in types[name] and not conforms(value, forms[name]):
                if declared is UNKNOWN:
                    raise self.record.too_new(self.tag)
                raise self.record.malformed(f"the {name!r} of a {self.tag!r} has another form")
        if "base" in fields and declared.kind is Kind.CONTAINER:
            items, is_dict = fields.get("items"), fields["base"] == "dict"
            fits = _is_mapping(items) if is_dict else type(items) is list
            names_fit = "fields" not in fields or (
                type(items) is list and len(fields["fields"]) == len(items)
            )
            if not (fits and names_fit):
                raise self.record.malformed(f"the items of a {self.tag!r} do not fit its base")
        self._is_checked = True


class Link(Tagged):
    """A node that stands for another: the root of a record that belongs here, or a further mention."""

    __slots__ = ()

    @property
    def path(self) -> str:
        """Of the record that it leads to."""
        return self.record.resolve(self["record"]) if "record" in self else self.record.path


@dataclass(eq=False, slots=True)
class Record:
    records: Records = field(repr=False)
    path: str
    root: Node = None
    versions: dict[str, int] = field(default_factory=dict)
    script: str | None = None
    """The module name under which classes of the saving script are stored."""
    tensor_files: list[str] = field(default_factory=list)
    packed_files: list[str] = field(default_factory=list)
    shared: dict[int, Node] = field(default_factory=dict)
    is_newer: bool = False
    """Whether it has a tag in a version that a later release wrote."""
    is_just_data: bool = False
    """Whether, as it was parsed, it has no module, optimizer or the like, and leads to no other record."""
    unpacker: Unpacker | None = None

    def __str__(self) -> str:
        return self.records.files.describe(self.path)

    def resolve(self, relative: str) -> str:
        return layout.resolve(self.path, relative)

    def read(self, name: str) -> bytearray:
        """Return the checked content of a file that a node names."""
        (data,) = self.records.files.read_whole([self.resolve(name)]).values()
        return data

    def adopt(self, fields: dict[str, Any]) -> Node:
        """Turn a JSON object of this record into a node."""
        node: Node = fields
        if "$" in fields:
            if type(tag := fields.pop("$")) is not str:
                raise ValueError("a tag is not a string")
            if tag != PACKED or (node := self._unpacked(fields)) is None:
                node = (Link if tag == "ref" or tag == "record" else Tagged)(sys.intern(tag), fields, self)
                if "record" in fields or "state_dict" in fields or node.declared.holds_state:
                    self.is_just_data = False
        if "$id" in fields:
            if type(number := fields.pop("$id")) is not int:
                raise ValueError("an id is not a number")
            self.shared[number] = node
        return node

    def _unpacked(self, fields: dict[str, Any]) -> Node:
        self.unpacker = self.unpacker or Unpacker(self.read)
        node: Node = self.unpacker.unpack(fields)
        return node

    def malformed(self, fault: str) -> CorruptError:
        return damaged(self, f"is malformed ({fault})")

    def too_new(self, tag: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.path} holds a {tag!r} in a form that this release does not know.",
            file=self,
            remedy="Upgrade recordable.",
        )


class Records:
    """The records of one checkpoint. Unless it `accepts_newer`, it refuses those that it could misread."""

    def __init__(self, files: Readable, *, accepts_newer: bool = False) -> None:
        self.files, self._accepts_newer = files, accepts_newer
        self._parsed: dict[str, Record] = {}

    def __getitem__(self, path: str) -> Record:
        if path not in self._parsed:
            self.fetch([path])
        return self._parsed[path]

    def __contains__(self, path: object) -> bool:
        return path in self.files.listing

    def fetch(self, paths: Iterable[str]) -> None:
        """Read several records at once."""
        for path, data in self._read({path for path in paths if path not in self._parsed}).items():
            self._parsed[path] = self._parse(Record(self, path, is_just_data=True), data)

    def note_moves(self) -> None:
        """Call it once nodes have been put in other places than they were parsed in."""
        for record in self._parsed.values():
            record.is_just_data = False

    def release(self) -> None:
        """Let the nodes be freed now. They and their records form cycles, which take the collector long to find."""
        while self._parsed:
            _, record = self._parsed.popitem()
            del record.root, record.shared

    def _read(self, paths: Iterable[str]) -> dict[str, bytearray]:
        for path in (paths := sorted(paths)):
            if self.files.size(path) > strict_json.MAX_BYTES:
                raise damaged(self.files.describe(path), "is too large to be a record")
        return self.files.read_whole(paths) if paths else {}

    def _parse(self, record: Record, data: bytearray) -> Record:
        document = _nodes_of(data, record)
        check_format(document, "recordable", str(record))
        optional = {name: form for name, form in _OPTIONAL.items() if name in document}
        if not conforms(document, _RECORD | optional):
            raise record.malformed("it lacks a field of a record, or has one in another form")
        record.root, record.versions = document["value"], document["codecs"]
        record.script = document.get("script")
        for tag, version in record.versions.items():
            if version > declaration(tag).version:
                record.is_newer = True
                if not self._accepts_newer:
                    raise record.too_new(tag)
        record.tensor_files = [record.resolve(name) for name in document.get("tensor_files", ())]
        for name, file in document.get("fields", {}).items():
            (content,) = self._read([record.resolve(file)]).values()
            fields = record.root._fields if isinstance(record.root, Tagged) else record.root
            if not isinstance(fields, dict):
                raise record.malformed("its root has no fields")
            fields[name] = _nodes_of(content, record)
        return record


def _is_mapping(node: Node) -> bool:
    return type(node) is dict or (isinstance(node, Tagged) and node.tag == "dict")


def _nodes_of(data: bytearray, record: Record) -> Any:
    try:
        return strict_json.loads(data, record.adopt)
    except ValueError as error:
        raise record.malformed(str(error)) from None
    finally:
        record.packed_files += map(record.resolve, record.unpacker.files if record.unpacker else ())
        record.unpacker = None


def follow(node: Node) -> Node:
    """Return the node itself, or the one that it stands for."""
    if type(node) is not Link:
        return node
    here = node.record
    for _ in range(strict_json.MAX_DEPTH):
        there = node.record.records[node.path] if "record" in node else node.record
        if "id" in node and node["id"] not in there.shared:
            raise node.record.malformed("a reference leads to nothing")
        node = there.shared[node["id"]] if "id" in node else there.root
        if type(node) is not Link:
            return node
    raise here.malformed("its references form a loop")


def gap_in(record: Record, reason: str) -> Tagged:
    """Return a new node for which a restore keeps the live value."""
    return Tagged("gap", {"path": [], "reason": reason}, record)
