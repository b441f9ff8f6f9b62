"""What each rank has its own of: random generators, positions in the data, and whatever is in a `PerRank`.

The ordinary tree holds the first rank's, so the checkpoint opens like any other. A list under `ranks/` holds each
rank's, in one order; rank 0's list refers into the tree, and so says where each of them belongs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from recordable.codecs.python.generators import GeneratorCodec
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.stateful import StateOnlyCodec
from recordable.engine.codec import Decoder, Folder, Matcher, has_state_dict
from recordable.engine.plan import Value
from recordable.engine.registry import codec_for, codec_named, route
from recordable.format import layout
from recordable.format.nodes import entries, has_field, has_tag, stored_in
from recordable.format.records import Node, Records, Tagged, follow, gap_in
from recordable.paths import TreePath, show

T = TypeVar("T")

PER_RANK = "recordable.PerRank"
_READERS = ("DataLoader", "DataLoaderShard", "IterableDataset", "Sampler")


class PerRank(Generic[T]):
    """Marks a value that differs between ranks, such as a replay buffer or a count of one rank's tokens.

    With `distributed=True` every rank's value is stored, and each gets its own back. `load` gives rank 0's. At
    another world size a new rank keeps its live value, and the restore warns.

    Args:
        value: Anything that `save` accepts, except sharded tensors. It is kept in `.value`. A restore replaces
            a number or a string, so read `.value` again afterwards.

    Example:
        >>> recordable.save({"tokens": recordable.PerRank(512)}, "exp")
        >>> tokens = recordable.PerRank(0)
        >>> report = recordable.restore({"tokens": tokens}, "exp")
        >>> tokens.value
        512
    """

    __module__ = "recordable"

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class PerRankCodec(ObjectCodec):
    types = (PerRank,)

    def folder(self, obj: object) -> Folder:
        return Folder.AS_ENTRY

    def fill(self, obj: PerRank[object], node: Tagged, decoder: Decoder) -> None:
        obj.value = None  # For a rank that is new, and has no live one to keep.
        super().fill(obj, node, decoder)

    def match(self, live: PerRank[object], node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, self.tag) and matcher.means(node["class"], type(live)):
            if not node.get("attributes"):  # No rank of this number saved one.
                return matcher.pass_over(live, node, path)
            return super().match(live, node, path, matcher)
        rule = {"/".join(map(str, path)): show((*path, "value"))}
        problem = f"stored without `PerRank`; to give every rank that value, pass rename={rule}"
        return matcher.mismatch(live, path, problem)


route(PerRankCodec())


def is_per_rank(obj: object) -> bool:
    has_position = has_state_dict(obj) and any(base.__name__ in _READERS for base in type(obj).__mro__)
    return has_position or isinstance(codec_for(type(obj)), GeneratorCodec | StateOnlyCodec | PerRankCodec)


def select_rank(records: Records, rank: int, known: Iterable[Node]) -> list[Tagged]:
    """Put this rank's values in the tree in place of the first rank's. Return the generators and the `PerRank`s.

    A rank that is new keeps its live ones of those, since a copy of another's generator would repeat its draws.
    `known` are those of a checkpoint that one process saved, which has no lists.
    """
    lists = layout.rank_records(records)
    in_tree = _nodes(records, lists[0]) if lists else list(known)
    is_new = rank >= max(len(lists), 1)
    owns = _nodes(records, lists[rank]) if 0 < rank < len(lists) else [None] * len(in_tree)
    found = [
        node for node in in_tree if isinstance(node, Tagged) and (_is_generator(node) or is_marked(node))
    ]
    for node, own in zip(in_tree, owns, strict=True) if rank else ():
        if isinstance(node, Tagged) and isinstance(own, Tagged):
            node.replace_with(own)
        elif isinstance(node, Tagged) and is_marked(node):  # With no value, so that the live one is reported.
            node.replace_with(node.with_fields(attributes={}))
        elif isinstance(node, Tagged) and is_new and _is_generator(node):
            node.replace_with(gap_in(node.record, "this rank is new"))
    return found


def follow_keys(live: Any, node: Node) -> bool:
    """A loader may key its state by its place among the data-parallel ranks, which another rank may have had.

    Then put that rank's state in the node. Return False if no rank has saved any under the live keys.
    """
    if not has_field(node, "state_dict") or not (saved := _numbered_keys(node)):
        return True
    own = live.state_dict()
    if not isinstance(own, Mapping) or not (wanted := set(filter(_has_number, own))) or wanted <= saved:
        return True
    paths, unchanged = layout.rank_records(node.record.records), Records(node.record.records.files)
    slots = [
        index
        for path in paths[:1]
        for index, each in enumerate(_nodes(node.record.records, path))
        if each is node
    ]
    for other in (_nodes(unchanged, path)[slot] for slot in slots for path in paths):
        if has_field(other, "state_dict") and wanted <= _numbered_keys(other):
            node.replace_with(other)
            return True
    return False


def _numbered_keys(node: Tagged) -> set[str]:
    return {key for key, _ in entries(node["state_dict"]) if _has_number(key)}


def _has_number(key: object) -> bool:
    return isinstance(key, str) and any(map(str.isdigit, key))


def marked_in(root: Node) -> list[Tagged]:
    return list(filter(is_marked, stored_in(root)))


def is_marked(node: Tagged) -> bool:
    return node.class_name == PER_RANK


def _nodes(records: Records, path: str) -> list[Node]:
    return [follow(item) for _, item in entries(records[path].root)]


def _is_generator(node: Tagged) -> bool:
    return node.class_name == "recordable.RngState" or isinstance(codec_named(node.tag), GeneratorCodec)
