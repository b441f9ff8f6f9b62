"""An outline as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from recordable.format.records import has_field, has_tag, is_plain
from recordable.logs import human_size
from recordable.outline.items import Item, Sort, dtype_name, parameter_dtypes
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
    if item.sort is Sort.VALUE:
        values = item.node if isinstance(item.node, list) else [item.node]
        is_json = all(map(is_plain, values))
        return found | ({"value": item.node} if is_json else {"text": item.text})
    if item.sort is Sort.TENSOR:
        return found | {"dtype": dtype_name(item), "shape": item.tensor["shape"], "size": size_of(item)}
    if has_tag(item.node, "gap"):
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


def labelled(label: str) -> str:
    return f"{label:<13}"


def counted(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def _lines(item: Item, key: str, branch: str, below: str, is_open: bool) -> Iterator[Line]:
    children = _visible(item) if is_open else []
    kind, detail = _kind(item), _detail(item)
    if item.sort is Sort.GROUP and item.text in _CONTAINERS and not size_of(item):
        is_flat = all(child.sort is Sort.VALUE for child in children)
        if not children or (is_flat and len(f"{branch}{key}  {_preview(item)}") <= _NARROW_LINE):
            kind, detail, children = "", _preview(item), []
    yield Line(branch, *(printable(shortened(text, _LONGEST_LINE)) for text in (key, kind, detail)))

    records = [child for child in children[_MOST_CHILDREN:] if child.file and child.sort is Sort.GROUP]
    shown = children[:_MOST_CHILDREN] + records
    hidden = len(children) - len(shown)
    for child in shown:
        is_last = child is shown[-1] and not hidden
        fork, rail = ("└── ", "    ") if is_last else ("├── ", "│   ")
        yield from _lines(child, str(child.path[-1]) or "''", below + fork, below + rail, _opens(item, child))
    if hidden:
        yield Line(f"{below}└── ", "", "", f"and {hidden:,} more")


def _opens(parent: Item, child: Item) -> bool:
    return child.sort is Sort.GROUP and (not _is_stateful(parent) or _leads_to_record(child))


def _is_private(item: Item) -> bool:
    return item.slot == "attributes" and str(item.path[-1])[:1] == "_" and not _leads_to_record(item)


def _is_stateful(item: Item) -> bool:
    """Whether it is an object whose insides are mostly its own business."""
    return has_field(item.node, "state_dict") or has_field(item.node, "data")


def _leads_to_record(item: Item) -> bool:
    return any(each.file and each.sort is Sort.GROUP for each in item.walk())


def _visible(item: Item) -> list[Item]:
    children = list(item.children.values())
    if item.sort is not Sort.GROUP:
        return []
    if item.is_module:
        if not item.path:
            return [each for each in children if each.slot in ("modules", "parameters", "files")]
        return [each for each in children if each.sort is Sort.FILE or _leads_to_record(each)]
    children = [each for each in children if not _is_private(each)] or children
    if not _is_stateful(item):
        return children
    children = [each for each in children if not each.is_restating] or children
    only = children[0] if len(children) == 1 else None
    return list(only.children.values()) if only and only.slot and only.text == "dict" else children


def _kind(item: Item) -> str:
    if item.sort is not Sort.GROUP or has_tag(item.node, "gap"):
        return ""
    return item.text.removeprefix("builtins.")


def _detail(item: Item) -> str:
    node = item.node
    if item.target:
        return SAME_AS + show(item.target.path)
    if item.sort is Sort.VALUE:
        return item.text
    if item.sort is Sort.TENSOR:
        kind = "" if item.stored and "dtype" in item.tensor else f" {item.text.rpartition('.')[2]}"
        return f"{dtype_name(item)} {item.tensor['shape']}{kind}"
    if has_tag(node, "gap"):
        return f"gap: {node.get('reason')}"
    parts = []
    if item.is_module and (counts := parameter_dtypes(item)):
        parts += [counted(counts.total(), "parameter"), "/".join(name for name, _ in counts.most_common())]
    elif item.text in _CONTAINERS:
        parts.append(counted(len(item.children), "entry"))
    if (size := size_of(item)) or item.sort is Sort.FILE:
        parts.append(human_size(size))
    return ", ".join(parts)


def _preview(item: Item) -> str:
    """The start of a container, on one line."""
    if item.sort is not Sort.GROUP or item.text not in _CONTAINERS:
        return shortened(summary(item), _LONGEST_LINE)
    if len(item.children) > 1 and all(each.resolved.sort is Sort.TENSOR for each in item.children.values()):
        return counted(len(item.children), "tensor")
    texts, length = [], 0
    for key, child in item.children.items():
        texts.append(f"{key}: {_preview(child)}" if item.text == "dict" else _preview(child))
        if (length := length + len(texts[-1]) + 2) > _LONGEST_LINE:
            break
    brackets = _CONTAINERS[item.text]
    return brackets[0] + ", ".join(texts) + brackets[1]
