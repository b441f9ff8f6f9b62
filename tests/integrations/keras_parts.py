"""Small Keras models, and classes of a user's own."""

import keras
import numpy as np

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = X[:, :1] * 2


class Scale(keras.Layer):
    def __init__(self, start, **keywords):
        super().__init__(**keywords)
        self.start = start

    def build(self, shape):
        self.factor = self.add_weight((), keras.initializers.Constant(self.start))

    def call(self, x):
        return x * self.factor


class Subclassed(keras.Model):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.drop, self.out = keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(1)

    def build(self, shape):
        self.out.build(shape)

    def call(self, x, training=False):
        return self.out(self.drop(x, training=training))


def halved(x):
    return x / 2


def compiled(model, optimizer=None):
    model(X)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    model.compile(optimizer or keras.optimizers.Adam(schedule), "mse", metrics=["mae"], run_eagerly=True)
    return model


def sequential(*middle, width=4):
    layers = keras.layers
    first = layers.Dense(width, "relu", kernel_regularizer="l2")
    return keras.Sequential([keras.Input((3,)), first, *middle, layers.Dropout(0.5, seed=2), layers.Dense(1)])


def functional():
    inputs = keras.Input((3,))
    shared = keras.layers.Dense(3, halved)
    hidden = keras.layers.BatchNormalization()(shared(shared(inputs)) + inputs)
    return keras.Model(inputs, Scale(2)(keras.layers.Lambda(halved)(hidden))[:, :1])


def models():
    return {
        "sequential": compiled(sequential()),
        "functional": compiled(functional()),
        "own": compiled(Subclassed()),
    }


def fit(model):
    return model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)


def predictions(model):
    return keras.ops.convert_to_numpy(model(X)).tolist()


def future(model):
    """Predictions now and after more training, which takes the optimizer's state and dropout's seeds."""
    before = predictions(model)
    fit(model)
    return [before, predictions(model)]
