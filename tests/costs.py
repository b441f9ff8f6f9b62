"""Count calls and memory, so that the result does not depend on the clock or on the tests that ran before."""

import cProfile
import gc
import pstats
import tracemalloc
import warnings
from unittest import mock


def calls(work):
    gc.collect()  # The finalizers of earlier garbage would be counted.
    with cProfile.Profile() as profile, warnings.catch_warnings(action="ignore"):
        work()
    return pstats.Stats(profile).total_calls


def with_peak(work):
    """Return the result of `work`, and the most bytes that it held at once."""
    # pathlib interns names, and now and then that makes Python reallocate a table of several megabytes.
    with mock.patch("sys.intern", str):
        tracemalloc.start()
        try:
            return work(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def peak(work):
    return with_peak(work)[1]
