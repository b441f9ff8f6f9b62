"""Make records of the united nodes: store each once, link to it elsewhere, and say where each rank's files go."""

from __future__ import annotations

import posixpath
from collections import deque
from collections.abc import Sequence
from typing import Any

from recordable.distributed.inventory import Piece
from recordable.distributed.union.graph import Graph, is_compound, tag_of
from recordable.distributed.union.share import Move, Share
from recordable.engine.builder import Attached, FolderNames, RecordBuilder, places_in


class Relinker:
    def __init__(self, graph: Graph, folders: FolderNames, shares: Sequence[Share]) -> None:
        """`folders` are rank 0's, whose records stay where they are."""
        self._graph, self._folders, self._shares = graph, folders, shares
        self.builders: list[RecordBuilder] = []
        self.homes: dict[int, RecordBuilder] = {}
        """The record of each node that is in the union, by the node's id."""
        self._stored: list[tuple[Any, RecordBuilder]] = []
        self._mentions: deque[tuple[Any, Any, RecordBuilder]] = deque()

    def add_root(self, root: Any, piece: Piece) -> None:
        """Make a record of a root, in the place of rank 0's `piece`."""
        if is_compound(root):
            piece = self._graph.records[id(root := self._graph.find(root))]
        self._record(piece, piece.builder.folder)
        self._run()

    def add_list(self, file: str, items: list[Any]) -> None:
        """Add a record of a new list. Those of its nodes that are in the union by now are mentioned."""
        self.builders.append(builder := RecordBuilder(posixpath.dirname(file), file, (), list(items)))
        self._stored.append((builder.root, builder))
        self._run()

    def _run(self) -> None:
        """A node whose own place has gone to another rank's is stored where it is first mentioned."""
        graph = self._graph
        while self._stored or self._mentions:
            if not self._stored:
                self._link(*self._mentions.popleft())
                continue
            holder, builder = self._stored.pop()
            for key in reversed(places_in(holder)):
                if not is_compound(node := holder[key]):
                    continue
                if tag_of(node) != "ref" and graph.follow(node) is graph.find(node):
                    self._link(holder, key, builder)
                else:
                    self._mentions.append((holder, key, builder))

    def _link(self, holder: Any, key: Any, builder: RecordBuilder) -> None:
        graph = self._graph
        node = graph.find(holder[key])
        if id(node) in self.homes:
            holder[key] = builder.reference(self.homes[id(node)], node)
        elif piece := graph.records.get(id(node)):
            inner = self._record(piece, self._folder_for(piece, builder))
            holder[key] = {"$": "record", "record": builder.relative(inner.file)}
        else:
            holder[key], self.homes[id(node)] = node, builder
            self._stored.append((node, builder))
            if tag_of(node):
                self._take_in(node, builder)

    def _folder_for(self, piece: Piece, outer: RecordBuilder) -> str:
        if piece.ranks[0] == 0:
            return piece.builder.folder
        keys = piece.builder.place[len(outer.place) :]
        return posixpath.join(
            self._folders.below(outer.folder, keys), posixpath.basename(piece.builder.folder)
        )

    def _record(self, piece: Piece, folder: str) -> RecordBuilder:
        own = piece.builder
        self.builders.append(builder := own.moved_to(folder))
        builder.empty_folders += [folder + each.removeprefix(own.folder) for each in own.empty_folders]
        moves = (Move(path, folder + path.removeprefix(own.folder)) for path in piece.files)
        self._shares[piece.ranks[0]].files += moves
        if is_compound(own.root):
            self.homes[id(own.root)] = builder
            self._stored.append((own.root, builder))
        return builder

    def _take_in(self, node: dict[str, Any], builder: RecordBuilder) -> None:
        """A tagged node that comes from another record brings its tag's version and its files."""
        if (piece := self._graph.piece_of(node)).builder.root is builder.root:
            return
        if node["$"] in piece.builder.codecs:
            builder.codecs[node["$"]] = piece.builder.codecs[node["$"]]
        builder.script = builder.script or piece.builder.script
        if piece.files:
            facts = node.keys() - places_in(node)
            node.update({name: self._with_files_moved(node[name], piece, builder) for name in facts})

    def _with_files_moved(self, fact: Any, piece: Piece, builder: RecordBuilder) -> Any:
        if isinstance(fact, list):
            return [self._with_files_moved(each, piece, builder) for each in fact]
        if not isinstance(fact, Attached):
            return fact
        path = self._folders.fresh(builder.folder, f"rank-{piece.ranks[0]:06d}-{fact}")
        self._shares[piece.ranks[0]].files.append(Move(piece.builder.path_of(fact), path))
        return posixpath.basename(path)
