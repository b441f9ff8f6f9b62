"""Standard output: in colour and fitted to the width on a terminal, plain and in full anywhere else.

Text never passes through a markup parser, and has what a terminal would obey spelt out.
"""

from __future__ import annotations

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TypeAlias

from recordable.outline.draw import labelled
from recordable.outline.literals import printable
from stores import Location

Piece: TypeAlias = str | tuple[str, str]
"""Text, alone or with the name of a rich style."""


def width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def say(*pieces: Piece) -> None:
    write([pieces])


def write(lines: Iterable[Sequence[Piece]], *, crop: bool = False) -> None:
    styled = ([(printable(text), style) for text, style in map(_with_style, line)] for line in lines)
    if not sys.stdout.isatty():
        sys.stdout.writelines("".join(text for text, _ in line).rstrip() + "\n" for line in styled)
        sys.stdout.flush()
        return

    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    segments, room = [], width()
    for line in styled:
        parts = [Segment(text, Style.parse(style)) for text, style in line]
        if crop and Segment.get_line_length(parts) > room:
            parts = [*Segment.adjust_line_length(parts, room - 1), Segment("…")]
        segments += [*parts, Segment.line()]
    Console().print(Segments(segments), crop=False)


def labelled_lines(notes: Iterable[tuple[str, str]], style: str = "dim") -> Iterator[list[Piece]]:
    """A long name is not broken, so that it can be copied."""
    room = max(width() - len(labelled("")), 20)
    for label, text in notes:
        lines = [text]
        if len(text) > room:
            lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
        for at, line in enumerate(lines):
            yield [(labelled("" if at else label), style), line]


def write_json(report: Mapping[str, object]) -> None:
    print(json.dumps(_strict(report), indent=1, allow_nan=False), flush=True)


def _with_style(piece: Piece) -> tuple[str, str]:
    return (piece, "none") if isinstance(piece, str) else piece


def _strict(value: object) -> object:
    """JSON has no `nan` or `inf`, so they become strings."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    if isinstance(value, datetime):
        return value.isoformat()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def named(location: Location, as_given: str) -> str:
    """A URL is not repeated as it was given, since it may hold a password."""
    return as_given if location.local_path else str(location)
