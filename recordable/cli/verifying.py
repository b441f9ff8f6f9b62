"""`recordable verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.checkpoint.manifest import damaged
from recordable.checkpoint.verifying import Verdict, verdicts
from recordable.cli import screen
from recordable.cli.arguments import AsJson, StorageOptions, located
from recordable.cli.failures import FOUND
from recordable.feedback import human_size
from recordable.outline.drawing import counted
from stores import Location

_REMEDY = str(damaged("", "")).lstrip(" .")
"""Every fault ends with it. A list of them says it once."""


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
            {
                "step": each.step,
                "files": each.files,
                "size": each.size,
                "faults": [brief(f) for f in each.faults],
            }
            for each in found
        ]
        screen.write_json({"sound": not unsound, "checkpoints": checkpoints})
    elif unsound:
        screen.say(_REMEDY)
    if unsound:
        raise typer.Exit(FOUND)


def brief(fault: str, folder: Location | None = None) -> str:
    return fault.removesuffix(f". {_REMEDY}").removeprefix(f"{folder}/" if folder else "")


def _print(verdict: Verdict) -> None:
    name = "" if verdict.step is None else f"step {verdict.step}: "
    totals = f", {human_size(verdict.size)} in {counted(verdict.files, 'file')}" if verdict.files else ""
    screen.say(name, ("damaged", "bold red") if verdict.faults else ("sound", "green"), totals)
    screen.write(["  " + brief(fault, verdict.folder)] for fault in verdict.faults)
