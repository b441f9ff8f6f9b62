"""Warnings for the programs that a loader cannot keep from skipping or repeating samples."""

from __future__ import annotations

from recordable.data.position import Position
from recordable.data.progress import Progress
from recordable.data.source import Source
from recordable.data.trainers import TrainingLoop, is_accelerate_skipping
from recordable.logs import warn


def warn_if_bypassed(sampler_epoch: int, start: Position) -> None:
    """A program that announces epochs to its own sampler expects what only the loader's `set_epoch` does."""
    # Between epochs, being one ahead only shows a loop that counts from 1.
    if sampler_epoch > (start.epoch if start.offset else start.epoch + 1):
        warn(
            f"The sampler was set to epoch {sampler_epoch}, but its ResumableLoader goes on with epoch "
            f"{start.epoch}. Call loader.set_epoch or loader.sampler.set_epoch, not your own sampler's."
        )


def warn_if_at_odds(loop: TrainingLoop, progress: Progress, source: Source) -> None:
    """Compare what Lightning is about to ask for with what the loader has."""
    position, length = progress.position, _length_of(source)
    if not loop.batches_done:
        if loop.epoch and position.offset and length is None:
            warn(
                "Lightning has ended an epoch before the data did, as limit_train_batches makes it. Like a "
                "DataLoader, this ResumableLoader now starts again, so samples repeat unless each epoch has its "
                "own. To read on through the data, use max_steps and val_check_interval instead."
            )
    elif not progress.is_restored and progress.announced_pass is None:
        warn(
            "Lightning resumes within an epoch, but its checkpoint has no position for this ResumableLoader. "
            "The epoch is read from its start, so some samples repeat and others are missed."
        )
    elif (
        loop.epoch > position.epoch
        and loop.batches_done < (length or 0)
        and source.has_used_up(position, source.dataset_length or 0)
    ):
        warn(
            "Lightning resumes within an epoch that this ResumableLoader has used up, so that epoch is empty. "
            "After the dataset or the batch size has changed, resume from a checkpoint of an epoch's end."
        )


def warn_if_skipped_unannounced(progress: Progress) -> None:
    if progress.announced is None and is_accelerate_skipping():
        warn(
            "skip_first_batches reads past this ResumableLoader, which was not told the epoch, so samples may "
            "repeat or be missed. Call its set_epoch before each epoch, or restore it and skip nothing."
        )


def warn_if_stream_is_skipped() -> None:
    if is_accelerate_skipping():
        warn(
            "skip_first_batches reads the rest of this epoch straight from the dataset, past its "
            "ResumableLoader. If the dataset's order depends on set_epoch or on the global generators, "
            "samples repeat and others are missed. Skip with itertools.islice(loader, n, None) instead; under "
            "transformers.Trainer, do so in get_resumed_dataloader, after loader.set_epoch."
        )


def _length_of(source: Source) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None
