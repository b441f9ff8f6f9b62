"""Measure recordable beside its peers. It needs Linux, 16 GB of memory and 20 GB of disk."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks import growth, loader, races, ranks, report, runs, simulation

RACES = {each.__name__: each for each in races.RACES}
TABLES = {
    each.__name__.rpartition(".")[2]: each.measure for each in (growth, runs, ranks, simulation, loader)
}


def run_races(
    chosen: Iterable[Callable[[Path], Iterator[report.Row]]], disk: Path
) -> tuple[str, list[report.Row]]:
    found: list[report.Row] = []

    def rows() -> Iterator[report.Row]:
        for race in chosen:
            with tempfile.TemporaryDirectory(dir=disk) as folder:
                for row in race(Path(folder)):
                    found.append(row)
                    yield row

    return report.race_table(rows()), found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"all by default; or races, {', '.join([*RACES, *TABLES])}")
    parser.add_argument("--disk", type=Path, default=Path("runs"), help="a folder on the disk to measure")
    parser.add_argument("--write", action="store_true", help="put whole tables in docs/performance.md")
    arguments = parser.parse_args()
    parts = arguments.parts or ["races", *TABLES]
    if unknown := set(parts) - {"races", *RACES, *TABLES}:
        parser.error(f"there is no part called {', '.join(unknown)}")
    arguments.disk.mkdir(parents=True, exist_ok=True)

    print(hardware := report.hardware(arguments.disk))
    for part in parts:
        print()
        if part in TABLES:
            with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
                text = TABLES[part](Path(folder).resolve())
        else:
            text, found = run_races([RACES[part]] if part in RACES else RACES.values(), arguments.disk)
        if arguments.write and part not in RACES:
            report.publish(part, text)
            if part == "races":
                report.publish("hardware", hardware)
                report.draw(found)


if __name__ == "__main__":
    main()
