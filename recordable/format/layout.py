"""The names inside a checkpoint folder."""

from __future__ import annotations

import itertools
import posixpath
import re
import secrets
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

import xxhash

from stores import Entry

RECORD = "record.json"
"""A built-in record's description, inside its class folder."""

RECORD_SUFFIX = "." + RECORD
"""The description of a record that wrote its own files lies beside its class folder, under this ending."""

GENERATORS = "generators"
"""The folder of the global RNG state, in a run's step."""

HOLDERS = f"ranks/holders/builtins.list/{RECORD}"
"""After a save by ranks that held different things, the record that says which held what."""

CODE = "recordable.code"
"""The folder of the stored source. The dot keeps any import from reaching it."""

REQUIREMENTS = "requirements.txt"

MAX_PATH = 4096
"""The most characters in a path inside a checkpoint."""

_SAVE_ID = r"([0-9]{6}|[1-9][0-9]{6,17})-([0-9a-f]{4,32})"
_MANIFEST = re.compile(rf"manifest-{_SAVE_ID}\.json")
_OF_A_SAVE = re.compile(rf"(?:manifest|save|retired)-{_SAVE_ID}(?:\.json(?:\.tmp)?)?")
_STEP = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,17})")
_CLASS_FOLDER = re.compile(r"([\w<>-]+\.)+[^\W\da-z]\w*")
_PORTABLE = re.compile(r"\w(?:[\w.+@=, -]*[\w+@=-])?", re.ASCII)
_UNSAFE = re.compile(r"[\\\x00\ud800-\udfff]|(^|/)[A-Za-z]:")
_RESERVED = re.compile(
    rf"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.(json|safetensors|conf)|{_OF_A_SAVE.pattern}|{_STEP.pattern}"
    f"|{re.escape(CODE)}",
    re.IGNORECASE,
)


class SaveId(NamedTuple):
    """Orders the saves into one folder. The manifest of the highest id is the checkpoint."""

    number: int
    id: str

    @classmethod
    def new(cls, number: int) -> SaveId:
        return cls(number, secrets.token_hex(4))

    def __str__(self) -> str:
        return f"{self.number:06d}-{self.id}"

    @property
    def manifest(self) -> str:
        return f"manifest-{self}.json"

    @property
    def draft(self) -> str:
        """The manifest before it is published. A copy has an empty one all along, to show that it is unfinished."""
        return f"{self.manifest}.tmp"

    @property
    def staging(self) -> str:
        return f"save-{self}"

    @property
    def retired(self) -> str:
        """A manifest that no longer counts, kept until the files that it lists are gone."""
        return f"retired-{self}.json"


def _save_ids(pattern: re.Pattern[str], entries: Iterable[Entry]) -> list[SaveId]:
    matches = (pattern.fullmatch(entry.name) for entry in entries)
    return sorted({SaveId(int(match[1]), match[2]) for match in matches if match})


def all_saves(entries: Iterable[Entry]) -> list[SaveId]:
    """Every save that left a trace, lowest first."""
    return _save_ids(_OF_A_SAVE, entries)


def committed_save(entries: Iterable[Entry]) -> SaveId | None:
    return max(_save_ids(_MANIFEST, entries), default=None)


def belongs_to_a_save(name: str) -> bool:
    return _OF_A_SAVE.fullmatch(name) is not None


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_numbers(entries: Iterable[Entry]) -> list[int]:
    return sorted(int(match[1]) for entry in entries if (match := _STEP.fullmatch(entry.name)))


def resolve(record: str, relative: str) -> str:
    """Return the path in the checkpoint of a file that a record mentions."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(record), relative))


def rank_folder(rank: int) -> str:
    """For the state that each rank of a distributed job has for itself."""
    return f"ranks/{rank:06d}"


def rank_record(rank: int) -> str:
    return f"{rank_folder(rank)}/builtins.list/{RECORD}"


def rank_records(paths: Container[str]) -> list[str]:
    """One for each rank that took part in a save; none if a single process made it."""
    return list(itertools.takewhile(paths.__contains__, map(rank_record, itertools.count())))


def folder_name(key: Hashable, longest: int = 64) -> str:
    """The key itself where every file system accepts it, else something like it with a digest."""
    text = str(key) if isinstance(key, str | int | float | tuple) else type(key).__name__
    if len(text) <= longest and _PORTABLE.fullmatch(text) and not _RESERVED.fullmatch(text):
        return text
    digest = xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', text)[: longest - 9]}~{digest}"


def folder_for_class(name: str) -> str:
    return folder_name(name, longest=200)


def is_safe_path(path: str) -> bool:
    """Whether a relative path stays below its folder on every operating system."""
    return len(path) <= MAX_PATH and not _UNSAFE.search(path) and {"", ".", ".."}.isdisjoint(path.split("/"))


def folders_above(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)) and path not in folders:
            folders.add(path)
    return folders


def is_record(path: str) -> bool:
    return posixpath.basename(path) == RECORD or path.endswith(RECORD_SUFFIX)


def records_of(class_folder: str, paths: Container[str]) -> list[str]:
    """The record whose class folder this is, if there is one."""
    return [path for path in (class_folder + RECORD_SUFFIX, f"{class_folder}/{RECORD}") if path in paths][:1]


def records_in(folder: str, paths: Iterable[str]) -> list[str]:
    """The records whose class folder lies directly in `folder`; those that saved themselves come first."""
    pattern = re.compile(re.escape(f"{folder}/" if folder else "") + r"[^/]+[./]record\.json")
    return sorted(filter(pattern.fullmatch, paths), key=lambda path: (path.count("/"), path))


def class_folder(record: str) -> str:
    return record.removesuffix(RECORD_SUFFIX) if record.endswith(RECORD_SUFFIX) else posixpath.dirname(record)


def class_name(record: str) -> str:
    """The class that a record's folder is named after, as `folder_name` spells it."""
    return posixpath.basename(class_folder(record))


def is_class_folder(name: str) -> bool:
    return _CLASS_FOLDER.fullmatch(name) is not None
