"""These tests run on a real GPU if there is one. `test_on_the_stand_in.py` runs them on the stand-in."""

import pytest
import torch

from tests.devices import stand_in

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(autouse=True)
def on_the_first_device():
    torch.cuda.set_device(0)
    if stand_in.IS_INSTALLED:
        stand_in.reset()
