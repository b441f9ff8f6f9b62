"""The arrays of the union. Each rank's copy is written, equal to one that is, or reported."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from recordable.distributed.inventory import ArrayNode
from recordable.distributed.partitioner import Copy, check_is_covered, choose_writers, compare
from recordable.distributed.union.graph import Graph
from recordable.distributed.union.share import Assignment, Share
from recordable.engine.builder import Fields, RecordBuilder
from recordable.format.arrays import Box, Placement, place_chunks
from recordable.format.tags import SHARED_SHARDS, declaration


class UnionArrays:
    def __init__(self, graph: Graph, homes: Mapping[int, RecordBuilder], shares: Sequence[Share]) -> None:
        """Add the arrays to the ranks' `shares`. `homes` has the record of each node that is in the union."""
        self._graph, self._homes, self._shares = graph, homes, shares
        self.ordinary: dict[int, tuple[RecordBuilder, RecordBuilder]] = {}
        """Rank 0's arrays for ordinary files, by their node's id: the records of the node and of the bytes."""
        self.differing: dict[str, int] = {}
        """The names of those that some ranks have other values of, each with the rank whose value is stored."""
        self._assigned: list[list[tuple[Fields, Box | None]]] = [[] for _ in shares]
        self._sharded: dict[int, tuple[Fields, list[tuple[int, int]]]] = {}
        """Each tensor whose shards are written, with the ranks' samples."""
        self._aliases: list[tuple[Fields, Fields]] = []
        """Each tensor over the shards of another, with that one."""

        arrays = [array for piece in graph.distinct for array in piece.arrays]
        stored = [array for array in arrays if id(array.node) in homes]
        parts = [(array, part) for array in stored for part in self._parts_to_write(array)]
        compared = {id(node) for array in stored for node in graph.members(array.node)}
        for array in (each for each in arrays if id(each.node) not in compared):
            self._note_unstored(array, [c for c in graph.copies(array.node) if not c.holding.may_differ], 0)
        writers = choose_writers([part for _, part in parts], len(shares))
        for (array, _), writer in zip(parts, writers, strict=True):
            self._assign(array, writer)

    def _parts_to_write(self, array: ArrayNode) -> list[list[Copy]]:
        graph = self._graph
        own, *others = map(graph.copies, graph.members(array.node))
        copies = own[:1] + sorted(
            (copy for each in (own[1:], *others) for copy in each), key=lambda c: c.rank
        )
        parts, differing = compare(copies)
        self._note_unstored(array, differing, copies[0].rank)
        if copies[0].holding.box:
            check_is_covered(array.name, array.node["shape"], parts)
            samples = [(copy.rank, copy.sample) for copy in copies]
            lead, its_samples = self._sharded.get(id(self._lead(array)), (None, None))
            if lead and its_samples == samples:
                self._aliases.append((array.node, lead))
                return []
            self._sharded[id(array.node)] = array.node, samples
        return [] if array.is_lent else parts

    def _note_unstored(self, array: ArrayNode, copies: Iterable[Copy], stored_rank: int) -> None:
        for copy in copies:
            self._shares[copy.rank].unstored.append(copy.key)
            self.differing.setdefault(array.name, stored_rank)

    def _lead(self, array: ArrayNode) -> Any:
        """Return the node of the first tensor that is over its memory, if that is the same one on all ranks."""
        leads = [self._graph.find(self._graph.lead(node)) for node in self._graph.members(array.node)]
        return leads[0] if all(each is leads[0] for each in leads) else None

    def _assign(self, array: ArrayNode, writer: Copy) -> None:
        graph, builder = self._graph, self._homes[id(array.node)]
        root = graph.pieces[graph.piece_of(array.node).ranks[0]][array.home].builder.root
        home = self._homes.get(id(graph.find(root)), builder)
        if writer.rank == 0 and not writer.holding.box and graph.array_at(0, writer.key) is array.node:
            self.ordinary[id(array.node)] = builder, home
        else:
            self._shares[writer.rank].arrays.append(Assignment(writer.key, home.folder))
            self._assigned[writer.rank].append((array.node, writer.holding.box))

    def place(self, everyone: Sequence[Sequence[Placement]]) -> None:
        """Tell the nodes where the ranks have put their shares."""
        chunks: dict[int, list[tuple[Placement, Box]]] = {key: [] for key in self._sharded}
        for assigned, placements in zip(self._assigned, everyone, strict=True):
            for (node, box), placement in zip(assigned, placements, strict=True):
                if box:
                    chunks[id(node)].append((placement, box))
                else:
                    placement.put_in(node, self._homes[id(node)].tensor_file(placement.path))
        shared = {id(node) for pair in self._aliases for node in pair}
        for node, lead in (*((node, node) for node, _ in self._sharded.values()), *self._aliases):
            builder = self._homes[id(node)]
            listed = ((builder.tensor_file(each.path), each.offset, box) for each, box in chunks[id(lead)])
            place_chunks(node, listed, are_shared=id(node) in shared)
            if id(node) in shared:
                node["$"], builder.codecs[SHARED_SHARDS] = SHARED_SHARDS, declaration(SHARED_SHARDS).version
