"""Hugging Face streams. These also guard the private names that `recordable/data/hugging_face.py` reads."""

import os
from itertools import islice

import pytest
from packaging.version import Version
from torch.utils.data import DataLoader, IterableDataset

import recordable
from recordable import ResumableLoader
from tests.data.loader_setups import assert_resumes_anywhere, warning_rules

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
datasets = pytest.importorskip("datasets")
pytest.importorskip("torchdata")

pytestmark = warning_rules


def rows(length=20):
    return datasets.Dataset.from_dict({"index": range(length)}).to_iterable_dataset(4)


def shuffled(length=20):
    return rows(length).shuffle(seed=0, buffer_size=6)


def load(dataset, **arguments):
    return ResumableLoader(dataset, 3, collate_fn=indices_of, **arguments)


def indices_of(samples):
    return [int(sample["index"]) for sample in samples]


class Wrapper(IterableDataset):
    """It passes the state of a stream on, as datasets that tokenize or pack one do."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        yield from self.stream

    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


STREAMS = {
    "plain": rows,
    "mapped": lambda: rows().map(dict),
    "filtered": lambda: rows().filter(lambda row: row["index"] % 3),
    "shuffled": shuffled,
    "shuffled, then mapped": lambda: shuffled().map(dict, batched=True, batch_size=4).with_format("torch"),
    "interleaved": lambda: datasets.interleave_datasets([rows(8), shuffled()], [0.3, 0.7], seed=1),
    "mapped in tables": lambda: (
        rows().with_format("arrow").map(lambda table: table, batched=True, batch_size=4).with_format(None)
    ),
    "wrapped": lambda: Wrapper(rows()),
    "shuffled, then wrapped": lambda: Wrapper(shuffled()),
}
each_stream = pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)


@each_stream
def test_a_stream_resumes_exactly_at_any_moment(stream):
    assert_resumes_anywhere(lambda: load(stream()))


@each_stream
def test_after_a_resume_each_announced_epoch_is_that_of_a_dataloader(stream):
    first, loader, dataset = load(stream()), load(stream()), stream()
    list(islice(first, 2))
    loader.load_state_dict(first.state_dict())
    loader.set_epoch(0)
    next(iter(loader))
    for epoch in (0, 1, 0):
        loader.set_epoch(epoch), dataset.set_epoch(epoch)
        assert list(islice(loader, 4)) == list(DataLoader(dataset, 3, collate_fn=indices_of))[:4]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_stream_loses_no_sample_however_often_it_is_resumed(tmp_path, workers):
    seen = []
    for restart, batches in enumerate((5, 1, 6, None)):
        loader = load(shuffled(48), num_workers=workers)
        if restart:
            recordable.restore(loader, tmp_path)
        seen += islice(loader, batches)
        recordable.save(loader, tmp_path)
    assert seen == list(load(shuffled(48), num_workers=workers))
    assert sorted(index for batch in seen for index in batch) == list(range(48))


@pytest.mark.skipif(Version(datasets.__version__) < Version("5.1"), reason="its state would lose samples")
def test_a_stream_without_a_shuffle_buffer_maps_no_skipped_sample():
    mapped = []
    first, second = load(rows().map(dict)), load(rows().map(lambda row: mapped.append(row["index"]) or row))
    list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    list(second)
    assert mapped == list(range(12, 20))


def test_a_shuffle_with_another_seed_gives_a_warning():
    first, second = load(shuffled()), load(rows().shuffle(seed=1, buffer_size=6))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="a fixed seed"):
        list(second)
