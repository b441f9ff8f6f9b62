"""What `resume_from_checkpoint` stands for."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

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
    def number(self) -> int:
        return int(self.books["trainer_state"]["global_step"])


def find_start(request: Any, run: TrainerRun, output_dir: str) -> StoredStep | str | None:
    """A string is one of a stock trainer's folders."""
    if not request:
        return None
    if request is True:
        return _newest(run, output_dir)
    path: str = os.fspath(request)
    if is_stock_folder(path):
        return path
    location = run.locate(path)
    if run.is_in(location):
        return _newest_step(run)
    if location.parent and run.is_in(location.parent):
        for number in layout.step_numbers([Entry(location.name, True)]):
            return StoredStep(run.load(number, only=BOOKS), number)
    return StoredStep(load(path, only=BOOKS, storage_options=run.storage_options), elsewhere=path)


def is_stock_folder(path: str) -> bool:
    return Path(path, TRAINER_STATE_NAME).is_file()


def _newest(run: TrainerRun, output_dir: str) -> StoredStep | str | None:
    stock: str | None = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None  # type: ignore[no-untyped-call]
    stock = stock if stock and is_stock_folder(stock) else None
    if not run.steps():
        return stock
    step = _newest_step(run)
    if stock and step_of(stock) > step.number:
        warn(f"Resuming step {step.number} of the run. To take {stock} instead, pass that, with a new run.")
    return step


def _newest_step(run: TrainerRun) -> StoredStep:
    """Only `resume` reads a step whole, so it may yet fall back on an earlier one than this."""
    oldest, *later = run.steps() or [0]
    for number in reversed(later):
        with suppress(CorruptError):
            return StoredStep(run.load(number, only=BOOKS), "latest")
    return StoredStep(run.load(oldest or "latest", only=BOOKS), "latest")


def step_of(start: StoredStep | str) -> int:
    if isinstance(start, StoredStep):
        return start.number
    return int(TrainerState.load_from_json(os.path.join(start, TRAINER_STATE_NAME)).global_step)
