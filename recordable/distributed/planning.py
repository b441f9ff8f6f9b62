"""Turn what every rank has encoded into one plan for each, which together make one checkpoint."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from recordable.checkpoint import layout
from recordable.checkpoint.manifest import Manifest, checksum
from recordable.checkpoint.plan import File, Plan, copy_part
from recordable.checkpoint.records import Node, tag_of, walk
from recordable.codecs.torch import sharded
from recordable.distributed import ranks
from recordable.distributed.sharing import Box, Inventory, Key, Whole, share_out
from recordable.distributed.team import Team
from recordable.engine import joining
from recordable.engine.drafts import Draft
from recordable.engine.encoder import Encoder, Job, Seen
from recordable.engine.packing import Array, lay_out, overlapping
from recordable.feedback import warn
from recordable.paths import show

Finish: TypeAlias = Callable[[list[File]], Plan]
"""Completes an encoder's plan, given its tensor files."""

Places: TypeAlias = list[tuple[str, int]]
"""For each array in a rank's share: its file, and its offset there."""

_SAMPLE = 2048
_SMALLEST_MOVED = 16 << 10


def plan_together(start: Callable[[Encoder], Finish], job: Job, team: Team) -> Plan:
    """This rank's files. Only rank 0's plan has the records and the real manifest."""
    part = RankPlan(job, team.rank)
    keys = team.exchange(lambda: part.encode(start), part.share_out)
    team.exchange(lambda: part.lay_out(keys), part.describe)
    if part.differing:
        warn(
            f"Only rank 0's {', '.join(part.differing[:5])} is stored, although other ranks have other values."
        )
    return part.plan


class RankPlan:
    """The steps of `plan_together`, in order. `share_out` and `describe` are rank 0's."""

    def __init__(self, job: Job, rank: int) -> None:
        self._encoder, self._rank = Encoder(job), rank
        self.plan = Plan([], Manifest("", ""))
        self.differing: list[Key] = []

    def encode(self, start: Callable[[Encoder], Finish]) -> Inventory:
        encoder, found = self._encoder, list[sharded.Shard]()
        with joining.holding(sharded.shards, found):
            self._finish = start(encoder)
            encoder.walk()
        # Sorted by place, so that the ranks agree even if their mappings are in another order.
        own = sorted((seen for seen in encoder.seen.values() if ranks.is_per_rank(seen.obj)), key=self._place)
        own_nodes = {id(node) for seen in own for node in walk(seen.node)}
        states = {
            self._place(seen): checksum([repr(_plain_part(seen.node["state_dict"])).encode()])
            for seen in encoder.seen.values()
            if seen.node is seen.draft.root and _is_stateful(seen.node) and id(seen.node) not in own_nodes
        }
        arrays = [array for array in encoder.arrays.values() if id(array.node) not in own_nodes]
        self._wholes = dict(
            zip(_keys((each.home or each.draft, each.name) for each in arrays), arrays, strict=True)
        )
        self._shards = dict(
            zip(_keys((each.draft, f"{each.name} (sharded)") for each in found), found, strict=True)
        )
        self._encode_own([seen.obj for seen in own])

        views = {array for group in overlapping(arrays) for array in group}
        boxes = {key: _box(shard) for key, shard in self._shards.items()}
        alike = {box: box for box in boxes.values()}  # One object is sent once, and most layers are alike.
        return Inventory(
            wholes={key: _whole(array, array in views) for key, array in self._wholes.items()},
            boxes={key: alike[box] for key, box in boxes.items()},
            own=[*map(self._place, own)],
            states=states,
        )

    def _place(self, seen: Seen) -> Key:
        return show(self._encoder.places.get(id(seen.obj), seen.draft.place))

    def _encode_own(self, objects: list[object]) -> None:
        encoder = self._encoder if self._rank == 0 else Encoder(Job(self._encoder.job.scratch))
        root = encoder.add_root(objects, folder=layout.process_folder(self._rank))
        if self._rank == 0:
            encoder.walk()
        else:
            self.plan = encoder.finish(root, "")

    def share_out(self, inventories: list[Inventory]) -> list[list[Key]]:
        shares = share_out(inventories, {key: shard.node["shape"] for key, shard in self._shards.items()})
        self.differing, self._inventories = shares.differing, inventories
        # Rank 0's wholes go in the ordinary files.
        self._shares = [[key for key in shares.keys[0] if key in self._shards], *shares.keys[1:]]
        return self._shares

    def lay_out(self, keys: Sequence[Key]) -> Places:
        """Plan the files for this rank's share."""
        stand_ins: dict[Draft, Draft] = {}
        arrays = []
        for key in keys:
            array = (key in self._shards and self._shards[key].array) or self._wholes[key]
            home = array.home or array.draft
            if home not in stand_ins:
                stand_ins[home] = Draft(
                    home.folder, home.file, home.place, tensor_stem=f"rank-{self._rank:06d}"
                )
            arrays.append(
                dataclasses.replace(array, node={}, draft=stand_ins[home], home=None, address=0, strides=None)
            )
        self.plan = Plan([*self.plan.files, *lay_out(arrays)], self.plan.manifest)
        paths = {draft: list(draft.tensor_files) for draft in stand_ins.values()}
        return [(paths[array.draft][array.node["at"][0]], array.node["at"][1]) for array in arrays]

    def describe(self, everyone: list[Places]) -> list[None]:
        elsewhere = set()
        for shard in self._shards.values():
            shard.node["chunks"] = []
        for keys, places, inventory in zip(self._shares, everyone, self._inventories, strict=True):
            for key, (path, offset) in zip(keys, places, strict=True):
                if box := inventory.boxes.get(key):
                    shard = self._shards[key]
                    shard.node["chunks"].append(
                        (shard.draft.tensor_file(path), offset, box.offsets, box.sizes)
                    )
                else:
                    elsewhere.add(array := self._wholes[key])
                    array.node["at"] = [array.draft.tensor_file(path), offset]
        plan = self._finish(lay_out(each for each in self._encoder.arrays.values() if each not in elsewhere))
        self.plan = Plan([*plan.files, *self.plan.files], plan.manifest)
        return [None] * len(everyone)


def _keys(names: Iterable[tuple[Draft, str]]) -> Iterator[Key]:
    counts: Counter[str] = Counter()
    for draft, name in names:
        key = "/".join([*map(str, draft.place), name]) if draft.place else name
        counts[key] += 1
        yield key if counts[key] == 1 else f"{key} #{counts[key]}"


def _is_stateful(node: Node) -> bool:
    return tag_of(node) is not None and "state_dict" in node


def _plain_part(node: Node) -> object:
    """The numbers and strings in a node's dicts and sequences. Tagged nodes may name a rank's device."""
    if isinstance(node, list):
        return [_plain_part(item) for item in node]
    if tag_of(node) is not None:
        return _plain_part(node.get("items", node.get("pairs")))
    if isinstance(node, dict):
        return [(key, _plain_part(node[key])) for key in sorted(node)]
    return node


def _box(shard: sharded.Shard) -> Box | None:
    if shard.array is None:
        return None
    return Box(shard.array.data.nbytes, shard.offsets, tuple(shard.array.shape))


def _whole(array: Array, is_view: bool) -> Whole:
    """Sampling both ends tells apart arrays that were never meant to be equal, at almost no cost."""
    size = array.data.nbytes
    ends = [memoryview(bytearray(min(size, _SAMPLE))) for _ in range(2 if size else 0)]
    for end, start in zip(ends, (0, max(0, size - _SAMPLE)), strict=False):
        copy_part(array.data, start, end)
    is_parameter = array.is_frozen is not None
    return Whole(
        nbytes=size,
        sample=checksum([repr((array.node.get("dtype"), array.shape)).encode(), *ends]),
        is_parameter=is_parameter,
        is_movable=size >= _SMALLEST_MOVED
        and not is_view
        and array.strides is None
        and (is_parameter or not array.home),
        may_differ=array.home is not None and not is_parameter,
    )
