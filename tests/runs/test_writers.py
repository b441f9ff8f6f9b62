"""One job writes to a run. Its threads and its `Run`s may take turns."""

import copy
import functools
import itertools
import pickle
import threading
from contextlib import suppress

import pytest
import torch

import recordable
from recordable import MismatchError, Run, StorageError
from recordable.runs import follower
from recordable.runs.write_queue import WriteQueue
from stores import locate
from tests.checkpoint.injection import watched
from tests.cli.commands import cli, contents
from tests.processes import run_code
from tests.runs.parts import Link, as_process, files_of, fill, recorded, resumed, spoil_tensors, state, until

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


def test_a_successor_that_goes_far_back_is_noticed_too(tmp_path):
    fill(old := resumed(tmp_path, keep_last=8), range(1, 11))
    with as_process("new"):
        (new := Run(tmp_path)).resume(state(), step=4)
        fill(new, [5], mark=100)
    with pytest.raises(MismatchError, match="Another job has saved step 5"):
        fill(old, [11])
    assert recordable.load(tmp_path)["n"] == 105


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
@pytest.mark.parametrize("background", [False, True])
def test_a_run_can_be_copied_and_pickled(tmp_path, duplicate, background):
    with resumed(tmp_path / "run", mirror=tmp_path / "far", background=background) as run:
        fill(run, [1])
    with duplicate(run) as twin:
        fill(twin, [2])
    assert Run(tmp_path / "far").steps() == [1, 2]


@pytest.mark.parametrize("stalled", ["publish", "delete_tree"])
@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_commit_that_meets_the_clearing_of_leftovers_never_costs_the_last_step(
    tmp_path, memory_place, monkeypatch, stalled, is_mirror
):
    """The predecessor is about to publish as its successor clears its files. Either of them is held up there."""
    bucket, arrived, go = memory_place.location, {}, {}

    def holding(operation):
        arrived[operation], go[operation] = threading.Event(), threading.Event()

        def around(name, call, arguments):
            if name == operation and "step-000002" in arguments[0]:
                arrived[operation].set()
                assert go[operation].wait(60)
            return call(*arguments)

        return watched(bucket, around)

    def job(name, location):
        run = Run(tmp_path / name, mirror=location, keep_last=1) if is_mirror else Run(location, keep_last=1)
        with suppress(MismatchError, StorageError), run:
            fill(run, [run.resume(state()) + 1])

    fill(Run(bucket), [1])
    monkeypatch.setattr(follower, "PATIENCE", 0)
    monkeypatch.setattr(
        WriteQueue, "of", functools.cache(lambda folder: WriteQueue())
    )  # As in two processes.
    old, new = (
        threading.Thread(target=job, args=(name, holding(name))) for name in ("publish", "delete_tree")
    )
    with recorded():
        for thread, name in ((old, "publish"), (new, "delete_tree")):
            thread.start()
            assert arrived[name].wait(60)
        if stalled == "publish":
            victim = max(files_of(bucket / "step-000002"))
            go["delete_tree"].set()
            until(lambda: victim not in files_of(bucket / "step-000002"))
        go["publish"].set()
        old.join()
        go["delete_tree"].set()
        new.join()
    recordable.verify(bucket)
    assert Run(bucket).load()["n"] in (1, 2)


def test_a_resume_whose_step_is_pruned_under_it_looks_again(tmp_path):
    fill(job := Run(tmp_path, keep_last=1), [1])

    def save_first(name, call, arguments):
        if name == "read" and "step-000001/builtins" in arguments[0] and job.steps() == [1]:
            fill(job, [2])
        return call(*arguments)

    (tmp_path / "alias").symlink_to(tmp_path)
    assert Run(watched(locate(tmp_path / "alias"), save_first)).resume(state()) == 2


@pytest.mark.slow
def test_a_job_may_fork_a_child_for_each_save(tmp_path):
    code = """
        import multiprocessing, sys, recordable
        run = recordable.Run(sys.argv[1])
        run.resume({})
        for step in (1, 2, 3):
            (child := multiprocessing.get_context("fork").Process(target=run.save, args=(step, {}))).start()
            child.join()
        try:
            run.save(4, {})
        except recordable.MismatchError:
            print(run.steps())
    """
    assert run_code(code, tmp_path) == "[1, 2, 3]\n"
