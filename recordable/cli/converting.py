"""`recordable convert` and `recordable export`: the ways in from other formats, and out."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.checkpoint import reader
from recordable.cli import screen
from recordable.cli.arguments import AllowPickle, AsJson, CheckpointPath, StorageOptions, Trusted, located
from recordable.feedback import human_size
from recordable.outline.drawing import counted
from recordable.settings import options
from recordable.tools import converting, exporting
from stores import Location


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A torch.save or safetensors file, or an older folder.")
    ],
    target: Annotated[str, typer.Argument(metavar="DST", help="The new checkpoint's folder.")],
    allow_pickle: AllowPickle = False,
    trusted: Trusted = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the checkpoint in DST.")] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Make a checkpoint of a torch.save file, a safetensors file or an older folder."""
    origin, destination = located(storage_options, source, target)
    with options(allow_pickle=allow_pickle, trusted=trusted or ()):
        kind = converting.convert(origin, destination, replace=replace)
    size = reader.read(destination, lambda checkpoint: checkpoint.manifest.size)
    if as_json:
        screen.write_json({"source": kind, "size": size})
    else:
        what = "older folder" if kind == "older" else f"{kind} file"
        screen.say(
            ("Converted", "green"), f" the {what} to {_named(destination, target)}, {human_size(size)}"
        )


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
        screen.say(
            ("Exported", "green"),
            f" {counted(tensors, 'tensor')} to {_named(destination, out)}, {human_size(size)}",
        )


def _named(location: Location, as_given: str) -> str:
    """A URL is not repeated as it was given, since it may hold a password."""
    return as_given if location.local_path else str(location)
