"""Pillow's resampling filters, which image processors and transforms hold."""

from recordable.trust.vetted import vet

__all__: list[str] = []

vet("PIL", r"Image\.Resampling")
