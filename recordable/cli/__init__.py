"""The `recordable` command. Each command calls the library, and turns what comes back into text or JSON."""

from __future__ import annotations

import gc
import importlib
import io
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

import recordable
from recordable.cli.failures import reported

_COMMANDS = ("ls", "show", "verify", "diff", "copy", "prune", "convert", "export", "check")
"""Each is the function of its name, in the module of its name."""


def build_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="Look inside, compare, check, move and convert checkpoints, in local folders or at URLs.",
        epilog="Exits with 0 for success, 1 for damage or a difference, and 2 for anything else.",
        callback=_program,
        rich_markup_mode=None,  # The boxed help gives each flag the type <bool>, as if it took a value.
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        module = importlib.import_module(f"{__name__}.{name}")
        app.command()(reported(getattr(module, name)))
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"recordable {recordable.__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """The options that come before a command."""


def main() -> None:
    """Start-up is most of the time that a command takes, so only the one that is asked for is set up."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every encoding has every key's characters.
        sys.stdout.reconfigure(errors="replace")
    try:
        build_app({*_COMMANDS} & {*sys.argv[1:2]} or _COMMANDS)(prog_name="recordable")
    finally:
        gc.freeze()  # Collecting every imported module at exit takes longer than `show` itself.
