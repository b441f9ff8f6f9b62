"""The objects that accelerate's `prepare` and Fabric's `setup` return."""

import importlib
import itertools
import os
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import recordable
from tests.distributed.launch import on_ranks

accelerate = pytest.importorskip("accelerate")
pytest.importorskip("lightning")
pytest.importorskip("torchdata")

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")

RELEASED = Path(__file__).with_name("released")
DATA = torch.arange(48.0).reshape(12, 4) / 48


def accelerator(precision="no", **loading):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    configuration = accelerate.DataLoaderConfiguration(**loading)
    return accelerate.Accelerator(cpu=True, mixed_precision=precision, dataloader_config=configuration)


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def fabric(package="lightning.fabric", **keywords):
    return importlib.import_module(package).Fabric(accelerator="cpu", **keywords)


def plain(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
    }


def prepared(seed=0, precision="no"):
    state = plain(seed)
    return dict(zip(state, accelerator(precision).prepare(*state.values()), strict=True))


def set_up(seed=0, package="lightning.fabric"):
    state = plain(seed)
    model, optimizer = fabric(package).setup(state["model"], state["optimizer"])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


KINDS = {
    "plain": plain,
    "accelerate": prepared,
    "Fabric": set_up,
    "lightning_fabric": lambda seed: set_up(seed, "lightning_fabric"),
}


def step(state, batch=DATA):
    state["optimizer"].zero_grad()
    state["model"](batch).float().square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()


def train(state, steps=3):
    for _ in range(steps):
        step(state)
    return [each.tolist() for each in state["model"].state_dict().values()]


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("source", KINDS)
def test_wrapped_and_plain_objects_resume_each_other(tmp_path, source, target):
    train(saved := KINDS[source](0))
    recordable.Run(tmp_path).save(1, saved)
    expected = train(saved)
    before = dict(live := KINDS[target](1))
    (run := recordable.Run(tmp_path)).resume(live)
    assert run.report == recordable.RestoreReport()
    assert all(live[name] is each for name, each in before.items())
    assert train(live) == expected


@pytest.mark.parametrize("build", [lambda: prepared(precision="bf16"), set_up], ids=["bf16", "Fabric"])
def test_wrapped_objects_load_as_plain_ones_with_default_trust(tmp_path, build):
    weights = train(saved := build())
    recordable.save(saved, tmp_path)
    loaded = recordable.load(tmp_path)
    assert list(map(type, loaded.values())) == list(map(type, plain().values()))
    assert vars(loaded["model"]).keys() == vars(plain()["model"]).keys()
    assert train(loaded, 0) == weights != train(loaded)


def test_a_restore_with_attributes_keeps_the_autocast_of_the_live_model(tmp_path):
    recordable.save(plain(), tmp_path)
    live = prepared(1, "bf16")
    forward = live["model"].forward
    assert recordable.restore(live, tmp_path, attributes=True).different == []
    assert live["model"].forward is forward


def test_a_module_of_fabrics_inside_another_is_looked_through(tmp_path):
    train(saved := set_up())
    recordable.save(nn.ModuleDict({"part": saved["model"]}), tmp_path)
    for live in (plain(1), set_up(1)):
        assert recordable.restore(nn.ModuleDict({"part": live["model"]}), tmp_path).different == []
        assert train(live, 0) == train(saved, 0)


@pytest.mark.parametrize(
    ("name", "build"),
    [("accelerate", lambda seed: prepared(seed, "bf16")), ("fabric", set_up)],
    ids=["bf16", "Fabric"],
)
def test_what_the_first_release_stored_with_its_wrappers_still_restores(name, build):
    """After three steps."""
    live, stored = build(1), RELEASED / name
    with warnings.catch_warnings(action="ignore"):  # Another torch has other flags.
        report = recordable.restore(live, stored)
    assert [path for path in report.different if path.startswith("model")] == []
    assert live["model"].state_dict()["1.num_batches_tracked"] == 3
    assert [each["step"] for each in live["optimizer"].state.values()] == [3] * 6
    assert live["scheduler"].state_dict()["last_epoch"] == 3
    assert live["optimizer"].param_groups[0]["lr"] == 0.05


# Loaders.


def job(folder, make_loader, stop, seed):
    """Train until step `stop`, save there, and return the weights."""
    state = plain(seed)
    state["loader"] = make_loader()
    run = recordable.Run(folder, distributed=torch.distributed.is_initialized())
    done = run.resume(state)
    while done < stop:
        for batch in state["loader"]:
            step(state, batch)
            if (done := done + 1) == stop:
                run.save(done, state)
                break
    return train(state, 0)


def assert_resumes(folder, make_loader, stops):
    expected = job(folder / "unbroken", make_loader, 12, seed=0)
    for number, stop in enumerate(stops):
        job(folder / "run", make_loader, stop, seed=number)
    assert job(folder / "run", make_loader, 12, seed=99) == expected


def prepared_loader(shuffle=True, generator=False, **loading):
    def make():
        own = torch.Generator().manual_seed(3) if generator else None
        return accelerator(**loading).prepare(DataLoader(DATA, 3, shuffle, generator=own))

    return make


EXACT = {"use_stateful_dataloader": True, "use_seedable_sampler": True}


@pytest.mark.parametrize(
    "loading",
    [
        {},
        {"generator": True},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
        {"dispatch_batches": True},
    ],
    ids=str,
)
def test_any_prepared_loader_resumes_at_the_end_of_an_epoch(tmp_path, loading):
    assert_resumes(tmp_path, prepared_loader(**loading), [4, 8])


@pytest.mark.parametrize(
    "loading",
    [
        EXACT,
        EXACT | {"generator": True},
        EXACT | {"dispatch_batches": True},
        {"use_stateful_dataloader": True, "shuffle": False},
    ],
    ids=str,
)
def test_a_stateful_prepared_loader_resumes_within_an_epoch(tmp_path, loading):
    assert_resumes(tmp_path, prepared_loader(**loading), [1, 3, 4, 6, 7, 9])


@pytest.mark.parametrize(
    "loading", [{}, {"use_seedable_sampler": True}, {"use_stateful_dataloader": True}], ids=str
)
def test_a_place_that_a_prepared_loader_cannot_go_back_to_is_warned_of_twice(tmp_path, loading):
    with pytest.warns(UserWarning, match="loader is within an epoch.*use_stateful_dataloader"):
        job(tmp_path, prepared_loader(**loading), 2, seed=0)
    with pytest.warns(UserWarning, match="not as they were saved: loader/place in the epoch"):
        job(tmp_path, prepared_loader(**loading), 2, seed=0)


def test_a_prepared_loader_loads_as_its_position(tmp_path):
    list(loader := prepared_loader()())
    recordable.save({"loader": loader}, tmp_path)
    assert recordable.load(tmp_path)["loader"]["epoch"] == 1


def fabrics_loader(package="lightning.fabric"):
    return fabric(package).setup_dataloaders(recordable.ResumableLoader(DATA, 3, shuffle=True))


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_takes_a_resumable_loader_which_then_resumes_anywhere(tmp_path, package):
    assert_resumes(tmp_path, lambda: fabrics_loader(package), [1, 4, 6, 8, 9])
    unwrapped = job(tmp_path / "plain", lambda: recordable.ResumableLoader(DATA, 3, shuffle=True), 12, seed=0)
    assert job(tmp_path / "run", fabrics_loader, 12, seed=1) == unwrapped
    assert fabrics_loader(package).dataset is DATA
    assert not isinstance(recordable.ResumableLoader(DATA), DataLoader)


def test_fabrics_loader_goes_back_to_an_earlier_epoch(tmp_path):
    list(loader := fabrics_loader())
    recordable.save(loader, tmp_path)
    later = [str(list(loader)) for _ in range(3)]
    recordable.restore(loader, tmp_path)
    assert [str(list(loader)) for _ in range(3)] == later


def test_fabrics_wrapper_around_a_plain_loader_keeps_its_count_of_epochs(tmp_path):
    def make():
        return fabric().setup_dataloaders(DataLoader(DATA, 3, sampler=DistributedSampler(DATA, 1, 0)))

    assert_resumes(tmp_path, make, [4, 8])


def on_a_rank(folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )

    def batches(name, stop, seed, **loading):
        torch.manual_seed(seed)
        loader = accelerator(**loading).prepare(DataLoader(range(16), 2, shuffle=True))
        run, read = recordable.Run(folder / name, distributed=True), []
        done = run.resume({"loader": loader})
        for batch in itertools.islice(itertools.chain(*[loader] * 3), stop - done):
            read.append(batch.tolist())
            if done + len(read) == stop:
                run.save(stop, {"loader": loader})
        return read

    for name, loading, stop in (("epoch", {}, 4), ("within", EXACT, 6)):
        resumed = batches(name, stop, 0, **loading) + batches(name, 12, 1, **loading)
        assert resumed == batches(f"unbroken {name}", 12, 0, **loading), name

    ranked = fabric(devices=2, strategy="ddp")
    ranked.launch()
    return torch.cat(list(ranked.setup_dataloaders(recordable.ResumableLoader(range(8), 2)))).tolist()


def test_on_two_ranks_prepared_loaders_resume_and_fabric_splits_a_resumable_loader_only_once(tmp_path):
    first, second = on_ranks(2, on_a_rank, tmp_path)
    assert sorted(first + second) == list(range(8))
