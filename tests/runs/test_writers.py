"""One job writes to a run. Its threads and its `Run`s may take turns."""

import itertools
import threading

import pytest
import torch

import recordable
from recordable import MismatchError, Run
from stores import locate
from tests.cli.commands import cli, contents
from tests.processes import run_code
from tests.runs.parts import Link, as_process, fill, resumed, spoil_tensors, state

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.slow
def test_a_requeued_jobs_living_predecessor_is_told_and_deletes_nothing(tmp_path):
    fill(old := resumed(tmp_path, keep_last=2), [10])
    code = """
        import sys
        from tests.runs.parts import fill, resumed
        fill(resumed(sys.argv[1], keep_last=2), [20, 30, 40, 50])
    """
    run_code(code, tmp_path)
    before = contents(locate(tmp_path))
    for step in (20, 50, 60):
        with pytest.raises(MismatchError, match="Another job has saved step 50"):
            fill(old, [step])
    assert contents(locate(tmp_path)) == before
    assert old.resume(state()) == 50
    fill(old, [60])
    assert old.steps() == [50, 60]


@pytest.mark.parametrize("theirs", [10, 15, 20, 25])
@pytest.mark.parametrize("background", [False, True])
def test_any_step_of_another_job_is_noticed(place, theirs, background):
    fill(old := resumed(place.location, keep_last=1, background=background), [10])
    old.wait()
    with as_process("new"):
        fill(resumed(place.location), [theirs], mark=100)
    with pytest.raises(MismatchError, match="Another job"):
        fill(old, [20])
    assert Run(place.location).load()["n"] == theirs + 100


@pytest.mark.parametrize("theirs", [15, 20, 25])
def test_a_save_that_another_job_overtakes_is_not_committed(tmp_path, theirs):
    link = Link(locate(tmp_path / "run"))
    fill(old := resumed(link.location, keep_last=1, background=True), [10])
    old.wait()
    link.is_open.clear()
    fill(old, [20])
    assert link.is_waited_at.wait(60)
    (tmp_path / "alias").symlink_to(tmp_path / "run")  # By its own name, it would wait for that save.
    with as_process("new"):
        fill(resumed(tmp_path / "alias"), [theirs], mark=100)
    link.is_open.set()
    with pytest.raises(MismatchError, match="Another job"):
        old.wait()
    run = Run(tmp_path / "run")
    assert (run.steps(), run.load()["n"]) == ([10, theirs], theirs + 100)


@pytest.mark.parametrize("background", [False, True])
def test_the_runs_of_one_process_take_turns(tmp_path, background):
    runs = [resumed(tmp_path, background=background) for _ in range(2)]
    for step in range(1, 7):
        fill(runs[step % 2], [step])
    fill(Run(tmp_path, background=background), [7])
    with pytest.raises(MismatchError, match="has saved step 7"):
        fill(runs[0], [6])
    assert [runs[0].load(step)["n"] for step in runs[1].steps()] == list(range(1, 8))


def test_pruning_and_mending_from_outside_are_no_second_writer(tmp_path):
    with as_process("first"):
        fill(resumed(tmp_path / "run"), [1, 2, 3])
    run = resumed(tmp_path / "run")
    cli("copy", tmp_path / "run", tmp_path / "copy")
    cli("prune", tmp_path / "run", "--keep-last", 2)
    spoil_tensors(run.path(3))
    cli("copy", tmp_path / "copy", tmp_path / "run", "--recheck")
    fill(run, [4])
    assert run.steps() == [1, 2, 3, 4]


@pytest.mark.parametrize("background", [False, True])
def test_threads_that_share_a_run_lose_and_mix_no_step(tmp_path, background):
    run, numbers, returned, errors = Run(tmp_path, background=background), itertools.count(1), [], []

    def save():
        for number in itertools.islice(numbers, 15):
            try:
                run.save(number, {"weight": torch.full((300_000,), float(number))})
                returned.append(number)
            except MismatchError as error:  # Another thread was quicker with a higher number.
                assert "cannot save" in str(error)

    def read():
        while any(each.is_alive() for each in threads[:2]):
            if run.steps():
                assert len(run.load()["weight"].unique()) == 1

    def guarded(work):
        try:
            work()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(work,)) for work in (save, save, read)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (errors, run.steps()) == ([], sorted(returned))
    assert all((run.load(step)["weight"] == step).all() for step in returned)
    recordable.verify(tmp_path)
