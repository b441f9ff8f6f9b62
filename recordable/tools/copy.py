"""Copy a checkpoint or a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from recordable.api.open import read
from recordable.check import hooks
from recordable.checkpoint.commit import Transaction
from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.writer import Reuse
from recordable.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    StorageError,
    storage_errors,
)
from recordable.format import layout
from recordable.runs.history import History, is_run
from recordable.runs.step import Step
from recordable.runs.timeline import loss
from recordable.runs.transfer import begin_copy, is_sound, shared_steps, transfer, twin_of
from stores import Location


@dataclass(frozen=True)
class Copied:
    step: int | None
    outcome: Literal["copied", "skipped", "damaged", "gone"]
    """A step is "skipped" if the target has it already, and "gone" if a running job has just removed it."""
    size: int = 0
    fault: CorruptError | None = None


def copy(
    source: Location, target: Location, *, replace: bool = False, recheck: bool = False
) -> Iterator[Copied]:
    """Copy a checkpoint, or a run's steps one by one.

    Args:
        replace: Go ahead although the target holds something else.
        recheck: Read what the target has already, and not just its sizes, before skipping it.
    """
    source, target = hooks.source(source), hooks.destination(target)
    with storage_errors(f"copy {source} to {target}"):
        if is_run(source):
            yield from _copy_run(History(source).refreshed(), target, replace, recheck)
        else:
            yield read(source, lambda found: _copy_single(found, source, target, replace, recheck))


def check_is_free(target: Location) -> None:
    if layout.committed_save(target.list()):
        raise MismatchError(
            f"{target} already holds a checkpoint.",
            file=target,
            remedy="Use another folder, or pass `replace=True`.",
        )


def _copy_single(
    checkpoint: Checkpoint, source: Location, target: Location, replace: bool, recheck: bool
) -> Copied:
    if checkpoint.within:
        raise MismatchError(
            f"{source} is only a part of a checkpoint.",
            file=source,
            remedy="Copy the folder that has the manifest.",
        )
    twin = twin_of(checkpoint, target)
    if twin and is_sound(twin, recheck):
        return Copied(None, "skipped", checkpoint.manifest.size)
    if not (twin or replace):
        check_is_free(target)
    # A step keeps its sequence number where it can, so that it fits back into a copy of its run.
    save_id = layout.committed_save(source.list())
    transfer(checkpoint, Transaction.begin(target, None, save_id.number if save_id else 1))
    return Copied(None, "copied", checkpoint.manifest.size)


def _copy_run(source: History, folder: Location, replace: bool, recheck: bool) -> Iterator[Copied]:
    """Oldest first, so that a copy that stops halfway is the run as it once was."""
    if not (source.steps or source.lost):
        raise NotFoundError(f"The run in {source.folder} has no finished step yet.", file=source.folder)
    if layout.committed_save(folder.list()):
        raise MismatchError(
            f"{folder} holds a single checkpoint, so a run cannot be copied into it.",
            file=folder,
            remedy="Use another folder.",
        )
    target = History(folder).refreshed()
    _check_is_earlier_copy(source, target, replace)

    reuse, steps = None, source.timeline().steps
    for step in steps:
        try:
            copied, files = _copy_step(step, target.location(step.number), reuse, recheck)
        except CorruptError as error:
            if not step.is_gone():
                yield Copied(step.number, "damaged", fault=error)
            elif step is steps[-1]:
                raise StorageError(
                    f"{step.folder} was removed while it was being copied.",
                    file=step.folder,
                    remedy="Copy again.",
                ) from None
            else:
                yield Copied(step.number, "gone")
        else:
            reuse = Reuse(files)
            yield copied
    for number in sorted(source.lost):
        yield Copied(number, "damaged", fault=loss(source.location(number)))


def _copy_step(step: Step, folder: Location, reuse: Reuse | None, recheck: bool) -> tuple[Copied, Files]:
    """What was done, and the step's files in the target."""
    manifest = (checkpoint := step.open()).manifest
    if (twin := twin_of(checkpoint, folder)) and is_sound(twin, recheck):
        return Copied(step.number, "skipped", manifest.size), twin.files
    transfer(checkpoint, transaction := begin_copy(folder, step.sequence), reuse)
    files = Files(folder.store, [transaction.staging.path, folder.path], manifest.files)
    return Copied(step.number, "copied", manifest.size), files


def _check_is_earlier_copy(source: History, target: History, replace: bool) -> None:
    """Steps of two runs in one folder would pass for one run."""
    shared, taken = shared_steps(source, target), {step.sequence for step in source.steps.values()}
    ours, theirs = source.timeline().head, target.timeline().head
    is_same_run = ours and theirs and ours.run_id is not None and ours.run_id == theirs.run_id
    for step in (target.steps[number] for number, verdict in shared.items() if verdict is False):
        limit = source.steps[step.number].sequence if step.number in source.steps else source.last_sequence
        has_forked = is_same_run and ours and step is theirs and not ours.follows(step)
        if step.sequence in taken or step.sequence > limit or has_forked:
            raise MismatchError(
                f"{step.folder} is not from {source.folder}, so the two runs have different histories.",
                file=step.folder,
                remedy="Copy to a folder of its own.",
            )
    if shared and not (any(shared.values()) or is_same_run or replace):
        raise MismatchError(
            f"{target.folder} has no step in common with {source.folder}, so it may be another run.",
            file=target.folder,
            remedy="If it is an earlier copy of this one, pass `replace=True`.",
        )
