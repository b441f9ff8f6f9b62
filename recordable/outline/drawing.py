"""An outline as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from recordable.checkpoint.records import tag_of
from recordable.feedback import human_size
from recordable.outline.items import Item, Role, dtype_name, parameter_dtypes
from recordable.outline.literals import printable, shortened
from recordable.paths import show

SAME_AS = "same as "

_MOST_CHILDREN = 20
_NARROW_LINE = 80
_LONGEST_LINE = 200
_CONTAINERS = {"dict": "{}", "list": "[]", "tuple": "()"}


class Line(NamedTuple):
    """Printable text, in the parts that a terminal styles differently."""

    branch: str
    key: str
    kind: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return self.branch + "  ".join(filter(None, self[1:]))

    def fitted(self, width: int) -> Line:
        """A class's module is the first thing to do without."""
        return self if len(str(self)) <= width else self._replace(kind=self.kind.rpartition(".")[2])


def draw(root: Item) -> list[Line]:
    return list(_lines(root, "", "", "", is_open=True))


def as_json(item: Item, *, is_open: bool = True) -> dict[str, object]:
    """The same tree as `draw` gives, with no entry left out for lack of room."""
    found: dict[str, object] = {"path": [str(key) for key in item.path]}
    if item.target:
        return found | {"same_as": [str(key) for key in item.target.path]}
    if item.role is Role.VALUE:
        values = item.node if type(item.node) is list else [item.node]
        is_plain = not any(type(each) in (dict, list) for each in values)
        return found | ({"value": item.node} if is_plain else {"text": item.text})
    if item.role is Role.TENSOR:
        return found | {"dtype": dtype_name(item.node), "shape": item.node["shape"], "size": size_of(item)}
    if tag_of(item.node) == "gap":
        return found | {"gap": item.node.get("reason")}
    found |= {"class": _kind(item) or item.text, "size": size_of(item)}
    if item.is_module:
        found["parameters"] = dict(parameter_dtypes(item))
    if children := _visible(item) if is_open or (item.text in _CONTAINERS and not size_of(item)) else []:
        found["children"] = [as_json(child, is_open=_opens(item, child)) for child in children]
    return found


def summary(item: Item) -> str:
    """One item in a few words. A value is given in full."""
    return " ".join(filter(None, (_kind(item), _detail(item))))


def size_of(item: Item) -> int:
    return sum(each.size for each in item.walk())


def counted(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def _lines(item: Item, key: str, branch: str, below: str, is_open: bool) -> Iterator[Line]:
    children = _visible(item) if is_open else []
    kind, detail = _kind(item), _detail(item)
    if item.role is Role.GROUP and item.text in _CONTAINERS and not size_of(item):
        is_flat = all(child.role is Role.VALUE for child in children)
        if not children or (is_flat and len(f"{branch}{key}  {_preview(item)}") <= _NARROW_LINE):
            kind, detail, children = "", _preview(item), []
    yield Line(branch, *(printable(shortened(text, _LONGEST_LINE)) for text in (key, kind, detail)))

    records = [child for child in children[_MOST_CHILDREN:] if child.file and child.role is Role.GROUP]
    shown = children[:_MOST_CHILDREN] + records
    hidden = len(children) - len(shown)
    for child in shown:
        is_last = child is shown[-1] and not hidden
        fork, rail = ("└── ", "    ") if is_last else ("├── ", "│   ")
        yield from _lines(child, str(child.path[-1]) or "''", below + fork, below + rail, _opens(item, child))
    if hidden:
        yield Line(f"{below}└── ", "", "", f"and {hidden:,} more")


def _opens(parent: Item, child: Item) -> bool:
    return child.role is Role.GROUP and (not _is_stateful(parent) or _leads_to_record(child))


def _is_private(item: Item) -> bool:
    return item.slot == "attributes" and str(item.path[-1])[:1] == "_" and not _leads_to_record(item)


def _is_stateful(item: Item) -> bool:
    """Whether it is an object whose insides are mostly its own business."""
    return tag_of(item.node) is not None and not item.node.keys().isdisjoint(("state_dict", "data"))


def _leads_to_record(item: Item) -> bool:
    return any(each.file and each.role is Role.GROUP for each in item.walk())


def _visible(item: Item) -> list[Item]:
    children = list(item.children.values())
    if item.role is not Role.GROUP:
        return []
    if item.is_module:
        if not item.path:
            return [each for each in children if each.slot in ("modules", "parameters", "files")]
        return [each for each in children if each.role is Role.FILE or _leads_to_record(each)]
    children = [each for each in children if not _is_private(each)] or children
    if not _is_stateful(item):
        return children
    children = [each for each in children if not each.is_restating] or children
    only = children[0] if len(children) == 1 else None
    return list(only.children.values()) if only and only.slot and only.text == "dict" else children


def _kind(item: Item) -> str:
    if item.role is not Role.GROUP or tag_of(item.node) == "gap":
        return ""
    return item.text.removeprefix("builtins.")


def _detail(item: Item) -> str:
    node = item.node
    if item.target:
        return SAME_AS + show(item.target.path)
    if item.role is Role.VALUE:
        return item.text
    if item.role is Role.TENSOR:
        kind = "" if item.has_elements and "dtype" in node else f" {item.text.rpartition('.')[2]}"
        return f"{dtype_name(node)} {node['shape']}{kind}"
    if tag_of(node) == "gap":
        return f"gap: {node.get('reason')}"
    parts = []
    if item.is_module and (counts := parameter_dtypes(item)):
        parts += [counted(counts.total(), "parameter"), "/".join(name for name, _ in counts.most_common())]
    elif item.text in _CONTAINERS:
        parts.append(counted(len(item.children), "entry"))
    if (size := size_of(item)) or item.role is Role.FILE:
        parts.append(human_size(size))
    return ", ".join(parts)


def _preview(item: Item) -> str:
    """The start of a container, on one line."""
    if item.role is not Role.GROUP or item.text not in _CONTAINERS:
        return shortened(summary(item), _LONGEST_LINE)
    if len(item.children) > 1 and all(each.resolved.role is Role.TENSOR for each in item.children.values()):
        return counted(len(item.children), "tensor")
    texts, length = [], 0
    for key, child in item.children.items():
        texts.append(f"{key}: {_preview(child)}" if item.text == "dict" else _preview(child))
        if (length := length + len(texts[-1]) + 2) > _LONGEST_LINE:
            break
    brackets = _CONTAINERS[item.text]
    return brackets[0] + ", ".join(texts) + brackets[1]
