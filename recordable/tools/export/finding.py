"""Find a Hugging Face model, and its tokenizer or processor, in the outline of a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from recordable.errors import MismatchError
from recordable.format.nodes import has_field, has_kind, has_tag
from recordable.format.tags import Kind
from recordable.logs import listed
from recordable.outline.items import Item, Label, Sort, is_preprocessor
from recordable.paths import Selector, TreePath, show


def is_pretrained(item: Item) -> bool:
    """Whether it is a whole model of transformers or of PEFT. Their layers lack these attributes."""
    is_of_transformers = has_tag(item.node, "transformers.module") and "name_or_path" in item.children
    return is_of_transformers or (item.is_module and {"peft_type", "base_model"} <= item.children.keys())


def model_at(root: Item, at: Selector) -> tuple[Selector, Item]:
    """What `at` leads to, as far as the outline shows it. A container with just one module stands for that."""
    item = root.resolved
    for depth in range(len(at.parts)):
        if has_kind(item.node, Kind.CUSTOM_SAVE) or has_field(item.node, "shell"):
            return at, item
        item = item.children[at.pick(depth, item.children)].resolved
    modules = {each: path for path, each in _outermost(item, at.parts, lambda each: each.is_module)}
    if len(modules) != 1:
        return at, item
    ((module, path),) = modules.items()
    return Selector(path, at.exact), module


def not_pretrained(root: Item, at: Selector) -> MismatchError:
    found = [show(path) for path, _ in _outermost(root.resolved, (), is_pretrained)]
    choice = f"Choose one with `at`: {listed(found)}. Or name" if found else "Name"
    return MismatchError(
        f"Only a model of transformers or PEFT can be exported to a folder, and {at} is not one.",
        path=str(at),
        remedy=f"{choice} a file to write, such as model.safetensors.",
    )


def preprocessors_near(root: Item, model: Item) -> list[list[TreePath]]:
    """The paths of tokenizers and processors, in groups by their distance from the model, the nearest first."""
    groups: dict[tuple[int, int], list[TreePath]] = defaultdict(list)
    seen = set()

    def distance(path: TreePath) -> tuple[int, int]:
        shared = sum(path[:depth] == model.path[:depth] for depth in range(1, len(path)))
        return -shared, len(path)

    for path, item in sorted(_outermost(root.resolved, (), is_preprocessor), key=lambda it: distance(it[0])):
        if item not in seen:
            seen.add(item)
            groups[distance(path)].append(path)
    return list(groups.values())


def _outermost(
    start: Item, path: TreePath, is_wanted: Callable[[Item], bool]
) -> Iterator[tuple[TreePath, Item]]:
    """Each mention that `at` could name, of a wanted item that lies in no other. Shorter paths come first."""
    queue, seen = [(path, start)], {start}
    for path, item in queue:
        if is_wanted(item):
            yield path, item
            continue
        for key, child in item.children.items():
            is_reachable = child.slot in ("", "attributes", "modules") and not isinstance(key, Label)
            found = child.resolved
            if is_reachable and found.sort is Sort.GROUP and (is_wanted(found) or found not in seen):
                seen.add(found)
                queue.append(((*path, key), found))
