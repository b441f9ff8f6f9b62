"""The checkpoint of all ranks: its records, and what each rank writes of it."""

from __future__ import annotations

from recordable.distributed.union.arrays import UnionArrays
from recordable.distributed.union.graph import Graph
from recordable.distributed.union.relink import Relinker
from recordable.distributed.union.share import Share
from recordable.distributed.union.unite import Uniter
from recordable.engine.builder import FolderNames
from recordable.format import layout


class Union:
    def __init__(self, graph: Graph, folders: FolderNames) -> None:
        """`folders` are those that rank 0's records have taken."""
        self._graph = graph
        self.shares = [Share() for _ in graph.inventories]
        uniter, self._links = Uniter(graph), Relinker(graph, folders, self.shares)
        self.builders = self._links.builders
        """The root comes first."""
        self._unite(uniter)
        self._list_per_rank()
        self.arrays = UnionArrays(graph, self._links.homes, self.shares)
        self.differing = uniter.differing | self.arrays.differing
        """What is stored as one rank has it although others have it otherwise, with that rank."""
        self.notes = [piece.notes for piece in graph.distinct if piece.notes]

    def records(self) -> list[str]:
        """Return the paths of the records, those that a user's `save` has written included."""
        attached = (move.path for share in self.shares for move in share.files)
        return [*(builder.file for builder in self.builders), *filter(layout.is_record, attached)]

    def _unite(self, uniter: Uniter) -> None:
        graph, roots = self._graph, []
        for files in zip(*(inventory.roots for inventory in graph.inventories), strict=True):
            pieces = list(dict.fromkeys(own[file] for own, file in zip(graph.pieces, files, strict=True)))
            roots.append((uniter.unite([piece.builder.root for piece in pieces]), pieces[0]))
        holders = list(uniter.holders.entries())
        for root, piece in roots:
            self._links.add_root(root, piece)
        if holders := [each for each in holders if id(graph.find(each["in"])) in self._links.homes]:
            self._links.add_list(layout.HOLDERS, holders)

    def _list_per_rank(self) -> None:
        graph = self._graph
        slots = [node for piece in graph.distinct for node in piece.per_rank if id(node) in self._links.homes]
        positions = {id(node): position for position, node in enumerate(slots)}
        self._links.add_list(layout.rank_record(0), slots)
        for share in self.shares:
            share.per_rank = [None] * len(slots)
        for piece in graph.distinct:
            for index, node in enumerate(piece.per_rank):
                if (position := positions.get(id(graph.find(node)))) is not None:
                    for rank in piece.ranks if node is piece.builder.root else graph.knowers(piece):
                        self.shares[rank].per_rank[position] = piece.builder.file, index
