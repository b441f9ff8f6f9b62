"""Keras 3 on any back end: models and layers as `.keras` files, their optimizers, and `History`."""

from recordable.integrations.keras import history, layers, optimizers  # noqa: F401

__all__: list[str] = []
