"""An outline as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from recordable.format.nodes import has_tag, is_plain
from recordable.logs import human_size
from recordable.outline.items import TEXT_ROOM, Item, Sort, dtype_name, parameter_dtypes
from recordable.outline.literals import literal, printable, shortened
from recordable.outline.rows import Row, rows
from recordable.outline.spelling import NAMES, spelled, tensor_kind
from recordable.outline.visible import opens, visible
from recordable.paths import show

SAME_AS = "same as "

_NARROW_LINE = 80
_LONGEST_LINE = 200
_CONTAINERS = {"dict": "{}", "list": "[]", "tuple": "()"}
_BRACKETS = _CONTAINERS | {"builtins.set": "{}"}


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
    return list(_lines(rows(root, _fits_one_line), "", ""))


def as_json(item: Item, *, is_open: bool = True, is_root: bool = True) -> dict[str, object]:
    """The tree for scripts. No entry is left out for lack of room, and only the root lists its layers."""
    found: dict[str, object] = {"path": [str(key) for key in item.path]}
    if item.target:
        return found | {"same_as": [str(key) for key in item.target.path]}
    if item.sort is Sort.VALUE:
        values = item.node if isinstance(item.node, list) else [item.node]
        is_json = all(map(is_plain, values))
        return found | ({"value": item.node} if is_json else {"text": summary(item)})
    if item.sort is Sort.TENSOR:
        return found | {"dtype": dtype_name(item), "shape": item.tensor["shape"], "size": size_of(item)}
    if has_tag(item.node, "gap"):
        return found | {"gap": item.node.get("reason")}
    found |= {"class": _kind(item) or item.text, "size": size_of(item)}
    if item.is_module:
        found["parameters"] = dict(parameter_dtypes(item))
    if is_open or (item.text in _CONTAINERS and not found["size"]):
        holder, keys = visible(item, with_layers=is_root)
        if keys:
            found["children"] = [
                as_json(child, is_open=opens(item, child), is_root=False) for child in map(holder.child, keys)
            ]
    return found


def summary(item: Item) -> str:
    """One item in a few words. A value is given in full."""
    if item.sort is Sort.VALUE and len(item.text) > TEXT_ROOM:
        return literal(item.value)
    return " ".join(filter(None, (_kind(item), _detail(item))))


def size_of(item: Item) -> int:
    return sum(each.size for each in item.walk(with_values=False))


def labelled(label: str) -> str:
    return f"{label:<13}"


def counted(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def _lines(row: Row, branch: str, below: str) -> Iterator[Line]:
    item = row.item
    kind, detail = ("", _preview(item)) if _is_inline(item) and not row.children else _in_words(item)
    yield Line(branch, *(printable(shortened(text, _LONGEST_LINE)) for text in (row.key, kind, detail)))
    for child in row.children:
        fork, rail = ("└── ", "    ") if child is row.children[-1] and not row.hidden else ("├── ", "│   ")
        yield from _lines(child, below + fork, below + rail)
    if row.hidden:
        yield Line(f"{below}└── ", "", "", f"and {row.hidden:,} more")


def _is_inline(item: Item) -> bool:
    """Whether it is a container that can be written as in Python, since it holds no bytes."""
    return _has_brackets(item) and not any(each.size for each in item.walk(with_values=False))


def _has_brackets(item: Item) -> bool:
    return item.sort is Sort.GROUP and item.text in (_BRACKETS if item.entries else _CONTAINERS)


def _fits_one_line(row: Row) -> bool:
    item = row.item
    return (
        _is_inline(item)
        and all(each.sort is Sort.VALUE for each in item.branches())
        and len(f"{'    ' * row.depth}{row.key}  {_preview(item)}") <= _NARROW_LINE
    )


def _in_words(item: Item) -> tuple[str, str]:
    """Its kind and its detail, with none of the format's tags."""
    if item.sort is Sort.VALUE:
        return "", literal(item.value, _LONGEST_LINE, spelled)
    if item.sort is Sort.TENSOR:
        return "", f"{dtype_name(item)} {item.tensor['shape']} {tensor_kind(item.tensor)}".rstrip()
    return NAMES.get(kind := _kind(item), kind), _detail(item)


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
        parts.append(counted(len(item.entries), "entry"))
    if (size := size_of(item)) or item.sort is Sort.FILE:
        parts.append(human_size(size))
    return ", ".join(parts)


def _preview(item: Item) -> str:
    """The start of a container, on one line."""
    if not _has_brackets(item):
        return shortened(" ".join(filter(None, _in_words(item))), _LONGEST_LINE)
    if len(item.children) > 1 and all(each.resolved.sort is Sort.TENSOR for each in item.children.values()):
        return counted(len(item.children), "tensor")
    texts, length = [], 0
    for key, child in item.children.items():
        texts.append(f"{key}: {_preview(child)}" if item.text == "dict" else _preview(child))
        if (length := length + len(texts[-1]) + 2) > _LONGEST_LINE:
            break
    brackets = _BRACKETS[item.text]
    return brackets[0] + ", ".join(texts) + brackets[1]
