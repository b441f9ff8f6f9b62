import csv
import json
import shutil
from pathlib import Path

import pytest

pytest.importorskip("lightning")

import torch

import recordable
from tests import processes
from tests.integrations.models import lightning_parts
from tests.integrations.models.lightning_parts import (
    INPUTS,
    CheckpointIO,
    Classifier,
    batches,
    fit,
    new_module,
    new_trainer,
    pl,
    progress,
)
from tests.integrations.models.replay import FORMS, digest, keys_of, replay, wrapped

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("error:Saved without", "ignore:.*does not have many workers"),
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(new_trainer(tmp_path_factory.mktemp("unbroken"), 4), new_module())


def logged(trainer):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def go_on(trainer, epochs=4):
    trainer.fit_loop.max_epochs = epochs
    return fit(trainer, trainer.lightning_module)


def test_modules_and_metrics_compute_the_same_in_a_new_process(tmp_path):
    outcomes = replay(lightning_parts, tmp_path)
    for key in keys_of(lightning_parts.CASES):
        assert outcomes[key]["load"] == outcomes[key]["restore"] == outcomes[key]["original"], key


def test_a_module_is_saved_without_the_trainer_that_holds_it(tmp_path):
    trainer = fit(new_trainer(tmp_path, 1), module := new_module())
    loaded = recordable.loads(recordable.dumps(module))
    assert module.trainer is trainer
    with pytest.raises(RuntimeError, match="not attached"):
        _ = loaded.trainer


class Data(pl.LightningDataModule):
    def __init__(self, size):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return batches()

    val_dataloader = train_dataloader


def test_a_data_module_is_saved_without_its_trainer(tmp_path):
    new_trainer(tmp_path, 1).fit(new_module(), datamodule=(data := Data(size=3)))
    loaded = recordable.loads(recordable.dumps(data))
    assert (loaded.trainer, loaded.hparams.size) == (None, 3)


def test_a_compiled_module_comes_back_uncompiled(tmp_path):
    module = new_module()
    new_trainer(tmp_path, 0).fit(torch.compile(module, backend="eager"), batches())
    assert "forward" in vars(module)
    loaded = recordable.loads(recordable.dumps(module))
    assert digest(loaded.eval()(INPUTS)) == digest(module.eval().layers(INPUTS))


def test_a_modules_device_follows_its_tensors():
    loaded = recordable.loads(recordable.dumps(new_module()), device="meta")
    assert loaded.device == loaded.accuracy.device == torch.device("meta")


# The plugin.


def test_fit_continues_exactly_from_the_plugins_checkpoint(place, unbroken, tmp_path):
    def trainer(epochs):
        saver = pl.callbacks.ModelCheckpoint(save_top_k=0)
        return new_trainer(tmp_path, epochs, saver, plugins=[CheckpointIO(place.options)])

    fit(trainer(2), new_module()).save_checkpoint(place.url)
    recordable.verify(place.url, storage_options=place.options)
    assert digest(progress(fit(trainer(4), new_module(1), ckpt_path=place.url))) == digest(progress(unbroken))


@pytest.mark.parametrize("save_last", [True, "link"])
def test_model_checkpoint_keeps_the_best_and_the_last_as_folders(save_last, unbroken, tmp_path):
    def trainer(epochs):
        saver = pl.callbacks.ModelCheckpoint("kept", "{epoch}", "val_loss", save_top_k=2, save_last=save_last)
        return new_trainer(tmp_path, epochs, saver, plugins=[CheckpointIO()])

    fit(trainer(3), new_module())
    resumed = fit(trainer(4), new_module(1), ckpt_path="last")
    assert digest(progress(resumed)) == digest(progress(unbroken))
    kept = sorted(Path("kept").iterdir())
    assert [each.name for each in kept] == ["epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert [recordable.load(each, at="epoch") for each in kept] == [2, 3, 3]
    (scores,) = resumed.validate(new_module(2), batches(), ckpt_path="best", verbose=False)
    assert scores["val_loss"] == resumed.checkpoint_callback.best_model_score


def test_model_checkpoint_prunes_on_an_object_store(memory_place, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(memory_place.url, "{epoch}")
    fit(new_trainer(tmp_path, 3, saver, plugins=[CheckpointIO()]), new_module())
    assert {entry.name.split("/")[0] for entry in memory_place.location.walk()} == {"epoch=2.ckpt"}


def test_a_module_takes_its_weights_from_the_plugins_checkpoint(tmp_path):
    trainer = fit(new_trainer(tmp_path, 1, plugins=[CheckpointIO()]), Classifier(width=3))
    path = trainer.checkpoint_callback.best_model_path
    module = Classifier(**recordable.load(path, at="hyper_parameters"))
    recordable.restore(module, path, at="state_dict")
    assert digest(module.state_dict()) == digest(trainer.lightning_module.state_dict())


# A trainer as an entry.

CONTINUE = """
    import json, sys
    import recordable
    from tests.integrations.models import test_lightning as test
    from tests.integrations.models.replay import unwrapped
    for form, url, options in json.loads(sys.argv[1]):
        trainer = unwrapped(recordable.load(url, storage_options=options), form)
        test.go_on(trainer)
        print(json.dumps([test.digest(test.progress(trainer)), test.logged(trainer), trainer.logger.log_dir]))
"""


def test_a_loaded_trainer_continues_elsewhere_with_its_logs(unbroken, gcs_place, tmp_path):
    trainer = fit(new_trainer(tmp_path / "first", 2), new_module())
    jobs = [(form, str(tmp_path / form), {}) for form in FORMS] + [
        ("entry", gcs_place.url, gcs_place.options)
    ]
    for form, url, options in jobs:
        recordable.save(wrapped(trainer, form), url, storage_options=options)
    shutil.rmtree(tmp_path / "first")
    (elsewhere := tmp_path / "elsewhere").mkdir()

    lines = processes.run_code(CONTINUE, json.dumps(jobs), cwd=elsewhere).splitlines()
    assert len(lines) == len(jobs)
    for state, rows, folder in map(json.loads, lines):
        assert state == digest(progress(unbroken))
        assert rows == logged(unbroken)
        assert Path(folder).is_relative_to(elsewhere)
    assert not (tmp_path / "first").exists()


@pytest.mark.parametrize("holds_module", [True, False])
def test_a_new_trainer_resumes_from_a_run(holds_module, unbroken, tmp_path):
    def state(trainer, module):
        return {"trainer": trainer} | ({"module": module} if holds_module else {})

    module = new_module()
    recordable.Run("run").save(6, state(fit(new_trainer(tmp_path / "first", 2), module), module))
    trainer, module = new_trainer(tmp_path / "second", 4), new_module(1)
    # With no live module to compare them with, a metric's sums are named too.
    kept = "trainer/arguments/max_epochs[.]" if holds_module else "trainer/module/accuracy/"
    with pytest.warns(UserWarning, match=f"step 6. These are not as they were saved: {kept}"):
        assert recordable.Run("run").resume(state(trainer, module)) == trainer.global_step == 6
    assert trainer.callbacks[0].batches == 6
    assert digest(progress(fit(trainer, module))) == digest(progress(unbroken))
    assert logged(trainer) == logged(unbroken)


class Saver(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        recordable.save(trainer, f"epoch-{trainer.current_epoch}")


def test_a_trainer_saved_by_its_own_callback_continues_exactly(unbroken, tmp_path):
    fit(new_trainer(tmp_path, 4, Saver()), new_module())
    assert digest(progress(go_on(recordable.load("epoch-1")))) == digest(progress(unbroken))


MEDDLERS = {
    "averaging": lambda: pl.callbacks.WeightAveraging(),
    "swa": lambda: pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None),
    "accumulation": lambda: pl.callbacks.GradientAccumulationScheduler({1: 2}),
}


@pytest.mark.parametrize("name", MEDDLERS)
def test_callbacks_that_change_the_job_continue_as_from_lightnings_own_checkpoint(name, tmp_path):
    if name == "averaging":
        pytest.importorskip("lightning", minversion="2.6")

    def trainer(*callbacks):
        return new_trainer(tmp_path, 3, MEDDLERS[name](), *callbacks, logger=False)

    fit(trainer(Saver(), pl.callbacks.ModelCheckpoint("own", "{epoch}", save_top_k=-1)), new_module())
    expected = digest(progress(fit(trainer(), new_module(1), ckpt_path="own/epoch=1.ckpt")))
    restored, loaded = trainer(), recordable.load("epoch-1")
    different = recordable.restore(restored, "epoch-1").different
    assert not [path for path in different if path.startswith("arguments")]
    assert digest(progress(fit(restored, new_module(1)))) == expected
    assert digest(progress(fit(loaded, loaded.lightning_module))) == expected


def test_saving_a_loaded_trainer_again_loses_nothing(unbroken, tmp_path):
    trainer = fit(new_trainer(tmp_path, 2), new_module())
    for _ in range(2):
        trainer = recordable.loads(recordable.dumps(trainer))
    assert digest(progress(go_on(trainer))) == digest(progress(unbroken))
    assert logged(trainer) == logged(unbroken)


def test_continuing_in_the_same_folder_leaves_the_earlier_logs_alone(tmp_path):
    trainer = fit(new_trainer(tmp_path, 2), new_module())
    before = logged(trainer)
    go_on(recordable.loads(recordable.dumps(trainer)))
    assert logged(trainer) == before


def test_a_trainer_that_has_not_run_comes_back_with_its_arguments(unbroken, tmp_path):
    trainer = recordable.loads(recordable.dumps(new_trainer(tmp_path, 4)))
    assert digest(progress(fit(trainer, new_module()))) == digest(progress(unbroken))


def test_an_edit_to_the_loaded_module_survives_fit(tmp_path):
    trainer = recordable.loads(recordable.dumps(fit(new_trainer(tmp_path, 1), new_module())))
    first = trainer.lightning_module.layers[0].requires_grad_(False)
    first.weight.fill_(0.5)
    go_on(trainer, 2)
    assert first.weight.eq(0.5).all()


def test_the_stock_callbacks_and_the_plugin_come_back(tmp_path):
    kinds = pl.callbacks
    callbacks = [
        kinds.ModelCheckpoint(monitor="val_loss", save_last=True),
        kinds.LearningRateMonitor(),
        kinds.Timer("00:01:00:00"),
    ]
    shown = {"enable_progress_bar": True, "enable_model_summary": True, "precision": "bf16-mixed"}
    plugin = CheckpointIO({"secret": "swordfish"})
    trainer = fit(new_trainer(tmp_path, 1, *callbacks, plugins=[plugin], **shown), new_module())
    stream = recordable.dumps(trainer)
    assert b"swordfish" not in stream
    loaded = go_on(recordable.loads(stream), 2)
    assert list(map(type, loaded.callbacks)) == list(map(type, trainer.callbacks))
    assert loaded.precision == "bf16-mixed"
    assert recordable.load(loaded.checkpoint_callback.last_model_path, at="epoch") == 1


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_a_progress_bar_is_stored_while_it_is_drawn(bar, tmp_path):
    bar = getattr(pl.callbacks, bar)()
    fit(new_trainer(tmp_path, 1, Saver(), bar, enable_progress_bar=True), new_module())
    assert go_on(recordable.load("epoch-0"), 2).global_step == 6


def test_tensorboard_events_travel_with_the_trainer(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = pl.loggers.TensorBoardLogger(tmp_path / "first")
    stream = recordable.dumps(fit(new_trainer(tmp_path / "first", 1, logger=logger), new_module()))
    shutil.rmtree(tmp_path / "first")
    folder = go_on(recordable.loads(stream), 2).logger.log_dir
    assert sorted(each.step for each in events.EventAccumulator(folder).Reload().Scalars("loss")) == [
        *range(6)
    ]


def test_a_strategy_object_is_a_named_gap(tmp_path):
    trainer = new_trainer(tmp_path, 1, strategy=pl.strategies.DDPStrategy(), devices=1)
    with pytest.warns(UserWarning, match="Saved without strategy"):
        stream = recordable.dumps(trainer)
    assert recordable.loads(stream, provide={"strategy": "auto"}).max_epochs == 1


def test_the_older_package_name_works_too(tmp_path):
    pytest.importorskip("pytorch_lightning")
    code = """
        import recordable
        from tests.integrations.models.lightning_parts import *
        trainer = fit(new_trainer(".", 1, plugins=[CheckpointIO()]), new_module())
        loaded = recordable.loads(recordable.dumps(trainer))
        loaded.fit_loop.max_epochs = 2
        fit(loaded, loaded.lightning_module)
        kept = recordable.load(loaded.checkpoint_callback.best_model_path)
        print(type(loaded).__module__, kept["global_step"])
    """
    printed = processes.run_code(code, cwd=tmp_path, LIGHTNING_PACKAGE="pytorch_lightning")
    assert printed.split() == ["pytorch_lightning.trainer.trainer", "6"]
