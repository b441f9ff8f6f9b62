"""Decide which rank writes what. Pure functions, so that any world size can be tried in one process."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from recordable.distributed.inventory import Holding, Key
from recordable.errors import MismatchError


class Copy(NamedTuple):
    """One rank's copy of an array, or its shard of it."""

    rank: int
    key: Key
    holding: Holding
    sample: int


class Comparison(NamedTuple):
    parts: list[list[Copy]]
    """For each shard of the array, or for all of it: the equal copies that it could be written from."""
    differing: list[Copy]
    """Those that are not stored, although nothing says that they may differ."""


def compare(copies: Sequence[Copy]) -> Comparison:
    """The first copy counts. If that is a shard, so do the others on its mesh."""
    mesh = copies[0].holding.mesh
    parts: dict[Hashable, list[Copy]] = {}
    differing = []
    for copy in sorted(copies, key=lambda each: each.holding.mesh != mesh):
        holding = copy.holding
        if holding.box and not holding.nbytes:
            continue
        if holding.mesh == mesh and holding.box not in parts:
            parts[holding.box] = [copy]
        elif holding.box in parts and parts[holding.box][0].sample == copy.sample:
            parts[holding.box].append(copy)
        elif not holding.may_differ:
            differing.append(copy)
    return Comparison(list(parts.values()), differing)


def check_is_covered(name: str, shape: Sequence[int], parts: Sequence[Sequence[Copy]]) -> None:
    boxes = (copies[0].holding.box for copies in parts)
    if sum(math.prod(box.sizes) for box in boxes if box) != math.prod(shape):
        raise MismatchError(
            f"The ranks' shards of {name} do not add up to it.",
            path=name,
            remedy="Every rank of its mesh has to save it, under the same name.",
        )


def choose_writers(parts: Sequence[Sequence[Copy]], size: int) -> list[Copy]:
    """Give each part to the holder that has least to write. Those with the fewest holders come first."""
    loads, writers = [0] * size, [copies[0] for copies in parts]
    free = []
    for index, copies in enumerate(parts):
        if len(copies) > 1 and all(copy.holding.is_movable for copy in copies):
            free.append(index)
        else:
            loads[copies[0].rank] += copies[0].holding.nbytes
    for index in sorted(free, key=lambda index: (len(parts[index]), -parts[index][0].holding.nbytes)):
        writer = writers[index] = min(parts[index], key=lambda copy: loads[copy.rank])
        loads[writer.rank] += writer.holding.nbytes
    return writers
