"""Keras, on its torch back end."""

import keras
import numpy as np


def _filled(variables, shift):
    for index, each in enumerate(variables):
        each.assign(np.arange(np.prod(each.shape)).reshape(each.shape) + index + shift + 1)


def build(shift):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
    optimizer = keras.optimizers.SGD(0.5, momentum=0.5)
    optimizer.build(model.trainable_variables)
    _filled([*model.variables, *optimizer.variables], shift)
    history = keras.callbacks.History()
    history.history, history.epoch = {"loss": [0.5 + shift]}, [0]
    return {"model": model, "layer": model.layers[0], "optimizer": optimizer, "history": history}


def facts(state):
    model, optimizer = state["model"], state["optimizer"]
    values = [model(np.ones((1, 2))), *model.variables, *optimizer.variables]
    return [
        [keras.ops.convert_to_numpy(each).tolist() for each in values],
        [type(model), type(optimizer), state["layer"] is model.layers[0], state["history"].history],
    ]
