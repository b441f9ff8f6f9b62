"""The partition stage of a save: make one checkpoint of the ranks' trees, and give each rank its share to write."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from recordable.checkpoint.plan import File, WritePlan
from recordable.distributed.collective import Collective
from recordable.distributed.inventory import Inventory, Key, OwnTree, Piece
from recordable.distributed.notes import pool_notes
from recordable.distributed.union.graph import Graph
from recordable.distributed.union.share import Assignment, Share
from recordable.distributed.union.whole import Union
from recordable.engine.builder import Array, RecordBuilder
from recordable.engine.context import SaveContext
from recordable.engine.encoder import TreeEncoder
from recordable.engine.pack import lay_out, pack
from recordable.errors import MismatchError
from recordable.format import layout
from recordable.format.arrays import Placement
from recordable.format.manifest import Manifest
from recordable.logs import listed, warn


def partition(encoded: TreeEncoder, collective: Collective) -> tuple[WritePlan, list[str]]:
    """Return this rank's files, and the paths of all records. Only rank 0 has those, and the real manifest."""
    part = RankPlan(encoded, collective.rank)
    device = collective.on_rank0(part.sole_device)
    inventories = collective.gather(collective.on_all(part.take_inventory, device))
    wanted = collective.scatter(part.ask_for_pieces, inventories)
    pieces = collective.gather(part.tree.portable(wanted))
    share = collective.scatter(part.share_out, pieces)
    placements = collective.gather(collective.on_all(part.lay_out, share))
    collective.on_rank0(part.describe, placements)
    if part.differing:
        names = [f"rank {rank}'s {name}" for name, rank in part.differing.items()]
        warn(
            f"Only {listed(names)} is stored, although other ranks have other values. "
            "To store each rank's own, wrap it in `recordable.PerRank`."
        )
    return part.plan, part.records


class RankPlan:
    """The steps of `partition`, in order. `ask_for_pieces`, `share_out` and `describe` are rank 0's."""

    def __init__(self, encoded: TreeEncoder, rank: int) -> None:
        self._encoder, self._rank = encoded, rank
        self.plan = WritePlan([], Manifest("", ""))
        self.records: list[str] = []
        self.differing: dict[str, int] = {}

    def sole_device(self) -> str | None:
        """The one device besides the CPU that this rank's tensors are on."""
        devices = {array.node.get("device") for array in self._encoder.arrays.values()} - {None}
        return devices.pop() if len(devices) == 1 else None

    def take_inventory(self, device: str | None) -> Inventory:
        """Each rank's device is stored as rank 0's `device`, so that `load` puts a whole model on one."""
        if device and self.sole_device():
            for array in self._encoder.arrays.values():
                if "device" in array.node:
                    array.node["device"] = device
        self.tree = OwnTree(self._encoder)
        return self.tree.inventory()

    def ask_for_pieces(self, inventories: list[Inventory]) -> list[list[str]]:
        self._inventories = inventories
        first: dict[bytes, int] = {}
        return [
            [file for file, digest in each.digests.items() if first.setdefault(digest, rank) == rank and rank]
            for rank, each in enumerate(inventories)
        ]

    def share_out(self, sent: list[list[Piece]]) -> list[Share]:
        by_digest: dict[bytes, Piece] = {}
        pieces = []
        for rank, (inventory, own) in enumerate(zip(self._inventories, sent, strict=True)):
            for piece in own if rank else self.tree.pieces.values():
                by_digest[inventory.digests[piece.builder.file]] = piece
            pieces.append({file: by_digest[digest] for file, digest in inventory.digests.items()})
            for piece in pieces[-1].values():
                piece.ranks.append(rank)
        self._union = Union(Graph(self._inventories, pieces), self._encoder.folders)
        self.differing = self._union.differing
        return self._union.shares

    def lay_out(self, share: Share) -> list[Placement]:
        """Plan the files for this rank's share."""
        self._refuse_to_lose_weights(share.unstored)
        attached = {file.path: file for builder in self._encoder.builders for file in builder.files}
        files = [dataclasses.replace(attached[move.source], path=move.path) for move in share.files]
        builders: dict[str, RecordBuilder] = {}
        arrays = [self._moved(each, builders) for each in share.arrays]
        files += [*lay_out(arrays), *self._own_files(share.per_rank)]
        self.plan = WritePlan(files, self.plan.manifest)
        paths = {builder: list(builder.tensor_files) for builder in builders.values()}
        return [Placement.of(array.node, paths[array.builder]) for array in arrays]

    def _array(self, key: Key) -> Array:
        return self.tree.arrays[key[0]][key[1]]

    def _refuse_to_lose_weights(self, unstored: Sequence[Key]) -> None:
        objects: dict[int, Any] = (
            {id(seen.node): seen.obj for seen in self._encoder.seen.values()} if unstored else {}
        )
        tensors = {key: objects.get(id(self._array(key).node)) for key in unstored}
        if tensors := {key: each for key, each in tensors.items() if hasattr(each, "requires_grad")}:
            from recordable.codecs.torch.weights import first_weight

            if key := first_weight(tensors):
                name = self.tree.pieces[key[0]].arrays[key[1]].name
                raise MismatchError(
                    f"The parameter {name} differs between ranks, and only one copy would be stored.",
                    path=name,
                    remedy="Give the layers of stages and experts the names that they have in the whole model. "
                    "If it is one weight, initialize it alike. Otherwise wrap it and its optimizer in "
                    "`recordable.PerRank`.",
                )

    def _moved(self, assignment: Assignment, builders: dict[str, RecordBuilder]) -> Array:
        """Return the array as one of a stand-in record, whose files have this rank's number."""
        array, folder = self._array(assignment.key), assignment.folder
        if folder not in builders:
            place, stem = (array.home or array.builder).place, f"rank-{self._rank:06d}"
            builders[folder] = RecordBuilder(folder, "", place, tensor_stem=stem)
        node = {"dtype": array.node.get("dtype", "uint8")}
        return dataclasses.replace(array, node=node, builder=builders[folder], home=None)

    def _own_files(self, keys: Sequence[Key | None]) -> Sequence[File]:
        """Rank 0's list is a record of the union."""
        if self._rank == 0:
            return []
        context = self._encoder.context
        encoder = TreeEncoder(
            SaveContext(context.options, context.scratch, rank=self._rank, ties=context.ties)
        )
        objects = [key and self.tree.per_rank[key[0]][key[1]] for key in keys]
        encoder.add_root(objects, folder=layout.rank_folder(self._rank))
        encoder.walk()
        return pack(encoder).files

    def describe(self, everyone: list[list[Placement]]) -> None:
        """Tell the records where the other ranks put their shares, and pack the rest."""
        encoder, union = self._encoder, self._union
        union.arrays.place(everyone)
        ordinary = [array for key, array in encoder.arrays.items() if key in union.arrays.ordinary]
        for array in ordinary:
            array.builder, home = union.arrays.ordinary[id(array.node)]
            array.home = array.home and home
        encoder.builders = union.builders
        pool_notes(encoder, union.notes)
        encoder.manifest = dataclasses.replace(encoder.manifest, root=union.builders[0].file)
        plan = pack(encoder, lay_out(ordinary))
        self.records = union.records()
        self.plan = WritePlan([*plan.files, *self.plan.files], plan.manifest)
