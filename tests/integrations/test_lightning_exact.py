"""A resumed fit is bit-identical to an unbroken one. These guard the private names of Lightning's loops."""

import functools
import os
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("lightning")
pytest.importorskip("torchdata")

import torch

import recordable
from tests.format import goldens
from tests.integrations.exact_fits import (
    LOADERS,
    Dropping,
    Saving,
    fit,
    keeping_all,
    new_trainer,
    noise,
    outcome,
    seed,
)
from tests.integrations.models.lightning_parts import CheckpointIO, pl

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings(
        "error:.*(unbroken|ResumableLoader|being accumulated|misses one step|seed_everything|no batches left)",
        "ignore:.*does not have many workers",
        "ignore:.*sampler has shuffling enabled",
        "ignore:Checkpoint directory",
        "ignore:Be aware that when using `ckpt_path`",
        "ignore:ReduceLROnPlateau conditioned",
        "ignore:'set_vital' is deprecated",
    ),
]


def check_every_checkpoint(loader, when, arguments, module=Dropping, callbacks=list):
    unbroken = outcome(
        fit(new_trainer(keeping_all("all", **when), *callbacks(), **arguments), loader, module=module)
    )
    checkpoints = sorted(Path("all").iterdir())[:-1]
    assert len(checkpoints) >= 2
    for start in checkpoints:
        resumed = fit(new_trainer(*callbacks(), **arguments), loader, start=start, module=module)
        assert outcome(resumed) == unbroken, start.name


EPOCH, VALIDATION = {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}
STEP = {"every_n_train_steps": 1}
AT_EPOCH_ENDS = {
    "epoch": (EPOCH, {"max_epochs": 3}),
    "epoch, counting steps": (EPOCH, {"max_steps": 12}),
    "epoch, no validation": (EPOCH, {"max_steps": 12, "limit_val_batches": 0}),
    "epoch, reloading": (EPOCH, {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 2}),
    "validation": (VALIDATION, {"max_epochs": 3}),
    "last step": ({"every_n_train_steps": 4}, {"max_epochs": 3}),
}
WITHIN_EPOCHS = {
    "step": (STEP, {"max_epochs": 2}),
    "step, counting steps": (
        STEP,
        {"max_steps": 7, "val_check_interval": 3, "check_val_every_n_epoch": None},
    ),
    "step, accumulating": (STEP, {"max_epochs": 3, "accumulate_grad_batches": 3}),
    "validation": (VALIDATION, {"max_epochs": 2, "val_check_interval": 2}),
}


@pytest.mark.parametrize("loader", ["plain", "plain stream", "resumable stream"])
@pytest.mark.parametrize(("when", "arguments"), AT_EPOCH_ENDS.values(), ids=AT_EPOCH_ENDS)
def test_a_fit_resumes_exactly_after_an_epochs_last_batch_with_any_loader(loader, when, arguments):
    check_every_checkpoint(loader, when, arguments)


@pytest.mark.parametrize("loader", ["workers", "own generator", "resumable"])
def test_the_next_epoch_has_the_seeds_and_the_order_of_an_unbroken_fit(loader):
    check_every_checkpoint(loader, EPOCH, {"max_epochs": 3})


@pytest.mark.parametrize(
    ("hook", "step", "arguments"),
    [
        ("batch", 2, {}),
        ("batch", 2, {"num_sanity_val_steps": 0}),
        ("epoch", 4, {"num_sanity_val_steps": 0}),
        ("batch", 2, {"check_val_every_n_epoch": 2}),
    ],
    ids=str,
)
def test_persistent_workers_of_a_validation_draw_a_seed_only_if_the_unbroken_fits_would(
    hook, step, arguments
):
    def fitted(*callbacks, start=None):
        trainer = new_trainer(*callbacks, max_epochs=2, **arguments)
        return outcome(fit(trainer, start=start, validation="persistent"))

    assert fitted(Saving(hook, step)) == fitted(start="saved")


@pytest.mark.parametrize("loader", ["resumable", "resumable stream"])
@pytest.mark.parametrize(("when", "arguments"), WITHIN_EPOCHS.values(), ids=WITHIN_EPOCHS)
def test_a_fit_resumes_exactly_within_an_epoch_with_a_resumable_loader(loader, when, arguments):
    check_every_checkpoint(loader, when, arguments)


@pytest.mark.parametrize("when", [EPOCH, VALIDATION, {"every_n_train_steps": 4}], ids=str)
def test_a_plateau_scheduler_sees_the_average_of_an_epoch_whose_batches_all_came_before_the_resume(when):
    check_every_checkpoint("plain", when, {"max_epochs": 3}, functools.partial(Dropping, monitor="loss"))


@pytest.mark.parametrize("when", [STEP, VALIDATION], ids=str)
def test_a_plateau_scheduler_that_counts_steps_misses_none(when):
    arguments = {"max_epochs": 2, "val_check_interval": 2}
    check_every_checkpoint("resumable", when, arguments, functools.partial(Dropping, interval="step"))


def test_a_plateau_scheduler_sees_a_metric_that_is_not_logged_in_every_epoch():
    class Occasional(Dropping):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.log("score", noise())

    check_every_checkpoint("plain", EPOCH, {"max_epochs": 3}, functools.partial(Occasional, monitor="score"))


def test_a_schedule_of_gradient_accumulation_holds_within_an_epoch():
    def callbacks():
        return [pl.callbacks.GradientAccumulationScheduler({1: 2})]

    check_every_checkpoint("resumable", STEP, {"max_epochs": 3}, callbacks=callbacks)


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 2}, VALIDATION], ids=str)
def test_progress_bars_and_loggers_follow_a_fit_that_resumes_anywhere(bar, when):
    arguments = {"max_epochs": 2, "val_check_interval": 2, "enable_progress_bar": True}
    arguments["logger"] = pl.loggers.CSVLogger("logs")
    check_every_checkpoint("resumable", when, arguments, callbacks=lambda: [getattr(pl.callbacks, bar)()])


def test_a_module_that_asks_for_the_number_of_steps_resumes_exactly_with_a_stream():
    class Scheduled(Dropping):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 7
            return super().configure_optimizers()

    check_every_checkpoint("resumable stream", STEP, {"max_steps": 7}, Scheduled)


class Steady(Dropping):
    def on_train_epoch_start(self):
        """Lightning has ended the epoch that it stopped in, so this is called again."""


@pytest.mark.parametrize("stops", [(2, 7), (4, 4, 8), (6, 6)], ids=str)
@pytest.mark.parametrize("loader", ["resumable", "resumable stream"])
def test_a_fit_that_max_steps_stopped_goes_on_exactly(loader, stops):
    start = None
    for steps in stops:
        fit(new_trainer(max_steps=steps), loader, start=start, module=Steady).save_checkpoint(
            start := "last.ckpt"
        )
    resumed = outcome(fit(new_trainer(max_epochs=3), loader, start=start, module=Steady))
    assert resumed == outcome(fit(new_trainer(max_epochs=3), loader, module=Steady))


@pytest.mark.parametrize(
    ("loader", "when", "steps"),
    [("plain", STEP, 4), ("plain", STEP, 2), ("resumable", VALIDATION, 4)],
    ids=str,
)
def test_a_fit_resumed_at_max_steps_does_what_was_still_due(loader, when, steps):
    arguments = {"max_steps": steps, "val_check_interval": 2}
    unbroken = fit(new_trainer(keeping_all("all", **when), **arguments), loader)
    expected = outcome(unbroken)
    resumed = fit(new_trainer(**arguments), loader, start=f"all/step=0{steps}.ckpt")
    assert outcome(resumed) == expected
    assert resumed.callback_metrics == unbroken.callback_metrics


@pytest.mark.parametrize("loader", ["resumable", "resumable stream"])
def test_a_fit_resumed_at_max_steps_keeps_its_place_for_a_longer_one(loader):
    fit(new_trainer(keeping_all("all", **STEP), max_steps=2), loader, module=Steady)
    fit(new_trainer(max_steps=2), loader, start="all/step=02.ckpt", module=Steady).save_checkpoint(
        "last.ckpt"
    )
    resumed = outcome(fit(new_trainer(max_epochs=2), loader, start="last.ckpt", module=Steady))
    assert resumed == outcome(fit(new_trainer(max_epochs=2), loader, module=Steady))


def preempt(step, **arguments):
    class Preempted(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == step:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        fit(new_trainer(Preempted(), pl.callbacks.OnExceptionCheckpoint("."), **arguments))


@pytest.mark.parametrize("step", [4, 6])
def test_a_fit_that_sigterm_ended_goes_on_exactly(step):
    arguments = {"max_epochs": 3, "check_val_every_n_epoch": 2}
    preempt(step, **arguments)
    resumed = outcome(fit(new_trainer(**arguments), start="on_exception.ckpt"))
    assert resumed == outcome(fit(new_trainer(**arguments)))


def test_a_fit_that_sigterm_ended_within_a_validation_warns():
    preempt(4, max_epochs=2)
    with pytest.warns(UserWarning, match="not saved at the end of a batch"):
        assert fit(new_trainer(max_epochs=2), start="on_exception.ckpt").global_step == 8


def test_a_resumed_fit_does_not_save_its_first_step_again_while_it_accumulates():
    def trainer(folder):
        return new_trainer(keeping_all(folder, **STEP), max_epochs=1, accumulate_grad_batches=2)

    fit(trainer("all"))
    fit(trainer("all"), start="all/step=01.ckpt")
    assert not Path("all/step=01-v1.ckpt").exists()


def test_the_generators_are_those_of_the_moment_of_an_asynchronous_save():
    def background():
        return [pl.plugins.AsyncCheckpointIO(CheckpointIO())]

    unbroken = outcome(fit(new_trainer(keeping_all("all", **STEP), max_epochs=2, plugins=background())))
    for start in ("all/step=03.ckpt", "all/step=04.ckpt"):
        assert outcome(fit(new_trainer(max_epochs=2, plugins=background()), start=start)) == unbroken


def test_a_program_may_put_plain_values_among_the_metrics():
    note = pl.callbacks.LambdaCallback(
        on_train_start=lambda trainer, _: trainer.callback_metrics.update(tag="a")
    )
    fit(new_trainer(note, keeping_all("all"), max_epochs=1))
    assert recordable.load("all/step=04.ckpt", at="recordable/ranks/0/metrics").keys() == {"loss", "val_loss"}


def test_saving_changes_nothing_in_a_fit():
    saving = outcome(fit(new_trainer(keeping_all("all", **STEP), max_epochs=2), "plain"))
    assert saving == outcome(fit(new_trainer(max_epochs=2, plugins=None), "plain"))


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_only_a_fit_sets_the_generators(call):
    class Usable(Dropping):
        def test_step(self, batch):
            pass

        predict_step = test_step

    def draw_after(start):
        seed(5)
        getattr(new_trainer(), call)(Usable(), LOADERS["plain"](), ckpt_path=start)
        return noise()

    fit(new_trainer(max_epochs=1)).save_checkpoint("last.ckpt")
    assert draw_after("last.ckpt") == draw_after(None)


def test_the_note_can_be_read_with_weights_only():
    fit(new_trainer(max_epochs=1)).save_checkpoint("last.ckpt")
    torch.save(recordable.load("last.ckpt"), "file.ckpt")
    resumed = outcome(fit(new_trainer(max_epochs=2), start="file.ckpt"))
    assert resumed == outcome(fit(new_trainer(max_epochs=2)))


def test_a_hook_that_drops_the_progress_starts_a_fit_of_its_own():
    class Anew(Dropping):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["loops"]

    fit(new_trainer(max_epochs=1)).save_checkpoint("last.ckpt")
    assert fit(new_trainer(max_epochs=2), start="last.ckpt", module=Anew).global_step == 8


def branch(number, module):
    pl.seed_everything(number, verbose=False)
    trainer = new_trainer(max_epochs=2)
    trainer.fit(module(), LOADERS["plain"](), LOADERS["plain"](), ckpt_path="last.ckpt")
    return outcome(trainer)


@mock.patch.dict(os.environ)
def test_a_module_that_drops_the_note_branches_a_checkpoint_into_seeds():
    class Branching(Dropping):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["recordable"] = None

    fit(new_trainer(max_epochs=1), "plain").save_checkpoint("last.ckpt")
    first, second, again = (branch(number, Branching) for number in (1, 2, 1))
    assert first == again
    assert first["weights"] != second["weights"]


@mock.patch.dict(os.environ)
def test_a_new_seed_that_the_checkpoints_generators_replace_gives_a_warning():
    pl.seed_everything(1, verbose=False)
    fit(new_trainer(max_epochs=1), "plain").save_checkpoint("last.ckpt")
    expected = branch(1, Dropping)
    with pytest.warns(UserWarning, match=r"replaces that of seed_everything\(2\)"):
        assert branch(2, Dropping) == expected


def test_the_learning_rate_finder_leaves_a_fit_as_it_would_without_the_plugin():
    class Tunable(Dropping):
        lr = 0.1

    def tuned(**arguments):
        finder = pl.callbacks.LearningRateFinder(num_training_steps=5, update_attr=False)
        return outcome(fit(new_trainer(finder, max_epochs=2, **arguments), "plain", module=Tunable))

    assert tuned() == tuned(plugins=None)
    assert not list(Path().iterdir())


def test_a_trainer_saves_its_own_place_after_another_has_used_its_module():
    first = fit(new_trainer(max_epochs=2))
    fit(new_trainer(max_epochs=1), module=lambda: first.lightning_module)
    first.save_checkpoint("last.ckpt")
    assert recordable.load("last.ckpt", at="recordable/place/epoch") == 1


# What cannot be exact.


@pytest.mark.parametrize(
    ("loader", "hook", "step", "arguments", "warning"),
    [
        ("plain", "batch", 2, {}, "dataloader has no position"),
        ("plain", "epoch", 2, {"max_steps": 2}, "stopped within an epoch"),
        ("resumable", "batch start", 2, {}, "not saved at the end of a batch"),
        ("resumable", "batch", 0, {"accumulate_grad_batches": 2}, "being accumulated"),
    ],
)
def test_a_resume_that_cannot_be_exact_warns(loader, hook, step, arguments, warning):
    fit(new_trainer(Saving(hook, step), max_epochs=1, **arguments), loader)
    with pytest.warns(UserWarning, match=warning):
        resumed = fit(new_trainer(max_epochs=2, **arguments | {"max_steps": -1}), loader, start="saved")
    assert resumed.current_epoch == 2


def test_a_modules_own_hook_that_misses_a_batch_gives_a_warning():
    class Hooked(Dropping):
        def on_train_batch_end(self, *_):
            self.drawn += 1

    fit(new_trainer(Saving("batch", 2), max_epochs=1), module=Hooked)
    with pytest.warns(UserWarning, match="on_train_batch_end, so that hook misses one batch"):
        fit(new_trainer(max_epochs=1), start="saved", module=Hooked)


def test_a_checkpoint_without_generators_resumes_with_a_warning():
    fit(new_trainer(max_epochs=1, plugins=None)).save_checkpoint("file.ckpt")
    recordable.save(torch.load("file.ckpt"), "last.ckpt")  # This is all that the first release's plugin did.
    expected = outcome(fit(new_trainer(max_epochs=2, plugins=None), start="file.ckpt"))
    with pytest.warns(UserWarning, match="has no RNG state"):
        assert outcome(fit(new_trainer(max_epochs=2), start="last.ckpt")) == expected


# A trainer as an entry.


@pytest.mark.parametrize(("hook", "step"), [("batch", 2), ("batch", 4), ("validation", 4), ("epoch", 4)])
def test_a_trainer_saved_as_an_entry_resumes_exactly(hook, step):
    warnings.filterwarnings("ignore", ".*no batches left")  # It cannot know that `Saving` needs none.

    def trainer(*callbacks):
        return new_trainer(*callbacks, max_epochs=3, plugins=None)

    unbroken = outcome(fit(trainer(Saving(hook, step, as_entry=True))))
    loaded = recordable.loads(recordable.dumps(recordable.load("saved")))
    assert outcome(fit(loaded, module=lambda: loaded.lightning_module)) == unbroken
    restored = trainer()
    recordable.restore(restored, "saved")
    assert outcome(fit(restored)) == unbroken


@pytest.mark.filterwarnings("ignore:This was saved with")
def test_the_golden_trainer_resumes_exactly(tmp_path):
    case = goldens.case("lightning_resumed")
    expected = case.fitted(7).lightning_module.weight
    trainer = recordable.load(goldens.folder_of("lightning_resumed", tmp_path), at="trainer")
    trainer.fit_loop.epoch_loop.max_steps = 7
    trainer.fit(trainer.lightning_module, case.loader())
    assert torch.equal(trainer.lightning_module.weight, expected)


def test_loading_a_trainer_leaves_the_generators_to_its_next_fit():
    stream = recordable.dumps(fit(new_trainer(max_epochs=1, plugins=None), "plain"))
    seed(5)
    expected = noise()
    seed(5)
    loaded = recordable.loads(stream)
    assert noise() == expected
    loaded.fit_loop.max_epochs = 3
    resumed = outcome(fit(loaded, "plain", module=lambda: loaded.lightning_module))
    assert resumed == outcome(fit(new_trainer(max_epochs=3), "plain"))
