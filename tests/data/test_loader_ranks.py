import json
import os
import sys
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
)

from recordable.data.loader import ResumableLoader
from recordable.errors import MismatchError
from tests.data.loader_parts import (
    Noisy,
    indices,
)
from tests.data.loader_setups import (
    Wrapping,
    make,
    resumed,
    saved,
    warning_rules,
)

pytestmark = warning_rules


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("length", "world_size"), [(11, 2), (11, 3), (12, 4), (2, 5)])
def test_ranks_get_what_a_distributed_sampler_would_give_them(length, world_size, drop_last):
    data, batching = range(length), {"batch_size": 2, "drop_last": drop_last, "collate_fn": list}
    for rank in range(world_size):
        plain = DataLoader(
            data, sampler=DistributedSampler(data, world_size, rank, shuffle=False), **batching
        )
        ours = ResumableLoader(data, split=(rank, world_size), **batching)
        assert (len(ours), list(ours)) == (len(plain), list(plain))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_sampler_keeps_its_order_and_is_not_split_twice(drop_last):
    for rank in range(3):
        sampler = DistributedSampler(range(11), 3, rank, seed=7, drop_last=drop_last)
        loader = make(sampler=sampler, split=(rank, 3))
        for epoch in range(2):
            ours = indices(loader)
            sampler.set_epoch(epoch)
            assert ours == list(sampler)


def test_a_sampler_that_splits_itself_resumes_only_at_its_world_size():
    def sampler(world_size):
        return Wrapping(DistributedSampler(range(11), world_size, 1, shuffle=False))

    loader = make(sampler=sampler(2), split=(1, 2))
    assert indices([next(iter(loader))]) == [1, 3, 5]
    assert indices(resumed(saved(loader), sampler=sampler(2))) == [7, 9, 0]
    with pytest.raises(MismatchError, match="for 2 ranks"):
        resumed(saved(loader), sampler=sampler(3))


@pytest.mark.parametrize(("old", "new"), [(2, 3), (3, 2), (2, 1), (1, 2)])
@pytest.mark.parametrize(
    "share",
    [
        lambda rank, size: {"shuffle": True, "split": (rank, size), "batch_size": size + 1},
        lambda rank, size: {"sampler": DistributedSampler(range(29), size, rank)},
        lambda rank, size: {"batch_sampler": [[index] for index in range(29)], "split": (rank, size)},
    ],
    ids=["split", "DistributedSampler", "batch_sampler"],
)
def test_at_another_world_size_the_epoch_neither_repeats_nor_drops_samples(share, old, new):
    before = [make(Noisy(29), **share(rank, old)) for rank in range(old)]
    used = [index for loader in before for index in indices(islice(loader, 2))]
    state = saved(before[0])
    assert all(saved(loader) == state for loader in before)

    shares = [indices(resumed(state, Noisy(29), **share(rank, new))) for rank in range(new)]
    dealt = used + [index for turn in zip(*shares, strict=True) for index in turn]
    assert sorted(dealt[:29]) == list(range(29))
    assert len(dealt) - 29 < new


def test_the_default_process_group_splits_the_epoch_unless_told_otherwise(tmp_path):
    def job(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        built_early = make()
        dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=rank, world_size=2)
        (tmp_path / str(rank)).write_text(json.dumps([indices(built_early), indices(make(split=(0, 1)))]))
        dist.barrier()

    torch.multiprocessing.start_processes(job, nprocs=2, start_method="fork")
    assert json.loads((tmp_path / "0").read_text()) == [[0, 2, 4, 6, 8, 10], list(range(11))]
    assert json.loads((tmp_path / "1").read_text()) == [[1, 3, 5, 7, 9, 0], list(range(11))]
