"""Decide which rank writes what. Pure functions, so that any world size can be tried in one process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from recordable.errors import MismatchError

Key: TypeAlias = str
"""Names an array in the same way on every rank."""


class Whole(NamedTuple):
    """An array of which a rank holds all."""

    nbytes: int
    sample: str
    """A digest of its type, its shape and a few of its bytes."""
    is_parameter: bool
    is_movable: bool
    """Whether a rank other than 0 could write it."""
    may_differ: bool
    """Buffers do, between two forward passes, and rank 0's are the ones that count."""


class Shard(NamedTuple):
    """A rank's shard of a tensor."""

    nbytes: int
    starts: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass
class Inventory:
    wholes: dict[Key, Whole] = field(default_factory=dict)
    shards: dict[Key, Shard | None] = field(default_factory=dict)
    per_rank: list[Key] = field(default_factory=list)
    """The places of its generators and loaders."""
    states: dict[Key, str] = field(default_factory=dict)
    """For each other entry that has a `state_dict`, a digest of the plain values in that."""


@dataclass
class Shares:
    keys: list[list[Key]]
    """What each rank writes, besides which rank 0 writes all wholes that are in no list."""
    differing: list[Key]
    """Arrays and states that are not the same on all ranks, although nothing says that they may differ."""


def share_out(inventories: Sequence[Inventory], shapes: dict[Key, Sequence[int]]) -> Shares:
    """Give each shard to one of its holders, and replicated arrays to whoever has least to write."""
    first, loads = inventories[0], [0] * len(inventories)
    _check_same_structure(inventories)
    choices: list[tuple[int, Key, Sequence[int]]] = []
    keys: list[list[Key]] = [[] for _ in inventories]

    def give(nbytes: int, key: Key, rank: int) -> None:
        loads[rank] += nbytes
        keys[rank].append(key)

    for key in first.shards:
        holders: dict[Shard, list[int]] = {}
        for rank, inventory in enumerate(inventories):
            if shard := inventory.shards[key]:
                holders.setdefault(shard, []).append(rank)
        if sum(math.prod(shard.sizes) for shard in holders) != math.prod(shapes[key]):
            raise MismatchError(
                f"The ranks' shards of {key} do not add up to it.",
                path=key,
                remedy="Shard it alike on all of them.",
            )
        for shard, ranks in holders.items():
            if len(ranks) == 1:
                give(shard.nbytes, key, ranks[0])
            else:
                choices.append((shard.nbytes, key, ranks))

    differing = [
        key
        for key, digest in first.states.items()
        if any(inventory.states.get(key, digest) != digest for inventory in inventories)
    ]
    for key, whole in first.wholes.items():
        is_replicated = all(inventory.wholes.get(key) == whole for inventory in inventories)
        if is_replicated and whole.is_movable:
            choices.append((whole.nbytes, key, range(len(inventories))))
            continue
        loads[0] += whole.nbytes
        if not is_replicated and whole.is_parameter:
            raise MismatchError(
                f"The parameter {key} differs between ranks, and only one copy would be stored.",
                path=key,
                remedy="Make it a DTensor, or let each rank save its own with distributed=False.",
            )
        if not is_replicated and not whole.may_differ:
            differing.append(key)

    for nbytes, key, candidates in sorted(choices, key=lambda choice: (len(choice[2]), -choice[0])):
        give(nbytes, key, min(candidates, key=loads.__getitem__))
    return Shares(keys, differing)


def _check_same_structure(inventories: Sequence[Inventory]) -> None:
    def outline(inventory: Inventory) -> set[Key]:
        parameters = (key for key, whole in inventory.wholes.items() if whole.is_parameter)
        return {
            *inventory.shards,
            *parameters,
            *inventory.per_rank,
            f"{len(inventory.per_rank)} generators and loaders",
        }

    expected = outline(inventories[0])
    for rank, inventory in enumerate(inventories):
        if odd := sorted(outline(inventory) ^ expected):
            raise MismatchError(
                f"Ranks 0 and {rank} are saving different objects: only one of them has {', '.join(odd[:5])}.",
                remedy="Pass the same entries on every rank.",
            )
