"""A small training job with everything that makes resuming hard: shuffling, dropout, AdamW and a schedule."""

import random

import numpy as np
import torch
from torch import nn

import recordable


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return torch.full((96,), index / 14) + torch.randn(96) * random.random(), float(index % 2)


def train(where, until, *, total=10, report=lambda step: None, **keywords):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    model = nn.Sequential(nn.Linear(96, 96).requires_grad_(False), nn.Dropout(0.3), nn.Linear(96, 1))
    optimizer = torch.optim.AdamW(model[2].parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total)
    loader = recordable.ResumableLoader(Noisy(), batch_size=4, shuffle=True)
    state = {"scheduler": scheduler, "optimizer": optimizer, "model": model, "loader": loader}
    with recordable.Run(where, **keywords) as run:
        step = run.resume(state)
        while step < until:
            for inputs, targets in loader:
                loss = (model(inputs).squeeze(1) - targets).square().mean() * np.random.uniform(
                    random.random(), 1
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                run.save(step, state, metrics={"loss": loss})
                report(step)
                if step == until:
                    break


def weights(where, **keywords):
    model = recordable.load(where, at="model", **keywords)
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}
