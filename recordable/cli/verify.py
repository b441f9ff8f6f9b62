"""`recordable verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.api.verify import Verdict, verdicts
from recordable.cli import screen
from recordable.cli.arguments import AsJson, StorageOptions, located
from recordable.cli.failures import FOUND
from recordable.errors import CorruptError, problem_of
from recordable.logs import human_size
from recordable.outline.draw import counted
from stores import Location


def verify(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A checkpoint or a whole run.", show_default=False)
    ],
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Check every byte, and list all damaged files."""
    (location,) = located(storage_options, path)
    found = []
    for verdict in verdicts(location):
        found.append(verdict)
        if not as_json:
            _print(verdict)
    unsound = sum(bool(verdict.faults) for verdict in found)
    if as_json:
        checkpoints = [
            {"step": each.step, "files": each.files, "size": each.size, "faults": [*map(brief, each.faults)]}
            for each in found
        ]
        screen.write_json({"sound": not unsound, "checkpoints": checkpoints})
    elif unsound:
        screen.say(next((fault.remedy for each in found for fault in each.faults if fault.remedy), ""))
    if unsound:
        raise typer.Exit(FOUND)


def brief(fault: CorruptError, folder: Location | None = None) -> str:
    """A list of faults gives the remedy once, and the folder not at all."""
    return problem_of(fault).removesuffix(".").removeprefix(f"{folder}/" if folder else "")


def _print(verdict: Verdict) -> None:
    name = "" if verdict.step is None else f"step {verdict.step}: "
    totals = f", {human_size(verdict.size)} in {counted(verdict.files, 'file')}" if verdict.files else ""
    screen.say(name, ("damaged", "bold red") if verdict.faults else ("sound", "green"), totals)
    screen.write(["  " + brief(fault, verdict.folder)] for fault in verdict.faults)
