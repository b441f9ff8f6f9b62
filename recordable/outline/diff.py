"""The differences between two checkpoints. Where the records leave a doubt, that counts as one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint
from recordable.format import layout
from recordable.outline.build import facts, outline, outline_of_plain
from recordable.outline.draw import SAME_AS, summary
from recordable.outline.elements import unequal_tensors
from recordable.outline.items import Item, Label, Sort
from recordable.outline.literals import literal
from recordable.paths import TreePath

# The paths of what is kept beside the state.
GENERATORS = (Label("(generators)"),)
METADATA = (Label("(metadata)"),)
METRICS = (Label("(metrics)"),)
STEP = (Label("(step)"),)


@dataclass(frozen=True)
class Difference:
    change: Literal["added", "removed", "changed", "tensor"]
    """A "tensor" has other elements in the same shape and dtype."""
    path: TreePath
    before: str | None = None
    after: str | None = None
    aspect: str | None = None
    """What `before` and `after` are of, if not the value itself."""
    largest: float | None = None


def compare(first: Checkpoint, second: Checkpoint, *, measure: bool = False) -> list[Difference]:
    """Read and check both. If asked to `measure`, find each changed tensor's largest difference."""
    pairs = whole_outline(first), whole_outline(second)
    unequal = unequal_tensors(list(_tensor_pairs(*pairs)), first.files, second.files, measure)
    found = list(_Comparison(first.files, second.files, unequal).children(*pairs))
    for checkpoint, root in zip((first, second), pairs, strict=True):
        if checkpoint.within:
            checkpoint.files.check(checkpoint.files.listing.keys() & {str(each.file) for each in root.walk()})
        else:
            checkpoint.files.check_unread()
    return list(dict.fromkeys(map(_by_generator, found)))


def _by_generator(difference: Difference) -> Difference:
    """The numbers in a generator's state tell a person nothing, so just its name is given."""
    if difference.path[:2] != (*GENERATORS, "state_dict") or len(difference.path) < 3:
        return difference
    return Difference("changed", (*GENERATORS, difference.path[2]))


def whole_outline(checkpoint: Checkpoint) -> Item:
    """The state, and what the manifest keeps beside it, under one item."""
    manifest, files = checkpoint.manifest, checkpoint.files
    parts = [outline(checkpoint, opens_json=True)]
    if not checkpoint.within:
        if manifest.generators:
            parts.append(outline(checkpoint.choose(manifest.generators), path=GENERATORS))
        for rank, record in list(enumerate(layout.rank_records(files.listing)))[1:]:
            parts.append(outline(checkpoint.choose(record), path=(Label(f"(rank {rank})"),)))
        plain: dict[TreePath, object] = {METADATA: manifest.metadata}
        if manifest.run:
            plain |= {STEP: manifest.run.step, METRICS: manifest.run.metrics}
        parts += [outline_of_plain(files, value, path) for path, value in plain.items()]
    return Item((), sort=Sort.GROUP, children={part.path: part for part in parts})


def _is_alike(a: Item, b: Item) -> bool:
    """Whether two items are of one kind, so that what is inside them can be compared."""
    if a.sort is not b.sort:
        return False
    if a.sort is Sort.TENSOR:
        is_same_form = all(a.tensor.get(name) == b.tensor.get(name) for name in ("dtype", "shape"))
        return a.text == b.text and is_same_form
    if a.sort is Sort.LINK:
        return a.resolved.path == b.resolved.path
    return a.sort is not Sort.VALUE or a.text == b.text


def _tensor_pairs(a: Item, b: Item) -> Iterator[tuple[Item, Item]]:
    if _is_alike(a, b):
        if a.stored and b.stored:
            yield a, b
        for key, child in a.children.items():
            if key in b.children:
                yield from _tensor_pairs(child, b.children[key])


@dataclass(frozen=True)
class _Comparison:
    first: Files
    second: Files
    unequal: dict[Item, float | None]
    """The first side's tensors whose elements differ, with the largest difference where it is known."""

    def items(self, a: Item, b: Item) -> Iterator[Difference]:
        if a.text == "{}" and b.text == "dict":
            a = replace(b, children={})
        elif b.text == "{}" and a.text == "dict":
            b = replace(a, children={})
        if not _is_alike(a, b):
            yield _replaced(a, b)
            return
        if a.slot != b.slot:
            yield Difference("changed", a.path, a.slot or "items", b.slot or "items", "kept in")
        if a.sort in (Sort.VALUE, Sort.LINK):
            return
        ours, theirs = facts(a), facts(b)
        if a.text != b.text:
            yield Difference("changed", a.path, a.text, b.text)
        for name in ours | theirs:
            is_in_text = a.text != b.text and name in ("$", "class", "type")
            if ours.get(name) != theirs.get(name) and not is_in_text:
                yield Difference("changed", a.path, ours.get(name, "unset"), theirs.get(name, "unset"), name)
        if a in self.unequal:
            yield Difference("tensor", a.path, summary(a), summary(b), largest=self.unequal[a])
        inside = list(self.children(a, b))
        yield from inside
        if a.sort is Sort.FILE and not inside and not self._has_same_bytes(a, b):
            yield Difference("changed", a.path, summary(a), summary(b), "content")

    def _has_same_bytes(self, a: Item, b: Item) -> bool:
        return self.first.listing.get(str(a.file)) == self.second.listing.get(str(b.file))

    def children(self, a: Item, b: Item) -> Iterator[Difference]:
        own: list[Difference] = []
        echoes: list[Difference] = []
        for key, child in (a.children | b.children).items():
            found = echoes if child.is_restating else own
            if key not in b.children:
                found.append(Difference("removed", child.path, before=summary(child)))
            elif key not in a.children:
                found.append(Difference("added", child.path, after=summary(child)))
            else:
                found += self.items(a.children[key], child)
        if (before := _order(a, b)) != (after := _order(b, a)):
            own.append(Difference("changed", a.path, ", ".join(before), ", ".join(after), "order"))
        yield from own
        yield from _news(echoes, own) if own else echoes


def _replaced(a: Item, b: Item) -> Difference:
    if (
        isinstance(a.node, list)
        and isinstance(b.node, list)
        and a.sort is b.sort is Sort.VALUE
        and len(a.node) == len(b.node) > 8
    ):
        pairs = enumerate(zip(a.node, b.node, strict=True))
        changed = [at for at, (ours, theirs) in pairs if literal(ours) != literal(theirs)]
        at = changed[0]
        aspect = f"item {at}" + f" (and {len(changed) - 1:,} more)" * (len(changed) > 1)
        return Difference("changed", a.path, literal(a.node[at]), literal(b.node[at]), aspect)
    before, after = summary(a), summary(b)
    if before == after and a.sort is b.sort is Sort.TENSOR:
        before, after = (f"{each.text} {each.tensor.get('dtype')}" for each in (a, b))
    return Difference("changed", a.path, before, after)


def _order(item: Item, other: Item) -> list[str]:
    """The keys that both have, where their order is part of the value. As in Python, a dict's is not."""
    if item.sort is not Sort.GROUP or item.text == "dict":
        return []
    ordered = ("", "modules", "parameters", "buffers")
    keys = (key for key, child in item.children.items() if child.slot in ordered and key in other.children)
    return [str(key) for key in keys]


def _news(echoes: list[Difference], own: list[Difference]) -> Iterator[Difference]:
    """What a `state_dict` shows that the object's structure did not."""

    def gist(each: Difference) -> tuple[object, ...]:
        return each.change, ".".join(map(str, each.path)).rpartition(".")[2], each.before, each.after

    known = set(map(gist, own))
    for each in echoes:
        is_mention = any(text and text.startswith(SAME_AS) for text in (each.before, each.after))
        if each.change == "tensor" or not (is_mention or each.aspect == "order" or gist(each) in known):
            yield each
