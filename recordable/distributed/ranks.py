"""What each rank has its own of: random generators, and positions in the data.

The ordinary tree holds rank 0's, so the checkpoint opens like any other. A list under `ranks/` holds
each rank's, in one order; rank 0's list refers into the tree, and so says where each of them belongs.
"""

from __future__ import annotations

from collections.abc import Iterable

from recordable.checkpoint import layout
from recordable.checkpoint.records import Records, Tagged
from recordable.codecs.python.generators import GeneratorCodec
from recordable.codecs.python.stateful import StateOnlyCodec
from recordable.engine.codec import codec_for, codec_named, has_state_dict
from recordable.engine.encoder import become

_READERS = ("DataLoader", "IterableDataset", "Sampler")


def is_per_rank(obj: object) -> bool:
    has_position = has_state_dict(obj) and any(base.__name__ in _READERS for base in type(obj).__mro__)
    return has_position or isinstance(codec_for(type(obj)), GeneratorCodec | StateOnlyCodec)


def take_own(records: Records, rank: int, known_generators: Iterable[Tagged]) -> list[Tagged]:
    """Put this rank's values in the tree in place of rank 0's, and return the nodes that are generators.

    A rank that is new keeps its live generators, since a copy of another's would repeat that one's draws.
    """
    lists = layout.process_records(records.files.listing)
    in_tree = _nodes(records, lists[0]) if lists else []
    generators = [*filter(_is_generator, in_tree), *known_generators]
    if 0 < rank < len(lists):
        for node, own in zip(in_tree, _nodes(records, lists[rank]), strict=True):
            become(node, dict(own))
    elif rank > 0:
        for node in generators:
            become(node, {"$": "gap", "$in": node["$in"], "path": [], "reason": "this rank is new"})
    return generators


def _nodes(records: Records, path: str) -> list[Tagged]:
    return [records.follow(node) for _, node in records.children(records[path].root)]


def _is_generator(node: Tagged) -> bool:
    return node.get("class") == "recordable.RngState" or isinstance(codec_named(node["$"]), GeneratorCodec)
