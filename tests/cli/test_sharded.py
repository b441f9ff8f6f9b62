"""Checkpoints that several ranks saved together."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import recordable
from tests import processes
from tests.cli import sharded_job
from tests.cli.commands import cli

pytestmark = pytest.mark.slow

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda rank: processes.run(sharded_job.__file__, rank, folder, GLOO_SOCKET_IFNAME=LOOPBACK),
                (0, 1),
            )
        )
    return folder


def test_show_counts_sharded_tensors_whole(saved):
    result = cli("show", saved / "sharded", "--tensors")
    assert "66 parameters, float32, 264 B" in result.line("Sequential")
    assert result.line("model/1/weight").split()[:5] == ["float32", "[3,", "7]", "84", "B"]
    assert result.line("saved").endswith("by 2 ranks")


def test_export_joins_the_shards(saved, tmp_path):
    cli("copy", saved / "sharded", tmp_path / "copy")
    cli("export", tmp_path / "copy", tmp_path / "out", "--at", "model")
    expected = dict(sharded_job.whole_state()["model"].state_dict())
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out"), expected, rtol=0, atol=0)


def test_diff_compares_values_however_they_were_sharded(saved, tmp_path):
    state = sharded_job.whole_state()
    with torch.no_grad():
        state["model"][1].weight[2, 6] += 1
    recordable.save(state, tmp_path)
    found = cli("diff", saved / "sharded", tmp_path, "--largest", "--json", code=1).json["differences"]
    assert [(each["change"], *each["path"]) for each in found] == [
        ("tensor", "model", "1", "weight"),
        ("removed", "(rank 1)"),
    ]
    assert found[0]["largest"] == pytest.approx(1)


def test_diff_sees_what_only_another_rank_holds(saved):
    found = cli("diff", saved / "seed-1", saved / "seed-2", "--json", code=1).json["differences"]
    assert {each["path"][0] for each in found} == {"(rank 1)"}
