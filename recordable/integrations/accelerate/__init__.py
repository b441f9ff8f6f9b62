"""What `Accelerator.prepare` returns. A prepared model is itself or a DDP, which the module codec sees to."""

from recordable.integrations.accelerate import loaders, wrappers  # noqa: F401

__all__: list[str] = []
