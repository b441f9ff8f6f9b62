"""`recordable convert`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.api.open import read
from recordable.cli import screen
from recordable.cli.arguments import AllowPickle, AsJson, StorageOptions, Trusted, located
from recordable.logs import human_size
from recordable.settings import options
from recordable.tools import convert as converting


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
    size = read(destination, lambda checkpoint: checkpoint.manifest.size)
    if as_json:
        screen.write_json({"source": kind, "size": size})
    else:
        what = "older folder" if kind == "older" else f"{kind} file"
        screen.say(
            ("Converted", "green"), f" the {what} to {screen.named(destination, target)}, {human_size(size)}"
        )
