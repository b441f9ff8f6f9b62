"""The folder that is being converted: its files, and an account of what became of each."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recordable.api.open import IncompleteError
from recordable.checkpoint import folders
from recordable.checkpoint.files import Files
from recordable.errors import NotFoundError, damaged
from recordable.format import layout
from recordable.format.manifest import FileInfo
from stores import Location

_COPY_AGAIN = "Download or copy the whole folder again."


@dataclass
class Source:
    folder: Location
    names: list[str]
    """All that is to be accounted for."""
    downloads: ExitStack
    """Removes the local copies of remote files."""
    taken: set[str] = field(default_factory=set)
    metadata: dict[str, Any] = field(default_factory=dict)
    """For the new checkpoint."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the warning."""

    @classmethod
    def at(cls, location: Location, downloads: ExitStack) -> Source:
        """A file stands for the folder around it, of which nothing else is expected to be converted."""
        if listing := location.list():
            return cls(location, sorted(entry.name for entry in listing), downloads)
        if location.parent is None or _size(location) is None:
            raise NotFoundError(
                f"There is nothing to convert at {location}.", file=location, remedy="Check the path."
            )
        return cls(location.parent, [location.name], downloads)

    def below(self, name: str) -> Source:
        """A subfolder. Whoever reads it passes its `remarks` on."""
        self.taken.add(name)
        return Source(inner := self.folder / name, sorted(each.name for each in inner.list()), self.downloads)

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self.names), None)

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self.names if (match := re.fullmatch(pattern, name))]

    def count(self, pattern: str) -> int:
        """How many files there have to be, by the highest number that the pattern's group finds. None is 0."""
        return max((int(match[1] or 0) + 1 for match in self.matching(pattern)), default=0)

    def incomplete(self, *missing: str, remedy: str = _COPY_AGAIN) -> IncompleteError:
        problem = f"{self.folder} is incomplete: it lacks {', '.join(missing)}."
        return IncompleteError(problem, file=self.folder / missing[0], remedy=remedy)

    def require(self, names: Iterable[str], *, listed_in: str = "", remedy: str = _COPY_AGAIN) -> None:
        """Raise one error for all that are missing. A link that leads nowhere is missing too."""
        missing = []
        for name in names:
            if listed_in and not layout.is_safe_path(name):
                raise damaged(self.folder / listed_in, f"refers to {name}, which is outside its folder")
            if _size(self.folder / name) is None:
                missing.append(name)
        if missing:
            raise self.incomplete(*missing, remedy=remedy)

    def take(self, name: str) -> Path:
        """Return a file, or a download of it, and count it as converted."""
        if (size := _size(file := self.folder / name)) is None:
            raise self.incomplete(name)
        self.taken.add(name)
        if file.local_path:
            return file.local_path
        scratch = tempfile.TemporaryDirectory(prefix="recordable-", ignore_cleanup_errors=True)
        copy = Path(self.downloads.enter_context(scratch), "download")
        folders.download(Files(file.store, [self.folder.path], {name: FileInfo(size, None)}), {name: copy})
        return copy

    def json(self, name: str) -> dict[str, Any]:
        """Not strict JSON, since configs hold `Infinity`."""
        try:
            value = json.loads(self.take(name).read_bytes())
        except ValueError as error:
            raise damaged(self.folder / name, f"is not JSON ({error})") from None
        if not isinstance(value, dict):
            raise damaged(self.folder / name, "is not a JSON object")
        return value

    def remarks(self) -> list[str]:
        """The notes, after one on the files that were not taken. Hidden ones belong to git or to a download."""
        left = [name for name in self.names if name not in self.taken and not name.startswith(".")]
        return [f"Not converted, of {self.folder}: {', '.join(left)}."] * bool(left) + self.notes


def _size(file: Location) -> int | None:
    try:
        return file.store.stat(file.path).size
    except FileNotFoundError:
        return None
