"""Ctrl-C, and a signal handler that saves, at each line that the main thread runs in a save."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch

import recordable
import stores
from recordable import Run
from stores.local import LocalStore
from tests.checkpoint.states import THOROUGH
from tests.processes import run_code

OURS = tuple(os.path.dirname(package.__file__) for package in (recordable, stores))
STEERING = tuple(os.path.join(OURS[0], name) for name in ("api", "runs", "checkpoint", "distributed"))

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Notes(recordable.Recordable):
    """Its two files have to be of one moment."""

    def __init__(self, number):
        self.number = number

    def save(self, folder):
        for name in "ab":
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(str(self.number))

    @classmethod
    def load(cls, folder):
        return [int((folder / name).read_text()) for name in "ab"]


class Job:
    """Every value of its state is the number of its step."""

    def __init__(self):
        self.state = {"weights": [torch.zeros(40_000) for _ in range(2)], "n": 0, "notes": Notes(0)}

    def train(self):
        self.state["n"] = self.state["notes"].number = number = self.state["n"] + 1
        for weight in self.state["weights"]:
            weight.fill_(number)
        return number


def values(loaded):
    return {loaded["n"], *loaded["notes"], *torch.cat(loaded["weights"]).unique().tolist()}


def traced(call, on_line):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    def apart():
        """A tracer that raises in an `except` leaves its exception being handled. A generator takes that along."""
        yield call()

    sys.settrace(trace)
    try:
        list(apart())
    finally:
        sys.settrace(None)
        gc.enable()  # Unlike a signal, a tracer can strike between a `finally` and its first statement.


def moments(call):
    """Each line, at its first visit. One that steers the save is also struck at its second and its last."""
    lines = []
    traced(call, lines.append)
    counts = {line: lines.count(line) for line in dict.fromkeys(lines)}
    for line, count in counts.items():
        visits = range(count) if THOROUGH else [0, 1, count - 1] if line[0].startswith(STEERING) else [0]
        yield from (
            (line, visit) for visit in sorted({*visits}) if visit < min(count, 50) or visit == count - 1
        )


def strike(call, moment, action):
    visits = itertools.count()
    traced(call, lambda line: line == moment[0] and next(visits) == moment[1] and action())


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False])
def test_ctrl_c_at_each_line_leaves_only_right_steps(tmp_path, background):
    job, run, outcomes = Job(), Run(tmp_path, background=background, keep_last=3), set()

    def save():
        run.save(job.state["n"], job.state)

    for _ in range(2):
        job.train()
        save()
    job.train()
    for moment in list(moments(save)):
        struck = job.train()
        with suppress(KeyboardInterrupt):
            strike(save, moment, interrupt)
        after = (
            job.train()
        )  # The script goes on at once, with whatever the interrupted save has left running.
        save()
        steps = run.steps()
        outcomes.add(struck in steps)
        assert steps[-1] == after and len(os.listdir(tmp_path)) == len(steps), moment
        assert [values(run.load(step)) for step in steps[-2:]] == [{step} for step in steps[-2:]], moment
    assert outcomes == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["background", "waiting", "save"])
def test_a_handler_can_save_at_each_line_of_a_save_which_then_goes_on(tmp_path, kind):
    job, run = Job(), Run(tmp_path, background=kind == "background", keep_last=2, metric="loss", mode="min")

    def save(**metrics):
        if kind == "save":
            recordable.save(job.state, tmp_path)
        else:
            run.save(job.state["n"], job.state, metrics=metrics)

    def handler():
        save()
        run.wait()
        assert values(recordable.load(tmp_path)) == {job.state["n"]}, moment

    job.train()
    save()
    job.train()
    for moment in list(moments(lambda: save(loss=1))):
        if THOROUGH or moment[0][0].startswith(STEERING) or moment[0][1] % 10 == 0:
            step = job.train()
            strike(lambda: save(loss=1), moment, handler)
            run.wait()
            assert values(recordable.load(tmp_path)) == {step}, moment
            if kind != "save":
                assert (run.steps(), recordable.inspect(tmp_path).metrics) == ([step - 1, step], {"loss": 1})


@pytest.mark.parametrize("operation", ["make_folder", "write", "publish", "move", "delete_tree"])
@pytest.mark.parametrize("uses_run", [False, True])
def test_a_real_handler_can_save_while_the_store_is_at_work(tmp_path, monkeypatch, operation, uses_run):
    job, run, real, signals, saved = (
        Job(),
        Run(tmp_path, keep_last=1),
        getattr(LocalStore, operation),
        [1],
        [],
    )

    def save():
        run.save(job.state["n"], job.state) if uses_run else recordable.save(job.state, tmp_path)

    def signal_first(*arguments):
        with suppress(IndexError):
            signals.pop()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.02)
        return real(*arguments)

    job.train()
    save()
    job.train()
    monkeypatch.setattr(LocalStore, operation, signal_first)
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(save()))
    try:
        save()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (len(saved), values(recordable.load(tmp_path))) == (1, {2})


@pytest.mark.slow
def test_a_job_that_saves_and_exits_in_its_handler_always_has_its_last_step(tmp_path):
    code = """
        import os, random, signal, sys, time, recordable
        chance = random.Random(0)
        recordable.Run(sys.argv[1] + "/imports").save(0, {})
        for trial in range(16):
            folder, (reading, writing) = f"{sys.argv[1]}/{trial}", os.pipe()
            if not (child := os.fork()):
                state, run = {"n": 0}, recordable.Run(folder, keep_last=1, background=trial % 4 == 1)

                def save():
                    run.save(state["n"], state) if trial % 2 else recordable.save(state, folder)

                def on_term(*_):
                    save()
                    run.close()
                    os._exit(0 if recordable.load(folder) == state else 1)

                signal.signal(signal.SIGTERM, on_term)
                signal.alarm(60)
                save()
                os.write(writing, b".")
                while True:
                    state["n"] += 1
                    save()
            os.read(reading, 1)
            time.sleep(chance.uniform(0, 0.05))
            os.kill(child, signal.SIGTERM)
            print(os.waitpid(child, 0)[1])
    """
    assert run_code(code, tmp_path).split() == ["0"] * 16


class Stop(Exception):
    pass


@pytest.mark.parametrize("uses_run", [False, True])
def test_a_handlers_exception_is_not_swallowed_by_the_save_that_it_interrupts(tmp_path, uses_run):
    def save(state):
        Run(tmp_path).save(1, state) if uses_run else recordable.save(state, tmp_path)

    class Interrupted(Notes):
        def save(self, folder):
            save({"n": 1})
            raise Stop

    with pytest.raises(Stop):
        save({"notes": Interrupted(1)})
    assert recordable.load(tmp_path) == {"n": 1}


@pytest.mark.slow
def test_a_handler_finds_neither_the_codecs_half_imported_nor_the_log_locked(tmp_path):
    code = """
        import signal, sys, torch, recordable
        from loguru import logger

        run, state = recordable.Run(sys.argv[1]), {"model": torch.nn.Linear(1, 1)}
        before = set(sys.modules)
        run.save(1, state)
        print([name for name in sys.modules.keys() - before if name.startswith("recordable")])

        signal.alarm(60)
        logger.enable("recordable")
        logger.add(lambda line: "mine" in line and run.save(2, state))  # A sink runs with the log's lock.
        logger.info("mine")
        print(run.steps())
    """
    assert run_code(code, tmp_path).splitlines() == ["[]", "[1, 2]"]
