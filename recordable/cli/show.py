"""`recordable show`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import typer

from recordable.api.inspect import overview
from recordable.api.open import read
from recordable.cli import screen
from recordable.cli.arguments import AsJson, CheckpointPath, StorageOptions, located
from recordable.cli.screen import Piece
from recordable.engine.collector import uncollected
from recordable.logs import human_size
from recordable.outline import draw as drawing
from recordable.outline.items import Item, dtype_name, tensors_in
from recordable.outline.literals import printable
from recordable.paths import show as show_path


def show(
    path: CheckpointPath,
    at: Annotated[
        str,
        typer.Option(metavar="ENTRY", help="Show only this part, such as model/encoder.", show_default=False),
    ] = "",
    tensors: Annotated[bool, typer.Option("--tensors", help="Also list every tensor.")] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> None:
    """Print what a checkpoint holds, without loading it."""
    (location,) = located(storage_options, path)
    with uncollected():
        found = read(location, lambda checkpoint: overview(checkpoint, at))
    listed = list(tensors_in(found.root)) if tensors else []
    if as_json:
        report = {name: value for name, value in vars(found.description).items() if name[0] != "_"}
        report |= {
            "needs_trust": found.needs_trust,
            "ranks": found.ranks,
            "tree": drawing.as_json(found.root),
        }
        screen.write_json(report | ({"tensors": list(map(drawing.as_json, listed))} if tensors else {}))
        return
    screen.write((_styled(line.fitted(screen.width())) for line in found.tree), crop=True)
    screen.say()
    screen.write_labelled(found.notes)
    if listed:
        screen.write([[], *_table(listed)])


def _styled(line: drawing.Line) -> list[Piece]:
    parts = [(text, style) for text, style in zip(line[1:], ("bold", "cyan", "none"), strict=True) if text]
    return [
        (line.branch, "dim"),
        *(("  " * bool(at) + text, style) for at, (text, style) in enumerate(parts)),
    ]


def _table(tensors: list[Item]) -> Iterator[list[Piece]]:
    """The path comes last, since it alone can be too long for a line."""
    rows = [("dtype", "shape", "size", "tensor")]
    for item in tensors:
        tensor, size = item.resolved, drawing.size_of(item)
        name = printable(show_path(item.path))
        if item.target:
            name += f" = {show_path(item.target.path)}"
        rows.append(
            (dtype_name(tensor), str(tensor.tensor["shape"]), human_size(size) if size else "-", name)
        )
    dtypes, shapes, sizes = (max(len(row[column]) for row in rows) for column in range(3))
    for at, (dtype, shape, size_text, name) in enumerate(rows):
        yield [
            (f"{dtype:<{dtypes}}  {shape:<{shapes}}  {size_text:>{sizes}}  {name}", "none" if at else "bold")
        ]
