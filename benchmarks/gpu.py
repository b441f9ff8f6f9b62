"""Save, load and restore tensors on a GPU, beside torch and DCP. It needs 8 GB of GPU memory and 10 GB of disk."""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import recordable
from benchmarks import states
from benchmarks.timing import Timing, Trial, fsync, race, remove, warm

OURS, TORCH, DCP, PINNED = "recordable", "torch", "DCP", "DCP, pinned cache"
STATES = {
    "1.5 GB in 438 tensors": lambda: states.gpt2(12),
    "5,000 tensors of 4 KB": lambda: states.small(5000),
}
ROUNDS = 3


def _finished(work: Callable[[], Any]) -> Callable[[], Any]:
    """The time of a call includes whatever it has left queued on the GPU."""

    def waiting() -> Any:
        result = work()
        torch.cuda.synchronize()
        return result

    return waiting


def _saves(state: states.Tensors, folder: Path) -> dict[str, Trial]:
    """Each ends with its bytes on the disk."""
    calls = {
        OURS: lambda: recordable.save(state, folder / OURS),
        TORCH: lambda: (torch.save(state, folder / TORCH), fsync(folder / TORCH)),
        DCP: lambda: dcp.save(state, checkpoint_id=folder / DCP),
    }
    return {name: Trial(call, lambda name=name: remove(folder / name)) for name, call in calls.items()}


def _loads(state: states.Tensors, folder: Path) -> dict[str, Trial]:
    """DCP cannot load without a target."""
    calls = {OURS: lambda: recordable.load(folder / OURS), TORCH: lambda: torch.load(folder / TORCH)}
    return {
        name: Trial(
            _finished(call), lambda name=name: warm(folder / name), lambda found: states.check(found, state)
        )
        for name, call in calls.items()
    }


def _restores(state: states.Tensors, folder: Path) -> dict[str, Trial]:
    target = {name: torch.empty_like(each) for name, each in state.items()}

    def as_load_state_dict_does() -> None:
        for name, each in torch.load(folder / TORCH, "cpu", mmap=True).items():
            target[name].copy_(each)

    def prepare(name: str) -> None:
        warm(folder / name)
        for each in target.values():
            each.zero_()
        torch.cuda.synchronize()

    calls = {
        OURS: lambda: recordable.restore(target, folder / OURS),
        TORCH: as_load_state_dict_does,
        DCP: lambda: dcp.load(target, checkpoint_id=folder / DCP),
    }
    return {
        name: Trial(_finished(call), lambda name=name: prepare(name), lambda _: states.check(target, state))
        for name, call in calls.items()
    }


def _pauses(state: states.Tensors, folder: Path, run: recordable.Run) -> dict[str, Trial]:
    """The state changes before each save, so that no buffer can pass the check with an earlier one."""
    steps, place = itertools.count(1), folder / "asynchronous"
    caching = dcp.FileSystemWriter(place, cache_staged_state_dict=True)

    def train() -> None:
        remove(place)
        for each in state.values():
            each += 1
        torch.cuda.synchronize()

    def check_ours(_: object) -> None:
        run.wait()
        states.check(run.load(), state)

    def check_theirs(future: Any) -> None:
        future.result()
        dcp.load(found := {name: torch.empty_like(each) for name, each in state.items()}, checkpoint_id=place)
        states.check(found, state)

    return {
        OURS: Trial(_finished(lambda: run.save(next(steps), state)), train, check_ours),
        DCP: Trial(_finished(lambda: dcp.async_save(state, checkpoint_id=place)), train, check_theirs),
        PINNED: Trial(_finished(lambda: dcp.async_save(state, storage_writer=caching)), train, check_theirs),
    }


def measure(state: states.Tensors, folder: Path) -> Iterator[tuple[str, dict[str, Timing]]]:
    for name, trials in (("Save", _saves), ("Load", _loads), ("Restore", _restores)):
        yield name, race(trials(state, folder), ROUNDS)
    with recordable.Run(folder / "run", background=True, keep_last=1) as run:
        yield "Pause of an asynchronous save", race(_pauses(state, folder, run), ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--disk", type=Path, default=Path("runs"), help="a folder on the disk to measure")
    disk = parser.parse_args().disk
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    disk.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")

    columns = (OURS, TORCH, DCP, PINNED)
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}\n")
    print("| State | Milliseconds |", " | ".join(columns), "|\n" + "|---" * (2 + len(columns)) + "|")
    for label, make in STATES.items():
        state = {name: each.cuda() for name, each in make().items()}
        with tempfile.TemporaryDirectory(dir=disk) as folder, recordable.options(progress=False):
            for name, timings in measure(state, Path(folder)):
                cells = " | ".join(str(timings.get(column, "")) for column in columns)
                print(f"| {label} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
