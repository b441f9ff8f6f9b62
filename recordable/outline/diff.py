"""The differences between two checkpoints. Where the records leave a doubt, that counts as one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint
from recordable.format import layout
from recordable.format.records import Node
from recordable.outline.build import facts, outline, outline_of_plain
from recordable.outline.draw import SAME_AS, summary
from recordable.outline.items import TEXT_ROOM, Item, Label, Sort
from recordable.outline.literals import is_same, literal, sequence_of
from recordable.outline.unequal import Unequal, unequal_tensors
from recordable.paths import TreePath

# The paths of what is kept beside the state.
GENERATORS = (Label("(generators)"),)
METADATA = (Label("(metadata)"),)
METRICS = (Label("(metrics)"),)
STEP = (Label("(step)"),)

_ORDERED = ("", "modules", "parameters", "buffers")
_UNORDERED = ("dict", "collections.defaultdict")
"""The second is an optimizer's state, whose order tells only which rank held which parameter."""


class Difference(NamedTuple):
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
    return list(differences(first, second, measure=measure))


def differences(first: Checkpoint, second: Checkpoint, *, measure: bool = False) -> Iterator[Difference]:
    """Like `compare`, but one at a time, since two vocabularies can differ in a million words."""
    roots = whole_outline(first), whole_outline(second)
    unequal = unequal_tensors(list(_tensor_pairs(*roots)), first.files, second.files, measure)
    for checkpoint, root in zip((first, second), roots, strict=True):
        if checkpoint.within:
            used = {str(each.file) for each in root.walk(with_values=False)}
            checkpoint.files.check(checkpoint.files.listing.keys() & used)
        else:
            checkpoint.files.check_unread()
    return _by_generator(_Comparison(first.files, second.files, unequal).children(*roots))


def _by_generator(found: Iterator[Difference]) -> Iterator[Difference]:
    """The numbers in a generator's state tell a person nothing, so just its name is given."""
    states, named = (*GENERATORS, "state_dict"), set()
    for each in found:
        if each.path[:2] != states or len(each.path) < 3:
            yield each
        elif each.path[2] not in named:
            named.add(each.path[2])
            yield Difference("changed", (*GENERATORS, each.path[2]))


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
    return Item((), sort=Sort.GROUP, entries={part.path: part for part in parts})


def _is_alike(a: Item, b: Item) -> bool:
    """Whether two items are of one kind, so that what is inside them can be compared."""
    if a.sort is not b.sort:
        return False
    if a.sort is Sort.TENSOR:
        ours, theirs = a.tensor.fields, b.tensor.fields
        return (
            a.text == b.text and ours.get("dtype") == theirs.get("dtype") and ours["shape"] == theirs["shape"]
        )
    if a.sort is Sort.LINK:
        return a.resolved.path == b.resolved.path
    if a.sort is not Sort.VALUE:
        return True
    return a.text == b.text and (len(a.text) <= TEXT_ROOM or is_same(a.value, b.value))


def _tensor_pairs(a: Item, b: Item) -> Iterator[tuple[Item, Item]]:
    if _is_alike(a, b):
        if a.sort is Sort.TENSOR:
            yield a, b
        for key, child in a.entries.items():
            if isinstance(child, Item) and isinstance(other := b.entries.get(key), Item):
                yield from _tensor_pairs(child, other)


@dataclass(frozen=True)
class _Comparison:
    first: Files
    second: Files
    unequal: Unequal

    def items(self, a: Item, b: Item) -> Iterator[Difference]:
        if a.text == "{}" and b.text == "dict":
            a = replace(b, entries={})
        elif b.text == "{}" and a.text == "dict":
            b = replace(a, entries={})
        if not _is_alike(a, b):
            yield from _replaced(a, b)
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
            yield Difference("tensor", a.path, both := summary(a), both, largest=self.unequal[a])
        if not (a.entries or b.entries or a.sort is Sort.FILE):
            return
        inside = self.children(a, b)
        if first := next(inside, None):
            yield first
            yield from inside
        elif a.sort is Sort.FILE and not self._has_same_bytes(a, b):
            yield Difference("changed", a.path, summary(a), summary(b), "content")

    def _has_same_bytes(self, a: Item, b: Item) -> bool:
        return self.first.listing.get(str(a.file)) == self.second.listing.get(str(b.file))

    def children(self, a: Item, b: Item) -> Iterator[Difference]:
        """What a `state_dict` shows comes last, and only if the object's structure did not show it."""
        restated = _restated(a, b)
        keys = itertools.chain(a.entries, itertools.filterfalse(a.entries.__contains__, b.entries))
        own = self._entries(a, b, itertools.filterfalse(restated.__contains__, keys))
        known = set()
        for each in itertools.chain(own, _reordered(a, b)):
            yield each
            if restated:
                known.add(_gist(each))
        for each in self._entries(a, b, restated):
            is_mention = any(text and text.startswith(SAME_AS) for text in (each.before, each.after))
            is_known = known and (is_mention or each.aspect == "order" or _gist(each) in known)
            if each.change == "tensor" or not is_known:
                yield each

    def _entries(self, a: Item, b: Item, keys: Iterable[Hashable]) -> Iterator[Difference]:
        for key in keys:
            if key not in b.entries:
                child = a.child(key)
                yield Difference("removed", child.path, before=summary(child))
            elif key not in a.entries:
                child = b.child(key)
                yield Difference("added", child.path, after=summary(child))
            elif isinstance(ours := a.entries[key], Item) or isinstance(theirs := b.entries[key], Item):
                yield from self.items(a.child(key), b.child(key))
            elif not is_same(ours, theirs):
                yield Difference("changed", (*a.path, key), literal(ours), literal(theirs))


def _restated(a: Item, b: Item) -> dict[Hashable, None]:
    """The keys of the children that mostly say again what the others do. Where the two disagree, `b` decides."""
    keys = [each.path[-1] for each in (*a.branches(), *b.branches()) if each.is_restating]
    return dict.fromkeys(key for key in keys if (b if key in b.entries else a).child(key).is_restating)


def _gist(each: Difference) -> tuple[object, ...]:
    return each.change, ".".join(map(str, each.path)).rpartition(".")[2], each.before, each.after


def _replaced(a: Item, b: Item) -> Iterator[Difference]:
    if a.sort is b.sort is Sort.VALUE and type(a.value) is type(b.value):
        ours, theirs = sequence_of(a.value), sequence_of(b.value)
        is_long = max(len(a.text), len(b.text)) > TEXT_ROOM
        if ours and theirs and (is_long or (isinstance(a.value, list) and len(ours) == len(theirs) > 8)):
            yield from _by_position(a.path, ours, theirs)
            return
    before, after = summary(a), summary(b)
    if before == after and a.sort is b.sort is Sort.TENSOR:
        before, after = (f"{each.text} {each.tensor.get('dtype')}" for each in (a, b))
    yield Difference("changed", a.path, before, after)


def _by_position(path: TreePath, ours: list[Node], theirs: list[Node]) -> Iterator[Difference]:
    if len(ours) != len(theirs):
        yield Difference("changed", path, str(len(ours)), str(len(theirs)), "length")
    are_same = bytes(map(is_same, ours, theirs))
    if changed := are_same.count(False):
        at = are_same.index(False)
        aspect = f"item {at}" + f" (and {changed - 1:,} more)" * (changed > 1)
        yield Difference("changed", path, literal(ours[at]), literal(theirs[at]), aspect)


def _reordered(a: Item, b: Item) -> Iterator[Difference]:
    pairs = itertools.zip_longest(_order(a, b), _order(b, a))
    if any(itertools.starmap(operator.ne, pairs)):
        before, after = (", ".join(map(str, keys)) for keys in (_order(a, b), _order(b, a)))
        yield Difference("changed", a.path, before, after, "order")


def _order(item: Item, other: Item) -> Iterator[Hashable]:
    """The keys that both have, where their order is part of the value. As in Python, a dict's is not."""
    if item.sort is Sort.GROUP and item.text not in _UNORDERED:
        for key, child in item.entries.items():
            if key in other.entries and (not isinstance(child, Item) or child.slot in _ORDERED):
                yield key
