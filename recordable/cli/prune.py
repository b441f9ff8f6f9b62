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
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Remove the steps that no --keep option keeps, and abandoned attempts.

    With no --keep option, every finished step stays. The latest always does.
    """
    if (metric or mode) and not keep_best:
        raise typer.BadParameter("--metric and --mode only serve --keep-best. Give that too.")
    (folder,) = map(hooks.destination, located(storage_options, run))
    with storage_errors(f"read {folder}"):
        history = history_of(folder)
        rated_by = rating(history, metric, mode)
    if keep_best and None in rated_by:
        raise typer.BadParameter("--keep-best needs --metric and --mode, where they are not the run's own.")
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
