import errno
import json
import os
import threading

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from recordable import Run, StorageError
from recordable.checkpoint import snapshot
from stores.local import LocalStore
from tests.processes import run, run_code
from tests.runs import job


class Notes(recordable.Recordable):
    def __init__(self, lines, linked):
        self.lines, self.linked = lines, linked

    def save(self, output_dir):
        (output_dir / "lines").write_text(" ".join(self.lines))
        (output_dir / "linked").symlink_to(self.linked)

    @classmethod
    def load(cls, restore_dir):
        return (restore_dir / "lines").read_text(), (restore_dir / "linked").read_text()


@pytest.fixture
def gate(monkeypatch):
    """Holds up every write until it is set."""
    event, real = threading.Event(), LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda *arguments: event.wait(60) and real(*arguments))
    yield event
    event.set()


def test_nothing_changed_after_the_call_reaches_the_checkpoint(tmp_path, gate):
    (log := tmp_path / "log").write_text("early")
    model, strided = nn.Linear(300, 300), torch.ones(40, 50).T
    state = {"model": model, "list": [1], "array": np.ones(9), "strided": strided, "bytes": bytearray(999)}
    state["notes"] = Notes(["early"], log)
    weight = model.weight.detach().clone()
    with Run(tmp_path / "run", background=True) as running:
        running.save(1, state)
        model.weight.data.zero_()
        strided.zero_()
        state["list"].append(2)
        state["array"][:] = 0
        state["bytes"][:] = b"late"
        state["notes"].lines.append("late")
        log.write_text("later")
        gate.set()
        saved = running.load()
    assert torch.equal(saved["model"].weight, weight)
    assert (saved["list"], saved["array"].sum(), saved["strided"].sum()) == ([1], 9, 2000)
    assert (saved["bytes"], saved["notes"]) == (bytearray(999), ("early", "early"))


def test_one_buffer_serves_every_save(tmp_path, monkeypatch):
    sizes, real = [], snapshot.aligned_buffer
    monkeypatch.setattr(snapshot, "aligned_buffer", lambda size: sizes.append(size) or real(size))
    state = {"weights": torch.zeros(1 << 20)}
    with Run(tmp_path, background=True) as running:
        for step in range(4):
            running.save(step, state)
            state["weights"] += 1
        assert [running.load(step)["weights"][-1] for step in range(4)] == [0, 1, 2, 3]
    assert len(sizes) == 1
    assert sizes[0] < 1.2 * state["weights"].nbytes


@pytest.mark.parametrize("call", [Run.wait, Run.close, lambda running: running.save(4, {})])
def test_a_failure_is_raised_once_in_the_training_thread_and_earlier_steps_stay(tmp_path, monkeypatch, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    running = Run(tmp_path, background=True, keep_last=2)
    running.save(1, {"step": 1})
    running.save(2, {"step": 2})
    running.wait()
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "write", full)
        running.save(3, {"step": 3})
        with pytest.raises(StorageError, match="No space left"):
            call(running)
    assert [running.load(step) for step in running.steps()] == [{"step": 1}, {"step": 2}]
    running.save(3, {"step": 3})
    assert running.steps() == [2, 3]


def test_forked_workers_neither_hang_nor_damage_a_save_in_flight(tmp_path, gate):
    with Run(tmp_path, background=True) as running:
        running.save(1, {"weights": torch.ones(1 << 18)})
        loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
        assert [int(batch) for batch in loader] == [0, 1, 2, 3]
        gate.set()
        assert running.load()["weights"].sum() == 1 << 18


SLOW_SAVE = """
    import os, signal, sys, time, recordable
    from stores.local import LocalStore
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for background jobs.
    real = LocalStore.publish
    def publish(*arguments):
        time.sleep(0.3)
        if sys.argv[2] == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
        if sys.argv[2] == "fail":
            raise OSError("the disk is gone")
        real(*arguments)
    LocalStore.publish = publish
    run = recordable.Run(sys.argv[1], background=True)
    run.save(1, {"step": 1})
    if sys.argv[2] == "interrupt":
        run.wait()
"""


@pytest.mark.parametrize("ending", ["exit", "interrupt", "fail"])
@pytest.mark.slow
def test_the_interpreter_waits_for_the_save_and_reports_its_failure(tmp_path, ending):
    result = run("-c", "if 1:" + SLOW_SAVE, tmp_path, ending, check=False)
    assert Run(tmp_path).steps() == ([] if ending == "fail" else [1])
    assert (result.returncode == 0) == (ending == "exit")
    assert {"exit": "", "interrupt": "KeyboardInterrupt", "fail": "the disk is gone"}[ending] in result.stderr


def test_exit_waits_for_a_cloud_save_through_a_host_name(gcs_place):
    options = json.dumps(gcs_place.options).replace("127.0.0.1", "localhost")
    code = """
        import json, sys, recordable
        recordable.Run(sys.argv[1], background=True, storage_options=json.loads(sys.argv[2])).save(1, [1])
    """
    run_code(code, gcs_place.url, options)
    assert recordable.load(gcs_place.url, storage_options=gcs_place.options) == [1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("store", ["local", "gcs"])
@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_no_bit_of_the_result(request, tmp_path, store):
    place, steps = request.getfixturevalue(f"{store}_place"), 120
    kills = run("-m", "tests.runs.soak", place.url, json.dumps(place.options), steps).stdout
    job.train(tmp_path / "unbroken", steps, total=steps, keep_last=1)
    assert int(kills) == 20
    assert job.weights(place.url, storage_options=place.options) == job.weights(tmp_path / "unbroken")
    recordable.verify(place.url, storage_options=place.options)
    assert len(place.location.list()) <= 3
