"""Pruning never ends a job, and what a killed job left never fills its disk."""

import errno
import os
from contextlib import suppress

import pytest
import torch

import recordable
from recordable import Run, StorageError
from stores import locate
from tests.checkpoint.injection import Crash, crash_before, faulty, logged, watched
from tests.processes import run
from tests.runs.parts import fill, recorded, resumed
from tests.servers import Fault, proxy


@pytest.mark.parametrize("background", [False, True])
def test_a_stuck_step_is_a_warning_holds_up_no_other_and_goes_later(tmp_path, monkeypatch, background):
    def unlink(path):
        if "step-000001" in str(path):
            raise OSError(errno.EBUSY, "Device or resource busy", path)
        real(path)

    real, job = os.unlink, Run(tmp_path, keep_last=1, background=background)
    with monkeypatch.context() as patch, recorded() as messages:
        patch.setattr(os, "unlink", unlink)
        fill(job, [1, 2, 3, 4])
        assert job.steps() == [4]
    assert len(messages) == 1 and "Could not prune" in messages[0] and "busy" in messages[0]
    fill(job, [5])
    job.wait()
    assert os.listdir(tmp_path) == ["step-000005"]


def test_a_job_goes_on_in_a_bucket_where_it_may_not_delete(s3_place):
    with proxy(s3_place.options["endpoint_url"]) as network:
        network.faults.append(Fault("DELETE ", 403, times=999))
        job = Run(s3_place.through(network.endpoint).location, keep_last=1)
        with pytest.warns(UserWarning, match="Could not prune.*permission denied"):
            fill(job, [1, 2, 3])
        assert job.steps() == [1, 2, 3]
        network.faults.clear()
        fill(job, [4])
    assert [entry.name for entry in s3_place.location.list()] == ["step-000004"]


def tight(folder, room):
    def around(name, call, arguments):
        used = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        if name == "write" and used + arguments[1] > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return call(*arguments)

    return watched(locate(folder), around)


@pytest.mark.parametrize(("uses_run", "next_step"), [(False, 0), (True, 0), (True, 1), (True, 2)])
def test_a_kill_at_any_moment_leaves_room_on_a_disk_that_holds_two_steps(tmp_path, uses_run, next_step):
    def job(folder, ahead):
        state = {"weight": torch.zeros(250_000)}
        if not uses_run:
            return recordable.save(state, folder)
        step = (running := Run(folder, keep_last=1)).resume(state)
        state["weight"] += 1
        return running.save(step + ahead, state)

    job(tmp_path / "trial", 1)
    folder, log = logged(locate(tmp_path / "trial"))
    job(folder, 1)
    for at in (at for at, (name, *_) in enumerate(log) if name.startswith(("publish", "move", "delete"))):
        job(folder := tmp_path / str(at), 1)
        with suppress(Crash):
            job(faulty(locate(folder), crash_before, at), 1)
        job(tight(folder, 2_400_000), next_step)
        recordable.verify(folder)


def test_a_disk_that_is_really_too_small_says_so_and_keeps_the_step(tmp_path):
    fill(resumed(tmp_path, keep_last=1), [1])
    with pytest.raises(StorageError, match="No space"):
        fill(resumed(tight(tmp_path, 0), keep_last=1), [2])
    assert os.listdir(tmp_path) == ["step-000001"]


def test_the_uploads_of_a_killed_step_are_cancelled_although_it_left_no_object(s3_place):
    import s3fs

    bucket, _, key = s3_place.url.removeprefix("s3://").partition("/")
    call = s3fs.S3FileSystem(**s3_place.options).call_s3
    names = [f"{key}/step-000007/save-000001-abcd/a", f"{key}/step-000009/save-000002-abcd/b", f"{key}/video"]
    for name in names:
        call("create_multipart_upload", Bucket=bucket, Key=name)
    fill(resumed(s3_place.location), [8])
    assert [
        each["Key"] for each in call("list_multipart_uploads", Bucket=bucket, Prefix=key)["Uploads"]
    ] == names[1:]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_failed_background_save_fails_the_child_process_that_made_it(tmp_path, method):
    (script := tmp_path / "job.py").write_text("""if 1:
        import multiprocessing, resource, sys, recordable

        def train(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            recordable.Run(f"run-{size}", background=True).save(1, [bytes(size)])

        if __name__ == "__main__":
            for size in (10, 1_000_000):
                (child := multiprocessing.get_context(sys.argv[1]).Process(target=train, args=(size,))).start()
                child.join()
                print(child.exitcode, recordable.Run(f"run-{size}").steps())
    """)
    result = run(script, method, cwd=tmp_path)
    assert result.stdout.splitlines() == ["0 [1]", "1 []"]
    assert result.stderr.count("a background save failed") == 1
