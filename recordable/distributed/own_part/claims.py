"""Which rank each stored entry is meant for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from recordable.distributed.collective import Collective

Place: TypeAlias = tuple[Hashable, ...]
"""Names a stored entry in the same way on every rank. All but the last item name its container."""


class Entry(NamedTuple):
    holders: frozenset[int] | None
    """The ranks that saved it; None for all that had its container."""
    is_structure: bool
    """Whether it is a layer or the like, which a target has or lacks by design. Data comes and goes."""


class Lack(NamedTuple):
    entry: Entry
    drop: Callable[[], object]
    report: Callable[[], object] | None = None
    """For an entry of ranks that are gone. Without it, such an entry stays."""


class Standing(NamedTuple):
    """What the ranks have found out together."""

    anothers: Set[Place] = frozenset()
    """What this rank lacks because another has it instead."""
    contested: Set[Place] = frozenset()
    """What some ranks have and others lack."""
    former: frozenset[int] = frozenset()
    """The saving ranks that held what this one holds: just itself if it is among them."""
    is_certain: bool = False
    """Whether more than its number speaks for that."""
    all_former: Set[frozenset[int]] = frozenset()
    is_same_job: bool = False
    """Whether every rank is as it was."""

    def is_own(self, holders: frozenset[int]) -> bool:
        return bool(self.former) and self.former <= holders


@dataclass
class Claims:
    saved_size: int
    held: dict[Place, Entry] = field(default_factory=dict)
    lacking: dict[Place, Lack] = field(default_factory=dict)

    def settle(self, collective: Collective) -> Standing:
        """All ranks call this together."""
        lacked = collective.on_rank0(set().union, *collective.gather(set(self.lacking)))
        contested = collective.on_rank0(set().union, *collective.gather(lacked & self.held.keys()))
        # Where two ranks each have what the other lacks, even data is divided by design.
        divided = {place[:-1] for place in contested & self.held.keys()}
        divided &= {place[:-1] for place in contested & self.lacking.keys()}

        def is_by_design(place: Place, entry: Entry) -> bool:
            return entry.is_structure or place[:-1] in divided or self.saved_size == 1

        anothers = {
            place
            for place, lack in self.lacking.items()
            if place in contested and is_by_design(place, lack.entry)
        }
        had = {
            entry.holders
            for place, entry in self.held.items()
            if entry.holders and is_by_design(place, entry)
        }
        had_not = {self.lacking[place].entry.holders or frozenset() for place in anothers}
        alike = frozenset(range(self.saved_size)).intersection(*had).difference(*had_not)
        former = frozenset([collective.rank]) if collective.rank in alike else alike
        is_certain = len(alike) < self.saved_size or collective.size == self.saved_size
        everyone = collective.on_rank0(self._summary, collective.gather(former))
        return Standing(anothers, contested, former, is_certain, *everyone)

    def _summary(self, everyone: Sequence[frozenset[int]]) -> tuple[set[frozenset[int]], bool]:
        is_same_job = list(everyone) == [{rank} for rank in range(self.saved_size)]
        return (set() if is_same_job else set(everyone)), is_same_job

    def give_up(self, standing: Standing) -> None:
        """Drop each entry that this rank lacks, unless it is data that it has saved itself, or nobody's."""
        taken: dict[frozenset[int], bool] = {}
        for place, ((holders, _), drop, report) in self.lacking.items():
            if place in standing.anothers:
                drop()
            elif holders and not standing.is_own(holders):
                if holders not in taken:
                    taken[holders] = standing.is_same_job or any(
                        each and each <= holders for each in standing.all_former
                    )
                if taken[holders] or place in standing.contested:
                    drop()
                elif report:
                    drop()
                    report()
