"""A collective of `torch.distributed` ranks.

It talks over gloo groups of its own. So it never shares a group with the training job, needs no
accelerator, and has its own time-out.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from recordable import errors
from recordable.distributed.collective import Collective
from recordable.errors import CorruptError, RecordableError, StorageError, problem_of

T = TypeVar("T")

_DEFAULT_TIMEOUT = 600


class _Failure(NamedTuple):
    rank: int
    kind: str
    problem: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, rank: int, error: Exception) -> _Failure:
        if not isinstance(error, RecordableError):
            return cls(rank, RecordableError.__name__, repr(error), {})
        kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        fields = {"path": error.path, "file": error.file, "remedy": error.remedy}
        return cls(rank, kind, problem_of(error), fields)


def _new_group(world: Any, timeout: float) -> Any:
    """A new group would be bound to the job's device, and gloo serves no accelerator but CUDA."""
    device, world.bound_device_id = world.bound_device_id, None
    try:
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise StorageError(
            f"Cannot start the gloo group over which the ranks save and restore: {error}.",
            remedy=f"Every rank has to make this call within {timeout:g} s (RECORDABLE_TIMEOUT), and reach the "
            "others over the network interface in GLOO_SOCKET_IFNAME.",
        ) from None
    finally:
        world.bound_device_id = device


class ProcessGroup(Collective):
    is_collective = True

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.world = dist.group.WORLD
        self._timeout = float(os.environ.get("RECORDABLE_TIMEOUT", _DEFAULT_TIMEOUT))
        self._group: Any = _new_group(self.world, self._timeout)

    @property
    def is_usable(self) -> bool:
        return self._group is not None and self.world is dist.group.WORLD

    def on_all(self, function: Callable[..., T], *arguments: Any) -> T:
        result, error = self._attempt(function, arguments)
        failures = [each for each in self.gather(error and _Failure.of(self.rank, error)) if each]
        # Damage lets a caller fall back to an earlier step, so it must not hide any other error.
        first = min(failures, key=lambda each: each.kind == CorruptError.__name__, default=None)
        self._share([first] * self.size, error)
        return cast(T, result)

    def on_rank0(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.scatter(lambda: [function(*arguments)] * self.size)

    def scatter(self, function: Callable[..., Sequence[T]], *arguments: Any) -> T:
        answers, error = self._attempt(function, arguments) if self.rank == 0 else ((), None)
        return cast(T, self._share([_Failure.of(0, error)] * self.size if error else list(answers), error))

    def gather(self, value: T) -> list[T]:
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        with self._talking():
            dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def _attempt(
        self, function: Callable[..., Any], arguments: Sequence[Any]
    ) -> tuple[Any, Exception | None]:
        try:
            return function(*arguments), None
        except Exception as error:
            return None, error
        except BaseException:
            self.close()
            raise

    def _share(self, answers: list[Any], own_error: Exception | None) -> Any:
        """Return this rank's item of rank 0's `answers`, or raise if that is a failure."""
        received: list[Any] = [None]
        with self._talking():
            dist.scatter_object_list(received, answers if self.rank == 0 else None, src=0, group=self._group)
        if not isinstance(answer := received[0], _Failure):
            return answer
        if own_error and _Failure.of(self.rank, own_error).kind == answer.kind:
            raise own_error
        raise getattr(errors, answer.kind)(
            f"On rank {answer.rank}: {answer.problem}", **answer.fields
        ) from own_error

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.uint8, device="cpu")
        with self._talking():
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._group)
        return bool(flags)

    def for_background(self) -> Collective:
        return ProcessGroup()

    def close(self) -> None:
        """Closing the connections also wakes any rank that is waiting for this one."""
        group, self._group = self._group, None
        if group is None:
            return
        # Freeing gloo's back end waits for its threads, which may need the GIL to drop a tensor. Under
        # torch 2.6 the group would keep the GIL meanwhile, so the back end's own handle has to go last.
        backend = group._get_backend(torch.device("cpu"))
        if self.world is dist.group.WORLD:  # Otherwise the job has destroyed all groups already.
            with suppress(RuntimeError, ValueError):
                dist.destroy_process_group(group)
        del group, backend

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            if self._group is None:
                raise RuntimeError("an earlier call lost contact")
            yield
        except RuntimeError as error:
            self.close()
            raise StorageError(
                f"Another rank has died, or did not get to this call within {self._timeout:g} s "
                f"(RECORDABLE_TIMEOUT): {error}.",
                remedy="Restart the job: its last finished checkpoint is whole.",
            ) from None
        except BaseException:
            self.close()
            raise


_world: ProcessGroup | None = None


def world() -> Collective:
    """The collective of all ranks, for the thread that runs the job. The first call is collective."""
    global _world
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            "distributed=True needs a process group: call `torch.distributed.init_process_group`."
        )
    if _world is None or not _world.is_usable:
        _world = ProcessGroup()
    return _world


@atexit.register
def _let_go() -> None:
    """Until a group is freed its threads live on, and one that drops a tensor as Python ends aborts the process."""
    global _world
    if _world:
        _world.close()
    _world = None
