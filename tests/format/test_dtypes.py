"""The table of dtypes agrees with safetensors itself."""

import json
import re

import pytest
import safetensors.torch
import torch

import recordable
from recordable.format import dtypes
from tests.cli.commands import cli
from tests.codecs.likeness import bits

NAMES = [each.torch for each in dtypes.BY_CODE.values() if hasattr(torch, each.torch or "")]


def sample(name):
    dtype = getattr(torch, name)
    return (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(2, -1).view(dtype)


def test_it_has_every_dtype_that_safetensors_knows():
    """Its error for an unknown one lists them."""
    header = json.dumps({"w": {"dtype": "?", "shape": [0], "data_offsets": [0, 0]}}).encode()
    with pytest.raises(safetensors.SafetensorError, match="expected one of") as caught:
        safetensors.deserialize(len(header).to_bytes(8, "little") + header)
    assert set(re.findall(r"`(\w+)`", str(caught.value))) == dtypes.BY_CODE.keys()


@pytest.mark.parametrize("name", NAMES)
def test_safetensors_reads_what_we_write(name, tmp_path):
    recordable.save({"w": sample(name)}, tmp_path)
    (read,) = safetensors.torch.load_file(next(tmp_path.rglob("*.safetensors"))).values()
    assert (read.dtype, read.shape, bits(read)) == (getattr(torch, name), (2, 3), bits(sample(name)))


@pytest.mark.parametrize("name", NAMES)
def test_convert_reads_what_safetensors_writes(name, tmp_path):
    safetensors.torch.save_file({"w": sample(name)}, tmp_path / "model.safetensors")
    cli("convert", tmp_path / "model.safetensors", tmp_path / "exp")
    read = recordable.load(tmp_path / "exp")["w"]
    assert (read.dtype, read.shape, bits(read)) == (getattr(torch, name), (2, 3), bits(sample(name)))
