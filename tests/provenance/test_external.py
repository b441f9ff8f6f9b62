"""Objects that depend on files outside the checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader, Dataset, Subset

import recordable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Images(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 1


class Reader:
    def __getstate__(self):
        return {"file": __file__}


@dataclass(frozen=True, slots=True)
class Config:
    data: str


def external(value, where):
    with pytest.warns(UserWarning) as given:
        recordable.save(value, where)
    assert sum("does not hold the files" in str(each.message) for each in given) == 1
    return recordable.inspect(where).external


@pytest.mark.slow
def test_a_hugging_face_dataset_on_disk_is_named_and_one_in_memory_is_not(tmp_path, exp):
    datasets = pytest.importorskip("datasets")
    in_memory = datasets.Dataset.from_dict({"number": range(100)})
    in_memory.save_to_disk(tmp_path / "data")
    on_disk = datasets.load_from_disk(tmp_path / "data")
    state = {
        "small": in_memory,
        "train": on_disk.shuffle(0),
        "both": datasets.concatenate_datasets([in_memory, datasets.load_from_disk(tmp_path / "data")]),
        "loader": DataLoader(datasets.load_from_disk(tmp_path / "data")),
        "stream": datasets.load_from_disk(tmp_path / "data").to_iterable_dataset(),
    }
    assert sorted(external(state, exp)) == ["both", "loader/dataset", "stream", "train"]
    assert "external" in repr(recordable.inspect(exp))


def test_datasets_that_hold_paths_and_objects_that_reopen_a_file_are_named(tmp_path, exp):
    state = {
        "folder": Subset(Images(root=str(tmp_path)), [0]),
        "path": Images(images=tmp_path),
        "samples": Images(samples=[(__file__, 0)] * 1000),
        "shards": Images(urls=["s3://bucket/train-000.tar"]),
        "reader": Reader(),
    }
    assert sorted(external(state, exp)) == ["folder/dataset", "path", "reader", "samples", "shards"]


def test_a_path_alone_is_no_dependency(tmp_path, exp, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").mkdir()
    configs = [Config(__file__), SimpleNamespace(data=__file__), Path(__file__)]
    recordable.save([configs, Images(split="train", texts=["a/b", "\0."])], exp)
    assert recordable.inspect(exp).external == []


def test_neither_is_a_file_that_comes_with_an_installed_library(exp):
    recordable.save(Images(samples=[pytest.__file__], root=Path(pytest.__file__).parent), exp)
    assert recordable.inspect(exp).external == []


def test_a_run_says_it_once(exp):
    run, state = recordable.Run(exp), {"reader": Reader()}
    with pytest.warns(UserWarning, match="files that reader"):
        run.save(1, state)
    run.save(2, state)
    assert recordable.inspect(exp).external == ["reader"]
