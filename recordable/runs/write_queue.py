"""The order in which a process changes a run's folder, whatever threads, `Run`s and signal handlers ask for it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from recordable.checkpoint.task import Task
from stores import Location

T = TypeVar("T")


class QueuedTask(Task[T]):
    def __init__(self, work: Callable[[], T] | None) -> None:
        super().__init__(work)
        self.next: dict[None, QueuedTask[Any]] = {}
        """A slot that `setdefault` fills in one instruction, which no signal handler can split."""


class WriteQueue:
    """Each task starts once the one before it is over. Nothing needs cleaning up after an interrupt."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Keeps other threads out between two tasks. A signal handler gets in, so `follow` tells of one."""
        self._last: QueuedTask[Any] = QueuedTask(None)

    @staticmethod
    def of(folder: Location) -> WriteQueue:
        """A forked child has its own, since its parent's threads do not exist in it."""
        return _by_folder.setdefault((os.getpid(), str(folder)), WriteQueue())

    def wait(self) -> QueuedTask[Any]:
        """Return the last task, which is over."""
        last = self._last
        while following := last.next.get(None):
            last = self._last = following
        last.join()
        return last

    @staticmethod
    def wait_for_all() -> None:
        for (process, _), queue in list(_by_folder.items()):
            if process == os.getpid():
                queue.wait()

    def append(self, task: QueuedTask[Any]) -> None:
        """Start it after all the others."""
        while not self.follow(self.wait(), task):
            pass

    def follow(self, last: QueuedTask[Any], task: QueuedTask[Any]) -> bool:
        """Start it right after one that is over, unless another task has come between."""
        if last.next.setdefault(None, task) is not task:
            return False
        task.start()
        return True


_by_folder: weakref.WeakValueDictionary[tuple[int, str], WriteQueue] = weakref.WeakValueDictionary()
