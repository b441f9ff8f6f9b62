"""These also guard the private names of Lightning's loops that `recordable/data/trainers.py` reads."""

import json
import multiprocessing
from itertools import islice

import pytest

pytest.importorskip("lightning")
pytest.importorskip("torchdata")

from torch.utils.data import DataLoader

from recordable import ResumableLoader
from recordable.integrations.lightning import CheckpointIO
from tests.data.loader_parts import Noisy, SizedStream, StatefulStream, Stream
from tests.integrations.loader_fits import LOADERS, Watcher, fit, keeping_all, loader, new_trainer
from tests.processes import run, run_code

pytestmark = pytest.mark.filterwarnings(
    "error:.*ResumableLoader",
    "error:.*repeat or miss",
    "ignore:Your `IterableDataset` has `__len__`",
    "ignore:Checkpoint directory",
    "ignore:Be aware that when using `ckpt_path`",
    "ignore:You defined a `validation_step`",
    "ignore:'set_vital' is deprecated",
)

each_loader = pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)


def plain_loop(data, epochs):
    return [batch for _ in range(epochs) for batch in data]


@each_loader
def test_a_fit_trains_on_what_a_plain_loop_reads(build):
    assert fit(build(), max_epochs=3).trained == plain_loop(build(), 3)


SAVES = {
    "each step": ({"every_n_train_steps": 1}, {"max_epochs": 3}),
    "each step, counting steps": ({"every_n_train_steps": 1}, {"max_steps": 11}),
    "each step, accumulating": ({"every_n_train_steps": 1}, {"max_epochs": 3, "accumulate_grad_batches": 3}),
    "each epoch": ({"save_on_train_epoch_end": True}, {"max_epochs": 3}),
    "each epoch, counting steps": ({"save_on_train_epoch_end": True}, {"max_steps": 12}),
    "each validation": ({"save_on_train_epoch_end": False}, {"max_epochs": 3}),
    "two validations": ({"save_on_train_epoch_end": False}, {"max_epochs": 3, "val_check_interval": 2}),
}


@each_loader
@pytest.mark.parametrize(("when", "arguments"), SAVES.values(), ids=SAVES)
def test_a_fit_resumed_from_any_checkpoint_trains_on_what_an_unbroken_one_does(
    tmp_path, build, when, arguments
):
    unbroken = fit(build(), loader(range(4)), callbacks=[keeping_all(tmp_path, **when)], **arguments)
    checkpoints = sorted(tmp_path.iterdir())
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        resumed = fit(build(), loader(range(4)), start=checkpoint, **arguments)
        assert resumed.trained == unbroken.trained, checkpoint.name


@each_loader
@pytest.mark.parametrize("stops", [(2, 7), (3, 4, 9), (4, 8)], ids=str)
def test_a_fit_that_max_steps_stopped_goes_on_with_the_rest_of_its_epoch(tmp_path, build, stops):
    start = None
    for steps in (*stops, 14):
        trainer = new_trainer(max_steps=steps, limit_val_batches=0)
        trainer.fit(module := Watcher(), build(), ckpt_path=start)
        trainer.save_checkpoint(start := tmp_path / "last.ckpt")
    assert module.trained == fit(build(), max_steps=14).trained


@pytest.mark.parametrize("name", ["shuffled", "sized stream"])
def test_limit_train_batches_takes_the_start_of_each_epoch_also_after_a_resume(tmp_path, name):
    build, arguments = LOADERS[name], {"max_epochs": 3, "limit_train_batches": 3}
    expected = [batch for index, batch in enumerate(plain_loop(build(), 3)) if index % 4 < 3]
    assert (
        fit(build(), callbacks=[keeping_all(tmp_path, every_n_train_steps=1)], **arguments).trained
        == expected
    )
    for checkpoint in tmp_path.iterdir():
        assert fit(build(), start=checkpoint, **arguments).trained == expected, checkpoint.name


def test_a_stream_without_a_length_warns_when_a_limit_makes_it_start_again():
    with pytest.warns(UserWarning, match="use max_steps"):
        assert len(fit(loader(Stream(99)), max_epochs=2, limit_train_batches=3).trained) == 6


def indices_only(samples):
    return [sample[0] for sample in samples]


@pytest.mark.parametrize("dataset", [Noisy, Stream, SizedStream, StatefulStream])
@pytest.mark.parametrize("arguments", [{}, {"val_check_interval": 2}, {"limit_val_batches": 3}], ids=str)
def test_every_validation_starts_at_the_first_batch(dataset, arguments):
    validation = ResumableLoader(dataset(8), 2, collate_fn=indices_only)
    module = fit(LOADERS["shuffled"](), validation, max_epochs=2, **arguments)
    reference = fit(
        LOADERS["shuffled"](), DataLoader(range(8), 2, collate_fn=list), max_epochs=2, **arguments
    )
    assert module.validated == reference.validated


def test_validate_reads_everything_each_time():
    module, data, trainer = Watcher(), loader(range(6)), new_trainer()
    for _ in range(3):
        trainer.validate(module, data, verbose=False)
    assert module.validated == [list(loader(range(6)))] * 3


def test_one_loader_may_serve_training_and_validation():
    data = loader(range(8))
    module = fit(data, data, max_epochs=2, val_check_interval=2)
    assert module.trained == plain_loop(loader(range(8)), 2)
    assert module.validated[1:] == [module.trained[:4]] * 4


@each_loader
def test_a_second_fit_with_a_new_trainer_starts_at_epoch_0(build):
    data = build()
    fit(data, max_steps=6)
    assert fit(data, max_epochs=2).trained == fit(build(), max_epochs=2).trained


@each_loader
def test_a_second_fit_with_the_same_trainer_goes_on(build):
    module, data, trainer = Watcher(), build(), new_trainer(max_epochs=1, limit_val_batches=0)
    trainer.fit(module, data)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, data)
    assert module.trained == fit(build(), max_epochs=3).trained


def test_a_new_trainer_goes_on_from_a_position_that_the_program_restored():
    first, second = LOADERS["shuffled"](), LOADERS["shuffled"]()
    list(first), list(islice(first, 1))
    second.load_state_dict(first.state_dict())
    assert fit(second, max_epochs=2).trained == plain_loop(first, 2)


@pytest.mark.parametrize("name", ["shuffled", "stream"])
@pytest.mark.parametrize("is_kept", [False, True])
def test_reloading_the_loaders_changes_nothing(name, is_kept):
    build, module = LOADERS[name], Watcher()
    kept = build()
    module.train_dataloader = (lambda: kept) if is_kept else build
    new_trainer(max_epochs=3, limit_val_batches=0, reload_dataloaders_every_n_epochs=1).fit(module)
    assert module.trained == plain_loop(build(), 3)


def test_a_checkpoint_of_a_plain_dataloader_gives_a_warning_within_an_epoch(tmp_path):
    saves = keeping_all(tmp_path, every_n_train_steps=2)
    fit(DataLoader(range(8), 2, collate_fn=repr), callbacks=[saves], max_steps=3)
    with pytest.warns(UserWarning, match="has no position"):
        fit(loader(range(8)), start=saves.best_model_path, max_epochs=1)


@pytest.mark.parametrize("at_epoch_end", [True, False], ids=["each epoch", "each validation"])
def test_a_dataset_may_grow_between_epochs(tmp_path, at_epoch_end):
    saves = keeping_all(tmp_path, save_on_train_epoch_end=at_epoch_end)
    fit(loader(range(8), shuffle=True), loader(range(2)), callbacks=[saves], max_epochs=1)
    module = fit(loader(range(12), shuffle=True), loader(range(2)), start=saves.best_model_path, max_epochs=2)
    assert sorted(index for batch in module.trained[4:] for index in json.loads(batch)) == list(range(12))


def test_an_epoch_that_lightning_loses_to_a_grown_dataset_gives_a_warning(tmp_path):
    saves = keeping_all(tmp_path, every_n_train_steps=4)
    fit(loader(range(8)), callbacks=[saves], max_epochs=1)
    with pytest.warns(UserWarning, match="that epoch is empty"):
        fit(loader(range(12)), start=saves.best_model_path, max_epochs=2)


def test_a_shorter_loader_that_is_cycled_never_repeats_a_pass_and_resumes_exactly(tmp_path):
    def both():
        return [loader(Noisy(8), shuffle=True), loader(Noisy(5), shuffle=True)]

    trained = fit(both(), callbacks=[keeping_all(tmp_path, every_n_train_steps=1)], max_epochs=3).trained
    assert len({short for _, short in trained}) == 12
    for checkpoint in tmp_path.iterdir():
        assert fit(both(), start=checkpoint, max_epochs=3).trained == trained, checkpoint.name


class ReadsOn(StatefulStream):
    """Each epoch takes the next samples of an endless source."""

    def __iter__(self):
        for _ in range(4 - self.done % 4):
            self.done += 1
            yield self.done


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: loader(Noisy(8), shuffle=True, seed=seed),
        lambda seed: loader(ReadsOn()),
        lambda seed: [loader(Noisy(8)), loader(Noisy(5), shuffle=True)],
    ],
    ids=["another seed", "a stream that reads on", "cycled"],
)
def test_the_state_in_a_checkpoint_of_an_epochs_end_is_used(tmp_path, build):
    saves = keeping_all(tmp_path, save_on_train_epoch_end=True)
    trained = fit(build(1), callbacks=[saves], max_epochs=3).trained
    for checkpoint in tmp_path.iterdir():
        assert fit(build(2), start=checkpoint, max_epochs=3).trained == trained, checkpoint.name


def test_a_module_that_asks_for_the_number_of_steps_resumes_exactly(tmp_path):
    class Scheduled(Watcher):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 12
            return super().configure_optimizers()

    def trained(*callbacks, start=None):
        trainer = new_trainer(*callbacks, max_epochs=3, limit_val_batches=0)
        trainer.fit(module := Scheduled(), LOADERS["shuffled"](), ckpt_path=start)
        return module.trained

    unbroken = trained(keeping_all(tmp_path, every_n_train_steps=1))
    for checkpoint in tmp_path.iterdir():
        assert trained(start=checkpoint) == unbroken, checkpoint.name


def test_workers_change_nothing_and_end_with_the_fit(tmp_path):
    def build():
        return loader(Noisy(8), shuffle=True, num_workers=1, persistent_workers=True)

    before, saves = set(multiprocessing.active_children()), keeping_all(tmp_path, every_n_train_steps=6)
    first, expected = build(), plain_loop(LOADERS["shuffled"](), 2)
    assert fit(first, callbacks=[saves], max_epochs=2).trained == expected
    assert fit(build(), start=saves.best_model_path, max_epochs=2).trained == expected
    assert set(multiprocessing.active_children()) <= before
    first.set_epoch(0)
    assert list(first) == expected[:4]


def test_each_of_two_ranks_resumes_its_own_share_from_the_checkpoint_of_rank_0(tmp_path):
    run("-m", "tests.integrations.loader_ranks", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("shuffled", "stream"):
        first_epoch = [index for rank in ranks for batch in rank[name]["unbroken"][:4] for index in batch]
        assert sorted(first_epoch) == list(range(16))
        for rank in ranks:
            assert len(rank[name]["unbroken"]) == 11
            assert rank[name]["resumed"] == rank[name]["unbroken"][6:]


def test_a_fit_resumes_in_a_new_process_through_the_plugin(tmp_path):
    saves = keeping_all(tmp_path, every_n_train_steps=6)
    unbroken = fit(LOADERS["stream"](), callbacks=[saves], plugins=[CheckpointIO()], max_steps=11)
    code = """
        import json, sys
        from recordable.integrations.lightning import CheckpointIO
        from tests.integrations.loader_fits import LOADERS, fit

        module = fit(LOADERS["stream"](), start=sys.argv[1], plugins=[CheckpointIO()], max_steps=11)
        print(json.dumps(module.trained))
    """
    assert json.loads(run_code(code, saves.best_model_path)) == unbroken.trained
