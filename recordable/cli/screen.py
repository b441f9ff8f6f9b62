"""Standard output: in colour and fitted to the width on a terminal, plain and in full anywhere else.

Text never passes through a markup parser, and has what a terminal would obey spelt out.
"""

from __future__ import annotations

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TextIO, TypeAlias

from recordable.outline.draw import labelled
from recordable.outline.literals import printable
from stores import Location

Piece: TypeAlias = str | tuple[str, str]
"""Text, alone or with the name of a rich style."""


def width(stream: TextIO | None = None) -> int:
    """That of standard output, or of another stream. A pipe has no limit."""
    return shutil.get_terminal_size().columns if (stream or sys.stdout).isatty() else sys.maxsize


def wrapped(text: str, room: int, indent: int = 0) -> list[str]:
    """Break a line between words. A long name or path stays whole, so that it can be copied."""
    if len(text) <= room:
        return [text]
    return textwrap.wrap(
        text, room, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def say(*pieces: Piece) -> None:
    write([pieces])


def write(lines: Iterable[Sequence[Piece]], *, crop: bool = False, indent: int = 2) -> None:
    """On a terminal, a line that is too long is cropped, or else goes on below with an indent."""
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
        if line and not crop:
            line[-1] = _wrap_last(line, room, indent)
        parts = [Segment(text, Style.parse(style)) for text, style in line]
        if crop and Segment.get_line_length(parts) > room:
            parts = [*Segment.adjust_line_length(parts, room - 1), Segment("…")]
        segments += [*parts, Segment.line()]
    Console().print(Segments(segments), crop=False)


def _wrap_last(line: Sequence[tuple[str, str]], room: int, indent: int) -> tuple[str, str]:
    """The pieces before it are labels, which stay as they are."""
    *labels, (text, style) = line
    taken = sum(len(label) for label, _ in labels)
    return "\n".join(wrapped("_" * taken + text, room, indent))[taken:], style


def write_labelled(notes: Iterable[tuple[str, str]], style: str = "dim") -> None:
    write(([(labelled(label), style), text] for label, text in notes), indent=len(labelled("")))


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
