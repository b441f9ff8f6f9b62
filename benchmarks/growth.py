"""How time and memory grow with the state. Each state is measured in a process of its own."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import recordable
from benchmarks import states
from benchmarks.report import table
from benchmarks.timing import Timing, Trial, evict, extra_memory, race, remove, warm

STATES: dict[str, Callable[[], states.Tensors]] = {
    "1 GB": states.gpt2,
    "10 GB": functools.partial(states.gpt2, 110),
    "20,000 tensors": states.small,
    "200,000 tensors": functools.partial(states.small, 200_000),
    "One tensor of 2 GB": states.huge,
}


def _sums(tensors: states.Tensors) -> list[int]:
    """Two copies of the largest state need not fit in memory."""
    return [int(tensor.view(torch.int32).numpy().sum()) for tensor in tensors.values()]


def _measure(name: str, path: Path) -> tuple[dict[str, Timing], dict[str, float]]:
    recordable.save({"warm": torch.zeros(1)}, path)
    recordable.load(path)
    state = {"weights": STATES[name](), "note": {"best": torch.ones(3)}}
    expected, size = _sums(state["weights"]), sum(tensor.nbytes for tensor in state["weights"].values())
    # 10 GB and a copy of it would not fit in the page cache, so the large states are read from the disk.
    prepare = warm if "tensors" in name else evict

    def check(found: dict[str, states.Tensors]) -> None:
        if _sums(found["weights"]) != expected:
            raise AssertionError("What was loaded is not what was saved.")

    extra = {
        "save": extra_memory(lambda: recordable.save(state, path)),
        "restore": extra_memory(lambda: recordable.restore(state, path)),
    }
    check(state)
    timings = race(
        {"save": Trial(lambda: recordable.save(state, path), lambda: remove(path))}, 3, warm_up=False
    )
    state.clear()
    timings |= race(
        {"load": Trial(lambda: recordable.load(path), lambda: prepare(path), check)}, 3, warm_up=False
    )
    timings |= race({"entry": Trial(lambda: recordable.load(path, at="note"), lambda: None)})
    return timings, extra | {"size": size}


def _load_alone(path: Path) -> int:
    recordable.loads(recordable.dumps(torch.zeros(1)))
    return extra_memory(lambda: recordable.load(path))


def _lines(folder: Path) -> Iterator[list[object]]:
    for name in STATES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            timings, sizes = pool.submit(_measure, name, folder / "state").result()
            sizes["load"] = pool.submit(_load_alone, folder / "state").result() - sizes["size"]
        yield [
            name,
            *timings.values(),
            *(f"{max(0, sizes[call]) / 1e6:.0f}" for call in ("save", "restore", "load")),
        ]
        remove(folder / "state")


def measure(folder: Path) -> str:
    times = ["Save, ms", "Load, ms", "Load one small entry, ms"]
    return table(["State", *times, "Extra MB: save", "restore", "load"], _lines(folder))
