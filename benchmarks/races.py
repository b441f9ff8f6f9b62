"""Each function times one kind of work beside the peers, and yields its rows."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import recordable
from benchmarks import states
from benchmarks.peers import (
    CONTIGUOUS,
    DCP,
    DIRECT,
    ITSELF,
    META,
    OURS,
    PEERS,
    SAFETENSORS,
    TORCH,
    UNSYNCED,
    Peer,
    meta_manager,
)
from benchmarks.report import Row
from benchmarks.timing import Trial, evict, race, remove, warm
from tests import servers

LATENCY, BANDWIDTH = 0.03, 8 << 20
_AS_THE_DISK = {TORCH: 1.4, DIRECT: 1 / 1.05}


@dataclass(frozen=True)
class Track:
    """Where races are run, and how thoroughly."""

    folder: Path
    is_quick: bool = False

    def row(self, work: str, trials: Mapping[str, Trial], targets: Mapping[str, float]) -> Row:
        """Meeting any one of the `targets` is enough. A quick race leaves out the peers that they don't name."""
        if self.is_quick and targets:
            trials = {name: trials[name] for name in (OURS, *targets)}
        return Row(work, race(trials, 3 if self.is_quick else 5, warm_up=False), targets)

    def saving(self, state: Any) -> dict[str, Trial]:
        return {name: peer.saving(state, self.folder / name) for name, peer in PEERS.items()}

    def loading(self, state: Any, before: Callable[[Path], None]) -> dict[str, Trial]:
        able = {name: peer for name, peer in PEERS.items() if peer.load}
        return {name: peer.loading(state, self.folder / name, before) for name, peer in able.items()}


def save(track: Track) -> Iterator[Row]:
    state = states.gpt2()
    trials = track.saving(state)
    for name, peer in PEERS.items():
        if not peer.syncs_itself:
            trials[name + UNSYNCED] = peer.saving(state, track.folder / name, synced=False)
    yield track.row("Save 1 GB", trials, _AS_THE_DISK)


def load(track: Track) -> Iterator[Row]:
    state = states.gpt2()
    yield track.row("Load 1 GB, cached", track.loading(state, warm), {TORCH: 2.5})
    yield track.row("Load 1 GB, not cached", track.loading(state, evict), {TORCH: 1.3})
    calls = {OURS: functools.partial(recordable.load, mmap=True), SAFETENSORS: safetensors.torch.load_file}
    mapping = {
        name: dataclasses.replace(PEERS[name], load=call).loading(state, track.folder / name, warm)
        for name, call in calls.items()
    }
    yield track.row("Map 1 GB", mapping, {SAFETENSORS: 1 / 1.5})


def restore(track: Track) -> Iterator[Row]:
    state = states.gpt2()
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    able = {name: peer for name, peer in PEERS.items() if peer.restore}
    trials = {name: peer.restoring(state, target, track.folder / name) for name, peer in able.items()}
    yield track.row("Restore 1 GB in place", trials, {DCP: 5})


def background(track: Track) -> Iterator[Row]:
    """A pause lasts until the training may change the state again."""
    state, steps, folder = states.gpt2(), itertools.count(), track.folder

    def theirs(name: str, start: Callable[[Path], Any]) -> Trial:
        def finish(future: Any) -> None:
            future.result()
            PEERS[name].restore(
                found := {key: torch.empty_like(each) for key, each in state.items()}, folder / name
            )
            states.check(found, state)

        return Trial(lambda: start(folder / name), lambda: (remove(folder / name), train()), finish)

    def train() -> None:
        """So that no buffer can pass the check with an earlier state."""
        for tensor in state.values():
            tensor += 1

    def start_meta(path: Path) -> Any:
        future = manager.save(str(path), {"state": state})
        with manager.lock():  # What its `optimizer.step()` waits for.
            return future

    with ExitStack() as stack:
        run = stack.enter_context(recordable.Run(folder / OURS, background=True, keep_last=1, reuse=False))
        trials = {
            OURS: Trial(
                lambda: run.save(next(steps), state), train, lambda _: states.check(run.load(), state)
            ),
            DCP: theirs(DCP, lambda path: dcp.async_save(state, checkpoint_id=path)),
        }
        if META in PEERS and not track.is_quick:
            manager = stack.enter_context(closing(meta_manager(is_async=True)))
            trials[META] = theirs(META, start_meta)
        yield track.row("Pause of a background save", trials, {DCP: 5})


def module(track: Track) -> Iterator[Row]:
    state = states.with_adamw(states.encoder())
    yield track.row("Save a module with AdamW", track.saving(state), _AS_THE_DISK)
    if not track.is_quick:
        yield track.row("Load a module with AdamW", track.loading(state, warm), {})


def frozen(track: Track) -> Iterator[Row]:
    state, steps = states.mostly_frozen(), itertools.count()
    trials = {name: PEERS[name].saving(state, track.folder / name) for name in (TORCH, SAFETENSORS)}
    with recordable.Run(track.folder / OURS) as run:
        run.save(next(steps), state)
        trials[OURS] = Trial(
            lambda: run.save(next(steps), state),
            before=lambda: states.step(state),
            after=lambda _: states.check(run.load(), state),
        )
        yield track.row("Save a step that is 95% frozen", trials, {TORCH: 6})


def small_tensors(track: Track) -> Iterator[Row]:
    state = states.small()
    yield track.row("Save 20,000 small tensors", track.saving(state), {TORCH: 4})
    yield track.row("Load 20,000 small tensors", track.loading(state, warm), {TORCH: 8})


def transposed(track: Track) -> Iterator[Row]:
    state = {"experts": torch.rand(2, 2048, 8192).mT}

    def made_contiguous(peer: Peer) -> Peer:
        def save(state: states.Tensors, path: Path) -> None:
            peer.save({name: tensor.contiguous() for name, tensor in state.items()}, path)

        return dataclasses.replace(peer, save=save)

    peers = {name: PEERS[name] for name in (OURS, TORCH)}
    peers |= {CONTIGUOUS: made_contiguous(PEERS[OURS]), SAFETENSORS: made_contiguous(PEERS[SAFETENSORS])}
    trials = {name: peer.saving(state, track.folder / name) for name, peer in peers.items()}
    row = track.row("Save a transposed tensor", trials, {CONTIGUOUS: 0.67})
    states.check(recordable.load(track.folder / OURS), state)
    yield row


def floats(track: Track) -> Iterator[Row]:
    yield from _python_heavy(track, "a list of a million floats", states.floats(), 1, 1)


def replay(track: Track) -> Iterator[Row]:
    yield from _python_heavy(track, "a deque of 100,000 tuples of arrays", states.replay(), 1, 0.33)


def objects(track: Track) -> Iterator[Row]:
    yield from _python_heavy(track, "100,000 dataclasses", states.transitions(), 0.25, 0.15)


def _python_heavy(track: Track, name: str, items: Any, saving: float, restoring: float) -> Iterator[Row]:
    def resume(path: Path) -> Any:
        recordable.restore(fresh := {"items": type(items)()}, path)
        return fresh

    state = {"items": items}
    peers = {
        OURS: dataclasses.replace(PEERS[OURS], load=resume),
        TORCH: dataclasses.replace(PEERS[TORCH], load=functools.partial(torch.load, weights_only=False)),
    }
    trials = {name: peer.saving(state, track.folder / name) for name, peer in peers.items()}
    yield track.row(f"Save {name}", trials, {TORCH: saving})
    trials = {
        name: peer.loading(state, track.folder / name, warm, states.check_values)
        for name, peer in peers.items()
    }
    yield track.row(f"Restore {name}", trials, {TORCH: restoring})


def slow_store(track: Track) -> Iterator[Row]:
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
    yield Row(f"Save 255 MB, slow {name}", race(saving, 3, warm_up=False), {TORCH: 4})
    loading = {
        OURS: Trial(lambda: recordable.load(place.url, storage_options=place.options), after=check),
        TORCH: Trial(lambda: with_file("rb", torch.load), after=check),
    }
    yield Row(f"Load 255 MB, slow {name}", race(loading, 3, warm_up=False), {TORCH: 4})


def control(track: Track) -> Iterator[Row]:
    """A peer against itself, in our place. It shows how far from 1 a ratio can be by chance."""
    state, peer, paths = states.gpt2(), PEERS[TORCH], {name: track.folder / name for name in (OURS, ITSELF)}
    saving = {name: peer.saving(state, path) for name, path in paths.items()}
    yield track.row("`torch.save`", saving, {})
    loading = {name: peer.loading(state, path, warm) for name, path in paths.items()}
    yield track.row("`torch.load`", loading, {})


QUICK = (save, load, restore, background, module, frozen, small_tensors, transposed, floats, replay, objects)
RACES = (*QUICK, slow_store, control)
