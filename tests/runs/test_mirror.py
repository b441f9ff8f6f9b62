"""A run with a second copy goes on whichever of the two is left."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from recordable import CorruptError, MismatchError, Run, StorageError
from recordable.format import layout
from recordable.runs import follower
from recordable.runs.copier import Copier
from recordable.runs.follower import Follower
from recordable.runs.ledger import Ledger
from stores import locate
from tests.checkpoint.injection import watched
from tests.cli.commands import cli, contents, put
from tests.format.cases import run as released
from tests.processes import run as run_python
from tests.runs import job as training
from tests.runs.parts import (
    NAN,
    Link,
    as_process,
    delete_manifest,
    fill,
    recorded,
    released_run,
    resumed,
    spoil_manifest,
    spoil_tensors,
    state,
    until,
)
from tests.servers import Fault, proxy

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This was saved with")

BEST = {"keep_last": 1, "keep_best": 1, "metric": "loss", "mode": "min"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(follower, "PATIENCE", 0.05)
    monkeypatch.setattr(follower, "FIRST_PAUSE", 0.01)


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


@pytest.fixture
def link(far):
    yield (link := Link(locate(far)))
    link.is_open.set()


def job(disk, mirror, steps, losses=None, mark=0, **keywords):
    """Each step gets to the mirror before the next is saved."""
    with resumed(disk, mirror=mirror, **keywords) as run:
        for step in steps:
            fill(run, [step], losses, mark)
            run.close()
    return run


def folders(where):
    return layout.step_numbers(locate(where).list())


@pytest.mark.parametrize("background", [False, True])
def test_a_new_machine_goes_on_from_the_mirror_which_is_an_ordinary_run(disk, place, background):
    keywords = {"mirror": place.url, "storage_options": place.options, "background": background, **BEST}
    with Run(disk, **keywords) as run:
        assert run.resume(state()) == 0
        fill(run, [1, 2, 3, 4], {1: 3, 2: 1, 3: 2, 4: 2})
        assert run.steps() == [2, 4]
    assert folders(disk) == folders(place.location) == [2, 4]
    assert cli("ls", place, "--json").json == cli("ls", disk, "--json").json
    cli("verify", place)

    shutil.rmtree(disk)
    with Run(disk, **keywords) as run:
        assert (run.steps(), run.load("best")["n"], run.path("latest")) == (
            [2, 4],
            2,
            f"{place.url}/step-000004",
        )
        assert (run.resume(live := state()), live["n"]) == (4, 4)
        fill(run, [5], {5: 2})
        assert (run.steps(), run.load("best")["n"]) == ([2, 5], 2)
    assert (folders(disk), folders(place.location)) == ([5], [2, 5])
    assert cli("prune", place, "--keep-last", 1, "--json").json["kept"] == [5]


def test_training_goes_on_while_a_copy_hangs_and_the_mirror_then_skips_to_what_matters(disk, far, link):
    link.is_open.clear()
    with recorded(), resumed(disk, mirror=link.location, keep_every=4, **BEST) as run:
        fill(run, [1])
        assert link.is_waited_at.wait(60)
        fill(run, range(2, 8), {2: 5, 3: 1, 4: 5, 5: 5, 6: 5})
        for step in (9, 10):
            run.save(step, state(NAN))
        run.wait()
        assert (folders(disk), run.steps(), run.load("best")["n"]) == (
            [1, 3, 4, 6, 7, 10],
            [3, 4, 6, 7, 10],
            3,
        )
        link.is_open.set()
    assert folders(disk) == folders(far) == [3, 4, 6, 7, 10]
    assert sum(name == "publish" for name, *_ in link.log) == 6


@pytest.mark.parametrize("keep_every", [None, 5])
def test_no_step_reaches_the_mirror_before_an_earlier_best_one(disk, link, keep_every, monkeypatch):
    """And once the job is closing, the milestones come last."""
    finish = Follower.finish
    link.is_open.clear()
    with resumed(disk, mirror=link.location, **BEST | {"keep_best": 2, "keep_every": keep_every}) as run:
        fill(run, [1], {1: 9})
        assert link.is_waited_at.wait(60)
        fill(run, range(2, 7), {2: 2, 3: 1, 4: 9, 5: 9, 6: 9})
        run.wait()
        monkeypatch.setattr(Follower, "finish", lambda self: link.is_open.set() or finish(self))
    published = [path for name, path, *_ in link.log if name == "publish"]
    steps = [int(re.search(r"step-(\d+)", path)[1]) for path in published]
    assert steps == ([1, 2, 3, 6, 5] if keep_every else [1, 2, 3, 6])


def test_a_metric_that_always_improves_does_not_starve_the_milestones(disk, far, monkeypatch):
    """The mirror copies one step while the job saves two."""
    may_copy, is_waiting, transfer = threading.Semaphore(0), threading.Semaphore(0), Copier._transfer

    def slow(*arguments):
        is_waiting.release()
        assert may_copy.acquire(timeout=60)
        transfer(*arguments)

    monkeypatch.setattr(Copier, "_transfer", slow)
    with resumed(disk, mirror=far, **BEST | {"keep_best": 2, "keep_every": 5}) as run:
        for step in range(1, 21, 2):
            fill(run, [step, step + 1], {step: -step, step + 1: -step - 1})
            assert is_waiting.acquire(timeout=60)
            may_copy.release()
        copied = folders(far)
        may_copy.release(100)
    assert {5, 10} <= {*copied}


def test_an_outage_is_one_warning_fills_no_disk_and_is_made_up_for(disk, far, link):
    with recorded() as messages, resumed(disk, mirror=link.location, keep_last=2) as run:
        link.is_down = True
        fill(run, range(1, 9))
        until(lambda: messages)
        assert (folders(disk), run.steps(), run.load()["n"]) == ([7, 8], [7, 8], 8)
        link.is_down = False
        until(lambda: Run(far).steps() == [8])
    assert len(messages) == 1 and "will be tried again" in messages[0] and "link is down" in messages[0]


def test_a_copy_whose_last_answer_is_lost_is_still_followed_by_pruning(disk, far):
    def lose_the_answer(name, call, arguments):
        answer = call(*arguments)
        if name == "publish":
            raise ConnectionResetError
        return answer

    job(disk, far, [1], keep_last=1)
    with recorded(), resumed(disk, mirror=watched(locate(far), lose_the_answer), keep_last=1) as run:
        fill(run, [2])
        until(lambda: folders(far) == [2])


def test_an_interrupted_prune_of_the_new_disks_best_step_is_not_taken_for_a_loss(disk, memory_place):
    def refuse_to_delete_files(name, call, arguments):
        if name == "delete_tree":
            raise ConnectionResetError
        return call(*arguments)

    far, losses = memory_place.location, {1: 1, 2: 2, 3: 3, 4: 4}
    job(disk, far, [1], losses, **BEST)
    shutil.rmtree(disk)
    job(disk, far, [2], losses, **BEST)  # The best on this disk, but not in the mirror.
    with pytest.warns(UserWarning, match="Could not prune"):
        job(disk, watched(far, refuse_to_delete_files), [3], losses, **BEST)
    assert Run(far).load("best")["n"] == 1
    job(disk, far, [4], losses, **BEST)
    assert folders(far) == [1, 4]


def test_a_step_that_is_pruned_before_its_copy_begins_is_no_outage(disk, far, monkeypatch):
    is_pruned, has_advanced = threading.Event(), threading.Event()
    prune, advance = Ledger.prune, Copier.advance

    def prune_and_pause(ledger):
        prune(ledger)
        if folders(disk) == [2]:
            is_pruned.set()
            assert has_advanced.wait(60)

    def advance_late(copier):
        assert is_pruned.wait(60)
        try:
            return advance(copier)
        finally:
            has_advanced.set()

    monkeypatch.setattr(Ledger, "prune", prune_and_pause)
    monkeypatch.setattr(Copier, "advance", advance_late)
    with recorded() as messages, resumed(disk, mirror=far, keep_last=1) as run:
        fill(run, [1, 2])
    assert (messages, folders(far)) == ([], [2])


def test_close_raises_until_the_latest_step_is_there(disk, far, link):
    run = resumed(disk, mirror=link.location)
    link.is_down = True
    with recorded():
        fill(run, [1])
        with pytest.raises(StorageError, match=r"is behind.*link is down"):
            run.close()
    link.is_down = False
    run.close()
    assert Run(far).steps() == [1]


def test_resume_needs_the_mirror_but_load_makes_do_with_a_warning(disk, tmp_path, link):
    job(disk, link.location, [1])
    link.is_down = True
    with pytest.raises(StorageError, match="link is down"):
        resumed(disk, mirror=link.location)
    with pytest.warns(UserWarning, match="Only the steps in"):
        assert Run(disk, mirror=link.location).load()["n"] == 1
    with pytest.raises(StorageError, match="link is down"):
        Run(tmp_path / "empty", mirror=link.location).load()


def test_a_job_with_nothing_left_to_train_still_sends_its_last_step(disk, far):
    job(disk, far, [1])
    fill(resumed(disk), [2])
    job(disk, far, [])
    assert folders(far) == [1, 2]


def test_a_program_that_only_resumes_deletes_nothing_in_the_mirror(disk, far):
    job(disk, far, [1, 2])
    fill(resumed(disk), [3])
    put(upload := locate(far / "step-000004/save-000004-abcd/part"), b"x")
    job(disk, far, [], keep_last=1)
    assert Run(far).steps() == [1, 2, 3] and upload.local_path.exists()


def test_a_best_step_that_the_mirror_loses_is_sent_again(disk, far):
    run = job(disk, far, [1, 2], {1: 1, 2: 2}, **BEST)
    shutil.rmtree(far / "step-000001")
    fill(run, [3], {3: 3})
    run.close()
    assert folders(far) == [1, 3]


def test_any_number_of_killed_copies_are_not_taken_for_lost_steps(disk, memory_place):
    def die_before_the_commit(name, call, arguments):
        if name in ("publish", "delete", "delete_tree"):
            raise ConnectionResetError
        return call(*arguments)

    for step in (1, 2, 3):
        with recorded(), pytest.raises(StorageError):
            job(disk, watched(memory_place.location, die_before_the_commit), [step])
    assert len(folders(memory_place.location)) > 1 and Run(memory_place.location).resume(state()) == 0
    job(disk, memory_place.location, [4], keep_last=1)
    assert folders(memory_place.location) == [4]


def test_unchanged_files_are_sent_once_and_a_recovery_reads_one_step(disk, gcs_place):
    link, live = Link(gcs_place.location), {"frozen": torch.randn(1 << 19), "head": torch.zeros(1 << 12)}

    def moved(operation):
        sizes = [
            each[2] if operation == "write" else sum(map(len, each[3]))
            for each in link.log
            if each[0] == operation
        ]
        return sum(sizes) / live["frozen"].nbytes

    with Run(disk, mirror=link.location) as run:
        for step in range(1, 6):
            live["head"] += 1
            run.save(step, live)
            run.close()
    assert moved("write") < 1.2 and moved("read") < 2.2
    shutil.rmtree(disk)
    link.log.clear()
    with Run(disk, mirror=link.location) as run:
        assert run.resume(live) == 5
    assert {each[1].split("/")[3] for each in link.log if each[0] == "read"} == {"step-000005"}
    assert moved("read") < 1.1 and not disk.exists()


@pytest.mark.parametrize("harm", [spoil_tensors, spoil_manifest, lambda step: delete_manifest(locate(step))])
def test_damage_in_one_place_is_covered_by_the_other(disk, far, harm):
    job(disk, far, [1, 2, 3], {1: 2, 2: 1, 3: 2}, metric="loss", mode="min")
    for step in (disk / "step-000002", disk / "step-000003", far / "step-000001"):
        harm(step)
    with recorded(), Run(disk, mirror=far) as run:
        assert [run.load(which)["n"] for which in (1, "best", "latest")] == [1, 2, 3]
        assert run.resume(state()) == 3
    harm(far / "step-000003")
    with recorded() as messages, Run(disk, mirror=far) as run:
        with pytest.raises(CorruptError):
            run.load()
        assert run.resume(state()) == 2
        fill(run, [4])
    assert any("damage in step 3" in each for each in messages)
    assert Run(far).load()["n"] == 4


def test_a_damaged_step_is_never_copied_and_close_says_so(disk, far, link):
    run = resumed(disk, mirror=link.location)
    link.is_down = True
    with recorded() as messages:
        fill(run, [1])
        spoil_tensors(run.path(1))
        link.is_down = False
        with pytest.raises(StorageError, match="Step 1 is damaged"):
            run.close()
    assert any("not copied" in each for each in messages) and not folders(far)
    fill(run, [2])
    run.close()
    assert folders(far) == [2]


def test_going_back_holds_in_both_places(disk, far):
    job(disk, far, [10, 20, 30], {10: 5, 20: 1, 30: 2}, metric="loss", mode="min")
    shutil.rmtree(disk / "step-000010")
    with Run(disk, mirror=far, metric="loss", mode="min") as run:
        assert run.resume(state(), step=10) == 10
        fill(run, [15], {15: 6})
        assert (run.steps(), run.load("best")["n"]) == ([10, 15], 10)
    assert (Run(far).steps(), Run(disk).steps()) == ([10, 15], [15])


def test_a_disk_that_is_merely_behind_is_no_fork(disk, far, tmp_path):
    job(disk, far, [1, 2], keep_last=1)
    job(tmp_path / "second", far, [3, 4], keep_last=1)
    assert job(disk, far, [5], keep_last=1).steps() == folders(disk) == folders(far) == [5]


@pytest.mark.parametrize("theirs", [[3], [3, 4, 5, 6, 7], [13]])
@pytest.mark.parametrize("keep_last", [None, 1])
def test_where_the_histories_forked_the_mirror_wins(disk, far, tmp_path, theirs, keep_last):
    rules = {"keep_last": keep_last, "metric": "loss", "mode": "min"}
    job(disk, far, [1, 2], **rules)
    fill(
        resumed(disk, **rules), [3, 4, 5], {3: 0, 4: 0, 5: 0}
    )  # The machine stopped before it could send these.
    job(tmp_path / "second", far, theirs, dict.fromkeys(theirs, 1), mark=100, **rules)
    with Run(disk, mirror=far, **rules) as run:
        with pytest.warns(UserWarning, match="have forked"):
            assert (run.resume(live := state()), live["n"]) == (theirs[-1], theirs[-1] + 100)
        assert run.load("best")["n"] > 100
        fill(run, [last := theirs[-1] + 1], {last: 2}, mark=100)
    with resumed(disk, mirror=far, **rules) as run:
        assert [run.load(step)["n"] for step in run.steps() if step > 2] == [
            step + 100 for step in [*theirs * (keep_last is None), last]
        ]
    assert [step for step in Run(disk).steps() if step > 2] == [last]


def test_a_user_may_prefer_the_local_side_of_a_fork(disk, far, tmp_path):
    job(disk, far, [1])
    fill(resumed(disk), [2])
    job(tmp_path / "second", far, [5, 6])
    with Run(disk, mirror=far) as run:
        with pytest.warns(UserWarning, match="have forked"):
            assert run.resume(state(), step=2) == 2
        fill(run, [3])
    assert Run(far).steps() == [1, 3]


def test_a_predecessor_on_another_machine_is_told_and_leaves_the_mirror_alone(disk, far, tmp_path):
    old = job(disk, far, [1], keep_last=1)
    with as_process("new"):
        job(tmp_path / "second", far, [2, 3], keep_last=2)
    before = contents(locate(far))
    fill(old, [2])
    with pytest.raises(MismatchError, match="Another job has saved step 3"):
        old.close()
    with pytest.raises(MismatchError, match="Another job"):
        fill(old, [3])
    assert contents(locate(far)) == before


def test_a_copy_that_another_job_overtakes_is_not_committed(disk, far, link, tmp_path):
    old = job(disk, link.location, [1], keep_last=1)
    link.is_open.clear()
    fill(old, [9])
    assert link.is_waited_at.wait(60)
    job(tmp_path / "second", far, [2])
    link.is_open.set()
    with recorded(), pytest.raises(MismatchError, match="Another job"):
        old.close()
    assert folders(far) == [1, 2]


@pytest.mark.parametrize("resumes", [False, True])
def test_the_mirror_of_another_run_is_refused(disk, far, resumes):
    fill(Run(far), [1])
    fill(Run(disk), [1, 2])
    before = contents(locate(far))
    with pytest.raises(MismatchError, match="another run"), Run(disk, mirror=far) as run:
        run.resume(state()) if resumes else fill(run, [3])
    assert contents(locate(far)) == before


def test_a_run_is_not_its_own_mirror(disk):
    with pytest.raises(ValueError, match="second location"):
        Run(disk, mirror=f"{disk}/")


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_released_run_gets_a_mirror_and_an_id(disk, far, is_copied):
    released_run(disk)
    if is_copied:
        cli("copy", disk, far)
    for step in (5, 6):
        with Run(disk, mirror=far, keep_last=1) as run:
            live = released.build(0)
            assert run.resume(live) == step - 1
            run.save(step, live)
    assert Run(far).steps() == [6]


def test_a_released_run_is_not_taken_for_the_mirror_of_another(disk, far):
    fill(Run(disk), [1])
    with pytest.raises(MismatchError, match="another run"):
        resumed(disk, mirror=released_run(far))


def test_the_leftovers_of_killed_and_failed_copies_go_before_the_next_one(disk, memory_place):
    link = Link(memory_place.location)
    job(disk, link.location, [1])
    put(memory_place.location / "step-000002/save-000002-abcd/part", b"x")
    with recorded() as messages, resumed(disk, mirror=link.location) as run:
        link.is_open.clear()
        fill(run, [3])
        assert link.is_waited_at.wait(60)
        assert 2 not in folders(memory_place.location)
        link.is_down = True
        link.is_open.set()
        until(lambda: messages)
        fill(run, [4])
        link.is_down = False
    assert folders(memory_place.location) == [1, 4]


def test_a_disk_that_is_emptied_under_the_job_costs_no_history(disk, far):
    run = job(disk, far, [1, 2])
    shutil.rmtree(disk)
    fill(run, [3])
    run.close()
    assert resumed(disk, mirror=far).steps() == Run(far).steps() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_program_that_never_closes_its_run_waits_for_the_mirror_at_exit(disk, gcs_place, is_reachable):
    code = """if 1:
        import json, sys, recordable
        from recordable.runs import follower
        follower.PATIENCE = 0
        _, disk, url, options = sys.argv
        recordable.Run(disk, mirror=url, background=True, storage_options=json.loads(options)).save(1, [1])
    """
    url = gcs_place.url if is_reachable else "gs://no-such-bucket/exp"
    options = json.dumps(gcs_place.options).replace("127.0.0.1", "localhost")
    result = run_python("-c", code, disk, url, options, check=False)
    assert (result.returncode, "is behind" in result.stderr) == ((0, False) if is_reachable else (1, True))
    assert (os.listdir(disk), Run(gcs_place.location).steps()) == (["step-000001"], [1] * is_reachable)


@contextmanager
def outages(network):
    """Now and then the bucket answers only with errors, some of which the client itself retries."""
    chance, is_over = random.Random(0), threading.Event()

    def come_and_go():
        while not is_over.wait(chance.uniform(0.5, 2)):
            network.faults.append(fault := Fault("", chance.choice([403, 403, 503]), times=10**6))
            is_over.wait(chance.uniform(0.1, 0.5))
            refused.append(10**6 - fault.times)
            network.faults.clear()

    refused, thread = [], threading.Thread(target=come_and_go)
    thread.start()
    try:
        yield refused
    finally:
        is_over.set()
        thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_kills_lost_disks_and_outages_change_no_bit_of_the_result(tmp_path, disk, gcs_place):
    steps = 400
    with proxy(gcs_place.options["endpoint_url"]) as network, outages(network) as refused:
        options = json.dumps(gcs_place.through(network.endpoint).options)
        printed = run_python("-m", "tests.runs.soak_mirror", disk, gcs_place.url, options, steps).stdout
    lives = [life for life in map(json.loads, printed.splitlines()) if life["first"]]
    recoveries = [after["first"] for before, after in itertools.pairwise(lives) if before["loses_disk"]]
    print(
        f"{len(lives)} lives, {sum(map(bool, refused))} outages met, recoveries went on with steps {recoveries}"
    )
    assert (sum(life["code"] == -signal.SIGKILL for life in lives), len(recoveries)) == (20, 5)
    assert max(recoveries) > 1 and any(refused)

    training.train(tmp_path / "unbroken", steps, total=steps, **BEST)
    expected, mirror = Run(tmp_path / "unbroken"), Run(gcs_place.location)
    for which in ("latest", "best"):
        assert (
            cli("diff", expected.path(which), replace(gcs_place, url=mirror.path(which))).out
            == "No differences\n"
        )
    assert training.weights(disk) == training.weights(tmp_path / "unbroken")
    cli("verify", gcs_place)
    assert len(gcs_place.location.list()) < 10  # Three are kept, but an outage may have met the last pruning.
