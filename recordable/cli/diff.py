"""`recordable diff`."""

from __future__ import annotations

from typing import Annotated

import typer

from recordable.api.open import read
from recordable.cli import screen
from recordable.cli.arguments import AsJson, StorageOptions, located
from recordable.cli.failures import FOUND
from recordable.cli.screen import Piece
from recordable.outline.diff import Difference, compare
from recordable.outline.draw import counted
from recordable.outline.literals import number
from recordable.paths import show

_SIGNS = {
    "added": ("+ ", "green"),
    "removed": ("- ", "red"),
    "changed": ("~ ", "yellow"),
    "tensor": ("* ", "cyan"),
}
_LONGEST_VALUE = 100


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint, or a run for its latest step.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The one to compare it with.")],
    largest: Annotated[
        bool, typer.Option("--largest", help="Give each changed tensor's largest difference.")
    ] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """List the values, entries and tensors in which two checkpoints differ."""
    ours, theirs = located(storage_options, first, second)
    found = read(ours, lambda a: read(theirs, lambda b: compare(a, b, measure=largest)))
    if as_json:
        screen.write_json({"differences": list(map(difference_as_json, found))})
    else:
        # There are often thousands of tensors, and what else has changed must not drown among them.
        screen.write(map(difference_line, sorted(found, key=lambda each: each.change != "tensor")))
        tensors = sum(each.change == "tensor" for each in found)
        others = counted(len(found) - tensors, "other difference")
        screen.say(f"{counted(tensors, 'changed tensor')}, {others}" if found else "No differences")
    if found:
        raise typer.Exit(FOUND)


def difference_as_json(difference: Difference) -> dict[str, object]:
    return vars(difference) | {"path": list(map(str, difference.path))}


def difference_line(difference: Difference) -> list[Piece]:
    before, after = difference.before, difference.after
    if difference.change == "tensor":
        detail = "" if difference.largest is None else f"by up to {number(difference.largest)}"
    elif before is None or after is None:
        detail = _from(before or after or "", 0)
    else:
        start = next(
            (at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), None
        )
        start = min(len(before), len(after)) if start is None else start
        detail = f"{_from(before, start)} -> {_from(after, start)}" if before != after else before
    aspect = f" ({difference.aspect})" if difference.aspect else ""
    return [_SIGNS[difference.change], (show(difference.path), "bold"), aspect, detail and f"  {detail}"]


def _from(text: str, first_difference: int) -> str:
    """Of a long text, the part that shows the difference."""
    start = first_difference - 20 if first_difference > _LONGEST_VALUE - 20 else 0
    end = start + _LONGEST_VALUE
    return "..." * bool(start) + text[start:end] + "..." * (len(text) > end)
