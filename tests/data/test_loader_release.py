"""`released_loaders.json` was written by the first release, and must never be written again.

For each setup it has the state after one batch of epoch 1, and a summary of the batches before and after that.
"""

import json
from pathlib import Path

import pytest

from tests.data.loader_parts import StatefulStream, Stream, StreamWithStatefulIterator
from tests.data.loader_setups import SETUPS, make, resumed, warning_rules

pytestmark = warning_rules

STREAMS = {
    "stream": lambda: {"dataset": Stream()},
    "stateful stream": lambda: {"dataset": StatefulStream()},
    "stateful iterator": lambda: {"dataset": StreamWithStatefulIterator()},
    "stream on workers": lambda: {"dataset": StatefulStream(), "num_workers": 2},
}
RELEASED = json.loads(Path(__file__).with_name("released_loaders.json").read_text())


def summary(batches):
    """A number for each batch, which changes with its samples, their order and any of its randomness."""
    rows = [[batch["mixup"], *_rows(batch["samples"])] for batch in batches]
    return [round(sum(map(sum, batch)), 6) for batch in rows]


def _rows(samples):
    samples = samples if isinstance(samples, list) else [samples]
    return [[place * value for value in sample] for place, sample in enumerate(samples, start=1)]


@pytest.fixture(params=RELEASED)
def case(request):
    if request.param in STREAMS:
        pytest.importorskip("torchdata")
    return (SETUPS | STREAMS)[request.param](), RELEASED[request.param]


def test_a_plain_loop_reads_what_it_did_in_the_release(case):
    arguments, released = case
    loader = make(seed=3, **arguments)
    assert summary([*loader, next(iter(loader))]) == released["before"]
    assert summary([*loader, *loader]) == released["after"]


def test_a_state_that_the_release_stored_resumes(case):
    arguments, released = case
    loader = resumed(released["state"], **arguments)
    assert summary([*loader, *loader]) == released["after"]
