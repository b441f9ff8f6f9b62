"""Several requests at once, in bounded memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Budget:
    """A limit on the bytes in flight. A request for more than all of it runs alone."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._changed = threading.Condition()

    def take(self, amount: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + amount <= self._limit)
            self._used += amount

    def give_back(self, amount: int) -> None:
        with self._changed:
            self._used -= amount
            self._changed.notify_all()

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)


def run_all(
    action: Callable[[Item], Result], items: Iterable[Item], budget: Budget, weight: int
) -> list[Result]:
    """Map items to results, making each item only once the budget has room for its weight.

    A failure is raised when all that had started has ended. The threads are plain ones because an
    executor refuses work while the program exits, which is when a last save may be running.
    """
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    threads: deque[threading.Thread] = deque()
    remaining = iter(items)

    def work(index: int, box: list[Item]) -> None:
        try:
            results[index] = action(box.pop())  # the box lets go of the item before its room is given back
        except BaseException as error:
            failures.append(error)
        finally:
            budget.give_back(weight)

    try:
        for index in count():
            budget.take(weight)
            try:
                if failures:
                    raise failures[0]
                box = [next(remaining)]
            except BaseException:
                budget.give_back(weight)
                raise
            threads.append(threading.Thread(target=work, args=(index, box), name="stores-request"))
            try:
                threads[-1].start()
            except RuntimeError:  # no more threads are to be had
                threads.pop()
                work(index, box)
            while threads and not threads[0].is_alive():
                threads.popleft()
    except StopIteration:
        pass
    finally:
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(results))]
