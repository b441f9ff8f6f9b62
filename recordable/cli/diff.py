"""`recordable diff`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from recordable.api.open import read
from recordable.cli import screen
from recordable.cli.arguments import AsJson, StorageOptions, located
from recordable.cli.failures import FOUND
from recordable.cli.screen import Piece
from recordable.engine.collector import uncollected
from recordable.outline.brief import BriefList, Omitted
from recordable.outline.diff import Difference, differences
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
    """List the values and tensors that differ between two checkpoints."""
    ours, theirs = located(storage_options, first, second)
    with uncollected():
        found = read(ours, lambda a: read(theirs, lambda b: differences(a, b, measure=largest)))
        count = _write_json(found) if as_json else _write_lines(found)
    if count:
        raise typer.Exit(FOUND)


def _write_json(found: Iterable[Difference]) -> int:
    listed = list(map(difference_as_json, found))
    screen.write_json({"differences": listed})
    return len(listed)


def _write_lines(found: Iterable[Difference]) -> int:
    # There are often thousands of tensors, and what else has changed must not drown among them.
    tensors, others = BriefList(), BriefList()
    for each in found:
        (tensors if each.change == "tensor" else others).add(each)
    screen.write(_lines(tensors, "tensor", "changed tensor"))
    screen.write(_lines(others, "changed", "difference"))
    counts = f"{counted(tensors.count, 'changed tensor')}, {counted(others.count, 'other difference')}"
    screen.say(counts if tensors.count or others.count else "No differences")
    return tensors.count + others.count


def _lines(listed: BriefList, change: str, noun: str) -> Iterator[list[Piece]]:
    for line in listed.lines:
        if isinstance(line, Omitted):
            yield [_SIGNS[change], (show(line.path), "bold"), f"  and {counted(line.count, f'more {noun}')}"]
        else:
            yield difference_line(line)


def difference_as_json(difference: Difference) -> dict[str, object]:
    return difference._asdict() | {"path": list(map(str, difference.path))}


def difference_line(difference: Difference) -> list[Piece]:
    before, after = difference.before, difference.after
    if difference.change == "tensor":
        detail = "" if difference.largest is None else f"by up to {number(difference.largest)}"
    elif before is None or after is None:
        detail = _from(before or after or "", 0)
    else:
        shared = range(min(len(before), len(after)))
        start = bisect_left(shared, True, key=lambda at: before[: at + 1] != after[: at + 1])
        detail = f"{_from(before, start)} -> {_from(after, start)}" if before != after else before
    aspect = f" ({difference.aspect})" if difference.aspect else ""
    return [_SIGNS[difference.change], (show(difference.path), "bold"), aspect, detail and f"  {detail}"]


def _from(text: str, first_difference: int) -> str:
    """Of a long text, the part that shows the difference."""
    start = first_difference - 20 if first_difference > _LONGEST_VALUE - 20 else 0
    end = start + _LONGEST_VALUE
    return "..." * bool(start) + text[start:end] + "..." * (len(text) > end)
