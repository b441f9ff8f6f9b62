"""Each function times one kind of work beside the peers, and yields its rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import recordable
from benchmarks import states
from benchmarks.peers import DCP, DISK, OURS, PEERS, SAFETENSORS, TORCH
from benchmarks.report import Row, rows
from benchmarks.timing import Trial, evict, race, remove, warm
from tests import servers

LATENCY, BANDWIDTH = 0.03, 8 << 20
_MAPPED_WITHIN = 1 / 1.5


def _saving(name: str, state: Any, folder: Path, targets: dict[str, float]) -> list[Row]:
    trials = {peer: PEERS[peer].saving(state, folder / peer) for peer in PEERS}
    for peer in (TORCH, SAFETENSORS) if targets else ():
        trials[f"{peer}, no fsync"] = PEERS[peer].saving(state, folder / "unsynced", synced=False)
    return rows(f"Save {name}", race(trials, 5 if targets else 3), targets)


def _loading(
    name: str, state: Any, folder: Path, before: Callable[[Path], None], targets: dict[str, float]
) -> list[Row]:
    trials = {peer: PEERS[peer].loading(state, folder / peer, before) for peer in PEERS if peer != DCP}
    trials[DISK] = dataclasses.replace(trials[DISK], after=lambda _: None)
    return rows(f"Load {name}", race(trials, 5 if targets else 3), targets)


def one_gigabyte(folder: Path) -> Iterator[Row]:
    state = states.gpt2()
    yield from _saving("1 GB", state, folder, {TORCH: 1.4, SAFETENSORS: 1})
    yield from _loading("1 GB, cached", state, folder, warm, {TORCH: 2})
    yield from _loading("1 GB, not cached", state, folder, evict, {TORCH: 1.3})

    def checked(load: Callable[[Path], Any], peer: str) -> Trial:
        return dataclasses.replace(PEERS[peer], load=load).loading(state, folder / peer, warm)

    mapping = {
        OURS: checked(lambda path: recordable.load(path, mmap=True), OURS),
        SAFETENSORS: checked(safetensors.torch.load_file, SAFETENSORS),
    }
    yield from rows("Map 1 GB", race(mapping), {SAFETENSORS: _MAPPED_WITHIN})

    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    def restoring(fill: Callable[[Path], object], path: Path) -> Trial:
        def before() -> None:
            warm(path)
            for tensor in target.values():
                tensor.zero_()

        return Trial(lambda: fill(path), before, lambda _: states.check(target, state))

    in_place = {
        OURS: restoring(lambda path: recordable.restore(target, path), folder / OURS),
        DCP: restoring(lambda path: dcp.load(target, checkpoint_id=path), folder / DCP),
    }
    yield from rows("Restore 1 GB in place", race(in_place), {DCP: 5})


def control(folder: Path) -> Iterator[Row]:
    """A peer against itself, in our place. It shows how far from 1 a ratio can be by chance."""
    state, peer, label = states.gpt2(), PEERS[TORCH], f"{TORCH} itself"
    saving = {name: peer.saving(state, folder / name) for name in (OURS, label)}
    yield from rows("Control: `torch.save` 1 GB", race(saving), {})
    loading = {name: peer.loading(state, folder / name, warm) for name in (OURS, label)}
    yield from rows("Control: `torch.load` 1 GB", race(loading), {})


def background(folder: Path) -> Iterator[Row]:
    state, steps = states.gpt2(), itertools.count()
    with recordable.Run(folder / OURS, background=True, keep_last=1, reuse=False) as run:
        trials = {
            OURS: Trial(
                lambda: run.save(next(steps), state), after=lambda _: states.check(run.load(), state)
            ),
            DCP: Trial(
                lambda: dcp.async_save(state, checkpoint_id=folder / DCP),
                before=lambda: remove(folder / DCP),
                after=lambda future: future.result(),
            ),
        }
        yield from rows("Pause of a background save", race(trials), {DCP: 5})


def small_tensors(folder: Path) -> Iterator[Row]:
    state = states.small()
    yield from _saving("20,000 small tensors", state, folder, {TORCH: 2.5})
    yield from _loading("20,000 small tensors", state, folder, warm, {TORCH: 5})


def module(folder: Path) -> Iterator[Row]:
    state = states.with_adamw(states.encoder())
    yield from _saving("a module with AdamW", state, folder, {})
    yield from _loading("a module with AdamW", state, folder, warm, {})


def one_tensor(folder: Path) -> Iterator[Row]:
    state = states.huge()
    yield from _saving("one tensor of 2 GB", state, folder, {})
    yield from _loading("one tensor of 2 GB", state, folder, warm, {})


def frozen(folder: Path) -> Iterator[Row]:
    state, steps, run = states.mostly_frozen(), itertools.count(), recordable.Run(folder / OURS)
    trials = {
        OURS: Trial(
            lambda: run.save(next(steps), state),
            before=lambda: states.step(state),
            after=lambda _: states.check(run.load(), state),
        ),
        TORCH: PEERS[TORCH].saving(state, folder / TORCH),
    }
    yield from rows("Save a step that is 95% frozen", race(trials), {TORCH: 8})


def slow_store(folder: Path) -> Iterator[Row]:
    """Real clients and local servers, behind a proxy that delays each request and caps each connection."""
    state = states.flat(states.encoder(layers=9))
    for name, serving in {"GCS": servers.gcs_server, "S3": servers.s3_server}.items():
        with (
            serving() as server,
            servers.proxy(server.options["endpoint_url"], latency=LATENCY, bandwidth=BANDWIDTH) as slow,
        ):
            yield from _through(name, server.place().through(slow.endpoint), state)


def _through(name: str, place: servers.Place, state: states.Tensors) -> Iterator[Row]:
    def with_file(mode: str, use: Callable[[Any], Any]) -> Any:
        with fsspec.open(f"{place.url}.pt", mode, **place.options) as file:
            return use(file)

    def check(found: Any) -> None:
        states.check(found, state)

    saving = {
        OURS: Trial(lambda: recordable.save(state, place.url, storage_options=place.options)),
        TORCH: Trial(lambda: with_file("wb", lambda file: torch.save(state, file))),
    }
    yield from rows(f"Save 255 MB, slow {name}", race(saving, 2, warm_up=False), {TORCH: 4})
    loading = {
        OURS: Trial(lambda: recordable.load(place.url, storage_options=place.options), after=check),
        TORCH: Trial(lambda: with_file("rb", torch.load), after=check),
    }
    yield from rows(f"Load 255 MB, slow {name}", race(loading, 2, warm_up=False), {TORCH: 4})


RACES = (one_gigabyte, background, small_tensors, frozen, module, one_tensor, slow_store, control)
