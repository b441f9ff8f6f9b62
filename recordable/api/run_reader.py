"""How a `Run` reads a step: from its nearest sound copy. Only `resume` goes on to an earlier step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recordable.api.load import load
from recordable.api.prepare import RestoreRequest
from recordable.api.restore import restore_from
from recordable.distributed.collective import Collective
from recordable.engine.report import Outcome
from recordable.errors import CorruptError, NotFoundError, StorageError, problem_of, storage_errors
from recordable.format import layout
from recordable.logs import warn
from recordable.runs.catalog import Catalog, Which
from recordable.runs.history import History
from recordable.runs.ledger import Ledger
from recordable.runs.resumption import Resumption
from recordable.runs.step import Step
from recordable.runs.timeline import Stretches

_MOST_RESTARTS = 10


def load_step(
    catalog: Catalog, known_mirror: Callable[[], History | None], which: Which, keywords: Mapping[str, Any]
) -> Any:
    copies = catalog.find_directly(which) or catalog.find(which, catalog.timeline(known_mirror()))
    for _ in range(_MOST_RESTARTS):  # A running job may prune the step while it is being read.
        try:
            return _load_any(copies, keywords)
        except (NotFoundError, CorruptError):
            tried, copies = copies[0], catalog.find(which, catalog.timeline(known_mirror()))
            if copies[0].folder == tried.folder:
                raise
    raise _too_fast(catalog)


def _too_fast(catalog: Catalog) -> StorageError:
    problem = f"The steps in {catalog.folder} are pruned faster than they load."
    return StorageError(problem, file=catalog.folder, remedy="Raise `keep_last` in the job that saves them.")


def _load_any(copies: Sequence[Step], keywords: Mapping[str, Any]) -> Any:
    nearest, *others = copies
    try:
        return load(nearest.folder, **keywords)  # type: ignore[arg-type]
    except CorruptError as error:
        if not others:
            raise
        loaded = _load_any(others, keywords)
        warn(f"Loaded step {nearest.number} from the mirror, because {problem_of(error)}")
        return loaded


@dataclass(frozen=True)
class Resumed:
    step: int | None
    outcome: Outcome | None
    faults: Sequence[str]
    """The damage that was passed over."""
    remarks: Sequence[str]

    def warning(self, notice: str | None) -> str:
        sentences = [*self.remarks, *filter(None, [notice])]
        if self.faults:
            sentences.insert(
                0, f"Resumed from step {self.step}, passing over damage in {' '.join(self.faults)}"
            )
        elif sentences and self.step is not None:
            sentences.insert(0, f"Resumed from step {self.step}.")
        return " ".join(sentences)


def restore_step(
    catalog: Catalog, ledger: Ledger, which: Which, request: RestoreRequest, collective: Collective
) -> Resumed:
    for _ in range(_MOST_RESTARTS):
        if resumed := _try_to_restore(catalog, _Choice(catalog, ledger), which, request, collective):
            return resumed
    raise _too_fast(catalog)


def _try_to_restore(
    catalog: Catalog, choice: _Choice, which: Which, request: RestoreRequest, collective: Collective
) -> Resumed | None:
    """None if a running job has pruned a step while it was being read."""
    candidates = collective.on_rank0(choice.candidates, which)
    faults: list[str] = []
    for index, (number, is_mirrored) in enumerate(candidates):
        run = catalog.mirror if is_mirrored and catalog.mirror else catalog.folder
        try:
            outcome = restore_from(run / layout.step_name(number), request, collective)
        except (CorruptError, NotFoundError) as error:
            if collective.on_rank0(choice.is_gone, index):
                return None
            if not isinstance(error, CorruptError) or (which != "latest" and index == len(candidates) - 1):
                raise
            faults.append(f"step {number}: {problem_of(error)}")
        else:
            faults, remarks, catalog.went_back = collective.on_rank0(choice.settle, index, faults)
            return Resumed(number, outcome, faults, remarks)
    faults, remarks, catalog.went_back = collective.on_rank0(choice.settle, None, faults)
    return Resumed(None, None, faults, remarks)


class _Choice:
    """Rank 0's part of a resume."""

    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        self._catalog, self._ledger = catalog, ledger

    def candidates(self, which: Which) -> list[tuple[int, bool]]:
        """The number of each, and whether it is in the mirror."""
        self._found = Resumption(self._catalog, which)
        return [(step.number, step.run != self._catalog.folder) for step in self._found.candidates]

    def is_gone(self, index: int) -> bool:
        with storage_errors(f"read {self._catalog.folder}"):
            return self._found.candidates[index].is_gone()

    def settle(self, taken: int | None, faults: list[str]) -> tuple[list[str], list[str], Stretches]:
        found, folder = self._found, self._catalog.folder
        step = None if taken is None else found.candidates[taken]
        faults = [*found.losses_above(step.number if step else None), *faults]
        if faults and step is None:
            listed = "".join(f"  {fault}\n" for fault in faults)
            raise CorruptError(
                f"Every step in {folder} is damaged.\n{listed}",
                file=folder,
                remedy="Copy the run again from its source, or use another folder. The state may be partly filled.",
            )
        remarks, went_back = found.remarks(step), found.going_back_to(step)
        self._ledger.resumed(step, found.local, found.mirror, went_back)
        return faults, remarks, went_back
