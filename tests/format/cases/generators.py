"""The RNG state of a job whose current device was the second of two, with one generator each of XPU and MPS."""

import torch

import recordable
from tests.devices.mocked_generators import Backend


def write(folder):
    cuda = Backend(2)
    cuda.current = 1
    torch.manual_seed(4)
    with cuda.as_that_of("cuda"), Backend(1).as_that_of("xpu"), Backend(1).as_that_of("mps"):
        recordable.save({"rng": recordable.RngState()}, folder)
