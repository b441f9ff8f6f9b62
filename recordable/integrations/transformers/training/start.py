"""What `resume_from_checkpoint` stands for."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from transformers.trainer import TRAINER_STATE_NAME

from recordable.api.load import load
from recordable.errors import CorruptError
from recordable.format import layout
from recordable.integrations.transformers.training.steps import TrainerRun
from recordable.logs import warn
from stores import Entry

BOOKS = ("trainer_state", "progress")
"""The entries that are needed before the trainer has built its optimizer."""


@dataclass(frozen=True)
class StoredStep:
    books: dict[str, Any]
    which: Any = None
    """What to ask the job's own run for."""
    elsewhere: str | None = None
    """Its path, if it is not of that run."""

    @property
    def trainer_state(self) -> Any:
        return self.books["trainer_state"]

    @property
    def best(self) -> Any:
        return self.books["progress"]["best"]


@dataclass(frozen=True)
class StockFolder:
    """One of a stock trainer's `checkpoint-N` folders."""

    path: str

    @cached_property
    def trainer_state(self) -> Any:
        return json.loads(Path(self.path, TRAINER_STATE_NAME).read_bytes())

    @property
    def best(self) -> Any:
        value, path = (self.trainer_state.get(key) for key in ("best_metric", "best_model_checkpoint"))
        return {"value": value, "path": path} if path else None


Start: TypeAlias = StoredStep | StockFolder


def step_of(start: Start) -> int:
    return int(start.trainer_state["global_step"])


def find_start(request: Any, run: TrainerRun, output_dir: str) -> Start | None:
    if not request:
        return None
    if request is True:
        return _newest(run, output_dir)
    path: str = os.fspath(request)
    if is_stock_folder(path):
        return StockFolder(path)
    location = run.locate(path)
    if run.is_in(location):
        return _newest_step(run)
    if location.parent and run.is_in(location.parent):
        for number in layout.step_numbers([Entry(location.name, True)]):
            return StoredStep(run.load(number, only=BOOKS), number)
    return StoredStep(load(path, only=BOOKS, storage_options=run.storage_options), elsewhere=path)


def is_stock_folder(path: str | Path) -> bool:
    """Whether it is a complete `checkpoint-N` folder. `Trainer` writes this file last."""
    return Path(path, TRAINER_STATE_NAME).is_file()


def _newest(run: TrainerRun, output_dir: str) -> Start | None:
    numbered = {
        each.name.removeprefix("checkpoint-"): each for each in Path(output_dir).glob("checkpoint-*/")
    }
    folders = [numbered[name] for name in sorted(filter(str.isdecimal, numbered), key=int, reverse=True)]
    stock = next((StockFolder(str(each)) for each in folders if is_stock_folder(each)), None)
    if run.steps():
        step = _newest_step(run)
        if stock and step_of(stock) > step_of(step):
            warn(
                f"Resuming from step {step_of(step)} of the run, although {stock.path} is later. To resume from "
                "that folder, pass it as `resume_from_checkpoint`, with another `output_dir`."
            )
        return step
    if folders and not is_stock_folder(folders[0]):
        problem = f"{folders[0]} is incomplete, since it has no {TRAINER_STATE_NAME}."
        if stock is None:
            raise CorruptError(problem, file=folders[0], remedy="To start afresh, use another `output_dir`.")
        warn(f"{problem} Resuming from {stock.path}.")
    return stock


def _newest_step(run: TrainerRun) -> StoredStep:
    """Only `resume` reads a step whole, so it may yet fall back on an earlier one than this."""
    oldest, *later = run.steps() or [0]
    for number in reversed(later):
        with suppress(CorruptError):
            return StoredStep(run.load(number, only=BOOKS), "latest")
    return StoredStep(run.load(oldest or "latest", only=BOOKS), "latest")
