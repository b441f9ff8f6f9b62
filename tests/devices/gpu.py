"""What the device tests share, so that each is written once for the stand-in and for hardware."""

import contextlib
import gc

import pytest
import torch

from tests.devices import stand_in

only_on_the_stand_in = pytest.mark.skipif(
    not stand_in.IS_INSTALLED, reason="it needs the stand-in's counters"
)
only_on_hardware = pytest.mark.skipif(stand_in.IS_INSTALLED, reason="it needs a real GPU")
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two devices")

MOVES = [
    ("cuda:0", "cuda:0"),
    ("cuda:0", "cpu"),
    ("cpu", "cuda:0"),
    pytest.param("cuda:0", "cuda:1", marks=two_devices),
]
"""Where a job is saved, and where it comes back."""


def noise(*shape, device="cuda", dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def draw(index=None):
    """A number from a device's default generator. On the stand-in, only naming it draws from it."""
    generator = torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]
    return torch.rand(1, generator=generator, device=generator.device).item()


def step(optimizer):
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        parameter.grad = parameter.detach() + 1
    optimizer.step()
    optimizer.zero_grad()


def same(first, second):
    return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())


@contextlib.contextmanager
def allocating_only_on(*devices):
    """Fail if the block allocates on any other GPU, even for a moment."""
    others = [index for index in range(torch.cuda.device_count()) if f"cuda:{index}" not in devices]
    before = [_allocations(index) for index in others]
    yield
    assert [_allocations(index) for index in others] == before


def _allocations(index):
    if stand_in.IS_INSTALLED:
        return stand_in.allocations(index)
    return torch.cuda.memory_stats(index).get("allocation.all.allocated", 0)


@contextlib.contextmanager
def nearly_full():
    """The current device refuses this process any new tensor of 32 MB or more."""
    gc.collect()
    if stand_in.IS_INSTALLED:
        limit, held, unlimited = stand_in.limit_memory, torch.cuda.memory_allocated(), 0
    else:
        torch.cuda.empty_cache()
        held, unlimited = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]

        def limit(nbytes):
            torch.cuda.set_per_process_memory_fraction(nbytes / unlimited)

    limit(held + (24 << 20))
    try:
        yield
    finally:
        limit(unlimited)
