"""The mixin. Every use of the private interface of `Trainer` is here, and a test guards each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from accelerate import skip_first_batches
from transformers import Trainer

from recordable.data.loader import ResumableLoader
from recordable.integrations.transformers.training.job import Job
from recordable.integrations.transformers.training.limits import refuse_unsupported
from recordable.integrations.transformers.training.resumer import FellBack

REPLACED = ("_save_checkpoint", "_load_from_checkpoint", "_load_best_model")
"""The mixin does not call these on the classes that come after it."""
BYPASSED = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
"""Nothing calls these any more."""

if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = object


class CheckpointMixin(_Trainer):  # type: ignore[misc]
    """Makes the checkpoints of a `transformers.Trainer`, or of one of TRL's trainers, the steps of a `Run`.

    List it before the trainer: `class MyTrainer(CheckpointMixin, SFTTrainer)`.

    Args:
        *args: As for the trainer.
        checkpoint: Keywords for the `Run`, such as `mirror`, `interval` and `background`. `where` defaults to
            `output_dir`, and the retention rules follow `save_total_limit` and `metric_for_best_model`.
        **kwargs: As for the trainer.

    Raises:
        TypeError: `checkpoint` is not a dict, or the mixin is listed after the trainer.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> from recordable.integrations.transformers import CheckpointMixin
        >>> class MyTrainer(CheckpointMixin, Trainer):
        ...     pass
        >>> arguments = TrainingArguments("run", save_steps=100, report_to=[])
        >>> trainer = MyTrainer(torch.nn.Linear(4, 2), arguments, checkpoint={"background": True})
    """

    _checkpoint_job: Job | None = None
    """While `train` runs. At other times the trainer's own methods apply."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if Trainer in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise TypeError(
                f"{cls.__name__} has to list CheckpointMixin before its trainer, or it has no effect."
            )

    def __init__(self, *args: Any, checkpoint: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if not isinstance(checkpoint, Mapping | None):
            raise TypeError(f"`checkpoint` is a dict of keywords for a Run, not {checkpoint!r}.")
        self._checkpoint_keywords = dict(checkpoint or {})
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train, and return once the last step is durable, in the mirror too.

        Args:
            resume_from_checkpoint: `True` takes the newest uncorrupted step, and starts afresh if there is none.
                It may also be the path or URL of a step, or one of the `checkpoint-N` folders of a stock trainer.
            trial: Hyperparameter searches are refused.
            *args: As for the trainer.
            **kwargs: As for the trainer.

        Returns:
            What the trainer's `train` returns.

        Raises:
            UnsupportedError: The job uses DeepSpeed, FSDP or something else whose state would be lost.
            MismatchError: The run has steps that this job does not resume from, or the step does not fit the model.
            CorruptError: The step that was named is damaged, or all steps are.
            StorageError: The disk, the service or the mirror failed.

        Example:
            >>> def train(trainer):  # at every start of the job, the first one too
            ...     return trainer.train(resume_from_checkpoint=True)
        """
        refuse_unsupported(self, trial, self._overriding_classes())
        with Job(self, self._checkpoint_keywords, resume_from_checkpoint).running() as job:
            self._checkpoint_job = job
            try:
                return super().train(job.write_folder_to_resume(), trial, *args, **kwargs)
            finally:
                self._checkpoint_job = None

    def _overriding_classes(self) -> Iterator[tuple[type, str]]:
        """Those that have a method of their own which would never be called, with its name."""
        classes = type(self).__mro__
        for position, cls in enumerate(classes[: classes.index(Trainer)]):
            names = BYPASSED + REPLACED * (position > classes.index(CheckpointMixin))
            yield from ((cls, name) for name in names if name in vars(cls))

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._inner_training_loop(*args, **kwargs)
        except FellBack:  # The loop has worked out what to skip from a step that then proved damaged.
            if self._checkpoint_job:
                self._checkpoint_job.write_folder_to_resume()
        # Otherwise it would replace the scheduler that has just been restored.
        was_created, self._created_lr_scheduler = self._created_lr_scheduler, False  # type: ignore[has-type]
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._created_lr_scheduler = was_created

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not (self._checkpoint_job and self._checkpoint_job.resumes_a_step):
            super()._load_from_checkpoint(*args, **kwargs)

    def _determine_best_metric(self, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """With `save_strategy="best"`, the answer replaces any other reason to save."""
        is_best = super()._determine_best_metric(metrics, *args, **kwargs)
        if not (job := self._checkpoint_job):
            return is_best
        job.best.note_evaluation(metrics)
        return is_best or (job.saves_by_the_clock and self.control.should_save)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._checkpoint_job:
            self.store_flos()
            self._checkpoint_job.save()
        else:
            super()._save_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        if not (self._checkpoint_job and self._checkpoint_job.best.restore_model()):
            super()._load_best_model()

    def _get_output_dir(self, trial: Any) -> Any:
        """At the end, `Trainer` may delete all of its own folders there but the best checkpoint."""
        return self._checkpoint_job.scratch if self._checkpoint_job else super()._get_output_dir(trial)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._checkpoint_job:
            epoch_iterator = self._checkpoint_job.position.batches(epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._checkpoint_job and isinstance(dataloader, ResumableLoader):
            return dataloader
        # transformers 4 has no such method.
        return getattr(super(), "get_resumed_dataloader", skip_first_batches)(dataloader, num_batches)
