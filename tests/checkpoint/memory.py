"""The memory that a bucket costs beyond the state itself: `python -m tests.checkpoint.memory s3|gcs MB`."""

import multiprocessing
import resource
import sys
from pathlib import Path

import numpy as np

import recordable
from tests import servers

MB = 10**6


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(action, place, megabytes):
    """A quarter of the state is one array, and the rest are of 4 MB each."""
    recordable.save({"values": np.ones(1)}, place.location / "small")  # Imports are not counted.
    recordable.load(place.location / "small")
    sizes = [megabytes * MB // 4] + [4 * MB] * (megabytes * 3 // 16)
    if action == "save":
        state = [np.zeros(size, np.uint8) for size in sizes]  # Untouched, they leave the server more room.
        before = resident()
        recordable.save(state, place.location / "large")
    else:
        before = resident() + sum(sizes)
        state = recordable.load(place.location / "large")
        assert [array.size for array in state] == sizes
    print(f"{action} of {sum(sizes) / MB:.0f} MB: {(peak() - before) / MB:.0f} MB extra")


def main(kind, megabytes):
    with {"s3": servers.s3_server, "gcs": servers.gcs_server}[kind]() as server:
        place = server.place()
        for action in ("save", "load"):
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(action, place, megabytes)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
