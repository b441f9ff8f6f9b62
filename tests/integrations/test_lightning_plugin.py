"""The plugin beside Lightning's own files, wrappers and strategies. These guard `_lightning/patches.py`."""

import argparse
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

pytest.importorskip("lightning")

import torch
from lightning.fabric import Fabric

import recordable
from stores.local import LocalStore
from tests import processes
from tests.integrations.exact_fits import Dropping, fit, new_trainer, outcome
from tests.integrations.models.lightning_parts import CheckpointIO, Classifier, batches, pl
from tests.integrations.models.replay import digest

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings(
        "error:Saved without",
        "ignore:.*does not have many workers",
        "ignore:.*sampler has shuffling enabled",
        "ignore:Checkpoint directory",
        "ignore:This checkpoint has no RNG state",
    ),
]


def saver(**arguments):
    return pl.callbacks.ModelCheckpoint("kept", "{epoch}", **{"save_last": True} | arguments)


def kept():
    return {each.name: recordable.load(each, at="epoch") for each in Path("kept").iterdir()}


def background(inner=None):
    return [pl.plugins.AsyncCheckpointIO(inner or CheckpointIO())]


# Lightning's own files.


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_run_adopts_the_plugin_midway(save_last):
    fit(new_trainer(saver(save_last=save_last), max_epochs=2, plugins=None))
    expected = outcome(fit(new_trainer(max_epochs=4, plugins=None), start="kept/last.ckpt"))
    trainer = new_trainer(saver(save_last=save_last), max_epochs=4)
    with pytest.warns(UserWarning, match="has no RNG state"):
        assert outcome(fit(trainer, start="last")) == expected
    assert recordable.load(trainer.checkpoint_callback.last_model_path, at="epoch") == 3
    assert {each.name for each in Path("kept").glob("epoch*")} == {"epoch=3.ckpt"}
    assert save_last == "link" or kept() == {"epoch=3.ckpt": 3, "last.ckpt": 3}


def write_file(location, checkpoint):
    torch.save(checkpoint, "file")
    data = Path("file").read_bytes()
    location.store.write(location.path, len(data), [memoryview(data)])


def test_a_file_is_read_replaced_and_removed_on_any_store(place):
    io, file, url = CheckpointIO(place.options), place.location / "last.ckpt", f"{place.url}/last.ckpt"
    write_file(file, {"weight": torch.ones(2)})
    assert io.load_checkpoint(url, "meta")["weight"].is_meta
    io.save_checkpoint({"epoch": 2}, url)
    assert io.load_checkpoint(url) == {"epoch": 2}
    assert list(place.location.list()) == [("last.ckpt", True)]
    write_file(place.location / "old.ckpt", {})
    for name in ("last.ckpt", "old.ckpt", "missing.ckpt"):
        io.remove_checkpoint(f"{place.url}/{name}")
    assert not place.location.list()


def test_a_file_is_unpickled_only_with_consent():
    torch.save(checkpoint := {"hyper_parameters": argparse.Namespace(rate=1)}, "last.ckpt")
    with pytest.raises(recordable.UntrustedError, match=r"argparse\.Namespace.*weights_only=False"):
        CheckpointIO().load_checkpoint("last.ckpt")
    assert CheckpointIO().load_checkpoint("last.ckpt", weights_only=False) == checkpoint
    with recordable.options(allow_pickle=True):
        assert CheckpointIO().load_checkpoint("last.ckpt") == checkpoint
        with pytest.raises(recordable.UntrustedError):
            CheckpointIO().load_checkpoint("last.ckpt", weights_only=True)


def test_a_damaged_file_and_a_missing_one_are_named_as_such():
    torch.save({"weight": torch.ones(99)}, "last.ckpt")
    os.truncate("last.ckpt", 500)
    with pytest.raises(recordable.CorruptError, match=r"last\.ckpt"):
        CheckpointIO().load_checkpoint("last.ckpt")
    with pytest.raises(recordable.NotFoundError):
        CheckpointIO().load_checkpoint("other.ckpt")


def test_a_save_that_fails_leaves_the_file_where_it_was(place):
    write_file(place.location / "last.ckpt", {"epoch": 1})
    io, url = CheckpointIO(place.options), f"{place.url}/last.ckpt"
    with pytest.raises(recordable.UnsupportedError):
        io.save_checkpoint({"epoch": (each for each in ())}, url)
    assert list(place.location.list()) == [("last.ckpt", False)]
    assert io.load_checkpoint(url) == {"epoch": 1}


def test_after_a_kill_at_any_moment_of_a_save_over_a_file_the_old_or_the_new_is_found(monkeypatch):
    """The folder is copied before each change that the save makes, as a kill would leave it."""
    moments, lock = [], threading.RLock()

    def watched(change):
        def call(*arguments):
            with lock:
                moments.append(shutil.copytree("kept", f"moment-{len(moments)}"))
                return change(*arguments)

        return call

    Path("kept").mkdir()
    torch.save({"epoch": 1}, "kept/last.ckpt")
    with monkeypatch.context() as patch:
        for name in ("write", "publish", "delete", "move", "make_folder"):
            patch.setattr(LocalStore, name, watched(getattr(LocalStore, name)))
        CheckpointIO().save_checkpoint({"epoch": 2}, "kept/last.ckpt")

    found = []
    for folder in moments:
        found.append(CheckpointIO().load_checkpoint(f"{folder}/last.ckpt")["epoch"])
        trainer = new_trainer(pl.callbacks.ModelCheckpoint(folder))
        last = trainer._checkpoint_connector._parse_ckpt_path(
            pl.trainer.states.TrainerFn.FITTING, "last", True, True
        )
        assert CheckpointIO().load_checkpoint(last)["epoch"] in (1, 2)
        CheckpointIO().save_checkpoint({"epoch": 3}, f"{folder}/last.ckpt")
        assert os.listdir(folder) == ["last.ckpt"]
    assert found == sorted(found)
    assert set(found) == {1, 2}


def test_a_whole_bucket_may_be_the_checkpoint(memory_place):
    url = memory_place.url.partition("://")[0] + "://whole-bucket"
    CheckpointIO().save_checkpoint({"epoch": 1}, url)
    assert CheckpointIO().load_checkpoint(url) == {"epoch": 1}
    CheckpointIO().remove_checkpoint(url)
    with pytest.raises(recordable.NotFoundError):
        CheckpointIO().load_checkpoint(url)


def test_a_folder_with_other_files_is_never_taken_for_a_strategys_checkpoint():
    names = {"meta.pt", ".metadata", "todo.txt"}
    Path("notes").mkdir()
    for name in names:
        Path("notes", name).touch()
    CheckpointIO().remove_checkpoint("notes")
    CheckpointIO().save_checkpoint({"epoch": 1}, "notes")
    CheckpointIO().remove_checkpoint("notes")
    assert set(os.listdir("notes")) == names


# Links.


@pytest.mark.parametrize("plugins", [lambda: [CheckpointIO()], background], ids=["alone", "asynchronous"])
@pytest.mark.parametrize("has_symlinks", [True, False])
def test_the_last_is_a_link_or_else_a_copy(plugins, has_symlinks, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError("A required privilege is not held by the client")

    if not has_symlinks:
        monkeypatch.setattr(os, "symlink", refuse)
    fit(new_trainer(saver(save_last="link"), max_epochs=3, plugins=plugins()))
    assert kept() == {"epoch=2.ckpt": 2, "last.ckpt": 2}
    assert Path("kept/last.ckpt").is_symlink() == has_symlinks


def test_saving_to_the_name_of_a_link_spares_the_checkpoint_behind_it():
    fit(new_trainer(saver(save_last="link"), max_epochs=1))
    CheckpointIO().save_checkpoint({"epoch": 7}, "kept/last.ckpt")
    assert kept() == {"epoch=0.ckpt": 0, "last.ckpt": 7}


# Inside AsyncCheckpointIO.


class Late(CheckpointIO):
    """It writes nothing until the fit is over, and then notes what each save finds."""

    def __init__(self, failing=None):
        super().__init__()
        self.go, self.found, self.failing = threading.Event(), [], failing
        self.callback = pl.callbacks.LambdaCallback(on_train_end=lambda *_: self.go.set())

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert self.go.wait(60)
        self.found.append(sorted(each.name for each in Path("kept").glob("*")))
        if checkpoint["epoch"] == self.failing:
            raise OSError("The disk is full")
        super().save_checkpoint(checkpoint, path, storage_options)


def test_a_checkpoint_is_removed_only_after_the_next_is_written():
    late = Late()
    fit(new_trainer(saver(save_last=False), late.callback, max_epochs=3, plugins=background(late)))
    assert late.found == [[], ["epoch=0.ckpt"], ["epoch=1.ckpt"]]
    assert kept() == {"epoch=2.ckpt": 2}


def test_a_failed_asynchronous_save_costs_no_earlier_checkpoint():
    late = Late(failing=1)
    with pytest.raises(OSError, match="disk is full"):
        fit(new_trainer(saver(save_last=False), late.callback, max_epochs=2, plugins=background(late)))
    assert kept() == {"epoch=0.ckpt": 0}


def test_a_load_waits_for_an_asynchronous_save():
    trainer = fit(new_trainer(max_epochs=1, plugins=background()))
    trainer.save_checkpoint("last.ckpt")
    assert trainer.strategy.load_checkpoint("last.ckpt")["global_step"] == 4
    trainer.strategy.checkpoint_io.teardown()


def test_a_stored_trainer_keeps_the_wrapper_and_no_credentials():
    stream = recordable.dumps(
        fit(new_trainer(max_epochs=1, plugins=background(CheckpointIO({"key": "swordfish"}))))
    )
    assert b"swordfish" not in stream
    io = recordable.loads(stream).strategy.checkpoint_io
    assert (type(io), type(io.checkpoint_io)) == (pl.plugins.AsyncCheckpointIO, CheckpointIO)


# A module from a checkpoint.


@pytest.mark.parametrize("uses_plugin", [True, False])
def test_load_from_checkpoint_reads_a_folder_as_it_does_a_file(uses_plugin):
    trainer = new_trainer(max_epochs=1, plugins=[CheckpointIO()] if uses_plugin else None)
    trainer.fit(module := Classifier(width=3), batches(), batches())
    trainer.save_checkpoint("last.ckpt")
    loaded = Classifier.load_from_checkpoint("last.ckpt", rate=0.5)
    assert dict(loaded.hparams) == {"width": 3, "rate": 0.5}
    assert digest(loaded.state_dict()) == digest(module.state_dict())
    with pytest.raises(FileNotFoundError):
        Classifier.load_from_checkpoint("other.ckpt")


def test_load_from_checkpoint_reads_a_url(place):
    trainer = fit(new_trainer(max_epochs=1, plugins=[CheckpointIO(place.options)]))
    trainer.save_checkpoint(place.url)
    with recordable.options(storage_options=place.options):
        loaded = Dropping.load_from_checkpoint(place.url)
    assert digest(loaded.state_dict()) == digest(trainer.lightning_module.state_dict())


class Configured(pl.LightningModule):
    is_all = False
    """Whether its config is all of its hyperparameters, or one of them."""

    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(*[cfg] if self.is_all else [])
        self.line, self.width = torch.nn.Linear(4, cfg.model.width), cfg.model.width

    def training_step(self, batch):
        return self.line(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class WhollyConfigured(Configured):
    is_all = True


@pytest.mark.parametrize("cls", [Configured, WhollyConfigured])
@pytest.mark.parametrize("plugins", [lambda: [CheckpointIO()], background], ids=["alone", "asynchronous"])
def test_hydras_hyperparameters_come_back_with_no_trust_given(cls, plugins, tmp_path):
    hydra = pytest.importorskip("hydra")
    Path("config.yaml").write_text("classes: 2\nmodel: {width: '${classes}', sizes: [1, 2]}")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        cfg = hydra.compose("config", ["classes=3"])
    new_trainer(saver(), max_epochs=1, plugins=plugins()).fit(cls(cfg), batches())
    trainer = new_trainer(saver(), max_epochs=2, plugins=plugins())
    trainer.fit(module := cls(cfg), batches(), ckpt_path="last")
    loaded = cls.load_from_checkpoint("kept/last.ckpt")
    assert (trainer.global_step, loaded.width, loaded.hparams) == (6, 3, module.hparams)
    assert digest(loaded.state_dict()) == digest(module.state_dict())


# Fabric, and several ranks.


def test_fabric_reads_its_own_file_saves_over_it_and_resumes_the_generators():
    def state(fabric):
        return {"model": fabric.setup(torch.nn.Linear(2, 2)), "step": 0}

    stock, fabric = Fabric(accelerator="cpu"), Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    stock.save("last.ckpt", first := state(stock) | {"step": 1})
    second, third = state(fabric), state(fabric) | {"rng": recordable.RngState()}
    assert fabric.load("last.ckpt", second) == {}
    fabric.save("last.ckpt", second | {"rng": recordable.RngState()})
    draw = torch.rand(1)
    assert fabric.load("last.ckpt", third) == {}
    assert torch.equal(torch.rand(1), draw)
    assert third["step"] == recordable.load("last.ckpt", at="step") == 1
    assert torch.equal(third["model"].weight, first["model"].weight)


def on_two_ranks(job, package):
    """Each rank's unbroken outcomes, once its resumed ones are seen to equal them."""
    pytest.importorskip(package)
    processes.run("-m", "tests.integrations.lightning_ranks", job, cwd=Path.cwd(), LIGHTNING_PACKAGE=package)
    ranks = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(2)]
    for pairs in ranks:
        for name, (unbroken, resumed) in pairs.items():
            assert resumed == unbroken, name
    return [{name: unbroken for name, (unbroken, _) in pairs.items()} for pairs in ranks]


@pytest.mark.slow
def test_each_rank_of_ddp_resumes_with_its_own_generators():
    first, second = on_two_ranks("ddp", "lightning")
    assert first.keys() == {"within an epoch", "last batch", "own hook", "last step", "entry"}
    assert first["entry"]["next draw"] != second["entry"]["next draw"]
    with pytest.warns(UserWarning, match=r"of 2 rank\(s\), and this fit has 1"):
        fit(new_trainer(max_epochs=3), start="all/step=02.ckpt")


@pytest.mark.slow
def test_model_parallel_checkpoints_are_folders_that_resume_exactly_and_are_pruned():
    on_two_ranks("model parallel", "pytorch_lightning")
    for name in ("sharded", "whole", "adopted"):
        assert sorted(os.listdir(name)) == ["epoch=2.ckpt", "last.ckpt"]
        assert recordable.load(f"{name}/last.ckpt", at="state_dict")["layers.0.weight"].shape == (8, 4)
