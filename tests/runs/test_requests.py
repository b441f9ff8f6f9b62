"""A run in a bucket takes few requests however long it is, and a tiny save few round trips."""

import itertools
import json
import os
import random
import time
from pathlib import Path

import pytest

import recordable
from recordable import MismatchError, Run
from recordable.checkpoint.parallel import in_parallel
from recordable.format import layout
from recordable.runs.listings import list_steps
from stores.remote import bucket
from tests.checkpoint.injection import watched
from tests.cli.commands import cli, put
from tests.runs.long_run import make_long_run, tiny_state
from tests.runs.parts import as_process, delete_manifest, files_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHORT, LONG = 8, 24


def count(network, call):
    network.reset_counts()
    call()
    return len(network.requests)


def counts_with(steps, cloud, network, disk):
    make_long_run(cloud.location / str(steps), steps)
    place, state = cloud.through(network.endpoint), tiny_state()
    folder, given = place.location / str(steps), ["--storage-options", json.dumps(place.options)]
    run, rated, mirrored = Run(folder), Run(folder, metric="loss", mode="min"), Run(disk, mirror=folder)
    calls = {
        "resume": lambda: run.resume(state),
        "load the latest": lambda: recordable.load(folder),
        "load by number": lambda: Run(folder).load(2),
        "steps": Run(folder).steps,
        "ls": lambda: cli("ls", folder, *given),
        "prune": lambda: cli("prune", folder, *given),
        "best": lambda: rated.load("best"),
        "best again": lambda: rated.load("best"),
        "first save": lambda: run.save(100, state),
        "later save": lambda: run.save(101, state),
        "resume from a mirror": lambda: mirrored.resume(state),
        "copy to a mirror": lambda: (mirrored.save(102, state), mirrored.close()),
    }
    return {name: count(network, call) for name, call in calls.items()}


def test_only_ls_and_the_first_search_for_the_best_take_a_request_for_each_step(cloud, network, tmp_path):
    short, long = (counts_with(steps, cloud, network, tmp_path / str(steps)) for steps in (SHORT, LONG))
    growth = {name: long[name] - short[name] for name in short if long[name] != short[name]}
    assert growth == {"ls": LONG - SHORT, "best": LONG - SHORT}
    assert max(short.values()) < 40


def put_all(folder, names):
    in_parallel(lambda name: put(folder / name, b""), names, folder.store.threads)


@pytest.mark.parametrize(("files", "requests"), [(1, 2), (2, 3), (4, 1 + 13), (14, 1 + 16)])
def test_small_steps_are_listed_by_the_page_and_large_ones_in_one_request_each(
    cloud, network, monkeypatch, files, requests
):
    put_all(cloud.location, [f"{layout.step_name(n)}/save/{k}" for n in range(16) for k in range(files)])
    folder = cloud.through(network.endpoint).location
    monkeypatch.setattr(bucket, "PAGE_SIZE", 13)
    assert count(network, lambda: list_steps(folder, range(16))) == requests


def test_listing_steps_together_gives_what_listing_each_does(cloud, monkeypatch):
    generator, folder = random.Random(0), cloud.location
    numbers = [*range(16), 100_000, 999_999, 1_000_000, 1_000_001, 10_000_000]
    inside = ["manifest.json", "save/a", "save/b/c", "save-2/a", "notes", *(f"plots/{n}" for n in range(20))]
    sizes = {number: generator.choice([0, 1, 2, 3, 5]) for number in numbers} | {9: len(inside)}
    names = [f"{layout.step_name(n)}/{name}" for n, size in sizes.items() for name in inside[:size]]
    put_all(folder, [*names, "log", "step-000003.txt", "step-000004-old/a", "step-000099", "videos/a"])
    expected = {number: (folder / layout.step_name(number)).list() for number in [*numbers, 99]}
    for page_size in (1, 9, 14, 23, 40, 1000):
        monkeypatch.setattr(bucket, "PAGE_SIZE", page_size)
        assert list_steps(folder, expected) == expected


def test_a_long_run_still_shows_what_went_on_in_its_old_steps(cloud):
    make_long_run(folder := cloud.location, 12)
    put(folder / "step-000002/save-000013-abcd/part", b"of a killed save")
    delete_manifest(folder / "step-000007")
    (old := Run(folder)).resume(state := tiny_state())
    old.save(13, state)
    assert not any("part" in name or "step-000007" in name for name in files_of(folder))
    with as_process("new"):
        (new := Run(folder)).resume(state, step=3)
        new.save(4, state)
    with pytest.raises(MismatchError, match="Another job has saved step 4"):
        old.save(14, state)
    assert Run(folder).steps() == [1, 2, 3, 4]


@pytest.mark.skipif(
    "RECORDABLE_TEST_S3_ENDPOINT" in os.environ, reason="MinIO is asked twice for its uploads"
)
def test_a_tiny_save_takes_few_round_trips_in_turn(cloud, network):
    folder, state, numbers = cloud.through(network.endpoint).location, tiny_state(), itertools.count()
    recordable.save(state, folder / "used")
    (run := Run(folder / "run")).save(next(numbers), state)
    network.latency, for_uploads = 0.1, cloud.url.startswith("s3:")

    def is_within(most, call):
        """A busy machine can only add to the count, so one try that is within it suffices."""
        return any(count(network, call) and network.round_trips <= most for _ in range(10))

    assert is_within(5 + for_uploads, lambda: recordable.save(state, folder / str(next(numbers))))
    assert is_within(8, lambda: recordable.save(state, folder / "used"))
    assert is_within(11 + for_uploads, lambda: run.save(next(numbers), state))


def test_a_job_notices_another_that_commits_while_its_last_listing_of_the_run_is_on_the_way(cloud, tmp_path):
    def stall(name, call, arguments):
        calls.append(name)
        if name == "list" and arguments[0] == folder.path and "write" in calls and theirs:
            time.sleep(0.3)  # For any request that was sent beside this one.
            while theirs:
                put(*theirs.pop())
        return call(*arguments)

    folder, calls, theirs = cloud.location, [], []
    (ours := Run(watched(folder, stall))).save(1, {"job": "ours"})
    recordable.copy(folder, tmp_path)
    with as_process("other"):
        (other := Run(tmp_path)).resume({"job": ""})
        other.save(2, {"job": "other"})
    files = filter(Path.is_file, (tmp_path / "step-000002").rglob("*"))
    theirs += [(folder / file.relative_to(tmp_path).as_posix(), file.read_bytes()) for file in files]
    calls.clear()
    with pytest.raises(MismatchError, match="Another job has saved step 2"):
        ours.save(2, {"job": "ours"})
    assert Run(folder).load(2) == {"job": "other"}
