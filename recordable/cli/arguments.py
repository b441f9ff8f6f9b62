"""The arguments that several commands share."""

from __future__ import annotations

import enum
import json
from typing import Annotated, Any

import typer

from recordable.checkpoint.where import locate
from stores import Location


class Mode(enum.StrEnum):
    MIN = "min"
    MAX = "max"


CheckpointPath = Annotated[
    str,
    typer.Argument(metavar="PATH", help="A checkpoint, or a run for its latest step.", show_default=False),
]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Metric = Annotated[
    str | None, typer.Option(metavar="NAME", help="The metric that ranks the steps. Default: the run's own.")
]
MetricMode = Annotated[Mode | None, typer.Option(help="Whether the lowest or the highest value is best.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Allow unpickling, which can run any code.")
]
Trusted = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A package or class that may be imported. Repeatable."),
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="JSON", help="fsspec options for a URL. Give it once for all paths, or once for each."
    ),
]


def located(storage_options: list[str] | None, *paths: str) -> list[Location]:
    """One set of options serves all the paths; otherwise each has its own."""
    given = list(map(_parsed, storage_options or ["{}"]))
    if len(given) not in (1, len(paths)):
        raise ValueError("Give --storage-options once, or once for each path.")
    return [locate(path, options) for path, options in zip(paths, given * len(paths), strict=False)]


def _parsed(text: str) -> dict[str, Any]:
    """The message does not repeat the text, which may hold a secret."""
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ValueError("""--storage-options takes a JSON object, such as '{"token": "anon"}'.""")
    return options
