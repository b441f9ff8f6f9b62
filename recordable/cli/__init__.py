"""The `recordable` command. Each command calls the library, and turns what comes back into text or JSON."""

from __future__ import annotations

import gc
import io
import sys

import typer

from recordable.cli import converting, copying, diffing, listing, pruning, showing, verifying
from recordable.cli.failures import reported

app = typer.Typer(
    help="Look inside, compare, check, move and convert checkpoints, in local folders or at URLs.",
    epilog="Exits with 0 for success, 1 for damage or a difference, and 2 for anything else.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    listing.ls,
    showing.show,
    verifying.verify,
    diffing.diff,
    copying.copy,
    pruning.prune,
    converting.convert,
    converting.export,
):
    app.command()(reported(_command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every encoding has every key's characters.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="recordable")
    finally:
        gc.freeze()  # Collecting every imported module at exit takes longer than `show` itself.
