"""How time, memory and size grow with the state. Each function yields its rows, and measures in new processes."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

import recordable
from benchmarks import states
from benchmarks.report import table
from benchmarks.timing import Trial, evict, extra_memory, files_in, race, remove, reset_peak, touch, warm
from recordable.cli import build_app

T = TypeVar("T")


class Figure(NamedTuple):
    case: str
    text: str
    value: float = 0
    most: float | None = None
    unit: str = ""

    def cells(self) -> list[str]:
        if self.most is None:
            return [self.case, self.text, ""]
        return [self.case, self.text, f"{self.most:,g}{self.unit}{', **missed**' * (self.value > self.most)}"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak of resident memory, above what it was before."""


def _apart(work: Callable[..., T], *arguments: object) -> T:
    """Memory that a process has freed is quick to get again, and does not count as extra."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_warm_up) as pool:
        return pool.submit(work, *arguments).result()


def _warm_up() -> None:
    recordable.loads(recordable.dumps(torch.zeros(1)))


def _cost(
    work: Callable[[], Any],
    rounds: int = 1,
    before: Callable[[], object] = lambda: None,
    after: Callable[[Any], object] = lambda _: None,
) -> Cost:
    """The median time, and the highest memory."""
    peaks = []

    def watched() -> Any:
        growth = reset_peak()
        result = work()
        peaks.append(growth())
        return result

    (timing,) = race({"": Trial(watched, before, after)}, rounds, warm_up=False).values()
    return Cost(timing.median, max(peaks) / 1e6)


def _ratio(case: str, small: float, large: float, most: float) -> Figure:
    return Figure(
        case, f"{large:.2f} s against {small:.2f} s: {large / small:.1f}x", large / small, most, "x"
    )


def gigabytes(folder: Path) -> Iterator[Figure]:
    small, large = (_tensor_costs(folder, states.gpt2, layers, evict) for layers in (6, 110))
    yield _ratio("Save 10 GB, against 1 GB", small["save"].seconds, large["save"].seconds, 12)
    yield _ratio("Load 10 GB, against 1 GB, not cached", small["load"].seconds, large["load"].seconds, 12)
    yield Figure("Load one small entry beside 10 GB", f"{large['entry'].seconds * 1000:.0f} ms")
    yield _bookkeeping("10 GB", large)


def many_tensors(folder: Path) -> Iterator[Figure]:
    yield _bookkeeping("200,000 tensors", _tensor_costs(folder, states.small, 200_000, warm, rounds=1))


def _bookkeeping(name: str, costs: dict[str, Cost]) -> Figure:
    peaks = [max(costs[call].megabytes, 0) for call in ("save", "restore", "load")]
    text = ", ".join(f"{peak:.0f}" for peak in peaks)
    return Figure(f"Extra memory to save, restore and load {name}", f"{text} MB", max(peaks), 256, " MB")


def _tensor_costs(
    folder: Path,
    make: Callable[[int], states.Tensors],
    count: int,
    prepare: Callable[[Path], None],
    rounds: int = 3,
) -> dict[str, Cost]:
    path = folder / "state"
    saving, sums = _apart(_save_tensors, path, make, count, rounds)
    costs = {"save": saving, "restore": _apart(_restore_tensors, path, make, count, sums)}
    costs |= _apart(_load_tensors, path, prepare, sums, rounds)
    remove(path)
    return costs


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in files_in(folder))


def _sums(tensors: states.Tensors) -> list[int]:
    """Two copies of the largest state need not fit in memory."""
    return [int(tensor.view(torch.int32).numpy().sum()) for tensor in tensors.values()]


def _save_tensors(
    path: Path, make: Callable[[int], states.Tensors], count: int, rounds: int
) -> tuple[Cost, list[int]]:
    state = {"weights": make(count), "note": {"best": torch.ones(3)}}
    return _cost(lambda: recordable.save(state, path), rounds, lambda: remove(path)), _sums(state["weights"])


def _restore_tensors(path: Path, make: Callable[..., states.Tensors], count: int, sums: list[int]) -> Cost:
    state = {"weights": make(count, torch.ones), "note": {"best": torch.zeros(3)}}
    cost = _cost(lambda: recordable.restore(state, path))
    states.check_values(_sums(state["weights"]), sums)
    return cost


def _load_tensors(
    path: Path, prepare: Callable[[Path], None], sums: list[int], rounds: int
) -> dict[str, Cost]:
    sizes = []

    def check(found: dict[str, states.Tensors]) -> None:
        states.check_values(_sums(found["weights"]), sums)
        sizes.append(sum(tensor.nbytes for tensor in found["weights"].values()))

    def before() -> None:
        touch(2 * _size_of(path))  # For the state, and for the page cache.
        prepare(path)

    seconds, megabytes = _cost(lambda: recordable.load(path), rounds, before, check)
    entry = _cost(lambda: recordable.load(path, at="note"), rounds)
    return {"load": Cost(seconds, megabytes - sizes[0] / 1e6), "entry": entry}


def many_floats(folder: Path) -> Iterator[Figure]:
    count = 10_000_000
    recordable.save({"items": states.floats(count)}, folder)
    peak = _apart(_restore_floats, folder, count) / 1e6
    yield Figure(
        "Memory to restore 10 million floats, the list included", f"{peak:,.0f} MB", peak, 1000, " MB"
    )


def _restore_floats(path: Path, count: int) -> int:
    state: dict[str, list[float]] = {"items": []}
    peak = extra_memory(lambda: recordable.restore(state, path))
    states.check_values(state["items"], states.floats(count))
    return peak


def linked_items(folder: Path) -> Iterator[Figure]:
    """Linear growth gives 10x, and quadratic growth 100x."""
    small, large = (_restore_linked(folder / str(count), count) for count in (2000, 20_000))
    yield _ratio("Restore 20,000 linked items, against 2,000", small, large, 20)


def _restore_linked(path: Path, count: int) -> float:
    def resume() -> list[Any]:
        recordable.restore(state := {"items": []}, path)
        return state["items"]

    def check(items: list[Any]) -> None:
        links = [item["previous"] is previous for item, previous in zip(items, [None, *items], strict=False)]
        states.check_values(links, [True] * count)

    recordable.save({"items": states.linked(count)}, path)
    return _cost(resume, 3, after=check).seconds


def sizes(folder: Path) -> Iterator[Figure]:
    cases = {
        "an `unfold` of 0.8 MB": states.windows(),
        "a string of 14 kB, mentioned 10,000 times": [
            {"prompt": text} for text in ["system prompt " * 1000] * 10_000
        ],
    }
    for name, value in cases.items():
        recordable.save({"value": value}, folder)
        states.check_values(recordable.load(folder)["value"], value)
        size = _size_of(folder) / 1e6
        yield Figure(f"Size of {name}", f"{size:.2f} MB", size, 1, " MB")


def show_and_diff(folder: Path) -> Iterator[Figure]:
    """The two checkpoints differ in every word, or in every window."""
    for name, make in {
        "a vocabulary of a million words": states.vocabulary,
        "that `unfold`": states.windows,
    }.items():
        first, second = folder / "first", folder / "second"
        recordable.save({"value": make(0)}, first)
        recordable.save({"value": make(1)}, second)
        found = [_apart(_command, words) for words in (["show", first], ["diff", first, second])]
        yield Figure(f"`show`; `diff` of {name}", "; ".join(found))


def _command(words: Sequence[object]) -> str:
    app, output = build_app(), io.StringIO()
    with contextlib.redirect_stdout(output):
        growth, started = reset_peak(), time.perf_counter()
        app(list(map(str, words)), standalone_mode=False)
        seconds, peak = time.perf_counter() - started, growth()
    return f"{seconds:.2f} s, {peak / 1e6:.0f} MB, {len(output.getvalue().splitlines()):,} lines"


QUICK = (linked_items, sizes)
CASES = (gigabytes, many_tensors, many_floats, *QUICK, show_and_diff)


def figure_table(figures: Iterator[Figure]) -> str:
    return table(["Case", "Measured", "At most"], map(Figure.cells, figures))
