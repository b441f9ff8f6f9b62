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


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.skipif(not HAS_FSDP_ON_CPU, reason="the example needs FSDP2 on the CPU")
def test_a_torchrun_job_whose_rank_is_killed_restarts_and_ends_bit_identical(tmp_path):
    def torchrun(*arguments):
        launcher = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1"
        rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        script = ROOT / "examples" / "distributed" / "train.py"
        return run(*launcher.split(), *rendezvous.split(), script, *arguments, GLOO_SOCKET_IFNAME="lo").stdout

    torchrun(tmp_path / "unbroken")
    printed = torchrun(tmp_path / "killed", "--die-at", 25)
    assert re.fullmatch(r"starting at step 0\nstarting at step (16|24)\nfinished at step 48\n", printed)
    expected, found = (recordable.load(tmp_path / name, at="model") for name in ("unbroken", "killed"))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
