import os
import random
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import recordable
import recordable.distributed.group
from recordable import Run
from stores.local import LocalStore
from tests.distributed import job
from tests.distributed.launch import DIED, on_ranks


def train(where, until, background=False):
    state = job.build("fsdp", seed=0)
    torch.manual_seed(dist.get_rank())
    state["loader"] = loader = recordable.ResumableLoader(range(24), batch_size=2, shuffle=True)
    state["own"] = own = random.Random(dist.get_rank())
    samples = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Run(where, distributed=True, background=background, keep_last=2) as run:
            step = run.resume(state)
            while step < until:
                for batch in loader:
                    job.train(state, (batch + own.randrange(7)) % 7)
                    samples += batch.tolist()
                    run.save(step := step + 1, state)
                    if step == until:
                        break
    return job.contents(state), samples, [str(each.message) for each in caught]


@pytest.mark.parametrize("background", [False, True])
def test_resuming_at_the_same_world_size_is_bit_exact(tmp_path, background):
    whole = on_ranks(2, train, tmp_path / "whole", 8, background)
    on_ranks(2, train, tmp_path / "halves", 3, background)
    resumed = on_ranks(2, train, tmp_path / "halves", 8, background)
    assert [(contents, samples[6:], []) for contents, samples, _ in whole] == resumed
    assert Run(tmp_path / "halves").steps() == [7, 8]


@pytest.mark.parametrize(("before", "steps_before", "after", "steps_after"), [(2, 3, 3, 2), (3, 2, 2, 3)])
def test_at_another_size_the_epoch_goes_on_with_every_sample_once_and_a_warning(
    tmp_path, before, steps_before, after, steps_after
):
    first = on_ranks(before, train, tmp_path, steps_before)
    second = on_ranks(after, train, tmp_path, steps_before + steps_after)
    assert sorted(sample for _, samples, _ in first + second for sample in samples) == list(range(24))
    assert all(any("random streams" in message for message in messages) for *_, messages in second)


def draws_after_resuming(where):
    torch.manual_seed(dist.get_rank())
    with warnings.catch_warnings(action="ignore"), Run(where, distributed=True) as run:
        run.save(run.resume({}) + 1, {})
    return torch.rand(1).item()


def test_a_new_rank_does_not_repeat_another_ones_random_numbers(tmp_path):
    before = on_ranks(2, draws_after_resuming, tmp_path)
    after = on_ranks(3, draws_after_resuming, tmp_path)
    assert after[:2] == before
    assert after[2] not in before


def save_twice_with_a_fault(where, fault, victim, background):
    def write(*arguments):
        real(*arguments)
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hangs":
            time.sleep(8)
            os._exit(1)
        raise OSError(28, "No space left on device")

    state, real = job.build("fsdp", seed=0), LocalStore.write
    run = Run(where, distributed=True, background=background, keep_last=1)
    run.save(1, state)
    run.wait()
    if fault == "hangs":  # Only now, so that a slow machine cannot make the first save time out.
        os.environ["RECORDABLE_TIMEOUT"] = "2"
        recordable.distributed.group.world().close()
    if dist.get_rank() == victim:
        LocalStore.write = write
    with pytest.raises(recordable.StorageError) as caught:
        run.save(2, state)
        run.wait()
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "victim", "background"),
    [
        ("raises", 1, False),
        ("raises", 0, True),
        ("dies", 1, False),
        ("dies", 0, False),
        ("dies", 2, True),
        ("hangs", 1, False),
    ],
)
def test_when_a_rank_fails_the_others_raise_and_the_previous_step_opens(tmp_path, fault, victim, background):
    messages = on_ranks(3, save_twice_with_a_fault, tmp_path, fault, victim, background)
    if fault == "raises":
        assert all("No space left" in message for message in messages)
    else:
        assert messages.pop(victim) == DIED
        assert all("Another rank has died" in message for message in messages)
    assert Run(tmp_path).steps() == [1]
    assert type(recordable.load(tmp_path)["model"]) is job.Net


def test_all_ranks_fall_back_when_only_one_sees_damage(tmp_path):
    on_ranks(2, train, tmp_path, 1)
    (first, *_), _ = on_ranks(2, train, tmp_path, 1)
    on_ranks(2, train, tmp_path, 2)
    (file,) = tmp_path.glob("step-000002/*/optimizer/*/rank-000001-*")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    for contents, _, messages in on_ranks(2, train, tmp_path, 1):
        assert contents == first
        assert any("Resumed from step 1" in message for message in messages)


def preempt_one_rank(where):
    with Run(where, distributed=True) as run:
        run.watch_signals()
        before = run.preempted
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return before, run.preempted


def test_the_ranks_agree_on_preemption(tmp_path):
    assert on_ranks(2, preempt_one_rank, tmp_path) == [(False, True)] * 2


def train_during_a_background_save(where):
    state, gate, write, gather = (
        job.build("fsdp", seed=0),
        threading.Event(),
        LocalStore.write,
        dist.gather_object,
    )
    groups = {True: set(), False: set()}

    def noting_the_group(*arguments, group, **keywords):
        groups[threading.current_thread() is threading.main_thread()].add(group)
        gather(*arguments, group=group, **keywords)

    dist.gather_object = noting_the_group
    LocalStore.write = lambda *arguments: gate.wait(60) and write(*arguments)
    job.train(state)
    expected = job.contents(state)
    with Run(where, distributed=True, background=True) as run:
        run.save(1, state)
        job.train(state)
        gate.set()
        job.train(state)
    assert groups[False]
    assert groups[False].isdisjoint({*groups[True], dist.group.WORLD, None})
    return expected


def test_a_background_save_has_a_group_of_its_own_while_training_goes_on(tmp_path):
    expected, _ = on_ranks(2, train_during_a_background_save, tmp_path)
    assert job.contents(recordable.load(tmp_path)) == expected


def due_on_one_rank(where):
    return Run(where, distributed=True, interval=1e9).due, Run(
        where, distributed=True, interval=dist.get_rank() * 1e9
    ).due


def test_the_ranks_agree_on_when_a_save_is_due(tmp_path):
    assert on_ranks(2, due_on_one_rank, tmp_path) == [(False, True)] * 2


def train_mirrored(disk, mirror, steps, background):
    state = job.build("fsdp", seed=0)
    with Run(disk, mirror=mirror, distributed=True, background=background, keep_last=1) as run:
        start = run.resume(state)
        for step in range(start, start + steps):
            job.train(state)
            run.save(step + 1, state)
        return start, run.steps(), job.contents(state)


@pytest.mark.parametrize("background", [False, True])
def test_ranks_on_new_machines_go_on_from_the_mirror(tmp_path, background):
    (*_, expected), _ = on_ranks(2, train_mirrored, tmp_path / "whole", None, 4, background)
    on_ranks(2, train_mirrored, tmp_path / "first", tmp_path / "far", 2, background)
    assert (
        on_ranks(2, train_mirrored, tmp_path / "second", tmp_path / "far", 2, background)
        == [(2, [4], expected)] * 2
    )
    assert job.contents(Run(tmp_path / "far").load(4)) == expected


def diverge_on_the_last_rank(where):
    state = job.build("fsdp", seed=0)
    with warnings.catch_warnings(record=True) as caught, Run(where, distributed=True, keep_last=1) as run:
        for step in (1, 2, 3):
            run.save(step, state)
            if dist.get_rank() == 1:
                next(state["model"].parameters()).to_local().detach().fill_(torch.nan)
    return sum("has a NaN" in str(each.message) for each in caught)


def test_a_nan_in_one_ranks_shard_keeps_the_healthy_step(tmp_path):
    assert on_ranks(2, diverge_on_the_last_rank, tmp_path) == [1, 0]
    assert Run(tmp_path).steps() == [1, 3]


class SavesMeanwhile(recordable.Recordable):
    """It stands for a signal handler."""

    def __init__(self, run):
        self.run = run

    def save(self, folder):
        self.run.save(1, {})

    @classmethod
    def load(cls, folder):
        raise NotImplementedError


def save_inside_a_save(where):
    run = Run(where, distributed=True)
    with pytest.raises(recordable.UnsupportedError, match="watch_signals"):
        run.save(1, [SavesMeanwhile(run)])
    run.save(2, {})
    return run.steps()


def test_a_save_in_the_middle_of_the_ranks_preparing_another_is_refused(tmp_path):
    assert on_ranks(2, save_inside_a_save, tmp_path) == [[2]] * 2


def best_on_a_new_machine(disk, mirror):
    with Run(disk, mirror=mirror, distributed=True, keep_best=1, metric="loss", mode="min") as run:
        start = run.resume({"n": 0})
        for step in (start + 1, start + 2):
            run.save(step, {"n": step}, metrics={"loss": step})
        return run.steps(), run.load("best")


def test_every_rank_finds_a_best_step_that_only_the_mirror_has(tmp_path):
    on_ranks(2, best_on_a_new_machine, tmp_path / "first", tmp_path / "far")
    assert (
        on_ranks(2, best_on_a_new_machine, tmp_path / "second", tmp_path / "far") == [([1, 4], {"n": 1})] * 2
    )


def close_right_after_talking(times):
    answers = []
    for _ in range(times):
        group = recordable.distributed.group.ProcessGroup()
        answers.append(group.on_rank0(dist.get_rank))
        group.close()
    return answers


def test_closing_a_group_does_not_deadlock_with_its_threads():
    assert on_ranks(3, close_right_after_talking, 40) == [[0] * 40] * 3


def close_after_the_job_has_destroyed_its_groups(where, times):
    """As happens at exit, in a script that ends with a save and `destroy_process_group`."""
    rank, size, answers = dist.get_rank(), dist.get_world_size(), []
    for number in range(times):
        group = recordable.distributed.group.ProcessGroup()
        answers.append(group.on_rank0(dist.get_rank))
        dist.destroy_process_group()
        group.close()
        dist.init_process_group("gloo", f"file://{where}/{number}", rank=rank, world_size=size)
    return answers


def test_closing_a_group_that_the_job_has_destroyed_does_not_deadlock(tmp_path):
    assert on_ranks(3, close_after_the_job_has_destroyed_its_groups, tmp_path, 40) == [[0] * 40] * 3
