"""Pillow's resampling filters, which image processors and transforms hold."""

from recordable.trust.allowlist import allow

__all__: list[str] = []

allow("PIL", r"Image\.Resampling")
