"""Config files and the files that they include: parsed, or gathered for a checkpoint."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pyhocon import ConfigTree

from recordable.errors import CorruptError, NotFoundError, StorageError, UnsupportedError, UntrustedError
from recordable.hocon import formats
from recordable.hocon.parser import decode, parse_hocon, require_tree

# Counts repeats: thirty small files that each include the next one twice would never finish.
MAX_INCLUDES = 1000

_INCLUDE = re.compile(rb'^[^#/\n]*\binclude\s*("|\w+\s*\()', re.IGNORECASE | re.MULTILINE)

Includes = dict[str, dict[str, list[str]]]


@dataclass(frozen=True)
class Bundle:
    """A config file and all that it includes, under relative POSIX names.

    `includes[name][target]` lists the files that `include "target"` meant in the file `name`. With it, a
    copy means the same despite absolute paths, symbolic links and the order in which a disk lists a glob.
    """

    main: str
    files: dict[str, bytes]
    includes: Includes = field(default_factory=dict)


def parse(
    conf_file: Path, *, confined_to: Path | None = None, includes: Includes | None = None
) -> ConfigTree:
    """Parse and resolve a file of HOCON, JSON, TOML or flat YAML, whatever its byte-order mark and line ends.

    For a stored bundle, pass its folder as `confined_to`, and its `includes`. Then an include of a URL,
    a package or a file outside that folder is an `UntrustedError`.
    """
    reader = _Reader(confined_to, includes, refuse=_untrusted if confined_to else None)
    return require_tree(reader.load(_locate(conf_file), resolve=True), str(conf_file))


def bundle(conf_file: Path, *, confined_to: Path | None = None, includes: Includes | None = None) -> Bundle:
    """Gather a file of any format and, if it is HOCON, the files that it includes. The keywords are `parse`'s."""
    reader = _Reader(confined_to, includes, refuse=_untrusted if confined_to else _unsupported, gathers=True)
    main = _locate(conf_file)
    try:
        reader.load(main)
    except CorruptError:
        # A file in another format is complete as it is. Broken HOCON would be stored without its includes.
        is_hocon = main.suffix in (".conf", ".hocon") and _INCLUDE.search(reader.files[main])
        if is_hocon or reader.found:
            raise
    top = os.path.commonpath([path.parent for path in reader.files])
    names = {path: path.relative_to(top).as_posix() for path in reader.files}
    return Bundle(
        main=names[main],
        files={names[path]: data for path, data in reader.files.items()},
        includes={
            names[source]: {target: [names[path] for path in paths] for target, paths in targets.items()}
            for source, targets in reader.found.items()
        },
    )


def parse_stored(data: bytes, name: str) -> ConfigTree:
    """Parse the `config.conf` of an older program. It was written from a tree, so it may include nothing."""
    refuse = partial(_untrusted, name)
    parsed = parse_hocon(decode(data, name), name, find=refuse, load=refuse, refuse=refuse, resolve=True)
    return require_tree(parsed, name)


def _untrusted(source: object, target: object) -> NoReturn:
    raise UntrustedError(
        f"{source} includes {str(target)!r}, which is not stored with it.",
        file=source,
        remedy="If you trust that, parse the file with pyhocon yourself.",
    )


def _unsupported(source: object, target: object) -> NoReturn:
    raise UnsupportedError(
        f"Cannot store {source}: it includes {target!r}, and a stored config never follows a URL or package "
        "include.",
        file=source,
        remedy="Include a local copy by its path, or save the parsed config with HoconConfigRecordable.",
    )


def _locate(path: Path) -> Path:
    # A linked file keeps its own name, since pyhocon looks for its includes beside the link.
    return Path(os.path.realpath(Path(path).parent), Path(path).name)


class _Reader:
    """Follows the includes of one config, and remembers what it read. One that `gathers` needs no values."""

    def __init__(
        self,
        folder: Path | None,
        includes: Includes | None,
        refuse: Callable[[Path, str], NoReturn] | None,
        gathers: bool = False,
    ) -> None:
        self.folder = Path(os.path.realpath(folder)) if folder else None
        self.refuse, self.gathers = refuse, gathers
        self.recorded = _recorded(self.folder, includes) if self.folder and includes else {}
        self.files: dict[Path, bytes] = {}
        self.found: dict[Path, dict[str, list[Path]]] = {}
        self.count = 0

    def load(self, path: Path, *, chain: tuple[Path, ...] = (), resolve: bool = False) -> Any:
        if path in chain:
            cycle = " -> ".join(map(str, (*chain, path)))
            raise CorruptError(f"The includes form a cycle: {cycle}.", remedy="Remove one of them.")
        if self.count > MAX_INCLUDES:
            raise UnsupportedError(
                f"{chain[0]} includes more than {MAX_INCLUDES} files.",
                file=chain[0],
                remedy="Merge some of them.",
            )
        self.count += 1
        if path not in self.files:
            self.files[path] = self._read(path)
        name = f"{path} (included from {chain[0]})" if chain else str(path)
        text = decode(self.files[path], name)
        if other := formats.reader_for(text, path.suffix):
            return ConfigTree() if self.gathers else formats.parse_with(other, text, name, resolve=resolve)
        return parse_hocon(
            text,
            name,
            find=partial(self._find, path),
            load=partial(self.load, chain=(*chain, path)),
            refuse=partial(self.refuse, path) if self.refuse else None,
            resolve=resolve,
        )

    def _escapes(self, path: Path) -> bool:
        return self.folder is not None and not Path(os.path.realpath(path)).is_relative_to(self.folder)

    def _read(self, path: Path) -> bytes:
        if self._escapes(path):
            raise UntrustedError(
                f"{path} leads outside {self.folder}.", file=path, remedy="Replace it with the file itself."
            )
        try:
            return path.read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise NotFoundError(
                f"There is no config file at {path}.", file=path, remedy="Check the path."
            ) from error
        except OSError as error:
            raise StorageError(f"Cannot read the config file {path}: {error.strerror}.", file=path) from error

    def _find(self, source: Path, target: str) -> list[Path]:
        paths = self.recorded.get((source, target))
        if paths is None:
            paths = self._search(source, target)
        if any(map(self._escapes, paths)):
            _untrusted(source, target)
        paths = self.found.setdefault(source, {})[target] = [_locate(path) for path in paths]
        return paths

    def _search(self, source: Path, target: str) -> list[Path]:
        # Checked before looking, so that a stored file cannot list or probe the rest of the disk.
        if self._escapes(source.parent / target) or (self.folder and re.search(r"[*?].*\.\.[/\\]", target)):
            _untrusted(source, target)
        is_glob = "*" in target or "?" in target
        matches = glob.glob(target, root_dir=source.parent, recursive=True) if is_glob else [target]
        return [path for match in matches if (path := source.parent / match).is_file()]


def _recorded(folder: Path, includes: Includes) -> dict[tuple[Path, str], list[Path]]:
    try:
        return {
            (folder / source, target): [folder / name for name in names]
            for source, targets in includes.items()
            for target, names in targets.items()
        }
    except (AttributeError, TypeError) as error:
        raise CorruptError(
            f"The list of includes for {folder} is malformed.", file=folder, remedy="Use another copy."
        ) from error
