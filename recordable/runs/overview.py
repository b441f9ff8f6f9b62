"""The steps of a run, as a person wants them listed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from recordable.checkpoint.parallel import in_parallel
from recordable.errors import CorruptError, MismatchError, NotFoundError, storage_errors
from recordable.format import layout
from recordable.format.manifest import Manifest
from recordable.runs.history import History, best
from stores import Location


@dataclass(frozen=True)
class Listed:
    step: int
    state: Literal["saved", "abandoned", "damaged", "unfinished"]
    created: datetime | None = None
    size: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    steps: Sequence[Listed]
    """In the order of saving. Those without a manifest come last."""
    latest: int | None
    best: int | None
    metric: str | None
    mode: str | None


def history_of(folder: Location) -> History:
    """Of a run that has to exist."""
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
    history = History(folder)
    history.refresh()
    return history


def rating(history: History, metric: str | None, mode: str | None) -> tuple[str | None, str | None]:
    """The given metric and mode, or else those that the run's newest steps were saved with."""
    steps = history.steps()
    infos = (history.info(step.number) for step in reversed(steps))
    if (stored := next(filter(None, infos), None)) and metric in (None, stored.metric):
        return stored.metric, mode or stored.mode
    return metric, mode


def list_run(folder: Location, metric: str | None = None, mode: str | None = None) -> Listing:
    """Reads only the manifests, so it sees no damage in other files."""
    with storage_errors(f"read {folder}"):
        history = history_of(folder)
        steps = history.steps()
        found = in_parallel(lambda step: _listed(history, step.number), steps, folder.store.threads)
        chosen, mode = rating(history, metric, mode)
        latest = None if _has_lost_its_latest(history) else history.tip()
    present = [(step, each) for step, each in zip(steps, found, strict=True) if each]
    if metric is not None and not any(metric in each.metrics for _, each in present):
        names = ", ".join(sorted({name for _, each in present for name in each.metrics})) or "none"
        raise NotFoundError(
            f"No step in {folder} has the metric {metric!r}.",
            file=folder,
            remedy=f"The run's metrics are: {names}.",
        )
    rated = [replace(step, metrics=each.metrics) for step, each in present]
    ranked = best(rated, chosen, mode) if chosen and mode else []
    listed = [
        replace(each, state="abandoned") if step.is_abandoned and each.state == "saved" else each
        for step, each in present
    ]
    listed += [Listed(number, "damaged") for number in sorted(history.orphaned)]
    listed += [Listed(number, "unfinished") for number in sorted(history.unfinished)]
    return Listing(listed, latest, ranked[0].number if ranked else None, chosen, mode)


def _has_lost_its_latest(history: History) -> bool:
    try:
        history.latest()
    except (CorruptError, NotFoundError):
        return True
    return False


def _listed(history: History, number: int) -> Listed | None:
    try:
        manifest = Manifest.read(history.location(number) / history.save_ids[number].manifest)
    except FileNotFoundError:  # The job has pruned it meanwhile.
        return None
    except (CorruptError, EOFError):
        return Listed(number, "damaged")
    metrics = manifest.run.metrics if manifest.run else {}
    return Listed(number, "saved", manifest.created, manifest.size, metrics)
