import threading
import time

import pytest

from stores.remote.parallel import Budget, run_all


def test_items_run_together_and_are_made_only_when_there_is_room():
    together, alive, counts = threading.Barrier(4, timeout=10), set(), []

    def items():
        for number in range(12):
            alive.add(number)
            counts.append(len(alive))
            yield number

    def square(number):
        together.wait()
        alive.remove(number)
        return number**2

    assert run_all(square, items(), Budget(40), 10) == [number**2 for number in range(12)]
    assert max(counts) == 4


def test_a_failure_waits_for_the_others_and_starts_no_more():
    ended = []

    def work(number):
        if number == 1:
            raise OSError("broken")
        time.sleep(0.05)
        ended.append(number)

    with pytest.raises(OSError, match="broken"):
        run_all(work, range(100), Budget(2), 1)
    assert ended == [0]


def test_an_item_over_the_budget_still_runs():
    assert run_all(str, [1, 2], Budget(1), 5) == ["1", "2"]
