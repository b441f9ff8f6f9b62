"""An accelerator's default generators, behind mocks of the functions that torch has for them."""

from unittest import mock

import torch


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
