"""`save`, `dump` and `dumps`, and the one write path that they share with `Run`."""

from __future__ import annotations

import dataclasses
import io
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from recordable import settings
from recordable.checkpoint import layout, strict_json
from recordable.checkpoint.commit import Attempt
from recordable.checkpoint.manifest import Manifest
from recordable.checkpoint.plan import CHUNK, Plan
from recordable.checkpoint.reader import location_of, storage_errors
from recordable.checkpoint.stream import write_stream
from recordable.checkpoint.writer import Reuse
from recordable.engine import joining
from recordable.engine.codec import codec_by_type, codec_for
from recordable.engine.encoder import Encoder, Job
from recordable.feedback import human_size, log, warn
from recordable.names import full_classname
from recordable.settings import Where, options
from stores import Location

BARE_MAPPING = "mapping"
"""The name of the record, and the class in the manifest, of entries saved with no class folder around them."""


@dataclass(frozen=True)
class Content:
    """What to save."""

    obj: Any
    is_bare: bool = False
    ignores_own_save: bool = False
    """For `super().save()`, which asks for the built-in way."""
    generators: object = None

    @property
    def class_name(self) -> str:
        obj = codec_for(type(self.obj)).unwrap(self.obj)
        return BARE_MAPPING if self.is_bare else full_classname(codec_for(type(obj)).stored_class(obj))

    def encode(self, encoder: Encoder, bare_name: str = BARE_MAPPING) -> Plan:
        metadata = settings.current().metadata or {}
        if not isinstance(metadata, Mapping):
            raise TypeError(f"`metadata` is a dict, not a {type(metadata).__name__}.")
        metadata = strict_json.to_plain(strict_json.from_plain(metadata, "metadata"))
        if self.is_bare:
            root = encoder.add_bare_root(self.obj, bare_name)
        else:
            root = encoder.add_root(
                self.obj, codec=codec_by_type(type(self.obj)) if self.ignores_own_save else None
            )
        generators = None
        if self.generators is not None:
            generators = encoder.add_root(self.generators, folder="generators").file
        plan = encoder.finish(root, self.class_name)
        return Plan(plan.files, dataclasses.replace(plan.manifest, metadata=metadata, generators=generators))


class Scratch:
    """Local folders for the `save` methods that users write. Nothing is created until one asks."""

    def __init__(self, inside: Path | None = None) -> None:
        self._inside = inside
        self._made: list[Path] = []

    def make(self) -> Path:
        self._made.append(Path(tempfile.mkdtemp(prefix=".recordable-", dir=self._inside)).resolve())
        return self._made[-1]

    def clear(self) -> None:
        while self._made:
            shutil.rmtree(self._made.pop(), ignore_errors=True)


class Save:
    """One save in two halves. `write` touches none of the user's objects, so another thread may call it."""

    def __init__(self, content: Content, folder: Location, lowest_number: int = 1) -> None:
        self._started = time.perf_counter()
        with storage_errors(f"save {folder}"):
            root_class = None if settings.current().replace else content.class_name
            self.attempt = Attempt.begin(folder, root_class, lowest_number)
        self._scratch = Scratch(self.attempt.staging.local_path)
        self.job = Job(self._scratch.make)
        self.plan: Plan | None = None
        """None if a later save overtook this one while it was being encoded."""
        with self.guarded():
            self.plan = content.encode(Encoder(self.job))

    def write(self, reuse: Reuse | None = None) -> Manifest | None:
        with self.guarded():
            if self.plan:
                files = self.attempt.write(self.plan, reuse)
                self._scratch.clear()
                manifest = self.attempt.commit(self.plan.manifest, files)
                seconds = time.perf_counter() - self._started
                log(f"Saved {self.attempt.folder}: {human_size(manifest.size)} in {seconds:.2f} s")
                return manifest
        self._scratch.clear()
        return None

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Leave nothing behind if the block fails."""
        attempt = self.attempt
        try:
            with (
                storage_errors(f"save {attempt.folder}"),
                attempt.cleared_on_failure(),
                attempt.unless_superseded(),
            ):
                yield
        except BaseException:
            self._scratch.clear()
            raise


def warn_of_gaps(gaps: Mapping[str, str]) -> None:
    if gaps:
        listed = "; ".join(f"{place} ({reason})" for place, reason in list(gaps.items())[:10])
        warn(
            f"Saved without {listed}{f' and {len(gaps) - 10} more' if len(gaps) > 10 else ''}. `restore` keeps "
            "the live values, and `load` needs them in `provide=`. Use named functions, or pickle_fallback=True."
        )


def save_content(content: Content, where: Where) -> None:
    folder = location_of(where)
    outer, local = joining.saving.get(), folder.local_path
    if outer and local and local.resolve().is_relative_to(outer.folder):
        _join(content, local, outer)
        return
    saving = Save(content, folder)
    saving.write()
    warn_of_gaps(saving.job.gaps)


def _join(content: Content, folder: Path, outer: joining.Saving) -> None:
    """Write plain files. The outer save checksums and commits them with the rest."""
    count = len(list(folder.glob(f"{BARE_MAPPING}*{layout.RECORD_SUFFIX}")))
    plan = content.encode(
        Encoder(outer.job, joined_at=outer.place), BARE_MAPPING + (f"-{count + 1}" * bool(count))
    )
    buffer = memoryview(bytearray(CHUNK))
    for name in layout.folders_above(file.path for file in plan.files) | {"", *plan.manifest.empty_folders}:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for file in plan.files:
        with (folder / file.path).open("wb") as output:
            for chunk in file.chunks(buffer):
                output.write(chunk)


def save(
    obj: object,
    where: Where,
    *,
    metadata: Mapping[str, object] | None = None,
    replace: bool | None = None,
    pickle_fallback: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Save an object as the checkpoint in a folder: atomically, durably and with checksums.

    Args:
        metadata: JSON values that `inspect` returns without loading anything.
        replace: Allow overwriting a checkpoint whose root has another class.
        pickle_fallback: Store with cloudpickle what cannot be stored otherwise.
        storage_options: Passed to the fsspec file system of a URL.
    """
    with options(
        metadata=metadata, replace=replace, pickle_fallback=pickle_fallback, storage_options=storage_options
    ):
        save_content(Content(obj), where)


def dump(
    obj: object,
    file: BinaryIO,
    *,
    metadata: Mapping[str, object] | None = None,
    pickle_fallback: bool | None = None,
) -> None:
    """Write an object to an open binary file, with the encoding and the checksums of `save`."""
    if not hasattr(file, "write") or isinstance(file, io.TextIOBase):
        raise TypeError("`dump` writes to a file opened with 'wb'. To write to a path, use `save`.")
    scratch = Scratch()
    job = Job(scratch.make)
    try:
        with options(metadata=metadata, pickle_fallback=pickle_fallback), storage_errors("write the stream"):
            write_stream(Content(obj).encode(Encoder(job)), file)
    finally:
        scratch.clear()
    warn_of_gaps(job.gaps)


def dumps(
    obj: object, *, metadata: Mapping[str, object] | None = None, pickle_fallback: bool | None = None
) -> bytes:
    """The bytes that `dump` would write."""
    stream = io.BytesIO()
    dump(obj, stream, metadata=metadata, pickle_fallback=pickle_fallback)
    return stream.getvalue()
