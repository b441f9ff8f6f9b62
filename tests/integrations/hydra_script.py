"""A Hydra application that trains for `steps`, and prints what it resumed with."""

import json

import hydra
import torch
from hydra.utils import instantiate
from torch import nn

import recordable


class Net(nn.Linear):
    def __init__(self, cfg):
        super().__init__(cfg.width, 1)
        self.cfg = cfg


@hydra.main(version_base=None)
def main(cfg):
    model = Net(cfg.model)
    optimizer = instantiate(cfg.optimizer, params=model.parameters())
    state = {"cfg": cfg, "model": model, "optimizer": optimizer}
    with recordable.Run(cfg.folder) as run:
        for step in range(run.resume(state, exclude=["cfg/steps"]) + 1, cfg.steps + 1):
            model(torch.randn(4, cfg.width) * model.cfg.noise).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.save(step, state)
    report = run.report and vars(run.report)
    print(json.dumps({"steps": run.steps(), "noise": model.cfg.noise, "token": cfg.token, "report": report}))


if __name__ == "__main__":
    main()
