"""List many step folders in few requests.

One page of a bucket's recursive listing holds a hundred small steps, but only part of a large one. So the first
page shows how many steps fit on one, and the others are asked for in groups of that size, all at once. Where too
few fit, or the store has no such listing, each folder gets a listing of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from recordable.checkpoint.parallel import in_parallel
from recordable.format import layout
from stores import Entry, Location

_FEWEST_ON_A_PAGE = 4
"""A full page takes several times as long as the listing of one step."""


def list_steps(run: Location, numbers: Iterable[int]) -> dict[int, Sequence[Entry]]:
    """What each step's folder holds. An empty folder in it may be left out."""

    def list_some(names: Sequence[str]) -> Mapping[str, Sequence[Entry]]:
        if len(names) == 1:
            return {names[0]: (run / names[0]).list()}
        return {name: _top_of(files) for name, files in run.store.list_trees(run.path, names).items()}

    wanted = {layout.step_name(number): number for number in numbers}
    listings: dict[int, Sequence[Entry]] = {}
    groups = _in_groups(sorted(wanted), len(wanted))
    while groups:
        answers, asked, groups = in_parallel(list_some, groups, run.store.threads), groups, []
        for names, found in zip(asked, answers, strict=True):
            listings |= {wanted[name]: entries for name, entries in found.items()}
            groups += _in_groups([name for name in names if name not in found], len(found))
    return listings


def _in_groups(names: Sequence[str], size: int) -> list[Sequence[str]]:
    size = size if min(size, len(names)) >= _FEWEST_ON_A_PAGE else 1
    return [names[at : at + size] for at in range(0, len(names), size)]


def _top_of(files: Iterable[str]) -> list[Entry]:
    parts = (path.partition("/") for path in files)
    return sorted({Entry(name, bool(slash)) for name, slash, _ in parts if name})
