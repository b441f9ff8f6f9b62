"""A resumed fit never misleads `ModelCheckpoint`, `EarlyStopping` or `ReduceLROnPlateau` without a warning."""

import functools
import shutil
from pathlib import Path

import pytest

pytest.importorskip("lightning")
pytest.importorskip("torchdata")

import torch
import torchmetrics

from tests.integrations.exact_fits import Averaging, Dropping, Saving, fit, keeping_all, new_trainer, outcome
from tests.integrations.models.lightning_parts import pl

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings(
        "error:.*(unbroken|ResumableLoader|misses one step|had not yet ranked|EarlyStopping had)",
        "ignore:.*does not have many workers",
        "ignore:.*sampler has shuffling enabled",
        "ignore:Checkpoint directory",
        "ignore:Be aware that when using `ckpt_path`",
        "ignore:ReduceLROnPlateau conditioned",
        "ignore:The ``compute`` method",
        "ignore:'set_vital' is deprecated",
    ),
]


def no_batches_left():
    return pytest.warns(UserWarning, match="has no batches left")


def plateau_of(trainer):
    return trainer.lr_scheduler_configs[1].scheduler


def best_by(monitor, **when):
    return pl.callbacks.ModelCheckpoint("best", "{epoch}", monitor=monitor, **when)


# An epoch whose batches all came before the resume.


class Summing(Dropping):
    def __init__(self, monitor):
        super().__init__(monitor)
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        self.total.update(loss := super().training_step(batch))
        return loss

    def on_train_epoch_end(self):
        self.log("mean", self.total)


class Stacking(Averaging):
    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())


@pytest.mark.parametrize("hook", ["batch", "validation"])
@pytest.mark.parametrize(("module", "epochs"), [(Averaging, 2), (Summing, 1)])
def test_what_monitors_a_value_of_no_batches_sits_that_epoch_out(module, hook, epochs):
    def fitted(epochs, *callbacks, start=None):
        trainer = new_trainer(
            *callbacks, pl.callbacks.EarlyStopping("mean"), best_by("mean"), max_epochs=epochs
        )
        return fit(trainer, start=start, module=functools.partial(module, "mean"))

    def verdicts(trainer):
        stopping = trainer.early_stopping_callback
        scheduled = plateau_of(trainer).best, plateau_of(trainer).last_epoch
        return trainer.checkpoint_callback.best_k_models, stopping.best_score, stopping.wait_count, scheduled

    fitted(epochs, Saving(hook, 4 * epochs))
    shutil.rmtree("best")
    before = fitted(epochs - 1)
    with no_batches_left():
        resumed = fitted(epochs, start="saved")
    assert verdicts(resumed) == verdicts(before)
    assert [each.name for each in Path("best").glob("*")] == ["epoch=0.ckpt"] * (epochs - 1)


@pytest.mark.parametrize(("hook", "module"), [("batch", Stacking), ("validation", Averaging)])
def test_what_monitors_the_validation_misses_nothing_in_an_epoch_without_batches(hook, module):
    def fitted(*callbacks, start=None):
        trainer = new_trainer(*callbacks, best_by("val_loss", save_top_k=-1), max_epochs=2)
        return outcome(fit(trainer, start=start, module=module)), [
            *trainer.checkpoint_callback.best_k_models.values()
        ]

    unbroken = fitted(Saving(hook, 4))
    with no_batches_left():
        assert fitted(start="saved") == unbroken


@pytest.mark.parametrize(
    ("hook", "steps"), [("batch", 8), ("validation", 8), ("batch", 4), ("validation", 4)]
)
def test_the_programs_hooks_end_an_epoch_without_batches_wherever_lightning_would_call_them(hook, steps):
    def calls(**arguments):
        made = []
        counter = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: made.append("end"))
        fit(new_trainer(Saving(hook, 4), max_steps=4, **arguments), "plain")
        fit(new_trainer(counter, max_steps=steps, **arguments), "plain", start="saved")
        return made

    without_the_plugin = calls(plugins=None)
    with no_batches_left():
        assert calls() == without_the_plugin


def test_an_exception_from_a_hook_in_an_epoch_without_batches_ends_the_fit():
    class Pruned(Dropping):
        def on_train_epoch_end(self):
            raise LookupError("pruned")

    fit(new_trainer(Saving("validation", 4), max_epochs=1))
    with no_batches_left(), pytest.raises(LookupError, match="pruned"):
        fit(new_trainer(max_epochs=1), start="saved", module=Pruned)


@pytest.mark.parametrize("monitor", ["loss", "mean"])
def test_a_monitored_average_of_part_of_an_epoch_gives_a_warning(monitor):
    module = functools.partial(Averaging, monitor)
    fit(new_trainer(Saving("batch", 2), max_epochs=1), module=module)
    with pytest.warns(UserWarning, match=f"'{monitor}' may cover only the batches after the resume"):
        assert plateau_of(fit(new_trainer(max_epochs=1), start="saved", module=module)).last_epoch == 1


# A checkpoint that was saved before a monitor had acted.


def test_a_plateau_scheduler_is_not_given_the_value_of_the_epoch_before():
    class Strict(Averaging):
        def configure_optimizers(self):
            optimizers, (steady, watching) = super().configure_optimizers()
            return optimizers, [steady, watching | {"monitor": "mean", "strict": True}]

    fit(new_trainer(Saving("epoch", 8), max_epochs=2), module=Strict)
    with pytest.warns(UserWarning, match="misses one step"):
        assert plateau_of(fit(new_trainer(max_epochs=3), start="saved", module=Strict)).last_epoch == 2


class Scripted(Dropping):
    def validation_step(self, batch):
        self.log("val_loss", [3.0, 1.0, 2.0, 2.5, 2.5, 2.5][self.current_epoch], batch_size=2)


@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_a_checkpoint_that_a_later_saver_had_not_yet_ranked_gives_a_warning(at_epoch_end):
    def best_score(order, start=None):
        when = {"save_on_train_epoch_end": at_epoch_end}
        savers = keeping_all("all", **when), (best := best_by("val_loss", **when))
        fit(new_trainer(*savers[::order], max_epochs=4), start=start, module=Scripted)
        return best.best_model_score

    assert best_score(1) == best_score(1, "all/step=12.ckpt") == 1
    with pytest.warns(UserWarning, match="monitors 'val_loss' had not yet ranked"):
        best_score(1, "all/step=08.ckpt")
    shutil.rmtree("all")
    assert best_score(-1) == best_score(-1, "all/step=08.ckpt") == 1


# A fit that EarlyStopping ended.


def stopping():
    return pl.callbacks.EarlyStopping("val_loss", patience=1)


def epochs_after_a_stop(*callbacks, **arguments):
    stopped = fit(new_trainer(stopping(), keeping_all("all"), max_epochs=6, **arguments), module=Scripted)
    start = stopped.checkpoint_callback.best_model_path
    resumed = fit(new_trainer(*callbacks, max_epochs=6, **arguments), start=start, module=Scripted)
    return resumed.global_step // 4 - stopped.global_step // 4


def test_a_fit_that_early_stopping_ended_trains_on_as_without_the_plugin_and_warns():
    with pytest.warns(UserWarning, match="EarlyStopping had stopped"):
        assert epochs_after_a_stop(stopping()) == epochs_after_a_stop(stopping(), plugins=None) == 1


def test_a_fit_that_early_stopping_ended_trains_to_its_end_without_that_callback():
    assert epochs_after_a_stop() == 3


@pytest.mark.skipif(pl.__version__ < "2.6", reason="EarlyStopping keeps no reason")
def test_a_fit_that_a_threshold_ended_in_its_first_epoch_warns_too():
    def threshold():
        return pl.callbacks.EarlyStopping("val_loss", stopping_threshold=100)

    start = fit(new_trainer(threshold(), keeping_all("all")), module=Scripted).checkpoint_callback
    with pytest.warns(UserWarning, match="EarlyStopping had stopped"):
        fit(new_trainer(threshold()), start=start.best_model_path, module=Scripted)


def test_a_finished_fit_warns_that_it_does_not_average_its_weights_again():
    class Unscheduled(Scripted):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def averaging(*callbacks):
        return new_trainer(pl.callbacks.StochasticWeightAveraging(0.01, 1), *callbacks, max_epochs=2)

    start = fit(averaging(keeping_all("all")), module=Unscheduled).checkpoint_callback
    with pytest.warns(UserWarning, match="averaged weights"):
        fit(averaging(), start=start.best_model_path, module=Unscheduled)


def test_a_hook_keeps_a_fit_stopped():
    class StaysStopped(pl.Callback):
        def on_train_start(self, trainer, module):
            stopping = trainer.early_stopping_callback
            trainer.should_stop = stopping.wait_count >= stopping.patience

    assert epochs_after_a_stop(stopping(), StaysStopped()) == 0


def test_a_hook_gives_a_stopped_fit_more_patience():
    class Patient(pl.Callback):
        def on_train_start(self, trainer, module):
            trainer.early_stopping_callback.patience = 3

    with pytest.warns(UserWarning, match="EarlyStopping had stopped"):
        assert epochs_after_a_stop(stopping(), Patient()) == 2
