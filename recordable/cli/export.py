"""`recordable export`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.cli import screen
from recordable.cli.arguments import AllowPickle, AsJson, CheckpointPath, StorageOptions, Trusted, located
from recordable.logs import human_size
from recordable.outline.draw import counted
from recordable.settings import options
from recordable.tools import export as exporting


def export(
    path: CheckpointPath,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The file to write, such as model.safetensors.")],
    at: Annotated[str, typer.Option(metavar="PLACE", help="The module, such as model/encoder.")] = "",
    allow_pickle: AllowPickle = False,
    trusted: Trusted = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite OUT.")] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write one module's weights as a single standard safetensors file."""
    origin, destination = located(storage_options, path, out)
    with options(allow_pickle=allow_pickle, trusted=trusted or (), device="cpu"):
        tensors, size = exporting.export(origin, destination, at=at, replace=replace)
    if as_json:
        screen.write_json({"tensors": tensors, "size": size})
    else:
        named = screen.named(destination, out)
        screen.say(("Exported", "green"), f" {counted(tensors, 'tensor')} to {named}, {human_size(size)}")
