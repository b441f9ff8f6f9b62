"""OmegaConf's configs, and so Hydra's. Nothing here evaluates an interpolation or calls a resolver."""

from recordable.integrations.omegaconf import configs  # noqa: F401

__all__: list[str] = []
