"""Whether a step has diverged: it has if a tensor holds a NaN that was clean in the last healthy step."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from recordable.checkpoint.nans import EarlierTensors
from recordable.checkpoint.plan import PlacedTensor
from recordable.errors import CorruptError, MismatchError
from recordable.logs import listed
from recordable.runs.step import Step
from recordable.runs.timeline import Timeline

_MOST_NAMED = 5


class Health(NamedTuple):
    is_healthy: bool
    nan: list[str]
    """As in the manifest."""
    warning: str = ""


def diagnose(number: int, with_nan: Collection[PlacedTensor], before: Timeline) -> Health:
    """Judge a step that is about to be committed, given its tensors that hold a NaN."""
    healthy = before.newest_healthy() if with_nan else None
    if not (healthy and (spoiled := _still_spoiled(with_nan, before.tip) or _spoiled(with_nan, healthy))):
        return Health(True, sorted({tensor.place for tensor in with_nan}))
    if healthy.number == number:
        others = (
            step for step in reversed(before.counting) if step.number != number and step.run == before.folder
        )
        if (healthy := next((step for step in others if step.is_healthy), None)) is None:
            raise MismatchError(
                f"Step {number} was not saved again: it is the only healthy step in {before.folder}, and now "
                f"{listed(spoiled)} holds a NaN.",
                file=before.folder,
                remedy="To keep this state too, save it under a higher number.",
            )
    if before.tip and not before.tip.is_healthy and not before.tip.is_damaged:
        return Health(False, spoiled)
    warning = (
        f"Step {number} has a NaN in {listed(spoiled)}, so the training may have diverged. Step {healthy.number} "
        f"is the last healthy one, and is kept: go back with `resume(state, step={healthy.number})`."
    )
    return Health(False, spoiled, warning)


def advice(resumed: Step, timeline: Timeline) -> str:
    """What a job has to be told of the step that it has resumed from."""
    if resumed.is_healthy or resumed.info is None:
        return ""
    earlier = (step for step in reversed(timeline.counting) if step.key < resumed.key and step.is_healthy)
    healthy = next(earlier, None)
    remedy = (
        f"To go back to the last healthy step, call `resume(state, step={healthy.number})`."
        if healthy
        else ""
    )
    return f"It has a NaN in {listed(resumed.info.nan or ())}, so the training may have diverged. {remedy}".strip()


def _still_spoiled(with_nan: Collection[PlacedTensor], tip: Step | None) -> list[str]:
    """This needs no look at the healthy step, which may be in the mirror alone."""
    earlier = tip.info.nan if tip and tip.info and not tip.info.healthy else None
    return sorted({tensor.place for tensor in with_nan}.intersection(earlier or ()))


def _spoiled(with_nan: Collection[PlacedTensor], healthy: Step) -> list[str]:
    """Name the first few tensors whose NaN is new. If the healthy step cannot be read, every new NaN counts."""
    known = healthy.info.nan if healthy.info else None
    allowed = {*(known or ())}
    suspects = sorted((each for each in with_nan if each.place not in allowed), key=lambda each: each.place)
    if suspects:
        with suppress(CorruptError, OSError, ValueError):
            earlier = EarlierTensors(healthy.open().files, are_all_clean=known is not None)
            suspects = [*itertools.islice(filter(earlier.was_clean, suspects), _MOST_NAMED)]
    return [each.place for each in suspects[:_MOST_NAMED]]
