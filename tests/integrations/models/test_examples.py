"""The examples that use pretrained models, run here with small local ones in their place."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

import recordable
from tests.integrations.models.architectures import build
from tests.integrations.models.hugging_face import wordpiece
from tests.processes import ROOT


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(script, *arguments):
        monkeypatch.syspath_prepend((ROOT / "examples" / script).parent)
        runpy.run_path(str(ROOT / "examples" / script))["main"](*arguments)
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    return run


def local_config(name, key, architecture):
    build(architecture).save_pretrained("pretrained")
    wordpiece().save_pretrained("pretrained")
    Path("local.conf").write_text(f"{(ROOT / 'configs' / name).read_text()}\n{key} = pretrained\n")
    return "local.conf"


def test_the_pipeline_predicts_from_its_checkpoint_alone(example):
    pytest.importorskip("skops")
    pytest.importorskip("pandas")
    example("pipeline/build.py", local_config("pipeline.conf", "encoder.name", "BertForMaskedLM"), "router")
    Path("pretrained").rename("gone")
    (line,) = example("pipeline/predict.py", "router", "the box")
    assert line.split()[0] in recordable.load("router", at="labels")["team"].tolist()


def test_the_lora_example_ends_the_same_when_it_is_stopped(example):
    config = local_config("lora.conf", "model", "GPT2LMHeadModel")
    unbroken = example("lora/train.py", config, "unbroken")
    stopped = example("lora/train.py", config, "stopped", "6")
    resumed = example("lora/train.py", config, "stopped")
    assert resumed[0] == "starting at step 6"
    assert stopped[-1] != resumed[-1] == unbroken[-1]
