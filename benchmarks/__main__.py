"""Measure recordable beside its peers. It needs Linux, 16 GB of memory and 20 GB of disk."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import chart, growth, loader, races, ranks, report, requests, runs, simulation

RACES = {each.__name__: each for each in races.RACES}
CASES = {each.__name__: each for each in growth.CASES}
TABLES = {
    each.__name__.rpartition(".")[2]: each.measure for each in (requests, runs, ranks, simulation, loader)
}


@contextmanager
def scratch(disk: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        yield Path(folder).resolve()


def run_races(
    chosen: Iterable[Callable[[races.Track], Iterator[report.Row]]], disk: Path, is_quick: bool
) -> list[report.Row]:
    rows = []
    for race in chosen:
        with scratch(disk) as folder:
            for row in race(races.Track(folder, is_quick)):
                print(row.in_full(), flush=True)
                rows.append(row)
    return rows


def run_cases(
    chosen: Iterable[Callable[[Path], Iterator[growth.Figure]]], disk: Path
) -> Iterator[growth.Figure]:
    for case in chosen:
        with scratch(disk) as folder:
            yield from case(folder)


def run(part: str, disk: Path, is_quick: bool, writes: bool) -> None:
    sections = {}
    if part in RACES:
        run_races([RACES[part]], disk, is_quick)
    elif part in CASES:
        growth.figure_table(run_cases([CASES[part]], disk))
    elif part == "races":
        rows = run_races(races.QUICK if is_quick else races.RACES, disk, is_quick)
        print()
        sections = report.race_sections(rows) | {"hardware": report.hardware(disk)}
        if writes:
            chart.draw(report.ours(rows), report.PAGE.with_suffix(".svg"))
    elif part == "growth":
        sections[part] = growth.figure_table(run_cases(growth.QUICK if is_quick else growth.CASES, disk))
    else:
        with scratch(disk) as folder:
            sections[part] = TABLES[part](folder)
    for name, text in sections.items() if writes else ():
        report.publish(name, text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = (
        f"races (or one of {', '.join(RACES)}), growth (or one of {', '.join(CASES)}), {', '.join(TABLES)}"
    )
    parser.add_argument("parts", nargs="*", help=f"all by default; or {names}")
    parser.add_argument("--disk", type=Path, default=Path("runs"), help="a folder on the disk to measure")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="put whole tables in docs/performance.md")
    mode.add_argument(
        "--quick", action="store_true", help="three local rounds against the peers that targets name"
    )
    arguments = parser.parse_args()
    parts = arguments.parts or ["races", "growth", *(() if arguments.quick else TABLES)]
    if unknown := set(parts) - {"races", "growth", *RACES, *CASES, *TABLES}:
        parser.error(f"there is no part called {', '.join(unknown)}")
    arguments.disk.mkdir(parents=True, exist_ok=True)

    print(report.hardware(arguments.disk))
    for part in parts:
        print()
        started = time.monotonic()
        run(part, arguments.disk, arguments.quick, arguments.write)
        print(f"({part} took {time.monotonic() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
