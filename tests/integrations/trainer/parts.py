"""Small real trainers. An epoch has six batches on one rank, and dropout makes each step depend on the RNG."""

import hashlib
import os

import pytest
import torch

os.environ.update(HF_HUB_OFFLINE="1")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
pytest.importorskip("accelerate")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from recordable.integrations.transformers import CheckpointMixin  # noqa: E402

WORDS = ["[PAD]", "[EOS]", "[MASK]", *"abcdefghijklm"]


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[PAD]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "eos_token": "[EOS]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=["input_ids", "attention_mask"], **special
    )


def config():
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2Config(
        vocab_size=len(WORDS), bos_token_id=1, eos_token_id=1, pad_token_id=0, **sizes
    )


def model():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(config())


def with_lora(base):
    import peft

    return peft.get_peft_model(base, lora_config())


def lora_config():
    import peft

    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)


def rows(count=24, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, len(WORDS), [4 + row % 5], generator=generator).tolist() for row in range(count)]


def data(count=24, seed=1):
    return datasets.Dataset.from_dict({"input_ids": rows(count, seed)})


def texts(count=24, seed=1):
    return [" ".join(WORDS[each] for each in row) for row in rows(count, seed)]


def settings(folder, **changes):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    usual = {"per_device_train_batch_size": 4, "max_steps": 14, "learning_rate": 0.01, "save_steps": 4}
    return {"output_dir": str(folder), "warmup_steps": 2, "bf16": False} | quiet | usual | changes


def mixed(base):
    return type(f"Mixed{base.__name__}", (CheckpointMixin, base), {})


Mixed = mixed(transformers.Trainer)


def build(folder, cls=Mixed, *, parts=(), masks=False, checkpoint=None, **changes):
    """`parts` are arguments of the trainer, and `changes` are training arguments."""
    words = tokenizer()
    usual = {
        "model": model(),
        "train_dataset": data(),
        "eval_dataset": data(4, seed=2),
        "processing_class": words,
        "data_collator": transformers.DataCollatorForLanguageModeling(words, masks, mlm_probability=0.6),
    }
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    return cls(args=arguments, **usual | dict(parts) | ({"checkpoint": checkpoint} if checkpoint else {}))


class Crash(Exception):
    pass


class CrashAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Crash


def crash(trainer, step, resume=True):
    trainer.add_callback(CrashAfter(step))
    with pytest.raises(Crash):
        trainer.train(resume_from_checkpoint=resume)


def damage(folder, pattern):
    for file in folder.glob(pattern):
        file.write_bytes(file.read_bytes()[:-9] + b"corrupted")


def digest(module):
    weights = torch.cat([each.detach().flatten().float() for each in module.parameters()])
    assert weights.isfinite().all()
    return hashlib.sha256(weights.numpy()).hexdigest()


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return digest(trainer.model)


def stock(folder, **changes):
    """The weights of an unbroken run of a stock trainer."""
    return trained(build(folder / "stock", transformers.Trainer, **changes))
