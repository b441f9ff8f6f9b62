"""PyTorch's types."""

from recordable.codecs.torch import (
    averaging,
    loaders,
    members,
    modules,
    optimizers,
    sharded,
    special_tensors,
    tensors,
    values,
    vetted,
)

__all__ = [
    "averaging",
    "loaders",
    "members",
    "modules",
    "optimizers",
    "sharded",
    "special_tensors",
    "tensors",
    "values",
    "vetted",
]
