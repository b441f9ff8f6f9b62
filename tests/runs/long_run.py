"""A run of many steps in a bucket, made in far fewer requests than saving each would take."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

import recordable
from recordable.checkpoint.parallel import in_parallel
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.runs.history import History
from stores import Location


def tiny_state() -> dict[str, object]:
    return {"weight": torch.zeros(3), "epoch": 0}


def make_long_run(folder: Location, count: int) -> None:
    """Steps 1 to `count`, as one job would have left them, with a "loss" that is lowest at the first."""
    recordable.Run(folder).save(1, tiny_state(), metrics={"loss": 1})  # type: ignore[arg-type]
    first = History(folder).refreshed().steps[1].open()
    contents, info = first.files.read_whole(first.manifest.files), first.manifest.run
    assert info

    def files_of(number: int) -> Iterator[tuple[Location, bytes]]:
        step, save_id = folder / layout.step_name(number), SaveId.new(number)
        for path, data in contents.items():
            yield step / save_id.staging / path, bytes(data)
        writers = [info.writers[0]._replace(last=number)]
        run = dataclasses.replace(
            info, step=number, parent=number - 1, metrics={"loss": number}, writers=writers
        )
        yield step / save_id.manifest, dataclasses.replace(first.manifest, run=run).to_bytes()

    files = [each for number in range(2, count + 1) for each in files_of(number)]
    in_parallel(lambda file: folder.store.publish(file[0].path, file[1]), files, folder.store.threads)
