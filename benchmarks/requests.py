"""The requests that a long run in a bucket takes, and the round trips of a tiny save. Counts, not times."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import recordable
from benchmarks.report import table
from recordable.runs.overview import list_run
from tests import servers
from tests.runs.long_run import make_long_run, tiny_state

STEPS = 1000
_LATENCY = 0.1
"""Long enough that requests which are sent together are seen to overlap."""


class _Count(NamedTuple):
    work: str
    count: int
    target: str = ""
    most: float = float("inf")

    def __str__(self) -> str:
        return f"{self.count:,}{', **missed**' * (self.count > self.most)}"


def _long_run(server: servers.Server, disk: Path) -> Iterator[_Count]:
    """A `Run` shares nothing that it has read with another, so each new one stands for a new process."""
    make_long_run((direct := server.place()).location, STEPS)
    with servers.proxy(server.options["endpoint_url"]) as network:
        place, state = direct.through(network.endpoint), tiny_state()
        new_run = functools.partial(recordable.Run, storage_options=place.options)

        def requests(work: str, call: Callable[[], object], *target: Any) -> _Count:
            network.reset_counts()
            call()
            return _Count(f"Requests with {STEPS:,} steps: {work}", len(network.requests), *target)

        run = new_run(place.url)
        yield requests("`resume`", lambda: run.resume(state), "under 60", 59)
        yield requests("`load` one step by number", lambda: new_run(place.url).load(7), "under 60", 59)
        yield requests("`steps`", lambda: new_run(place.url).steps())
        yield requests("`ls`", lambda: list_run(place.location), "one a step, plus pages", 1.02 * STEPS)
        best = new_run(place.url, metric="loss", mode="min")
        yield requests('`load("best")`', lambda: best.load("best"))
        yield requests('`load("best")` again', lambda: best.load("best"))
        yield requests("the first `save`", lambda: run.save(STEPS + 1, state))
        yield requests("a later `save`", lambda: run.save(STEPS + 2, state))

        mirrored = new_run(disk, mirror=place.url)

        def save_and_copy() -> None:
            with mirrored:
                mirrored.save(STEPS + 3, state)

        yield requests("`resume` from a mirror", lambda: mirrored.resume(state))
        yield requests("copy a step to the mirror", save_and_copy)


def _tiny_saves(server: servers.Server) -> Iterator[_Count]:
    with servers.proxy(server.options["endpoint_url"], latency=_LATENCY) as network:
        state, steps = tiny_state(), itertools.count()

        def round_trips(work: str, call: Callable[[], object], *target: Any) -> _Count:
            """The least of a few, since a busy machine can only add to them."""
            counts = []
            for _ in range(3):
                network.reset_counts()
                call()
                counts.append(network.round_trips)
            return _Count(f"Round trips in turn: a tiny {work}", min(counts), *target)

        def new_folder() -> Any:
            return server.place().through(network.endpoint).location

        recordable.save(state, used := new_folder())
        keeping, pruning = recordable.Run(new_folder()), recordable.Run(new_folder(), keep_last=1)
        for run in (keeping, pruning):
            run.save(next(steps), state)
        yield round_trips("`save` to a new folder", lambda: recordable.save(state, new_folder()), "6", 6)
        yield round_trips("`save` over another", lambda: recordable.save(state, used), "6", 6)
        yield round_trips("`Run.save`", lambda: keeping.save(next(steps), state))
        yield round_trips("`Run.save` that prunes a step", lambda: pruning.save(next(steps), state))


def measure(folder: Path) -> str:
    def column(start: Callable[[], AbstractContextManager[servers.Server]]) -> list[_Count]:
        with start() as server:
            tiny = [*_tiny_saves(server)]  # First, since the servers slow down as they fill.
            return [*_long_run(server, folder / start.__name__), *tiny]

    with ThreadPoolExecutor() as pool:
        columns = [*pool.map(column, [servers.gcs_server, servers.s3_server])]
    lines = ([gcs.work, gcs, s3, gcs.target] for gcs, s3 in zip(*columns, strict=True))
    return table(["Work", "GCS", "S3", "Target"], lines)
