"""PyTorch's types."""

from recordable.codecs.torch import (
    averaging,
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
    "members",
    "modules",
    "optimizers",
    "sharded",
    "special_tensors",
    "tensors",
    "values",
    "vetted",
]
