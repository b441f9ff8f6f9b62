"""The manifest: what a checkpoint consists of. Publishing it is the commit."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from types import NoneType
from typing import Any, NamedTuple

import xxhash

from recordable.errors import CorruptError, UnsupportedError, damaged
from recordable.format import layout, strict_json
from recordable.format.strict_json import Form
from stores import Location

FORMAT = 1
BLOCK = 1 << 20
"""Each block of a file has its own checksum, so that any part can be read and checked alone."""

_DIGITS = 16
_TEXT, _WHOLE = (str, NoneType), (int, NoneType)
_FIELDS: dict[str, Form] = {
    "created": str,
    "class": str,
    "root": str,
    "generators": _TEXT,
    "metadata": dict,
    "run": (
        NoneType,
        {
            "step": int,
            "parent": _WHOLE,
            "abandoned": [[int, int]],
            "metrics": dict,
            "metric": _TEXT,
            "mode": _TEXT,
        },
    ),
    "classes": [str],
    "unvetted": [str],
    "packages": {str: {"distribution": str, "version": str}},
    "gaps": [str],
    "pickled": [str],
    "empty_folders": [str],
    "files": {str: {"size": int, "xxh3": str}},
}
_LATER_FIELDS: dict[str, Form] = {
    "provenance": {"commit": _TEXT, "dirty": (bool, NoneType), "script": _TEXT, "python": _TEXT},
    "sources": {str: str},
    "code": {"without": [str]},
    "external": [str],
}
"""Release 1.0 wrote none of these, nor of those below."""
_LATER_STEP_FIELDS: dict[str, Form] = {
    "settings": {str: str},
    "id": str,
    "writers": [[int, int, str]],
    "forked": bool,
    "lost": [int],
    "best": [int],
    "healthy": bool,
    "nan": [str],
}
"""Each is left out where it has its default."""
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


class Provenance(NamedTuple):
    """The program that saved. Each field is None where it is not known."""

    commit: str | None = None
    dirty: bool | None = None
    script: str | None = None
    python: str | None = None


class Code(NamedTuple):
    without: Sequence[str]
    """The user's classes and functions that the stored source does not provide."""


class WriterSpan(NamedTuple):
    """The saves of one writer in a row: the first and last sequence number, and the writer's id."""

    first: int
    last: int
    writer: str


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
    settings: Mapping[str, str] = field(default_factory=dict)
    """Digests of settings as the script built them, by digests of their paths. Release 1.0 stored none."""
    id: str | None = None
    """Of the run. Release 1.0 stored none, nor any of the fields below."""
    writers: Sequence[WriterSpan] = ()
    """Those of the latest jobs that led to this step, oldest first. The last ends with this step."""
    forked: bool = False
    """Whether the run has ever gone on in two ways, so that its folder may hold steps of other `writers`."""
    lost: Sequence[int] = ()
    """The steps that had lost their manifest by then."""
    best: Sequence[int] = ()
    """The steps in its folder that were being kept as the best."""
    healthy: bool = True
    nan: Sequence[str] | None = None
    """The tensors that hold a NaN. Of an unhealthy step, some of those that make it so."""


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
    """Those of them that were not on the default allowlist. For display only."""
    packages: Mapping[str, Package] = field(default_factory=dict)
    gaps: Sequence[str] = ()
    pickled: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    run: StepInfo | None = None
    provenance: Provenance | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    """A digest of the source of each of the user's own `classes`."""
    code: Code | None = None
    """If it holds source code."""
    external: Sequence[str] = ()
    """The places of the objects that depend on files outside it."""
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    stored: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The JSON that it was read from. Writing it again keeps the fields that a later release has added."""

    @property
    def size(self) -> int:
        return sum(info.size for info in self.files.values())

    def to_bytes(self) -> bytes:
        if stray := _stray_path([*self.files, *self.empty_folders]):
            raise UnsupportedError(
                f"{stray} is not a path that a checkpoint can hold.",
                file=stray,
                remedy="Rename or shorten it.",
            )
        later = {
            "provenance": self.provenance and self.provenance._asdict(),
            "sources": dict(self.sources),
            "code": self.code and self.code._asdict(),
            "external": list(self.external),
        }
        document = {
            "format": FORMAT,
            "created": self.created.isoformat(),
            "class": self.root_class,
            "root": self.root,
            "generators": self.generators,
            "metadata": strict_json.from_plain(self.metadata, "metadata"),
            "run": self.run and strict_json.from_plain(_step_fields(self.run), "run"),
            "classes": list(self.classes),
            "unvetted": list(self.unvetted),
            "packages": {name: package._asdict() for name, package in self.packages.items()},
            "gaps": list(self.gaps),
            "pickled": list(self.pickled),
            **{name: value for name, value in later.items() if value},
            "empty_folders": list(self.empty_folders),
            "files": {path: {"size": size, "xxh3": sums} for path, (size, sums) in self.files.items()},
        }
        return seal(strict_json.dumps(_with_unknown_fields(document, self.stored), "The manifest"))

    @classmethod
    def from_bytes(cls, data: bytes | bytearray, name: str) -> Manifest:
        envelope = _ENVELOPE.match(data)
        if not envelope or envelope[1].decode() != checksum([memoryview(data)[envelope.end() :]]):
            raise damaged(name, "does not match its own checksum")
        try:
            document = strict_json.loads(data)
            check_format(document, "format", name)
            return _parse(document)
        except ValueError as error:
            raise damaged(name, f"is malformed ({error})") from None

    @classmethod
    def read(cls, file: Location) -> Manifest:
        # The start of a long file fails the checksum too, as does an answer that the network has cut short.
        with suppress(CorruptError):
            if start := file.store.peek(file.path):
                return cls.from_bytes(start, str(file))
        size = file.store.stat(file.path).size
        if size > strict_json.MAX_BYTES + 64:
            raise damaged(file, "is too large to be a manifest")
        return cls.from_bytes(file.read_bytes(size), str(file))


def seal(document: bytes) -> bytes:
    """Start a JSON object with the checksum of all that follows. Every format keeps this envelope."""
    return b'{"checksum": "%s",%s' % (checksum([document[1:]]).encode(), document[1:])


def check_format(document: Any, field: str, name: str) -> None:
    """Before anything else is looked at, since a later format may have changed all of it."""
    if not strict_json.conforms(document, {field: int}) or document[field] < 1:
        raise damaged(name, "is malformed (it names no format)")
    if document[field] > FORMAT:
        raise UnsupportedError(
            f"{name} has format {document[field]}, and this release reads up to {FORMAT}.",
            file=name,
            remedy="Upgrade recordable.",
        )


def _with_unknown_fields(document: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """They may be at the top, in `run`, `provenance` and `code`, and in the entry of a file or a package."""
    if not stored:
        return document
    known = (*_FIELDS, *_LATER_FIELDS, "checksum")
    merged = document | {name: value for name, value in stored.items() if name not in known}
    for name in filter(document.get, ("run", "provenance", "code")):
        merged[name] = (stored.get(name) or {}) | document[name]
    for table in ("files", "packages"):
        merged[table] = {key: stored[table].get(key, {}) | each for key, each in document[table].items()}
    return merged


def _stray_path(paths: Iterable[str]) -> str | None:
    for path in paths:
        if not layout.is_safe_path(path) or layout.belongs_to_a_save(path.partition("/")[0].lower()):
            return repr(path[:200])
    return None


def _parse(document: dict[str, Any]) -> Manifest:
    """Raises only `ValueError`."""
    for name, form in (_FIELDS | {n: form for n, form in _LATER_FIELDS.items() if n in document}).items():
        if not strict_json.conforms(document, {name: form}):
            raise ValueError(f"its {name!r} is missing or has another form")
    files = {path: FileInfo(info["size"], info["xxh3"]) for path, info in document["files"].items()}
    for path, (size, checksums) in files.items():
        if size < 0 or len(checksums or "") != block_count(size) * _DIGITS:
            raise ValueError(f"the size and the checksums of {path} disagree")
    if stray := _stray_path([*files, *document["empty_folders"]]):
        raise ValueError(f"the path {stray} is too long, or leads out of the checkpoint")
    if document["root"] not in files or document["generators"] not in (None, *files):
        raise ValueError("it does not list its root record")
    if not isinstance(metadata := strict_json.to_plain(document["metadata"]), dict):
        raise ValueError("its metadata is no object")
    packages = {name: Package(p["distribution"], p["version"]) for name, p in document["packages"].items()}
    as_stored = ("root", "generators", "empty_folders", "classes", "unvetted", "gaps", "pickled")
    provenance, code = document.get("provenance"), document.get("code")
    return Manifest(
        root_class=document["class"],
        files=files,
        packages=packages,
        metadata=metadata,
        run=document["run"] and _parse_step(document["run"]),
        provenance=provenance and Provenance(*map(provenance.get, Provenance._fields)),
        sources=document.get("sources", {}),
        code=code and Code(code["without"]),
        external=document.get("external", ()),
        created=datetime.fromisoformat(document["created"]),
        stored=document,
        **{name: document[name] for name in as_stored},
    )


def _step_fields(step: StepInfo) -> dict[str, Any]:
    blank = vars(StepInfo(0, None, (), {}))
    return {
        name: value
        for name, value in vars(step).items()
        if name not in _LATER_STEP_FIELDS or value != blank[name]
    }


def _parse_step(run: dict[str, Any]) -> StepInfo:
    metrics = strict_json.to_plain(run["metrics"])
    if not strict_json.conforms(metrics, {str: (int, float)}) or any(
        type(value) is int and abs(value) > sys.float_info.max for value in metrics.values()
    ):
        raise ValueError("a metric is no number that steps can be compared by")
    abandoned = [(first, last) for first, last in run["abandoned"]]
    later = {name: run[name] for name in _LATER_STEP_FIELDS if name in run}
    for name, value in later.items():
        if not strict_json.conforms(value, _LATER_STEP_FIELDS[name]):
            raise ValueError(f"the {name!r} of its step has another form")
    later["writers"] = tuple(WriterSpan(*each) for each in later.get("writers", ()))
    return StepInfo(run["step"], run["parent"], abandoned, metrics, run["metric"], run["mode"], **later)
