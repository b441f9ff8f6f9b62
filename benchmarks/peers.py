"""The ways of saving and loading that are compared."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import recordable
from benchmarks import states
from benchmarks.timing import Trial, fsync, remove

OURS, TORCH, SAFETENSORS, DCP, DISK = "recordable", "torch", "safetensors", "DCP", "raw disk"

warnings.filterwarnings("ignore", "torch.distributed is disabled")


@dataclass(frozen=True)
class Peer:
    save: Callable[[Any, Path], object]
    load: Callable[[Path], Any]
    form: Callable[[Any], Any] = lambda state: state
    """Turns a state into what `save` takes. That is not timed."""
    syncs_itself: bool = False

    def saving(self, state: Any, path: Path, *, synced: bool = True) -> Trial:
        prepared = self.form(state)

        def work() -> None:
            self.save(prepared, path)
            if synced and not self.syncs_itself:
                fsync(path)

        return Trial(work, before=lambda: remove(path))

    def loading(self, expected: Any, path: Path, before: Callable[[Path], None]) -> Trial:
        return Trial(
            lambda: self.load(path), lambda: before(path), lambda found: states.check(found, expected)
        )


def _read_into_memory(path: Path) -> Any:
    """`load_file` only maps the file, so the tensors are copied out of it."""
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def _write_bytes(tensors: states.Tensors, path: Path) -> None:
    with path.open("wb", buffering=1 << 20) as file:
        for tensor in tensors.values():
            file.write(tensor.numpy().data)


def _read_bytes(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        memory = torch.empty(os.fstat(file.fileno()).st_size, dtype=torch.uint8).numpy().data
        while memory:
            memory = memory[file.readinto(memory) :]


PEERS = {
    OURS: Peer(recordable.save, recordable.load, syncs_itself=True),
    TORCH: Peer(torch.save, torch.load, states.state_dicts),
    SAFETENSORS: Peer(safetensors.torch.save_file, _read_into_memory, states.flat),
    # DCP cannot load without a target, so it takes part in restoring instead.
    DCP: Peer(lambda state, path: dcp.save(state, checkpoint_id=path), lambda path: None, states.flat, True),
    DISK: Peer(_write_bytes, _read_bytes, states.flat),
}
