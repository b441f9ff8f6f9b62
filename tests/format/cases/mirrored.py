"""A run whose mirror forked from it, and that then lost a manifest, and diverged."""

import shutil
import warnings

import torch

import recordable
from tests.format.making import ramp


def build(shift):
    return {"weight": ramp(2, start=shift), "mask": torch.tensor([torch.nan])}


def _job(folder, steps, state=None, **keywords):
    with recordable.Run(folder, metric="loss", mode="min", **keywords) as run:
        run.resume(build(1))
        for step in steps:
            run.save(step, state or build(0), metrics={"loss": abs(step - 2.25)})


def write(folder):
    far, elsewhere = folder.with_name("far"), folder.with_name("elsewhere")
    with warnings.catch_warnings(action="ignore"):
        _job(folder, [1], mirror=far)
        _job(folder, [2], build(2))
        _job(elsewhere, [3], mirror=far)
        _job(folder, [4, 5], mirror=far)
        shutil.copytree(
            folder / "step-000004", folder / "step-000009", ignore=shutil.ignore_patterns("manifest-*")
        )
        _job(folder, [6], build(torch.nan))
