"""`recordable ls`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import typer

from recordable.api.inspect import local_time
from recordable.check import hooks
from recordable.cli import screen
from recordable.cli.arguments import AsJson, Metric, MetricMode, RunPath, StorageOptions, located
from recordable.cli.failures import FOUND
from recordable.cli.screen import Piece
from recordable.logs import human_size
from recordable.outline.draw import counted
from recordable.outline.literals import number, printable, shortened
from recordable.runs.overview import Listed, Listing, list_run

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 40
_STYLES = {"saved": "none", "abandoned": "dim", "unfinished": "dim", "damaged": "red"}


def ls(
    run: RunPath,
    metric: Metric = None,
    mode: MetricMode = None,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """List a run's steps, with their time, size and metrics."""
    (folder,) = map(hooks.source, located(storage_options, run))
    listing = list_run(folder, metric, mode)
    if as_json:
        screen.write_json(vars(listing) | {"steps": list(map(vars, listing.steps))})
    else:
        first = [listing.metric] if listing.metric else []
        present = dict.fromkeys(name for step in listing.steps for name in step.metrics)
        names = [name for name in dict.fromkeys([*first, *present]) if name in present]
        screen.write(_table(listing, names))
        if names:
            screen.write(_plot(names[0], listing.steps), crop=True)
    if any(step.state == "damaged" for step in listing.steps):
        raise typer.Exit(FOUND)


def _table(listing: Listing, names: Sequence[str]) -> Iterator[list[Piece]]:
    steps = listing.steps
    columns = [
        ["step", *(str(each.step) for each in steps)],
        ["saved".ljust(19), *(local_time(each.created) if each.created else "" for each in steps)],
        ["size", *("" if each.size is None else human_size(each.size) for each in steps)],
        *(
            [_heading(name), *(number(s.metrics[name]) if name in s.metrics else "" for s in steps)]
            for name in names
        ),
    ]
    marks = [_marks(each, listing) for each in steps]
    widths = [max(map(len, column)) for column in columns]
    wanted = len(columns)
    while (
        len(columns) > 4 and sum(widths) + 2 * len(widths) + max(map(len, marks), default=0) > screen.width()
    ):
        del columns[-1], widths[-1]
    heading, *rows = ("  ".join(map(str.rjust, cells, widths)) for cells in zip(*columns, strict=True))
    yield [(heading, "bold")]
    for row, step, mark in zip(rows, steps, marks, strict=True):
        style = _STYLES[step.state]
        yield [(row, style), (mark and f"  {mark}", "green" if step.state == "saved" else style)]
    if left_out := wanted - len(columns):
        yield [(f"No room for {counted(left_out, 'more metric')}: use --metric or --json.", "dim")]


def _heading(name: str) -> str:
    return shortened(printable(name), 20)


def _marks(step: Listed, listing: Listing) -> str:
    marks = {
        step.state: step.state != "saved",
        "has NaN": not step.healthy,
        "latest": step.step == listing.latest,
        "best": step.step == listing.best,
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def _plot(name: str, steps: Sequence[Listed]) -> Iterator[list[Piece]]:
    """One bar for each step that counts, or for the mean of several where there are many."""
    values = [step.metrics.get(name, math.nan) for step in steps if step.state == "saved"]
    values = list(filter(math.isfinite, values))
    if len(values) < 2:
        return
    count = min(len(values), _MOST_BARS)
    groups = [values[at * len(values) // count : (at + 1) * len(values) // count] for at in range(count)]
    halves = [sum(value / 2 / len(group) for value in group) for group in groups]  # No difference overflows.
    low, span = min(halves), max(halves) - min(halves)
    bars = (_BARS[round((half - low) / (span or 1) * (len(_BARS) - 1))] for half in halves)
    plot = "".join(bar * min(3, _MOST_BARS // count) for bar in bars)
    yield []
    yield [f"{_heading(name)}  {number(values[0])} ", (plot, "cyan"), f" {number(values[-1])}"]
