import signal
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from recordable import Run, UnsupportedError
from recordable.runs import schedule
from tests.runs.parts import fill, state


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic() // 1)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize("interval", [60, 60.0, timedelta(minutes=1)])
def test_a_save_is_due_an_interval_after_the_start_a_resume_or_a_save(tmp_path, clock, interval):
    run = Run(tmp_path, interval=interval)
    for restart in (lambda: None, lambda: run.resume(state()), lambda: fill(run, [1])):
        restart()
        clock.now += 59
        assert run.due is False
        clock.now += 1
        assert run.due is run.due is True


def test_a_failed_save_is_still_due(tmp_path, clock):
    run = Run(tmp_path, interval=1)
    clock.now += 1
    with pytest.raises(UnsupportedError):
        run.save(1, [lambda: 1])
    assert run.due


@pytest.mark.parametrize("interval", [None, 1e9])
def test_a_signal_makes_it_due(tmp_path, clock, interval):
    with Run(tmp_path, interval=interval) as run:
        run.watch_signals()
        clock.now += 1e6
        assert not run.due
        signal.raise_signal(signal.SIGUSR1)
        assert run.due


@pytest.mark.parametrize("interval", [-1, float("nan"), timedelta(-1), "10m", True])
def test_a_senseless_interval_is_refused(tmp_path, interval):
    with pytest.raises((TypeError, ValueError), match="`interval`"):
        Run(tmp_path, interval=interval)
