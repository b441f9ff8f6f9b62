"""Run by test_keras.py in a process of its own, once for each back end."""

import contextlib
import json
import os
import random
import warnings
import zipfile

import keras
import pytest
import torch

import recordable
from tests.integrations import keras_parts as parts
from tests.integrations.keras_parts import X, compiled, fit, future, predictions, sequential

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
on_torch = pytest.mark.skipif(keras.config.backend() != "torch", reason="needs the torch back end")


def copied(obj, **keywords):
    return recordable.loads(recordable.dumps(obj), **keywords)


def trained(model):
    fit(model)
    return model


def test_save_for_a_new_process():
    models, module = parts.models(), torch.nn.Linear(1, 1)
    history = {name: fit(model) for name, model in models.items()}["own"]
    module.inner = trained(compiled(sequential()))
    state = {"models": models, "module": module, "history": history}
    url, options = os.environ["PLACE"], json.loads(os.environ["PLACE_OPTIONS"])
    recordable.save(state, f"{url}/state", storage_options=options)
    recordable.save(models["functional"], f"{url}/root", storage_options=options)
    assert history.model is models["own"]
    futures = {name: future(model) for name, model in (models | {"inner": module.inner}).items()}
    expected = {"futures": futures, "history": [history.history, history.epoch, history.params]}
    recordable.save(expected, f"{url}/expected", storage_options=options)


@pytest.mark.parametrize("name", ["sequential", "functional", "own"])
def test_training_continues_exactly_after_resume(name, tmp_path):
    unbroken, resumed = parts.models()[name], parts.models()[name]
    history, live_history = fit(unbroken), keras.callbacks.History()
    recordable.Run(tmp_path).save(1, {"optimizer": unbroken.optimizer, "model": unbroken, "history": history})
    recordable.Run(tmp_path).resume(
        {"optimizer": resumed.optimizer, "model": resumed, "history": live_history}
    )
    assert live_history.history == history.history
    assert future(resumed) == future(unbroken)


def test_saving_and_loading_leave_the_global_generators_alone():
    model = compiled(sequential())
    before = random.getstate(), torch.get_rng_state().tolist()
    copied(model, device="cpu")
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@on_torch
def test_a_model_is_loaded_onto_the_chosen_device():
    assert all(each.is_meta for each in copied(sequential(), device="meta").parameters())


def test_keras_itself_reads_the_file(tmp_path):
    recordable.save(model := trained(compiled(sequential())), tmp_path)
    assert predictions(keras.saving.load_model(next(tmp_path.rglob("model.keras")))) == predictions(model)


def test_a_model_loads_before_it_is_built_compiled_or_trained():
    assert not copied(keras.Sequential([keras.layers.Dense(1)])).built
    assert predictions(copied(model := sequential())) == predictions(model)
    assert future(copied(compiled(model))) == future(model)


def test_the_layers_and_optimizer_of_a_model_stay_its_own(tmp_path):
    model = trained(compiled(sequential()))
    recordable.save({"first": model.layers[0], "optimizer": model.optimizer, "model": model}, tmp_path)
    state = recordable.load(tmp_path)
    assert (state["first"], state["optimizer"]) == (state["model"].layers[0], state["model"].optimizer)
    recordable.restore(layer := sequential().layers[0], tmp_path, at="first")
    assert predictions(layer) == predictions(model.layers[0])


def test_the_optimizer_of_a_custom_loop_continues_exactly(tmp_path):
    def new():
        return {"optimizer": keras.optimizers.Adam(0.1), "model": sequential()}

    def step(state):
        variables = state["model"].trainable_variables
        state["optimizer"].apply([keras.ops.sin(each) + 1 for each in variables], variables)
        return predictions(state["model"])

    step(saved := new())
    recordable.save(saved, tmp_path)
    recordable.restore(live := new(), tmp_path)
    assert step(saved) == step(live) == step(recordable.load(tmp_path))


@on_torch
def test_a_torch_optimizer_binds_to_the_weights(tmp_path):
    def new():
        model = sequential()
        return {"optimizer": torch.optim.Adam(model.parameters(), 0.1), "model": model}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](X).sum().backward()
        state["optimizer"].step()
        return predictions(state["model"])

    step(saved := new())
    recordable.save(saved, tmp_path)
    recordable.restore(live := new(), tmp_path)
    assert step(saved) == step(live) == step(recordable.load(tmp_path))


def test_a_model_inside_a_module_is_restored_or_reported(tmp_path):
    def new():
        keras.backend.clear_session()  # The layers get the names that they would in a new process.
        module = torch.nn.Module()
        module.inner = sequential()
        return module

    recordable.save(saved := new(), tmp_path)
    is_submodule = keras.config.backend() == "torch"
    with contextlib.nullcontext() if is_submodule else pytest.warns(UserWarning, match="saved: inner"):
        report = recordable.restore(live := new(), tmp_path)
    assert (predictions(live.inner) == predictions(saved.inner)) == is_submodule
    assert report.different == ([] if is_submodule else ["inner"])


@on_torch
def test_resume_fills_the_optimizer_of_a_model_inside_a_module(tmp_path):
    def new(prepare):
        keras.backend.clear_session()
        return torch.nn.ModuleDict({"inner": prepare(sequential())})

    recordable.Run(tmp_path / "trained").save(1, saved := new(lambda model: trained(compiled(model))))
    recordable.Run(tmp_path / "trained").resume(live := new(compiled))
    assert future(live["inner"]) == future(saved["inner"])

    recordable.Run(tmp_path / "bare").save(1, saved := new(lambda model: model))
    with warnings.catch_warnings(action="ignore"):
        recordable.Run(tmp_path / "bare").resume(live := new(compiled))
    assert predictions(live["inner"]) == predictions(saved["inner"])


def test_a_lambda_makes_the_model_a_gap_or_a_pickle(tmp_path):
    def new():
        return compiled(sequential(keras.layers.Lambda(lambda x: x * 2)))

    pickled = recordable.dumps(saved := trained(new()), pickle_fallback=True)
    assert predictions(recordable.loads(pickled, allow_pickle=True)) == predictions(saved)
    with pytest.warns(UserWarning, match="model"):
        recordable.save({"model": saved}, tmp_path)
    with pytest.raises(recordable.RebuildError, match="model: it holds a lambda"):
        recordable.load(tmp_path)
    recordable.restore({"model": (live := new())}, tmp_path)
    provided = recordable.load(tmp_path, provide={"model": new()})["model"]
    assert future(saved) == future(live) == future(provided)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: compiled(sequential(width=5)), r"stored with shape \[3, 4\], but the target has \[3, 5\]"),
        (lambda: compiled(sequential(), "sgd"), "optimizer: stored as .*Adam, but the target has SGD"),
        (
            lambda: compiled(sequential(), keras.optimizers.Adam(amsgrad=True)),
            "optimizer: stored with 9 variables",
        ),
    ],
)
def test_restore_refuses_another_model_before_changing_it(make, problem, tmp_path):
    recordable.save(trained(compiled(sequential())), tmp_path)
    before = predictions(live := make())
    with pytest.raises(recordable.MismatchError, match=problem):
        recordable.restore(live, tmp_path)
    assert (predictions(live), live.optimizer.built) == (before, False)


def test_restore_refuses_a_checkpoint_that_lacks_the_model(tmp_path):
    recordable.save({}, tmp_path)
    with pytest.raises(recordable.MismatchError, match="model: missing"):
        recordable.restore({"model": sequential()}, tmp_path)


def test_restore_into_a_model_that_is_not_compiled_reports_the_optimizer(tmp_path):
    recordable.save(saved := trained(compiled(sequential())), tmp_path)
    with pytest.warns(UserWarning, match=r"saved: optimizer\.$"):
        report = recordable.restore(live := sequential(), tmp_path)
    assert report.different == ["optimizer"]
    assert predictions(live) == predictions(saved)


def test_loading_models_that_shared_weights_warns():
    model = sequential()
    with pytest.warns(UserWarning, match="shared weights"):
        copied([model, keras.Model(model.inputs[0], model.layers[0].output)])


def test_trust_and_aliases_apply_to_the_names_in_the_file(tmp_path):
    recordable.save(sequential(keras.layers.Lambda(json.dumps, output_shape=(4,))), tmp_path)
    with pytest.raises(recordable.UntrustedError, match=r"json\.dumps"):
        recordable.load(tmp_path)
    assert recordable.load(tmp_path, aliases={"json.dumps": parts.halved}).layers[1].function is parts.halved


def relu(x):
    return x / 2


def test_a_function_with_the_name_of_one_of_keras_is_never_loaded_as_that(tmp_path):
    saved = sequential(keras.layers.Activation(relu))
    with warnings.catch_warnings(record=True, action="always") as caught:
        recordable.save({"model": saved}, tmp_path)
    if any(each.category is UserWarning for each in caught):
        with pytest.raises(recordable.RebuildError, match="cannot tell its two relu apart"):
            recordable.load(tmp_path)
    else:
        assert predictions(recordable.load(tmp_path)["model"]) == predictions(saved)


def test_a_file_with_a_name_that_its_record_does_not_declare_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr("recordable.integrations.keras.configs.describe", lambda layer: (None, {}))
    recordable.save(parts.functional(), tmp_path)
    assert b"Scale" in zipfile.ZipFile(next(tmp_path.rglob("model.keras"))).read("config.json")
    with pytest.raises(recordable.UntrustedError, match=r"keras_parts\.Scale"):
        recordable.load(tmp_path)


def test_stock_layers_load_with_default_trust():
    layers, inputs = keras.layers, keras.Input((3,))
    hidden = layers.Conv1D(2, 1, activation="gelu")(layers.Reshape((3, 1))(inputs))
    hidden = layers.MultiHeadAttention(1, 2)(hidden, layers.LayerNormalization(dtype="mixed_float16")(hidden))
    hidden = layers.Bidirectional(layers.LSTM(2))(keras.ops.nn.softmax(hidden))
    model = keras.Model(inputs, layers.Dense(1, kernel_constraint="non_neg")(hidden))
    losses, metrics = keras.losses, keras.metrics
    model.compile("adamw", losses.huber, metrics=[metrics.AUC(), metrics.binary_accuracy, losses.Hinge()])
    assert predictions(copied(model)) == predictions(model)
