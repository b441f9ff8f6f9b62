"""The ways of saving and loading that are compared."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import recordable
from benchmarks import direct, states
from benchmarks.timing import Trial, fsync, remove, warm

OURS, TORCH, SAFETENSORS, DCP, META = "recordable", "torch", "safetensors", "DCP", "torch-checkpointing"
RIVALS = (TORCH, SAFETENSORS, DCP, META)
"""The best peer is one of these. What follows is only there to compare with."""
DIRECT, CONTIGUOUS, ITSELF = "direct writes", "`.contiguous()` first", "itself"
UNSYNCED = ", no fsync"

warnings.filterwarnings("ignore", "torch.distributed is disabled")


@dataclass(frozen=True)
class Peer:
    save: Callable[[Any, Path], object]
    load: Callable[[Path], Any] | None = None
    restore: Callable[[Any, Path], object] | None = None
    form: Callable[[Any], Any] = lambda state: state
    """Turns a state into what `save` takes. That is not timed."""
    syncs_itself: bool = False

    def saving(self, state: Any, path: Path, *, synced: bool = True) -> Trial:
        prepared = functools.cache(lambda: self.form(state))

        def work() -> None:
            self.save(prepared(), path)
            if synced and not self.syncs_itself:
                fsync(path)

        return Trial(work, before=lambda: (prepared(), remove(path)))

    def loading(
        self,
        state: Any,
        path: Path,
        prepare: Callable[[Path], None],
        check: Callable[[Any, Any], None] = states.check,
    ) -> Trial:
        def before() -> None:
            self._provide(state, path)
            prepare(path)

        return Trial(lambda: self.load(path), before, lambda found: check(found, state))

    def restoring(self, state: states.Tensors, target: states.Tensors, path: Path) -> Trial:
        def before() -> None:
            self._provide(state, path)
            warm(path)
            for tensor in target.values():
                tensor.zero_()

        # A copy of the dict, so that a peer can pass the check only by filling the tensors.
        return Trial(lambda: self.restore(dict(target), path), before, lambda _: states.check(target, state))

    def _provide(self, state: Any, path: Path) -> None:
        """Only pages that are on the disk can be evicted, hence the `fsync`."""
        if not path.exists():
            self.save(self.form(state), path)
            fsync(path)


def _read_into_memory(path: Path) -> Any:
    """`load_file` only maps the file, so the tensors are copied out of it."""
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def _copy_into(target: states.Tensors, mapped: states.Tensors) -> None:
    """As `load_state_dict` does."""
    for name, tensor in mapped.items():
        target[name].copy_(tensor)


def meta_manager(*, is_async: bool = False) -> Any:
    """By default it opens files with `O_DIRECT` but does not align its writes, which ext4 refuses."""
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    config = (
        CheckpointManager.Config.with_async_save() if is_async else CheckpointManager.Config.with_sync_save()
    )
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    return config.build()


def _meta_peer() -> Peer:
    """One manager serves all calls, as in a training script. It never calls `fsync`."""
    manager = functools.cache(meta_manager)
    return Peer(
        lambda state, path: manager().save(str(path), {"state": state}),
        lambda path: manager().load(path, into={"state": None})["state"],
        lambda target, path: manager().load(path, into={"state": target}),
        states.state_dicts,
    )


PEERS = {
    OURS: Peer(recordable.save, recordable.load, recordable.restore, syncs_itself=True),
    TORCH: Peer(
        torch.save,
        torch.load,
        lambda target, path: _copy_into(target, torch.load(path, mmap=True)),
        states.state_dicts,
    ),
    SAFETENSORS: Peer(
        safetensors.torch.save_file,
        _read_into_memory,
        lambda target, path: _copy_into(target, safetensors.torch.load_file(path)),
        states.flat,
    ),
    DCP: Peer(
        lambda state, path: dcp.save(state, checkpoint_id=path),
        restore=lambda target, path: dcp.load(target, checkpoint_id=path),
        form=states.flat,
        syncs_itself=True,
    ),
    DIRECT: Peer(direct.write, form=lambda state: direct.staged(states.flat(state)), syncs_itself=True),
}
if find_spec("torch_checkpointing"):  # `make bench` installs it. It needs a newer torch than the tests do.
    PEERS[META] = _meta_peer()
