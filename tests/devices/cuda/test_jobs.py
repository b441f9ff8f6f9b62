"""Whole jobs, and their data, in processes of their own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from recordable import ResumableLoader
from tests.devices.gpu import only_on_hardware
from tests.processes import run


def start(*arguments):
    return run("-m", "tests.devices.jobs", *arguments, timeout=180).stdout.splitlines()[-1].split()


@only_on_hardware
def test_training_with_dropout_amp_and_a_fused_optimizer_resumes_bit_for_bit(tmp_path):
    with ThreadPoolExecutor() as pool:
        unbroken = pool.submit(start, "train", tmp_path / "unbroken", 20)
        start("train", tmp_path / "broken", 13)
        first, *result = start("train", tmp_path / "broken", 20)
    assert (first, result) == ("10", unbroken.result()[1:])


@only_on_hardware
def test_fsdp2_on_nccl_resumes_bit_for_bit_and_loads_in_one_piece(tmp_path):
    assert start("fsdp", tmp_path) == ["exact"]


def test_each_rank_keeps_to_its_own_device_and_its_own_draws(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda rank: start("rank", tmp_path, rank), range(2))) == [["exact"]] * 2


@only_on_hardware
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_can_be_pinned(workers):
    assert all(batch.is_pinned() for batch in ResumableLoader(range(3), pin_memory=True, num_workers=workers))
