"""The items of an outline, and what can be added up over them."""

from __future__ import annotations

import enum
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.paths import TreePath

RESTATING = ("state_dict", "params", "versions", "members")
"""The fields that mostly say again, for `restore`, what a node's other fields say."""

_MODULE_TAGS = ("torch.module", "torch.shell")
_NUMPY_DTYPE = re.compile(r"([<>|=])([a-zA-Z])(\d+)(\[\w+\])?")
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


class Role(enum.StrEnum):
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
    role: Role = Role.LINK
    text: str = ""
    """A value as Python would write it; for the other roles, the class or the tag."""
    node: Node = None
    children: dict[Hashable, Item] = field(default_factory=dict)
    target: Item | None = None
    file: str | None = None
    """The description of a record, or the path of a file."""
    size: int = 0
    """The bytes that it takes besides its children and its JSON."""

    @property
    def resolved(self) -> Item:
        return self.target or self

    @property
    def has_elements(self) -> bool:
        """Whether it is a tensor that lies in the files as a whole, and not as parts or as a member."""
        return self.role is Role.TENSOR and ("at" in self.node or "chunks" in self.node)

    @property
    def is_module(self) -> bool:
        if self.role is not Role.GROUP or (tag := tag_of(self.node)) is None:
            return False
        return tag in _MODULE_TAGS or not self.node.keys().isdisjoint(("modules", "parameters", "members"))

    @property
    def is_restating(self) -> bool:
        return self.slot in RESTATING

    def walk(self) -> Iterator[Item]:
        """Itself and all below it, in order. Links are not followed."""
        stack = [self]
        while stack:
            yield (item := stack.pop())
            if item.children:
                stack += reversed(item.children.values())


def tensors_in(item: Item) -> Iterator[Item]:
    """Every tensor at or below an item, and every link to one that is not merely said again."""
    stack = [(item, False)]
    while stack:
        item, restated = stack.pop()
        if item.role is Role.TENSOR or (item.resolved.role is Role.TENSOR and not restated):
            yield item
        else:
            stack += [(each, restated or each.is_restating) for each in reversed(item.children.values())]


def parameter_dtypes(module: Item) -> Counter[str]:
    """The number of a module's parameters of each dtype. Tied ones count once."""
    counts: Counter[str] = Counter()
    for parameter in parameters_of(module):
        counts[dtype_name(parameter.node)] += math.prod(parameter.node["shape"])
    return counts


def parameters_of(module: Item) -> Iterator[Item]:
    """Each once. A module that saved itself does not tell its buffers from them."""
    seen, stack = {module}, [module]
    while stack:
        item = stack.pop()
        for child in item.children.values():
            if (found := child.resolved) in seen:
                continue
            if child.slot in ("modules", "members") or (child.slot == "state_dict" and "shell" in item.node):
                seen.add(found)
                stack.append(found)
            elif found.role is Role.TENSOR and (
                child.slot == "parameters" or item.slot == "members" or "parameter" in found.node
            ):
                seen.add(found)
                yield found


def dtype_name(node: Tagged) -> str:
    """torch's name, also for the NumPy dtypes that have one."""
    dtype = node.get("dtype", "uint8")
    if not isinstance(dtype, str):
        return "structured"
    if (match := _NUMPY_DTYPE.fullmatch(dtype)) and match[1] != ">" and match[2] in _NUMPY_KINDS:
        return f"{_NUMPY_KINDS[match[2]]}{int(match[3]) * 8}"
    return "bool" if dtype == "|b1" else dtype


def itemsize(node: Tagged) -> int:
    dtype = node.get("dtype", "uint8")
    if isinstance(dtype, dict):
        return int(dtype["itemsize"])
    if match := _NUMPY_DTYPE.fullmatch(dtype):
        return int(match[3]) * (4 if match[2] == "U" else 1)
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
