"""The manifest: what a checkpoint consists of. Publishing it is the commit."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

import xxhash

from recordable.checkpoint import layout, strict_json
from recordable.errors import CorruptError, UnsupportedError
from stores import Location

T = TypeVar("T")

FORMAT = 1
BLOCK = 1 << 20
"""Each block of a file has its own checksum, so that any part can be read and checked alone."""

_DIGITS = 16
_ENVELOPE = re.compile(rb'\{"checksum": "([0-9a-f]{16})",')


def checksum(pieces: Iterable[bytes | memoryview]) -> str:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def block_count(size: int) -> int:
    return -(-size // BLOCK)


class FileInfo(NamedTuple):
    size: int
    checksums: str | None
    """The blocks' checksums, end to end. None for a file that no manifest vouches for."""

    def block(self, index: int) -> str:
        return (self.checksums or "")[index * _DIGITS : (index + 1) * _DIGITS]

    def accepts(self, index: int, pieces: Iterable[memoryview]) -> bool:
        return self.checksums is None or self.block(index) == checksum(pieces)


class Package(NamedTuple):
    distribution: str
    version: str


@dataclass(frozen=True)
class StepInfo:
    """What a `Run` adds to the manifest of a step."""

    step: int
    parent: int | None
    abandoned: Sequence[tuple[int, int]]
    """First and last sequence numbers of the stretches that the run went back over."""
    metrics: Mapping[str, float]
    metric: str | None = None
    mode: str | None = None


@dataclass(frozen=True)
class Manifest:
    root: str
    """The path of the root record's description."""
    root_class: str
    generators: str | None = None
    """The same for the random generators, which a `Run` stores beside the state."""
    files: Mapping[str, FileInfo] = field(default_factory=dict)
    empty_folders: Sequence[str] = ()
    classes: Sequence[str] = ()
    """Every name that loading all of it would import."""
    unvetted: Sequence[str] = ()
    """Those of them that were on no vetted list. For display only."""
    packages: Mapping[str, Package] = field(default_factory=dict)
    gaps: Sequence[str] = ()
    pickled: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    run: StepInfo | None = None
    created: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def size(self) -> int:
        return sum(info.size for info in self.files.values())

    def to_bytes(self) -> bytes:
        if stray := _stray_path([*self.files, *self.empty_folders]):
            raise UnsupportedError(f"{stray} is not a path that a checkpoint can hold. Rename or shorten it.")
        document = {
            "format": FORMAT,
            "created": self.created.isoformat(),
            "class": self.root_class,
            "root": self.root,
            "generators": self.generators,
            "metadata": strict_json.from_plain(self.metadata, "metadata"),
            "run": self.run and strict_json.from_plain(vars(self.run), "run"),
            "classes": list(self.classes),
            "unvetted": list(self.unvetted),
            "packages": {name: package._asdict() for name, package in self.packages.items()},
            "gaps": list(self.gaps),
            "pickled": list(self.pickled),
            "empty_folders": list(self.empty_folders),
            "files": {path: {"size": size, "xxh3": sums} for path, (size, sums) in self.files.items()},
        }
        return seal(strict_json.dumps(document, "The manifest"))

    @classmethod
    def from_bytes(cls, data: bytes | bytearray, name: str) -> Manifest:
        envelope = _ENVELOPE.match(data)
        if not envelope or envelope[1].decode() != checksum([memoryview(data)[envelope.end() :]]):
            raise damaged(name, "does not match its own checksum")
        try:
            document = strict_json.loads(data)
            check_format(document["format"], name)
            return _parse(document)
        except strict_json.MALFORMED as error:
            raise damaged(name, f"is malformed ({error!r})") from None

    @classmethod
    def read(cls, file: Location) -> Manifest:
        size = file.store.stat(file.path).size
        if size > strict_json.MAX_BYTES + 64:
            raise damaged(file, "is too large to be a manifest")
        return cls.from_bytes(file.read_bytes(size), str(file))


def seal(document: bytes) -> bytes:
    """Start a JSON object with the checksum of all that follows. Every format keeps this envelope."""
    return b'{"checksum": "%s",%s' % (checksum([document[1:]]).encode(), document[1:])


def damaged(file: object, fault: str) -> CorruptError:
    return CorruptError(f"{file} {fault}. Copy the checkpoint again from its source, or use an earlier one.")


def check_format(version: object, name: str) -> None:
    if _typed(version, int) < 1:
        raise ValueError(f"there is no format {version}")
    if _typed(version, int) > FORMAT:
        raise UnsupportedError(
            f"{name} has format {version}, and this release reads up to {FORMAT}. Upgrade recordable."
        )


def _typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _strings(value: object) -> list[str]:
    return [_typed(item, str) for item in _typed(value, list)]


def _stray_path(paths: Iterable[str]) -> str | None:
    for path in paths:
        if not layout.is_safe_path(path) or layout.is_ranked(path.partition("/")[0].lower()):
            return repr(path[:200])
    return None


def _parse(document: dict[str, Any]) -> Manifest:
    files = {
        path: FileInfo(_typed(info["size"], int), _typed(info["xxh3"], str))
        for path, info in document["files"].items()
    }
    for path, (size, checksums) in files.items():
        if size < 0 or len(checksums or "") != block_count(size) * _DIGITS:
            raise ValueError(f"the size and the checksums of {path} disagree")
    empty_folders = _strings(document["empty_folders"])
    if stray := _stray_path([*files, *empty_folders]):
        raise ValueError(f"the path {stray} is too long, or leads out of the checkpoint")
    run = None if document["run"] is None else _parse_step(strict_json.to_plain(document["run"]))
    if document["root"] not in files or document["generators"] not in (None, *files):
        raise ValueError("it does not list its root record")
    return Manifest(
        root=document["root"],
        root_class=_typed(document["class"], str),
        generators=document["generators"],
        files=files,
        empty_folders=empty_folders,
        classes=_strings(document["classes"]),
        unvetted=_strings(document["unvetted"]),
        packages={
            name: Package(_typed(each["distribution"], str), _typed(each["version"], str))
            for name, each in document["packages"].items()
        },
        gaps=_strings(document["gaps"]),
        pickled=_strings(document["pickled"]),
        metadata=_typed(strict_json.to_plain(document["metadata"]), dict),
        run=run,
        created=datetime.fromisoformat(document["created"]),
    )


def _parse_step(run: dict[str, Any]) -> StepInfo:
    for value in run["metrics"].values():
        if type(value) is not float:
            float(_typed(value, int))  # Steps are compared by it.
    return StepInfo(
        step=_typed(run["step"], int),
        parent=None if run["parent"] is None else _typed(run["parent"], int),
        abandoned=[(_typed(first, int), _typed(last, int)) for first, last in run["abandoned"]],
        metrics=run["metrics"],
        metric=None if run["metric"] is None else _typed(run["metric"], str),
        mode=None if run["mode"] is None else _typed(run["mode"], str),
    )
