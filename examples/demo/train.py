"""Train, or go on training: python train.py CONFIG WHERE [STORAGE_OPTIONS_AS_JSON]"""

import json
import sys
from pydoc_data.topics import topics

import torch
from characters import Transformer, Vocabulary
from pyhocon import ConfigFactory
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import recordable


def main(config_file, where, storage_options="{}"):
    config = ConfigFactory.parse_file(config_file)
    steps, context = config["training.steps"], config["model.context"]
    torch.manual_seed(config["seed"])

    text = " ".join(" ".join(topics.values()).split())
    vocabulary = Vocabulary(sorted(set(text)))
    windows = vocabulary.encode(text).unfold(0, context + 1, context)
    loader = recordable.ResumableLoader(
        windows, config["training.batch_size"], shuffle=True, seed=config["seed"]
    )

    model = Transformer(len(vocabulary.characters), **config["model"])
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(config["training.average_decay"]))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, config["training.learning_rate"], steps)

    state = {
        "config": config,
        "vocabulary": vocabulary,
        "model": model,
        "averaged": averaged,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
    }
    access = json.loads(storage_options)
    with recordable.Run(where, code=True, storage_options=access, **config["checkpoint"]) as run:
        step = run.resume(state)
        print(f"starting at step {step}", flush=True)
        while step < steps:
            for batch in loader:
                loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                averaged.update_parameters(model)
                step += 1
                if step % config["training.save_every"] == 0 or step == steps:
                    run.save(step, state, metrics={"loss": loss})
                    print(f"step {step}, epoch {loader.epoch}: loss {loss:.3f}", flush=True)
                if step == steps:
                    break


if __name__ == "__main__":
    main(*sys.argv[1:])
