"""The nodes of all pieces as one graph, in which a node can be merged into another."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recordable.distributed.inventory import ArrayNode, Inventory, Key, Piece
from recordable.distributed.partitioner import Copy
from recordable.engine.builder import nodes_in
from recordable.format.tags import Kind, declaration

HOLE: Any = object()
"""In a list that has been stretched to the union's length, an item that this rank lacks."""


class _Indexed(NamedTuple):
    piece: Piece
    position: int


def tag_of(node: Any) -> str | None:
    return node.get("$") if isinstance(node, dict) else None


def kind_of(node: Any) -> Kind | None:
    return None if (tag := tag_of(node)) is None else declaration(tag).kind


def is_compound(node: Any) -> bool:
    return isinstance(node, dict | list)


def is_dict(node: Any) -> bool:
    return isinstance(node, dict) and node.get("$", "dict") == "dict"


def pairs_of(node: Any) -> list[tuple[Any, Any]]:
    """The key nodes and value nodes of a dict."""
    return [(key, value) for key, value in (node["pairs"] if "$" in node else node.items())]


def set_pairs(node: Any, pairs: Iterable[tuple[Any, Any]], *, is_tagged: bool) -> None:
    content = {"$": "dict", "pairs": list(map(list, pairs))} if is_tagged else dict(pairs)
    node.clear()
    node.update(content)


class Graph:
    def __init__(self, inventories: Sequence[Inventory], pieces: Sequence[Mapping[str, Piece]]) -> None:
        """`pieces` has each rank's by their files. Ranks that agree on one share the object."""
        self.inventories, self.pieces = inventories, pieces
        self.distinct = list(dict.fromkeys(piece for own in pieces for piece in own.values()))
        self.records = {id(piece.builder.root): piece for piece in self.distinct}
        """By the id of their root node."""
        self.per_rank = {id(node) for piece in self.distinct for node in piece.per_rank}
        self.shared_out = {id(node) for piece in self.distinct for node in piece.shared_out}
        self._arrays = {
            id(array.node): _Indexed(piece, index)
            for piece in self.distinct
            for index, array in enumerate(piece.arrays)
        }
        self._piece_of: dict[int, Piece] = {}
        self._targets: dict[int, Any] = {}
        self._merged_into: dict[int, Any] = {}
        self._members: dict[int, dict[int, Any]] = {}
        self.nodes: list[Any] = []
        """All compound ones. They are held, so that no id is used twice."""
        for piece in self.distinct:
            self.adopt(piece.builder.root, piece)
        self._modules = [node for node in self.nodes if kind_of(node) is Kind.MODULE and "state_dict" in node]

    def adopt(self, root: Any, piece: Piece) -> Any:
        """Note which piece some nodes are of, and where their links lead."""
        neighbours, builder = self.pieces[piece.ranks[0]], piece.builder
        for node in nodes_in(root):
            self.nodes.append(node)
            self._piece_of[id(node)] = piece
            if tag_of(node) in ("ref", "record"):
                owner = neighbours[builder.resolve(node["record"])].builder if "record" in node else builder
                self._targets[id(node)] = owner.mentioned(node["id"]) if "id" in node else owner.root
        return root

    def order_of_weights(self) -> dict[int, int]:
        """Return the position of each node that a module has a name for, by its id."""
        modules = (each for each in self._modules if self.find(each) is each)
        weights = (self.find(node) for each in modules for _, node in self.entries(each["state_dict"]))
        return {key: position for position, key in enumerate(dict.fromkeys(map(id, weights)))}

    def knowers(self, piece: Piece) -> Sequence[int]:
        """Return the ranks whose content it has. One rank's per-rank record is sent for all."""
        return piece.ranks[:1] if piece.is_private else piece.ranks

    def piece_of(self, node: Any) -> Piece:
        return self._piece_of[id(node)]

    def follow(self, node: Any) -> Any:
        """Return the node that a link stands for, on the rank that it is of."""
        while id(node) in self._targets:
            node = self._targets[id(node)]
        return node

    def find(self, node: Any) -> Any:
        """Return the node that stands for it in the union."""
        node = self.follow(node)
        while id(node) in self._merged_into:
            node = self._merged_into[id(node)]
        return node

    def merge(self, node: Any, base: Any, *, gives_way: bool) -> None:
        """Note that a node is in the place of `base`. If it `gives_way`, so is every mention of it."""
        members = self._members.setdefault(id(base), {id(base): base})
        members.update((id(each), each) for each in self.members(node))
        if gives_way and id(node) not in self._merged_into:
            self._merged_into[id(node)] = base

    def members(self, node: Any) -> list[Any]:
        """Return it, and all nodes that were found in its place."""
        return list(self._members[id(node)].values()) if id(node) in self._members else [node]

    def ranks_of(self, node: Any) -> frozenset[int]:
        return frozenset().union(*(self.piece_of(each).ranks for each in self.members(node)))

    def entries(self, node: Any) -> list[tuple[Any, Any]]:
        """Return the keys or positions of a container's items with their nodes; nothing for any other node."""
        node = self.follow(node)
        if isinstance(node, list):
            return list(enumerate(node))
        if is_dict(node):
            return pairs_of(node)
        return self.entries(node["items"]) if kind_of(node) is Kind.CONTAINER else []

    def below(self, root: Any) -> Iterator[Any]:
        """Yield the compound nodes that can be reached from one, itself included."""
        seen, waiting = set(), [root]
        while waiting:
            for node in nodes_in(waiting.pop()):
                if id(node) not in self._targets:
                    yield node
                elif id(target := self.follow(node)) not in seen:
                    seen.add(id(target))
                    waiting.append(target)

    # Arrays.

    def array(self, node: Any) -> ArrayNode | None:
        found = self._arrays.get(id(node))
        return found and found.piece.arrays[found.position]

    def aliases(self, node: Any) -> list[Any]:
        """Return the nodes of the tensors that are over just the same memory on its rank, itself included."""
        return self._aliases.get(id(self.lead(node)), [])

    @functools.cached_property
    def _aliases(self) -> dict[int, list[Any]]:
        groups: dict[int, list[Any]] = {}
        for array in (each for piece in self.distinct for each in piece.arrays if each.same_as):
            groups.setdefault(id(lead := self.lead(array.node)), [lead]).append(array.node)
        return groups

    def lead(self, node: Any) -> Any:
        """Return the first of its `aliases`, or itself."""
        key = (array := self.array(node)) and array.same_as
        return (key and self.array_at(self.piece_of(node).ranks[0], key)) or node

    def array_at(self, rank: int, key: Key) -> Any:
        """Return the node of one of a rank's arrays, or None if it is in a record that the rank has not sent."""
        piece = self.pieces[rank][key[0]]
        return piece.arrays[key[1]].node if rank in self.knowers(piece) else None

    def copies(self, node: Any) -> list[Copy]:
        """Return what each rank holds of one piece's array."""
        piece, position = self._arrays[id(node)]
        key = (file := piece.builder.file), position
        held = ((rank, self.inventories[rank]) for rank in self.knowers(piece))
        return [
            Copy(rank, key, own.holdings[file][position], own.samples[file][position]) for rank, own in held
        ]
