"""`recordable convert`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.api.open import read
from recordable.cli import screen
from recordable.cli.arguments import AllowPickle, AsJson, StorageOptions, Trusted, located
from recordable.logs import human_size
from recordable.settings import options
from recordable.tools.convert import convert_location

_SOURCES = {
    "torch.save": "torch.save file",
    "safetensors": "safetensors file",
    "huggingface": "Hugging Face folder",
    "dcp": "torch.distributed.checkpoint folder",
    "trainer": "Trainer folder",
    "accelerate": "accelerate folder",
    "older": "older folder",
}


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The file or folder that another tool wrote.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The new checkpoint's folder.")],
    allow_pickle: AllowPickle = False,
    trusted: Trusted = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the checkpoint in DST.")] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Make a checkpoint of what another tool wrote.

    It takes torch.save and safetensors files, and folders of Hugging Face models and adapters,
    torch.distributed.checkpoint, Trainer, accelerate and older programs.
    """
    origin, destination = located(storage_options, source, target)
    with options(allow_pickle=allow_pickle, trusted=trusted or ()):
        kind = convert_location(origin, destination, replace=replace)
    size = read(destination, lambda checkpoint: checkpoint.manifest.size)
    if as_json:
        screen.write_json({"source": kind, "size": size})
    else:
        what = _SOURCES[kind]
        screen.say(
            ("Converted", "green"), f" the {what} to {screen.named(destination, target)}, {human_size(size)}"
        )
