"""PyTorch's types."""

from recordable.codecs.torch import (
    allowlist,
    averaging,
    device_values,
    loaders,
    members,
    modules,
    optimizers,
    pipelining,
    recurrent,
    schedulers,
    sharded,
    special_tensors,
    subclasses,
    tensors,
    values,
    zero,
)
