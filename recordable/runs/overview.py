"""The steps of a run, as a person wants them listed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from recordable.checkpoint.parallel import in_parallel
from recordable.errors import CorruptError, MismatchError, NotFoundError, storage_errors
from recordable.format import layout
from recordable.runs.history import History
from recordable.runs.step import Step
from stores import Location


@dataclass(frozen=True)
class Listed:
    step: int
    state: Literal["saved", "abandoned", "damaged", "unfinished"]
    created: datetime | None = None
    size: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    healthy: bool = True


@dataclass(frozen=True)
class Listing:
    steps: Sequence[Listed]
    """In the order of saving. Those without a manifest come last."""
    latest: int | None
    best: int | None
    metric: str | None
    mode: str | None


def history_of(folder: Location) -> History:
    """Raise unless the folder holds a run."""
    entries = folder.list()
    if layout.committed_save(entries):
        raise MismatchError(
            f"{folder} holds a single checkpoint, not a run.",
            file=folder,
            remedy="Use `recordable show` on it.",
        )
    if not layout.step_numbers(entries):
        raise NotFoundError(
            f"There is no run at {folder}: it has no step-* folders.", file=folder, remedy="Check the path."
        )
    return History(folder).refreshed()


def rating(history: History, metric: str | None, mode: str | None) -> tuple[str | None, str | None]:
    """The given metric and mode, or else those that the run's newest steps were saved with."""
    head = history.timeline().head
    if head and (stored := head.info) and metric in (None, stored.metric):
        return stored.metric, mode or stored.mode
    return metric, mode


def list_run(folder: Location, metric: str | None = None, mode: str | None = None) -> Listing:
    """Reads only the manifests, so it sees no damage in other files."""
    with storage_errors(f"read {folder}"):
        history = history_of(folder)
        steps = sorted(history.steps.values(), key=lambda step: step.key)
        found = dict(zip(steps, in_parallel(_listed, steps, folder.store.threads), strict=True))
        timeline = history.timeline()
        chosen, mode = rating(history, metric, mode)
        ranked = timeline.ranked(chosen, mode) if chosen and mode else []
    if metric is not None and not any(metric in step.metrics for step in steps):
        names = ", ".join(sorted({name for step in steps for name in step.metrics})) or "none"
        raise NotFoundError(
            f"No step in {folder} has the metric {metric!r}.",
            file=folder,
            remedy=f"The run's metrics are: {names}.",
        )
    counting = {*timeline.counting}
    listed = [
        replace(each, state="abandoned") if step not in counting and each.state == "saved" else each
        for step, each in found.items()
        if each
    ]
    listed += [Listed(number, "damaged") for number in sorted(history.lost)]
    listed += [Listed(number, "unfinished") for number in sorted(history.unfinished)]
    tip = timeline.tip
    latest = tip.number if tip and all(number < tip.number for number in timeline.newly_lost()) else None
    return Listing(listed, latest, ranked[0].number if ranked else None, chosen, mode)


def _listed(step: Step) -> Listed | None:
    try:
        manifest = step.read_manifest()
    except FileNotFoundError:  # The job has pruned it meanwhile.
        return None
    except (CorruptError, EOFError):
        return Listed(step.number, "damaged")
    return Listed(step.number, "saved", manifest.created, manifest.size, step.metrics, step.is_healthy)
