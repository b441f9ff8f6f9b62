import sys

import pytest
from torch.utils.data.datapipes.iter import IterableWrapper

from recordable.data.rng import RngState
from recordable.errors import MismatchError, UnsupportedError
from tests.data.loader_parts import (
    StatefulStream,
    Stream,
    StreamWithStatefulIterator,
    noise,
)
from tests.data.loader_setups import assert_resumes_anywhere, make, resumed, saved, warning_rules

pytestmark = warning_rules


@pytest.fixture
def torchdata():
    pytest.importorskip("torchdata")


each_stream = pytest.mark.parametrize("stream", [Stream, StatefulStream, StreamWithStatefulIterator])


@each_stream
@pytest.mark.parametrize(
    "arguments",
    [{"batch_size": 2}, {"batch_size": 3}, {"batch_size": 2, "drop_last": True}, {"batch_size": None}],
)
def test_a_stream_resumes_exactly_at_any_moment(torchdata, stream, arguments):
    assert_resumes_anywhere(lambda: make(stream(), **arguments))


@each_stream
def test_a_stream_resumes_exactly_on_the_same_number_of_workers(torchdata, stream):
    assert_resumes_anywhere(
        lambda: make(stream(), batch_size=2, num_workers=2, persistent_workers=True), every=2
    )


@each_stream
def test_a_stream_is_read_whole_each_epoch_and_is_told_which(torchdata, stream):
    loader = make(stream())
    for epoch in range(2):
        batches = [next(iter(loader)), *loader]
        assert [s[:2] for batch in batches for s in batch["samples"]] == [
            (index, epoch) for index in range(9)
        ]


@pytest.mark.parametrize("stream", [StatefulStream, StreamWithStatefulIterator])
def test_a_stream_with_state_reads_no_skipped_sample(torchdata, stream):
    loader = make(stream())
    next(iter(loader))
    again = resumed(saved(loader), stream())
    list(again)
    assert again.dataset.read == list(range(3, 9))


def test_a_stream_leaves_the_global_generators_as_found(torchdata):
    loader = make(Stream())
    state, expected = RngState().state_dict(), noise()
    RngState().load_state_dict(state)
    next(iter(loader)), list(loader)
    assert noise() == expected


def test_a_stream_refuses_another_worker_count_within_an_epoch(torchdata):
    loader = make(Stream())
    next(iter(loader))
    with pytest.raises(MismatchError, match="num_workers=0"):
        resumed(saved(loader), Stream(), num_workers=2)


def test_a_stream_without_torchdata_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdata.stateful_dataloader", None)
    with pytest.raises(UnsupportedError, match="pip install torchdata"):
        make(Stream())


def test_a_data_pipe_is_refused_rather_than_left_unsharded():
    with pytest.raises(UnsupportedError, match="IterDataPipe"):
        make(IterableWrapper(range(4)).sharding_filter())
