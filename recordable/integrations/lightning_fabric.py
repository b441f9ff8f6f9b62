"""The package in which `pytorch_lightning` defines the class of a module's `hparams`."""

from recordable.trust.allowlist import allow

__all__: list[str] = []

allow("lightning_fabric", r"utilities\.data\.AttributeDict")
