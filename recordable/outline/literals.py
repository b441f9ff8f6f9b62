"""Plain values as text. Two values have the same text only if they are the same."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

from recordable.format.nodes import PLAIN, are_plain
from recordable.format.records import Node, Tagged

_SCALAR_FIELDS = {"value", "class", "name", "dtype", "bytes", "base64", "typecode"}

Spell: TypeAlias = Callable[[Tagged], str | None]


def is_literal(node: Node) -> bool:
    """False for a node that has, or may have, a tree below it."""
    if type(node) in PLAIN:
        return True
    if (items := sequence_of(node)) is not None:
        return are_plain(items) or all(map(is_literal, items))
    if not isinstance(node, Tagged):
        return not node
    names = node.fields.keys()
    is_scalar = names <= _SCALAR_FIELDS and (node.tag == "global" or not names <= {"class"})
    return is_scalar and all(map(is_literal, node.fields.values()))


def sequence_of(node: Node) -> list[Node] | None:
    """Return the items of a list or a tuple."""
    if isinstance(node, Tagged) and node.tag == "tuple" and node.fields.keys() == {"items"}:
        node = node["items"]
    return node if isinstance(node, list) else None


def literal(node: Node, room: int = sys.maxsize, spell: Spell | None = None) -> str:
    """Return a literal roughly as Python would write it. A text that is longer than `room` may lack its end.

    What Python has no literal for is written with its tag, unless `spell` has other words for it.
    """
    if type(node) in PLAIN:
        return repr(node)
    if (items := sequence_of(node)) is not None:
        text = ", ".join(_texts(items, room, spell))
        return f"[{text}]" if isinstance(node, list) else f"({text}{',' * (len(items) == 1)})"
    if not isinstance(node, Tagged):
        return "{}"
    match node.tag, node.fields:
        case "global", {"class": str(name), **rest} if not rest:
            return name
        case "enum", {"class": str(owner), "name": str(name), **rest} if not rest:
            return f"{owner}.{name}"
        case "int", {"value": str(digits), **rest} if not rest and len(digits) < 1000:
            return str(int(digits, 16))
        case "float", {"value": "nan" | "inf" | "-inf" as name, **rest} if not rest:
            return str(name)
    if spell and (spelled := spell(node)):
        return spelled
    texts = {name: literal(value, room, spell) for name, value in node.fields.items()}
    arguments = (text if name == "value" else f"{name}={text}" for name, text in texts.items())
    return f"{node.tag}({', '.join(arguments)})"


def _texts(nodes: list[Node], room: int, spell: Spell | None) -> Iterator[str]:
    for node in nodes:
        yield (text := literal(node, room, spell))
        if (room := room - len(text)) < 0:
            return


def is_same(a: Node, b: Node) -> bool:
    """Whether two literals have the same text, without making it. `==` takes 1 for 1.0, and 0.0 for -0.0."""
    if type(a) is type(b):
        if type(a) in PLAIN:
            return a == b and (bool(a) or repr(a) == repr(b))
        if (ours := sequence_of(a)) is not None and (theirs := sequence_of(b)) is not None:
            return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    return literal(a) == literal(b)


def printable(text: str) -> str:
    """Stored text with nothing in it that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: max(width - 3, 0)] + "..."


def number(value: float) -> str:
    """A measurement, to the precision that a person reads."""
    return str(value) if isinstance(value, int) else f"{value:.5g}"
