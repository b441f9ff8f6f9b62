"""A program that forks writers, to kill them or to let them race. It imports no torch, so forks are cheap."""

import functools
import itertools
import json
import mmap
import os
import random
import signal
import sys
import time
import traceback
import warnings

import recordable
from tests import servers
from tests.checkpoint.injection import without_locks
from tests.checkpoint.states import (
    USERS_FILES,
    TwoFiles,
    add_users_files,
    assert_tidy,
    state,
    stored_number,
)

MOST_SAVES = 200


def fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def save(number, folder):
    recordable.save(state(number, size=150_000) | {"own": TwoFiles(number, number)}, folder, replace=True)


def kill_a_writer(folder, first, delay):
    """Kill a process that saves over and over, some saves' time after its first. Returns its last report."""
    reading, writing = os.pipe()

    def save_for_ever():
        for number in itertools.count(first):
            started = time.monotonic()
            save(number, folder)
            os.write(writing, f"{number} {time.monotonic() - started}\n".encode())

    pid = fork(save_for_ever)
    os.close(writing)
    with open(reading) as reports:
        try:
            line = reports.readline()
            time.sleep(delay * float(line.split()[1]))
        finally:
            os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        return int([line, *reports][-1].split()[0])


def kills(folder, count):
    generator, number, with_debris = random.Random(0), 0, 0
    for _ in range(count):
        reported = kill_a_writer(folder, number + 1, generator.random())
        number = stored_number(folder)
        assert number in (reported, reported + 1)
        try:
            assert_tidy(folder, USERS_FILES)
        except (AssertionError, FileNotFoundError):
            with_debris += 1
    return {"kills": count, "with_debris": with_debris}


def race(folder, count):
    """Three writers save at least `count` times each, and go on until this process has loaded twice meanwhile."""
    has_loaded = mmap.mmap(-1, 1)  # Shared with the forks.

    def write(first):
        generator = random.Random(first)
        for number in range(first, first + MOST_SAVES):
            started = time.monotonic()
            save(number, folder)
            time.sleep(generator.choice([0, 0, 2]) * (time.monotonic() - started))  # Lets a load finish.
            if number - first + 2 >= count and has_loaded[0]:
                break
        save(first + MOST_SAVES, folder)

    running = {fork(functools.partial(write, first)) for first in (1000, 2000, 3000)}
    loads = outrun = 0
    try:
        while running:
            try:
                number = stored_number(folder, mmap=loads % 2 == 1)
                assert number is not None
                loads += (
                    number >= 1000 and number % 1000 < MOST_SAVES
                )  # Neither before the race nor after it.
                has_loaded[0] = loads >= 2
            except recordable.StorageError as error:  # Writers never wait for a reader.
                assert "replaced faster than it can be read" in str(error)
                outrun += 1
            for pid in list(running):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    running.remove(pid)
                    assert ended[1] == 0
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
    assert stored_number(folder) % 1000 == MOST_SAVES
    return {"loads": loads, "outrun": outrun}


def main(trial, count, url, options, locks):
    warnings.simplefilter("error", UserWarning)
    folder = servers.Place(url, options).location
    folder = folder if locks else without_locks(folder)
    save(0, folder)
    add_users_files(folder)
    print(json.dumps({"kills": kills, "race": race}[trial](folder, count)))
    save(9999, folder)
    assert stored_number(folder) == 9999
    assert_tidy(folder, USERS_FILES)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
