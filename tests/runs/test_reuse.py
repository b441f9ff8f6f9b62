import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import recordable
from recordable import Run
from stores.local import LocalStore


def backbone_and_head():
    """Its bytes are 95% frozen, counting the optimizer's moments."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1024).requires_grad_(False), nn.Linear(1024, 18))
    return {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters())}


def train(run, state, steps):
    for step in steps:
        state["model"](torch.randn(2, 1024)).sum().backward()
        state["optimizer"].step()
        run.save(step, state)
    run.wait()


def disk_use(folder):
    return sum(
        {file.stat().st_ino: file.stat().st_size for file in folder.rglob("*") if file.is_file()}.values()
    )


def frozen_file(run, step):
    return max(Path(run.path(step)).rglob("*.safetensors"), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("background", [False, True])
def test_ten_mostly_frozen_steps_take_little_more_than_one_and_each_stands_alone(tmp_path, background):
    run, state = Run(tmp_path, background=background), backbone_and_head()
    train(run, state, range(10))
    assert disk_use(tmp_path) < 1.6 * disk_use(Path(run.path(0)))
    for step in (0, 5, 9):
        shutil.rmtree(run.path(step))
    recordable.verify(tmp_path)
    assert torch.equal(run.load(at="model/0/weight"), state["model"][0].weight)


def test_an_unchanged_plain_tensor_is_reused_too(tmp_path):
    run, state = Run(tmp_path), {"table": torch.randn(1 << 20), "head": torch.zeros(1 << 12)}
    for step in range(5):
        state["head"] += 1
        run.save(step, state)
    assert disk_use(tmp_path) < 1.1 * state["table"].nbytes


def test_frozen_weights_are_sent_once_and_read_back_at_most_once(place, monkeypatch):
    store, sent, fetched = type(place.location.store), [], []
    write, read = store.write, store.read
    monkeypatch.setattr(store, "write", lambda *args: sent.append(args[2]) or write(*args))
    monkeypatch.setattr(store, "read", lambda *args: fetched.extend(map(len, args[3])) or read(*args))
    run, state = Run(place.url, keep_last=1, storage_options=place.options), backbone_and_head()
    train(run, state, range(4))
    assert sum(size > 4e6 for size in sent) == 1
    if place.url.startswith(("gs:", "s3:")):
        assert sum(fetched) < 5e6
    assert torch.equal(run.load(at="model/0/weight"), state["model"][0].weight)


def test_an_edit_through_data_is_seen(tmp_path):
    run, state = Run(tmp_path), backbone_and_head()
    train(run, state, [1])
    state["model"][0].weight.data[-1, -1] = 7
    train(run, state, [2])
    assert [run.load(step, at="model/0/weight")[-1, -1] == 7 for step in (1, 2)] == [False, True]


@pytest.mark.parametrize("damage", ["flipped", "cut", "gone"])
def test_a_damaged_file_is_never_reused(tmp_path, damage):
    run, state = Run(tmp_path), backbone_and_head()
    train(run, state, [1, 2])
    file = frozen_file(run, 2)
    with file.open("r+b") as opened:
        opened.seek(3 << 20)
        opened.write(b"flip") if damage == "flipped" else opened.truncate()
    if damage == "gone":
        file.unlink()
    train(run, state, [3])
    recordable.verify(run.path(3))
    assert frozen_file(run, 3).stat().st_nlink == 1


def test_files_are_written_where_reuse_is_off_or_the_store_cannot_link(tmp_path, monkeypatch):
    train(off := Run(tmp_path / "off", reuse=False), backbone_and_head(), [1, 2])
    monkeypatch.setattr(LocalStore, "duplicate", lambda *arguments: False)
    train(unable := Run(tmp_path / "unable"), backbone_and_head(), [1, 2])
    for run in (off, unable):
        recordable.verify(run.path(2))
        assert frozen_file(run, 2).stat().st_nlink == 1
