"""Which rank each stored entry is meant for."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from recordable.distributed.collective import Collective

Place: TypeAlias = tuple[Hashable, ...]
"""Names a stored entry in the same way on every rank."""


class Claim(enum.IntEnum):
    NONE = 0
    SAVED = 1
    """The rank of this number held it when it was saved, in a job of this size."""
    LIVE = 2


class Lack(NamedTuple):
    """A stored entry that this rank's target does not have."""

    claim: Claim
    drop: Callable[[], object]
    if_unclaimed: Callable[[], object] | None = None


@dataclass
class Claims:
    live: set[Place] = field(default_factory=set)
    lacking: dict[Place, Lack] = field(default_factory=dict)

    def own(self, places: Iterable[Place]) -> dict[Place, Claim]:
        claims = ((place, self._on(place)) for place in places)
        return {place: claim for place, claim in claims if claim}

    def _on(self, place: Place) -> Claim:
        if place in self.live:
            return Claim.LIVE
        return self.lacking[place].claim if place in self.lacking else Claim.NONE

    def yield_to(self, best: Mapping[Place, Claim]) -> None:
        """Drop what another rank has a better claim to."""
        for place, lack in self.lacking.items():
            if best.get(place, Claim.NONE) > lack.claim:
                lack.drop()
            elif not lack.claim and lack.if_unclaimed:
                lack.if_unclaimed()


def best_claims(claims: Claims, collective: Collective) -> dict[Place, Claim]:
    """Return the best claim of any rank to each entry that some rank lacks."""
    asked = collective.on_rank0(set().union, *collective.gather(set(claims.lacking)))
    return collective.on_rank0(_best, collective.gather(claims.own(asked))) if asked else {}


def _best(everyone: Iterable[Mapping[Place, Claim]]) -> dict[Place, Claim]:
    best: dict[Place, Claim] = {}
    for claims in everyone:
        best.update((place, claim) for place, claim in claims.items() if claim > best.get(place, Claim.NONE))
    return best
