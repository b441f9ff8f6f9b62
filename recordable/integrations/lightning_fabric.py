"""Fabric by itself. `pytorch_lightning` has the class of a module's `hparams` from here too."""

from lightning_fabric import wrappers

from recordable.integrations._fabric import look_through
from recordable.trust.allowlist import allow

__all__: list[str] = []

allow("lightning_fabric", r"utilities\.data\.AttributeDict")
look_through(wrappers)
