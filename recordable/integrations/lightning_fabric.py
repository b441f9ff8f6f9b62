"""The package in which `pytorch_lightning` defines the class of a module's `hparams`."""

from recordable.trust.vetted import vet

__all__: list[str] = []

vet("lightning_fabric", r"utilities\.data\.AttributeDict")
