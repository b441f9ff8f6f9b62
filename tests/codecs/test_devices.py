import contextlib
from unittest import mock

import pytest
import torch

import recordable
from recordable.codecs.torch import adapter, tensors
from tests.codecs import kinds
from tests.codecs.likeness import assert_same, copy_of


@contextlib.contextmanager
def saving_as_if_on(device):
    """The device's name in each node is all that tells such a checkpoint from one saved on the CPU."""
    describe = tensors.describe

    def describe_elsewhere(tensor, node, encoder):
        describe(tensor, node, encoder)
        node["device"] = device

    with (
        mock.patch.object(tensors, "describe", describe_elsewhere),
        mock.patch.object(adapter, "describe", describe_elsewhere),
    ):
        yield


def job(device="cpu", steps=2):
    model, base = kinds.Net().to(device), torch.rand(4, 4, device=device)
    return {"model": model, "optimizer": kinds.stepped(model, steps=steps), "views": [base, base.t()[1:]]}


@pytest.fixture
def from_a_gpu(tmp_path):
    saved = job()
    with saving_as_if_on("cuda:99"):
        recordable.save(saved, tmp_path)
    return saved


def test_tensors_of_a_missing_gpu_load_on_the_cpu_with_one_warning(from_a_gpu, tmp_path):
    with pytest.warns(UserWarning, match="cuda:99.*CPU") as caught:
        loaded = recordable.load(tmp_path)
    assert len(caught) == 1
    assert_same(from_a_gpu["model"], loaded["model"])
    assert_same(from_a_gpu["views"], loaded["views"])


@pytest.mark.filterwarnings("error")
def test_naming_a_device_or_restoring_needs_no_warning(from_a_gpu, tmp_path):
    live = job(steps=0)
    recordable.restore(live, tmp_path)
    for state in (live, recordable.load(tmp_path, device="cpu")):
        assert_same(from_a_gpu["optimizer"].state_dict(), state["optimizer"].state_dict())


def test_device_puts_every_tensor_there():
    loaded = copy_of(job(), device="meta")
    assert all(each.is_meta for each in (*loaded["model"].state_dict().values(), *loaded["views"]))
    assert loaded["views"][1].stride() == (1, 4)


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_named_in_the_error(device):
    with pytest.raises(recordable.RebuildError, match=f"device='{device}'"):
        copy_of(torch.ones(1), device=device)
