"""Open the checkpoint that a location means, and read it as it was at one moment."""

from __future__ import annotations

import dataclasses
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from recordable.api import foreign
from recordable.check import hooks
from recordable.checkpoint import folders
from recordable.checkpoint.handle import Checkpoint, Commit
from recordable.checkpoint.legacy import has_records, open_legacy, partly_copied
from recordable.engine import nested_calls
from recordable.engine.context import LoadContext
from recordable.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    RebuildError,
    RecordableError,
    StorageError,
    is_unexpected,
    storage_error,
)
from recordable.format import layout
from recordable.names import full_classname
from recordable.runs.history import History
from recordable.settings import Options
from stores import Entry, Location, locate

T = TypeVar("T")

_MOST_RESTARTS = 100


class IncompleteError(NotFoundError, CorruptError):
    """Files without a manifest: a first save that never finished looks just like a copy that didn't."""


class NoManifestError(NotFoundError):
    """A folder that this library did not write. An older program may have."""


def read(
    location: Location, use: Callable[[Checkpoint], T], *, unchecked: bool = False, any_folder: bool = False
) -> T:
    """Call `use` on the checkpoint, and again on its successor if a save replaced it meanwhile.

    Args:
        unchecked: `use` reads without the checksums that would reveal a replacement, so look once more.
        any_folder: Also open a folder with no manifest: a legacy one, or one that a user's `load` was given.
    """
    with reading(location):
        if any_folder and (handed := _handed_out(location)):
            return use(handed)
        location = hooks.source(location)
        for _ in range(_MOST_RESTARTS):
            try:
                commit = find(location)
            except NoManifestError:
                if not (any_folder and (legacy := open_legacy(location))):
                    raise
                break
            try:
                checkpoint = commit.open()
                result = use(checkpoint)
            except Exception:
                if commit.is_current():
                    raise
            else:
                files = checkpoint.files
                if not (unchecked or files.is_lent) or (files.lent_files_stayed() and commit.is_highest()):
                    return result
        else:
            problem = f"{location} is replaced faster than it can be read."
            raise StorageError(problem, file=location, remedy="Save less often, or use a Run.")
        return use(legacy)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever a read raises into one of this library's errors.

    Never into a `CorruptError`: the checksums and the format layer have let these bytes pass, and a `Run` would
    give up a sound step for it.
    """
    try:
        yield
    except RecordableError:
        raise
    except (OSError, EOFError) as error:
        raise storage_error(f"read {name}", error) from error
    except Exception as error:
        if not is_unexpected(error):
            raise
        if isinstance(error, RecursionError):
            problem, remedy = f"{name} nests too deeply for this call.", "Raise `sys.setrecursionlimit`."
        else:
            problem = f"Cannot read {name}: {error!r}."
            remedy = "Its checksums are right, so see the cause above."
        raise RebuildError(problem, file=name, remedy=remedy) from error


def context_for(checkpoint: Checkpoint, options: Options) -> LoadContext:
    """A call on the folder that a user's `load` was given goes on with the call that gave it."""
    outer = nested_calls.loading.get()
    if outer and checkpoint.files is outer.files:
        return outer.context.nested(checkpoint, options)
    return LoadContext(checkpoint, options, checkpoint.manifest.packages)


def sole_root(context: LoadContext, prefer: type | None = None) -> LoadContext:
    """Settle on the one record that the folder means. Of several, take that of the class to `prefer`."""
    usual, every = context.checkpoint.candidates()
    preferred = []
    if prefer is not None:
        name = layout.folder_for_class(full_classname(prefer))
        preferred += [path for path in every if layout.class_name(path) == name]
        preferred += [path for path in every if context.importer.means(layout.class_name(path), prefer)]
    if not preferred and len(names := sorted(set(map(layout.class_name, usual)))) > 1:
        raise MismatchError(
            f"{context.checkpoint} holds several records: {', '.join(names)}.",
            file=context.checkpoint,
            remedy="Call the `load` of one's class.",
        )
    context.checkpoint = context.checkpoint.choose((preferred or usual)[0])
    return context


def find(location: Location) -> Commit:
    """Return the checkpoint in a folder, the latest step of the run in it, or the checkpoint around it."""
    # A listing is no snapshot: one made during a commit can miss both the old and the new manifest.
    # So believe that there is none only when the same listing comes twice.
    previous = None
    for _ in range(_MOST_RESTARTS):
        listing = location.list()
        if commit := Commit.among(location, listing) or _latest_step(location, listing):
            return commit
        if listing == previous:
            break
        previous = listing
    if commit := _enclosing(location):
        return commit
    raise _why_not(location, listing)


def _latest_step(location: Location, listing: Sequence[Entry]) -> Commit | None:
    if not layout.step_numbers(listing):
        return None
    history = History(location).refreshed()
    if not (history.steps or history.lost):
        return None
    step = history.timeline().latest().folder
    return Commit.among(step, step.list())


def _enclosing(location: Location) -> Commit | None:
    """The nearest checkpoint above a location, if it has files there."""
    if local := location.local_path:
        location = Location(location.store, Path(os.path.realpath(local)).as_posix())
    for _ in range(_MOST_RESTARTS):
        if (commit := _commit_above(location)) is None:
            return None
        try:
            listing = commit.open().files.listing
        except CorruptError:
            if commit.is_current():
                raise
        else:
            prefix = posixpath.join(commit.within, "")
            return commit if any(f"{path}/".startswith(prefix) for path in listing) else None
    return None


def _commit_above(location: Location) -> Commit | None:
    within, folder = location.name, location.parent
    with suppress(PermissionError):
        while folder is not None:
            if commit := Commit.among(folder, folder.list()):
                first, _, rest = within.partition("/")
                return dataclasses.replace(commit, within=rest if first == commit.save_id.staging else within)
            within, folder = f"{folder.name}/{within}", folder.parent
    return None


def _why_not(location: Location, listing: Sequence[Entry]) -> RecordableError:
    if layout.step_numbers(listing):
        return NotFoundError(f"The run in {location} has no finished step yet.", file=location)
    if layout.all_saves(listing):
        return IncompleteError(
            f"{location} holds no finished checkpoint: a save into it never finished, or a copy left its "
            "manifest-*.json behind.",
            file=location,
            remedy="Save again, or copy the whole folder.",
        )
    if has_records(location, listing):
        return partly_copied(location)
    if listing:
        return NoManifestError(
            f"{location} holds no checkpoint: it has no manifest-*.json.",
            file=location,
            remedy=foreign.about_folder(location, listing),
        )
    if (local := location.local_path) and local.is_file():
        return NotFoundError(
            f"{location} is a file, and a checkpoint is a folder.",
            file=location,
            remedy=foreign.about_file(location),
        )
    return NotFoundError(f"There is no checkpoint at {location}.", file=location, remedy="Check the path.")


def _handed_out(location: Location) -> Checkpoint | None:
    """A folder that a user's `load` was given has no manifest of its own, and has been checked."""
    outer = nested_calls.loading.get()
    if not (outer or folders.downloads) or (local := location.local_path) is None:
        return None
    path = local.resolve()
    if outer and path == outer.base.resolve():
        return Checkpoint.of(outer.files)
    if outer and path.is_relative_to((outer.base / outer.name).resolve()):
        files, base = outer.files, outer.base.resolve()
    elif download := next((each for each in (path, *path.parents) if each in folders.downloads), None):
        files, base = folders.unverified(locate(download)), download
    else:
        return None
    if layout.committed_save(location.list()):  # A save from another thread joins nothing.
        return None
    return Checkpoint.of(files, within="/".join(path.relative_to(base).parts))
