"""`save`, `dump` and `dumps`, and the one write path that they share with `Run`.

A save goes straight through its stages: encode, partition (among ranks), pack, stamp, snapshot, write, commit.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from recordable.api.arguments import check_order, is_path, refuse_open_file
from recordable.api.forewarning import Forewarnings, warn_of_dropped_records
from recordable.api.stamp import stamp
from recordable.check import hooks
from recordable.checkpoint.commit import Transaction
from recordable.checkpoint.files import Files
from recordable.checkpoint.plan import CHUNK, File, WritePlan
from recordable.checkpoint.snapshot import Snapshots
from recordable.checkpoint.stream import write_stream
from recordable.checkpoint.task import shielded
from recordable.checkpoint.where import locate
from recordable.checkpoint.writer import Reuse
from recordable.distributed import collective_for
from recordable.distributed.collective import Collective
from recordable.distributed.partition import partition
from recordable.engine import nested_calls
from recordable.engine.collector import uncollected
from recordable.engine.context import SaveContext
from recordable.engine.encode import BARE_MAPPING, Content, encode
from recordable.engine.pack import pack
from recordable.errors import CorruptError, StorageError, storage_errors
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.format.manifest import FileInfo, Manifest
from recordable.logs import human_size, log
from recordable.settings import BinaryFile, Options, Where, check_switches, resolve
from recordable.tracebacks import short_traceback
from stores import Location
from stores.system import native

_ROOM_FOR_NAMES = 120


class Scratch:
    """Local folders for the `save` methods that users write. Nothing is created until one asks."""

    def __init__(self, inside: Path | None = None) -> None:
        # A user's code gets a plain path, which Windows limits. If that leaves it too little, TMPDIR will do.
        deep = f"{inside}/{'x' * _ROOM_FOR_NAMES}"
        self._inside = inside if native(deep) == deep else None
        self._made: list[Path] = []

    def make(self) -> Path:
        self._made.append(Path(tempfile.mkdtemp(prefix=".recordable-", dir=self._inside)).resolve())
        return self._made[-1]

    def clear(self) -> None:
        while self._made:
            shutil.rmtree(self._made.pop(), ignore_errors=True)


class Extras:
    """What a `Run` adds to the second half of a save. These are the defaults, which add nothing."""

    def reuse(self) -> Reuse | None:
        return None

    def look_at(self, file: File, offset: int, block: memoryview) -> None:
        """On each rank, for each block that it writes."""

    def findings(self) -> Any:
        """What this rank has to tell `complete` of those."""

    def complete(self, manifest: Manifest, findings: Sequence[Any]) -> Manifest:
        """On rank 0, just before the commit, which it may still refuse."""
        return manifest


class PendingSave:
    """One save in two halves. `finish` touches none of the user's objects, so another thread may call it."""

    def __init__(
        self,
        content: Content,
        folder: Location,
        options: Options,
        collective: Collective,
        *,
        lowest_number: int = 1,
        snapshots: Snapshots | None = None,
    ) -> None:
        self._started = time.perf_counter()
        self._folder, self._is_rank0 = folder, collective.rank == 0
        self._reported = storage_errors(f"save {folder}")
        """Decorates a stage, so that another rank hears of its failure as a `StorageError` too."""
        root_class = None if options.replace else content.class_name
        begin = functools.partial(_begin, folder, root_class, lowest_number)
        save_id, is_new, earlier = collective.on_rank0(self._reported(shielded), begin)
        self.transaction = Transaction(folder, save_id, is_new)
        self._scratch = Scratch(self.transaction.staging.local_path)
        self.context = SaveContext(options, self._scratch.make, collective.is_collective, collective.rank)
        self._plan: WritePlan | None = None  # It stays so if a later save overtakes this one meanwhile.
        self.snapshot: memoryview | None = None
        self._is_cancelled = False
        self._summary = ""
        with self._guarded():
            with uncollected():
                plan, records = _planned(content, self.context, collective)
            if earlier:  # Before anything is lost, so that a program may turn the warning into an error.
                collective.on_rank0(warn_of_dropped_records, folder, earlier, records)
            plan = collective.on_all(lambda: stamp(plan, self.context) if self._is_rank0 else plan)
            if snapshots:
                plan, self.snapshot = collective.on_all(snapshots.take, plan)
            self._plan = plan

    def cancel(self) -> None:
        """Call it before the state may change under a save with no snapshot. Nothing read later is committed."""
        self._is_cancelled = True

    def discard(self) -> None:
        """In place of `finish`."""
        self._scratch.clear()
        self.transaction.discard()

    def finish(self, collective: Collective, extras: Extras | None = None) -> bool:
        """Every rank writes its files, and then rank 0 commits. False if a later save overtook this one."""
        plan, self._plan, extras = self._plan, None, extras or Extras()
        with self._guarded():
            if plan:
                files = collective.on_all(self._reported(self._write), plan, extras)
                written = collective.gather((files, extras.findings()))
                return collective.on_rank0(self._reported(self._commit), plan.manifest, written, extras)
        return False

    def log(self) -> None:
        """After `finish`, on the thread that waited for it, which a signal may have caught with the log's lock."""
        if self._summary:
            log(self._summary)

    def _write(self, plan: WritePlan, extras: Extras) -> dict[str, FileInfo]:
        def watch(file: File, offset: int, block: memoryview) -> None:
            self._check_wanted()
            extras.look_at(file, offset, block)

        files = self.transaction.write(plan, extras.reuse(), watch)
        self._check_wanted()
        self._scratch.clear()
        return files

    def _check_wanted(self) -> None:
        if self._is_cancelled:
            raise StorageError(f"The save of {self._folder} was interrupted.", file=self._folder)

    def _commit(
        self, manifest: Manifest, written: list[tuple[dict[str, FileInfo], Any]], extras: Extras
    ) -> bool:
        staging = self.transaction.staging
        if of_others := {path: info for files, _ in written[1:] for path, info in files.items()}:
            try:
                Files(staging.store, [staging.path], of_others).find_all(of_others)
            except CorruptError:
                problem = f"Rank 0 cannot see what the other ranks wrote to {self._folder}."
                raise StorageError(problem, file=self._folder, remedy="Use a place that all share.") from None
        manifest = extras.complete(manifest, [findings for _, findings in written])
        manifest = self.transaction.commit(manifest, written[0][0] | of_others)
        if self.transaction.may_be_committed:
            seconds = time.perf_counter() - self._started
            self._summary = f"Saved {self._folder}: {human_size(manifest.size)} in {seconds:.2f} s"
        return self.transaction.may_be_committed

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Leave nothing behind if the block fails."""
        with ExitStack() as stack:
            stack.enter_context(storage_errors(f"save {self._folder}"))
            if self._is_rank0:
                stack.enter_context(self.transaction.cleared_on_failure())
                stack.enter_context(self.transaction.unless_superseded())
            try:
                yield
            except BaseException:
                self._scratch.clear()
                raise


def _planned(content: Content, context: SaveContext, collective: Collective) -> tuple[WritePlan, list[str]]:
    """Return this rank's files, and the paths of the records."""
    encoded = collective.on_all(encode, content, context)
    return partition(encoded, collective) if collective.is_collective else (pack(encoded), encoded.records())


def _begin(folder: Location, root_class: str | None, lowest_number: int) -> tuple[SaveId, bool, list[str]]:
    """Return what another rank needs to take part in a new transaction, and the records that it will supersede."""
    transaction = Transaction.begin(folder, root_class, lowest_number)
    files = transaction.guarded.files if transaction.guarded else ()
    return transaction.save_id, transaction.folder_is_new, list(filter(layout.is_record, files))


def save_content(content: Content, where: Where, *, distributed: bool = False, **keywords: Any) -> None:
    options = resolve(**keywords)
    folder, outer = locate(where, options.storage_options), nested_calls.saving.get()
    if outer and (local := folder.local_path) and local.resolve().is_relative_to(outer.folder):
        options = dataclasses.replace(options, pickle_fallback=options.nested_pickle_fallback)
        _save_nested(content, local, options, outer)
        return
    collective = collective_for(distributed)
    with uncollected():  # Until the plan is freed, or the collector would go through all of it.
        pending = PendingSave(content, hooks.destination(folder), options, collective)
        shielded(lambda: pending.finish(collective), pending.cancel)
    pending.log()
    Forewarnings().after_encoding(pending.context)


def _save_nested(content: Content, folder: Path, options: Options, outer: nested_calls.OuterSave) -> None:
    """Write plain files. The outer save checksums and commits them with the rest."""
    if content.bare_name and (count := len(list(folder.glob(f"{BARE_MAPPING}*{layout.RECORD_SUFFIX}")))):
        content = dataclasses.replace(content, bare_name=f"{BARE_MAPPING}-{count + 1}")
    with uncollected():
        plan = pack(
            encode(content, dataclasses.replace(outer.context, options=options), nested_at=outer.place)
        )
    buffer = memoryview(bytearray(CHUNK))
    for name in layout.folders_above(file.path for file in plan.files) | {"", *plan.manifest.empty_folders}:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for file in plan.files:
        with (folder / file.path).open("wb") as output:
            for chunk in file.chunks(buffer):
                output.write(chunk)


@short_traceback
def save(
    obj: object,
    where: Where,
    *,
    metadata: Mapping[str, object] | None = None,
    replace: bool | None = None,
    pickle_fallback: bool | None = None,
    code: bool | None = None,
    distributed: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Save an object as the checkpoint in a folder: atomically, durably and with checksums.

    If the save fails or is killed, the checkpoint that was in the folder stays as it was.

    Args:
        obj: A module, an optimizer, a tensor, a plain value, or any nesting of those.
        where: A local path or an fsspec URL, such as "gs://bucket/exp".
        metadata: JSON values that `inspect` returns without loading anything.
        replace: Allow overwriting a checkpoint whose root has another class, and drop its entries in silence.
        pickle_fallback: Store with cloudpickle the values that cannot be stored otherwise.
        code: Also store the source of your own modules that the classes need, and a requirements.txt.
        distributed: Save on all `torch.distributed` ranks together, each writing its own share.
        storage_options: Passed to the fsspec file system of a URL.

    Raises:
        UnsupportedError: A value cannot be stored.
        MismatchError: The folder holds a run, or a checkpoint of another class and `replace` is not set.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save({"model": torch.nn.Linear(4, 2), "step": 100}, "exp")
        >>> recordable.load("exp")["step"]
        100
    """
    check_order("save(obj, where)", obj, where, is_path)
    refuse_open_file(where, "save", "dump")
    check_switches(distributed=distributed)
    keywords = {"metadata": metadata, "replace": replace, "pickle_fallback": pickle_fallback, "code": code}
    save_content(Content(obj), where, distributed=distributed, storage_options=storage_options, **keywords)


@short_traceback
def dump(
    obj: object,
    file: BinaryFile,
    *,
    metadata: Mapping[str, object] | None = None,
    pickle_fallback: bool | None = None,
) -> None:
    """Write an object to an open binary file, with the encoding and the checksums of `save`.

    Args:
        obj: Anything that `save` takes.
        file: A file opened with "wb". Several objects may be written to it in turn.
        metadata: JSON values that `inspect` returns without loading anything.
        pickle_fallback: Store with cloudpickle the values that cannot be stored otherwise.

    Raises:
        UnsupportedError: A value cannot be stored.
        StorageError: The file could not be written.

    Example:
        >>> with open("state.bin", "wb") as file:
        ...     recordable.dump({"weight": torch.ones(2)}, file)
        >>> with open("state.bin", "rb") as file:
        ...     recordable.loads(file)
        {'weight': tensor([1., 1.])}
    """
    check_order("dump(obj, file)", obj, file, lambda each: hasattr(each, "write"))
    if not hasattr(file, "write") or isinstance(file, io.TextIOBase):
        raise TypeError("`dump` writes to a file opened with 'wb'. To write to a path, use `save`.")
    scratch = Scratch()
    context = SaveContext(resolve(metadata=metadata, pickle_fallback=pickle_fallback), scratch.make)
    try:
        with storage_errors("write the stream"):
            with uncollected():
                plan = pack(encode(Content(obj), context))
            write_stream(stamp(plan, context), cast(BinaryIO, file))
    finally:
        scratch.clear()
    Forewarnings().after_encoding(context)


@short_traceback
def dumps(
    obj: object, *, metadata: Mapping[str, object] | None = None, pickle_fallback: bool | None = None
) -> bytes:
    """Encode an object as bytes, with the checksums of `save`.

    Args:
        obj: Anything that `save` takes.
        metadata: JSON values that `inspect` returns without loading anything.
        pickle_fallback: Store with cloudpickle the values that cannot be stored otherwise.

    Returns:
        The bytes that `dump` would write. `loads` reads them.

    Raises:
        UnsupportedError: A value cannot be stored.

    Example:
        >>> recordable.loads(recordable.dumps({"weight": torch.ones(2)}))
        {'weight': tensor([1., 1.])}
    """
    stream = io.BytesIO()
    dump(obj, stream, metadata=metadata, pickle_fallback=pickle_fallback)
    return stream.getvalue()
