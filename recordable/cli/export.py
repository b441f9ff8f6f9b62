"""`recordable export`."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from recordable.cli import screen
from recordable.cli.arguments import AllowPickle, AsJson, CheckpointPath, StorageOptions, Trusted, located
from recordable.logs import human_size
from recordable.outline.draw import counted
from recordable.settings import resolve
from recordable.tools import export as exporting


def export(
    path: CheckpointPath,
    out: Annotated[
        str,
        typer.Argument(metavar="OUT", help="A file, such as model.safetensors, or a folder, such as model/."),
    ],
    at: Annotated[
        str,
        typer.Option(
            metavar="ENTRY", help="The module to export, such as model/encoder.", show_default=False
        ),
    ] = "",
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Cast the floating weights, for example to bfloat16.")
    ] = None,
    allow_pickle: AllowPickle = False,
    trusted: Trusted = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite OUT, or the model in it.")] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a model as a safetensors file or a from_pretrained folder."""
    origin, destination = located(storage_options, path, out)
    options = resolve(allow_pickle=allow_pickle, trusted=trusted or (), device="cpu")
    tensors, size = exporting.export(
        origin,
        destination,
        options,
        at=at,
        dtype=dtype,
        replace=replace,
        has_slash=out.endswith(("/", os.sep)),
    )
    if as_json:
        screen.write_json({"tensors": tensors, "size": size})
    else:
        named = screen.named(destination, out)
        screen.say(("Exported", "green"), f" {counted(tensors, 'tensor')} to {named}, {human_size(size)}")
