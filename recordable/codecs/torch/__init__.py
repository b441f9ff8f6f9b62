"""PyTorch's types."""

from recordable.codecs.torch import members, modules, optimizers, special_tensors, tensors, values, vetted

__all__ = ["members", "modules", "optimizers", "special_tensors", "tensors", "values", "vetted"]
