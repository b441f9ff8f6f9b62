"""`transformers.Trainer`. These also guard the names of accelerate that `recordable/data/trainers.py` reads."""

import os
from itertools import islice

import pytest
import torch

from recordable import ResumableLoader
from tests.data.loader_parts import Noisy, SizedStream, Stream
from tests.data.loader_setups import warning_rules

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytest.importorskip("torchdata")

pytestmark = warning_rules


def load(dataset, **arguments):
    return ResumableLoader(dataset, 4, collate_fn=lambda samples: {"text": repr(samples)}, **arguments)


LOADERS = {
    "shuffled": lambda: load(Noisy(24), shuffle=True),
    "sized stream": lambda: load(SizedStream(24)),
    "stream": lambda: load(Stream(24)),
}
"""Each has six batches in an epoch."""


class Watcher(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.trained = []

    def forward(self, text):
        self.trained.append({"text": text})
        return {"loss": self.weight.sum()}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.loader


class SkippingTrainer(Trainer):
    """As docs/data-order.md has it."""

    def get_resumed_dataloader(self, loader, num_batches):
        loader.set_epoch(int(self.state.epoch))
        return islice(loader, num_batches, None)


def train(loader, folder, *, kind=Trainer, start=None, **arguments):
    arguments = {"save_strategy": "no", "use_cpu": True, "report_to": [], "disable_tqdm": True} | arguments
    trainer = kind(Watcher(), transformers.TrainingArguments(folder, **arguments))
    trainer.loader = loader
    trainer.train(resume_from_checkpoint=start and str(start))
    return trainer.model.trained


def assert_resumes_from_every_step(build, folder, kind=Trainer, **arguments):
    unbroken = train(build(), folder, save_strategy="steps", save_steps=1, **arguments)
    checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    assert len(checkpoints) >= 5
    for step, checkpoint in enumerate(checkpoints[:-1], start=1):
        done = step * arguments.get("gradient_accumulation_steps", 1)
        assert train(build(), folder, kind=kind, start=checkpoint, **arguments) == unbroken[done:], step


def plain_loop(loader, epochs):
    return [batch for _ in range(epochs) for batch in loader]


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_it_trains_on_all_24_batches_that_a_plain_loop_reads(tmp_path, build, accumulation):
    trained = train(build(), tmp_path, max_steps=24 // accumulation, gradient_accumulation_steps=accumulation)
    assert trained == plain_loop(build(), 4)
    assert len({batch["text"] for batch in trained}) == 24


@pytest.mark.parametrize(
    ("loading", "training"),
    [({}, {}), ({}, {"gradient_accumulation_steps": 2}), ({"split": (1, 2)}, {}), ({"num_workers": 1}, {})],
    ids=str,
)
def test_a_resumed_training_gets_the_samples_of_an_unbroken_one(tmp_path, loading, training):
    assert_resumes_from_every_step(
        lambda: load(range(24), shuffle=True, seed=3, **loading), tmp_path, num_train_epochs=2, **training
    )


@pytest.mark.parametrize(("name", "steps"), [("shuffled", 14), ("sized stream", 14), ("stream", 6)])
@pytest.mark.skipif(transformers.__version__ < "5", reason="it has no get_resumed_dataloader")
def test_skipping_through_the_loader_also_keeps_each_samples_randomness(tmp_path, name, steps):
    assert_resumes_from_every_step(LOADERS[name], tmp_path, SkippingTrainer, max_steps=steps)


def test_a_stream_that_is_skipped_past_its_loader_gives_a_warning(tmp_path):
    build = LOADERS["sized stream"]
    train(build(), tmp_path, save_strategy="steps", save_steps=8, max_steps=8)
    with pytest.warns(UserWarning, match="straight from the dataset"):
        train(build(), tmp_path, start=tmp_path / "checkpoint-8", max_steps=9)


def test_skip_first_batches_skips_within_the_announced_epoch():
    loader = load(range(24), shuffle=True)
    loader.set_epoch(2)
    assert list(accelerate.skip_first_batches(loader, 4)) == list(loader)[4:]


def test_skip_first_batches_gives_a_warning_if_no_epoch_was_announced():
    with pytest.warns(UserWarning, match="was not told the epoch"):
        list(accelerate.skip_first_batches(load(range(24), shuffle=True), 4))
