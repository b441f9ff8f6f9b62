"""Run the command line as a user would, and make things for it to work on."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from pyhocon import ConfigFactory
from torch import nn
from typer.testing import CliRunner

import recordable
from recordable.cli import build_app
from tests.servers import Place


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)

    def line(self, text):
        (found,) = [line for line in self.out.splitlines() if text in line]
        return found


def cli(*arguments, code=0):
    """A `Place` among the arguments brings its storage options along."""
    words = [each.url if isinstance(each, Place) else str(each) for each in arguments]
    if any(isinstance(each, Place) for each in arguments):
        for each in arguments:
            if isinstance(each, Place | Path):
                words += ["--storage-options", json.dumps(getattr(each, "options", {}))]
    outcome = CliRunner().invoke(build_app(), words, catch_exceptions=False)
    result = Result(outcome.exit_code, outcome.stdout, outcome.stderr)
    assert code in (result.code, None), f"{result.out}\n{result.err}"
    assert "Traceback" not in result.err
    return result


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.embedding.weight


class SavesItself(nn.Module, recordable.Recordable):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def save(self, output_dir):
        torch.save(self.state_dict(), Path(output_dir, "weights.pt"))
        Path(output_dir, "settings.json").write_text(json.dumps({"training": self.training}))
        return True

    @classmethod
    def load(cls, restore_dir):
        module = cls()
        module.load_state_dict(torch.load(Path(restore_dir, "weights.pt")))
        return module


def experiment(seed=0):
    torch.manual_seed(seed)
    model = Tied()
    optimizer = torch.optim.AdamW(model.parameters())
    model.head(model.body(model.embedding(torch.arange(5)))).sum().backward()
    optimizer.step()
    config = ConfigFactory.parse_string("training { rate = 0.01, epochs = 3 }, name = tagger")
    return {"model": model, "optimizer": optimizer, "config": config, "epoch": 7}


def save(state, place, **keywords):
    recordable.save(state, place.url, storage_options=place.options, **keywords)


def open_run(place, **keywords):
    return recordable.Run(place.url, storage_options=place.options, **keywords)


def small_state(step=0):
    return {"weights": torch.full([8], float(step))}


def make_run(place, losses):
    """Steps 10, 20 and so on."""
    with open_run(place, metric="loss", mode="min") as run:
        step = run.resume(small_state())
        for loss in losses:
            run.save(step := step + 10, small_state(step), metrics={"loss": loss})


def go_back(place, step, new_step, loss):
    with open_run(place, metric="loss", mode="min") as run:
        run.resume(small_state(), step=step)
        run.save(new_step, small_state(-new_step), metrics={"loss": loss})


def files_in(location, ending=""):
    return [location / name for name, is_folder in location.walk() if not is_folder and name.endswith(ending)]


def contents(location):
    return {file.path: file.read_bytes(file.store.stat(file.path).size) for file in files_in(location)}


def put(file, data):
    file.store.write(file.path, len(data), [memoryview(data)])


def flip_a_bit(file):
    data = file.read_bytes(file.store.stat(file.path).size)
    data[-3] ^= 1
    put(file, data)


def manifest_of(location):
    (found,) = [location / entry.name for entry in location.list() if entry.name.startswith("manifest-")]
    return found
