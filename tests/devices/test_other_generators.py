"""The RNG state of XPU and MPS, against mocks of their functions in torch."""

import pytest
import torch

import recordable
from recordable import RngState
from tests.devices.mocked_generators import Backend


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
