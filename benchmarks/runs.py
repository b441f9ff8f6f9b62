"""What a `Run`'s mirror and its search for NaNs cost the training."""

from __future__ import annotations

import itertools
import multiprocessing
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import recordable
from benchmarks import states
from benchmarks.races import BANDWIDTH, LATENCY
from benchmarks.report import table
from benchmarks.timing import Timing, Trial, race, settle
from recordable.checkpoint.nans import NanSearch
from tests import servers
from tests.checkpoint.injection import logged

_SAVES, _JOBS, _PRODUCTS = 6, 2, 120


def _job(disk: Path, mirror: servers.Place | None, background: bool) -> tuple[list[float], float]:
    """Return the time of each save, and that of the loop. Waiting for the mirror at the end is no part of it."""
    torch.set_num_threads(1)
    state, matrix, pauses = states.flat(states.encoder(layers=4)), torch.rand(1024, 1024), []
    keywords: dict[str, Any] = {"mirror": mirror.url, "storage_options": mirror.options} if mirror else {}
    with recordable.Run(disk, keep_last=2, background=background, **keywords) as run:
        run.resume(state)
        settle()
        started = time.perf_counter()
        for step in range(_SAVES):
            for _ in range(_PRODUCTS):
                matrix @ matrix
            for tensor in state.values():
                tensor += 1
            before = time.perf_counter()
            run.save(step, state)
            pauses.append(time.perf_counter() - before)
        loop = time.perf_counter() - started
    shutil.rmtree(disk)
    return pauses[1:], loop


def _recovered(disk: Path, mirror: servers.Place) -> float:
    """What a new machine downloads, over the size of a step."""
    location, log = logged(mirror.location)
    run = recordable.Run(disk, mirror=location)  # type: ignore[arg-type]
    step = run.resume(states.flat(states.encoder(layers=4)))
    downloaded = sum(sum(map(len, each[3])) for each in log if each[0] == "read")
    return (
        downloaded / recordable.inspect(f"{mirror.url}/step-{step:06d}", storage_options=mirror.options).size
    )


def _mirror_lines(folder: Path) -> Iterator[list[object]]:
    """The jobs have a process of their own, so that they share no interpreter lock with the proxy."""
    with (
        servers.gcs_server() as server,
        servers.proxy(server.options["endpoint_url"], latency=LATENCY, bandwidth=BANDWIDTH) as slow,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        for background in (False, True):
            pauses, loops = ({True: Timing([]), False: Timing([])} for _ in range(2))
            for has_mirror in itertools.islice(itertools.cycle([False, True, True, False]), 2 * _JOBS):
                mirror = server.place().through(slow.endpoint) if has_mirror else None
                seconds, loop = pool.submit(_job, folder / "run", mirror, background).result()
                pauses[has_mirror].seconds.extend(seconds)
                loops[has_mirror].seconds.append(loop)
                if mirror:
                    recovered = pool.submit(_recovered, folder / "new", mirror).result()
                    mirror.location.store.delete_tree(mirror.location.path)
            kind = "a background save" if background else "a save"
            yield _line(f"Mirror: the pause of {kind}", pauses[False], pauses[True])
            yield _line(f"Mirror: a loop of {_SAVES} of those", loops[False], loops[True])
        yield [f"Mirror: a new machine downloads {recovered:.2f} steps", "", "", ""]


def _line(work: str, without: Timing, including: Timing) -> list[object]:
    return [work, without, including, f"{including.median / without.median - 1:+.1%}"]


def _search_line(name: str, state: states.Tensors, folder: Path) -> list[object]:
    steps, run = itertools.count(), recordable.Run(folder, keep_last=1, reuse=False)

    def blindly() -> None:
        with mock.patch.object(NanSearch, "look_at", lambda *_: None):
            run.save(next(steps), state)

    timings = race({"without": Trial(blindly), "with": Trial(lambda: run.save(next(steps), state))}, 7)
    shutil.rmtree(folder)
    return _line(f"NaN search: save {name}", *timings.values())


def _lines(folder: Path) -> Iterator[list[object]]:
    yield from _mirror_lines(folder)
    yield _search_line("1 GB", states.gpt2(), folder / "run")
    yield _search_line(
        "0.5 GB in bfloat16", {k: v.bfloat16() for k, v in states.gpt2().items()}, folder / "run"
    )
    yield _search_line("20,000 small tensors", states.small(), folder / "run")


def measure(folder: Path) -> str:
    return table(["Work", "Without, ms", "With, ms", "Difference"], _lines(folder))
