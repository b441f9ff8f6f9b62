"""An outline as lines of text."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from recordable.format.nodes import has_field, has_tag, is_plain
from recordable.logs import human_size
from recordable.outline.items import TEXT_ROOM, Item, Sort, dtype_name, parameter_dtypes
from recordable.outline.literals import literal, printable, shortened
from recordable.paths import show

SAME_AS = "same as "

_MOST_CHILDREN = 20
_MOST_RECORDS = 200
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
        return found | ({"value": item.node} if is_json else {"text": summary(item)})
    if item.sort is Sort.TENSOR:
        return found | {"dtype": dtype_name(item), "shape": item.tensor["shape"], "size": size_of(item)}
    if has_tag(item.node, "gap"):
        return found | {"gap": item.node.get("reason")}
    found |= {"class": _kind(item) or item.text, "size": size_of(item)}
    if item.is_module:
        found["parameters"] = dict(parameter_dtypes(item))
    if is_open or (item.text in _CONTAINERS and not found["size"]):
        holder, keys = _visible(item)
        if keys:
            found["children"] = [
                as_json(child, is_open=_opens(item, child)) for child in map(holder.child, keys)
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


def _lines(item: Item, key: str, branch: str, below: str, is_open: bool) -> Iterator[Line]:
    holder, keys = _visible(item) if is_open else (item, ())
    kind, detail = _kind(item), _detail(item)
    if item.sort is Sort.GROUP and item.text in _CONTAINERS and _has_no_bytes(item):
        preview = _preview(item)
        fits = len(f"{branch}{key}  {preview}") <= _NARROW_LINE
        if not keys or (fits and all(holder.child(each).sort is Sort.VALUE for each in keys)):
            kind, detail, keys = "", preview, ()
    yield Line(branch, *(printable(shortened(text, _LONGEST_LINE)) for text in (key, kind, detail)))

    shown = [holder.child(each) for each in islice(keys, _MOST_CHILDREN)]
    if len(keys) > len(shown) and (records := _records_in(holder)):
        later = (records[each] for each in islice(keys, _MOST_CHILDREN, None) if each in records)
        shown += islice(later, _MOST_RECORDS)
    hidden = len(keys) - len(shown)
    for child in shown:
        is_last = child is shown[-1] and not hidden
        fork, rail = ("└── ", "    ") if is_last else ("├── ", "│   ")
        yield from _lines(child, str(child.path[-1]) or "''", below + fork, below + rail, _opens(item, child))
    if hidden:
        yield Line(f"{below}└── ", "", "", f"and {hidden:,} more")


def _has_no_bytes(item: Item) -> bool:
    return not any(each.size for each in item.walk(with_values=False))


def _is_record(item: Item) -> bool:
    return bool(item.file) and item.sort is Sort.GROUP


def _records_in(item: Item) -> dict[Hashable, Item]:
    return {each.path[-1]: each for each in item.branches() if _is_record(each)}


def _opens(parent: Item, child: Item) -> bool:
    return child.sort is Sort.GROUP and (not _is_stateful(parent) or _leads_to_record(child))


def _is_private(item: Item) -> bool:
    return item.slot == "attributes" and str(item.path[-1])[:1] == "_" and not _leads_to_record(item)


def _is_stateful(item: Item) -> bool:
    """Whether it is an object whose insides are mostly its own business."""
    return has_field(item.node, "state_dict") or has_field(item.node, "data")


def _leads_to_record(item: Item) -> bool:
    return any(map(_is_record, item.walk(with_values=False)))


def _visible(item: Item) -> tuple[Item, Collection[Hashable]]:
    """Return the item whose children stand below this one, and their keys."""
    if item.sort is not Sort.GROUP:
        return item, ()
    branches = item.branches()
    if item.is_module:
        if not item.path:
            return item, [
                each.path[-1] for each in branches if each.slot in ("modules", "parameters", "files")
            ]
        return item, [each.path[-1] for each in branches if each.sort is Sort.FILE or _leads_to_record(each)]
    keys = _without(item.entries.keys(), list(filter(_is_private, branches)))
    if not _is_stateful(item):
        return item, keys
    keys = _without(keys, [each for each in branches if each.is_restating])
    only = item.child(*keys) if len(keys) == 1 else None
    return (only, only.entries.keys()) if only and only.slot and only.text == "dict" else (item, keys)


def _without(keys: Collection[Hashable], unwanted: list[Item]) -> Collection[Hashable]:
    """Unless nothing would be left."""
    if not unwanted:
        return keys
    hidden = {each.path[-1] for each in unwanted}
    return [key for key in keys if key not in hidden] or keys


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
    if item.sort is not Sort.GROUP or item.text not in _CONTAINERS:
        return shortened(item.text if item.sort is Sort.VALUE else summary(item), _LONGEST_LINE)
    if len(item.children) > 1 and all(each.resolved.sort is Sort.TENSOR for each in item.children.values()):
        return counted(len(item.children), "tensor")
    texts, length = [], 0
    for key, child in item.children.items():
        texts.append(f"{key}: {_preview(child)}" if item.text == "dict" else _preview(child))
        if (length := length + len(texts[-1]) + 2) > _LONGEST_LINE:
            break
    brackets = _CONTAINERS[item.text]
    return brackets[0] + ", ".join(texts) + brackets[1]
