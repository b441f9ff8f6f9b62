"""`recordable check`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from recordable.check import verdict as checking
from recordable.check.verdict import Verdict
from recordable.cli import screen
from recordable.cli.arguments import AsJson
from recordable.cli.diff import difference_as_json, difference_line
from recordable.cli.failures import FAILED, FOUND
from recordable.cli.screen import Piece
from recordable.outline.draw import labelled

_OUTCOMES = {
    "exact": ("exact", "green", 0),
    "inexact": ("not exact", "bold red", FOUND),
    "failed": ("no resume", "bold red", FOUND),
    "undecided": ("not checked", "yellow", FAILED),
}
_MOST_DIFFERENCES = 8


def check(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND", help="What starts the training. Put -- before it.", show_default=False
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Find out whether a training script resumes exactly.

    It runs the command up to three times, with its checkpoints in a scratch folder.
    """
    verdict = checking.check(command, _announce)
    label, style, code = _OUTCOMES[verdict.outcome]
    if as_json:
        screen.write_json(_as_json(verdict))
    else:
        screen.say()
        screen.write_labelled([(label, verdict.summary)], style)
        screen.write(_differences(verdict), crop=True)
        screen.write_labelled(_remarks(verdict))
    raise typer.Exit(code)


def _announce(text: str) -> None:
    """On standard error, among the command's own output."""
    print(*screen.wrapped(text, min(screen.width(sys.stderr), 80)), sep="\n", file=sys.stderr, flush=True)


def _differences(verdict: Verdict) -> Iterator[list[Piece]]:
    """Plain values come first: a rate or a position says more than the thousand tensors that follow from it."""
    for pair in verdict.pairs:
        run = pair.first.event.name
        found = [each for each in verdict.findings if each.run == run and each.matters]
        found.sort(key=lambda each: not each.is_plain)
        lines = [difference_line(each.difference) for each in found[:_MOST_DIFFERENCES]]
        if len(found) > _MOST_DIFFERENCES:
            lines.append([f"and {len(found) - _MOST_DIFFERENCES:,} more"])
        if lines and len(verdict.pairs) > 1:
            lines.insert(0, [f"in {run}"])
        for at, line in enumerate(lines):
            yield [(labelled("" if at else "differs"), "dim"), *line]


def _remarks(verdict: Verdict) -> Iterator[tuple[str, str]]:
    yield from (("likely cause", cause.message) for cause in verdict.causes)
    needs = [
        *(f"trusted=[{name!r}]" for name in verdict.needs_trust),
        *(f"provide= for the gap at {path}" for path in verdict.gaps),
        *(f"allow_pickle=True for {path}" for path in verdict.pickled),
    ]
    for label, texts in (("note", verdict.notes), ("load needs", needs)):
        yield from (("" if at else label, text) for at, text in enumerate(texts))


def _as_json(verdict: Verdict) -> dict[str, object]:
    return {
        "outcome": verdict.outcome,
        "summary": verdict.summary,
        "runs": [
            {"run": pair.first.event.name, "first": pair.first.step, "second": pair.second.step}
            for pair in verdict.pairs
        ],
        "differences": [
            difference_as_json(each.difference)
            | {"run": each.run, "varies": each.varies, "counts": each.matters}
            for each in verdict.findings
        ],
        "causes": list(map(vars, verdict.causes)),
        "notes": verdict.notes,
        "needs_trust": verdict.needs_trust,
        "gaps": verdict.gaps,
        "pickled": verdict.pickled,
    }
