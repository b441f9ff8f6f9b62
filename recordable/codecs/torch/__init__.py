"""PyTorch's types."""

from recordable.codecs.torch import (
    allowlist,
    averaging,
    loaders,
    members,
    modules,
    optimizers,
    recurrent,
    schedulers,
    sharded,
    special_tensors,
    subclasses,
    tensors,
    values,
    zero,
)
