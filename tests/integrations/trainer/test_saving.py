"""Which steps a trainer with the mixin saves and keeps, what they hold, and what it refuses."""

import inspect
import shutil

import pytest
import torch

import recordable
from recordable.integrations.transformers.training import mixin
from tests.integrations.trainer import parts
from tests.integrations.trainer.parts import CheckpointMixin, build, crash, mixed, trained, transformers

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:(tests|transformers.trainer)", "ignore:mtime may not"
)


def scored(*scores, **changes):
    """The arguments of a job whose evaluation after step N gives the Nth score, which is not logged."""

    def scoring(base):
        class Scoring(base):
            def evaluate(self, *args, **kwargs):
                return super().evaluate(*args, **kwargs) | {"eval_score": scores[self.state.global_step - 1]}

        return Scoring

    usual = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": len(scores)}
    best = {"metric_for_best_model": "score", "load_best_model_at_end": True}
    return scoring(transformers.Trainer), usual | best | changes


def stock_steps(folder):
    return sorted(int(each.name.partition("-")[2]) for each in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("limit", [None, 2, 3])
@pytest.mark.parametrize(
    "scores", [(1, 9, 2, 3, 4), (1, 2, 3, 9, 4), (1, 2, 3, 4, 9), (1, 9, 9, float("nan"), 4)], ids=str
)
def test_it_keeps_the_steps_and_ends_with_the_model_that_a_stock_trainer_does(tmp_path, scores, limit):
    cls, changes = scored(*scores, save_total_limit=limit)
    expected = trained(build(tmp_path / "stock", cls, **changes))
    assert trained(trainer := build(tmp_path / "run", mixed(cls), **changes)) == expected
    run = recordable.Run(tmp_path / "run")
    assert run.steps() == stock_steps(tmp_path / "stock")
    assert trainer.state.best_model_checkpoint == run.path("best") == run.path(scores.index(9) + 1)


def test_a_limit_of_one_keeps_the_latest_step_beside_the_best(tmp_path):
    cls, changes = scored(1, 9, 2, 3, save_total_limit=1)
    trained(build(tmp_path, mixed(cls), **changes))
    assert recordable.Run(tmp_path).steps() == [2, 4]


def test_the_best_model_is_the_best_of_those_that_were_saved(tmp_path):
    cls, changes = scored(9, 1, 2, 5, 2, 3, save_steps=2, save_total_limit=2)
    ended = trained(build(tmp_path, mixed(cls), **changes))
    assert ended == parts.digest(recordable.Run(tmp_path).load(4, at="model"))


def test_the_best_model_comes_from_the_mirror_on_a_new_disk(tmp_path, memory_place):
    cls, changes = scored(1, 9, 2, 3, 4, save_total_limit=2)
    keywords = {"mirror": memory_place.url, "background": True}
    crash(build(tmp_path / "disk", mixed(cls), checkpoint=keywords, **changes), 4)
    shutil.rmtree(tmp_path / "disk")
    ended = trained(build(tmp_path / "new", mixed(cls), checkpoint=keywords, **changes), True)
    assert ended == trained(build(tmp_path / "stock", cls, **changes))


@pytest.mark.parametrize("scores", [(1, 9, 2, 3), (1, 2, 9, 3)], ids=["before", "after"])
def test_a_stock_trainers_best_model_counts_after_a_move_to_a_bucket(tmp_path, memory_place, scores):
    cls, changes = scored(*scores, save_total_limit=1)
    crash(build(tmp_path / "job", cls, **changes), 2, resume=None)
    moved = build(tmp_path / "job", mixed(cls), checkpoint={"where": memory_place.url}, **changes)
    assert trained(moved, True) == trained(build(tmp_path / "stock", cls, **changes))


def test_a_stock_trainers_folders_are_never_pruned(tmp_path):
    cls, changes = scored(1, 2, 9, 3, save_total_limit=1)
    crash(build(tmp_path, cls, **changes), 2, resume=None)
    trained(build(tmp_path, mixed(cls), **changes), True)
    assert stock_steps(tmp_path) == [2]


@pytest.mark.parametrize("first", ["stock", "run"])
def test_a_best_checkpoint_that_is_gone_is_warned_of_and_the_next_best_takes_its_place(tmp_path, first):
    cls, changes = scored(9, 1, 5, 3)
    crash(build(tmp_path, cls if first == "stock" else mixed(cls), **changes), 2, resume=None)
    shutil.rmtree(best := tmp_path / ("checkpoint-1" if first == "stock" else "step-000001"))
    with pytest.warns(UserWarning, match=f"{best}, is gone"):
        ended = trained(build(tmp_path, mixed(cls), **changes), True)
    assert ended == parts.digest(recordable.Run(tmp_path).load(3, at="model"))


def test_the_best_model_may_be_of_the_run_that_this_one_began_from(tmp_path):
    cls, changes = scored(9, 1, 5, 3)
    crash(build(tmp_path / "old", mixed(cls), **changes), 2)
    crash(build(tmp_path / "new", mixed(cls), **changes), 3, resume=tmp_path / "old")
    ended = trained(build(tmp_path / "new", mixed(cls), **changes), True)
    assert ended == parts.digest(recordable.Run(tmp_path / "old").load(1, at="model"))


def test_a_damaged_best_model_comes_from_the_mirror(tmp_path, memory_place):
    cls, changes = scored(9, 1, 2)
    keywords = {"checkpoint": {"mirror": memory_place.url, "reuse": False}}
    expected = trained(build(tmp_path, mixed(cls), **keywords, **changes))
    parts.damage(tmp_path / "step-000001", "**/model/**/*.safetensors")
    with pytest.warns(UserWarning, match="best model from the mirror"):
        assert trained(build(tmp_path, mixed(cls), **keywords, **changes), True) == expected


def test_saving_the_best_does_not_cancel_the_saves_of_an_interval(tmp_path):
    cls, changes = scored(1, 9, 2, 3, save_strategy="best")
    trained(build(tmp_path, mixed(cls), checkpoint={"interval": 3600}, **changes))
    assert recordable.Run(tmp_path).steps() == [1, 2, 4]


def test_an_interval_saves_by_the_clock_and_at_the_end(tmp_path):
    for folder, interval, expected in (("often", 0, [1, 2, 3]), ("seldom", 3600, [3])):
        trained(build(tmp_path / folder, checkpoint={"interval": interval}, save_strategy="no", max_steps=3))
        assert recordable.Run(tmp_path / folder).steps() == expected


def test_saving_by_epoch_and_a_model_alone(tmp_path):
    trained(build(tmp_path, save_strategy="epoch", save_only_model=True))
    assert recordable.Run(tmp_path).steps() == [6, 12, 14]
    assert {"model", "optimizer", "scheduler"} & set(recordable.load(tmp_path)) == {"model"}


def test_a_step_loads_whole_with_default_trust_beside_what_save_model_wrote(tmp_path):
    trainer = build(tmp_path, bf16=True, logging_steps=7, eval_strategy="steps", eval_steps=7)
    ended = trained(trainer)
    trainer.save_model()
    step = recordable.load(tmp_path)
    assert parts.digest(step["model"]) == ended
    assert step["optimizer"].param_groups[0]["params"][0] is step["model"].transformer.wte.weight
    assert step["processing_class"]("a b")["input_ids"] == [3, 4]
    assert step["trainer_state"]["global_step"] == 14
    assert set(recordable.inspect(tmp_path).metrics) == {"loss", "eval_loss"}
    assert not list(tmp_path.glob("checkpoint-*"))


def test_the_trainer_is_left_with_its_own_callbacks(tmp_path):
    trainer = build(tmp_path, max_steps=1)
    before = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.callback_handler.callbacks == before


def test_a_job_that_would_spoil_a_run_is_refused_before_it_trains(tmp_path):
    crash(build(tmp_path), 5)
    trainer = build(tmp_path)
    with pytest.raises(recordable.MismatchError, match="resume_from_checkpoint=True"):
        trainer.train()
    assert parts.digest(trainer.model) == parts.digest(parts.model())


def test_a_job_that_saves_nothing_leaves_a_run_alone(tmp_path):
    crash(build(tmp_path), 5)
    assert trained(build(tmp_path, save_strategy="no")) == parts.stock(tmp_path)


class OwnFolder(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("DeepSpeed", lambda trainer: setattr(trainer, "is_deepspeed_enabled", True)),
        ("FSDP", lambda trainer: setattr(trainer, "is_fsdp_enabled", True)),
        ("auto_find_batch_size", lambda trainer: setattr(trainer.args, "auto_find_batch_size", True)),
        ("push_to_hub", lambda trainer: setattr(trainer.args, "push_to_hub", True)),
        ("lomo", lambda trainer: setattr(trainer.args, "optim", type(trainer.args.optim)("lomo"))),
        (
            "OwnFolder, which has its own `_save_checkpoint`",
            lambda trainer: setattr(trainer, "__class__", mixed(OwnFolder)),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_refused_by_name_before_training(tmp_path, name, change):
    trainer = build(tmp_path)
    assert trainer.is_deepspeed_enabled is trainer.is_fsdp_enabled is False
    change(trainer)
    with pytest.raises(recordable.UnsupportedError, match=name):
        trainer.train()
    assert trainer.state.global_step == 0


def test_mistakes_in_using_the_mixin_are_named(tmp_path):
    with pytest.raises(TypeError, match="before its trainer"):
        type("Backwards", (transformers.Trainer, CheckpointMixin), {})
    with pytest.raises(TypeError, match="dict of keywords"):
        build(tmp_path, checkpoint="s3://bucket/run")
    with pytest.raises(TypeError, match="mirorr"):
        build(tmp_path, checkpoint={"mirorr": "elsewhere"}).train()
    with pytest.raises(ValueError, match="decide `mode`"):
        build(tmp_path, checkpoint={"mode": "max"}, metric_for_best_model="loss").train()
    with pytest.raises(recordable.NotFoundError):
        build(tmp_path).train(str(tmp_path / "checkpoint-3"))
    recordable.save({"model": torch.nn.Linear(1, 1)}, tmp_path / "other")
    with pytest.raises(recordable.NotFoundError, match="trainer_state"):
        build(tmp_path).train(str(tmp_path / "other"))


def test_trainer_still_has_and_calls_each_private_method_that_the_mixin_knows(tmp_path):
    overridden = {name for name, value in vars(CheckpointMixin).items() if inspect.isfunction(value)}
    ours = {"__init__", "train", "_overriding_classes", "get_resumed_dataloader"}
    source = inspect.getsource(transformers.Trainer)
    for name in (overridden - ours) | {*mixin.REPLACED, *mixin.BYPASSED}:
        assert f"def {name}(" in source and f"self.{name}" in source, name
    assert build(tmp_path)._created_lr_scheduler is False
