"""No step is ever taken in place of another without a word, and nothing of a step in doubt is deleted."""

import os
import shutil

import pytest
import torch

import recordable
from recordable import CorruptError, MismatchError, Run, StorageError
from stores import locate
from tests.checkpoint.injection import without_locks
from tests.cli.commands import put
from tests.runs.parts import delete_manifest, files_of, fill, recorded, resumed, spoil_manifest, state

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BEST = {"keep_last": 1, "keep_best": 1, "metric": "loss", "mode": "min"}
LOSSES = {10: 5, 20: 0.1, 30: 9, 40: 9}
HARM = {"damaged": lambda step: spoil_manifest(step.path), "lost": delete_manifest}


@pytest.mark.parametrize("harm", HARM.values(), ids=HARM)
def test_a_best_step_without_a_sound_manifest_is_named_and_kept(tmp_path, harm):
    fill(Run(tmp_path, **BEST), [10, 20, 30], LOSSES)
    harm(step := locate(tmp_path / "step-000020"))
    before, run = files_of(step), Run(tmp_path, **BEST)
    for call in (lambda: run.load("best"), lambda: run.path("best"), lambda: run.resume(state(), "best")):
        with pytest.warns(UserWarning, match="step 30 .* for the best.* in step 20"):
            call()
    fill(run, [40], LOSSES)
    assert files_of(step) == before
    assert Run(tmp_path).resume(state()) == 40


def test_a_damaged_step_still_shows_that_the_run_went_back(tmp_path):
    fill(Run(tmp_path), [10, 20, 30])
    (run := Run(tmp_path)).resume(state(), step=10)
    fill(run, [15])
    spoil_manifest(run.path(15))
    run = Run(tmp_path)
    with pytest.warns(UserWarning, match="damage in step 15"):
        assert run.resume(state()) == 10
    fill(run, [11])
    assert Run(tmp_path).steps() == [10, 11]


def test_a_lost_step_below_the_latest_casts_doubt_until_the_run_goes_on(tmp_path):
    fill(Run(tmp_path), [10, 20, 30])
    (run := Run(tmp_path)).resume(state(), step=10)
    fill(run, [15])
    delete_manifest(locate(run.path(15)))
    run = Run(tmp_path)
    for call in (lambda: recordable.load(tmp_path), lambda: run.resume(state())):
        with pytest.warns(UserWarning, match="lost in step 15.*abandoned"):
            call()
    fill(run, [40])
    assert Run(tmp_path).resume(state()) == 40


def purge(folder):
    for file in filter(os.path.isfile, list(folder.rglob("*"))):
        file.unlink()


@pytest.mark.parametrize("keep_last", [1, 3])
@pytest.mark.parametrize("is_shared_mount", [False, True])
def test_a_purged_run_is_not_taken_for_a_new_one(tmp_path, keep_last, is_shared_mount):
    fill(
        Run(without_locks(locate(tmp_path)) if is_shared_mount else tmp_path, keep_last=keep_last),
        [10, 20, 30],
    )
    purge(tmp_path)
    with pytest.raises(CorruptError, match="step 30"):
        Run(tmp_path).resume(state())


def test_a_step_on_a_disk_that_is_not_mounted_is_named_and_stays_linked(tmp_path):
    fill(Run(folder := tmp_path / "run"), [10, 20, 30])
    shutil.move(folder / "step-000030", tmp_path / "elsewhere")
    (folder / "step-000030").symlink_to(tmp_path / "unmounted")
    with pytest.raises(CorruptError):
        recordable.load(folder)
    with pytest.warns(UserWarning, match="damage in step 30"):
        run = resumed(folder, keep_last=1)
    fill(run, [25, 26])
    assert (folder / "step-000030").is_symlink()
    assert recordable.load(folder)["n"] == 26


def test_a_run_on_a_disk_that_is_not_mounted_is_not_taken_for_a_new_one(tmp_path):
    (tmp_path / "run").symlink_to(tmp_path / "unmounted")
    for run in (
        Run(tmp_path / "run"),
        Run(tmp_path / "run/exp"),
        Run(tmp_path / "new", mirror=tmp_path / "run/exp"),
    ):
        with pytest.raises(StorageError, match="unmounted"):
            run.resume(state())


@pytest.fixture(params=["memory", "gcs", "s3"])
def bucket(request):
    return request.getfixturevalue(f"{request.param}_place").location


def test_several_steps_with_no_manifests_are_lost_but_one_alone_is_unfinished(bucket):
    fill(Run(bucket), [10, 20])
    for name in ("step-000010", "step-000020"):
        delete_manifest(bucket / name)
    before = files_of(bucket)
    with pytest.raises(CorruptError, match=r"(?s)step 20.*step 10"):
        Run(bucket).resume(state())
    with pytest.raises(MismatchError):
        fill(Run(bucket), [1])
    assert files_of(bucket) == before
    bucket.store.delete_tree((bucket / "step-000010").path)
    assert Run(bucket).resume(state()) == 0


def test_lost_steps_in_a_bucket_stay_when_later_jobs_pass_them(bucket):
    fill(Run(bucket), [10, 20, 30])
    for name in ("step-000020", "step-000030"):
        delete_manifest(bucket / name)
    before = files_of(bucket / "step-000020") | files_of(bucket / "step-000030")
    with pytest.warns(UserWarning, match="step 30.*step 20"):
        fill(resumed(bucket, keep_last=1), [11, 12])
    fill(resumed(bucket, keep_last=1), [13, 35])
    assert files_of(bucket / "step-000020") | files_of(bucket / "step-000030") == before


def test_first_saves_that_were_all_killed_make_a_new_run(bucket):
    for name in (
        "step-000007/save-000001-aaaa",
        "step-000007/save-000002-bbbb",
        "step-000009/save-000001-cccc",
    ):
        put(bucket / name / "part", b"x")
    fill(resumed(bucket), [8])
    assert [entry.name for entry in bucket.list()] == ["step-000008"]


def test_a_file_is_no_run(place):
    put(place.location, b"weights")
    run = Run(place.location)
    for call in (lambda: run.resume(state()), run.steps, run.load, lambda: fill(run, [1])):
        with pytest.raises(MismatchError, match="recordable convert"):
            call()


def test_a_new_run_beside_old_torch_files_says_that_it_does_not_read_them(tmp_path):
    torch.save({}, tmp_path / "ckpt.pt")
    with pytest.warns(UserWarning, match="does not read ckpt.pt.*recordable convert"):
        assert Run(tmp_path).resume(state()) == 0
    fill(Run(tmp_path), [1])
    with recorded() as messages:
        assert Run(tmp_path).resume(state()) == 1
    assert messages == []


def test_the_parent_of_a_run_gets_a_warning_and_any_other_folder_none(tmp_path):
    fill(Run(tmp_path / "runs" / "exp"), [1])
    (tmp_path / "notes.txt").touch()
    with recorded() as messages:
        assert Run(tmp_path / "runs").resume(state()) == Run(tmp_path).resume(state()) == 0
        assert Run(tmp_path / "new", mirror=tmp_path / "runs").resume(state()) == 0
    assert ["runs inside it: exp" in each for each in messages] == [True, True]


@pytest.mark.parametrize("resumes", [False, True])
def test_saving_below_a_saved_step_takes_going_back(tmp_path, resumes):
    run = resumed(tmp_path) if resumes else Run(tmp_path)
    fill(run, [1, 2, 3])
    with pytest.raises(MismatchError, match="has saved step 3"):
        fill(run, [2], mark=100)
    assert (run.steps(), run.load(2)["n"]) == ([1, 2, 3], 2)
    run.resume(state(), step=1)
    fill(run, [2], mark=100)
    assert (run.steps(), run.load()["n"]) == ([1, 2], 102)


def test_a_best_step_that_loses_its_manifest_in_a_bucket_is_named_and_kept(bucket):
    fill(Run(bucket, **BEST), [10, 20, 30], LOSSES)
    delete_manifest(step := bucket / "step-000020")
    before = files_of(step)
    for number in (40, 50):
        fill(run := resumed(bucket, **BEST), [number], LOSSES)
        with pytest.warns(UserWarning, match="for the best.* in step 20"):
            run.load("best")
    assert files_of(step) == before


def test_a_mended_manifest_counts_again(tmp_path):
    fill(run := Run(tmp_path, **BEST), [10, 20, 30], LOSSES)
    spoil_manifest(run.path(20))
    with pytest.warns(UserWarning, match="in step 20"):
        run.load("best")
    spoil_manifest(run.path(20))
    assert run.load("best")["n"] == 20


def test_a_linked_step_stays_when_a_killed_attempt_in_it_is_cleared(tmp_path):
    fill(Run(folder := tmp_path / "run"), [10])
    shutil.move(folder / "step-000010", tmp_path / "elsewhere")
    (folder / "step-000010").symlink_to(tmp_path / "elsewhere")
    put(locate(tmp_path / "elsewhere/save-000002-abcd/part"), b"x")
    fill(run := resumed(folder), [20])
    assert run.steps() == [10, 20] and not list(tmp_path.rglob("part"))
