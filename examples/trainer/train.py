"""Fine-tune with `transformers.Trainer`, or go on doing so: python train.py CONFIG OUTPUT_DIR [STEP_TO_DIE_AT]

However often it is killed, it ends with the same adapter, whose digest it prints.
"""

import hashlib
import os
import signal
import sys
from pydoc_data.topics import topics

import peft
import torch
import transformers
from pyhocon import ConfigFactory

from recordable.integrations.transformers import CheckpointMixin


class Trainer(CheckpointMixin, transformers.Trainer):
    pass


class Die(transformers.TrainerCallback):
    """Stands in for a machine that is taken away."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def main(config_file, output_dir, die_at=0):
    config = ConfigFactory.parse_file(config_file).as_plain_ordered_dict()
    transformers.set_seed(config["training"]["seed"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"])
    tokens = tokenizer(" ".join(topics["types"].split()), return_tensors="pt", verbose=False)["input_ids"][0]
    windows = tokens.unfold(0, config["context"], config["context"])

    base = transformers.AutoModelForCausalLM.from_pretrained(config["model"])
    trainer = Trainer(
        peft.get_peft_model(base, peft.LoraConfig(**config["lora"])),
        transformers.TrainingArguments(output_dir, **config["training"]),
        train_dataset=[{"input_ids": window, "labels": window} for window in windows],
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
        callbacks=[Die(int(die_at))],
        checkpoint=config["checkpoint"],
    )
    trainer.train(resume_from_checkpoint=True)

    adapter = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    weights = torch.nn.utils.parameters_to_vector(adapter).detach().cpu()
    print(f"adapter digest: {hashlib.sha256(weights.numpy()).hexdigest()[:16]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
