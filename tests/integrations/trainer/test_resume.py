"""A trainer with the mixin, stopped and resumed, ends with the weights of a stock trainer that never stopped."""

import shutil
import warnings

import pytest
import torch

import recordable
from tests.integrations.trainer import parts
from tests.integrations.trainer.parts import build, crash, damage, mixed, stock, trained, transformers

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(tests|transformers.trainer)")

BY_LENGTH = (
    {"group_by_length": True}
    if transformers.__version__ < "5"
    else {"train_sampling_strategy": "group_by_length"}
)


class Plain(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4, True, collate_fn=self.data_collator)


class Seeded(transformers.Trainer):
    def get_train_dataloader(self):
        generator = torch.Generator().manual_seed(5)
        return torch.utils.data.DataLoader(
            self.train_dataset, 4, True, collate_fn=self.data_collator, generator=generator
        )


class Resumable(transformers.Trainer):
    def get_train_dataloader(self):
        workers, shuffles = self.args.dataloader_num_workers, hasattr(self.train_dataset, "__len__")
        return recordable.ResumableLoader(
            self.train_dataset,
            self.args.train_batch_size,
            shuffles,
            collate_fn=self.data_collator,
            num_workers=workers,
        )


class Drawing(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        torch.rand(1)

    on_train_begin = on_epoch_end = on_epoch_begin


class EndingEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 4


JOBS = {
    "usual": dict,
    "accumulating": lambda: {"gradient_accumulation_steps": 4, "max_steps": 6},
    "masking at random": lambda: {"masks": True},
    "masking and accumulating": lambda: {"masks": True, "gradient_accumulation_steps": 2, "max_steps": 7},
    "grouped by length": lambda: BY_LENGTH | {"per_device_train_batch_size": 2, "max_steps": 15},
    "evaluating by epoch": lambda: {"eval_strategy": "epoch", "eval_on_start": True},
    "on a plateau": lambda: {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "factor": 0.7, "threshold": 0.1},
    },
    "LoRA": lambda: {"parts": {"model": parts.with_lora(parts.model())}},
    "bf16, checkpointing and noise": lambda: {
        "bf16": True,
        "gradient_checkpointing": True,
        "neftune_noise_alpha": 1,
    },
    "Adafactor": lambda: {"optim": "adafactor", "lr_scheduler_type": "cosine"},
    "model_init": lambda: {"parts": {"model": None, "model_init": parts.model}},
    "drawing callback": lambda: {"parts": {"callbacks": [Drawing()]}},
    "stream": lambda: {"parts": {"train_dataset": parts.data(60).to_iterable_dataset()}, "masks": True},
    "plain loader": lambda: {"cls": Plain, "masks": True},
    "loader with a generator": lambda: {"cls": Seeded},
    "ResumableLoader": lambda: {"cls": Resumable, "masks": True},
    "ResumableLoader with workers": lambda: {"cls": Resumable, "masks": True, "dataloader_num_workers": 1},
    "ResumableLoader of a stream": lambda: {
        "cls": Resumable,
        "parts": {"train_dataset": parts.data().to_iterable_dataset()},
    },
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_is_stopped_again_and_again_ends_as_an_unbroken_stock_one(tmp_path, name):
    def job(folder, wrap, **changes):
        given = {"cls": transformers.Trainer} | JOBS[name]()
        return build(tmp_path / folder, wrap(given.pop("cls")), **given, **changes)

    unbroken = job("stock", lambda cls: cls, save_strategy="no")
    expected = trained(unbroken)
    # The first steps of an epoch, its middle and its end, and the same in a later one.
    for step in (each for each in (1, 2, 4, 6, 7, 9, 13) if each < unbroken.args.max_steps):
        crash(job("run", mixed, save_steps=1, save_total_limit=1), step)
    assert trained(job("run", mixed, save_steps=1, save_total_limit=1), True) == expected


def test_a_finished_job_that_is_started_again_takes_no_further_step(tmp_path):
    changes = {"lr_scheduler_type": "constant"}
    finished = trained(build(tmp_path, **changes), True)
    assert trained(again := build(tmp_path, **changes), True) == finished
    assert again.state.global_step == 14


def test_more_steps_stretch_the_schedule_as_in_a_stock_trainer(tmp_path):
    for folder, cls in (("stock", transformers.Trainer), ("run", parts.Mixed)):
        trained(build(tmp_path / folder, cls, max_steps=4))
    expected = trained(build(tmp_path / "stock", transformers.Trainer, max_steps=6), True)
    with pytest.warns(UserWarning, match="not as they were saved: scheduler/lr_lambdas"):
        assert trained(build(tmp_path / "run", max_steps=6), True) == expected


@pytest.mark.parametrize("cls", [transformers.Trainer, Resumable])
@pytest.mark.parametrize("files", ["**/optimizer/**/*.safetensors", "*/record.json", "manifest*"])
def test_it_falls_back_past_a_damaged_step_into_an_earlier_epoch(tmp_path, files, cls):
    crash(build(tmp_path / "run", mixed(cls)), 9)
    damage(tmp_path / "run" / "step-000008", files)
    with pytest.warns(UserWarning, match="Resumed from step 4, passing over damage in step 8") as caught:
        resumed = trained(build(tmp_path / "run", mixed(cls)), True)
    assert resumed == trained(build(tmp_path / "stock", cls))
    assert sum("damage" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("files", ["*/**/*.safetensors", "*/manifest*"])
def test_it_never_starts_afresh_because_all_steps_are_damaged(tmp_path, files):
    crash(build(tmp_path), 9)
    damage(tmp_path, files)
    with pytest.raises(recordable.CorruptError):
        build(tmp_path).train(True)


def test_a_step_that_is_named_is_gone_back_to(tmp_path):
    expected = trained(build(tmp_path))
    crash(build(tmp_path, save_steps=4), 9, resume=tmp_path / "step-000004")
    assert recordable.Run(tmp_path).steps() == [4, 8]
    assert trained(build(tmp_path), str(tmp_path)) == expected


@pytest.mark.parametrize("source", ["old", "old/step-000004", "copy"])
def test_a_step_of_another_run_starts_a_new_one(tmp_path, source):
    crash(build(tmp_path / "old", masks=True), 9)
    shutil.copytree(tmp_path / "old" / "step-000004", tmp_path / "copy")
    assert trained(build(tmp_path / "new", masks=True), tmp_path / source) == stock(tmp_path, masks=True)
    assert recordable.Run(tmp_path / "old").steps() == [4, 8]


@pytest.mark.parametrize("resume", [True, "checkpoint-4"])
def test_it_takes_over_from_a_stock_trainer(tmp_path, resume):
    crash(build(tmp_path, transformers.Trainer), 5, resume=None)
    crash(build(tmp_path), 9, resume=resume is True or str(tmp_path / resume))
    assert recordable.Run(tmp_path).steps() == [8]
    assert trained(build(tmp_path), True) == stock(tmp_path)


def test_it_passes_over_a_folder_that_a_stock_trainer_left_incomplete(tmp_path):
    crash(build(tmp_path, transformers.Trainer), 9, resume=None)
    (tmp_path / "checkpoint-8" / "trainer_state.json").unlink()
    with pytest.warns(UserWarning, match="checkpoint-8 is incomplete.*from .*checkpoint-4"):
        crash(build(tmp_path), 5)
    (tmp_path / "checkpoint-4" / "trainer_state.json").unlink()
    with pytest.raises(recordable.CorruptError, match="checkpoint-8 is incomplete"):
        build(tmp_path).train(True)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({}, {"gradient_accumulation_steps": 2}, "Samples may be repeated or skipped"),
        ({}, {"per_device_train_batch_size": 2}, "batch_size from 4 to 2"),
        ({}, {"parts": {"train_dataset": parts.data(23)}}, "samples from 24 to 23"),
        ({}, {"data_seed": 7}, "seed from 42 to 7"),
        ({"cls": mixed(Resumable)}, {"cls": mixed(Resumable), "per_device_train_batch_size": 2}, "6 to 12"),
        ({"parts": {"callbacks": [EndingEpochs()]}}, {}, "saved at batch 0 of epoch 1"),
        ({}, {"learning_rate": 0.5}, "saved values were restored"),
        ({"save_only_model": True}, {}, "the optimizer and the learning rate schedule start afresh"),
        ({}, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}, "persistent workers"),
    ],
    ids=[
        "accumulation",
        "batch size",
        "data",
        "seed",
        "resumable",
        "ended epoch",
        "rate",
        "model alone",
        "workers",
    ],
)
def test_a_resume_that_is_not_what_was_asked_for_warns(tmp_path, before, after, words):
    crash(build(tmp_path, **before), 5)
    with pytest.warns(UserWarning, match=words):
        crash(build(tmp_path, **after), 5)


def test_a_later_pass_over_a_stream_warns(tmp_path):
    def job():
        return build(tmp_path, parts={"train_dataset": parts.data().to_iterable_dataset()})

    crash(job(), 9)
    with pytest.warns(UserWarning, match="batch 2 of epoch 1, and Trainer goes on at batch 8 of epoch 0"):
        job().train(True)


@pytest.mark.parametrize("rebuilds", [False, True])
def test_early_stopping_keeps_its_count(tmp_path, rebuilds):
    def job(folder, patience=5):
        callbacks = [transformers.EarlyStoppingCallback(patience, early_stopping_threshold=10)]
        changes = {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_steps": 2,
            "metric_for_best_model": "loss",
        }
        changes["restore_callback_states_from_checkpoint"] = rebuilds
        return build(tmp_path / folder, parts={"callbacks": callbacks}, **changes)

    expected = trained(unbroken := job("unbroken"))
    crash(job("run"), 7)
    assert trained(resumed := job("run"), True) == expected
    assert resumed.state.global_step == unbroken.state.global_step == 12
    assert trained(job("run"), True) == expected
    if not rebuilds:
        assert trained(job("run", patience=9), True) == trained(job("patient", patience=9)) != expected


def test_other_callbacks_begin_with_the_restored_model(tmp_path):
    class Watcher(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.seen = parts.digest(model)

    crash(build(tmp_path), 5)
    crash(build(tmp_path, parts={"callbacks": [watcher := Watcher()]}), 5)
    assert watcher.seen == parts.digest(recordable.load(tmp_path, at="model"))


def classifier(folder, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, **config))
    rows = parts.data().add_column("label", [0, 1] * 12)
    return build(folder, parts={"model": model, "train_dataset": rows, "data_collator": None})


def translator(folder, **generation):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    )
    model.generation_config.update(**generation)
    changes = parts.settings(folder, predict_with_generate=True, eval_strategy="steps", eval_steps=4)
    rows = [{"input_ids": row[:4], "labels": row[:4]} for row in parts.rows(8)]
    return mixed(transformers.Seq2SeqTrainer)(
        model,
        transformers.Seq2SeqTrainingArguments(**changes),
        train_dataset=rows,
        eval_dataset=rows[:1],
        compute_metrics=lambda _: {},
    )


@pytest.mark.parametrize("job", [build, classifier, translator])
def test_an_ordinary_resume_gives_no_warning(tmp_path, job):
    crash(job(tmp_path), 5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        crash(job(tmp_path), 5)
    assert [each.message for each in caught if each.category is UserWarning] == []


def test_a_setting_that_the_script_no_longer_makes_is_warned_of(tmp_path):
    crash(translator(tmp_path, num_beams=2), 5)
    with pytest.warns(UserWarning, match="not as they were saved: model/generation_config"):
        crash(translator(tmp_path), 5)
