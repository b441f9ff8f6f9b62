"""Plain values as text. Two values have the same text only if they are the same."""

from __future__ import annotations

from recordable.format.records import Node, Tagged

_PLAIN = {str, int, float, bool, type(None)}
_SCALAR_FIELDS = {"value", "class", "name", "dtype", "bytes", "base64", "typecode"}


def literal(node: Node) -> str | None:
    """Roughly as Python would write it. None for a node that has, or may have, a tree below it."""
    if type(node) in _PLAIN:
        return repr(node)
    if isinstance(node, list):
        items = _joined(node)
        return None if items is None else f"[{items}]"
    if not isinstance(node, Tagged):
        return None if node else "{}"
    tag, fields = node.tag, node.fields
    if tag == "tuple" and fields.keys() == {"items"} and isinstance(node["items"], list):
        items = _joined(node["items"])
        return None if items is None else f"({items}{',' * (len(node['items']) == 1)})"
    if not fields.keys() <= _SCALAR_FIELDS or (tag != "global" and fields.keys() <= {"class"}):
        return None
    match tag, fields:
        case "global", {"class": str(name), **rest} if not rest:
            return name
        case "enum", {"class": str(owner), "name": str(name), **rest} if not rest:
            return f"{owner}.{name}"
        case "int", {"value": str(digits), **rest} if not rest and len(digits) < 1000:
            return str(int(digits, 16))
        case "float", {"value": "nan" | "inf" | "-inf" as name, **rest} if not rest:
            return str(name)
    texts = {name: literal(value) for name, value in fields.items()}
    if None in texts.values():
        return None
    arguments = (f"{text}" if name == "value" else f"{name}={text}" for name, text in texts.items())
    return f"{tag}({', '.join(arguments)})"


def _joined(nodes: list[Node]) -> str | None:
    if set(map(type, nodes)) <= _PLAIN:
        return repr(nodes)[1:-1]
    texts = []
    for node in nodes:
        if (text := literal(node)) is None:
            return None
        texts.append(text)
    return ", ".join(texts)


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
