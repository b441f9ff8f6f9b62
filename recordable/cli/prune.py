"""`recordable prune`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.check import hooks
from recordable.cli import screen
from recordable.cli.arguments import AsJson, Metric, MetricMode, RunPath, StorageOptions, located
from recordable.errors import storage_errors
from recordable.runs import prune as pruning
from recordable.runs.overview import history_of, rating
from recordable.runs.retention import Retention


def prune(
    run: RunPath,
    keep_last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the N latest steps.")
    ] = None,
    keep_best: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the N best steps.")] = None,
    keep_every: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep multiples of N.")] = None,
    metric: Metric = None,
    mode: MetricMode = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would be removed.")] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Remove a run's old steps and abandoned attempts.

    A step stays if any --keep option selects it, and the latest always stays. With no --keep option, every
    finished step stays.
    """
    if (metric or mode) and not keep_best:
        raise ValueError("--metric and --mode choose the best steps, so they need --keep-best.")
    (folder,) = map(hooks.destination, located(storage_options, run))
    with storage_errors(f"read {folder}"):
        history = history_of(folder)
        rated_by = rating(history, metric, mode)
    if keep_best and None in rated_by:
        raise ValueError("--keep-best needs --metric and --mode, unless the run was saved with them.")
    plan = pruning.plan_pruning(history, Retention(keep_last, keep_best, keep_every, *rated_by))
    if not dry_run:
        pruning.prune(history, plan)
    attempts = sorted([*plan.dead, *plan.littered])
    if as_json:
        report = {"removed": plan.expired, "cleared": attempts, "kept": plan.kept, "spared": plan.spared}
        screen.write_json({"dry_run": dry_run} | report)
        return
    remove, clear, keep = (
        ("Would remove", "Would clear", "Would keep") if dry_run else ("Removed", "Cleared", "Kept")
    )
    for text, style, steps in (
        (remove, "red", plan.expired),
        (f"{clear} abandoned attempts at", "red", attempts),
        (keep, "green", plan.kept),
        ("A job may still be writing", "dim", plan.spared),
    ):
        if steps:
            screen.say((text, style), f" step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}")
