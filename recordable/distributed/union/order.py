"""One order for keys of which each rank has some. A `Sequential` or a `ModuleDict` runs its layers in it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence


def is_determined(sequences: Sequence[Sequence[str]]) -> bool:
    """Whether the names of a `Sequential`'s layers, on each rank, leave no doubt about the order of all."""
    names = {name for each in sequences for name in each}
    return all(map(str.isdecimal, names)) or any(len(each) == len(names) for each in sequences)


def interleave(sequences: Sequence[Iterable[Hashable]]) -> list[Hashable]:
    """Keep each rank's own order. Where that leaves a choice, go by the indices in the keys, and then by rank."""
    if len(sequences) == 1:
        return list(sequences[0])
    half = len(sequences) // 2
    return _both(interleave(sequences[:half]), interleave(sequences[half:]))


def _both(first: list[Hashable], second: list[Hashable]) -> list[Hashable]:
    known, result = set(first), []
    before: dict[Hashable, list[Hashable]] = {}
    """The new keys that come just before a known one."""
    new: list[Hashable] = []
    for key in second:
        if key in known:
            before[key], new = new, []
        else:
            new.append(key)
    own: list[Hashable] = []
    for key in first:
        if key in before:
            result += [*_by_number(own, before[key]), key]
            own = []
        else:
            own.append(key)
    return [*result, *_by_number(own, new)]


def _by_number(first: list[Hashable], second: list[Hashable]) -> list[Hashable]:
    result, taken = [], 0
    for key in first:
        while taken < len(second) and _is_lower(second[taken], key):
            result.append(second[taken])
            taken += 1
        result.append(key)
    return [*result, *second[taken:]]


def _is_lower(key: Hashable, other: Hashable) -> bool:
    """Whether they first differ in an index, as `layers.2.bias` and `layers.10.weight` do, and its is lower."""
    steps = zip(str(key).split("."), str(other).split("."), strict=False)
    return next((a.isdecimal() and b.isdecimal() and int(a) < int(b) for a, b in steps if a != b), False)
