"""The cycle collector rests during a call, and nobody else is left without it."""

import gc
import multiprocessing
import sys

import pytest

import recordable


class Watchful(recordable.Recordable):
    def __init__(self):
        self.was_collecting = gc.isenabled()

    def save(self, dir):
        self.was_collecting = gc.isenabled()
        (dir / "empty").touch()

    @classmethod
    def load(cls, dir):
        return cls()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_users_save_and_load_have_the_collector_as_the_program_has_it(is_enabled, tmp_path):
    try:
        gc.enable() if is_enabled else gc.disable()
        recordable.save([saved := Watchful()], tmp_path)
        (loaded,) = recordable.load(tmp_path)
        assert saved.was_collecting == loaded.was_collecting == gc.isenabled() == is_enabled
    finally:
        gc.enable()


class Forking:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.worker = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(gc.isenabled()))
        self.worker.start()


def test_a_worker_that_starts_during_a_restore_has_its_collector(tmp_path):
    recordable.save(Forking(), tmp_path)
    recordable.restore(live := Forking(), tmp_path)
    live.worker.join()
    assert live.worker.exitcode == 1


def test_a_restore_leaves_the_collector_nothing_for_each_item(tmp_path):
    recordable.save(state := [{"number": [number]} for number in range(2000)], tmp_path)
    recordable.restore(state, tmp_path)
    gc.collect()
    gc.disable()
    try:
        recordable.restore(state, tmp_path)
        assert gc.collect() < 2000
    finally:
        gc.enable()
