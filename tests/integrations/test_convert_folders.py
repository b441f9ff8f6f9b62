"""Folders that transformers, PEFT, `Trainer` and accelerate wrote."""

import json
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import recordable
from recordable import convert
from tests.cli.commands import cli, contents, put

accelerate, peft, transformers = map(pytest.importorskip, ["accelerate", "peft", "transformers"])

same = partial(torch.testing.assert_close, rtol=0, atol=0)
TOKENS = torch.arange(8)[None]
INDEX = "model.safetensors.index.json"


def gpt(seed, *, is_tied=False):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=is_tied)
    return transformers.GPT2LMHeadModel(config).eval()


def lora(seed):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    base = gpt(0)
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config).eval()


def draws():
    return random.random(), np.random.rand(), np.random.randn(), torch.rand(1).item()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One folder of each kind."""
    root = tmp_path_factory.mktemp("saved")
    gpt(0).save_pretrained(root / "single")
    gpt(0).save_pretrained(root / "sharded", max_shard_size="2KB")
    lora(0).save_pretrained(root / "adapter", save_embedding_layers=False)
    for name in ("single", "sharded"):  # transformers 5 no longer writes these.
        folder = shutil.copytree(root / name, root / f"{name}-bin")
        for file in list(folder.glob("model*")):
            renamed = folder / f"pytorch_{file.name.replace('safetensors', 'bin')}"
            if file.name == INDEX:
                renamed.write_text(
                    file.read_text().replace('"model-', '"pytorch_model-').replace("safetensors", "bin")
                )
            else:
                torch.save(load_file(file), renamed)
            file.unlink()

    arguments = transformers.TrainingArguments(
        root, max_steps=4, save_steps=2, learning_rate=0.1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8
    transformers.Trainer(gpt(0), arguments, train_dataset=data).train()

    accelerator, job = accelerated(0)
    step(job)
    accelerator.save_state(root / "accelerate")
    yield root
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def accelerated(seed):
    torch.manual_seed(seed)
    accelerator, job = accelerate.Accelerator(cpu=True), {}
    for suffix in ("", "_1"):
        optimizer = torch.optim.Adam((model := nn.Sequential(nn.Dropout(), nn.Linear(3, 3))).parameters())
        prepared = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))
        job |= zip([f"model{suffix}", f"optimizer{suffix}", f"scheduler{suffix}"], prepared, strict=True)
    job["scaler"] = accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 + seed)
    accelerator.register_for_checkpointing(job.setdefault("custom_checkpoint_0", Counter()))
    return accelerator, job


def step(job):
    job["custom_checkpoint_0"].count += 1
    for suffix in ("", "_1"):
        job[f"optimizer{suffix}"].zero_grad()
        job[f"model{suffix}"](torch.randn(4, 3)).sum().backward()
        job[f"optimizer{suffix}"].step()
        job[f"scheduler{suffix}"].step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["single", "sharded", "single-bin", "sharded-bin"])
def test_a_model_folder_restores_into_the_live_model_and_keeps_its_configs(saved, tmp_path, name):
    convert(saved / name, tmp_path)
    same(dict(recordable.load(tmp_path)), load_file(saved / "single/model.safetensors"))
    configs = {each.name: json.loads(each.read_text()) for each in (saved / name).glob("*config.json")}
    assert recordable.inspect(tmp_path).metadata == configs
    assert len(configs) == 2
    recordable.restore(model := gpt(1), tmp_path)
    same(model(TOKENS).logits, gpt(0)(TOKENS).logits)


def test_tied_weights_that_are_stored_once_restore(tmp_path):
    gpt(0, is_tied=True).save_pretrained(tmp_path / "hub")
    convert(tmp_path / "hub", tmp_path / "new")
    recordable.restore(model := gpt(1, is_tied=True), tmp_path / "new")
    same(model(TOKENS).logits, gpt(0, is_tied=True)(TOKENS).logits)


def test_an_adapter_keeps_its_hub_keys_and_its_config(saved, tmp_path):
    convert(saved / "adapter", tmp_path)
    same(recordable.load(tmp_path), load_file(saved / "adapter/adapter_model.safetensors"))
    assert recordable.inspect(tmp_path).metadata["adapter_config.json"]["r"] == 2


def test_an_adapter_restores_into_the_live_peft_model(saved, tmp_path):
    convert(saved / "adapter", tmp_path)
    recordable.restore(model := lora(1), tmp_path)
    same(model(TOKENS).logits, lora(0)(TOKENS).logits)


def test_a_folder_in_a_bucket_converts_and_what_is_left_out_is_named(saved, place, tmp_path):
    for file in (saved / "sharded").iterdir():
        put(place.location / file.name, file.read_bytes())
    for name in ("tokenizer.json", "onnx/model.onnx", ".gitattributes"):
        put(place.location / name, b"{}")
    before = contents(place.location)
    result = cli("convert", place, tmp_path / "new", "--json")
    assert result.json["source"] == "huggingface"
    assert result.err.endswith(": onnx, tokenizer.json.\n")
    same(recordable.load(tmp_path / "new"), load_file(saved / "single/model.safetensors"))
    assert contents(place.location) == before


def test_a_snapshot_of_links_converts_unless_one_leads_nowhere(saved, tmp_path):
    blobs, snapshot = shutil.copytree(saved / "sharded", tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    convert(snapshot, tmp_path / "new")
    same(recordable.load(tmp_path / "new"), load_file(saved / "single/model.safetensors"))
    (shard := min(blobs.glob("model-*"))).unlink()
    with pytest.raises(recordable.NotFoundError, match=f"lacks {shard.name}"):
        convert(snapshot, tmp_path / "other")


def test_an_index_converts_without_a_config_and_is_held_against_its_shards(saved, tmp_path):
    folder = shutil.copytree(
        saved / "sharded", tmp_path / "hub", ignore=shutil.ignore_patterns("*config.json")
    )
    convert(folder / INDEX, tmp_path / "new")
    same(recordable.load(tmp_path / "new"), load_file(saved / "single/model.safetensors"))
    homes = json.loads((folder / INDEX).read_text())["weight_map"]
    for home, problem in [
        (min(homes.values()), "lacks extra"),
        ("../model.safetensors", "outside its folder"),
    ]:
        (folder / INDEX).write_text(json.dumps({"weight_map": homes | {"extra": home}}))
        with pytest.raises(recordable.CorruptError, match=problem):
            convert(folder / INDEX, tmp_path / "other")


@pytest.mark.parametrize(
    "pattern",
    [
        "single/model.safetensors",
        "single/config.json",
        "sharded/model-00002-*",
        f"sharded/{INDEX}",
        "sharded-bin/pytorch_model.bin.index.json",
        "adapter/adapter_model.safetensors",
        "adapter/adapter_config.json",
        *(
            f"checkpoint-2/{name}"
            for name in ("model.*", "optimizer.pt", "scheduler.pt", "rng_*", "trainer_*")
        ),
        *(
            f"accelerate/{name}"
            for name in ("model.*", "optimizer.bin", "scheduler.bin", "random_states_0.pkl")
        ),
    ],
)
def test_an_incomplete_folder_names_the_missing_file_and_nothing_is_written(saved, tmp_path, pattern):
    (original,) = saved.glob(pattern)
    (file := shutil.copytree(original.parent, tmp_path / "in") / original.name).unlink()
    with pytest.raises(recordable.NotFoundError, match=f"lacks {file.name}") as caught:
        convert(file.parent, tmp_path / "new")
    assert caught.value.file == str(file)
    assert not (tmp_path / "new").exists()


def test_a_trainers_folder_restores_what_the_trainer_itself_would(saved, tmp_path):
    def job():
        arguments = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, report_to=[])
        trainer = transformers.Trainer(gpt(1), arguments)
        trainer.create_optimizer_and_scheduler(4)
        return trainer, {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
        }

    def go_on(model, optimizer, scheduler):
        model.train()(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        scheduler.step()
        return model.state_dict(), scheduler.get_last_lr(), draws()

    result = cli("convert", folder := saved / "checkpoint-2", tmp_path / "new", "--json")
    assert result.json["source"] == "trainer"
    assert ": training_args.bin. The state of optimizer has no parameter names" in result.err
    stock, state = job()
    stock._load_from_checkpoint(str(folder))
    stock._load_optimizer_and_scheduler(str(folder))
    stock._load_rng_state(str(folder))
    expected = go_on(**state)
    _, state = job()
    recordable.restore(whole := state | {"rng": recordable.RngState(), "trainer_state": {}}, tmp_path / "new")
    same(go_on(**state), expected)
    assert whole["trainer_state"]["global_step"] == 2


def test_each_ranks_generators_stay_apart_and_other_devices_are_named(saved, tmp_path):
    folder = shutil.copytree(saved / "checkpoint-2", tmp_path / "in")
    first = torch.load((folder / "rng_state.pth").rename(folder / "rng_state_0.pth"), weights_only=False)
    torch.manual_seed(5)
    torch.save(first | {"cpu": torch.get_rng_state(), "xla": 1}, folder / "rng_state_1.pth")
    expected = torch.rand(1)
    with pytest.warns(UserWarning, match=r"Not converted, of rng_state_1\.pth: xla"):
        convert(folder, tmp_path / "new")
    recordable.restore(recordable.RngState(), tmp_path / "new", at="rng_1")
    same(torch.rand(1), expected)
    assert "rng" not in recordable.load(tmp_path / "new")


@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_trainers_fsdp_files_restore_by_name(saved, tmp_path, is_sharded):
    """FSDP needs an accelerator, so its files are written here as `accelerate.utils.save_fsdp_model` does."""
    left_out = shutil.ignore_patterns("model.safetensors", "optimizer.pt")
    folder = shutil.copytree(saved / "checkpoint-2", tmp_path / "in", ignore=left_out)
    first = torch.optim.AdamW((model := gpt(0)).parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    first.step()
    stems = {"model": "pytorch_model_fsdp", "optimizer": "optimizer"}
    for (key, stem), state in zip(stems.items(), get_state_dict(model, first), strict=True):
        if is_sharded:
            dcp.save({key: state}, checkpoint_id=folder / f"{stem}_0")
        else:
            torch.save(state, folder / f"{stem}.bin")
    convert(folder, tmp_path / "new", allow_pickle=is_sharded)
    second = torch.optim.AdamW([*(live := gpt(1)).named_parameters()][::-1])
    recordable.restore({"model": live, "optimizer": second}, tmp_path / "new", only=["model", "optimizer"])
    same(live.state_dict(), model.state_dict())
    same(
        [second.state[each] for each in live.parameters()], [first.state[each] for each in model.parameters()]
    )


def test_a_trainer_that_saved_only_its_model_converts(saved, tmp_path):
    left_out = shutil.ignore_patterns("*.pt", "*.pth")
    convert(shutil.copytree(saved / "checkpoint-2", tmp_path / "in", ignore=left_out), tmp_path / "new")
    assert list(recordable.load(tmp_path / "new")) == ["model", "trainer_state"]


def test_an_accelerate_folder_restores_what_accelerate_itself_would(saved, tmp_path):
    def go_on(job):
        step(job), step(job)
        parts = ("model", "model_1", "scaler", "custom_checkpoint_0")
        return [job[name].state_dict() for name in parts], draws()

    assert cli("convert", saved / "accelerate", tmp_path, "--json").json["source"] == "accelerate"
    accelerator, job = accelerated(1)
    accelerator.load_state(saved / "accelerate")
    expected = go_on(job)
    _, job = accelerated(2)
    recordable.restore(job | {"rng": recordable.RngState()}, tmp_path)
    same(go_on(job), expected)
    assert recordable.inspect(tmp_path).metadata == {"accelerator.step": 0}
