"""Run by test_keras.py, in the process that has the TensorFlow back end."""

import json
import os

import keras
import pytest
import tensorflow as tf
import torch

import recordable
from recordable.integrations import tensorflow as integration
from tests.integrations.tensorflow_parts import datasets, elements

Dataset = tf.data.Dataset


def test_save_datasets_for_a_new_process():
    module = torch.nn.Linear(1, 1)
    module.dataset = datasets()["nested"]
    url, options = os.environ["PLACE"], json.loads(os.environ["PLACE_OPTIONS"])
    recordable.save({"datasets": datasets(), "module": module}, f"{url}/datasets", storage_options=options)
    recordable.save(module.dataset, f"{url}/dataset", storage_options=options)
    assert elements(module.dataset) == elements(datasets()["nested"])


@pytest.mark.parametrize("hide", [lambda each: each, lambda each: each.filter(lambda _: True)])
def test_an_infinite_dataset_is_refused(hide, monkeypatch):
    monkeypatch.setattr(integration, "_MOST_ELEMENTS", 100)
    with pytest.raises(recordable.UnsupportedError, match="infinite dataset"):
        recordable.dumps(hide(Dataset.range(3).repeat()))


def test_a_shuffled_dataset_is_stored_as_its_next_pass():
    saved, twin = (Dataset.range(20).shuffle(20, seed=0) for _ in range(2))
    loaded = recordable.loads(recordable.dumps(saved))
    assert elements(loaded) == elements(loaded) == elements(twin)
    assert elements(saved) == elements(twin)


def test_restore_keeps_the_live_pipeline_and_reports_another_length(tmp_path):
    recordable.save({"data": Dataset.range(3)}, tmp_path)
    for length, different in ((3, []), (4, ["data"])):
        state = {"data": (live := Dataset.range(length).shuffle(3))}
        assert recordable.restore(state, tmp_path).different == different
        assert state["data"] is live


def test_a_vocabulary_comes_back_with_load_and_with_restore(tmp_path):
    def new(words):
        layer = keras.layers.TextVectorization()
        layer.adapt(words)
        return layer

    recordable.save(saved := new(["a b b", "c c c"]), tmp_path)
    recordable.restore(live := new(["x"]), tmp_path)
    assert live.get_vocabulary() == recordable.load(tmp_path).get_vocabulary() == saved.get_vocabulary()
