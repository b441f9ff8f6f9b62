"""The folder that stands in for every place that the command writes to."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

from recordable.format import layout
from stores import Location, locate


class Scratch:
    """Each location has a twin in it. Twins nest as their locations do, so a part of a checkpoint has one too."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)
        self._runs: dict[Path, Location] = {}
        """The real folder of each `Run` in this process, by its twin."""

    def twin(self, location: Location) -> Location:
        return locate(self._path(location))

    def add_run(self, location: Location) -> Location:
        self._runs.setdefault(self._path(location), location)
        return self.twin(location)

    def is_written(self, location: Location) -> bool:
        """Whether its twin is a file or a run, or lies in a checkpoint. A folder above those does not count."""
        path = self._path(location)
        if path.is_file() or layout.step_numbers(locate(path).list()):
            return True
        around = (folder for folder in (path, *path.parents) if folder.is_relative_to(self._root))
        return any(layout.committed_save(locate(folder).list()) for folder in around)

    def real(self, location: Location) -> Location:
        """Undo `twin` for a `Run` that has saved nothing, such as a teacher's, and for the paths that it gives."""
        path = self._path(location)
        for twin, folder in self._runs.items():
            if path.is_relative_to(twin) and not self.is_written(folder):
                return folder / "/".join(path.relative_to(twin).parts)
        return location

    def name(self, location: Location) -> str:
        """What the user knows a `Run`'s folder as."""
        return str(self._runs.get(self._path(location), location))

    def _path(self, location: Location) -> Path:
        if local := location.local_path:
            path = Path(os.path.realpath(local))
            return path if path.is_relative_to(self._root) else self._root.joinpath("disk", *path.parts[1:])
        # A bucket may have a folder named "..", which must not lead out of here.
        parts = (quote(part).replace("..", "%2E%2E") for part in str(location).split("/"))
        return self._root.joinpath("url", *parts)
