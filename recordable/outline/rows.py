"""Choose the rows of the tree that `show` prints, so that it stays about a screen long."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from recordable.format.nodes import has_field, has_tag
from recordable.outline.items import Item, Sort, is_preprocessor
from recordable.outline.visible import leads_to_record, opens, visible

_MOST_ROWS = 60
"""Besides those of the root's children, and those on the way to a record."""
_MOST_CHILDREN, _MOST_RECORDS = 20, 200
_MOST_ASKED_FOR = 1000
"""Of the children of an item that the user chose by its path."""
_SETTINGS = re.compile("_?(peft_)?config|cfg|_?hparams|_internal_dict")
"""Where modules keep theirs: in transformers, PEFT, Lightning, diffusers, and by habit."""
_SAYS_LITTLE = ("None", "True", "False", "0", "''", "{}", "[]", "dict")
"""Of the dozens of settings in a library's config, the sizes and names tell which model it is."""


@dataclass(eq=False)
class Row:
    key: str
    item: Item
    depth: int = 0
    children: list[Row] = field(default_factory=list)
    hidden: int = 0
    """How many more children it has."""


def rows(root: Item, fits_one_line: Callable[[Row], bool]) -> Row:
    """Open models and configs first, and then the rest, level by level, for as long as there is room."""
    top = Row("/".join(map(str, root.path)), root)
    first, later, room = deque([top]), deque[Row](), _MOST_ROWS
    shown_settings: set[Item] = set()
    while first or later:
        if fits_one_line(row := (first or later).popleft()):
            continue
        children, hidden = _children(row, shown_settings)
        if row is not top and not _holds_a_record(row.item):
            if len(children) + bool(hidden) > room:
                continue
            room -= len(children) + bool(hidden)
        row.children, row.hidden = children, hidden
        for child in children:
            if _holds_a_record(child.item):
                first.append(child)
            elif _opens(row, child, root):
                (first if child.item.is_module or _is_config(child) else later).append(child)
    return top


def _children(row: Row, shown_settings: set[Item]) -> tuple[list[Row], int]:
    """Return the rows below one, and how many children are left out."""
    holder, keys = _keys(row.item)
    wanted: Iterable[Hashable] = keys
    if row.depth and len(keys) > _MOST_CHILDREN and _is_config(row) and has_tag(holder.node, "object"):
        wanted = (key for key in keys if holder.child(key).text not in _SAYS_LITTLE)
    most = _MOST_ASKED_FOR if row.item.path and not row.depth else _MOST_CHILDREN
    shown = {key: holder.child(key) for key in islice(wanted, most)}
    if len(keys) > len(shown):
        later = (each for each in holder.branches() if each.path[-1] not in shown and not each.is_restating)
        shown.update((each.path[-1], each) for each in islice(filter(leads_to_record, later), _MOST_RECORDS))
    hidden = len(keys) - len(shown)
    if holder.is_module:
        shown = dict(_settings(holder, shown_settings)) | shown
    return [Row(str(key) or "''", each, row.depth + 1) for key, each in shown.items()], hidden


def _keys(item: Item) -> tuple[Item, Collection[Hashable]]:
    holder, keys = visible(item, with_layers=True)
    if item.is_module:
        return item, dict.fromkeys([*keys, *visible(item, with_layers=False)[1]])
    if has_tag(item.node, "attachment"):
        return item, ()
    if has_field(item.node, "data"):  # The object's own row has the size of the file that holds it.
        files = {each.path[-1] for each in holder.branches() if has_tag(each.node, "attachment")}
        return holder, [key for key in keys if key not in files]
    return holder, keys


def _settings(module: Item, shown: set[Item]) -> Iterator[tuple[Hashable, Item]]:
    """A config is stored where it is first met, often in a layer. It is shown once, with the whole model."""
    for each in module.branches():
        key, config = each.path[-1], each.resolved
        if _SETTINGS.fullmatch(str(key)) and config.sort is Sort.GROUP and config not in shown:
            shown.add(config)
            yield key, config if config.path[: len(module.path)] == module.path else each


def _holds_a_record(item: Item) -> bool:
    return any(map(leads_to_record, item.branches()))


def _is_config(row: Row) -> bool:
    return bool(_SETTINGS.fullmatch(row.key)) or row.item.text.endswith("Config")


def _opens(parent: Row, child: Row, root: Item) -> bool:
    """What stays closed here still opens as the root, where `--at` puts it."""
    item = child.item
    if item.sort is not Sort.GROUP:
        return False
    if item.is_module and parent.item.is_module:
        # A wrapper, such as that of PEFT, has just one submodule.
        is_wrapped = sum(each.item.is_module for each in parent.children) == 1
        return (is_wrapped or root.is_module) and any(each.slot == "modules" for each in item.branches())
    is_generator = has_field(item.node, "algorithm") or has_tag(item.node, "numpy.generator")
    if is_generator or is_preprocessor(item) or has_tag(item.node, "pickle"):
        return False
    return opens(parent.item, item) or parent.item.is_module
