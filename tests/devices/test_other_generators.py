"""The RNG state of XPU and MPS, against mocks of their functions in torch."""

from unittest import mock

import pytest
import torch

import recordable
from recordable import RngState


class Backend:
    def __init__(self, count):
        self.generators = [torch.Generator().manual_seed(index) for index in range(count)]
        self.current = 0

    def draw(self):
        return torch.rand(1, generator=self.generators[self.current]).item()

    def functions(self):
        return {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "init": lambda: None,
            "device_count": lambda: len(self.generators),
            "current_device": lambda: self.current,
            "get_rng_state": lambda: self.generators[self.current].get_state(),
            "get_rng_state_all": lambda: [each.get_state() for each in self.generators],
            "set_rng_state": lambda state, index: self.generators[index].set_state(state),
        }

    def as_that_of(self, kind):
        """Only the functions that torch really has are there, and with their signatures."""
        module = getattr(torch, kind)
        mocks = {
            name: mock.create_autospec(getattr(module, name), side_effect=function)
            for name, function in self.functions().items()
            if hasattr(module, name)
        }
        return mock.patch.multiple(module, **mocks)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "count"), [("mps", 1), ("xpu", 2)])
def test_a_job_goes_on_with_the_draws_of_its_current_device(kind, count, tmp_path):
    first, second = Backend(count), Backend(count)
    first.current = count - 1
    with first.as_that_of(kind):
        first.draw()
        recordable.Run(tmp_path).save(1, {})
    with second.as_that_of(kind):
        recordable.Run(tmp_path).resume({})
    assert second.draw() == first.draw()


@pytest.mark.skipif(torch.mps.is_available() or torch.xpu.is_available(), reason="they have to be missing")
def test_only_a_missing_xpu_is_warned_of_since_every_mac_has_an_mps_state():
    with Backend(1).as_that_of("mps"), Backend(2).as_that_of("xpu"):
        state = RngState().state_dict()
    with pytest.warns(UserWarning, match="2 XPU device") as caught:
        RngState().load_state_dict(state)
    assert len(caught) == 1 and "mps" in state
