"""What each rank has its own of: random generators, and positions in the data.

The ordinary tree holds rank 0's, so the checkpoint opens like any other. A list under `ranks/` holds
each rank's, in one order; rank 0's list refers into the tree, and so says where each of them belongs.
"""

from __future__ import annotations

from collections.abc import Iterable

from recordable.codecs.python.generators import GeneratorCodec
from recordable.codecs.python.stateful import StateOnlyCodec
from recordable.engine.codec import has_state_dict
from recordable.engine.registry import codec_for, codec_named
from recordable.format import layout
from recordable.format.records import Node, Records, Tagged, entries, follow

_READERS = ("DataLoader", "DataLoaderShard", "IterableDataset", "Sampler")


def is_per_rank(obj: object) -> bool:
    has_position = has_state_dict(obj) and any(base.__name__ in _READERS for base in type(obj).__mro__)
    return has_position or isinstance(codec_for(type(obj)), GeneratorCodec | StateOnlyCodec)


def select_rank(records: Records, rank: int, known_generators: Iterable[Node]) -> list[Tagged]:
    """Put this rank's values in the tree in place of rank 0's, and return the nodes that are generators.

    A rank that is new keeps its live generators, since a copy of another's would repeat that one's draws.
    """
    lists = layout.rank_records(records)
    in_tree = _nodes(records, lists[0]) if lists else []
    generators = [
        node for node in (*in_tree, *known_generators) if isinstance(node, Tagged) and _is_generator(node)
    ]
    if 0 < rank < len(lists):
        for node, own in zip(in_tree, _nodes(records, lists[rank]), strict=True):
            node.replace_with(own)
    elif rank > 0:
        for node in generators:
            node.replace_with(Tagged("gap", {"path": [], "reason": "this rank is new"}, node.record))
    return generators


def _nodes(records: Records, path: str) -> list[Tagged]:
    return [node for _, item in entries(records[path].root) if isinstance(node := follow(item), Tagged)]


def _is_generator(node: Tagged) -> bool:
    return node.class_name == "recordable.RngState" or isinstance(codec_named(node.tag), GeneratorCodec)
