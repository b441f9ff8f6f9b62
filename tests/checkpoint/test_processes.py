"""Real processes, killed or racing."""

import json
import os

import pytest

from tests import processes
from tests.checkpoint.states import THOROUGH

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the writers are forked")


def trial(name, count, place, locks=True):
    arguments = json.dumps([name, count, place.url, place.options, locks])
    counts = json.loads(processes.run("-m", "tests.checkpoint.contenders", arguments).stdout)
    print(counts)
    return counts


def test_kills_lose_nothing_that_was_reported_saved(local_place):
    assert trial("kills", 200 if THOROUGH else 20, local_place)["with_debris"] > 0


@pytest.mark.parametrize("locks", [True, False], ids=["locks", "no locks"])
def test_racing_writers_all_succeed_and_a_reader_sees_only_whole_checkpoints(local_place, locks):
    assert trial("race", 100 if THOROUGH else 15, local_place, locks)["loads"] >= 2


@pytest.mark.parametrize("cloud", ["gcs_place", "s3_place"])
def test_kills_lose_nothing_in_a_bucket(request, cloud):
    count = 10 if THOROUGH else 2
    assert trial("kills", count, request.getfixturevalue(cloud))["kills"] == count


@pytest.mark.parametrize("cloud", ["gcs_place", "s3_place"])
def test_nor_do_races(request, cloud):
    assert trial("race", 10 if THOROUGH else 2, request.getfixturevalue(cloud))["loads"] >= 2
