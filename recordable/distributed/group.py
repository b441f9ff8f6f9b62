"""A team of `torch.distributed` ranks.

It talks over gloo groups of its own. So it never shares a group with the training job, needs no
accelerator, and has its own time-out.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from recordable import errors
from recordable.distributed.team import Team
from recordable.errors import CorruptError, RecordableError, StorageError

T = TypeVar("T")
R = TypeVar("R")

_DEFAULT_TIMEOUT = 600


class _Failure(NamedTuple):
    rank: int
    kind: str
    message: str

    @classmethod
    def of(cls, rank: int, error: Exception) -> _Failure:
        ours = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        if kind := next(ours, None):
            return cls(rank, kind, str(error))
        return cls(rank, RecordableError.__name__, repr(error))


class GroupTeam(Team):
    is_collective = True

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.world = dist.group.WORLD
        self._timeout = float(os.environ.get("RECORDABLE_TIMEOUT", _DEFAULT_TIMEOUT))
        self._group: Any = None
        with self._talking(is_connected=False):
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=self._timeout))

    @property
    def is_usable(self) -> bool:
        return self._group is not None and self.world is dist.group.WORLD

    def exchange(self, contribute: Callable[[], T], decide: Callable[[list[T]], Sequence[R]]) -> R:
        own_errors: list[Exception] = []

        def caught(call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                own_errors.append(error)
                return _Failure.of(self.rank, error)
            except BaseException:
                self.close()
                raise

        contributions: list[Any] | None = [None] * self.size if self.rank == 0 else None
        contribution = caught(contribute)
        with self._talking():
            dist.gather_object(contribution, contributions, dst=0, group=self._group)
        answers: Any = None
        if contributions is not None:
            # Damage lets a caller fall back to an earlier step, so it must not hide any other error.
            failures = [each for each in contributions if isinstance(each, _Failure)]
            failure = min(failures, key=lambda each: each.kind == CorruptError.__name__, default=None)
            answers = failure or caught(lambda: list(decide(contributions)))
            answers = [answers] * self.size if isinstance(answers, _Failure) else answers
        received: list[Any] = [None]
        with self._talking():
            dist.scatter_object_list(received, answers, src=0, group=self._group)
        answer: R = received[0]
        if not isinstance(answer, _Failure):
            return answer
        if own_errors and _Failure.of(self.rank, own_errors[0]).kind == answer.kind:
            raise own_errors[0]
        raise getattr(errors, answer.kind)(f"On rank {answer.rank}: {answer.message}") from next(
            iter(own_errors), None
        )

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.uint8, device="cpu")
        with self._talking():
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._group)
        return bool(flags)

    def for_background(self) -> Team:
        return GroupTeam()

    def close(self) -> None:
        """Closing the connections also wakes any rank that is waiting for this one."""
        group, self._group = self._group, None
        if group is not None and self.world is dist.group.WORLD:
            with suppress(RuntimeError, ValueError):
                dist.destroy_process_group(group)

    @contextmanager
    def _talking(self, *, is_connected: bool = True) -> Iterator[None]:
        try:
            if is_connected and self._group is None:
                raise RuntimeError("an earlier call lost contact")
            yield
        except RuntimeError as error:
            self.close()
            raise StorageError(
                f"Another rank has died, or did not get to this call within {self._timeout:g} s "
                f"(RECORDABLE_TIMEOUT). Restart the job: its last finished checkpoint is whole. ({error})"
            ) from None
        except BaseException:
            self.close()
            raise


_world: GroupTeam | None = None


def world() -> Team:
    """The team of all ranks, for the thread that runs the job. The first call is collective."""
    global _world
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            "distributed=True needs a process group: call `torch.distributed.init_process_group`."
        )
    if _world is None or not _world.is_usable:
        _world = GroupTeam()
    return _world
