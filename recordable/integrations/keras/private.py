"""Every use of Keras's private attributes."""

from __future__ import annotations

from typing import Any


def all_layers(layer: Any) -> list[Any]:
    """The layer and all that are inside it, in an order that depends only on its structure."""
    return list(layer._flatten_layers())


def trained_variables(optimizer: Any) -> list[Any]:
    """What it was built for."""
    return list(optimizer._trainable_variables) if optimizer.built else []
