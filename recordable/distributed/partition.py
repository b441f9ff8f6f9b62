"""The partition stage of a save: give each rank a plan for its share of one checkpoint."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from recordable.checkpoint.plan import WritePlan, copy_part
from recordable.distributed import per_rank
from recordable.distributed.collective import Collective
from recordable.distributed.partitioner import Inventory, Key, Shard, Whole, share_out
from recordable.engine.builder import Array, Fields, RecordBuilder
from recordable.engine.context import SaveContext
from recordable.engine.encoder import Seen, TreeEncoder
from recordable.engine.pack import lay_out, overlapping, pack
from recordable.format import layout
from recordable.format.arrays import Box, place, place_chunks
from recordable.format.manifest import Manifest, checksum
from recordable.logs import warn
from recordable.paths import show

Places: TypeAlias = list[tuple[str, int]]
"""For each array in a rank's share: its file, and its offset there."""

_SAMPLE = 2048
_SMALLEST_MOVED = 16 << 10


def partition(encoded: TreeEncoder, collective: Collective) -> WritePlan:
    """Return this rank's files. Only rank 0's plan has the records and the real manifest."""
    part = RankPlan(encoded, collective.rank)
    inventories = collective.gather(collective.on_all(part.take_inventory))
    keys = collective.scatter(part.share_out, inventories)
    places = collective.gather(collective.on_all(part.lay_out, keys))
    collective.on_rank0(part.describe, places)
    if part.differing:
        listed = ", ".join(part.differing[:5])
        warn(f"Only rank 0's {listed} is stored, although other ranks have other values.")
    return part.plan


class RankPlan:
    """The steps of `partition`, in order. `share_out` and `describe` are rank 0's."""

    def __init__(self, encoded: TreeEncoder, rank: int) -> None:
        self._encoder, self._rank = encoded, rank
        self.plan = WritePlan([], Manifest("", ""))
        self.differing: list[Key] = []

    def take_inventory(self) -> Inventory:
        encoder = self._encoder
        # Sorted by place, so that the ranks agree even if their mappings are in another order.
        mine = sorted(
            (seen for seen in encoder.seen.values() if per_rank.is_per_rank(seen.obj)), key=self._place
        )
        my_nodes = {id(node) for seen in mine for node in _objects_in(seen.node)}
        states = {
            self._place(seen): checksum([repr(_plain_part(seen.node["state_dict"])).encode()])
            for seen in encoder.seen.values()
            if seen.node is seen.builder.root and _is_stateful(seen.node) and id(seen.node) not in my_nodes
        }
        arrays = [array for array in encoder.arrays.values() if id(array.node) not in my_nodes]
        self._arrays = dict(zip(_keys(arrays), arrays, strict=True))
        self._encode_per_rank([seen.obj for seen in mine])

        views = {array for group in overlapping(arrays) for array in group}
        shards = {key: _shard(array) for key, array in self._arrays.items() if array.starts is not None}
        # One object is sent once, and most layers are alike.
        alike = {shard: shard for shard in shards.values()}
        wholes = {key: _whole(each, each in views) for key, each in self._arrays.items() if key not in shards}
        return Inventory(
            wholes=wholes,
            shards={key: alike[shard] for key, shard in shards.items()},
            per_rank=[*map(self._place, mine)],
            states=states,
        )

    def _place(self, seen: Seen) -> Key:
        return show(self._encoder.places.get(id(seen.obj), seen.builder.place))

    def _encode_per_rank(self, objects: list[object]) -> None:
        context = self._encoder.context
        encoder = (
            self._encoder if self._rank == 0 else TreeEncoder(SaveContext(context.options, context.scratch))
        )
        encoder.add_root(objects, folder=layout.rank_folder(self._rank))
        encoder.walk()
        if self._rank != 0:
            self.plan = pack(encoder)

    def share_out(self, inventories: list[Inventory]) -> list[list[Key]]:
        shards = inventories[0].shards
        shares = share_out(inventories, {key: self._arrays[key].node["shape"] for key in shards})
        self.differing, self._inventories = shares.differing, inventories
        # Rank 0's wholes go in the ordinary files.
        self._shares = [[key for key in shares.keys[0] if key in shards], *shares.keys[1:]]
        return self._shares

    def lay_out(self, keys: Sequence[Key]) -> Places:
        """Plan the files for this rank's share."""
        stand_ins: dict[RecordBuilder, RecordBuilder] = {}
        arrays = []
        for array in map(self._arrays.__getitem__, keys):
            home = array.home or array.builder
            if home not in stand_ins:
                stand_ins[home] = RecordBuilder(
                    home.folder, home.file, home.place, tensor_stem=f"rank-{self._rank:06d}"
                )
            node = {"dtype": array.node.get("dtype", "uint8")}
            moved = dataclasses.replace(array, node=node, builder=stand_ins[home], home=None)
            arrays.append(dataclasses.replace(moved, address=0, strides=None))
        self.plan = WritePlan([*self.plan.files, *lay_out(arrays)], self.plan.manifest)
        return [array.placed for array in arrays]

    def describe(self, everyone: list[Places]) -> None:
        """Tell the records where the other ranks put their shares, and pack the rest."""
        chunks: dict[Array, list[tuple[int, int, Box]]] = {
            self._arrays[key]: [] for key in self._inventories[0].shards
        }
        elsewhere = set(chunks)
        for keys, places, inventory in zip(self._shares, everyone, self._inventories, strict=True):
            for key, (path, offset) in zip(keys, places, strict=True):
                elsewhere.add(array := self._arrays[key])
                if shard := inventory.shards.get(key):
                    chunks[array].append(
                        (array.builder.tensor_file(path), offset, Box(shard.starts, shard.sizes))
                    )
                else:
                    place(array.node, array.builder.tensor_file(path), offset)
        for array, listed in chunks.items():
            place_chunks(array.node, listed)
        own = (each for each in self._encoder.arrays.values() if each not in elsewhere)
        plan = pack(self._encoder, lay_out(own))
        self.plan = WritePlan([*plan.files, *self.plan.files], plan.manifest)


def _keys(arrays: Iterable[Array]) -> Iterator[Key]:
    counts: Counter[str] = Counter()
    for array in arrays:
        name = array.name if array.starts is None else f"{array.name} (sharded)"
        key = "/".join([*map(str, (array.home or array.builder).place), name])
        counts[key] += 1
        yield key if counts[key] == 1 else f"{key} #{counts[key]}"


def _objects_in(node: Any) -> Iterator[Fields]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _objects_in(child)


def _is_stateful(node: Any) -> bool:
    return isinstance(node, dict) and "$" in node and "state_dict" in node


def _plain_part(node: Any) -> object:
    """The numbers and strings in a node's dicts and sequences. Tagged nodes may name a rank's device."""
    if isinstance(node, list):
        return [_plain_part(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" in node:
        return _plain_part(node.get("items", node.get("pairs")))
    return [(key, _plain_part(node[key])) for key in sorted(node)]


def _shard(array: Array) -> Shard | None:
    size = array.data.nbytes
    return Shard(size, tuple(array.starts or ()), tuple(array.shape)) if size else None


def _whole(array: Array, is_view: bool) -> Whole:
    """Sampling both ends tells apart arrays that were never meant to be equal, at almost no cost."""
    size = array.data.nbytes
    ends = [memoryview(bytearray(min(size, _SAMPLE))) for _ in range(2 if size else 0)]
    for end, start in zip(ends, (0, max(0, size - _SAMPLE)), strict=False):
        copy_part(array.data, start, end)
    is_parameter = array.is_frozen is not None
    is_dense = not is_view and array.strides is None
    return Whole(
        nbytes=size,
        sample=checksum([repr((array.node.get("dtype"), array.shape)).encode(), *ends]),
        is_parameter=is_parameter,
        is_movable=size >= _SMALLEST_MOVED and is_dense and (is_parameter or not array.home),
        may_differ=array.home is not None and not is_parameter,
    )
