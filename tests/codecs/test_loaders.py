"""torch's plain DataLoader."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import recordable
from tests.codecs.loader_parts import Noisy, Tagged, batches, loaders, numbers, seeded
from tests.processes import run_code


def copied(obj):
    return recordable.loads(recordable.dumps(obj))


def test_loaders_give_the_same_batches_in_a_new_process(gcs_place, tmp_path):
    saved, module = loaders(), nn.Linear(1, 1)
    module.loader = loaders()["shuffled"]
    for loader in (*saved.values(), module.loader):
        batches(loader)  # An epoch moves the generators on, and starts the persistent workers.
    recordable.save(saved | {"module": module}, gcs_place.url, storage_options=gcs_place.options)
    recordable.save(saved["shuffled"], tmp_path)
    code = """
        import json, sys, recordable
        from tests.codecs.loader_parts import batches
        state = recordable.load(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        state.update(module=state["module"].loader, root=recordable.load(sys.argv[3]))
        print(json.dumps({name: batches(loader) for name, loader in state.items()}))
    """
    expected = {name: batches(loader) for name, loader in saved.items()}
    found = json.loads(run_code(code, gcs_place.url, json.dumps(gcs_place.options), tmp_path))
    assert found == expected | dict.fromkeys(("module", "root"), expected["shuffled"])


def test_every_setting_comes_back():
    saved = Tagged(numbers(), "train", num_workers=1, timeout=3, prefetch_factor=5, in_order=False)
    saved.multiprocessing_context = "spawn"
    loaded = copied(saved)
    assert type(loaded) is Tagged
    assert vars(loaded).keys() == vars(saved).keys()
    assert {name for name, value in vars(saved).items() if vars(loaded)[name] != value} == {
        *("dataset", "sampler", "batch_sampler")
    }


def test_shared_parts_stay_shared():
    loader = loaders()["shuffled"]
    state = copied({"loader": loader, "dataset": loader.dataset, "generator": loader.generator})
    assert state["loader"].dataset is state["loader"].sampler.data_source is state["dataset"]
    assert state["loader"].generator is state["loader"].sampler.generator is state["generator"]


@pytest.mark.parametrize("name", ["shuffled", "weighted", "batch sampler", "noisy", "distributed"])
def test_the_next_epoch_is_the_same_after_resume(name, tmp_path):
    unbroken, resumed = loaders()[name], loaders()[name]
    if name == "distributed":
        unbroken.sampler.set_epoch(3)
    batches(unbroken)
    recordable.Run(tmp_path).save(1, {"loader": unbroken})
    recordable.Run(tmp_path).resume({"loader": resumed})
    assert batches(resumed) == batches(unbroken) != batches(loaders()[name])


def test_restore_keeps_the_live_rank_and_reports_the_data_and_settings_that_it_keeps(tmp_path):
    def loader(rank, values, size):
        dataset = data.TensorDataset(values)
        return data.DataLoader(
            dataset, size, sampler=data.DistributedSampler(dataset, 2, rank, shuffle=False)
        )

    recordable.save(loader(0, torch.zeros(4), 1), tmp_path)
    assert recordable.restore(loader(0, torch.zeros(4), 1), tmp_path).different == []
    report = recordable.restore(live := loader(1, torch.arange(4), 2), tmp_path)
    assert report.different == ["dataset/tensors", "batch_size"]
    assert batches(live) == ["[tensor([1, 3])]"]


def test_restore_refuses_a_loader_that_lacks_the_stored_generator(tmp_path):
    recordable.save(data.DataLoader(numbers(), shuffle=True, generator=seeded()), tmp_path)
    with pytest.raises(recordable.MismatchError, match="generator: stored, but not in the target"):
        recordable.restore(data.DataLoader(numbers(), shuffle=True), tmp_path)


def test_a_lambda_as_collate_function_fails_the_save():
    with pytest.raises(recordable.UnsupportedError, match="collate_fn: it is a lambda"):
        recordable.dumps(data.DataLoader(Noisy(np.random.default_rng(0)), collate_fn=lambda batch: batch))


def test_torchdatas_loader_resumes_from_its_position(tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    saved, live = (stateful.StatefulDataLoader(list(range(9)), batch_size=2) for _ in range(2))
    next(iter(saved))
    recordable.save({"loader": saved}, tmp_path)
    recordable.restore({"loader": live}, tmp_path)
    assert next(iter(live)).tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_loader_is_stored_as_its_position_without_its_dataset(tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    saved, live, provided = (stateful.StatefulDataLoader(torch.arange(10**6), batch_size=2) for _ in range(3))
    next(iter(saved))
    with pytest.warns(UserWarning, match="loader .its position is stored, but not its dataset"):
        recordable.save({"loader": saved}, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*") if file.is_file()) < 10**5
    recordable.restore({"loader": live}, tmp_path)
    loaded = recordable.load(tmp_path, provide={"loader": provided})["loader"]
    assert [next(iter(each)).tolist() for each in (live, loaded)] == [[2, 3], [2, 3]]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_loader_is_not_started_before_the_script_has_set_its_epoch(tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        sampler = stateful.sampler.StatefulDistributedSampler(range(40), num_replicas=1, rank=0)
        return stateful.StatefulDataLoader(range(40), batch_size=4, sampler=sampler, num_workers=1)

    saved, live = loader(), loader()
    saved.sampler.set_epoch(3)
    next(unbroken := iter(saved))
    with pytest.warns(UserWarning, match="its position is stored"):
        recordable.save({"loader": saved}, tmp_path)
    recordable.restore({"loader": live}, tmp_path)
    live.sampler.set_epoch(3)
    assert [each.tolist() for each in live] == [each.tolist() for each in unbroken]
