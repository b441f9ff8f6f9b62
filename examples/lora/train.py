"""Fine-tune with LoRA, or go on doing so: python train.py CONFIG WHERE [STEP_TO_STOP_AT]

However often it is stopped, it ends with the same adapter, whose digest it prints.
"""

import hashlib
import sys
from pydoc_data.topics import topics

import peft
import torch
from pyhocon import ConfigFactory
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import recordable


def main(config_file, where, stop_at=None):
    config = ConfigFactory.parse_file(config_file)
    training = config["training"]
    torch.manual_seed(config["seed"])

    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    tokens = tokenizer(" ".join(topics["types"].split()), return_tensors="pt", verbose=False)["input_ids"][0]
    windows = tokens.unfold(0, training["context"], training["context"])
    loader = recordable.ResumableLoader(windows, training["batch_size"], shuffle=True, seed=config["seed"])

    base = AutoModelForCausalLM.from_pretrained(config["model"])
    model = peft.get_peft_model(base, peft.LoraConfig(**config["lora"])).train()
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapter, training["learning_rate"])
    scheduler = get_cosine_schedule_with_warmup(optimizer, training["warmup_steps"], training["steps"])

    state = {
        "model": model,
        "tokenizer": tokenizer,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
    }
    last = int(stop_at or training["steps"])
    with recordable.Run(where, **config["checkpoint"]) as run:
        step = run.resume(state)
        print(f"starting at step {step}")
        while step < last:
            for batch in loader:
                loss = model(batch, labels=batch).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                if step % training["save_every"] == 0 or step == last:
                    # Only the first step writes the frozen base. The later ones link to its files.
                    run.save(step, state, metrics={"loss": loss})
                    print(f"step {step}: loss {loss:.3f}")
                if step == last:
                    break
    weights = torch.nn.utils.parameters_to_vector(adapter).detach()
    print(f"adapter digest: {hashlib.sha256(weights.numpy()).hexdigest()[:16]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
