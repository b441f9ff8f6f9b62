"""`save`, `dump` and `dumps`, and the one write path that they share with `Run`."""

from __future__ import annotations

import dataclasses
import io
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from recordable import settings
from recordable.checkpoint import layout, strict_json
from recordable.checkpoint.access import location_of, storage_errors
from recordable.checkpoint.commit import Attempt
from recordable.checkpoint.files import Files
from recordable.checkpoint.layout import Rank
from recordable.checkpoint.manifest import FileInfo, StepInfo
from recordable.checkpoint.plan import CHUNK, File, Plan
from recordable.checkpoint.snapshot import Snapshots
from recordable.checkpoint.stream import write_stream
from recordable.checkpoint.writer import Reuse
from recordable.distributed.team import Team, team_for
from recordable.engine import joining
from recordable.engine.codec import codec_by_type, codec_for
from recordable.engine.encoder import Encoder, Job
from recordable.errors import CorruptError, StorageError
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
    run: StepInfo | None = None

    @property
    def class_name(self) -> str:
        obj = codec_for(type(self.obj)).unwrap(self.obj)
        return BARE_MAPPING if self.is_bare else full_classname(codec_for(type(obj)).stored_class(obj))

    def start(self, encoder: Encoder, bare_name: str = BARE_MAPPING) -> Callable[[list[File] | None], Plan]:
        """Give an encoder its roots. The result makes the plan, with the tensor files if they are laid out."""
        metadata = settings.current().metadata or {}
        if not isinstance(metadata, Mapping):
            raise TypeError(f"`metadata` is a dict, not a {type(metadata).__name__}.")
        metadata = strict_json.to_plain(strict_json.from_plain(metadata, "metadata"))
        if self.is_bare:
            root = encoder.add_bare_root(self.obj, bare_name)
        else:
            codec = codec_by_type(type(self.obj)) if self.ignores_own_save else None
            root = encoder.add_root(self.obj, codec=codec)
        generators = None
        if self.generators is not None:
            generators = encoder.add_root(self.generators, folder="generators").file

        def finish(tensor_files: list[File] | None) -> Plan:
            plan = encoder.finish(root, self.class_name, tensor_files)
            manifest = dataclasses.replace(
                plan.manifest, metadata=metadata, generators=generators, run=self.run
            )
            return Plan(plan.files, manifest)

        return finish

    def encode(self, encoder: Encoder, bare_name: str = BARE_MAPPING) -> Plan:
        return self.start(encoder, bare_name)(None)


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

    def __init__(
        self,
        content: Content,
        folder: Location,
        team: Team,
        *,
        lowest_number: int = 1,
        snapshots: Snapshots | None = None,
    ) -> None:
        self._started = time.perf_counter()
        self._folder, self._is_leader = folder, team.rank == 0

        def begin() -> tuple[Rank, bool]:
            with storage_errors(f"save {folder}"):
                attempt = Attempt.begin(
                    folder, None if settings.current().replace else content.class_name, lowest_number
                )
            return attempt.rank, attempt.folder_is_new

        self.attempt = Attempt(folder, *team.lead(begin))
        self._scratch = Scratch(self.attempt.staging.local_path)
        self.job = Job(self._scratch.make)
        self._plan: Plan | None = None  # It stays so if a later save overtakes this one meanwhile.
        with self._guarded():
            if team.is_collective:
                from recordable.distributed.planning import plan_together

                plan = plan_together(content.start, self.job, team)
            else:
                plan = content.encode(Encoder(self.job))
            self._plan = team.together(lambda: snapshots.take(plan)) if snapshots else plan

    def write(self, team: Team, reuse: Callable[[], Reuse | None] = lambda: None) -> bool:
        """Every rank writes its files, and then rank 0 commits. False if a later save overtook this one."""
        plan, self._plan = self._plan, None

        def write_own(plan: Plan) -> dict[str, FileInfo]:
            with storage_errors(f"save {self._folder}"):
                files = self.attempt.write(plan, reuse())
            self._scratch.clear()
            return files

        with self._guarded():
            if plan:
                return team.exchange(
                    lambda: write_own(plan), lambda written: [self._commit(plan, written)] * team.size
                )
        return False

    def _commit(self, plan: Plan, written: list[dict[str, FileInfo]]) -> bool:
        staging = self.attempt.staging
        of_others = {path: info for files in written[1:] for path, info in files.items()}
        with storage_errors(f"save {self._folder}"):
            try:
                Files(staging.store, [staging.path], of_others).find_all(of_others)
            except CorruptError:
                raise StorageError(
                    f"Rank 0 cannot see what the other ranks wrote to {self._folder}. Use a place that all share."
                ) from None
            manifest = self.attempt.commit(plan.manifest, written[0] | of_others)
        if not self.attempt.may_be_committed:
            return False
        log(
            f"Saved {self._folder}: {human_size(manifest.size)} in {time.perf_counter() - self._started:.2f} s"
        )
        return True

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Leave nothing behind if the block fails."""
        with ExitStack() as stack:
            stack.enter_context(storage_errors(f"save {self._folder}"))
            if self._is_leader:
                stack.enter_context(self.attempt.cleared_on_failure())
                stack.enter_context(self.attempt.unless_superseded())
            try:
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


def save_content(content: Content, where: Where, *, distributed: bool = False) -> None:
    folder = location_of(where)
    outer, local = joining.saving.get(), folder.local_path
    if outer and local and local.resolve().is_relative_to(outer.folder):
        _join(content, local, outer)
        return
    team = team_for(distributed)
    saving = Save(content, folder, team)
    saving.write(team)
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
    distributed: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Save an object as the checkpoint in a folder: atomically, durably and with checksums.

    Args:
        metadata: JSON values that `inspect` returns without loading anything.
        replace: Allow overwriting a checkpoint whose root has another class.
        pickle_fallback: Store with cloudpickle what cannot be stored otherwise.
        distributed: Save as a collective of all `torch.distributed` ranks, each writing its own share.
        storage_options: Passed to the fsspec file system of a URL.
    """
    settings.check_switches(distributed=distributed)
    with options(
        metadata=metadata, replace=replace, pickle_fallback=pickle_fallback, storage_options=storage_options
    ):
        save_content(Content(obj), where, distributed=distributed)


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
