"""The example, with a small local model in place of the pretrained one."""

import json
import sys

import pytest

from tests.integrations.trainer import parts
from tests.processes import ROOT, run

pytest.importorskip("peft")


def test_recordable_check_finds_the_example_exact_and_leaves_its_run_alone(tmp_path):
    config = parts.config()
    config.n_positions = 48
    parts.transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "pretrained")
    parts.tokenizer().save_pretrained(tmp_path / "pretrained")
    (tmp_path / "local.conf").write_text(
        f"{(ROOT / 'configs/trainer.conf').read_text()}\nmodel = pretrained\n"
    )
    command = [sys.executable, ROOT / "examples/trainer/train.py", "local.conf", "run"]
    verdict = json.loads(run("-m", "recordable", "check", "--json", "--", *command, cwd=tmp_path).stdout)
    assert verdict["outcome"] == "exact"
    assert not list(tmp_path.glob("run/step-*"))
