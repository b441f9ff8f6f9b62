"""`recordable copy`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.cli import screen
from recordable.cli.arguments import AsJson, StorageOptions, located
from recordable.cli.failures import FOUND
from recordable.cli.verify import brief
from recordable.logs import human_size
from recordable.tools import copy as copying

_WORDING = {
    "copied": ("copied and verified", "green"),
    "skipped": ("already there", "dim"),
    "gone": ("removed from the source meanwhile", "dim"),
    "damaged": ("not copied", "bold red"),
}


def copy(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint or a whole run.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The folder that becomes the copy.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Copy although DST holds another checkpoint or run.")
    ] = False,
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Also verify what DST already has, and repair it.")
    ] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Copy a checkpoint or a run, verified and atomically."""
    origin, destination = located(storage_options, source, target)
    done = []
    for each in copying.copy(origin, destination, replace=replace, recheck=recheck):
        done.append(each)
        if not as_json:
            detail = f", since {brief(each.fault, origin)}" if each.fault else ""
            size = f", {human_size(each.size)}" if each.size else ""
            screen.say(
                "" if each.step is None else f"step {each.step}: ", _WORDING[each.outcome], size + detail
            )
    if as_json:
        checkpoints = [vars(each) | {"fault": each.fault and str(each.fault)} for each in done]
        screen.write_json({"checkpoints": checkpoints})
    if any(each.fault for each in done):
        raise typer.Exit(FOUND)
