"""Each of TRL's trainers that the mixin knows, at the smallest size."""

import pytest
import torch

from tests.integrations.trainer import parts
from tests.integrations.trainer.parts import datasets, transformers

trl = pytest.importorskip("trl")


def pairs():
    columns = {"prompt": 1, "chosen": 2, "rejected": 3}
    return {name: [f" {text}" for text in parts.texts(seed=seed)] for name, seed in columns.items()}


def count_of_a(completions, **_):
    return [float(each.count("a")) for each in completions]


def build(name, folder, wrap=lambda cls: cls, *, given=(), **changes):
    """`name` is such as "SFT"."""
    model, extra, columns = parts.model(), {}, {"text": parts.texts()}
    if name in ("DPO", "KTO"):
        extra, columns = {"ref_model": parts.model()}, pairs()
    elif name == "Reward":
        config = parts.config()
        config.num_labels = 1
        model, columns = transformers.GPT2ForSequenceClassification(config), pairs()
    elif name in ("GRPO", "RLOO"):
        extra, columns = {"reward_funcs": count_of_a}, {"prompt": parts.texts()}
        changes = {"num_generations": 2, "max_completion_length": 6, "beta": 0.0} | changes
    arguments = getattr(trl, f"{name}Config")(
        **parts.settings(folder, gradient_checkpointing=False, **changes)
    )
    torch.manual_seed(0)  # An adapter is made before the trainer seeds anything.
    return wrap(getattr(trl, f"{name}Trainer"))(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=parts.tokenizer(),
        **extra | dict(given),
    )
