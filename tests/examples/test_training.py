import json
import re
import sys

import pytest
import torch

import recordable
from tests.distributed.old_torch import HAS_FSDP_ON_CPU
from tests.processes import ROOT, run


@pytest.mark.parametrize("store", ["local", "gcs"])
def test_the_demo_resumes_bit_for_bit(request, tmp_path, store):
    place, config = request.getfixturevalue(f"{store}_place"), tmp_path / "short.conf"
    shorter = "training { steps = 40, save_every = 10, batch_size = 4 }"
    config.write_text(f"{(ROOT / 'configs' / 'demo.conf').read_text()}\n{shorter}")
    options = ["--config", config, "--storage-options", json.dumps(place.options)]
    printed = run(ROOT / "examples" / "demo" / "demo.py", place.url, *options).stdout
    assert re.search(r"killed\n.*\n *starting at step [1-4]0", printed)
    assert re.search(r"source deleted.*\n *The function ", printed)
    assert "bit-identical" in printed


def torchrun(script, ranks, *arguments):
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    if not HAS_FSDP_ON_CPU:
        pytest.skip("the example needs FSDP2 on the CPU")
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --max-restarts 1 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    script = ROOT / "examples" / "distributed" / script
    return run(*launcher.split(), *rendezvous.split(), script, *arguments, GLOO_SOCKET_IFNAME="lo").stdout


def assert_same_end(first, second):
    expected, found = (recordable.load(each, plain=True) for each in (first, second))
    for state in (expected, found):
        state["optimizer"] = state["optimizer"]["state"]
        del state["loader"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_torchrun_job_whose_rank_is_killed_restarts_and_ends_bit_identical(tmp_path):
    torchrun("train.py", 2, tmp_path / "unbroken")
    printed = torchrun("train.py", 2, tmp_path / "killed", "--die-at", 25)
    assert re.fullmatch(r"starting at step 0\nstarting at step (16|24)\nfinished at step 48\n", printed)
    assert_same_end(tmp_path / "unbroken", tmp_path / "killed")


def test_so_does_a_pipeline_of_two_sharded_stages_which_then_goes_on_as_three(tmp_path):
    torchrun("pipeline.py", 4, tmp_path / "unbroken")
    printed = torchrun("pipeline.py", 4, tmp_path / "killed", "--die-at", 13)
    assert re.fullmatch(r"starting at step 0\nstarting at step (8|12)\nfinished at step 24\n", printed)
    assert_same_end(tmp_path / "unbroken", tmp_path / "killed")
    assert len(recordable.load(tmp_path / "killed", at="model")) == 6
    printed = torchrun("pipeline.py", 3, tmp_path / "killed", "--stages", 3, "--epochs", 4)
    assert printed == "starting at step 24\nfinished at step 40\n"
