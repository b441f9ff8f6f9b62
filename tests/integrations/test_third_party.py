"""Other people's optimizers, averages and metrics resume bit for bit, with no plugin."""

import random

import numpy as np
import pytest
import torch

from recordable import Run
from tests.integrations.third_party import JOBS


def build(name, seed):
    library = pytest.importorskip(name.split()[0])
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)
    return JOBS[name](library)


@pytest.mark.filterwarnings("error:Resumed")
@pytest.mark.parametrize("name", JOBS)
def test_a_resumed_job_equals_an_unbroken_one(tmp_path, name):
    state, step = build(name, seed=0)
    for _ in range(4):
        step()
    Run(tmp_path).save(4, state)
    expected = [step() for _ in range(4)]

    state, step = build(name, seed=1)
    before = dict(state)
    (run := Run(tmp_path)).resume(state)
    assert all(state[key] is each for key, each in before.items())
    assert [step() for _ in range(4)] == expected
    assert not (run.report.different or run.report.missing or run.report.unexpected)
