"""The items of an outline, and what can be added up over them."""

from __future__ import annotations

import enum
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from recordable.format.arrays import StoredArray
from recordable.format.dtypes import display_name
from recordable.format.nodes import has_field, has_kind, has_tag
from recordable.format.records import Node, Tagged
from recordable.format.tags import Kind
from recordable.outline.literals import literal
from recordable.paths import TreePath, show

RESTATING = ("state_dict", "params", "versions", "members")
"""The fields that mostly say again, for `restore`, what a node's other fields say."""

TEXT_ROOM = 10_000
"""The text of a value is complete unless it is longer than this."""

_PREPROCESSOR = re.compile(r"transformers(?!\.generation)\w*\..+(Tokenizer|Processor|FeatureExtractor)\w*")
_MARKS = ({"init_kwargs", "padding_side"}, {"chat_template", "tokenizer"}, {"_processor_class"})


class Sort(enum.StrEnum):
    VALUE = "value"
    TENSOR = "tensor"
    GROUP = "group"
    LINK = "link"
    """A further mention of something that has an item elsewhere."""
    FILE = "file"


class Label(NamedTuple):
    """A key that is neither a string nor an index, so that it never equals one."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(eq=False, slots=True)
class Item:
    path: TreePath
    slot: str = ""
    """The field of the enclosing node that it came from."""
    sort: Sort = Sort.LINK
    text: str = ""
    """A value as Python would write it; for the other sorts, the class or the tag."""
    node: Node = None
    entries: dict[Hashable, Item | Node] = field(default_factory=dict)
    """Its children. The plain values of a container, which may be millions, stand here without an item."""
    target: Item | None = None
    file: str | None = None
    """The description of a record, or the path of a file."""
    size: int = 0
    """The bytes that it takes besides its children and its JSON."""

    @property
    def children(self) -> Mapping[Hashable, Item]:
        return _Children(self)

    def child(self, key: Hashable) -> Item:
        entry = self.entries[key]
        return (
            entry
            if isinstance(entry, Item)
            else Item((*self.path, key), "", Sort.VALUE, literal(entry), entry)
        )

    def branches(self) -> list[Item]:
        """Its children, less the plain values that have no item."""
        return [entry for entry in self.entries.values() if isinstance(entry, Item)]

    @property
    def value(self) -> Node:
        """The node that its text is made from, if it is a value. A list has a tag once it is shared."""
        node = self.node
        return node.get("items", node) if has_tag(node, "list") else node

    @property
    def resolved(self) -> Item:
        return self.target or self

    @property
    def tensor(self) -> Tagged:
        """The node of an item that is a tensor."""
        if not isinstance(self.node, Tagged):
            raise TypeError(f"{show(self.path)} is no tensor")
        return self.node

    @property
    def stored(self) -> StoredArray | None:
        """Its elements, if it is a tensor that lies in the files as a whole, and not as parts or as a member."""
        return self.tensor.array if self.sort is Sort.TENSOR else None

    @property
    def is_module(self) -> bool:
        is_module = has_kind(self.node, Kind.MODULE) or has_field(self.node, "members")
        return self.sort is Sort.GROUP and is_module

    @property
    def is_restating(self) -> bool:
        return self.slot in RESTATING

    def walk(self, *, with_values: bool = True) -> Iterator[Item]:
        """Itself and all below it, in order. Links are not followed."""
        stack = [self]
        while stack:
            yield (item := stack.pop())
            if item.entries:
                stack += reversed([*item.children.values()] if with_values else item.branches())


@dataclass(frozen=True, slots=True)
class _Children(Mapping[Hashable, Item]):
    """Makes the item of a plain value when it is asked for."""

    parent: Item

    def __getitem__(self, key: Hashable) -> Item:
        return self.parent.child(key)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.parent.entries)

    def __len__(self) -> int:
        return len(self.parent.entries)


def tensors_in(item: Item) -> Iterator[Item]:
    """Every tensor at or below an item, and every link to one that is not merely said again."""
    stack = [(item, False)]
    while stack:
        item, restated = stack.pop()
        if item.sort is Sort.TENSOR or (item.resolved.sort is Sort.TENSOR and not restated):
            yield item
        else:
            stack += [(each, restated or each.is_restating) for each in reversed(item.branches())]


def parameter_dtypes(module: Item) -> Counter[str]:
    """The number of a module's parameters of each dtype. Tied ones count once."""
    counts: Counter[str] = Counter()
    for parameter in parameters_of(module):
        counts[dtype_name(parameter)] += math.prod(parameter.tensor["shape"])
    return counts


def parameters_of(module: Item) -> Iterator[Item]:
    """Each once. A module that saved itself does not tell its buffers from them."""
    seen, stack = {module}, [module]
    while stack:
        item = stack.pop()
        for child in item.branches():
            if (found := child.resolved) in seen:
                continue
            if child.slot in ("modules", "members") or (
                child.slot == "state_dict" and has_field(item.node, "shell")
            ):
                seen.add(found)
                stack.append(found)
            elif found.sort is Sort.TENSOR and (
                child.slot == "parameters" or item.slot == "members" or "parameter" in found.tensor
            ):
                seen.add(found)
                yield found


def is_preprocessor(item: Item) -> bool:
    """A tokenizer or processor of transformers is known by its name, and a user's subclass by its attributes."""
    if not has_tag(item.node, "object", "transformers.sentencepiece"):
        return False
    return bool(_PREPROCESSOR.fullmatch(item.text)) or any(marks <= item.children.keys() for marks in _MARKS)


def dtype_name(item: Item) -> str:
    return display_name(item.tensor.get("dtype", "uint8"))
